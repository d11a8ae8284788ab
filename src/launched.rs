//! Running as one process of a launcher's job.

use std::sync::OnceLock;

use shmem_api::backend::Join;
use shmem_api::dynamic::backend_of;
use shmem_api::{Error, Result, Settings};
use shmem_platform::{Launch, Watchdog};

use crate::start::{choose, join_at};
use crate::{AnyShmem, Pe};

pub(crate) fn run<T: Send>(
    launch: &Launch,
    settings: &Settings,
    program: impl Fn(&Pe) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let _needed = launch.enter();
    let report = |error: &Error| launch.blame(error);
    let backend = join(launch, settings).inspect_err(report)?;
    // It outlives the closure, so that it watches the finish too.
    let watchdog = OnceLock::new();
    let watched = |pe: &Pe| {
        drop(watchdog.set(Watchdog::start(backend_of(pe), Some(launch.clone()), || true)?));
        // The launcher must hear who failed before a peer can exit because of it.
        program(pe).inspect_err(report)
    };
    shmem_api::run(vec![backend], settings, watched).inspect_err(report)
}

/// Joins a launcher's job with no closure. Collective. The caller should then [`enter`](Launch::enter)
/// the job, start a [`Watchdog`], and [`blame`](Launch::blame) each fatal error.
///
/// # Errors
/// Whatever keeps the backend from starting.
pub fn join_launched(launch: &Launch, settings: &Settings) -> Result<Pe> {
    let started = join(launch, settings).and_then(|backend| Pe::start(backend, settings));
    started.inspect_err(|error| launch.blame(error))
}

fn join(launch: &Launch, settings: &Settings) -> Result<AnyShmem> {
    let provider = choose(settings, Some(launch))?;
    // Where nothing says how many hosts there are, the mock finds out as it opens its memory.
    let may_be_one_host =
        launch.is_one_host() || launch.local().is_none() && launch.can_rendezvous();
    if provider.name() == "mock" && !may_be_one_host {
        let reason = format!(
            "it shares the memory of one host, but {}; for several hosts, set \
             SHMEM_BACKEND=openshmem and start the job with oshrun, or use a GPU backend",
            launch.spread()
        );
        return Err(Error::Unavailable { backend: "mock", reason });
    }
    let make_id = || match provider.needs_unique_id() {
        true => provider.unique_id(settings),
        false => Ok(Vec::new()),
    };
    let library = provider.version(settings).unwrap_or_else(|| provider.name().into());
    let software = format!("anyshmem {} on {library}", env!("CARGO_PKG_VERSION"));
    // A backend that needs no id still gains from the rendezvous, which names absent PEs.
    let id = match provider.needs_unique_id() || launch.can_rendezvous() {
        true => launch.rendezvous(&software, settings.timeout, make_id)?,
        false => Vec::new(),
    };
    let mut place = Join::new(id, launch.rank(), launch.n_pes())?;
    (place.local, place.gpu) = (launch.local(), launch.gpu());
    join_at(&provider, &place, settings)
}
