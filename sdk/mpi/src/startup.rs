//! Forms the oxccl job at the end of `MPI_Init`.

use std::{
    ffi::{CStr, c_int},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use oxccl::{Communicator, Config, ErrorKind, JobId, Reach};
use oxccl_log::warn;

use crate::{
    backing::Backing,
    backings::Backings,
    calls::Options,
    failure::{Failure, raise},
    job::{self, Job, Joined},
    label,
    library::{Handle, Library, Object, Raised, SUCCESS, check, never_copy, output},
    progress::Progress,
    report::Report,
    types::Types,
};

/// An MPI library that accepts GPU memory has loaded one of these by the end of `MPI_Init`.
const GPU_DRIVERS: [&CStr; 5] = [
    c"libcuda.so.1",
    c"libamdhip64.so.5",
    c"libamdhip64.so.6",
    c"libamdhip64.so.7",
    c"libze_loader.so.1",
];

enum StartError {
    Raised(Raised),
    Failed(String),
}

impl From<Raised> for StartError {
    fn from(raised: Raised) -> Self {
        Self::Raised(raised)
    }
}

/// Starts the interposer, and returns the error code for `MPI_Init`. This is a collective call on
/// `MPI_COMM_WORLD`.
///
/// # Safety
/// MPI must have just been initialised, by this thread.
pub(crate) unsafe fn start() -> c_int {
    // A library may implement one of its two init functions by calling the other.
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, Relaxed) {
        return SUCCESS;
    }
    let mpi = match Library::get() {
        Ok(mpi) => mpi,
        Err(why) => {
            warn(&format!("no MPI call will run on oxccl, because {why}"));
            return SUCCESS;
        }
    };
    // SAFETY: MPI is initialised.
    unsafe {
        match Startup::new(mpi).map_err(StartError::from).and_then(Startup::run) {
            Ok(()) => SUCCESS,
            Err(StartError::Raised(Raised(code))) => code,
            Err(StartError::Failed(text)) => {
                let failure = Failure { kind: ErrorKind::Startup, text, is_repeated: false };
                raise(mpi, mpi.world, "MPI_Init", &failure)
            }
        }
    }
}

/// The delete callback of an attribute of `MPI_COMM_SELF`. `MPI_Finalize` deletes those attributes
/// first, the latest first, so this runs after the program's own callbacks and their collectives.
unsafe extern "C" fn finalize(_: Handle, _: c_int, _: usize, _: usize) -> c_int {
    // SAFETY: no other thread may be in an MPI call during `MPI_Finalize`.
    unsafe { job::stop() }
}

/// A number that is equal in processes that share a loopback interface.
fn loopback_id() -> i64 {
    let mut hasher = DefaultHasher::new();
    fs::read("/proc/sys/kernel/random/boot_id").ok().hash(&mut hasher);
    fs::read_link("/proc/self/ns/net").ok().hash(&mut hasher);
    (hasher.finish() >> 1) as i64
}

/// A rank of an MPI job that has been initialised.
struct Startup {
    mpi: &'static Library,
    rank: usize,
    size: usize,
}

impl Startup {
    unsafe fn new(mpi: &'static Library) -> Result<Self, Raised> {
        // SAFETY: the caller has initialised MPI.
        unsafe {
            let rank = output(|rank| (mpi.Comm_rank)(mpi.world, rank))? as usize;
            let size = output(|size| (mpi.Comm_size)(mpi.world, size))? as usize;
            Ok(Self { mpi, rank, size })
        }
    }

