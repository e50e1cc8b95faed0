//! Keeps the MPI library progressing while a rank waits in oxccl.
//!
//! An MPI library may progress only inside its own calls, and a peer may need that progress to
//! finish a send or to get a window's lock before it can join the collective.

use std::{ptr, sync::Mutex};

use oxccl_os::lock;

use crate::library::{Handle, Library, Raised, Status, check, output};

/// Nothing is ever sent with this tag.
const UNUSED_TAG: i32 = 1;

pub(crate) struct Progress {
    mpi: &'static Library,
    /// A private duplicate of `MPI_COMM_SELF`.
    pub(crate) own_comm: Handle,
    /// A receive that never completes. Testing a request runs all of a library's progress, whereas
    /// probing may not. Only one thread at a time may test a request.
    receive: Mutex<Handle>,
}

impl Progress {
    /// # Safety
    /// MPI must be initialised, and stay so until [`Self::stop`].
    pub(crate) unsafe fn start(mpi: &'static Library) -> Result<Self, Raised> {
        // SAFETY: the receive has no elements, so its buffer is unused.
        unsafe {
            let own_comm = output(|comm| (mpi.Comm_dup)(mpi.comm_self, comm))?;
            let receive = output(|request| {
                (mpi.Irecv)(ptr::dangling_mut(), 0, mpi.byte, 0, UNUSED_TAG, own_comm, request)
            })?;
            Ok(Self { mpi, own_comm, receive: Mutex::new(receive) })
        }
    }

    /// Runs the library's progress once, unless another thread is doing so.
    pub(crate) fn poll(&self) {
        if let Ok(mut receive) = self.receive.try_lock() {
            // SAFETY: the request is live, and the lock makes this thread its only user.
            unsafe { (self.mpi.Test)(&mut receive, &mut 0, &mut Status::default()) };
        }
    }

    /// Drops `value` on another thread, and polls meanwhile. Dropping an oxccl communicator waits
    /// for its peers.
    pub(crate) fn drop_elsewhere(&self, value: impl Send) {
        // If no thread can be started, the closure is dropped here, and the value with it.
        let _ = oxccl_progress::block_with_progress(move || drop(value), || self.poll());
    }

    /// # Safety
    /// `self` must not be used again.
    pub(crate) unsafe fn stop(&self) -> Result<(), Raised> {
        let mut receive = lock(&self.receive);
        // SAFETY: the request and the communicator are live, and are freed only here.
        unsafe {
            check((self.mpi.Cancel)(&mut receive))?;
            check((self.mpi.Wait)(&mut receive, &mut Status::default()))?;
            check((self.mpi.Comm_free)(&mut { self.own_comm }))
        }
    }
}
