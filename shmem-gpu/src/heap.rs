//! Symmetric segments from the vendor, and private memory from the driver.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use shmem_api::backend::{Event, PrivateMemory, Site};
use shmem_api::{Error, Operation, Result, SymmetricAlloc};

use crate::gpu::Gpu;
use crate::waiting::DeviceDrain;

pub(crate) struct Heap(pub Arc<Gpu>);

// SAFETY: segments are the vendor's symmetric allocations, aligned to 256 and never freed; `grow` checks
// that they lie at one offset from every base.
unsafe impl SymmetricAlloc for Heap {
    unsafe fn grow(&self, bytes: usize) -> Result<Option<usize>> {
        let gpu = &*self.0;
        let address = loop {
            match gpu.wait_in_library("allocation", move |library| library.malloc(bytes, 256))? {
                None => return Ok(None),
                Some(address) if address > gpu.base => break address,
                // Another user of the library left a gap before our base, which is now filled.
                Some(_) => {}
            }
        };
        let (offset, library) = (address - gpu.base, gpu.library()?);
        for (pe, base) in gpu.bases.iter().enumerate().filter_map(|(pe, base)| Some((pe, (*base)?)))
        {
            // SAFETY: the address is symmetric, and the PE exists.
            if unsafe { library.peer_address(address, pe) } != Some(base + offset) {
                return Err(Error::Vendor {
                    call: "malloc",
                    message: format!("PE {pe}'s heap is not mapped in one piece"),
                });
            }
        }
        Ok(Some(offset))
    }

    fn headroom(&self) -> usize {
        let gpu = &*self.0;
        let share = gpu.driver.free_memory().unwrap_or(0) / gpu.routes().sharers;
        gpu.library().map_or(0, |library| library.headroom(share))
    }

    fn is_fixed(&self) -> bool {
        self.0.library().is_ok_and(|library| library.has_fixed_heap())
    }

    fn granularity(&self) -> usize {
        128 << 20
    }

    fn base(&self, pe: usize) -> Option<usize> {
        *self.0.bases.get(pe)?
    }

    unsafe fn prepare(&self, block: Range<usize>, _: Site) -> Result<()> {
        // SAFETY: the block lies in the heap.
        self.0.on_lane(|stream| unsafe {
            self.0.fill(self.0.base + block.start, block.len(), 0, stream)
        })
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
        let spent = {
            let mut spent = gpu.spent.memory.lock();
            let least = spent.range((bytes, 0)..).next().copied();
            let fitting = least.filter(|&(size, _)| size / 2 <= bytes.max(256));
            fitting.and_then(|block| spent.take(&block)).map(|(size, address)| (address, size))
        };
        let fresh = || {
            Ok::<_, Error>(
                gpu.driver.alloc(bytes.max(256))?.map(|address| (address, bytes.max(256))),
            )
        };
        let mut block = if spent.is_some() { spent } else { fresh()? };
        if block.is_none() {
            gpu.spent.free_memory(&*gpu.driver)?;
            block = fresh()?;
        }
        let block = block.ok_or_else(|| Error::Invalid {
            operation: Operation::Alloc,
            reason: format!("the GPU has no room for {bytes} bytes; ask for less"),
        })?;
        let memory = Private { gpu: gpu.clone(), block };
        // SAFETY: the block is at least that long, and ours alone.
        gpu.on_lane(|stream| unsafe { gpu.fill(block.0, bytes, 0, stream) })?;
        Ok(Arc::new(memory))
    }

    unsafe fn register_host(
        &self,
        host: Range<usize>,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Arc<dyn PrivateMemory>> {
        let _open = self.0.open()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.spent.registered.add(&*self.0.driver, host, owner) }
    }
}

struct Private {
    gpu: Arc<Gpu>,
    block: (usize, usize),
}

impl PrivateMemory for Private {
    fn address(&self) -> usize {
        self.block.0
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let (address, size) = self.block;
        self.gpu.spent.memory.lock().insert((size, address));
    }
}
