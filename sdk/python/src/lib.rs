//! `oxccl._native`, on which the Python package and its PyTorch backend are written.
//!
//! `python/oxccl/_native.pyi` declares and describes what it exports. Its calls take raw addresses
//! on trust: the Python that makes them answers for the memory.

mod call;
mod device;
mod dlpack;
mod element;
mod error;
mod flight;
mod invitation;
mod life;
mod ranks;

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
    module.add_class::<device::DeviceRanks>()?;
    module.add_class::<invitation::Invitation>()?;
    module.add_class::<ranks::Ranks>()?;
    module.add_class::<ranks::Request>()?;
    module.add_class::<settings::BackendSettings>()?;
    module.add_class::<shared::SharedMemory>()?;
    module.add_class::<view::View>()?;
    module.add_function(wrap_pyfunction!(ranks::create_job, module)?)?;
    module.add_function(wrap_pyfunction!(settings::backend_settings, module)?)?;
    py.import("atexit")?.call_method1("register", (wrap_pyfunction!(life::close_all, module)?,))?;
    Ok(())
}
