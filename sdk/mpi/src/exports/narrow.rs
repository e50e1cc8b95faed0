//! Passes a `_c` call to an MPI library that has only the `int` form.
//!
//! Programs that serve several MPI libraries, as mpi4py does, call a `_c` form if any loaded object
//! defines it. The interposer defines them all.

use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
};

use crate::library::{Handle, Library, abi::ERR_COUNT, output};

/// Converts the arguments of one call, and owns the converted arrays.
pub(super) struct Narrower {
    mpi: &'static Library,
    comm: Handle,
    /// The ranks in this rank's group, and the ranks that it exchanges data with. They differ in an
    /// inter-communicator.
    pub(super) size: usize,
    pub(super) peers: usize,
    /// The `root` argument that makes this rank the root.
    own_root: c_int,
    arrays: RefCell<Vec<Vec<c_int>>>,
    has_overflowed: Cell<bool>,
}

impl Narrower {
    /// # Safety
    /// `comm` must be a program's argument.
    pub(super) unsafe fn new(comm: Handle) -> Option<Self> {
        let mpi = Library::get().ok()?;
        let comm = mpi.abi.handle(comm);
        // If `comm` is invalid, no array is converted, and the call itself reports the error.
        let ask = |question: unsafe extern "C-unwind" fn(Handle, &mut c_int) -> c_int| {
            // SAFETY: the library checks the handle.
            let answer = || output(|answer| unsafe { question(comm, answer) }).ok();
            (comm != mpi.comm_null).then(answer).flatten().unwrap_or(0)
        };
        let size = ask(mpi.Comm_size);
        let (peers, own_root) = match ask(mpi.Comm_test_inter) {
            0 => (size, ask(mpi.Comm_rank)),
            _ => (ask(mpi.Comm_remote_size), mpi.abi.root()),
        };
        let (size, peers) = (size as usize, peers as usize);
        let (arrays, has_overflowed) = Default::default();
        Some(Self { mpi, comm, size, peers, own_root, arrays, has_overflowed })
    }

    pub(super) fn peers_if_root(&self, root: c_int) -> usize {
        if root == self.own_root { self.peers } else { 0 }
    }

    pub(super) fn peers_unless_in_place(&self, buffer: *mut u8) -> usize {
        if self.mpi.abi.is_in_place(buffer) { 0 } else { self.peers }
    }

    /// Makes the call with the converted arguments, unless an array's entry did not fit.
    pub(super) fn call(&self, call: impl FnOnce() -> c_int) -> c_int {
        if !self.has_overflowed.get() {
            return call();
        }
        // SAFETY: an array was converted, so the library has accepted the communicator.
        unsafe { (self.mpi.Comm_call_errhandler)(self.comm, ERR_COUNT) };
        ERR_COUNT
    }
}

/// An argument of a `_c` form.
pub(super) trait Narrow {
    /// Its type in the `int` form.
    type Int;

    /// # Safety
    /// An array must be null, or have `len` entries.
    unsafe fn narrow(self, narrower: &Narrower, len: usize) -> Self::Int;
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Narrow for $type {
            type Int = Self;

            unsafe fn narrow(self, _: &Narrower, _: usize) -> Self {
                self
            }
        }
    )*};
}

unchanged!(c_int, Handle, *mut u8);

impl Narrow for i64 {
    type Int = c_int;

    /// A count that is too large becomes negative. The library then reports it, if it is
    /// significant.
    unsafe fn narrow(self, _: &Narrower, _: usize) -> c_int {
        self.try_into().unwrap_or(-1)
    }
}

impl Narrow for *const i64 {
    type Int = *const c_int;

    unsafe fn narrow(self, narrower: &Narrower, len: usize) -> *const c_int {
        if self.is_null() || len == 0 {
            return self.cast();
        }
        // SAFETY: the caller guarantees the entries.
        let entries = unsafe { std::slice::from_raw_parts(self, len) };
        let array: Option<Vec<c_int>> =
            entries.iter().map(|&entry| entry.try_into().ok()).collect();
        narrower.has_overflowed.update(|earlier| earlier || array.is_none());
        narrower.arrays.borrow_mut().push_mut(array.unwrap_or_default()).as_ptr()
    }
}
