//! Why a call did not succeed on oxccl, and how the program is told.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_int},
    io::{self, Write},
    sync::Mutex,
};

use oxccl::ErrorKind;
use oxccl_os::lock;

use crate::library::{Handle, Library, Raised, output};

/// Open MPI's `MPI_MAX_ERROR_STRING` is the smallest.
const MAX_ERROR_STRING: usize = 255;

/// Why the interposer stopped working on a call.
pub(crate) enum Stop {
    /// The MPI library is to make the call. Either every rank decides this alike, or an argument is
    /// invalid and the library will say so in its usual way.
    Pass,
    /// The MPI library has raised an error already.
    Raised(c_int),
    /// This rank cannot make the call, and its peers must be told. The text completes a sentence
    /// that starts with the rank's name.
    Refused(Box<Failure>),
    /// The oxccl communicator has failed.
    Failed(Box<Failure>),
}

pub(crate) struct Failure {
    pub(crate) kind: ErrorKind,
    pub(crate) text: String,
    /// Whether an earlier call has printed this failure.
    pub(crate) is_repeated: bool,
}

impl Stop {
    #[cold]
    pub(crate) fn refused(kind: ErrorKind, text: String) -> Self {
        Self::Refused(Box::new(Failure { kind, text, is_repeated: false }))
    }
}

impl From<Raised> for Stop {
    fn from(Raised(code): Raised) -> Self {
        Self::Raised(code)
    }
}

/// Writes `text` to standard error in one write, so that ranks' lines do not interleave.
pub(crate) fn print(text: &str) {
    // The error handler reports the failure even if standard error is closed.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Prints a `failure` of the MPI function `name`, and then calls the error handler of `comm`, which
/// may end the job. Returns the error code for the program.
///
/// # Safety
/// `comm` must be a communicator.
#[cold]
pub(crate) unsafe fn raise(mpi: &Library, comm: Handle, name: &str, failure: &Failure) -> c_int {
    if !failure.is_repeated {
        // SAFETY: the caller passes a communicator.
        let on = unsafe { mpi.name_of(comm) }.map_or(String::new(), |name| format!(" on {name}"));
        let line = oxccl_log::printable(&format!("{name} failed{on}: {}", failure.text));
        print(&format!("oxccl: {line}\n"));
    }
    let class = match failure.kind {
        ErrorKind::Mismatch => mpi.abi.err_not_same(),
        ErrorKind::Exhausted => mpi.abi.err_no_mem(),
        _ => mpi.abi.err_other(),
    };
    let code = code_with_text(mpi, class, &failure.text).unwrap_or(class);
    // SAFETY: null stands for every stream, and the caller passes a communicator.
    unsafe {
        // The launcher may now kill the ranks, and the program's output must not be lost.
        libc::fflush(std::ptr::null_mut());
        (mpi.Comm_call_errhandler)(comm, code);
    }
    code
}

/// An error code of `class`, for which `MPI_Error_string` gives `text` until the next failure of
/// that class. A library has only so many codes, so each class has one.
fn code_with_text(mpi: &Library, class: c_int, text: &str) -> Option<c_int> {
    static CODES: Mutex<BTreeMap<c_int, c_int>> = Mutex::new(BTreeMap::new());
    let mut codes = lock(&CODES);
    let code = match codes.get(&class) {
        Some(&code) => code,
        // SAFETY: the class is predefined.
        None => output(|code| unsafe { (mpi.Add_error_code)(class, code) }).ok()?,
    };
    codes.insert(class, code);
    let text = CString::new(&text[..text.floor_char_boundary(MAX_ERROR_STRING)]).ok()?;
    let mut stored = [0; 1024];
    // SAFETY: the code is the interposer's own, the library copies the text, and no library's
    // strings are longer than `stored`.
    unsafe {
        (mpi.Add_error_string)(code, text.as_ptr());
        (mpi.Error_string)(code, stored.as_mut_ptr(), &mut 0);
    }
    // MPICH 4.0 gives a new code of a predefined class some other error's string.
    stored.starts_with(text.as_bytes()).then_some(code)
}
