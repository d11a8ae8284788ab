//! A PE's start, identity and finish.

mod alloc;
mod host_calls;
pub(crate) mod lock;
pub(crate) mod run;
mod slots;
mod split;
mod team_of;
mod watching;

use std::cell::RefCell;
use std::ffi::c_void;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::backend::{Scope, Site};
use crate::typed::heap::{Allocator, GRAIN};
use crate::typed::stream::PeStream;
use crate::typed::team::PeTeam;
use crate::typed::world::liveness::{Liveness, own_process};
use crate::typed::world::{Round, World};
use crate::watch::Lane;
use crate::{Device, Error, Operation, Result, Settings, Shmem, Stream, Support};
use slots::Slots;

/// No allocation is aligned further, even where a heap happens to be.
const MAX_ALIGN: usize = 2 << 20;

/// One processing element: a program's handle to its world.
///
/// Its own calls block the host until they are complete, and are ordered with no stream. Queue
/// asynchronous work on a [`PeStream`].
///
/// A `Pe` is not `Sync`, so that its collectives have one order. Any call can also return the fatal
/// error that ended the world; see [`Error::is_fatal`].
///
/// ```
/// anyshmem::mock::run(4, |pe| {
///     let inbox = pe.alloc::<usize>(1)?; // collective: every PE gets a copy
///     let right = (pe.rank() + 1) % pe.n_pes();
///     pe.put(&inbox, &[pe.rank()], right)?; // one-sided: `right` does nothing
///     pe.barrier(pe.world())?; // every PE's put has landed
///
///     let left = (pe.rank() + pe.n_pes() - 1) % pe.n_pes();
///     assert_eq!(pe.to_vec(&inbox)?, [left]);
///     Ok(())
/// });
/// ```
pub struct Pe<B: Shmem> {
    pub(crate) backend: Arc<B>,
    pub(crate) world: Arc<World>,
    pub(crate) allocator: RefCell<Allocator>,
    slots: RefCell<Slots>,
    pub(crate) timeout: Duration,
    everyone: PeTeam,
    node: PeTeam,
    shared: PeTeam,
    lane: Option<Lane>,
}

impl<B: Shmem> Pe<B> {
    /// Starts a PE on a backend that has joined its world. Collective. Programs usually leave this to
    /// `anyshmem::run` or `anyshmem::join`.
    ///
    /// # Errors
    /// [`Error::Disagreement`] if the PEs differ in a setting that they must share.
    #[track_caller]
    pub fn start(backend: B, settings: &Settings) -> Result<Self> {
        let site = Location::caller();
        settings.validate()?;
        let backend = Arc::new(backend);
        let world = World::new(backend.clone(), settings);
        let team = |scope| PeTeam::builtin(&world, scope);
        let (everyone, node, shared) =
            (team(Scope::World)?, team(Scope::Node)?, team(Scope::Shared)?);
        let trace = watching::prepare_trace(&world, &node, settings)?;

        let round =
            Round { world: &world, team: everyone.backend(), operation: Operation::Start, site };
        let mine = settings.shared();
        let all = round.gather(&[mine.map(|(_, value, _)| value)])?;
        if let Some(index) =
            (0..mine.len()).find(|&i| all.iter().any(|theirs| theirs[i] != mine[i].1))
        {
            let (name, _, show) = mine[index];
            let calls = all.iter().map(|theirs| format!("had {name} as {}", show(theirs[index])));
            return Err(round.disagreement(calls));
        }
        let (base, [host, process]) = (backend.heap().base(world.rank).unwrap_or(0), own_process());
        let all = round.gather(&[[base as u64, host, process, watching::now()]])?;
        let bases = all.iter().fold(MAX_ALIGN, |bits, [base, ..]| bits | *base as usize);
        let max_align = 1 << bases.trailing_zeros();
        let processes: Vec<_> = all.iter().map(|&[_, host, process, _]| [host, process]).collect();
        if let Some(liveness) = Liveness::start(&round, &processes)? {
            world.liveness.get_or_init(|| liveness);
        }
        let capacity = match settings.symmetric_size {
            None if backend.heap().is_fixed() => {
                Some(round.least(backend.heap().headroom())? / GRAIN * GRAIN)
            }
            limit => limit,
        };

        watching::begin(&world, settings, &processes, all[0][3], trace);
        Ok(Self {
            lane: world.lane(None),
            backend,
            world,
            allocator: RefCell::new(Allocator::new(capacity, max_align)),
            slots: RefCell::new(Slots::new(settings.max_teams)),
            timeout: settings.timeout,
            everyone,
            node,
            shared,
        })
    }

