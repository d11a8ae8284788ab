//! Our kernels that call the vendor, for what its host calls cannot do with a peer that is not mapped.

use std::ffi::CStr;

use shmem_api::backend::Signature;
use shmem_api::internal::SyncArea;
use shmem_api::{Error, Operation, Result};

use crate::gpu::Gpu;
use crate::{RawKernel, RawStream};

pub(crate) struct Linked {
    pub atomic: RawKernel,
    pub acquire: RawKernel,
    pub announce: RawKernel,
    pub transfer_rows: RawKernel,
    pub plan_sends: RawKernel,
    pub plan_receives: RawKernel,
    pub fetch_parts: RawKernel,
}

impl Linked {
    /// Gives the kernels to every PE or to none, and then the reason. Collective, on the world's board.
    pub fn agree(gpu: &Gpu, board: &mut SyncArea, world: &[usize]) -> Result<Result<Self, String>> {
        if gpu.routes().has_atomics {
            return Ok(Err("a job whose PEs are all mapped does not load them".into()));
        }
        let mine = Self::load(gpu).map_err(|error| match error {
            Error::Unsupported { reason, .. } => reason,
            error => error.to_string(),
        });
        // A first link takes longer than a short SHMEM_TIMEOUT, and other hosts may have it cached.
        gpu.host_barrier()?;
        let (call, mut all) = (Signature::new(Operation::Start), vec![0; world.len()]);
        board.exchange(gpu, world, &call, &[mine.is_ok().into()], &mut all)?;
        Ok(mine.and_then(|linked| match all.iter().position(|&has| has == 0) {
            Some(pe) => Err(format!("PE {pe} could not link them, and its own error says why")),
            None => Ok(linked),
        }))
    }

    fn load(gpu: &Gpu) -> Result<Self> {
        // SAFETY: the image is our own source, linked with the running library's device code.
        let module = unsafe { gpu.load_image(&gpu.builder()?.linked()?) }?;
        let kernel = |name: &CStr| {
            // SAFETY: the module is never unloaded.
            let found = unsafe { gpu.loader()?.kernel(module, name) }?;
            let lost = || gpu.unsupported(Operation::Kernel, format!("the link lost {name:?}"));
            found.map(|facts| facts.raw).ok_or_else(lost)
        };
        Ok(Self {
            atomic: kernel(c"anyshmem_atomic")?,
            acquire: kernel(c"anyshmem_acquire")?,
            announce: kernel(c"anyshmem_announce")?,
            transfer_rows: kernel(c"anyshmem_transfer_rows")?,
            plan_sends: kernel(c"anyshmem_plan_sends")?,
            plan_receives: kernel(c"anyshmem_plan_receives")?,
            fetch_parts: kernel(c"anyshmem_fetch_parts")?,
        })
    }
}

impl Gpu {
    pub fn linked_if_any(&self) -> Option<&Linked> {
        self.linked.get()?.as_ref().ok()
    }

    /// After a wait: makes later work see what the network wrote before the awaited word.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn acquire_from_network(&self, on: RawStream) -> Result<()> {
        match self.linked_if_any().filter(|_| self.routes().has_remote_gpus) {
            // SAFETY: the kernel reads only the control block.
            Some(linked) => unsafe { self.launch(linked.acquire, 1, &self.base, on) },
            None => Ok(()),
        }
    }

    /// The kernels, or the error for an `operation` that needs them.
    pub fn linked(&self, operation: Operation) -> Result<&Linked> {
        let linked = self.linked.get().expect("the start links before it hands out the backend");
        linked.as_ref().map_err(|why| {
            let name = self.name;
            self.unsupported(
                operation,
                format!("in this job it needs {name}'s device calls, but {why}"),
            )
        })
    }
}
