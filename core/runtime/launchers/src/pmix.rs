//! PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` speak, through the client library that
//! comes with them.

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

use crate::{Launch, Launcher, Result, Terms, Way, handoff::meeting_name};

pub(crate) const LAUNCHER: Launcher = Launcher { marks: &["PMIX_NAMESPACE", "PMIX_RANK"], read };

const LIBRARY: &str = "libpmix.so.2";

/// The rank under which facts of the whole job are kept.
const WHOLE_JOB: u32 = u32::MAX - 1;
/// The scope of a value that all ranks see.
const GLOBAL: u8 = 3;
/// A status: it is done already, and there will be no callback.
const DONE_AT_ONCE: c_int = -157;
/// The types of values.
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTES: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    job: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    largest: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes {
    start: *const u8,
    size: usize,
}

#[repr(C)]
struct Directive {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// A client that has been initialised. Dropping it finalises it, or the launcher fails the job.
struct Pmix {
    /// Never unloaded: it keeps threads and exit handlers.
    library: ManuallyDrop<Library>,
    own: Process,
    /// Tells this meeting's key from those of the process's earlier ones.
    meeting: String,
    timeout: Option<Duration>,
    has_fenced: bool,
}

fn read(terms: &Terms) -> Result<Launch> {
    let start = || -> io::Result<_> {
        let pmix = Pmix::start(terms.timeout)?;
        Ok((pmix.count(c"pmix.job.size")?, pmix.count(c"pmix.local.size")?, pmix))
    };
    let (size, here, pmix) =
        start().map_err(|e| format!("cannot reach the launcher by PMIx: {e}"))?;
    Launch::new("PMIx", (pmix.own.rank as usize, size), here == size, || {
        Ok(Way::Store(Box::new(pmix)))
    })
}

/// Open MPI's own copy of the library, or else the system's.
fn open() -> io::Result<Library> {
    let own = env::var_os("OMPI_LIBDIR_LOC").map(|folder| PathBuf::from(folder).join(LIBRARY));
    let file = own.filter(|file| file.exists()).unwrap_or_else(|| LIBRARY.into());
    // SAFETY: this runs the initialisers of the launcher's own library.
    unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| io::Error::other(format!("{error}; add its folder to LD_LIBRARY_PATH")))
}

/// # Safety
/// `T` must be the function's type.
unsafe fn function<T>(library: &Library, name: &str) -> io::Result<Symbol<T>> {
    // SAFETY: the caller's promise.
    unsafe { library.get(name.as_bytes()) }.map_err(io::Error::other)
}

/// Calls one of the library's functions, and gives its status.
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
    // SAFETY: that is the function's type, and it returns a constant string.
    let name = unsafe {
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        CStr::from_ptr(function::<Describe>(library, "PMIx_Error_string")?(status))
    };
    Err(io::Error::other(format!("its {action} failed with {}", name.to_string_lossy())))
}

impl Pmix {
    fn start(timeout: Option<Duration>) -> io::Result<Self> {
        let (library, mut own) = (ManuallyDrop::new(open()?), Process { job: [0; 256], rank: 0 });
        // SAFETY: it fills in `own`, and takes no directives.
        let status = unsafe {
            call!(&library, PMIx_Init(
                &mut own => *mut Process, null() => *const Directive, 0 => usize
            ))
        };
        check(&library, "init", status)?;
        Ok(Self { library, own, meeting: meeting_name(""), timeout, has_fenced: false })
    }

    /// A value of the given `kind`. It is never freed: how to do so differs among releases.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> io::Result<&Data> {
        let (process, mut value) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: it takes no directives, and on success gives a value that is the caller's.
        let value = unsafe {
            let status = call!(&self.library, PMIx_Get(
                &process => *const Process, key.as_ptr() => *const c_char,
                null() => *const Directive, 0 => usize, &mut value => *mut *mut Value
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
        self.get(WHOLE_JOB, key, UINT32).map(|data| unsafe { data.number } as usize)
    }

    fn key(&self, key: &str) -> io::Result<CString> {
        Ok(CString::new(format!("{key}-{}", self.meeting))?)
    }

    /// Waits for all ranks, and collects what they have committed.
    fn fence(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        unsafe extern "C" fn done(status: c_int, sender: *mut c_void) {
            // SAFETY: it is the box below, and this is called once.
            let _ = unsafe { Box::from_raw(sender.cast::<mpsc::Sender<c_int>>()) }.send(status);
        }
        if mem::replace(&mut self.has_fenced, true) {
            return Ok(());
        }
        const COLLECT: &[u8] = b"pmix.collect";
        // The library may read it until the fence ends, which may be after this has timed out.
        let value = Value { kind: BOOL, data: Data { flag: true } };
        let collect = Box::leak(Box::new(Directive { key: [0; 512], flags: 0, value }));
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let (sender, outcome) = mpsc::channel::<c_int>();
        // SAFETY: no list of processes means the whole job, and the pointers stay valid.
        let status = unsafe {
            call!(&self.library, PMIx_Fence_nb(
                null() => *const Process, 0 => usize, collect => *const Directive, 1 => usize,
                done => unsafe extern "C" fn(c_int, *mut c_void),
                Box::into_raw(Box::new(sender)).cast() => *mut c_void
            ))
        };
        let status = match status {
            DONE_AT_ONCE => 0,
            0 => outcome
                .recv_timeout(timeout.unwrap_or(Duration::MAX))
                .or(Err(ErrorKind::TimedOut))?,
            failed => failed,
        };
        check(&self.library, "fence", status)
    }

    fn finalise(&self) -> io::Result<c_int> {
        // SAFETY: it takes no directives, and `init` succeeded.
        Ok(unsafe { call!(&self.library, PMIx_Finalize(null() => *const Directive, 0 => usize)) })
    }
}

impl Store for Pmix {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let (key, bytes) = (self.key(key)?, Bytes { start: value.as_ptr(), size: value.len() });
        let value = Value { kind: BYTES, data: Data { bytes } };
        // SAFETY: it copies the key and the value.
        unsafe {
            let status = call!(&self.library, PMIx_Put(
                GLOBAL => u8, key.as_ptr() => *const c_char, &value => *const Value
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
        // The launcher reports a failure of this itself.
        let _ = self.finalise();
    }
}
