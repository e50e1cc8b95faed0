//! Communicators on the host.

mod request;

pub(crate) use request::Request;
use std::{collections::BTreeMap, ffi::OsString, time::Duration};

use oxccl::{Communicator, Config, Group, JobId, Reach};
use pyo3::{
    prelude::*,
    types::{PyDict, PyMapping},
};

use crate::{
    call::Call,
    device::DeviceRanks,
    error::{OrRaise, invalid},
    flight::Flights,
    life::{Member, Owned},
    waiting::{aside, watched},
};

struct OnHost {
    flights: Flights,
    world: Communicator,
}

impl Member for OnHost {
    fn abort(&self) {
        self.world.abort();
    }

    fn failure(&self) -> Option<oxccl::Error> {
        self.world.failure()
    }

    fn is_busy(&self) -> bool {
        self.flights.any_running()
    }

    fn settle(&self) {
        self.flights.settle(&self.world);
    }
}

#[pyclass(frozen, weakref, module = "oxccl._native")]
pub(crate) struct Ranks {
    member: Owned<OnHost>,
    /// What it was formed with, which also finds its devices.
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
    let (config, reach) =
        (config(settings)?, if one_host { Reach::ThisHost } else { Reach::Network });
    Ok(py.detach(|| config.create_job(reach)).or_raise(py)?.to_bytes())
}

impl Ranks {
    fn new(world: Communicator, config: Config) -> Self {
        let (rank, size) = (world.rank(), world.size());
        Self {
            member: Owned::new(OnHost { flights: Flights::default(), world }),
            config,
            rank,
            size,
        }
    }

    /// Makes a collective that gives another communicator.
    fn derive<T: Send + 'static>(
        &self,
        py: Python<'_>,
        make: impl FnOnce(&Communicator) -> oxccl::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let member = self.member.open(py)?;
        aside(py, move || make(&member.world), || self.abort())
    }
}

#[pymethods]
impl Ranks {
    #[staticmethod]
    fn init(py: Python<'_>, settings: &Bound<'_, PyMapping>) -> PyResult<Self> {
        let config = config(settings)?;
        let (world, config) = aside(py, move || Ok((config.init()?, config)), || {})?;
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
            aside(py, move || Ok((config.join(&job, rank, size)?, config)), || {})?;
        Ok(Self::new(world, config))
    }

    fn run(&self, py: Python<'_>, call: &Call) -> PyResult<()> {
        let world = &self.member.open(py)?.world;
        // SAFETY: the caller answers for the memory until this returns.
        let call = unsafe { call.get().on_host() };
        watched(py, |progress| world.run_with_progress(call, progress), || world.abort())
    }

    fn run_group(&self, py: Python<'_>, calls: Vec<Py<Call>>) -> PyResult<()> {
        let world = &self.member.open(py)?.world;
        let run = |progress: &mut dyn FnMut() -> bool| {
            let mut group = Group::new();
            // SAFETY: the caller answers for the memory until this returns.
            calls.iter().for_each(|call| group.add(world, unsafe { call.get().get().on_host() }));
            group.run_with_progress(progress)
        };
        watched(py, run, || world.abort())
    }

    fn start(this: Bound<'_, Self>, call: Bound<'_, Call>, keep: Py<PyAny>) -> PyResult<Request> {
        let member = this.get().member.open(this.py())?;
        let flight = member.flights.start(&member.world, call, keep)?;
        Ok(Request { flight, ranks: this.unbind() })
    }

    fn probe(&self, py: Python<'_>, tag: u32) -> PyResult<Vec<usize>> {
        self.member.open(py)?.world.probe(tag).or_raise(py)
    }

    fn split(&self, py: Python<'_>, color: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        let child = self.derive(py, move |world| world.split(color, key))?;
        Ok(child.map(|child| Self::new(child, self.config.clone())))
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        let world = &self.member.open(py)?.world;
        Ok(Self::new(py.detach(|| world.duplicate()).or_raise(py)?, self.config.clone()))
    }

    fn subset(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        let world = &self.member.open(py)?.world;
        Ok(Self::new(py.detach(|| world.subset(&ranks)).or_raise(py)?, self.config.clone()))
    }

    #[getter]
    fn timeout(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        Ok(self.member.open(py)?.world.timeout().map(|timeout| timeout.as_secs_f64()))
    }

    #[setter]
    fn set_timeout(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        let convert = |seconds: f64| {
            Duration::try_from_secs_f64(seconds).map_err(|_| {
                invalid(
                    py,
                    format_args!("the timeout is {seconds}; give 0 or more seconds, or None"),
                )
            })
        };
        self.member.open(py)?.world.set_timeout(seconds.map(convert).transpose()?);
        Ok(())
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<usize>) -> PyResult<Self> {
        Ok(Self::new(self.derive(py, move |world| world.shrink(&excluded))?, self.config.clone()))
    }

    fn on_device(&self, py: Python<'_>, vendor: &str, number: usize) -> PyResult<DeviceRanks> {
        let devices = py.detach(|| self.config.devices(vendor)).or_raise(py)?;
        let last = devices.len() - 1;
        let missing =
            || invalid(py, format_args!("there is no {vendor} device {number}, only 0 to {last}"));
        let device = devices.get(number).ok_or_else(missing)?.clone();
        self.derive(py, move |world| world.on_device(&device)).map(DeviceRanks::new)
    }

    pub(crate) fn failure(&self, py: Python<'_>) -> Option<PyErr> {
        self.member.failure(py)
    }

    fn abort(&self) {
        self.member.abort();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.member.close(py)
    }
}