    /// Waits for this PE's streams, and shuts the world down (`shmem_finalize`). Collective.
    ///
    /// Dropping a `Pe` without this does not communicate. Other processes on its host then get
    /// [`Error::PeerFailed`] within two seconds, as if it had exited, and the rest time out.
    ///
    /// # Errors
    /// The fatal error that ended the world, if one has. [`Error::StillHeld`] if a PE still has an
    /// exported tensor, and the backend could not keep that mapped.
    #[doc(alias = "shmem_finalize")]
    #[track_caller]
    pub fn finish(self) -> Result<()> {
        finish_or_abandon(self, false)
    }

    /// Waits for this PE's work, and says whether an export still lives.
    fn await_idle(&self, site: Site) -> Result<bool> {
        let timelines = self.world.timelines.lock().all.clone();
        for timeline in timelines {
            timeline.wait(timeline.submitted(), None, site)?;
        }
        let is_exported = self.world.close_exports()?;
        self.backend.status()?;
        self.world.collect_private(site)?;
        Ok(is_exported)
    }

    fn wind_down(&self, is_stuck: bool, site: Site) -> Result<()> {
        self.check()?;
        let is_exported = !is_stuck && self.await_idle(site)?;
        // PE 0 finds every part of the trace written, once it has passed this round.
        self.world.tracer().inspect(|tracer| tracer.close());
        let all =
            self.round(Operation::Finish, site).gather(&[[is_exported, is_stuck].map(u8::from)])?;
        if all.iter().any(|&[_, is_stuck]| is_stuck != 0) {
            self.world.finished.store(true, Relaxed);
            self.backend.abandon(&Error::Finished);
            return Ok(());
        }
        let pes: Vec<_> = (0..self.n_pes()).filter(|&pe| all[pe][0] != 0).collect();
        if !pes.is_empty() && !self.backend.heap().outlive_finish() {
            return Err(Error::StillHeld { what: "world", pes });
        }
        self.world.finished.store(true, Relaxed);
        // SAFETY: handles now refuse every call, and no export is left that the heap will not outlive.
        unsafe { self.backend.finish() }
    }

    /// Ends the world because of `error`. Not collective: the other PEs' waits end, and their calls
    /// return [`Error::PeerFailed`] with this message. So do this PE's, unless `error` is itself fatal.
    pub fn abort(&self, error: &Error) {
        self.backend.fail(error);
        self.backend.note_reported();
    }

    /// This PE's rank in the world (`shmem_my_pe`).
    #[doc(alias = "shmem_my_pe")]
    #[inline]
    pub fn rank(&self) -> usize {
        self.world.rank
    }

    /// How many PEs the world has (`shmem_n_pes`).
    #[doc(alias = "shmem_n_pes")]
    #[inline]
    pub fn n_pes(&self) -> usize {
        self.world.n_pes
    }

