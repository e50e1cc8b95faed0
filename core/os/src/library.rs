//! Opens shared libraries.

use std::{fs::File, io::Read, os::unix::ffi::OsStrExt, path::Path};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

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
