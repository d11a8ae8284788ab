//! The ways into a world.

use anyshmem::platform::Launch;
use anyshmem::{Operation, Result, Settings, UniqueId};
use pyo3::prelude::*;

use crate::errors::{exception, natural};
use crate::interrupts::{interruptibly, run_here};
use crate::world::World;

/// Joins the launcher's job, or else makes a world of one PE.
#[pyfunction]
pub fn launch(py: Python<'_>, has_watchdog: bool) -> PyResult<World> {
    let settings = Settings::from_env().map_err(exception)?;
    let Some(launch) = Launch::detect().map_err(exception)? else {
        return join(py, &unique_id(py)?, 0, 1, has_watchdog);
    };
    let start = move || {
        let pe = anyshmem::dynamic::join_launched(&launch, &settings)?;
        World::new(pe, Some(launch), has_watchdog)
    };
    interruptibly(py, start)?.map_err(exception)
}

#[pyfunction]
pub fn unique_id(py: Python<'_>) -> PyResult<Vec<u8>> {
    let settings = Settings::from_env().map_err(exception)?;
    py.detach(|| anyshmem::unique_id(&settings).map(|id| id.to_bytes())).map_err(exception)
}

#[pyfunction]
pub fn join(
    py: Python<'_>,
    id: &[u8],
    rank: i64,
    n_pes: i64,
    has_watchdog: bool,
) -> PyResult<World> {
    let id = UniqueId::from_bytes(id).map_err(exception)?;
    let settings = Settings::from_env().map_err(exception)?;
    let is_on_cpu = id.backend() == "mock";
    let start = move || -> Result<World> {
        let rank = natural(Operation::Start, "rank", rank)?;
        let n_pes = natural(Operation::Start, "n_pes", n_pes)?;
        // A launcher's news is about its own ranks.
        let launch = Launch::detect().ok().flatten();
        let launch = launch.filter(|launch| (launch.rank(), launch.n_pes()) == (rank, n_pes));
        World::new(anyshmem::join(&id, rank, n_pes, &settings)?, launch, has_watchdog)
    };
    // A GPU backend takes the calling thread's current device, which another thread does not share.
    let joined =
        if is_on_cpu { interruptibly(py, start) } else { py.detach(|| run_here(start, |_| ())) };
    joined?.map_err(exception)
}
