//! The access to heaps that barriers need.

use std::time::Duration;

use super::{LastCall, Poller, SyncArea};
use crate::{Error, Result};

const TIME_TO_EXPLAIN: Duration = Duration::from_millis(2);

/// Blocking access to the heap, as a [`SyncArea`] needs it.
///
/// # Safety
/// For each unsafe method: the PE exists, and the bytes lie in the heap.
#[allow(
    clippy::missing_safety_doc,
    clippy::missing_errors_doc,
    reason = "stated once; all errors are fatal"
)]
pub trait Wire {
    /// This PE's rank.
    fn rank(&self) -> usize;
    /// How to wait, and for how long.
    fn polling(&self) -> (Poller, Duration);
    /// Whether any PE has failed. It need not be cheap.
    fn health(&self) -> Result<()>;
    /// Writes this PE's heap.
    unsafe fn post(&self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Writes a word of this PE's heap, so that whoever sees it also sees what was posted before.
    unsafe fn publish(&self, offset: usize, word: u64) -> Result<()>;
    /// Reads a published word.
    unsafe fn peek(&self, pe: usize, offset: usize) -> Result<u64>;
    /// Reads any PE's heap.
    unsafe fn fetch(&self, pe: usize, offset: usize, bytes: &mut [u8]) -> Result<()>;
    /// Keeps this PE's last call where its peers can read it.
    fn note(&self, call: &LastCall) -> Result<()>;
    /// What a PE has last noted.
    fn last_call(&self, pe: usize) -> Result<LastCall>;
    /// Describes the last calls of `pes`, for a timeout.
    fn last_calls(&self, missing: &[usize], pes: &[usize]) -> String;

    /// Comes before an error that is explained from the memory of `size` PEs. In a large team all would
    /// do that at once, so lower ranks go first. If one of them ends the world, this gives its error.
    fn await_turn_to_explain(&self, size: usize) -> Result<()> {
        let turn = if SyncArea::is_large(size) { self.rank() % size } else { 0 };
        let never = || Ok(None::<()>);
        self.polling().0.until(TIME_TO_EXPLAIN * turn as u32, || self.health(), never).map(drop)
    }

    /// The error of a wait that any of the world's `n_pes` could have ended.
    #[cold]
    fn explain_timeout(&self, n_pes: usize, waiting_for: String, missing: Vec<usize>) -> Error {
        if let Err(error) = self.await_turn_to_explain(n_pes) {
            return error;
        }
        let last_calls = self.last_calls(&missing, &Vec::from_iter(0..n_pes));
        Error::Timeout {
            pe: self.rank(),
            waiting_for,
            missing,
            last_calls,
            after: self.polling().1,
        }
    }
}
