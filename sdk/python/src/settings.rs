//! The settings that the PyTorch backend reads itself.

use oxccl::Config;
use pyo3::prelude::*;

use crate::error::OrRaise;

#[pyclass(frozen, get_all, module = "oxccl._native")]
pub(crate) struct BackendSettings {
    /// In seconds. 0 means no limit, and `None` means that the user has not set it.
    timeout: Option<f64>,
    torch_continue_on_failure: bool,
}

#[pyfunction]
pub(crate) fn backend_settings(py: Python<'_>) -> PyResult<BackendSettings> {
    let settings = py.detach(|| Config::new().0.settings()).or_raise(py)?;
    let timeout = settings.timeout.unwrap_or_default().as_secs_f64();
    Ok(BackendSettings {
        timeout: settings.timeout_is_set.then_some(timeout),
        torch_continue_on_failure: settings.torch_continue_on_failure,
    })
}
