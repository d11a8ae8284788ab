//! The private memory of a PE on the CPU.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Room, available_memory};
use crate::backend::PrivateMemory;
use crate::{Error, Operation, Result};

/// Asking the system for its free memory costs more than a smaller allocation does.
const WORTH_ASKING: usize = 1 << 20;
/// Other PEs may be taking the same free memory, so it is asked for again after each step.
const STEP: usize = 16 << 20;
const SMALLEST_PAGE: usize = 4 << 10;

/// Atomics only because they may be written behind a shared reference.
struct Words(Box<[AtomicU64]>);

impl PrivateMemory for Words {
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}

/// Allocates zeroed host memory and writes its pages, since Linux kills a process that it has granted
/// more than there is.
///
/// # Errors
/// [`Error::Invalid`] if there is no room.
pub fn alloc_on_host(bytes: usize) -> Result<Arc<dyn PrivateMemory>> {
    alloc_within(bytes, available_memory)
}

fn alloc_within(bytes: usize, mut room: impl FnMut() -> usize) -> Result<Arc<dyn PrivateMemory>> {
    let no_room = || {
        let limit = Room::for_malloc().cause();
        let reason = format!("the host has no room for {bytes} bytes within {limit}; ask for less");
        Error::invalid(Operation::Alloc, reason)
    };
    let words: Box<[AtomicU64]> =
        bytemuck::try_zeroed_slice_box(bytes.div_ceil(8)).map_err(|()| no_room())?;
    for (index, step) in words.chunks(STEP / 8).enumerate() {
        let left = bytes - index * STEP;
        if left >= WORTH_ASKING && left > room() {
            return Err(no_room());
        }
        step.iter().step_by(SMALLEST_PAGE / 8).for_each(|word| word.store(0, Relaxed));
    }
    Ok(Arc::new(Words(words)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_runs_out_before_or_during_an_allocation_refuses_it() {
        let fits = |answers: &[usize]| {
            let mut answers = answers.iter();
            alloc_within(2 * STEP, || *answers.next().unwrap()).is_ok()
        };
        assert!(fits(&[2 * STEP, STEP]));
        assert!(!fits(&[2 * STEP - 1]));
        assert!(!fits(&[2 * STEP, STEP - 1]));
    }
}
