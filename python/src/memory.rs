//! Symmetric allocations, which DLPack consumers own, and registered host memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use anyshmem::dynamic::{self, Export};
use anyshmem::{Buffer, DType, Device, DlPack, Error, Operation, Pe, Result, Shmem, View};
use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};

use crate::capsule;
use crate::dtype::{self, KNOWN, Known};
use crate::errors::{exception, invalid, natural};
use crate::operand::{Description, Operand, not_symmetric};
use crate::world::{Local, Shared, World};

/// One PE's copy of an allocation.
struct Allocation {
    buffer: Buffer<u8>,
    export: Export,
}

impl Allocation {
    fn new(Shared { heaps, .. }: &Shared, pe: &Pe, buffer: Buffer<u8>) -> Result<Arc<Self>> {
        let export = Export::new(&buffer)?;
        heaps.extent.fetch_max(export.address() + buffer.len() - heaps.bases[pe.rank()], Relaxed);
        Ok(Arc::new(Self { buffer, export }))
    }
}

/// Finds this PE's own allocations by address, and keeps none alive.
pub struct Allocations {
    by_address: BTreeMap<usize, Weak<Allocation>>,
    /// Stands for every tensor with no elements, whose address means nothing.
    empty: Buffer<u8>,
}

impl Allocations {
    pub fn new(pe: &Pe) -> Result<Self> {
        Ok(Self { by_address: BTreeMap::new(), empty: pe.alloc(0)? })
    }

    /// Forgets the dropped allocations whose place this one takes, which would hide it.
    fn add(&mut self, allocation: &Arc<Allocation>) {
        let start = allocation.export.address();
        let place = start..start + allocation.buffer.len();
        while let Some((&dropped, _)) = self.by_address.range(place.clone()).next() {
            self.by_address.remove(&dropped);
        }
        self.by_address.insert(start, Arc::downgrade(allocation));
    }

    fn around(&self, address: usize) -> Option<(Arc<Allocation>, usize)> {
        let (start, allocation) = self.by_address.range(..=address).next_back()?;
        let (allocation, offset) = (allocation.upgrade()?, address - start);
        (offset < allocation.buffer.len()).then_some((allocation, offset))
    }

    pub fn buffer(&self, address: usize, bytes: usize) -> Option<Buffer<u8>> {
        if bytes == 0 {
            return Some(self.empty.clone());
        }
        let (allocation, offset) = self.around(address)?;
        allocation.buffer.slice(offset..offset + bytes).ok()
    }
}

/// Where this PE sees the heaps.
pub struct Heaps {
    /// By PE, with 0 for one that is not mapped.
    bases: Vec<usize>,
    mapped: BTreeSet<usize>,
    /// No allocation has ever reached beyond this offset.
    extent: AtomicUsize,
}

impl Heaps {
    pub fn new(backend: &impl Shmem) -> Self {
        let bases = (0..backend.n_pes()).map(|pe| backend.heap().base(pe));
        let mapped = bases.clone().flatten().collect();
        Self { bases: bases.map(Option::unwrap_or_default).collect(), mapped, extent: 0.into() }
    }

    /// Each mapped heap, as far as it has been used.
    pub fn in_use(&self) -> impl Iterator<Item = Range<usize>> {
        self.mapped.iter().map(|&base| base..base + self.extent.load(Relaxed))
    }

    fn contain(&self, address: usize) -> bool {
        let base = self.mapped.range(..=address).next_back();
        base.is_some_and(|base| address - base < self.extent.load(Relaxed))
    }
}

/// Symmetric memory for any DLPack consumer, such as `numpy.from_dlpack`.
#[pyclass(frozen, module = "anyshmem")]
pub struct Array {
    /// `None` once it has been freed.
    allocation: Mutex<Option<Arc<Allocation>>>,
    shape: Vec<usize>,
    dtype: &'static Known,
}

impl Array {
    fn of_bytes(allocation: Arc<Allocation>) -> Self {
        let shape = vec![allocation.buffer.len()];
        Self { allocation: Mutex::new(Some(allocation)), shape, dtype: dtype::BYTE }
    }

    /// The bytes of `buffer`, which compiled code will know to be symmetric.
    pub fn lend(shared: &Shared, pe: &Pe, buffer: Buffer<u8>) -> Result<Self> {
        Ok(Self::of_bytes(Allocation::new(shared, pe, buffer)?))
    }

    fn allocation(&self) -> PyResult<Arc<Allocation>> {
        let allocation = self.allocation.lock().clone();
        allocation.ok_or_else(|| PyValueError::new_err("this array has been freed"))
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name
    }

    fn __dlpack_device__(&self) -> PyResult<(u32, usize)> {
        use dlpack_ffi::DLDeviceType as Type;
        Ok(match self.allocation()?.export.device() {
            Device::Cuda(ordinal) => (Type::kDLCUDA.0, ordinal),
            Device::Hip(ordinal) => (Type::kDLROCM.0, ordinal),
            _ => (Type::kDLCPU.0, 0),
        })
    }

    /// The array has no work of its own for `stream` to wait for.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[allow(unused_variables, reason = "Python passes it by name")] stream: Option<i128>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, usize)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let device = self.__dlpack_device__()?;
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != device) {
            return Err(PyBufferError::new_err("import the array where it is, and then copy it"));
        }
        let Known { code, width, .. } = *self.dtype;
        // SAFETY: the allocation was made for this shape and type.
        let tensor = unsafe { DlPack::of(self.allocation()?, &self.shape, code, width) }
            .map_err(exception)?;
        capsule::wrap(py, tensor, max_version.is_some_and(|(major, _)| major >= 1))
    }

    /// Like a tensor's shallow copy, it shares the memory.
    fn __copy__(&self) -> PyResult<Self> {
        let allocation = Mutex::new(Some(self.allocation()?));
        Ok(Self { allocation, shape: self.shape.clone(), dtype: self.dtype })
    }

    fn __repr__(&self) -> String {
        format!("anyshmem.Array(shape={:?}, dtype={:?})", self.shape, self.dtype.name)
    }
}

