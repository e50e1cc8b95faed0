//! The settings that the PyTorch backend reads itself.

use oxccl::Config;
use pyo3::prelude::*;

use crate::error::OrRaise;

#[pyclass(frozen, get_all, module = "oxccl._native")]
pub(crate) struct BackendSettings {
    /// In seconds. 0 means no limit, and `None` means that the user has not set it.
    timeout: Option<f64>,
    torch_continue_on_failure: bool,
    /// Whether the user has chosen the interfaces, and the version of IP.
    has_socket_ifname: bool,
    has_socket_family: bool,
}

/// Every `import torch` asks this, so it starts no log and ignores faults in other settings. An
/// invalid value counts as set, so that the first group fails with an error that names the value.
#[pyfunction]
pub(crate) fn replaces_gloo() -> bool {
    let values = Config::new().0.values;
    values.text("REPLACE_GLOO").as_deref() == Some("1") || values.has_invalid("REPLACE_GLOO")
}

#[pyfunction]
pub(crate) fn backend_settings(py: Python<'_>) -> PyResult<BackendSettings> {
    let settings = py.detach(|| Config::new().0.settings()).or_raise(py)?;
    let timeout = settings.timeout.unwrap_or_default().as_secs_f64();
    Ok(BackendSettings {
        timeout: settings.timeout_is_set.then_some(timeout),
        torch_continue_on_failure: settings.torch_continue_on_failure,
        has_socket_ifname: settings.socket_ifname.is_some(),
        has_socket_family: settings.socket_family.is_some(),
    })
}
