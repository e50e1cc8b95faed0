//! Memory that peers on the same host can read without a copy.

use std::ffi::c_int;

use oxccl::SharedBuffer;
use pyo3::{ffi, prelude::*};

use crate::error::OrRaise;

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct SharedMemory {
    address: usize,
    size: isize,
    _owner: SharedBuffer<u8>,
}

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(py: Python<'_>, size: usize) -> PyResult<Self> {
        let mut owner = py.detach(|| SharedBuffer::<u8>::zeroed(size)).or_raise(py)?;
        Ok(Self {
            address: owner.as_mut_ptr().expose_provenance(),
            size: size as isize,
            _owner: owner,
        })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let start = std::ptr::with_exposed_provenance_mut(this.get().address);
        let size = this.get().size;
        // SAFETY: Python passes a valid view to fill, and the filled view keeps this object alive.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, size, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
