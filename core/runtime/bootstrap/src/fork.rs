//! Keeps a forked child out of its parent's job.
//!
//! A child that held the parent's sockets would keep them open, and so hide the parent's death.
//! Every descriptor is therefore on a list, and the child closes those before `fork` returns.

use std::{
    cell::Cell,
    io,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    os::fd::{AsRawFd, RawFd},
    sync::{Mutex, MutexGuard, Once},
    task::Poll,
};

use oxccl_os::{Process, lock};

use crate::descriptors;

type List = MutexGuard<'static, Vec<RawFd>>;

/// Locked while a descriptor is opened or closed, and across a fork.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) };
}

fn list() -> List {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers neither allocate nor unwind.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    lock(&OPEN)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock(&OPEN))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    if let Some(mut open) = FORKING.take().map(ManuallyDrop::into_inner) {
        // SAFETY: each descriptor belongs to a `CloseOnFork`, which never uses or closes it in a
        // child.
        open.drain(..).for_each(|descriptor| unsafe { rustix::io::close(descriptor) });
    }
}

/// A descriptor that forked children do not keep.
pub(crate) struct CloseOnFork<T: AsRawFd> {
    /// Absent only once it has been converted or closed.
    owner: Option<T>,
    process: Process,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Wraps the descriptor that `open` returns. `open` must not block, because forks wait for it.
    pub(crate) fn new(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let process = Process::current();
        let mut list = list();
        let owner = open().inspect_err(descriptors::note_failure)?;
        oxccl_os::keep_descriptors_spare(owner.as_raw_fd());
        list.push(owner.as_raw_fd());
        Ok(CloseOnFork { owner: Some(owner), process })
    }

    /// As [`Self::new`], for an `open` that may not be ready.
    pub(crate) fn poll_new(open: impl FnOnce() -> Poll<io::Result<T>>) -> Poll<io::Result<Self>> {
        let opened = CloseOnFork::new(|| match open() {
            Poll::Ready(opened) => opened,
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        });
        match opened {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            opened => Poll::Ready(opened),
        }
    }

    /// Hands the descriptor to another owner.
    pub(crate) fn convert<U: AsRawFd>(
        mut self,
        convert: impl FnOnce(T) -> io::Result<U>,
    ) -> io::Result<CloseOnFork<U>> {
        let mut list = list();
        let owner = convert(self.unlist(&mut list).expect("it is open"))?;
        list.push(owner.as_raw_fd());
        Ok(CloseOnFork { owner: Some(owner), process: self.process })
    }

    fn unlist(&mut self, list: &mut List) -> Option<T> {
        self.owner.take().inspect(|owner| list.retain(|other| *other != owner.as_raw_fd()))
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            std::mem::forget(self.owner.take());
        } else if self.owner.is_some() {
            let mut list = list();
            drop(self.unlist(&mut list));
        }
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.owner.as_ref().expect("it is open")
    }
}

impl<T: AsRawFd> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.owner.as_mut().expect("it is open")
    }
}
