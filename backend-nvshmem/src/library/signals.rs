//! The signal updates that NVSHMEM would lose.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_int;

use shmem_api::{Error, Operation, Result, SignalOp};
use shmem_gpu::internal::Atomics;

use crate::error::NAME;
use crate::sys::nvshmem::{NVSHMEM_SIGNAL_ADD, NVSHMEM_SIGNAL_SET};

pub struct Signals {
    /// False once it is known that an add would be a GPU atomic over a link that has none.
    pub has_adds: bool,
    /// The values that graphs set, on a driver without stream writes.
    constants: Option<RefCell<HashMap<u64, &'static u64>>>,
}

impl Signals {
    pub fn new(has_stream_writes: bool) -> Self {
        Self { has_adds: true, constants: (!has_stream_writes).then(RefCell::default) }
    }

    pub fn encode(&self, op: SignalOp) -> Result<(u64, c_int)> {
        match op {
            SignalOp::Set(value) => Ok((value, NVSHMEM_SIGNAL_SET as c_int)),
            SignalOp::Add(value) if self.has_adds => Ok((value, NVSHMEM_SIGNAL_ADD as c_int)),
            SignalOp::Add(_) => Err(Atomics::None.refusal(NAME, Operation::Signal)),
            _ => {
                Err(Error::Vendor { call: "signalling", message: format!("NVSHMEM has no {op:?}") })
            }
        }
    }

    /// Without stream writes, NVSHMEM sets a mapped signal by a copy from its own stack, which a
    /// graph would read long after the call. In that case, this gives a lasting source to copy from.
    pub fn source_for_graph(
        &self,
        op: SignalOp,
        is_capturing: impl FnOnce() -> Result<bool>,
    ) -> Result<Option<usize>> {
        let (Some(constants), SignalOp::Set(value)) = (&self.constants, op) else {
            return Ok(None);
        };
        Ok(is_capturing()?.then(|| {
            let mut constants = constants.borrow_mut();
            let source = *constants.entry(value).or_insert_with(|| Box::leak(Box::new(value)));
            std::ptr::from_ref(source) as usize
        }))
    }
}
