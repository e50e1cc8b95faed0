//! Finds symbols in the objects that the process has loaded.

use std::{
    ffi::{CStr, CString, c_int, c_void},
    mem,
    ptr::NonNull,
};

/// The address of a function or variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Symbol(usize);

impl Symbol {
    /// The first definition of `name` after the interposer's, in any scope. Python loads its MPI
    /// library with local scope, where `RTLD_NEXT` does not look.
    pub(crate) fn next(name: &CStr) -> Option<Self> {
        Self::next_global(name).or_else(|| {
            let own = Self(Self::next as *const () as usize).file();
            let mut found =
                loaded_files().into_iter().filter_map(|file| Object::loaded(&file)?.symbol(name));
            found.find(|symbol| symbol.file() != own)
        })
    }

    /// The first definition of `name` after the interposer's, in the global scope.
    pub(crate) fn next_global(name: &CStr) -> Option<Self> {
        Object(libc::RTLD_NEXT.expose_provenance()).symbol(name)
    }

    /// The first definition of `name` in the global scope.
    pub(crate) fn global(name: &CStr) -> Option<Self> {
        Object(libc::RTLD_DEFAULT.expose_provenance()).symbol(name)
    }

    pub(crate) fn address(self) -> usize {
        self.0
    }

    /// The file that defines the symbol.
    pub(crate) fn file(self) -> Option<CString> {
        // SAFETY: `dladdr` accepts any address, and on success fills in a valid file name.
        unsafe {
            let mut info = mem::zeroed();
            (libc::dladdr(self.0 as *const c_void, &mut info) != 0)
                .then(|| CStr::from_ptr(info.dli_fname).to_owned())
        }
    }

    /// # Safety
    /// `F` must be the type of a pointer to this function.
    pub(crate) unsafe fn function<F>(self) -> F {
        // SAFETY: the caller guarantees the type.
        unsafe { mem::transmute_copy(&self.0) }
    }
}

/// A loaded shared object, which stays loaded.
#[derive(Clone, Copy)]
pub(crate) struct Object(usize);

impl Object {
    /// The object with this file name or soname, if the process has loaded it.
    pub(crate) fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no code runs.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        NonNull::new(handle).map(|handle| Self(handle.as_ptr().expose_provenance()))
    }

    /// The definition of `name` in this object or in the objects that it needs.
    pub(crate) fn symbol(self, name: &CStr) -> Option<Symbol> {
        // SAFETY: the handle came from `dlopen` and is never closed, or is a pseudo-handle.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) };
        NonNull::new(address).map(|address| Symbol(address.as_ptr().expose_provenance()))
    }
}

/// The file names of the loaded shared objects. They are copied first, because the loader's list is
/// locked while it is visited.
fn loaded_files() -> Vec<CString> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        files: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and the pointer that it was given below.
        unsafe {
            (*files.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).to_owned());
        }
        0
    }
    let mut files = Vec::<CString>::new();
    // SAFETY: `visit` expects a pointer to this vector.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut files).cast()) };
    files.retain(|file| !file.is_empty());
    files
}
