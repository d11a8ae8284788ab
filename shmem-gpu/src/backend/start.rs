//! Starting a PE: each part is built on those below it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, cast_slice};
use parking_lot::{Mutex, RwLock};
use shmem_api::backend::Scope;
use shmem_api::internal::{Cache, Rendezvous, SyncArea, Wire};
use shmem_api::{Error, Result, Settings};

use super::heap::Heap;
use super::survey::Survey;
use super::team::GpuTeam;
use super::{Gpu, GpuShmem, Toolchain, rails, source};
use crate::collectives::{Collectives, forced_row};
use crate::device::{Context, MemoryKernels, Stamps, Teams};
use crate::failure::Health;
use crate::kernels::{Control, KernelTable};
use crate::layout::{CONTROL_BASES, Layout};
use crate::messages::Messages;
use crate::modules::Modules;
use crate::one_sided::OneSided;
use crate::vendor::deadline::{COMPILING, Deadline};
use crate::vendor::nccl::Nccl;
use crate::vendor::{Driver, Library, LibraryFacts};

/// How long a failed stream waits for the program to hear of the error: see `hold_stream` in `failure.cuh`.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// Loads our kernels and agrees with the other PEs on how to reach each other. Collective, once the
/// vendor's library has started on this driver's device. `load_nccl` is called only in a job on several hosts.
///
/// # Safety
/// The driver, the library and the toolchain do what their traits say: their addresses and code are
/// used unchecked.
///
/// # Errors
/// [`Error::Launch`] if the PEs cannot work together as they are placed, or the device is full.
pub unsafe fn start(
    driver: Arc<dyn Driver>,
    library: Box<dyn Library>,
    toolchain: Toolchain,
    load_nccl: impl FnOnce() -> Result<Nccl, String>,
    settings: &Settings,
) -> Result<GpuShmem> {
    let forced = settings.algorithm.as_deref().map(forced_row).transpose()?;
    let cache = Cache::new(settings);
    let LibraryFacts { rank, n_pes, .. } = library.facts();
    let (basic, direct) =
        toolchain.load(&*driver, &cache, (rank, n_pes), settings.trace.is_some())?;
    let context = Arc::new(allocate_scratch(driver, library, &basic, settings)?);
    let health = Arc::new(Health::new(context.clone(), settings.timeout)?);
    let (mut sync_area, rendezvous) = write_control_block(&health)?;
    if let Some(stamps) = &context.stamps {
        stamps.prepare(&context, &health.host)?;
    }
    health.host_barrier()?;

    let mut survey = Survey { health: &health, sync_area: &mut sync_area };
    let topology =
        survey.topology(settings, direct.as_ref().map(drop), forced).inspect_err(|error| {
            // Every PE refuses alike, and none may exit while another still reads its record.
            if !error.is_fatal() {
                let _ = health.wait_in_library("shutdown", |library| library.finalize());
            }
        })?;
    context.topology.get_or_init(|| topology);
    let modules = Modules::new(health.clone(), toolchain.compiler, cache);
    let linked = link(&mut survey, &modules).inspect_err(|error| health.fail(error))?;
    let nccl =
        rails::connect(&mut survey, settings, load_nccl).inspect_err(|error| health.fail(error))?;
    health.has_started.store(true, Relaxed);

    let one_sided = Arc::new(OneSided::new(context.clone(), &basic, &linked));
    let gpu = Arc::new(Gpu {
        can_hold: context.driver.can_hold()?,
        may_run_cooperative: false.into(),
        reclaim_timeout: settings.reclaim_timeout,
        messages: Messages::new(one_sided.clone(), &basic, linked.as_ref().ok()),
        collectives: Collectives::new(
            one_sided.clone(),
            basic,
            direct.ok(),
            linked.ok(),
            nccl,
            forced,
        ),
        context,
        health,
        modules,
        one_sided,
        recycler: Default::default(),
        registered: Default::default(),
        keeps_heap: false.into(),
        may_start_early_on: 0.into(),
    });
    let teams = GpuTeam::builtin(&gpu, sync_area).inspect_err(|error| gpu.health.fail(error))?;
    // Nobody may use a team before all its members have cleared its slot.
    gpu.health.host_barrier()?;
    Ok(GpuShmem { heap: Heap(gpu.clone()), gpu, teams, rendezvous: Mutex::new(rendezvous) })
}

