//! A tensor argument, and the checks that make it a handle.

use std::borrow::Cow;

use anyshmem::dynamic::{ElementType, Memory, signals_in};
use anyshmem::{Buffer, DType, Operation, Pe, Result, Signals, View};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use smallvec::SmallVec;

use crate::dtype::{self, Known};
use crate::errors::invalid;
use crate::world::Local;

/// The address, shape, type's name, element size, device, flaw and owner. A flaw says why the tensor
/// is not plain contiguous memory. The owner keeps the memory, unless stream order already does.
pub type Description =
    (usize, Vec<usize>, PyBackedStr, usize, PyBackedStr, Option<String>, Option<Py<PyAny>>);

pub type Shape = SmallVec<[usize; 4]>;

/// Contiguous elements on the PE's device.
pub struct Contents {
    address: usize,
    shape: Shape,
    dtype: Cow<'static, str>,
    width: usize,
    number: Option<DType>,
    owner: Option<Py<PyAny>>,
}

impl Contents {
    pub fn new(address: usize, shape: Shape, dtype: &Known, owner: Option<Py<PyAny>>) -> Self {
        let Known { name, width, number, .. } = *dtype;
        Self { address, shape, dtype: name.into(), width, number, owner }
    }
}

pub struct Operand {
    operation: Operation,
    /// The argument's name.
    pub role: &'static str,
    contents: Contents,
}

/// An operand's memory, with what keeps it until the stream has passed a call.
pub enum Held {
    Symmetric(Buffer<u8>),
    Adopted(View<u8>),
    InStreamOrder(Memory<'static>),
}

impl Held {
    pub fn memory(&self) -> Memory<'_> {
        match self {
            Self::Symmetric(buffer) => Memory::Symmetric(buffer),
            Self::Adopted(view) => Memory::Local(view),
            Self::InStreamOrder(memory) => *memory,
        }
    }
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
        if let Some(flaw) = flaw {
            return Err(invalid(operation, format!("{role} {flaw}")));
        }
        let (number, dtype) =
            (dtype::named(&dtype).and_then(|known| known.number), dtype.to_string());
        let contents =
            Contents { address, shape: shape.into(), dtype: dtype.into(), width, number, owner };
        Ok(Self { operation, role, contents })
    }

    pub fn plain(operation: Operation, role: &'static str, contents: Contents) -> Self {
        Self { operation, role, contents }
    }

    pub fn address(&self) -> usize {
        self.contents.address
    }

    pub fn shape(&self) -> &[usize] {
        &self.contents.shape
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// A tensor with no dimension is one row.
    pub fn rows(&self) -> usize {
        self.shape().first().copied().unwrap_or(1)
    }

    /// The elements in a row.
    pub fn row_len(&self) -> usize {
        self.shape().iter().skip(1).product()
    }

    pub fn row_bytes(&self) -> usize {
        self.row_len() * self.contents.width
    }

    pub fn dtype(&self) -> &str {
        &self.contents.dtype
    }

    pub fn number(&self) -> Option<DType> {
        self.contents.number
    }

    pub fn check_same_dtype(&self, other: &Self) -> Result<()> {
        if self.dtype() == other.dtype() {
            return Ok(());
        }
        let reason = format!(
            "{} has dtype {} and {} has dtype {}, but they must be the same",
            self.role,
            self.dtype(),
            other.role,
            other.dtype()
        );
        Err(invalid(self.operation, reason))
    }

    pub fn check_shape(&self, expected: &[usize], meaning: &str) -> Result<()> {
        let (role, found) = (self.role, self.shape());
        if found == expected {
            return Ok(());
        }
        let reason = format!("{role} has shape {found:?}, but must have {expected:?}, {meaning}");
        Err(invalid(self.operation, reason))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let end = |it: &Self| it.address() + it.extent().1;
        self.address().max(other.address()) < end(self).min(end(other))
    }

    pub fn element(&self) -> ElementType {
        self.number().map_or(ElementType::Opaque(self.contents.width), ElementType::Number)
    }

    fn if_symmetric(&self, local: &Local) -> Option<Buffer<u8>> {
        local.allocations.buffer(self.address(), self.extent().1)
    }

    pub fn symmetric(&self, local: &Local) -> Result<Buffer<u8>> {
        self.if_symmetric(local).ok_or_else(|| not_symmetric(self.operation, self.role))
    }

    pub fn signals(&self, local: &Local) -> Result<Signals> {
        self.check_words()?;
        signals_in(&self.symmetric(local)?)
    }

    pub fn check_words(&self) -> Result<()> {
        if matches!(self.number(), Some(DType::I64 | DType::U64)) {
            return Ok(());
        }
        let reason =
            format!("{} has dtype {}, but must be int64 or uint64", self.role, self.dtype());
        Err(invalid(self.operation, reason))
    }

    /// It gives the owner away, and so is called once.
    pub fn hold(&mut self, local: &Local) -> Result<Held> {
        if let Some(buffer) = self.if_symmetric(local) {
            return Ok(Held::Symmetric(buffer));
        }
        let (pointer, bytes) = self.extent();
        // SAFETY: a live tensor has this memory on this device. The owner keeps it, or else PyTorch
        // reuses it only behind this stream's work.
        unsafe {
            match self.contents.owner.take() {
                Some(owner) => local.pe.adopt_memory(pointer, bytes, owner).map(Held::Adopted),
                None => Ok(Held::InStreamOrder(Memory::foreign(self.address(), bytes))),
            }
        }
    }

    pub fn into_registered(self, pe: &Pe) -> Result<View<u8>> {
        let (pointer, bytes) = self.extent();
        // SAFETY: a live tensor has this host memory, and a host tensor always comes with its owner.
        unsafe { pe.register_host_memory(pointer, bytes, self.contents.owner) }
    }

    fn extent(&self) -> (*mut u8, usize) {
        (std::ptr::with_exposed_provenance_mut(self.address()), self.len() * self.contents.width)
    }
}

pub fn not_symmetric(operation: Operation, role: &str) -> anyshmem::Error {
    let reason = format!(
        "{role} is not symmetric; use this PE's own tensor from anyshmem.zeros or anyshmem.zeros_array, \
         or a view of one, and not a copy"
    );
    invalid(operation, reason)
}
