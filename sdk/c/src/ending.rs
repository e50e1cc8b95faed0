//! Ends communicators.

use std::{
    ffi::c_int,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use crate::{
    comm::Comm,
    group,
    handle::Handle,
    result::{Code, Fault, Result, exported},
};

/// The part of ending a communicator that waits for its streams.
///
/// Its calls may be queued behind those of another communicator that the program has yet to abort,
/// so inside a group this is left to the group's end.
pub(crate) enum Cleanup {
    AfterAbort(Arc<Comm>),
    AfterDestroy(Arc<Comm>),
}

impl Cleanup {
    /// Waits, and frees the communicator unless a handle or another thread's call still has it.
    pub(crate) fn run(self) -> Result<()> {
        let (Self::AfterAbort(comm) | Self::AfterDestroy(comm)) = &self;
        let Some(gpu) = comm.ranks().ok().and_then(|ranks| ranks.on_gpu.as_ref()) else {
            return Ok(());
        };
        match (gpu.release_and_wait(), &self) {
            // This is the last chance to say that a call failed.
            (Some(error), Self::AfterDestroy(_)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn submit(self) -> Result<()> {
        group::defer_cleanup(self).map_or(Ok(()), Self::run)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Handle) -> Code {
    exported("ncclCommFinalize", || {
        let comm = comm.get()?;
        let ranks = comm.callable()?;
        comm.finalized.store(true, SeqCst);
        ranks.synchronize()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Handle) -> Code {
    exported("ncclCommDestroy", || {
        if comm.is_null() { Ok(()) } else { Cleanup::AfterDestroy(comm.retire()?).submit() }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> Code {
    exported("ncclCommAbort", || {
        if comm.is_null() {
            return Ok(());
        }
        let comm = comm.retire()?;
        comm.abort();
        Cleanup::AfterAbort(comm).submit()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: Handle, flags: c_int) -> Code {
    exported("ncclCommRevoke", || {
        if comm.is_null() {
            return Ok(());
        }
        if flags != 0 {
            return Err(Fault::argument(format!("revokeFlags is {flags}, and must be 0")));
        }
        let comm = comm.get()?;
        comm.revoke()?;
        Cleanup::AfterAbort(comm.clone()).submit()
    })
}
