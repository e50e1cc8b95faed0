//! `oxccl._native`, the extension module under the Python package and its PyTorch backend.
//!
//! Its main classes are `HostComm`, `DeviceComm`, `Call` and `Request`. `python/oxccl/_native.pyi`
//! declares and documents them. Calls trust raw addresses, so the Python code that makes a call
//! must keep its memory valid.

mod call;
mod device;
mod dlpack;
mod element;
mod error;
mod handle;
mod host;
mod pending;
mod published_id;

mod settings;
mod shared;
mod view;
mod waiting;

use pyo3::{prelude::*, types::IntoPyDict};

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("KINDS", call::kinds().into_py_dict(py)?)?;
    module.add("TYPES", element::types().into_py_dict(py)?)?;
    module.add("OPS", call::operators().into_py_dict(py)?)?;
    module.add_class::<call::Call>()?;
    module.add_class::<device::DeviceComm>()?;
    module.add_class::<published_id::PublishedId>()?;
    module.add_class::<host::HostComm>()?;
    module.add_class::<host::Request>()?;
    module.add_class::<settings::BackendSettings>()?;
    module.add_class::<shared::SharedMemory>()?;
    module.add_class::<view::ArrayView>()?;
    module.add_function(wrap_pyfunction!(host::create_job, module)?)?;
    module.add_function(wrap_pyfunction!(settings::backend_settings, module)?)?;
    module.add_function(wrap_pyfunction!(settings::replaces_gloo, module)?)?;
    py.import("atexit")?
        .call_method1("register", (wrap_pyfunction!(handle::close_all, module)?,))?;
    Ok(())
}
