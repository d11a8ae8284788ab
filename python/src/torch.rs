//! Reads plain PyTorch tensors and streams without running any Python code, which a collective has no
//! time for. It only accepts: whatever it does not know to be plain, `_tensors.py` judges.
//!
//! It uses DLPack's C exchange API, and PyTorch's Python objects and C functions, and so links to no C++.

use std::mem::MaybeUninit;

use anyshmem::Device;
use dlpack_ffi::{DLDeviceType, DLPackExchangeAPI, DLTensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyCapsule};
use pyo3::{ffi, intern};

use crate::capsule;
use crate::direct::{Accessor, call};
use crate::dtype::{KNOWN, Known};
use crate::operand::{Contents, Shape};
use crate::storage::Storage;

type Object = Py<PyAny>;

/// What is looked up once.
pub struct Torch {
    export: unsafe extern "C" fn(*mut std::ffi::c_void, *mut DLTensor) -> std::ffi::c_int,
    /// `Tensor` and `Parameter`. A subclass can answer anything about its shape and its memory.
    plain_types: [Object; 2],
    dtypes: Vec<(Object, &'static Known)>,
    dtype: Accessor,
    is_conj: Accessor,
    is_neg: Accessor,
    requires_grad: Accessor,
    cdata: Accessor,
    untyped_storage: Accessor,
    storage: Storage,
    record_stream: Object,
    increment_version: Object,
    is_grad_enabled: Object,
    is_tracing: Object,
    dispatch_modes: Object,
    has_function_mode: Object,
    without_function_modes: Object,
    forward_ad: Object,
    cuda: Object,
    cuda_stream_type: Object,
    /// A build for the CPU lacks these two.
    current_raw_stream: Option<Object>,
    current_stream: Option<Object>,
}

impl Torch {
    /// `None` until the program has imported PyTorch, and for a release that lacks any of this.
    pub fn get(py: Python<'_>) -> Option<&'static Self> {
        static TORCH: PyOnceLock<Option<Torch>> = PyOnceLock::new();
        if let Some(found) = TORCH.get(py) {
            return found.as_ref();
        }
        // SAFETY: the interpreter always has its modules, and we hold the GIL.
        let modules = unsafe { Borrowed::from_ptr(py, ffi::PyImport_GetModuleDict()) };
        modules.get_item(intern!(py, "torch")).ok().filter(|module| !module.is_none())?;
        TORCH.get_or_init(py, || Self::look_up(py).ok().flatten()).as_ref()
    }

    fn look_up(py: Python<'_>) -> PyResult<Option<Self>> {
        let torch = py.import("torch")?.into_any();
        let find = |path: &str| {
            path.split('.').try_fold(torch.clone(), |at, name| at.getattr(name)).map(Bound::unbind)
        };
        let api = find("Tensor.__dlpack_c_exchange_api__")?.into_bound(py);
        let api = api.cast::<PyCapsule>()?;
        let api = api.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<DLPackExchangeAPI>();
        // SAFETY: the table lives as long as the process, and every version starts with the header.
        let export = unsafe {
            match (*api.as_ptr()).header.version.major {
                1 => (*api.as_ptr()).dltensor_from_py_object_no_sync,
                _ => None,
            }
        };
        let (Some(export), Some(storage)) = (export, Storage::find()) else { return Ok(None) };
        let tensor = find("_C.TensorBase")?.into_bound(py).cast_into()?;
        Ok(Some(Self {
            export,
            plain_types: [find("Tensor")?, find("nn.Parameter")?],
            dtypes: KNOWN
                .iter()
                .filter_map(|known| Some((find(known.name).ok()?, known)))
                .collect(),
            dtype: Accessor::find(&tensor, c"dtype")?,
            is_conj: Accessor::find(&tensor, c"is_conj")?,
            is_neg: Accessor::find(&tensor, c"is_neg")?,
            requires_grad: Accessor::find(&tensor, c"requires_grad")?,
            cdata: Accessor::find(&tensor, c"_cdata")?,
            untyped_storage: Accessor::find(&tensor, c"untyped_storage")?,
            storage,
            record_stream: find("Tensor.record_stream")?,
            increment_version: find("_C._increment_version")?,
            is_grad_enabled: find("is_grad_enabled")?,
            is_tracing: find("_C._is_tracing")?,
            dispatch_modes: find("_C._len_torch_dispatch_stack")?,
            has_function_mode: find("_C._is_torch_function_mode_enabled")?,
            without_function_modes: find("_C.DisableTorchFunction")?,
            forward_ad: find("autograd.forward_ad")?,
            cuda: find("cuda")?,
            cuda_stream_type: find("cuda.Stream")?,
            current_raw_stream: find("_C._cuda_getCurrentRawStream").ok(),
            current_stream: find("_C._cuda_getCurrentStream").ok(),
        }))
    }

    /// The handle of a CUDA stream on this device, or with no `stream` of the current one.
    pub fn raw_stream(&self, stream: &Bound<'_, PyAny>, ordinal: usize) -> PyResult<Option<usize>> {
        let py = stream.py();
        if stream.is_none() {
            let has_started = self.cuda.bind(py).getattr(intern!(py, "_initialized"))?;
            return match &self.current_raw_stream {
                Some(current) if has_started.is_truthy()? => {
                    call(current, ordinal.into_pyobject(py)?.as_any())?.extract().map(Some)
                }
                _ => Ok(None),
            };
        }
        let is_here = stream.get_type().is_subclass(self.cuda_stream_type.bind(py))?
            && stream.getattr(intern!(py, "device_index"))?.extract::<i64>()? == ordinal as i64;
        is_here.then(|| stream.getattr(intern!(py, "cuda_stream"))?.extract()).transpose()
    }

    /// PyTorch's number for the same stream. That of an external stream is its handle.
    pub fn stream_id(&self, stream: &Bound<'_, PyAny>, ordinal: usize) -> PyResult<i64> {
        let py = stream.py();
        match &self.current_stream {
            Some(current) if stream.is_none() => {
                call(current, ordinal.into_pyobject(py)?.as_any())?.get_item(0)?.extract()
            }
            _ => stream.getattr(intern!(py, "stream_id"))?.extract(),
        }
    }

    /// `None` under a tracer, a dispatch mode or forward differentiation, any of which may miss a call.
    pub fn reader<'py>(&'static self, py: Python<'py>) -> PyResult<Option<Reader<'py>>> {
        let holds = |question: &Object| question.bind(py).call0()?.is_truthy();
        let level = self.forward_ad.bind(py).getattr(intern!(py, "_current_level"))?;
        if level.extract::<i64>()? >= 0 || holds(&self.is_tracing)? || holds(&self.dispatch_modes)?
        {
            return Ok(None);
        }
        // One such as `torch.set_default_device` would run Python for each attribute.
        let mut suspended_modes = None;
        if holds(&self.has_function_mode)? {
            let guard = self.without_function_modes.bind(py).call0()?;
            guard.call_method0(intern!(py, "__enter__"))?;
            suspended_modes = Some(guard);
        }
        Ok(Some(Reader { torch: self, suspended_modes }))
    }

    /// Makes a backward pass that has saved a tensor raise. It is false for any other kind of array.
    pub fn note_written(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        if !self.has_plain_type(tensor) {
            return Ok(false);
        }
        call(&self.increment_version, (tensor,).into_pyobject(tensor.py())?.as_any()).map(|_| true)
    }

    fn has_plain_type(&self, tensor: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == tensor.get_type_ptr().cast())
    }
}

/// Reads the tensors of one call.
pub struct Reader<'py> {
    torch: &'static Torch,
    suspended_modes: Option<Bound<'py, PyAny>>,
}