fn allocate_scratch(
    driver: Arc<dyn Driver>,
    library: Box<dyn Library>,
    basic: &KernelTable,
    settings: &Settings,
) -> Result<Context> {
    let LibraryFacts { name, rank, n_pes, .. } = library.facts();
    let mapped = settings.neighbourhood(rank, n_pes)?.mapped;
    let layout = Layout::new(n_pes, settings.max_teams);
    let waiting_for = format!("{name}'s first allocation");
    let deadline =
        Deadline { pe: rank, waiting_for, after: settings.timeout.saturating_add(COMPILING) };
    let (mut slot, bytes) = (Ok(library), layout.bytes);
    // Kernels take the scratch's offsets as 32 bits.
    let malloc = move |library: &mut dyn Library| match u32::try_from(bytes) {
        Ok(_) => library.malloc(bytes, 2 << 20),
        Err(_) => Ok(None),
    };
    let base = deadline.lend(&mut slot, || None, malloc)?;
    let library = slot?;
    let base = base.ok_or_else(|| Error::Launch {
        reason: format!(
            "{name} has no {bytes} bytes for the teams' scratch; free GPU memory, or lower SHMEM_MAX_TEAMS"
        ),
    })?;
    let base_of = |pe| match pe == rank {
        true => Some(base),
        // SAFETY: the address is symmetric, and the PE exists.
        false => unsafe { library.peer_address(base, pe) }.filter(|_| mapped.contains(&pe)),
    };
    let stamps = settings.trace.as_ref().map(|_| Stamps::new(&*driver, rank)).transpose()?;
    Ok(Context {
        stamps,
        name,
        rank,
        driver,
        base,
        bases: (0..n_pes).map(base_of).collect(),
        library: Mutex::new(Ok(library)),
        closed: RwLock::new(false),
        teams: Teams::new(layout.slots.len()),
        layout,
        kernels: MemoryKernels::find(basic),
        topology: OnceLock::new(),
    })
}

/// Also makes the world's sync area, and the rendezvous.
fn write_control_block(health: &Health) -> Result<(SyncArea, Rendezvous)> {
    let context = &health.context;
    let control = Control {
        page: health.first.address,
        timeout: context.ticks(health.timeout),
        longest_hold: context.ticks(LONGEST_HOLD),
        rank: context.rank,
        n_pes: context.bases.len(),
        heap_bytes: context.layout.bytes,
        ..Control::zeroed()
    };
    let bases: Vec<_> = context.bases.iter().map(|base| base.unwrap_or(0)).collect();
    // SAFETY: all of these lie where the layout has put them.
    unsafe {
        health.post(0, &[0; CONTROL_BASES])?;
        health.post(0, bytes_of(&control))?;
        health.post(CONTROL_BASES, cast_slice(&bases))?;
        health.post(context.layout.claims.start, &vec![0; context.layout.claims.len()])?;
        let (offset, capacity) = context.layout.slot(Scope::World as usize, bases.len()).sync_area;
        let rendezvous = Rendezvous::new(health, context.layout.rendezvous, bases.len())?;
        Ok((SyncArea::new(health, offset, capacity)?, rendezvous))
    }
}

/// Gives the kernels that call the vendor to every PE or to none, and then the reason. Collective.
fn link(survey: &mut Survey, modules: &Modules) -> Result<Result<KernelTable, String>> {
    if survey.health.context.topology().has_atomics {
        return Ok(Err("a job whose PEs are all mapped does not load them".into()));
    }
    let mine =
        modules.link(&source::linked(survey.health.context.stamps.is_some())).map_err(|error| {
            match error {
                Error::Unsupported { reason, .. } => reason,
                error => error.to_string(),
            }
        });
    let all = survey.gather(u8::from(mine.is_ok()))?;
    Ok(mine.and_then(|linked| match all.iter().position(|&has| has == 0) {
        Some(pe) => Err(format!("PE {pe} could not link them, and its own error says why")),
        None => Ok(linked),
    }))
}
