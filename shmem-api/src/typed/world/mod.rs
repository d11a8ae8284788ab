//! What all the handles of one PE share.

pub(crate) mod dropped;
pub(crate) mod export;
pub(crate) mod lease;
pub(crate) mod liveness;
mod round;
pub(crate) mod span;
pub(crate) mod timeline;
pub(crate) mod timelines;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

use crate::watch::{Journal, Ranges, Watch};
use crate::{Error, Operation, Result, Settings, Shmem};
use dropped::DropList;
use export::Exports;
use liveness::{Liveness, cause_of};
pub(crate) use round::Round;
use timelines::Timelines;

pub(crate) struct World {
    pub backend: Arc<dyn Shmem>,
    pub rank: usize,
    pub n_pes: usize,
    pub finished: AtomicBool,
    pub timelines: Mutex<Timelines>,
    /// Teams with no handle left, which this PE's streams may still be using.
    pub dropped: DropList,
    /// The same for blocks of the heap.
    pub dropped_blocks: DropList,
    /// The same for private memory, which needs no agreement and so is collected more often.
    pub dropped_private: DropList,
    /// Whether that may have entries. It spares each synchronize a lock.
    pub has_dropped_private: AtomicBool,
    pub reclaim_timeout: Duration,
    pub exports: Mutex<Exports>,
    pub liveness: OnceLock<Liveness>,
    pub journal: Option<Arc<Journal>>,
    pub watch: OnceLock<Arc<Watch>>,
    ranges: Option<&'static Ranges>,
    /// The level of `tracing` from which a call is described. It is the lowest if a trace or a profiler wants that
    /// anyway, so that one branch serves all three.
    watched_from: LevelFilter,
}

impl World {
    pub fn new(backend: Arc<dyn Shmem>, settings: &Settings) -> Arc<Self> {
        let journal = if backend.is_simulated() { None } else { Journal::new() };
        let ranges = journal.as_ref().and_then(|_| Ranges::find());
        let is_watched = ranges.is_some() || journal.is_some() && settings.trace.is_some();
        Arc::new(Self {
            journal,
            ranges,
            watch: OnceLock::new(),
            watched_from: if is_watched { LevelFilter::OFF } else { LevelFilter::TRACE },
            rank: backend.rank(),
            n_pes: backend.n_pes(),
            backend,
            finished: AtomicBool::new(false),
            timelines: Mutex::default(),
            dropped: DropList::default(),
            dropped_blocks: DropList::default(),
            dropped_private: DropList::default(),
            has_dropped_private: AtomicBool::new(false),
            reclaim_timeout: settings.reclaim_timeout,
            exports: Mutex::default(),
            liveness: OnceLock::new(),
        })
    }

    #[inline]
    pub fn check_unfinished(&self) -> Result<()> {
        if self.finished.load(Relaxed) { Err(Error::Finished) } else { Ok(()) }
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_unfinished()?;
        self.backend.status().map_err(|error| self.report(error))
    }

    #[cold]
    fn report(&self, error: Error) -> Error {
        self.backend.note_reported();
        self.explain(error)
    }

    #[inline]
    pub fn check_pe(&self, rank: usize) -> Result<()> {
        if rank < self.n_pes { Ok(()) } else { Err(Error::NoSuchPe { rank, size: self.n_pes }) }
    }

    /// Checks that a handle, made in `owner`, may be used here.
    #[inline]
    pub fn check_owns(&self, owner: &World, what: &'static str) -> Result<()> {
        if std::ptr::eq(self, owner) { Ok(()) } else { Err(Error::OtherWorld { what }) }
    }

    pub fn check_not_capturing(&self, operation: Operation) -> Result<()> {
        if self.timelines.lock().is_any_capturing() {
            return Err(Error::Capturing { operation });
        }
        Ok(())
    }

    /// Passes on a backend's answer, making a fatal error stick and reach the other PEs.
    ///
    /// A success is made anew. Moving it would copy an error's worth of bytes just after a few of them
    /// were stored, and that stall is half of a small put's time.
    #[inline]
    pub fn escalate<T>(&self, answer: Result<T>) -> Result<T> {
        match answer {
            Ok(value) => Ok(value),
            Err(error) => Err(self.raise(error)),
        }
    }

    #[cold]
    pub fn raise(&self, mut error: Error) -> Error {
        if let Error::Vendor { .. } = error {
            error = cause_of(error, self.backend.status(), self.liveness.get());
        }
        error = self.explain(error);
        if error.is_fatal() {
            self.backend.fail(&error);
            self.backend.note_reported();
        }
        error
    }
}
