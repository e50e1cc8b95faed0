//! Communicators on the host.

mod request;

pub(crate) use request::Request;
use std::{collections::BTreeMap, ffi::OsString};

use oxccl::{Communicator, Config, Group, JobId, Reach};
use pyo3::{
    prelude::*,
    types::{PyDict, PyMapping},
};

use crate::{
    call::Call,
    device::DeviceComm,
    error::{OrRaise, invalid},
    handle::{CommHandle, NativeComm},
    pending::PendingOps,
    waiting::{run_interruptible, run_on_helper_thread, timeout},
};

struct HostState {
    pending: PendingOps,
    world: Communicator,
}

impl NativeComm for HostState {
    fn abort(&self) {
        self.world.abort();
    }

    fn failure(&self) -> Option<oxccl::Error> {
        self.world.failure()
    }

    fn is_busy(&self) -> bool {
        self.pending.any_running()
    }

    fn finish_calls(&self) {
        self.pending.finish_calls(&self.world);
    }
}

#[pyclass(frozen, weakref, module = "oxccl._native")]
pub(crate) struct HostComm {
    comm: CommHandle<HostState>,
    /// The settings that the communicator was created with, also used to find devices.
    config: Config,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

pub(crate) fn config(settings: &Bound<'_, PyMapping>) -> PyResult<Config> {
    let all = PyDict::new(settings.py());
    all.update(settings)?;
    let all: BTreeMap<String, OsString> = all.extract()?;
    Ok(all.into_iter().fold(Config::new(), |config, (name, value)| config.set(&name, value)))
}

#[pyfunction]
pub(crate) fn create_job(
    py: Python<'_>,
    one_host: bool,
    settings: &Bound<'_, PyMapping>,
) -> PyResult<[u8; 128]> {
    let config = config(settings)?;
    let reach = if one_host { Reach::ThisHost } else { Reach::Network };
    Ok(py.detach(|| config.create_job(reach)).or_raise(py)?.to_bytes())
}

impl HostComm {
    fn new(world: Communicator, config: Config) -> Self {
        let rank = world.rank();
        let size = world.size();
        Self {
            comm: CommHandle::new(HostState { pending: PendingOps::default(), world }),
            config,
            rank,
            size,
        }
    }

    /// Runs a collective that creates another communicator.
    fn create_child<T: Send + 'static>(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&Communicator) -> oxccl::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let comm = self.comm.open(py)?;
        run_on_helper_thread(py, move || make(&comm.world), || self.abort())
    }
}

#[pymethods]
impl HostComm {
    #[staticmethod]
    fn init(py: Python<'_>, settings: &Bound<'_, PyMapping>) -> PyResult<Self> {
        let config = config(settings)?;
        let (world, config) =
            run_on_helper_thread(py, move || Ok((config.init()?, config)), || {})?;
        Ok(Self::new(world, config))
    }

    #[staticmethod]
    fn join(
        py: Python<'_>,
        job: &[u8],
        rank: usize,
        size: usize,
        settings: &Bound<'_, PyMapping>,
    ) -> PyResult<Self> {
        let wrong = |_| invalid(py, format_args!("a job's id has 128 bytes, not {}", job.len()));
        let job = JobId::from_bytes(job.try_into().map_err(wrong)?).or_raise(py)?;
        let config = config(settings)?;
        let (world, config) =
            run_on_helper_thread(py, move || Ok((config.join(&job, rank, size)?, config)), || {})?;
        Ok(Self::new(world, config))
    }

    fn run(&self, py: Python<'_>, call: &Call) -> PyResult<()> {
        let world = &self.comm.open(py)?.world;
        // SAFETY: the Python caller keeps the memory valid until this returns.
        let call = unsafe { call.get().on_host() };
        run_interruptible(py, |progress| world.run_with_progress(call, progress), || world.abort())
    }

    fn run_group(&self, py: Python<'_>, calls: Vec<Py<Call>>) -> PyResult<()> {
        let world = &self.comm.open(py)?.world;
        let run = |progress: &mut dyn FnMut() -> bool| {
            let mut group = Group::new();
            // SAFETY: the Python caller keeps the memory valid until this returns.
            calls.iter().for_each(|call| group.add(world, unsafe { call.get().get().on_host() }));
            group.run_with_progress(progress)
        };
        run_interruptible(py, run, || world.abort())
    }

    fn start(this: Bound<'_, Self>, call: Bound<'_, Call>, keep: Py<PyAny>) -> PyResult<Request> {
        let comm = this.get().comm.open(this.py())?;
        let op = comm.pending.start(&comm.world, call, keep)?;
        Ok(Request { op, comm: this.unbind() })
    }

    fn probe(&self, py: Python<'_>, tag: u32) -> PyResult<Vec<usize>> {
        self.comm.open(py)?.world.probe(tag).or_raise(py)
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        let child = self.create_child(py, move |world| world.split(color, key))?;
        Ok(child.map(|child| Self::new(child, self.config.clone())))
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        let world = &self.comm.open(py)?.world;
        Ok(Self::new(py.detach(|| world.duplicate()).or_raise(py)?, self.config.clone()))
    }

    fn subset(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        let world = &self.comm.open(py)?.world;
        Ok(Self::new(py.detach(|| world.subset(&ranks)).or_raise(py)?, self.config.clone()))
    }

    #[getter]
    fn timeout(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        Ok(self.comm.open(py)?.world.timeout().map(|timeout| timeout.as_secs_f64()))
    }

    #[setter]
    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        self.comm.open(py)?.world.set_timeout(timeout(py, seconds)?);
        Ok(())
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<usize>) -> PyResult<Self> {
        Ok(Self::new(
            self.create_child(py, move |world| world.shrink(&excluded))?,
            self.config.clone(),
        ))
    }

    fn on_device(&self, py: Python<'_>, vendor: &str, number: usize) -> PyResult<DeviceComm> {
        let devices = py.detach(|| self.config.devices(vendor)).or_raise(py)?;
        let last = devices.len() - 1;
        let missing =
            || invalid(py, format_args!("there is no {vendor} device {number}, only 0 to {last}"));
        let device = devices.get(number).ok_or_else(missing)?.clone();
        self.create_child(py, move |world| world.on_device(&device)).map(DeviceComm::new)
    }

    pub(crate) fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        self.comm.failure(py)
    }

    fn abort(&self) {
        self.comm.abort();
    }

    fn begin_closing(&self) -> PyResult<bool> {
        Ok(self.comm.begin_closing()?)
    }

    fn is_closed(&self) -> bool {
        self.comm.is_closed()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.comm.close(py)
    }
}
