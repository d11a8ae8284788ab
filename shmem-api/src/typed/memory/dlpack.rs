//! Tensors in DLPack's form, for PyTorch, JAX, CuPy and other consumers.

use std::ffi::c_void;
use std::fmt;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use dlpack_ffi::{
    DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLManagedTensor,
    DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLPackVersion, DLTensor,
};

use super::{Tensor, TensorView};
use crate::typed::world::export::Export;
use crate::{DType, Device, Error, Operation, Result};

/// A tensor on its way to a DLPack consumer, from [`Tensor::to_dlpack`] or [`TensorView::to_dlpack`].
///
/// It shares the memory, and keeps it allocated and mapped until the consumer calls the deleter, even
/// beyond the finish. It is ordered with no stream.
pub struct DlPack {
    export: Arc<dyn AsRef<Export> + Send + Sync>,
    shape: Vec<i64>,
    strides: Vec<i64>,
    dtype: DLDataType,
}

/// What a consumer's pointer points into.
#[repr(C)]
struct Managed<Header> {
    header: Header,
    _tensor: DlPack,
}

/// # Safety
/// `header` came from [`DlPack::leak`], and is not used again.
unsafe extern "C" fn delete<Header>(header: *mut Header) {
    // SAFETY: the header is the first field of the box that was leaked.
    drop(unsafe { Box::from_raw(header.cast::<Managed<Header>>()) });
}

impl DlPack {
    /// A row-major tensor at `export`'s address, of DLPack's type `code` with `width` bytes. It is for
    /// [bindings](crate::dynamic), which have types that a [`Tensor`] has not.
    ///
    /// # Safety
    /// The export holds that many elements.
    ///
    /// # Errors
    /// [`Error::Invalid`] if DLPack's integers cannot hold the shape.
    pub unsafe fn of(
        export: Arc<dyn AsRef<Export> + Send + Sync>,
        shape: &[usize],
        code: u8,
        width: usize,
    ) -> Result<Self> {
        let too_large = || {
            let reason = format!("shape {shape:?} is too large for DLPack");
            Error::invalid(Operation::PeerAccess, reason)
        };
        let (mut lens, mut strides, mut stride) = (Vec::new(), Vec::new(), 1_i64);
        for &len in shape.iter().rev() {
            let len = i64::try_from(len).map_err(|_| too_large())?;
            lens.push(len);
            strides.push(stride);
            stride = stride.checked_mul(len.max(1)).ok_or_else(too_large)?;
        }
        lens.reverse();
        strides.reverse();
        let dtype = DLDataType { code, bits: (8 * width) as u8, lanes: 1 };
        Ok(Self { export, shape: lens, strides, dtype })
    }

    /// Gives a `DLManagedTensorVersioned*` of DLPack 1. Any thread may call its deleter, which never
    /// communicates. Until then the memory is not reused.
    pub fn into_raw(self) -> NonNull<c_void> {
        self.leak(|dl_tensor| DLManagedTensorVersioned {
            version: DLPackVersion { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION },
            manager_ctx: null_mut(),
            deleter: Some(delete),
            flags: 0,
            dl_tensor,
        })
    }

    /// Like [`into_raw`](Self::into_raw), but a `DLManagedTensor*`, for consumers from before DLPack 1.
    pub fn into_raw_legacy(self) -> NonNull<c_void> {
        self.leak(|dl_tensor| DLManagedTensor {
            dl_tensor,
            manager_ctx: null_mut(),
            deleter: Some(delete),
        })
    }

    fn leak<Header>(mut self, header: impl FnOnce(DLTensor) -> Header) -> NonNull<c_void> {
        let export = (*self.export).as_ref();
        let (device_type, ordinal) = match export.device() {
            Device::Cpu => (DLDeviceType::kDLCPU, 0),
            Device::Cuda(ordinal) => (DLDeviceType::kDLCUDA, ordinal),
            Device::Hip(ordinal) => (DLDeviceType::kDLROCM, ordinal),
        };
        let header = header(DLTensor {
            data: std::ptr::with_exposed_provenance_mut(export.address()),
            device: DLDevice { device_type, device_id: ordinal as i32 },
            ndim: self.shape.len() as i32,
            dtype: self.dtype,
            // Moving a vector leaves its elements where they are.
            shape: self.shape.as_mut_ptr(),
            strides: self.strides.as_mut_ptr(),
            byte_offset: 0,
        });
        NonNull::from(Box::leak(Box::new(Managed { header, _tensor: self }))).cast()
    }
}

impl fmt::Debug for DlPack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DlPack({:?}, {:?})", self.shape, (*self.export).as_ref())
    }
}

impl Tensor {
    /// Lends this PE's copy to a DLPack consumer. Not collective.
    ///
    /// # Errors
    /// [`Error::Finished`], or [`Error::Invalid`] on a backend that does not map its own heap.
    pub fn to_dlpack(&self) -> Result<DlPack> {
        self.view_at(self.region().place).to_dlpack()
    }
}

impl TensorView {
    /// Lends the peer's copy to a DLPack consumer, as memory of this PE's device. Not collective.
    ///
    /// # Errors
    /// As for [`Tensor::to_dlpack`].
    pub fn to_dlpack(&self) -> Result<DlPack> {
        use DType::*;
        let code = match self.dtype() {
            I8 | I16 | I32 | I64 => Code::kDLInt,
            U8 | U16 | U32 | U64 => Code::kDLUInt,
            F16 | F32 | F64 => Code::kDLFloat,
            Bf16 => Code::kDLBfloat,
        };
        let region = self.region();
        let export = Arc::new(Export::of(region.lease, region.place)?);
        // SAFETY: the export is this view, whose shape and type these are.
        unsafe { DlPack::of(export, self.shape(), code.0 as u8, self.dtype().size()) }
    }
}
