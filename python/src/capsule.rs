//! DLPack tensors in Python capsules, in both directions.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use anyshmem::DlPack;
use dlpack_ffi::{
    DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPACK_FLAG_BITMASK_IS_COPIED as IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY as READ_ONLY,
    DLTensor,
};
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dtype::KNOWN;

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";

pub fn wrap(py: Python<'_>, tensor: DlPack, is_versioned: bool) -> PyResult<Bound<'_, PyCapsule>> {
    let (pointer, name) = match is_versioned {
        true => (tensor.into_raw(), VERSIONED),
        false => (tensor.into_raw_legacy(), LEGACY),
    };
    // SAFETY: the pointer is what the name says, and any thread may delete it.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, pointer, name, Some(delete_unused)) }
}

/// A consumer renames the capsule, and then deletes the tensor itself.
unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, whose name says what it still owns.
    unsafe {
        let owned = |name: &CStr| {
            (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1)
                .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))
        };
        if let Some(tensor) = owned(VERSIONED).map(<*mut c_void>::cast::<DLManagedTensorVersioned>)
        {
            (*tensor).deleter.inspect(|delete| delete(tensor));
        } else if let Some(tensor) = owned(LEGACY).map(<*mut c_void>::cast::<DLManagedTensor>) {
            (*tensor).deleter.inspect(|delete| delete(tensor));
        }
    }
}

/// The address, shape, type's name, element size and device, and whether it is contiguous, and read-only.
/// A copy counts as read-only, because what is written there is lost.
type Layout = (usize, Vec<i64>, &'static str, usize, String, bool, bool);

/// Reads a capsule's tensor, which the capsule keeps owning.
#[pyfunction]
pub fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Layout> {
    // SAFETY: a capsule of either name holds a live tensor of that kind; we ask only for version 1.
    let (tensor, flags) = unsafe {
        match capsule.pointer_checked(Some(VERSIONED)) {
            Ok(managed) => {
                let managed = managed.cast::<DLManagedTensorVersioned>().as_ref();
                (managed.dl_tensor, managed.flags)
            }
            Err(_) => {
                let managed = capsule.pointer_checked(Some(LEGACY))?;
                (managed.cast::<DLManagedTensor>().as_ref().dl_tensor, 0)
            }
        }
    };
    // SAFETY: the capsule keeps the tensor.
    let (shape, strides) = unsafe { shape_and_strides(&tensor) };
    let (code, bits) = (tensor.dtype.code, usize::from(tensor.dtype.bits));
    let known = (KNOWN.iter())
        .find(|known| (known.code, 8 * known.width, 1) == (code, bits, tensor.dtype.lanes))
        .ok_or_else(|| {
            PyValueError::new_err(format!("{:?} is unknown; view it as uint8", tensor.dtype))
        })?;
    let device = match tensor.device.device_type {
        DLDeviceType::kDLCPU | DLDeviceType::kDLCUDAHost | DLDeviceType::kDLROCMHost => {
            "cpu".into()
        }
        DLDeviceType::kDLCUDA | DLDeviceType::kDLROCM => {
            format!("cuda:{}", tensor.device.device_id)
        }
        other => format!("{other:?}"),
    };
    if tensor.data.is_null() && !shape.contains(&0) {
        return Err(PyValueError::new_err("the DLPack array has no memory; pass one that has"));
    }
    let (address, is_contiguous) = (address(&tensor), is_contiguous(shape, strides));
    let is_read_only = flags & u64::from(READ_ONLY | IS_COPIED) != 0;
    Ok((address, shape.to_vec(), known.name, known.width, device, is_contiguous, is_read_only))
}

/// A packed tensor may have no strides.
///
/// # Safety
/// The tensor's arrays are live for as long as it is borrowed.
pub unsafe fn shape_and_strides(tensor: &DLTensor) -> (&[i64], &[i64]) {
    let entries = |first| match NonNull::new(first) {
        // SAFETY: each array has `ndim` entries.
        Some(first) => unsafe { NonNull::slice_from_raw_parts(first, tensor.ndim as _).as_ref() },
        None => &[],
    };
    (entries(tensor.shape), entries(tensor.strides))
}

pub fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let packed = shape.iter().zip(strides).rev().try_fold(1, |expected, (&len, &stride)| {
        (len == 1 || stride == expected).then_some(expected * len)
    });
    packed.is_some() || shape.contains(&0)
}

pub fn address(tensor: &DLTensor) -> usize {
    tensor.data.expose_provenance() + tensor.byte_offset as usize
}
