//! Reads the capsule that an array's `__dlpack__` returns.
//!
//! The capsule is never marked as consumed, so dropping it releases the array.

use std::{ffi::c_void, slice};

use pyo3::{
    exceptions::PyTypeError,
    ffi, intern,
    prelude::*,
    types::{PyDict, PyString},
};

use crate::element::{ArrayLayout, ElementType};

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    class: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements, or null for C order.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DlManagedTensorVersioned {
    /// Every major version starts with this field. Only version 1 is known to have the rest.
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: DlTensor,
}

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// A GPU's vendor and number. The number is `None` for managed memory, which every GPU can access.
pub(crate) type Gpu<'a> = (&'a str, Option<usize>);

/// The GPU that holds an array, or `None` for the host.
pub(crate) fn device(array: &Bound<'_, PyAny>) -> PyResult<Option<Gpu<'static>>> {
    let (kind, number): (i32, Option<i64>) =
        array.call_method0(intern!(array.py(), "__dlpack_device__"))?.extract()?;
    let vendor = match kind {
        // CPU memory, and either vendor's pinned memory.
        1 | 3 | 11 => return Ok(None),
        13 => return Ok(Some(("cuda", None))),
        2 => "cuda",
        10 => "rocm",
        _ => "an unknown vendor's",
    };
    Ok(Some((vendor, Some(number.unwrap_or(0) as usize))))
}

/// Calls a method if the array has it. PyTorch's capsules omit some of a tensor's state.
pub(crate) fn call_tensor_method<'py>(
    array: &Bound<'py, PyAny>,
    method: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    array.getattr_opt(method)?.map(|method| method.call0()).transpose()
}

/// Exports the array's own memory, without a copy, ready for work on `stream`.
pub(crate) fn export<'py>(
    array: &Bound<'py, PyAny>,
    stream: Option<usize>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = array.py();
    let method = array.getattr(intern!(py, "__dlpack__"))?;
    let older = PyDict::new(py);
    if let Some(stream) = stream {
        older.set_item(intern!(py, "stream"), stream)?;
    }
    let newer = older.copy()?;
    newer.set_item(intern!(py, "max_version"), (1, 0))?;
    newer.set_item(intern!(py, "copy"), false)?;
    match method.call((), Some(&newer)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => method.call((), Some(&older)),
        exported => exported,
    }
}

pub(crate) fn layout(capsule: &Bound<'_, PyAny>) -> Result<ArrayLayout, String> {
    // SAFETY: both functions accept any object, and `PyCapsule_GetPointer` cannot fail on a valid
    // capsule.
    let contents = |name: &std::ffi::CStr| unsafe {
        (ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
    };
    // SAFETY: by the DLPack protocol, a capsule's name identifies the structure that it points to,
    // which lives as long as the capsule.
    let (tensor, flags) = unsafe {
        match (contents(c"dltensor_versioned"), contents(c"dltensor")) {
            (Some(versioned), _) if *versioned.cast::<u32>() == 1 => {
                let versioned = &*versioned.cast::<DlManagedTensorVersioned>();
                (&versioned.tensor, versioned.flags)
            }
            (_, Some(tensor)) => (&*tensor.cast::<DlTensor>(), 0),
            _ => return Err("gave no capsule of DLPack 0 or 1".into()),
        }
    };
    let axes = |numbers: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: by the DLPack protocol, a non-null shape or strides has one entry per dimension.
        Ok(len) if !numbers.is_null() => unsafe { slice::from_raw_parts(numbers, len) },
        _ => &[],
    };
    let shape = axes(tensor.shape);
    let strides = axes(tensor.strides);
    let len = shape.iter().try_fold(1_usize, |len, &axis| len.checked_mul(axis.try_into().ok()?));
    let len = len.ok_or_else(|| format!("has the shape {shape:?}, which is too large"))?;
    let is_dense = |inner: i64, (&axis, &stride): (&i64, &i64)| {
        (axis == 1 || stride == inner).then(|| inner.wrapping_mul(axis))
    };
    Ok(ArrayLayout {
        address: (tensor.data.expose_provenance() as u64).wrapping_add(tensor.byte_offset),
        len,
        element: ElementType::of_dlpack(tensor.class, tensor.bits, tensor.lanes)?,
        is_contiguous: len == 0 || shape.iter().zip(strides).rev().try_fold(1, is_dense).is_some(),
        // Writes to a copy would be lost.
        is_read_only: flags & (READ_ONLY | IS_COPIED) != 0,
    })
}