impl Reader<'_> {
    /// `None` unless the tensor's values are its contiguous bytes on `device`, and need no gradient.
    pub fn read(
        &self,
        tensor: &Bound<'_, PyAny>,
        device: Device,
        stream: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Contents>> {
        let (torch, py) = (self.torch, tensor.py());
        if !torch.has_plain_type(tensor) {
            return Ok(None);
        }
        // SAFETY: it is a tensor.
        let get = |accessor: &Accessor| unsafe { accessor.get(tensor) };
        let holds = |flag| get(flag).map(|value| !value.is(PyBool::new(py, false)));
        // DLPack's own types do not tell all of PyTorch's apart.
        let dtype = get(&torch.dtype)?;
        let Some(&(_, known)) = torch.dtypes.iter().find(|(each, _)| each.is(&dtype)) else {
            return Ok(None);
        };
        if holds(&torch.is_neg)?
            || (known.is_complex() && holds(&torch.is_conj)?)
            || (holds(&torch.requires_grad)?
                && torch.is_grad_enabled.bind(py).call0()?.is_truthy()?)
        {
            return Ok(None);
        }
        let Some((address, shape)) = self.contiguous(tensor, device) else { return Ok(None) };

        let cdata = get(&torch.cdata)?.extract()?;
        // SAFETY: the caller holds the tensor.
        let Some((offset, capacity)) = (unsafe { torch.storage.of(cdata) }) else {
            return Ok(None);
        };
        let start = offset * known.width;
        let end = start + shape.iter().product::<usize>() * known.width;
        // A storage that only pretends to have memory starts at null.
        if address <= start || end > capacity {
            return Ok(None);
        }
        let is_on_gpu = device != Device::Cpu;
        if is_on_gpu && !stream.is_none() {
            torch.record_stream.bind(py).call1((tensor, stream))?;
        }
        // PyTorch's allocator reuses GPU memory in stream order, and so needs no owner to hold it.
        let owner =
            (!is_on_gpu).then(|| get(&torch.untyped_storage)).transpose()?.map(Bound::unbind);
        Ok(Some(Contents::new(address, shape, known, owner)))
    }

    /// The address and shape. PyTorch exports no tensor that is sparse, nested or without storage.
    fn contiguous(&self, tensor: &Bound<'_, PyAny>, device: Device) -> Option<(usize, Shape)> {
        let mut exported = MaybeUninit::uninit();
        // SAFETY: the object is a tensor. Success fills the description, whose arrays stay valid until
        // Python runs again.
        let (exported, (shape, strides)) = unsafe {
            if (self.torch.export)(tensor.as_ptr().cast(), exported.as_mut_ptr()) != 0 {
                drop(PyErr::take(tensor.py()));
                return None;
            }
            let exported = exported.assume_init_ref();
            (exported, capsule::shape_and_strides(exported))
        };
        let ordinal = exported.device.device_id as usize;
        let is_there = match exported.device.device_type {
            DLDeviceType::kDLCPU => device == Device::Cpu,
            DLDeviceType::kDLCUDA | DLDeviceType::kDLROCM => {
                device == Device::Cuda(ordinal) || device == Device::Hip(ordinal)
            }
            _ => false,
        };
        (is_there && capsule::is_contiguous(shape, strides))
            .then(|| (capsule::address(exported), shape.iter().map(|&len| len as usize).collect()))
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        if let Some(guard) = &self.suspended_modes {
            // It only restores a flag.
            let _ = guard.call_method1(intern!(guard.py(), "__exit__"), ((), (), ()));
        }
    }
}
