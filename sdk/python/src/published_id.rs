//! How the PyTorch backend passes a job's id through PyTorch's store.

use std::{net::IpAddr, sync::Mutex};

use oxccl::Reach;
use oxccl_os::lock;
use pyo3::{prelude::*, types::PyMapping};

use crate::{error::OrRaise, host::config, waiting::run_on_helper_thread};

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct PublishedId {
    #[pyo3(get)]
    job: [u8; 128],
    #[pyo3(get)]
    message: Vec<u8>,
    /// `None` once it is closed.
    open: Mutex<Option<oxccl_context::PublishedId>>,
}

#[pymethods]
impl PublishedId {
    #[new]
    fn new(
        py: Python<'_>,
        one_host: bool,
        address: Option<IpAddr>,
        settings: &Bound<'_, PyMapping>,
    ) -> PyResult<Self> {
        let config = config(settings)?;
        let reach =
            if one_host { Reach::ThisHost } else { address.map_or(Reach::Network, Reach::At) };
        let published =
            py.detach(|| oxccl_context::PublishedId::new(config.0, reach)).or_raise(py)?;
        Ok(Self {
            job: published.id().to_bytes(),
            message: published.message().into(),
            open: Mutex::new(Some(published)),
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
        Ok(run_on_helper_thread(py, accept, || {})?.to_bytes())
    }

    fn cancel(&self, py: Python<'_>, why: &str) {
        py.detach(|| lock(&self.open).iter().for_each(|published| published.cancel(why)));
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(lock(&self.open).take()));
    }
}
