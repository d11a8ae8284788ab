//! The ways into a world: running a closure, or joining by unique id.

use std::sync::Once;

use shmem_api::backend::Join;
use shmem_api::{Error, Result, Settings, Shmem, UniqueId};
use shmem_platform::Launch;

use crate::select::{Candidate, by_name, named_in, select_for};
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
        Some(launch) => crate::launched::run(&launch, settings, program),
    }
}

pub(crate) fn choose(settings: &Settings, launch: Option<&Launch>) -> Result<Candidate> {
    static WARNED: Once = Once::new();
    let selection = select_for(settings, launch)?;
    if let Some(warning) = &selection.warning {
        WARNED.call_once(|| crate::warnings::warn(warning));
    }
    Ok(selection.provider)
}

pub(crate) fn join_at(provider: &Candidate, place: &Join, settings: &Settings) -> Result<AnyShmem> {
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
    crate::requirement::check(&provider, settings)?;
    Pe::start(join_at(&provider, &place, settings)?, settings)
}
