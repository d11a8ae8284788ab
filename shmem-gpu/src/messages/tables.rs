//! Host memory from which a kernel reads a batch that does not fit its argument.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use shmem_api::Result;

use crate::vendor::{Driver, RawEvent, RawStream};

struct Table {
    words: &'static [AtomicU64],
    address: usize,
    /// After the last kernel that reads it.
    read: RawEvent,
}

/// They are reused and never freed, since that would wait for the whole device.
#[derive(Default)]
pub(super) struct Tables(Mutex<Vec<Table>>);

impl Tables {
    /// Calls `launch` with the device's address for a copy of `words`. A graph keeps its copy for good.
    ///
    /// # Safety
    /// The stream is live, and only what `launch` queues on it reads the copy.
    pub unsafe fn lend(
        &self,
        driver: &dyn Driver,
        words: &[u64],
        on: RawStream,
        launch: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        let len = words.len().next_power_of_two();
        // SAFETY: events are never destroyed.
        let is_free = |table: &mut Table| unsafe {
            table.words.len() == len && driver.is_done(table.read) == Ok(true)
        };
        let free = self.0.lock().extract_if(.., is_free).next();
        let table = free.map_or_else(|| Self::allocate(driver, len), Ok)?;
        table.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
        launch(table.address)?;
        // SAFETY: the stream is live, and events are never destroyed.
        unsafe {
            if !driver.is_capturing(on)? {
                driver.record(table.read, on)?;
                self.0.lock().push(table);
            }
        }
        Ok(())
    }

    fn allocate(driver: &dyn Driver, len: usize) -> Result<Table> {
        let (words, address) = driver.alloc_mapped_words(len)?;
        Ok(Table { words, address, read: driver.create_event()? })
    }
}