    /// The backend's name, such as `mock` or `nvshmem`.
    pub fn backend_name(&self) -> &'static str {
        self.backend.name()
    }

    /// Where this PE's symmetric memory lives.
    pub fn device(&self) -> Device {
        self.backend.device()
    }

    /// Whether the backend does `operation` natively, by emulation or not at all, on the world team.
    pub fn supports(&self, operation: Operation) -> Support {
        self.backend.supports(operation)
    }

    /// The team of all PEs (`SHMEM_TEAM_WORLD`).
    #[doc(alias = "SHMEM_TEAM_WORLD")]
    pub fn world(&self) -> &PeTeam {
        &self.everyone
    }

    /// The team of the PEs on this host.
    pub fn node(&self) -> &PeTeam {
        &self.node
    }

    /// The team of the PEs that have each other mapped (`SHMEM_TEAM_SHARED`).
    #[doc(alias = "SHMEM_TEAM_SHARED")]
    pub fn shared(&self) -> &PeTeam {
        &self.shared
    }

    /// Makes a stream. Not collective.
    ///
    /// # Errors
    /// A fatal error.
    #[track_caller]
    pub fn stream(&self) -> Result<PeStream> {
        self.check()?;
        self.wrap_stream(self.backend.stream(), None, Location::caller())
    }

    /// Queues work on a `cudaStream_t` or `hipStream_t` that the caller keeps owning. Not collective.
    ///
    /// # Safety
    /// `raw` is a stream of this PE's device. It stays valid until the finish, or until the handle
    /// has been synchronized and then dropped, unless it is only [visited](crate::dynamic::visit). If its owner
    /// captures our calls into a graph, their buffers and teams must be kept for as long as that graph can run.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend with no GPU.
    #[track_caller]
    pub unsafe fn adopt_stream(&self, raw: *mut c_void) -> Result<PeStream> {
        self.check()?;
        // SAFETY: the caller vouches for the stream, and a synchronized one is never touched again.
        self.wrap_stream(
            unsafe { self.backend.adopt_stream(raw) },
            Some(raw.addr()),
            Location::caller(),
        )
    }

    fn wrap_stream(
        &self,
        stream: Result<Arc<dyn Stream>>,
        adopted: Option<usize>,
        site: Site,
    ) -> Result<PeStream> {
        let stream = self.world.escalate(stream)?;
        self.world.timelines.lock().retain(|timeline| timeline.try_close(site) != Ok(true));
        Ok(PeStream::new(&self.world, stream, adopted))
    }

    /// A finish consumes the `Pe`, so only a failure can stand in the way of its calls.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.backend.status().map_err(|error| self.world.explain(error))
    }

    pub(crate) fn round(&self, operation: Operation, site: Site) -> Round<'_> {
        Round { world: &self.world, team: self.everyone.backend(), operation, site }
    }
}

/// A second handle to `pe`, with which a binding's other threads can make streams and views while `pe`
/// is in a host collective.
///
/// # Safety
/// It makes no collective call, and no call at all once `pe` has begun to finish. Dropping it before
/// that ends the world.
pub unsafe fn second_handle<B: Shmem>(pe: &Pe<B>) -> Pe<B> {
    Pe {
        backend: pe.backend.clone(),
        world: pe.world.clone(),
        allocator: RefCell::new(Allocator::new(Some(0), GRAIN)),
        slots: RefCell::new(Slots::new(0)),
        timeout: pe.timeout,
        everyone: pe.everyone.clone(),
        node: pe.node.clone(),
        shared: pe.shared.clone(),
        lane: None,
    }
}

/// [`Pe::finish`], unless any PE `is_stuck` with work that nobody needs. Then the PEs only pass a barrier and
/// abandon the world, which ends that work's waits.
///
/// # Errors
/// As for [`Pe::finish`].
#[track_caller]
pub fn finish_or_abandon(pe: Pe<impl Shmem>, is_stuck: bool) -> Result<()> {
    let site = Location::caller();
    let _span = pe.collective_span(Operation::Finish, site, pe.world(), 0);
    pe.wind_down(is_stuck, site)
        .map_err(|error| pe.world.explain(error))
        .inspect_err(|error| pe.backend.fail(error))?;
    if let Some(tracer) = pe.world.tracer().filter(|_| pe.rank() == 0) {
        watching::finish_trace(tracer.path());
    }
    Ok(())
}

impl<B: Shmem> Drop for Pe<B> {
    fn drop(&mut self) {
        let has_finished = self.world.finished.swap(true, Relaxed);
        self.world.watch.get().inspect(|watch| watch.end());
        if let Some(liveness) = self.world.liveness.get() {
            liveness.leave((!has_finished).then(|| match self.check() {
                Err(Error::PeerFailed { pe, .. }) => pe,
                _ => self.rank(),
            }));
        }
        if !has_finished {
            self.backend.abandon(&Error::Finished);
        }
    }
}

impl<B: Shmem> fmt::Debug for Pe<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PE {} of {} on {}", self.rank(), self.n_pes(), self.backend_name())
    }
}
