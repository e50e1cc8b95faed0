//! Finalizes, destroys, aborts and revokes communicators.

use std::{ffi::c_int, sync::atomic::Ordering::SeqCst};

use crate::{
    comm::Cleanup,
    group,
    handle::CommHandle,
    result::{ApiError, ResultCode, exported},
};

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: CommHandle) -> ResultCode {
    exported("ncclCommFinalize", || {
        let comm = comm.get()?;
        let ranks = comm.callable()?;
        comm.finalized.store(true, SeqCst);
        ranks.synchronize()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: CommHandle) -> ResultCode {
    exported("ncclCommDestroy", || {
        if comm.is_null() { Ok(()) } else { group::clean_up(Cleanup::AfterDestroy(comm.retire()?)) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: CommHandle) -> ResultCode {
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
extern "C" fn ncclCommRevoke(comm: CommHandle, flags: c_int) -> ResultCode {
    exported("ncclCommRevoke", || {
        if comm.is_null() {
            return Ok(());
        }
        if flags != 0 {
            return Err(ApiError::argument(format!("revokeFlags is {flags}, and must be 0")));
        }
        let comm = comm.get()?;
        comm.revoke()?;
        group::clean_up(Cleanup::AfterAbort(comm.clone()))
    })
}
