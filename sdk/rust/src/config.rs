//! The ways to form a job.

use std::{ffi::OsString, fmt, thread};

use oxccl_bootstrap::{Reach, Rendezvous, Store};
use oxccl_settings::Values;

use crate::{Communicator, Error, ErrorKind, Result, linked_in::LINKED_IN};

/// Joins the job that the environment describes: see [`RankConfig::init`].
pub fn init() -> Result<Communicator> {
    Config::new().init()
}

/// Where a job meets, and its secret. Whoever has it can join the job, unless it was created
/// with `OXCCL_JOB_KEY` set: then a rank needs that key too.
#[derive(Clone, Debug)]
pub struct JobId(#[doc(hidden)] pub oxccl_bootstrap::JobId);

impl JobId {
    /// The id as bytes, for carrying to the other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// The id that [`Self::to_bytes`] gave.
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
    /// For oxccl's own front ends, which import the runtime. Any release may change it.
    #[doc(hidden)]
    pub oxccl_context::RankConfig,
);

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

impl Config {
    /// The settings in the environment and in NCCL's configuration files.
    pub fn new() -> Self {
        Self(oxccl_context::RankConfig {
            values: Values::from_env(),
            linked_in: &LINKED_IN,
            existing_ranks: None,
        })
    }

    /// Overrides the setting `OXCCL_<name>`. An empty value restores its default, and a bad one
    /// fails whatever uses these settings.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.0.values.set(name, value.into());
        self
    }

    /// Joins the job that started this process: that of `oxccl run`, torchrun, `mpirun`, `mpiexec`
    /// or `srun`, or the one that `RANK`, `WORLD_SIZE`, `MASTER_ADDR`, `MASTER_PORT` and
    /// `OXCCL_JOB_KEY` describe. With none of those, the job is this rank alone.
    pub fn init(&self) -> Result<Communicator> {
        self.0.join_as_launched().map(Communicator::world)
    }

    /// Opens a rendezvous server in this process, for one job. Carry its id to every rank, by any
    /// means that keeps a secret, and have each [`Self::join`]. If `JOB_KEY` is set, every rank
    /// needs the same key, and the id alone admits nobody.
    pub fn create_job(&self, reach: Reach) -> Result<JobId> {
        self.0.create_job(reach).map(JobId)
    }

    /// Joins a job as `rank` of `size`, and returns when all ranks have. In a job that
    /// [grows](Self::grow), it also waits until the old ranks have agreed to keep it.
    pub fn join(&self, id: &JobId, rank: usize, size: usize) -> Result<Communicator> {
        self.0
            .join(&self.0.settings()?, Rendezvous::Id(id.0.clone()), rank, size)
            .map(Communicator::world)
    }

    /// As [`Self::join`], where rank 0 creates the job and a launcher's `store` carries its id.
    pub fn join_through(
        &self,
        store: &mut dyn Store,
        reach: Reach,
        rank: usize,
        size: usize,
    ) -> Result<Communicator> {
        let (settings, meeting) =
            (self.0.settings()?, self.0.store_rendezvous(store, reach, rank)?);
        self.0.join(&settings, meeting, rank, size).map(Communicator::world)
    }

    /// Makes all `size` ranks of a job in this process, for its threads or for a
    /// [`Group`](crate::Group).
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        oxccl_context::RankConfig::check_rank(0, size)?;
        let (settings, id) = (&self.0.settings()?, &self.create_job(Reach::ThisHost)?);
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
