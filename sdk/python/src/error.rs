//! Converts errors to the exceptions in `oxccl._errors`.

use std::fmt::Display;

use oxccl::{Error, ErrorKind};
use pyo3::prelude::*;

#[cold]
fn exception(py: Python<'_>, class: &str, text: String, rank: Option<usize>) -> PyErr {
    let make = || {
        let exception = py.import("oxccl._errors")?.call_method1(class, (text,))?;
        exception.setattr("rank", rank)?;
        Ok(exception)
    };
    make().map_or_else(|error| error, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, text: impl Display) -> PyErr {
    exception(py, "InvalidArgumentError", text.to_string(), None)
}

pub(crate) fn to_exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Startup => "StartupError",
        ErrorKind::Plugin => "PluginError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::PeerGone => "PeerGoneError",
        ErrorKind::LeftOut => "LeftOutError",
        ErrorKind::Timeout => "DeadlineError",
        ErrorKind::Transport => "TransportError",
        ErrorKind::Aborted => "AbortedError",
        _ => "Error",
    };
    exception(py, class, error.to_string(), error.rank())
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for oxccl::Result<T> {
    #[inline]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_exception(py, &error))
    }
}
