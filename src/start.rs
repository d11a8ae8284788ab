//! The ways into a world: running a closure, or joining a launcher's job or a unique id's.

use std::sync::{Once, OnceLock};

use shmem_api::backend::Join;
use shmem_api::dynamic::backend_of;
use shmem_api::{Error, Result, Settings, Shmem, UniqueId};
use shmem_platform::{Launch, Watchdog};

use crate::select::{Candidate, by_name, check_requirements, named_in, select_for};
use crate::{AnyShmem, Pe};

/// Runs `program` on every PE, with the settings of the environment.
///
/// Under a launcher, each process is one PE. Started plainly, a GPU backend has one PE, and the mock
/// has `SHMEM_PES` threads, which share the program's statics.
///
/// # Errors
/// Whatever keeps the backend from starting, and otherwise the first error of any PE. An error or panic
/// on one PE ends them all.
#[track_caller]
pub fn run(program: impl Fn(&Pe) -> Result<()> + Sync) -> Result<()> {
    run_with(&Settings::from_env()?, program).map(drop)
}

/// Like [`run`], with these settings. It gives the results of this process's PEs, in rank order.
///
/// # Errors
/// As for `run`.
#[track_caller]
pub fn run_with<T: Send>(
    settings: &Settings,
    program: impl Fn(&Pe) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let launch = Launch::detect()?;
    // A vendor's variables can be set only before a probe has loaded its library.
    #[cfg(any(feature = "nvshmem", feature = "rocshmem"))]
    if !shmem_platform::gpus_present().is_empty() {
        let is_one_host = launch.as_ref().is_none_or(Launch::is_one_host);
        #[cfg(feature = "nvshmem")]
        shmem_backend_nvshmem::Nvshmem::prepare(settings, is_one_host);
        #[cfg(feature = "rocshmem")]
        shmem_backend_rocshmem::Rocshmem::prepare(is_one_host);
    }
    match launch {
        None => shmem_api::run(choose(settings, None)?.start(settings)?, settings, program),
        Some(launch) => run_launched(&launch, settings, program),
    }
}

fn choose(settings: &Settings, launch: Option<&Launch>) -> Result<Candidate> {
    static WARNED: Once = Once::new();
    let selection = select_for(settings, launch)?;
    if let Some(warning) = &selection.warning {
        WARNED.call_once(|| crate::warnings::warn(warning));
    }
    Ok(selection.provider)
}

fn join_at(provider: &Candidate, place: &Join, settings: &Settings) -> Result<AnyShmem> {
    let backend = provider.join(place, settings)?;
    if (backend.rank(), backend.n_pes()) != (place.rank, place.n_pes) {
        let reason = format!(
            "this process was started as rank {} of {}, but {} made it PE {} of {}",
            place.rank,
            place.n_pes,
            backend.name(),
            backend.rank(),
            backend.n_pes()
        );
        return Err(Error::Launch { reason });
    }
    Ok(backend)
}

/// Names a new world, for a program that starts its own processes. Pass
/// [`UniqueId::to_bytes`] to each of them, and keep this process alive until all have joined. Make it on
/// the host of rank 0, which rocSHMEM needs.
///
/// # Errors
/// As for [`select`](crate::select), or the backend cannot span processes.
pub fn unique_id(settings: &Settings) -> Result<UniqueId> {
    let provider = choose(settings, None)?;
    Ok(UniqueId::new(provider.name(), provider.unique_id(settings)?))
}

/// Joins the world that `id` names, as PE `rank` of `n_pes`, on the backend that made the id. Collective.
///
/// On a GPU it uses the calling thread's current device and that device's primary context. End with
/// [`finish`](shmem_api::Pe::finish): dropping the `Pe` does not shut the world down.
///
/// # Errors
/// [`Error::NoSuchPe`], [`Error::Launch`] if the id is stale or the PEs contradict each other,
/// [`Error::Timeout`] if one never arrives, or the backend's reason for not starting.
#[track_caller]
pub fn join(id: &UniqueId, rank: usize, n_pes: usize, settings: &Settings) -> Result<Pe> {
    settings.validate()?;
    let provider = by_name(id.backend())?;
    if let Some(name) = named_in(settings)
        && by_name(name)?.name() != provider.name()
    {
        let reason = format!(
            "the unique id is for the {} backend, but the settings name {name}",
            id.backend()
        );
        return Err(Error::Launch { reason });
    }
    let place = Join::new(id.payload().to_vec(), rank, n_pes)?;
    check_requirements(&provider, settings)?;
    Pe::start(join_at(&provider, &place, settings)?, settings)
}

/// Runs as one process of a launcher's job.
fn run_launched<T: Send>(
    launch: &Launch,
    settings: &Settings,
    program: impl Fn(&Pe) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let _needed = launch.enter();
    let report = |error: &Error| launch.blame(error);
    let backend = start_launched(launch, settings).inspect_err(report)?;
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
    let started = start_launched(launch, settings).and_then(|backend| Pe::start(backend, settings));
    started.inspect_err(|error| launch.blame(error))
}

fn start_launched(launch: &Launch, settings: &Settings) -> Result<AnyShmem> {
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
    let checks_in = provider.needs_unique_id() || launch.can_rendezvous();
    let id = match checks_in {
        true => launch.rendezvous(&software, settings.timeout, make_id)?,
        false => Vec::new(),
    };
    let mut place = Join::new(id, launch.rank(), launch.n_pes())?;
    (place.local, place.gpu) = (launch.local(), launch.gpu());
    place.has_everyone |= checks_in;
    join_at(&provider, &place, settings)
}
