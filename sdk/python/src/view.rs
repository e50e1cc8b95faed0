//! An array's own memory, checked and held for a call.

use std::{
    ffi::{CStr, c_char},
    fmt::Display,
};

use pyo3::{exceptions::PyException, ffi, intern, prelude::*};

use crate::{
    dlpack::{self, Gpu},
    element::{Element, Layout},
    error::invalid,
};

/// A loan through the buffer protocol. PyO3's own refuses scalars, and ctypes' arrays.
struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: only a Python object holds it, so it is made and released with the GIL.
unsafe impl Send for Buffer {}
// SAFETY: as above, and it is never changed.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// None if the object does not have the protocol.
    fn get(array: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        // SAFETY: both take any object. The view is boxed, since it may point into itself.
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

    fn layout(&self) -> Result<Layout, String> {
        let view = &*self.0;
        // SAFETY: the view has been filled, so its format is a C string unless it is of bytes.
        let (format, is_contiguous) = unsafe {
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            (format, ffi::PyBuffer_IsContiguous(view, b'C' as c_char) != 0)
        };
        let element = Element::of_format(format.to_bytes(), view.itemsize as usize)?;
        let (address, len) =
            (view.buf.expose_provenance() as u64, view.len as usize / element.size());
        Ok(Layout { address, len, element, is_contiguous, is_read_only: view.readonly != 0 })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the view was filled, and this thread has the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct View {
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
    _loan: Loan,
}

#[allow(dead_code, reason = "it is only held")]
enum Loan {
    Buffer(Buffer),
    /// A capsule of PyTorch's holds the tensor, which may be given another storage meanwhile.
    Capsule {
        capsule: Py<PyAny>,
        storage: Option<Py<PyAny>>,
    },
}

fn place(device: Option<Gpu<'_>>) -> String {
    match device {
        None => "the host".into(),
        Some((vendor, None)) => format!("{vendor} devices"),
        Some((vendor, Some(number))) => format!("{vendor} device {number}"),
    }
}

#[pymethods]
impl View {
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
        let withheld = |cause: PyErr| {
            if !cause.is_instance_of::<PyException>(py) {
                return cause;
            }
            let error = refused(&format_args!("does not lend its memory: {}", cause.value(py)));
            error.set_cause(py, Some(cause));
            error
        };
        let wanted = stream.as_ref().map(|(vendor, number, _)| (vendor.as_str(), Some(*number)));
        let managed = wanted.map(|(vendor, _)| (vendor, None));
        let must_be_on = |found: Option<Gpu<'_>>| match found == wanted || found == managed {
            true => Ok(()),
            false => Err(refused(&format_args!(
                "is on {}, but this communicator is on {}; see Communicator.on_device",
                place(found),
                place(wanted)
            ))),
        };
        let (layout, loan) = match Buffer::get(array) {
            Some(Ok(buffer)) if wanted.is_none() => (buffer.layout(), Loan::Buffer(buffer)),
            _ if array.hasattr(intern!(py, "__dlpack__"))? => {
                must_be_on(dlpack::device(array).map_err(withheld)?)?;
                // To DLPack, CUDA's default stream is 1.
                let handle = stream
                    .as_ref()
                    .map(|(vendor, _, handle)| *handle.max(&(vendor == "cuda").into()));
                let capsule = dlpack::export(array, handle).map_err(withheld)?;
                let ask = |method| dlpack::ask_tensor(array, method).map_err(withheld);
                if ask(intern!(py, "is_neg"))?.map_or(Ok(false), |answer| answer.is_truthy())? {
                    return Err(refused(&"is negated only as it is read; pass its resolve_neg()"));
                }
                let storage = ask(intern!(py, "untyped_storage"))?.map(Bound::unbind);
                (dlpack::layout(&capsule), Loan::Capsule { capsule: capsule.unbind(), storage })
            }
            Some(Ok(_)) => return Err(must_be_on(None).expect_err("a device is wanted")),
            Some(Err(cause)) => return Err(withheld(cause)),
            None => {
                let class = array.get_type().name()?;
                return Err(refused(&format_args!(
                    "is a {class}, which has neither the buffer protocol nor DLPack"
                )));
            }
        };
        let Layout { address, len, element, is_contiguous, is_read_only } =
            layout.map_err(|problem| refused(&problem))?;
        if !is_contiguous {
            return Err(refused(&"is not contiguous in C's order; pass a copy that is"));
        }
        if writes && is_read_only {
            return Err(refused(&"is read-only, and the call would write to it"));
        }
        let Element { name: dtype, data_type, parts, .. } = element;
        Ok(Self {
            address,
            len: len.saturating_mul(parts),
            data_type: data_type.code(),
            parts,
            dtype,
            _loan: loan,
        })
    }
}
