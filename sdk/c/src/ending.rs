//! Ends communicators.

use std::{ffi::c_int, sync::atomic::Ordering::SeqCst};

use crate::{
    comm::Cleanup,
    group,
    handle::Handle,
    result::{Code, Fault, exported},
};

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
        if comm.is_null() { Ok(()) } else { group::clean_up(Cleanup::AfterDestroy(comm.retire()?)) }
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
        group::clean_up(Cleanup::AfterAbort(comm))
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
        group::clean_up(Cleanup::AfterAbort(comm.clone()))
    })
}
