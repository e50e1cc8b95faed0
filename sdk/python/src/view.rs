//! Checks an array, and keeps its memory alive for a call.

use std::{
    ffi::{CStr, c_char},
    fmt::Display,
};

use pyo3::{exceptions::PyException, ffi, intern, prelude::*};

use crate::{
    dlpack::{self, Gpu},
    element::{ArrayLayout, ElementType},
    error::invalid,
};

/// A view through the buffer protocol. PyO3's own type rejects scalars and ctypes arrays.
struct PyBuffer(Box<ffi::Py_buffer>);

// SAFETY: only a Python object owns the view, so it is created and released with the GIL held.
unsafe impl Send for PyBuffer {}
// SAFETY: the view is never modified after it is created, and is released with the GIL held.
unsafe impl Sync for PyBuffer {}

impl PyBuffer {
    /// Returns `None` if the object does not support the buffer protocol.
    fn get(array: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        // SAFETY: both functions accept any object. The view is boxed because it may point into
        // itself.
        unsafe {
            (ffi::PyObject_CheckBuffer(array.as_ptr()) != 0).then(|| {
                let mut view = Box::new(ffi::Py_buffer::new());
                match ffi::PyObject_GetBuffer(array.as_ptr(), &mut *view, ffi::PyBUF_FULL_RO) {
                    0 => Ok(Self(view)),
                    _ => Err(PyErr::fetch(array.py())),
                }
            })
        }
    }

    fn layout(&self) -> Result<ArrayLayout, String> {
        let view = &*self.0;
        // SAFETY: `PyObject_GetBuffer` filled the view, so its format is null or a C string.
        let (format, is_contiguous) = unsafe {
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            (format, ffi::PyBuffer_IsContiguous(view, b'C' as c_char) != 0)
        };
        let element = ElementType::of_format(format.to_bytes(), view.itemsize as usize)?;
        let address = view.buf.expose_provenance() as u64;
        let len = view.len as usize / element.size();
        Ok(ArrayLayout { address, len, element, is_contiguous, is_read_only: view.readonly != 0 })
    }
}

impl Drop for PyBuffer {
    fn drop(&mut self) {
        // SAFETY: `PyObject_GetBuffer` filled the view, and this thread holds the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct ArrayView {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    len: usize,
    #[pyo3(get)]
    data_type: u8,
    #[pyo3(get)]
    parts: usize,
    #[pyo3(get)]
    dtype: &'static str,
    _owner: MemoryOwner,
}

#[allow(dead_code, reason = "the fields only keep the memory alive")]
enum MemoryOwner {
    PyBuffer(PyBuffer),
    /// A PyTorch capsule keeps the tensor alive, but the tensor's storage can be replaced, so the
    /// storage is kept too.
    Capsule {
        capsule: Py<PyAny>,
        storage: Option<Py<PyAny>>,
    },
}

fn describe_device(device: Option<Gpu<'_>>) -> String {
    match device {
        None => "the host".into(),
        Some((vendor, None)) => format!("{vendor} devices"),
        Some((vendor, Some(number))) => format!("{vendor} device {number}"),
    }
}

#[pymethods]
impl ArrayView {
    #[new]
    #[pyo3(signature = (array, name, writes, stream = None))]
    fn new(
        array: &Bound<'_, PyAny>,
        name: &str,
        writes: bool,
        stream: Option<(String, usize, usize)>,
    ) -> PyResult<Self> {
        let py = array.py();
        let refused = |problem: &dyn Display| invalid(py, format_args!("{name} {problem}"));
        let export_error = |cause: PyErr| {
            if !cause.is_instance_of::<PyException>(py) {
                return cause;
            }
            let error = refused(&format_args!("does not export its memory: {}", cause.value(py)));
            error.set_cause(py, Some(cause));
            error
        };
        let wanted = stream.as_ref().map(|(vendor, number, _)| (vendor.as_str(), Some(*number)));
        let managed = wanted.map(|(vendor, _)| (vendor, None));
        let check_device = |found: Option<Gpu<'_>>| match found == wanted || found == managed {
            true => Ok(()),
            false => Err(refused(&format_args!(
                "is on {}, but this communicator is on {}; see Communicator.on_device",
                describe_device(found),
                describe_device(wanted)
            ))),
        };
        let (layout, owner) = match PyBuffer::get(array) {
            Some(Ok(buffer)) if wanted.is_none() => {
                (buffer.layout(), MemoryOwner::PyBuffer(buffer))
            }
            _ if array.hasattr(intern!(py, "__dlpack__"))? => {
                check_device(dlpack::device(array).map_err(export_error)?)?;
                // DLPack calls CUDA's default stream 1.
                let handle = stream
                    .as_ref()
                    .map(|(vendor, _, handle)| *handle.max(&(vendor == "cuda").into()));
                let capsule = dlpack::export(array, handle).map_err(export_error)?;
                let ask = |method| dlpack::call_tensor_method(array, method).map_err(export_error);
                if ask(intern!(py, "is_neg"))?.map_or(Ok(false), |answer| answer.is_truthy())? {
                    return Err(refused(&"is negated only as it is read; pass its resolve_neg()"));
                }
                let storage = ask(intern!(py, "untyped_storage"))?.map(Bound::unbind);
                (
                    dlpack::layout(&capsule),
                    MemoryOwner::Capsule { capsule: capsule.unbind(), storage },
                )
            }
            Some(Ok(_)) => return Err(check_device(None).expect_err("a device is wanted")),
            Some(Err(cause)) => return Err(export_error(cause)),
            None => {
                let class = array.get_type().name()?;
                return Err(refused(&format_args!(
                    "is a {class}, which has neither the buffer protocol nor DLPack"
                )));
            }
        };
        let ArrayLayout { address, len, element, is_contiguous, is_read_only } =
            layout.map_err(|problem| refused(&problem))?;
        if !is_contiguous {
            return Err(refused(&"is not contiguous in C's order; pass a copy that is"));
        }
        if writes && is_read_only {
            return Err(refused(&"is read-only, and the call would write to it"));
        }
        let ElementType { name: dtype, data_type, parts, .. } = element;
        Ok(Self {
            address,
            len: len.saturating_mul(parts),
            data_type: data_type.code(),
            parts,
            dtype,
            _owner: owner,
        })
    }
}
