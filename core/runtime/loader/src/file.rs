//! Loads plugins from shared-library files.

use std::{
    env,
    ffi::{CStr, OsStr},
    mem,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use oxccl_abi::{ENTRY_SYMBOL, Entry};
use oxccl_os::open_library;

/// Loads a plugin's file, and never unloads it: its objects may be anywhere in the process.
pub(crate) fn open(path: &Path) -> Result<&'static Entry, String> {
    let library = open_library(&path::absolute(path).map_err(|e| e.to_string())?)?;
    // SAFETY: the symbol is data, and only its address is taken.
    let symbol = unsafe { library.get::<*const Entry>(ENTRY_SYMBOL.as_bytes()) };
    let entry = *symbol.map_err(|_| format!("it is no oxccl plugin: it lacks {ENTRY_SYMBOL}"))?;
    mem::forget(library);
    // SAFETY: the library is never unloaded, and the entry's header is checked before the rest.
    unsafe { entry.as_ref() }.ok_or_else(|| format!("its {ENTRY_SYMBOL} is null"))
}

/// `lib/oxccl` in the tree where the program or library that holds this code is installed, if
/// there is such a directory.
pub fn installed_directory() -> Option<PathBuf> {
    let file = own_library().or_else(|| env::current_exe().ok())?.canonicalize().ok()?;
    let directory = file.parent()?;
    [directory.join("../lib/oxccl"), directory.join("lib/oxccl")]
        .into_iter()
        .find(|path| path.is_dir())
}

/// The shared library that holds this code, unless the program itself does.
fn own_library() -> Option<PathBuf> {
    let object_of = |address: usize| {
        // SAFETY: `Dl_info` is all pointers, for which zero is valid.
        let mut info: libc::Dl_info = unsafe { mem::zeroed() };
        // SAFETY: `dladdr` takes any address, and writes only `info`.
        (unsafe { libc::dladdr(address as *const _, &mut info) } != 0).then_some(info)
    };
    let own = object_of(own_library as *const () as usize)?;
    // SAFETY: `getauxval` has no preconditions.
    let program = object_of(unsafe { libc::getauxval(libc::AT_PHDR) } as usize)?;
    // SAFETY: `dladdr` succeeded, so the name is a C string that lives as long as this code.
    let name = unsafe { CStr::from_ptr(own.dli_fname) };
    (own.dli_fbase != program.dli_fbase).then(|| OsStr::from_bytes(name.to_bytes()).into())
}
