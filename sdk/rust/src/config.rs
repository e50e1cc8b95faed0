//! The ways to form a job.

use std::{ffi::OsString, fmt, sync::Arc, thread};

use oxccl_launchers::{Launch, Terms, Way};
use oxccl_log::info;
use oxccl_membership::{Job, JobKey, Meeting, Reach, Store};
use oxccl_settings::{Settings, Values};

use crate::{Communicator, Error, ErrorKind, Result, error::warn, log, member::Member};

/// Joins the job that the environment describes: see [`Config::init`].
pub fn init() -> Result<Communicator> {
    Config::new().init()
}

/// Where a job meets, and its secret. Whoever has it can join the job, unless it was created
/// with `OXCCL_JOB_KEY` set: then a rank needs that key too.
#[derive(Clone, Debug)]
pub struct JobId(pub(crate) oxccl_membership::JobId);

impl JobId {
    /// The id as bytes, for carrying to the other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The id that [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        oxccl_membership::JobId::from_bytes(bytes).map(Self).map_err(Error::invalid)
    }
}

/// The settings with which a rank joins a job. `docs/settings.md` lists them.
///
/// ```
/// let config = oxccl::Config::new().set("TIMEOUT", "30");
/// std::thread::scope(|scope| {
///     for world in config.threads(4)? {
///         scope.spawn(move || world.barrier().unwrap());
///     }
///     Ok::<(), oxccl::Error>(())
/// })?;
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    pub(crate) values: Values,
    /// While a job grows, that job and those of its ranks that are to join.
    pub(crate) founders: Option<(Job, Arc<[u32]>)>,
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Shows no values, since the job's secret is among them.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").finish_non_exhaustive()
    }
}

fn startup(text: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Startup, text)
}

impl Config {
    /// The settings in the environment and in NCCL's configuration files.
    pub fn new() -> Self {
        Self { values: Values::from_env(), founders: None }
    }

