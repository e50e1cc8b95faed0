//! A PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`. It loads the PMIx library that
//! comes with the launcher.

use std::{
    env,
    ffi::{CStr, CString, c_char, c_int, c_void},
    io::{self, ErrorKind},
    mem::{self, ManuallyDrop},
    path::PathBuf,
    ptr::{null, null_mut},
    sync::mpsc,
    time::Duration,
};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW, Symbol};
use oxccl_bootstrap::Store;

use crate::{
    Launch, LaunchOptions, Launcher, RendezvousMethod, Result,
    local_store::rendezvous_name,
    open_mpi, slurm,
    variables::{is_set, optional},
};

pub(crate) const LAUNCHER: Launcher =
    Launcher { variables: &["PMIX_NAMESPACE", "PMIX_RANK"], read };

const LIBRARY: &str = "libpmix.so.2";

/// `PMIX_RANK_WILDCARD`: the rank under which job-wide values are stored.
const RANK_WILDCARD: u32 = u32::MAX - 1;
/// `PMIX_GLOBAL`: the scope of a value that all ranks can read.
const GLOBAL: u8 = 3;
/// `PMIX_OPERATION_SUCCEEDED`: the operation has completed, and there will be no callback.
const OPERATION_SUCCEEDED: c_int = -157;
/// PMIx's type codes.
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTES: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct PmixProc {
    job: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct PmixValue {
    kind: u16,
    data: PmixData,
}

#[repr(C)]
union PmixData {
    flag: bool,
    number: u32,
    bytes: ByteObject,
    largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *const u8,
    size: usize,
}

#[repr(C)]
struct PmixInfo {
    key: [u8; 512],
    flags: u32,
    value: PmixValue,
}

/// An initialised client. Dropping it calls `PMIx_Finalize`, without which the launcher fails the
/// job.
struct Pmix {
    /// Never unloaded, because the library has threads and exit handlers.
    library: ManuallyDrop<Library>,
    own: PmixProc,
    /// Distinguishes this rendezvous's key from those of earlier rendezvous in the process.
    rendezvous: String,
    timeout: Option<Duration>,
    has_fenced: bool,
}

fn read(options: &LaunchOptions) -> Result<Launch> {
    let failed = |error| format!("cannot reach the launcher by PMIx: {error}");
    let pmix = match Pmix::start(options.timeout) {
        Ok(pmix) => pmix,
        Err(error) => return read_without_pmix(options, &failed(error)),
    };
    let size = pmix.count(c"pmix.job.size").map_err(failed)?;
    let here = pmix.count(c"pmix.local.size").map_err(failed)?;
    Launch::new("PMIx", (pmix.own.rank as usize, size), here == size, || {
        Ok(RendezvousMethod::Store(Box::new(pmix)))
    })
}

/// Falls back on the variables of the launcher that offered PMIx, which has failed for the reason
/// `why`.
fn read_without_pmix(options: &LaunchOptions, why: &str) -> Result<Launch> {
    // `mpirun` starts its daemons with `srun`, so its ranks have Slurm's variables too.
    let rank = optional::<usize>("PMIX_RANK")?;
    // Another launcher's ranks inherit the variables of the step that it was started in.
    let is_slurms = optional::<String>("PMIX_NAMESPACE")?
        .is_some_and(|it| it.starts_with("slurm."))
        && optional("SLURM_PROCID")? == rank;
    let (launch, advice) = if rank.is_some() && optional(open_mpi::RANK)? == rank {
        (open_mpi::read(options), "")
    } else if is_slurms && is_set(slurm::LAUNCHER.variables[0]) {
        (
            (slurm::LAUNCHER.read)(options),
            ". `srun --mpi=none` does not try PMIx, and `--mpi=pmi2` needs no library",
        )
    } else {
        return Err(why.into());
    };
    oxccl_log::info!(INIT, rank, "{why}; using the launcher's variables instead");
    launch.map_err(|error| format!("{why}. Without PMIx: {error}{advice}"))
}

/// Loads Open MPI's own copy of the library, or else the system's.
fn open() -> io::Result<Library> {
    let own =
        env::var_os("OMPI_LIBDIR_LOC").map(|directory| PathBuf::from(directory).join(LIBRARY));
    let file = own.filter(|file| file.exists()).unwrap_or_else(|| LIBRARY.into());
    // SAFETY: loading runs the library's initialisers, and the launcher's own library is trusted.
    unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
        io::Error::other(format!(
            "{error}; if it is installed, add its directory to LD_LIBRARY_PATH"
        ))
    })
}

/// # Safety
/// `T` must be the function's type.
unsafe fn function<T>(library: &Library, name: &str) -> io::Result<Symbol<T>> {
    // SAFETY: the caller guarantees that `T` is the function's type.
    unsafe { library.get(name.as_bytes()) }.map_err(io::Error::other)
}

/// Calls one of the library's functions, and returns its status.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        function::<Function>($library, stringify!($name))?($($argument),*)
    }};
}