    fn run(self) -> Result<(), StartError> {
        // A rank that stops in a debugger is not dead, and the launcher reports ranks that are.
        let mut config = Config::new();
        if config.0.values.text("PEER_TIMEOUT").is_none()
            && !config.0.values.has_invalid("PEER_TIMEOUT")
        {
            config = config.set("PEER_TIMEOUT", "0");
        }
        let settings = self.all_succeed(config.0.settings())?;

        // Decide together whether to take calls. A rank cannot know where a peer's buffers are, so
        // a GPU driver on any rank counts for all.
        let has_gpu = GPU_DRIVERS.iter().any(|driver| Object::loaded(driver).is_some());
        let may_use_gpu = has_gpu && !settings.mpi_host_memory;
        let loopback = loopback_id();
        let [is_disabled, may_use_gpu, highest, lowest] =
            self.greatest([settings.mpi_disable.into(), may_use_gpu.into(), loopback, -loopback])?;
        let joined = if is_disabled != 0 || self.size == 1 {
            None
        } else if may_use_gpu != 0 {
            if self.rank == 0 {
                warn(
                    "no MPI call will run on oxccl, because a rank has loaded a GPU driver, and \
                     the interposer cannot read GPU memory. If the program's collectives use only \
                     host memory, set OXCCL_MPI_HOST_MEMORY=1",
                );
            }
            None
        } else {
            let reach = if highest == -lowest { Reach::ThisHost } else { Reach::Network };
            // SAFETY: MPI is initialised, and `job::stop` runs before it is finalised.
            let progress = unsafe { Progress::start(self.mpi) }?;
            let parent = self.join(&config, reach, &progress)?;
            // An MPI rank may rightly wait for hours, so only start-up has a limit by default.
            if !settings.timeout_is_set {
                parent.set_timeout(None);
            }
            Some(self.serve(parent, progress, settings.reproducible)?)
        };

        let report = (settings.mpi_report && self.rank == 0).then(Report::default);
        Job { report, joined }.publish();
        let mpi = self.mpi;
        // SAFETY: the callbacks use neither the attribute's value nor the keyval's.
        unsafe {
            let keyval =
                output(|keyval| (mpi.Comm_create_keyval)(never_copy, finalize, keyval, 0))?;
            Ok(check((mpi.Comm_set_attr)(mpi.comm_self, keyval, 0))?)
        }
    }

    /// Rank 0 creates the job and broadcasts its id, and every rank joins.
    fn join(
        &self,
        config: &Config,
        reach: Reach,
        progress: &Progress,
    ) -> Result<Communicator, StartError> {
        let mpi = self.mpi;
        let created = (self.rank == 0).then(|| config.create_job(reach)).transpose();
        let mut id = self.all_succeed(created)?.map_or([0; 128], |id| id.to_bytes());
        // SAFETY: the buffer has the bytes that the call names.
        check(unsafe { (mpi.Bcast)(id.as_mut_ptr(), id.len() as c_int, mpi.byte, 0, mpi.world) })?;
        let joined = JobId::from_bytes(&id).and_then(|id| {
            config.join_with_progress(&id, self.rank, self.size, || progress.poll())
        });
        self.all_succeed(joined)
    }

    fn serve(
        &self,
        parent: Communicator,
        progress: Progress,
        is_reproducible: bool,
    ) -> Result<Joined, StartError> {
        let mpi = self.mpi;
        label::name_calls_as_mpi();
        let world = self.all_succeed(parent.duplicate_with_private_links())?;
        let world = Backing::new((0..self.size).collect(), self.rank, 0, Some(world));
        // SAFETY: MPI is initialised, and `job::stop` runs before it is finalised.
        let (backings, types) = unsafe { (Backings::new(mpi, world)?, Types::new(mpi)?) };
        let shifts_blocks = parent.planner().chooser.third_party.is_empty();
        let options = Options { is_reproducible, shifts_blocks };
        Ok(Joined { mpi, parent, progress, backings, types, options })
    }

    fn greatest<const N: usize>(&self, values: [i64; N]) -> Result<[i64; N], Raised> {
        // SAFETY: `MPI_COMM_WORLD` is an intra-communicator.
        unsafe { self.mpi.greatest(self.mpi.world, values) }
    }

    /// Fails on every rank if `result` is an error on any, so that no rank waits for a rank that
    /// has given up. Each rank gets the error of the lowest rank that failed.
    fn all_succeed<T>(&self, result: oxccl::Result<T>) -> Result<T, StartError> {
        let [lowest] =
            self.greatest([if result.is_err() { -(self.rank as i64) } else { i64::MIN }])?;
        if lowest == i64::MIN {
            return Ok(result.expect("no rank has failed"));
        }
        let mut text = result.err().map_or(Vec::new(), |error| error.to_string().into_bytes());
        text.resize(4096, 0);
        let (mpi, rank) = (self.mpi, -lowest as c_int);
        // SAFETY: the buffer has the bytes that the call names.
        check(unsafe {
            (mpi.Bcast)(text.as_mut_ptr(), text.len() as c_int, mpi.byte, rank, mpi.world)
        })?;
        let text = String::from_utf8_lossy(&text);
        Err(StartError::Failed(format!(
            "oxccl cannot start on rank {rank}: {}",
            text.trim_end_matches('\0')
        )))
    }
}
