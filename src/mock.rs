//! Finds SHMEM bugs in `cargo test`: races, deadlocks, mismatched collectives and unfinished work.
//!
//! The closure runs once for each of many seeds, on a simulated network that delays and reorders all
//! that it may. A pass covers only the paths that those runs took.
//! [The guide](crate::manual::testing) has the rules.
//!
//! ```should_panic
//! use anyshmem::{Cmp, SignalOp};
//!
//! anyshmem::mock::run(2, |pe| {
//!     let (inbox, outbox) = (pe.alloc::<u32>(8)?, pe.alloc::<u32>(8)?);
//!     let (arrived, stream, peer) = (pe.signal()?, pe.stream()?, 1 - pe.rank());
//!     stream.put(&inbox, &outbox, peer)?;
//!     // A race: without a `fence` here, the signal can overtake the data.
//!     stream.send_signal(&arrived, SignalOp::Set(1), peer)?;
//!     stream.wait_until(&arrived, Cmp::Ge(1))?;
//!     stream.synchronize()?;
//!     pe.to_vec(&inbox)
//! });
//! ```

use shmem_backend_mock::CheckShmem;
#[doc(inline)]
pub use shmem_backend_mock::{Builder, Report, ReportKind, binding};

use crate::{AnyShmem, Pe, Result};

/// The options of a checked run; [`Builder`] documents them.
pub type Checker = Builder<AnyShmem>;

/// Runs `program` on `n_pes` PEs, once for each default seed, and gives each PE's result under the
/// first. [`Checker`] has the options.
///
/// # Panics
/// With the [`Report`], if a seed uncovers a fault or a PE fails.
#[track_caller]
pub fn run<T: Send>(n_pes: usize, program: impl Fn(&Pe) -> Result<T> + Sync) -> Vec<T> {
    Checker::new(n_pes).run(program)
}

impl From<CheckShmem> for AnyShmem {
    fn from(backend: CheckShmem) -> Self {
        Self::new(backend)
    }
}
