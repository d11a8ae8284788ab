//! What a job does, as seen from outside. This is not public API: it may change in any release.
//!
//! Each PE always keeps a *journal* of the calls that can wait or end a wait, in memory that its user's other
//! processes can map. [`status`] explains a job from its journals, and so needs nothing of a PE that is stopped.
//! With `SHMEM_TRACE`, the same description of every call also goes to a [`trace`], with its times.

mod call;
mod file_lock;
mod journal;
mod line;
mod monitor;
mod pages;
mod ranges;
mod shelf;
mod snapshot;
pub mod status;
mod text;
pub mod trace;

use std::sync::Arc;
use std::time::Duration;

pub use call::About;
pub(crate) use journal::{Identity, Inside, Journal, Lane, team_key};
pub use line::{OnBehalfOf, on_behalf_of};
pub(crate) use ranges::{Range, Ranges};
pub use text::{list_of, plain};

/// What the monitor's thread looks after for one PE.
pub(crate) struct Watch {
    pub journal: Arc<Journal>,
    pub tracer: Option<trace::Tracer>,
    /// How long a wait lasts before the job's status is printed.
    pub patience: Duration,
    /// The process of this host's first PE.
    pub first_process: u64,
}

impl Watch {
    pub fn begin(self) -> Arc<Self> {
        let watch = Arc::new(self);
        monitor::add(&watch);
        watch
    }

    /// Hides the PE from `status`, and writes the rest of its trace.
    pub fn end(self: &Arc<Self>) {
        if self.journal.is_own() {
            self.journal.withdraw();
            monitor::remove(self);
            self.tracer.iter().for_each(trace::Tracer::close);
        }
    }
}