impl AsRef<Export> for Allocation {
    fn as_ref(&self) -> &Export {
        &self.export
    }
}

/// With a `width`, the dtype can be any, and the array holds the bytes.
#[pyfunction]
pub fn allocate(
    py: Python<'_>,
    world: &World,
    shape: Vec<i64>,
    dtype: String,
    width: Option<usize>,
) -> PyResult<Array> {
    world.call_on_host(py, move |pe, shared| {
        let known = dtype::named(&dtype);
        let admitted = || {
            let shape = shape.iter().map(|&len| natural(Operation::Alloc, "a dimension", len));
            let width = width.or(known.map(|known| known.width)).ok_or_else(|| unknown(&dtype))?;
            Ok((shape.collect::<Result<Vec<_>>>()?, width))
        };
        // A request with no dimension is refused too, and so tells the other PEs.
        let (shape, size) = admitted().inspect_err(|_: &Error| drop(pe.tensor(&[], DType::U8)))?;
        let mut buffer = dynamic::alloc(pe, &shape, &dtype, size)?;
        // Even an empty tensor gets a byte, so that its storage has an address to be found by.
        if buffer.is_empty() {
            buffer = pe.alloc(1)?;
        }
        let allocation = Allocation::new(shared, pe, buffer)?;
        shared.local()?.allocations.add(&allocation);
        let bytes = Array::of_bytes(allocation);
        Ok(match (width, known) {
            (None, Some(dtype)) => Array { shape, dtype, ..bytes },
            _ => bytes,
        })
    })
}

fn unknown(dtype: &str) -> Error {
    let names: Vec<_> = KNOWN.iter().map(|known| known.name).collect();
    invalid(Operation::Alloc, format!("dtype {dtype:?} is not one of {}", names.join(", ")))
}

/// The bytes of `pe`'s copy of the allocation at `address`. For `free`, `pe` is `None`, and so is the
/// result if there is no such allocation.
#[pyfunction]
pub fn hold(
    py: Python<'_>,
    world: &World,
    address: usize,
    pe: Option<i64>,
) -> PyResult<Option<Array>> {
    world.call(py, |local| {
        let own = local.allocations.around(address).map(|(allocation, _)| allocation);
        let Some(pe) = pe else { return Ok(own.map(Array::of_bytes)) };
        peer(local, own.as_deref(), pe).map(|peer| Some(Array::of_bytes(peer)))
    })
}

#[pyfunction]
pub fn peer_array(py: Python<'_>, world: &World, array: &Array, pe: i64) -> PyResult<Array> {
    let own = array.allocation()?;
    let allocation = Mutex::new(Some(world.call(py, |local| peer(local, Some(&own), pe))?));
    Ok(Array { allocation, shape: array.shape.clone(), dtype: array.dtype })
}

fn peer(local: &Local, own: Option<&Allocation>, pe: i64) -> Result<Arc<Allocation>> {
    let operation = Operation::PeerAccess;
    let buffer = own.ok_or_else(|| not_symmetric(operation, "the tensor"))?.buffer.clone();
    let view = local.pe.peer_view(&buffer, natural(operation, "pe", pe)?)?.ok_or_else(|| {
        invalid(operation, format!("PE {pe} is not mapped here; copy with anyshmem.get instead"))
    })?;
    Ok(Arc::new(Allocation { export: Export::new(&view)?, buffer }))
}

#[pyfunction]
pub fn free(py: Python<'_>, world: &World, array: Option<&Array>) -> PyResult<()> {
    let allocation = array.and_then(|array| array.allocation.lock().take());
    world.call_on_host(py, move |pe, shared| match allocation.map(Arc::try_unwrap) {
        Some(Ok(Allocation { buffer, export })) => {
            drop(export);
            pe.free(buffer)
        }
        Some(Err(held)) => pe.free(held.buffer.clone()),
        None => {
            // Taking part gives the other PEs an error instead of a wait.
            let empty = shared.local()?.allocations.empty.clone();
            let freed = pe.free(empty);
            let fatal = freed.err().filter(Error::is_fatal);
            Err(fatal.unwrap_or_else(|| not_symmetric(Operation::Free, "the tensor")))
        }
    })
}

#[pyfunction]
pub fn heap_bases(world: &World) -> Vec<usize> {
    world.0.heaps.bases.clone()
}

/// The indexes of the addresses that lie in any PE's symmetric memory.
#[pyfunction]
pub fn in_heaps(world: &World, addresses: Vec<usize>) -> Vec<usize> {
    (0..addresses.len()).filter(|&index| world.0.heaps.contain(addresses[index])).collect()
}

/// Host memory that the GPU can reach for as long as this lives, until `finalize`.
#[pyclass(frozen, module = "anyshmem")]
pub struct HostRegistration(View<u8>);

#[pymethods]
impl HostRegistration {
    /// The address of the first element, as the device sees it.
    #[getter]
    fn device_ptr(&self) -> usize {
        self.0.as_ptr().map_or(0, <*mut u8>::expose_provenance)
    }
}

#[pyfunction]
pub fn register_host_memory(
    py: Python<'_>,
    world: &World,
    tensor: Description,
) -> PyResult<HostRegistration> {
    world.call_on_host_here(py, |pe| {
        let tensor = Operand::new(Operation::Alloc, "the tensor to register", tensor, "cpu")?;
        tensor.into_registered(pe).map(HostRegistration)
    })
}
