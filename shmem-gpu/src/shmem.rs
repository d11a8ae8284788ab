//! The backend that a driver and a vendor's library become.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::{bytes_of, cast_slice};
use parking_lot::{Mutex, RwLock};
use shmem_api::backend::{Atomic, Code, Module, Place, Scope, SignalUpdate, Site, Wait};
use shmem_api::internal::{Cache, SyncArea, Wire};
use shmem_api::{
    Device, Error, Operation, Result, Settings, Shmem, Stream, Support, SymmetricAlloc, Team,
};

use crate::args::ControlBlock;
use crate::gpu::Gpu;
use crate::heap::Heap;
use crate::lane::Lane;
use crate::layout::{CONTROL_BASES, Layout};
use crate::linked::Linked;
use crate::reach::Reach;
use crate::report::Report;
use crate::routes::Routes;
use crate::spent::Spent;
use crate::stream::GpuStream;
use crate::team::GpuTeam;
use crate::turns::CapturedTurns;
use crate::vendor::deadline::{COMPILING, Deadline};
use crate::vendor_teams::VendorTeams;
use crate::{Atomics, Driver, Library, RawStream, Toolchain, kernels};

/// How long a failed stream waits for the program to hear of the error: see `hold_stream` in `failure.cuh`.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// One PE on a GPU.
pub struct GpuShmem {
    gpu: Arc<Gpu>,
    heap: Heap,
    teams: [Arc<GpuTeam>; Scope::SLOTS],
}

impl GpuShmem {
    /// Loads our kernels and agrees with the other PEs on how to reach each other. Collective, once the
    /// vendor's library has started on this driver's device.
    ///
    /// # Safety
    /// The driver, the library and the toolchain do what their traits say: their addresses and code are
    /// used unchecked.
    ///
    /// # Errors
    /// [`Error::Launch`] if the PEs cannot work together as they are placed, or the device is full.
    #[doc(hidden)]
    pub unsafe fn start(
        driver: Arc<dyn Driver>,
        library: Box<dyn Library>,
        toolchain: Toolchain,
        settings: &Settings,
    ) -> Result<Self> {
        let gpu = Arc::new(assemble(driver, library, toolchain, settings)?);
        let world: Vec<_> = (0..gpu.bases.len()).collect();
        let control = ControlBlock {
            culprit: 0,
            is_reported: 0,
            holder: 0,
            report: gpu.report.address,
            timeout: gpu.ticks(settings.timeout),
            longest_hold: gpu.ticks(LONGEST_HOLD),
            rank: gpu.rank,
            n_pes: world.len(),
        };
        let bases: Vec<_> = gpu.bases.iter().map(|base| base.unwrap_or(0)).collect();
        // SAFETY: all of these lie where the layout has put them.
        let mut board = unsafe {
            gpu.post(0, &[0; CONTROL_BASES])?;
            gpu.post(0, bytes_of(&control))?;
            gpu.post(CONTROL_BASES, cast_slice(&bases))?;
            SyncArea::new(&*gpu, gpu.layout.slots[Scope::World as usize].board)?
        };
        gpu.host_barrier()?;

        let routes = Routes::agree(&gpu, &mut board, &world, settings).inspect_err(|error| {
            // Every PE refuses alike, and none may exit while another still reads its record.
            if !error.is_fatal() {
                let _ = gpu.wait_in_library("shutdown", |library| library.finalize());
            }
        })?;
        gpu.routes.get_or_init(|| routes);
        let linked =
            Linked::agree(&gpu, &mut board, &world).inspect_err(|error| gpu.fail(error))?;
        gpu.linked.get_or_init(|| linked);
        let teams = GpuTeam::builtin(&gpu, board).inspect_err(|error| gpu.fail(error))?;
        // Nobody may use a team before all its members have cleared its slot.
        gpu.host_barrier()?;
        Ok(Self { heap: Heap(gpu.clone()), gpu, teams })
    }
}

fn assemble(
    driver: Arc<dyn Driver>,
    library: Box<dyn Library>,
    toolchain: Toolchain,
    settings: &Settings,
) -> Result<Gpu> {
    let (rank, n_pes) = (library.rank(), library.n_pes());
    let cache = Cache::new(settings);
    let (basic, direct) = kernels::load(&*driver, &toolchain, &cache)?;
    let layout = Layout::new(n_pes, settings.max_teams);
    let waiting_for = format!("{}'s first allocation", library.name());
    let deadline =
        Deadline { pe: rank, waiting_for, after: settings.timeout.saturating_add(COMPILING) };
    let (mut slot, bytes) = (Ok(library), layout.bytes);
    let base = deadline.lend(&mut slot, || None, move |library| library.malloc(bytes, 2 << 20))?;
    let library = slot?;
    let base = base.ok_or_else(|| Error::Launch {
        reason: format!(
            "{} has no {} bytes for the teams' scratch; free GPU memory, or lower SHMEM_MAX_TEAMS",
            library.name(),
            layout.bytes
        ),
    })?;
    let base_of = |pe| match pe == rank {
        true => Some(base),
        // SAFETY: the address is symmetric, and the PE exists.
        false => unsafe { library.peer_address(base, pe) }.filter(|_| settings.peer_access),
    };
    Ok(Gpu {
        name: library.name(),
        rank,
        timeout: settings.timeout,
        base,
        bases: (0..n_pes).map(base_of).collect(),
        library: Mutex::new(Ok(library)),
        closed: RwLock::new(false),
        keeps_heap: false.into(),
        teams: layout.slots.iter().map(|_| RwLock::new(None)).collect(),
        layout,
        basic,
        direct,
        compiler: toolchain.compiler,
        cache,
        modules: Mutex::default(),
        linked: OnceLock::new(),
        routes: OnceLock::new(),
        captured_turns: CapturedTurns::default(),
        lane: Mutex::new(Lane::new(&*driver)?),
        report: Report::new(&*driver, n_pes)?,
        own_error: OnceLock::new(),
        noted: Mutex::default(),
        spent: Spent::default(),
        vendor_teams: VendorTeams::default(),
        driver,
    })
}

