//! [`Config`], and the ways to form a job.

use std::{ffi::OsString, fmt, thread};

use oxccl_bootstrap::{Reach, Rendezvous, Store};
use oxccl_settings::Values;

use crate::{Communicator, Error, ErrorKind, Result, linked_in::LINKED_IN};

/// Joins the job that the launcher's environment describes: see [`Config::init`].
pub fn init() -> Result<Communicator> {
    Config::new().init()
}

/// The address of a job's rendezvous server, and the job's secret. Anyone who has the id can join
/// the job. If the id was created with `OXCCL_JOB_KEY` set, a rank needs that key too.
#[derive(Clone, Debug)]
pub struct JobId(#[doc(hidden)] pub oxccl_bootstrap::JobId);

impl JobId {
    /// Encodes the id, to send it to the other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// Decodes an id that [`Self::to_bytes`] encoded.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        oxccl_bootstrap::JobId::from_bytes(bytes).map(Self).map_err(Error::invalid)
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
pub struct Config(
    /// For oxccl's own front ends, which depend on the runtime crates. Any release may change it.
    #[doc(hidden)]
    pub oxccl_context::RankConfig,
);

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// Prints no values, because the job key is among them.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").finish_non_exhaustive()
    }
}

impl Config {
    /// Reads the settings from the environment and from NCCL's configuration files.
    pub fn new() -> Self {
        Self(oxccl_context::RankConfig {
            values: Values::from_env(),
            linked_in: &LINKED_IN,
            existing_ranks: None,
        })
    }

    /// Overrides the setting `OXCCL_<name>`. An empty value restores the default. An invalid value
    /// causes an error when the settings are used.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.0.values.set(name, value.into());
        self
    }

    /// Joins the job that started this process. The launcher may be `oxccl run`, torchrun,
    /// `mpirun`, `mpiexec` or `srun`, or anything that sets `RANK`, `WORLD_SIZE`, `MASTER_ADDR`,
    /// `MASTER_PORT` and `OXCCL_JOB_KEY`. Without a launcher, the job has only this rank.
    pub fn init(&self) -> Result<Communicator> {
        self.0.join_as_launched().map(Communicator::world)
    }

    /// Starts a rendezvous server in this process for one job, and returns the job's id. Send the
    /// id to every rank over a channel that keeps it secret, and have each rank call
    /// [`Self::join`]. If `JOB_KEY` is set, every rank also needs that key, and the id alone is not
    /// enough to join. The id does not expire: `TIMEOUT` counts from the first rank's arrival.
    pub fn create_job(&self, reach: Reach) -> Result<JobId> {
        self.0.create_job(reach).map(JobId)
    }

    /// Joins a job as `rank` of `size`, and returns when all ranks have joined. In a job that is
    /// [growing](Self::grow), it also waits until the existing ranks have committed to the new job.
    pub fn join(&self, id: &JobId, rank: usize, size: usize) -> Result<Communicator> {
        self.0
            .join(&self.0.settings()?, Rendezvous::Id(id.0.clone()), rank, size)
            .map(Communicator::world)
    }

    /// Like [`Self::join`], but rank 0 starts the rendezvous server at a `host` and `port` that
    /// every rank knows, and the job's secret comes from `JOB_KEY` alone.
    #[doc(hidden)]
    pub fn join_at(&self, host: &str, port: u16, rank: usize, size: usize) -> Result<Communicator> {
        let settings = self.0.settings()?;
        let key = self.0.values.text("JOB_KEY").ok_or_else(|| {
            let text = format!("OXCCL_JOB_KEY is not set, and the job at {host}:{port} needs it");
            Error::new(ErrorKind::Startup, text)
        })?;
        let rendezvous = Rendezvous::Address { host, port, key: &key, one_host: false };
        self.0.join(&settings, rendezvous, rank, size).map(Communicator::world)
    }

    /// Like [`Self::join`], but this thread calls `progress` again and again until the rank has
    /// joined.
    ///
    /// Use it if the id was sent through a library that progresses only inside its own calls, as
    /// MPI does. A broadcast may return here before the other ranks have the id, and they would
    /// then wait for this rank while it waits for them.
    pub fn join_with_progress(
        &self,
        id: &JobId,
        rank: usize,
        size: usize,
        progress: impl FnMut(),
    ) -> Result<Communicator> {
        oxccl_progress::block_with_progress(|| self.join(id, rank, size), progress).map_err(
            |e| {
                Error::new(
                    ErrorKind::Startup,
                    format!("cannot start a thread to join the job: {e}"),
                )
            },
        )?
    }

    /// Like [`Self::join`], but rank 0 creates the job and passes its id through a launcher's
    /// `store`.
    pub fn join_through(
        &self,
        store: &mut dyn Store,
        reach: Reach,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        let settings = self.0.settings()?;
        let rendezvous = self.0.store_rendezvous(store, reach, rank)?;
        self.0.join(&settings, rendezvous, rank, size).map(Communicator::world)
    }

    /// Creates all `size` ranks of a job in this process, for its threads or for a
    /// [`Group`](crate::Group).
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        oxccl_context::RankConfig::check_rank(0, size)?;
        let settings = &self.0.settings()?;
        let id = &self.create_job(Reach::ThisHost)?;
        thread::scope(|scope| {
            let start = |rank| {
                let join = move || {
                    self.0
                        .join(settings, Rendezvous::Id(id.0.clone()), rank, size)
                        .map(Communicator::world)
                };
                let started = thread::Builder::new().spawn_scoped(scope, join);
                started.map_err(|e| {
                    Error::new(
                        ErrorKind::Startup,
                        format!("cannot start a thread for rank {rank}: {e}"),
                    )
                })
            };
            let joining = (0..size).map(start).collect::<Result<Vec<_>>>()?;
            joining
                .into_iter()
                .map(|rank| rank.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }
}