    /// Overrides the setting `OXCCL_<name>`. An empty value restores its default, and a bad one
    /// fails whatever uses these settings.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.values.set(name, value.into());
        self
    }

    /// Joins the job that started this process: that of `oxccl run`, torchrun, `mpirun`, `mpiexec`
    /// or `srun`, or the one that `RANK`, `WORLD_SIZE`, `MASTER_ADDR`, `MASTER_PORT` and
    /// `OXCCL_JOB_KEY` describe. With none of those, the job is this rank alone.
    pub fn init(&self) -> Result<Communicator> {
        self.meet_as_launched(&self.settings()?).inspect_err(|error| self.explain(error))
    }

    fn meet_as_launched(&self, settings: &Settings) -> Result<Communicator> {
        let terms = Terms { key: self.values.text("JOB_KEY"), timeout: settings.timeout };
        let Launch { launcher, rank, size, one_host, mut way } =
            Launch::detect(&terms).map_err(startup)?;
        info!(INIT, rank, "started by {launcher}");
        let meeting = match &mut way {
            Way::Alone => {
                Meeting::Address { host: "127.0.0.1", port: 1, key: "alone", one_host: true }
            }
            Way::Address { host, port, key } => {
                Meeting::Address { host, port: *port, key, one_host }
            }
            Way::Store(store) => {
                let reach = if one_host { Reach::ThisHost } else { Reach::Network };
                self.through(store.as_mut(), reach, rank)?
            }
        };
        self.meet(settings, meeting, rank, size)
    }

    /// Opens a meeting point in this process, for one job. Carry its id to every rank, by any
    /// means that keeps a secret, and have each [`Self::join`]. If `JOB_KEY` is set, every rank
    /// needs the same key, and the id alone admits nobody.
    pub fn create_job(&self, reach: Reach) -> Result<JobId> {
        let (Settings { port_range, timeout, .. }, reach) = (self.settings()?, self.aim(reach)?);
        let id =
            oxccl_membership::JobId::create(reach, port_range, timeout, self.job_key().as_ref());
        id.map(JobId).map_err(Error::from_meeting)
    }

    /// Joins a job as `rank` of `size`, and returns when all ranks have. In a job that
    /// [grows](Self::grow), it also waits until the old ranks have agreed to keep it.
    pub fn join(&self, id: &JobId, rank: usize, size: usize) -> Result<Communicator> {
        self.meet(&self.settings()?, Meeting::Id(id.0.clone()), rank, size)
    }

    /// As [`Self::join`], where rank 0 creates the job and a launcher's `store` carries its id.
    pub fn join_through(
        &self,
        store: &mut dyn Store,
        reach: Reach,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        self.meet(&self.settings()?, self.through(store, reach, rank)?, rank, size)
    }

    fn through<'a>(
        &self,
        store: &'a mut dyn Store,
        reach: Reach,
        rank: usize,
    ) -> Result<Meeting<'a>> {
        Ok(Meeting::Store { store, reach: if rank == 0 { self.aim(reach)? } else { reach } })
    }

    /// Makes all `size` ranks of a job in this process, for its threads or for a
    /// [`Group`](crate::Group).
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        check_seat(0, size)?;
        let (settings, id) = (&self.settings()?, &self.create_job(Reach::ThisHost)?);
        thread::scope(|scope| {
            let start = |rank| {
                let join = move || self.meet(settings, Meeting::Id(id.0.clone()), rank, size);
                let started = thread::Builder::new().spawn_scoped(scope, join);
                started.map_err(|e| startup(format!("cannot start a thread for rank {rank}: {e}")))
            };
            let joining = (0..size).map(start).collect::<Result<Vec<_>>>()?;
            joining
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    /// Puts a meeting point for other hosts on the interface that the user chose.
    fn aim(&self, reach: Reach) -> Result<Reach> {
        let Reach::Network = reach else { return Ok(reach) };
        let usual = oxccl_membership::public_address().map_err(Error::from_meeting)?;
        let chosen = oxccl_socket::chosen_address(|name| self.values.text(name), usual);
        chosen.map(Reach::At).map_err(startup)
    }

    pub(crate) fn job_key(&self) -> Option<JobKey> {
        self.values.text("JOB_KEY").as_deref().map(JobKey::new)
    }

    /// Spares other ranks the wait for a meeting that cannot succeed.
    pub(crate) fn call_off(&self, id: &JobId, why: &str) {
        id.0.call_off(self.job_key().as_ref(), why);
    }

    /// What the values mean, unless any is a mistake that stops start-up.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let settings = self.lenient_settings();
        let errors = Vec::from_iter(self.values.errors().iter().map(ToString::to_string));
        if errors.is_empty() {
            return Ok(settings);
        }
        Err(startup(errors.join("; "))).inspect_err(|error| self.explain(error))
    }

    /// What the good values mean. It starts the log, and gives the warnings.
    pub(crate) fn lenient_settings(&self) -> Settings {
        let (settings, ignored) = Settings::read(&self.values);
        log::start(&settings);
        ignored.iter().for_each(|ignored| warn(&ignored.to_string()));
        settings
    }

    fn meet(
        &self,
        settings: &Settings,
        meeting: Meeting<'_>,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        let (rank, size) = check_seat(rank, size)?;
        log::as_rank(rank as usize, || {
            info!(INIT, rank as usize, "rank {rank} nranks {size} - Init START");
            let announced = self.announce(&[]);
            let member = Member::join(self, settings, meeting, rank, size)
                .inspect_err(|error| self.explain(error))?;
            // Only now is it known which settings the plugins have.
            self.announce(&announced);
            self.warn_of_unknown_names(true);
            for plugin in &member.plugins {
                let origin =
                    plugin.file.as_ref().map_or("linked in".into(), |f| f.to_string_lossy());
                info!(INIT, rank as usize, "started plugin {} ({origin})", plugin.name);
            }
            let world = Communicator::world(member);
            let host = world.host_name(world.rank());
            info!(INIT, world.rank(), "rank {rank} nranks {size} host {host} - Init COMPLETE");
            Ok(world)
        })
    }

    /// Logs the settings that have values, but for those logged `already`, and returns them all.
    fn announce(&self, already: &[String]) -> Vec<String> {
        let lines = self.values.announcements();
        for line in lines.iter().filter(|line| !already.contains(line)) {
            info!(ENV, None, "{line}");
        }
        lines
    }

    /// Logs why start-up failed, and points out misspelt settings, which may be the cause.
    fn explain(&self, error: &Error) {
        self.warn_of_unknown_names(false);
        log::failure(&error.to_string());
    }

    fn warn_of_unknown_names(&self, plugins_have_started: bool) {
        self.values.unknown(plugins_have_started).iter().for_each(|name| warn(&name.to_string()));
    }
}

fn check_seat(rank: usize, size: usize) -> Result<(u32, u32)> {
    let seat = u32::try_from(size).ok().filter(|_| rank < size).map(|size| (rank as u32, size));
    seat.ok_or_else(|| Error::invalid(format!("there is no rank {rank} in a job of {size} ranks")))
}
