//! A tensor as Python describes it, and the checks that make it a handle.

use anyshmem::dynamic::{ElementType, signals_in};
use anyshmem::{Buffer, DType, Operation, Pe, Result, Signals, View};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::dtype;
use crate::errors::invalid;
use crate::world::Local;

/// The address, shape, type's name, element size, device, flaw and owner. A flaw says why the tensor
/// is not plain contiguous memory. The owner keeps the memory, unless stream order already does.
pub type Description =
    (usize, Vec<usize>, PyBackedStr, usize, PyBackedStr, Option<String>, Option<Py<PyAny>>);

pub struct Operand {
    operation: Operation,
    /// The argument's name.
    role: &'static str,
    address: usize,
    pub shape: Vec<usize>,
    pub dtype: PyBackedStr,
    width: usize,
    owner: Option<Py<PyAny>>,
}

impl Operand {
    /// Checks that the tensor is contiguous memory on `device`.
    pub fn new(
        operation: Operation,
        role: &'static str,
        (address, shape, dtype, width, found, flaw, owner): Description,
        device: &str,
    ) -> Result<Self> {
        if found != device {
            let reason = format!("{role} is on device {found}, but must be on {device}");
            return Err(invalid(operation, reason));
        }
        match flaw {
            Some(flaw) => Err(invalid(operation, format!("{role} {flaw}"))),
            None => Ok(Self { operation, role, address, shape, dtype, width, owner }),
        }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn number(&self) -> Option<DType> {
        dtype::named(&self.dtype)?.number
    }

    pub fn check_same_dtype(&self, other: &Self) -> Result<()> {
        if *self.dtype == *other.dtype {
            return Ok(());
        }
        let reason = format!(
            "{} has dtype {} and {} has dtype {}, but they must be the same",
            self.role, self.dtype, other.role, other.dtype
        );
        Err(invalid(self.operation, reason))
    }

    pub fn element(&self) -> ElementType {
        self.number().map_or(ElementType::Opaque(self.width), ElementType::Number)
    }

    pub fn if_symmetric(&self, local: &Local) -> Option<Buffer<u8>> {
        local.allocations.buffer(self.address, self.len() * self.width)
    }

    pub fn symmetric(&self, local: &Local) -> Result<Buffer<u8>> {
        self.if_symmetric(local).ok_or_else(|| not_symmetric(self.operation, self.role))
    }

    pub fn signals(&self, local: &Local) -> Result<Signals> {
        if !matches!(self.number(), Some(DType::I64 | DType::U64)) {
            let reason = format!("signal has dtype {}, but must be int64 or uint64", self.dtype);
            return Err(invalid(self.operation, reason));
        }
        signals_in(&self.symmetric(local)?)
    }

    pub fn into_ordinary(self, local: &Local) -> Result<View<u8>> {
        let (pointer, bytes) = self.extent();
        // SAFETY: a live tensor has this memory on this device. The owner keeps it, or else PyTorch
        // reuses it only behind this stream's work.
        unsafe {
            match self.owner {
                Some(owner) => local.pe.adopt_memory(pointer, bytes, owner),
                None => local.pe.adopt_memory(pointer, bytes, ()),
            }
        }
    }

    pub fn into_registered(self, pe: &Pe) -> Result<View<u8>> {
        let (pointer, bytes) = self.extent();
        // SAFETY: a live tensor has this host memory, and a host tensor always comes with its owner.
        unsafe { pe.register_host_memory(pointer, bytes, self.owner) }
    }

    fn extent(&self) -> (*mut u8, usize) {
        (std::ptr::with_exposed_provenance_mut(self.address), self.len() * self.width)
    }
}

pub fn not_symmetric(operation: Operation, role: &str) -> anyshmem::Error {
    let reason = format!(
        "{role} is not symmetric; use this PE's own tensor from anyshmem.zeros or anyshmem.zeros_array, \
         or a view of one, and not a copy"
    );
    invalid(operation, reason)
}
