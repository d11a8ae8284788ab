//! Symmetric segments from the vendor, and private memory from the driver.

use std::any::Any;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use shmem_api::backend::{Event, PrivateMemory, Site};
use shmem_api::internal::Wire;
use shmem_api::{Error, Operation, Result, SymmetricAlloc};

use super::Gpu;
use super::drain::DeviceDrain;
use crate::kernels::Control;

pub(super) struct Heap(pub Arc<Gpu>);

impl Heap {
    /// The size and address of a block that holds `size` bytes, unless the device has no room.
    fn private_block(&self, size: usize) -> Result<Option<(usize, usize)>> {
        let gpu = &self.0;
        if let Some(block) = gpu.recycler.reuse(size) {
            return Ok(Some(block));
        }
        let mut address = gpu.driver().alloc(size)?;
        if address.is_none() && !gpu.recycler.memory.lock().is_empty() {
            DeviceDrain::make_way(gpu, format!("{size} bytes of the GPU's memory"))?;
            gpu.recycler.free_memory(&gpu.health)?;
            address = gpu.driver().alloc(size)?;
        }
        Ok(address.map(|address| (size, address)))
    }
}

// SAFETY: segments are the vendor's symmetric allocations, aligned to 256 and never freed; `grow` checks
// that they lie at one offset from every base.
unsafe impl SymmetricAlloc for Heap {
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        let Gpu { context, health, .. } = &*self.0;
        let address = loop {
            match health.wait_in_library("allocation", move |library| library.malloc(bytes, 256))? {
                None => return Ok(None),
                Some(address) if address > context.base => break address,
                // Another user of the library left a gap before our base, which is now filled.
                Some(_) => {}
            }
        };
        let (offset, library) = (address - context.base, context.library()?);
        for (pe, base) in context.bases.iter().enumerate() {
            let Some(base) = base else { continue };
            // SAFETY: the address is symmetric, and the PE exists.
            if unsafe { library.peer_address(address, pe) } != Some(base + offset) {
                let message = format!("PE {pe}'s heap is not mapped in one piece");
                return Err(Error::Vendor { call: "malloc", message });
            }
        }
        drop(library);
        let word = offset_of!(Control, heap_bytes);
        // SAFETY: the word lies in the control block.
        unsafe {
            health.publish(word, health.peek(context.rank, word)?.max((offset + bytes) as u64))
        }?;
        Ok(Some(offset))
    }

    fn headroom(&self) -> usize {
        let gpu = &*self.0;
        let share = gpu.driver().free_memory().unwrap_or(0) / gpu.context.topology().sharers;
        gpu.context.library().map_or(0, |library| library.headroom(share))
    }

    fn is_fixed(&self) -> bool {
        self.0.context.library().is_ok_and(|library| library.facts().has_fixed_heap)
    }

    fn granularity(&self) -> usize {
        128 << 20
    }

    fn base(&self, pe: usize) -> Option<usize> {
        *self.0.context.bases.get(pe)?
    }

    unsafe fn prepare(&self, block: Range<usize>, _: Site) -> Result<()> {
        // SAFETY: the block lies in the heap.
        unsafe { self.0.health.host.clear(self.0.context.base + block.start, block.len()) }
    }

    fn begin_await_device(&self) -> Result<Option<Arc<dyn Event>>> {
        Ok(Some(DeviceDrain::begin(&self.0)?))
    }

    fn outlive_finish(&self) -> bool {
        self.0.keeps_heap.store(true, Ordering::Relaxed);
        true
    }

    fn alloc_private(&self, bytes: usize) -> Result<Arc<dyn PrivateMemory>> {
        let gpu = &self.0;
        let block = self.private_block(bytes.max(256))?.ok_or_else(|| Error::Invalid {
            operation: Operation::Alloc,
            reason: format!("the GPU has no room for {bytes} bytes; ask for less"),
        })?;
        let memory = Private { gpu: gpu.clone(), block };
        // SAFETY: the block is at least that long, and ours alone.
        unsafe { gpu.health.host.clear(memory.address(), bytes) }?;
        Ok(Arc::new(memory))
    }

    unsafe fn register_host(
        &self,
        host: Range<usize>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<dyn PrivateMemory>> {
        let _open = self.0.context.open()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.registered.add(&self.0, host, owner) }
    }
}

struct Private {
    gpu: Arc<Gpu>,
    /// Its size and address.
    block: (usize, usize),
}

impl PrivateMemory for Private {
    fn address(&self) -> usize {
        self.block.1
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        self.gpu.recycler.memory.lock().insert(self.block);
    }
}
