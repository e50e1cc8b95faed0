//! Loads plugins from shared-library files.

use std::{
    env,
    ffi::{CStr, OsStr},
    fs::File,
    io::Read,
    mem,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use oxccl_abi::{ENTRY_SYMBOL, Entry};

/// Whether a file ends before its ELF header says that it does. The dynamic loader would map the
/// missing part, and touching that ends the process.
fn is_truncated(path: &Path) -> bool {
    let check = || {
        let mut file = File::open(path).ok()?;
        let mut header = [0; size_of::<libc::Elf64_Ehdr>()];
        file.read_exact(&mut header).ok()?;
        // SAFETY: the header is all integers, and the array is as large.
        let header = unsafe { header.as_ptr().cast::<libc::Elf64_Ehdr>().read_unaligned() };
        // Linkers put the table of sections last.
        let table = u64::from(header.e_shnum) * u64::from(header.e_shentsize);
        let is_short = file.metadata().ok()?.len() < header.e_shoff.saturating_add(table);
        Some(header.e_ident.starts_with(b"\x7fELF\x02") && is_short)
    };
    check().unwrap_or(false)
}

/// Loads a shared library, which runs its code, or says in one line why it cannot. A bare file
/// name is looked up as `dlopen` does.
pub fn open_library(path: &Path) -> Result<Library, String> {
    if path.as_os_str().as_bytes().contains(&b'/') {
        // Opening a pipe would wait for a writer.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err("it is not a file".into());
        } else if is_truncated(path) {
            return Err("the file is truncated; copy it again".into());
        }
    }
    // Binding every symbol now makes a missing one an error here, not a crash later.
    // SAFETY: this runs the file's initialisers; the user chose the directory that holds it.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(|e| {
        let text = e.to_string();
        text.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&text).to_owned()
    })
}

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