fn check(library: &Library, action: &str, status: c_int) -> io::Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: `Describe` is the type of `PMIx_Error_string`, which returns a static string.
    let name = unsafe {
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        CStr::from_ptr(function::<Describe>(library, "PMIx_Error_string")?(status))
    };
    Err(io::Error::other(format!("its {action} failed with {}", name.to_string_lossy())))
}

impl Pmix {
    fn start(timeout: Option<Duration>) -> io::Result<Self> {
        let library = ManuallyDrop::new(open()?);
        let mut own = PmixProc { job: [0; 256], rank: 0 };
        // SAFETY: the signature matches pmix.h, `own` is writable, and the info array is empty.
        let status = unsafe {
            call!(&library, PMIx_Init(
                &mut own => *mut PmixProc, null() => *const PmixInfo, 0 => usize
            ))
        };
        check(&library, "init", status)?;
        Ok(Self { library, own, rendezvous: rendezvous_name(""), timeout, has_fenced: false })
    }

    /// Gets a value of type `kind`. The value is leaked, because the way to free it differs between
    /// PMIx releases.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> io::Result<&PmixData> {
        let process = PmixProc { rank, ..self.own };
        let mut value = null_mut();
        // SAFETY: the signature matches pmix.h, and the info array is empty. On success the caller
        // owns the value, which is never freed.
        let value = unsafe {
            let status = call!(&self.library, PMIx_Get(
                &process => *const PmixProc, key.as_ptr() => *const c_char,
                null() => *const PmixInfo, 0 => usize, &mut value => *mut *mut PmixValue
            ));
            check(&self.library, &format!("get of {key:?}"), status)?;
            value.as_ref().filter(|value| value.kind == kind)
        };
        value
            .map(|value| &value.data)
            .ok_or_else(|| io::Error::other(format!("{key:?} has the wrong type")))
    }

    fn count(&self, key: &CStr) -> io::Result<usize> {
        // SAFETY: `get` checked the type.
        self.get(RANK_WILDCARD, key, UINT32).map(|data| unsafe { data.number } as usize)
    }

    fn key(&self, key: &str) -> io::Result<CString> {
        Ok(CString::new(format!("{key}-{}", self.rendezvous))?)
    }

    /// Waits for all ranks, and collects what they have committed.
    fn fence(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        unsafe extern "C" fn done(status: c_int, sender: *mut c_void) {
            // SAFETY: `sender` is the box that `fence` leaked, and PMIx calls this callback once.
            let _ = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<c_int>>()) }.send(status);
        }
        if mem::replace(&mut self.has_fenced, true) {
            return Ok(());
        }
        const COLLECT: &[u8] = b"pmix.collect";
        // Leak the info, because the library may read it until the fence ends, even after a timeout
        // here.
        let value = PmixValue { kind: BOOL, data: PmixData { flag: true } };
        let collect = Box::leak(Box::new(PmixInfo { key: [0; 512], flags: 0, value }));
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let (sender, outcome) = mpsc::channel::<c_int>();
        // SAFETY: the signature matches pmix.h, a null process list means the whole job, and both
        // pointers are leaked, so they stay valid.
        let status = unsafe {
            call!(&self.library, PMIx_Fence_nb(
                null() => *const PmixProc, 0 => usize, collect => *const PmixInfo, 1 => usize,
                done => unsafe extern "C" fn(c_int, *mut c_void),
                Box::into_raw(Box::new(sender)).cast() => *mut c_void
            ))
        };
        let status = match status {
            OPERATION_SUCCEEDED => 0,
            0 => outcome
                .recv_timeout(timeout.unwrap_or(Duration::MAX))
                .or(Err(ErrorKind::TimedOut))?,
            failed => failed,
        };
        check(&self.library, "fence", status)
    }

    fn finalise(&self) -> io::Result<c_int> {
        // SAFETY: `PMIx_Init` succeeded, and the info array is empty.
        Ok(unsafe { call!(&self.library, PMIx_Finalize(null() => *const PmixInfo, 0 => usize)) })
    }
}

impl Store for Pmix {
    fn may_be_stale(&self) -> bool {
        false
    }

    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let key = self.key(key)?;
        let bytes = ByteObject { start: value.as_ptr(), size: value.len() };
        let value = PmixValue { kind: BYTES, data: PmixData { bytes } };
        // SAFETY: the signatures match pmix.h, and `PMIx_Put` copies the key and the value.
        unsafe {
            let status = call!(&self.library, PMIx_Put(
                GLOBAL => u8, key.as_ptr() => *const c_char, &value => *const PmixValue
            ));
            check(&self.library, "put", status)?;
            check(&self.library, "commit", call!(&self.library, PMIx_Commit()))?;
        }
        self.fence(self.timeout)
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        self.fence(timeout)?;
        let data = self.get(0, &self.key(key)?, BYTES)?;
        // SAFETY: `get` checked the type, and rank 0 put some bytes.
        Ok(unsafe { std::slice::from_raw_parts(data.bytes.start, data.bytes.size) }.to_vec())
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        // The launcher reports a failure to finalise.
        let _ = self.finalise();
    }
}
