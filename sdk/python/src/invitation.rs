//! How the PyTorch backend passes a job's id through PyTorch's store.

use std::sync::Mutex;

use oxccl::Reach;
use oxccl_os::lock;
use pyo3::{prelude::*, types::PyMapping};

use crate::{error::OrRaise, ranks::config, waiting::aside};

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Invitation {
    #[pyo3(get)]
    job: [u8; 128],
    #[pyo3(get)]
    message: Vec<u8>,
    /// None once it is closed.
    open: Mutex<Option<oxccl_context::PublishedId>>,
}

#[pymethods]
impl Invitation {
    #[new]
    fn new(py: Python<'_>, one_host: bool, settings: &Bound<'_, PyMapping>) -> PyResult<Self> {
        let config = config(settings)?;
        let reach = if one_host { Reach::ThisHost } else { Reach::Network };
        let invitation =
            py.detach(|| oxccl_context::PublishedId::new(config.0, reach)).or_raise(py)?;
        Ok(Self {
            job: invitation.id().to_bytes(),
            message: invitation.message().into(),
            open: Mutex::new(Some(invitation)),
        })
    }

    #[staticmethod]
    fn accept(
        py: Python<'_>,
        message: Vec<u8>,
        rank: usize,
        settings: &Bound<'_, PyMapping>,
    ) -> PyResult<[u8; 128]> {
        let config = config(settings)?;
        let accept = move || oxccl_context::PublishedId::accept(&config.0, &message, rank);
        Ok(aside(py, accept, || {})?.to_bytes())
    }

    fn call_off(&self, py: Python<'_>, why: &str) {
        py.detach(|| lock(&self.open).iter().for_each(|invitation| invitation.cancel(why)));
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(lock(&self.open).take()));
    }
}
