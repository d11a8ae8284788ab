//! Calls the C functions behind an extension type's methods and attributes, without Python's dispatch,
//! which costs as much as they do. The tables that hold them are part of Python's stable ABI.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use pyo3::exceptions::PyAttributeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// An attribute, or a method that takes no argument.
pub enum Accessor {
    Attribute(ffi::getter, usize),
    Method(ffi::PyCFunction),
}

impl Accessor {
    /// `class` must itself define `name`, in C.
    pub fn find(class: &Bound<'_, PyType>, name: &CStr) -> PyResult<Self> {
        // SAFETY: these slots hold tables of these types, and the flags say what a method is.
        let found = unsafe {
            let attribute = entry(class, ffi::Py_tp_getset, name, |e: &ffi::PyGetSetDef| e.name);
            let method = entry(class, ffi::Py_tp_methods, name, |e: &ffi::PyMethodDef| e.ml_name);
            match (attribute, method) {
                (Some(found), _) => {
                    found.get.map(|get| Self::Attribute(get, found.closure.expose_provenance()))
                }
                (_, Some(found)) if found.ml_flags == ffi::METH_NOARGS => {
                    Some(Self::Method(found.ml_meth.PyCFunction))
                }
                _ => None,
            }
        };
        found.ok_or_else(|| PyAttributeError::new_err(format!("{class} has no plain {name:?}")))
    }

    /// # Safety
    /// `object` is an instance of the class that this was found in.
    #[inline]
    pub unsafe fn get<'py>(&self, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: Python would make the same call, whose result is a new reference or an error.
        unsafe {
            let result = match *self {
                Self::Attribute(get, closure) => {
                    get(object.as_ptr(), std::ptr::with_exposed_provenance_mut(closure))
                }
                Self::Method(method) => method(object.as_ptr(), null_mut()),
            };
            Bound::from_owned_ptr_or_err(object.py(), result)
        }
    }
}

/// # Safety
/// The slot is null, or a table of `T` that ends with a null name.
unsafe fn entry<'a, T>(
    class: &'a Bound<'_, PyType>,
    slot: c_int,
    name: &CStr,
    name_of: fn(&T) -> *const c_char,
) -> Option<&'a T> {
    // SAFETY: the table lives as long as the class, and is read up to its end.
    unsafe {
        let first = ffi::PyType_GetSlot(class.as_type_ptr(), slot).cast::<T>();
        (0..)
            .map_while(|index| first.wrapping_add(index).as_ref())
            .take_while(|entry| !name_of(entry).is_null())
            .find(|entry| CStr::from_ptr(name_of(entry)) == name)
    }
}

/// PyO3's `call1` must build a tuple under the stable ABI of Python 3.10, and this need not.
#[inline]
pub fn call<'py>(
    function: &Py<PyAny>,
    argument: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let end = null_mut::<ffi::PyObject>();
    // SAFETY: both objects are live, null ends the list, and the result is a new reference or an error.
    unsafe {
        let result = ffi::PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(argument.py(), result)
    }
}