impl fmt::Debug for GpuShmem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GpuShmem({}, PE {})", self.name(), self.rank())
    }
}

// SAFETY: the host touches device memory only through the lane's pinned buffer, so a race can only give
// stale bytes, and nothing reaches the heap or the library after the finish.
unsafe impl Shmem for GpuShmem {
    fn name(&self) -> &'static str {
        self.gpu.name
    }

    fn rank(&self) -> usize {
        self.gpu.rank
    }

    fn n_pes(&self) -> usize {
        self.gpu.bases.len()
    }

    fn device(&self) -> Device {
        self.gpu.driver.facts().device
    }

    fn supports(&self, operation: Operation) -> Support {
        let world = self.teams[Scope::World as usize].state();
        let (routes, is_linked) = (self.gpu.routes(), self.gpu.linked_if_any().is_some());
        let reach = Reach {
            all_mapped: self.gpu.bases.iter().all(Option::is_some),
            has_atomics: routes.has_atomics || is_linked && routes.atomics == Atomics::All,
            has_kernels: routes.has_atomics && routes.has_direct_kernels || is_linked,
            is_linked,
            can_be_direct: world.direct.is_some(),
            is_direct: world.direct.is_some() && world.vendor.is_none(),
        };
        reach.supports(operation)
    }

    fn heap(&self) -> &dyn SymmetricAlloc {
        &self.heap
    }

    fn team(&self, scope: Scope) -> Result<Arc<dyn Team>> {
        Ok(self.teams[scope as usize].clone())
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(GpuStream::create(&self.gpu)?))
    }

    unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<Arc<dyn Stream>> {
        // SAFETY: the caller's promise is the same.
        Ok(Arc::new(unsafe { GpuStream::adopt(&self.gpu, RawStream(raw.expose_provenance())) }))
    }

    unsafe fn load(&self, code: &Code, _: Site) -> Result<Arc<dyn Module>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.load_code(code) }
    }

    unsafe fn write(&self, dst: Place, src: &[u8], _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.write(dst, src) }
    }

    unsafe fn read(&self, dst: &mut [u8], src: Place, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.read(dst, src) }
    }

    unsafe fn atomic(&self, atomic: &Atomic, _: Site) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.atomic_now(atomic) }
    }

    unsafe fn signal(&self, update: &SignalUpdate, _: Site) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.signal_now(update) }
    }

    unsafe fn wait(
        &self,
        wait: &Wait,
        deadline: Duration,
        _: Site,
    ) -> Result<Option<(usize, u64)>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.wait_now(wait, deadline) }
    }

    #[inline]
    fn status(&self) -> Result<()> {
        self.gpu.status()
    }

    fn fail(&self, error: &Error) {
        self.gpu.fail(error);
    }

    fn note_reported(&self) {
        self.gpu.report.release_streams();
    }

    fn abandon(&self, error: &Error) {
        self.gpu.own_error.get_or_init(|| error.clone());
        self.gpu.report.abort();
        if *error == Error::Finished {
            self.gpu.report.release_streams();
        }
    }

    unsafe fn finish(&self) -> Result<()> {
        let gpu = &*self.gpu;
        // A slower PE may still be reading our record of the last exchange.
        gpu.host_barrier()?;
        self.abandon(&Error::Finished);
        *gpu.closed.write() = true;
        // Another thread of any PE may have queued work since its streams were found idle.
        gpu.driver.synchronize_device()?;
        gpu.host_barrier()?;
        gpu.spent.destroy_streams_and_graphs(&*gpu.driver)?;
        gpu.spent.free_memory(&*gpu.driver)?;
        gpu.spent.registered.end_all(&*gpu.driver)?;
        if !gpu.keeps_heap.load(std::sync::atomic::Ordering::Relaxed) {
            gpu.wait_in_library("shutdown", |library| library.finalize())?;
        }
        *gpu.library.lock() = Err(Error::Finished);
        Ok(())
    }
}
