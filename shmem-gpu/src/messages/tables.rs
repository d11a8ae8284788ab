//! Host memory from which a kernel reads a batch that does not fit its argument.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use parking_lot::Mutex;
use shmem_api::Result;

use crate::vendor::{Driver, RawStream};

/// First a word for each block, which that sets when it ends, and then the entries. An event would not do: on HIP,
/// asking one ruins a capture of the stream that recorded it.
struct Table {
    words: &'static [AtomicU64],
    address: usize,
    blocks: usize,
}

/// They are reused and never freed, since that would wait for the whole device.
#[derive(Default)]
pub(super) struct Tables(Mutex<Vec<Table>>);

impl Tables {
    /// Calls `launch` with the device's address for a table. A graph keeps its own for good.
    ///
    /// # Safety
    /// The stream is live, and `launch` queues a kernel of that many blocks on it.
    pub unsafe fn lend(
        &self,
        driver: &dyn Driver,
        (blocks, entries): (usize, &[u64]),
        on: RawStream,
        launch: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        let len = (blocks + entries.len()).next_power_of_two();
        let is_free = |table: &mut Table| {
            table.words.len() == len
                && table.words[..table.blocks].iter().all(|it| it.load(Acquire) != 0)
        };
        let free = self.0.lock().extract_if(.., is_free).next();
        let (words, address) = match free {
            Some(table) => (table.words, table.address),
            None => driver.alloc_mapped_words(len)?,
        };
        let contents = std::iter::repeat_n(&0, blocks).chain(entries);
        words.iter().zip(contents).for_each(|(to, &word)| to.store(word, Relaxed));
        launch(address)?;
        // SAFETY: the stream is live.
        if !unsafe { driver.is_capturing(on) }? {
            self.0.lock().push(Table { words, address, blocks });
        }
        Ok(())
    }
}
