//! Finalizes, destroys, aborts and revokes communicators.

use std::{
    ffi::c_int,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use crate::{
    comm::{Cleanup, Comm},
    group,
    handle::CommHandle,
    result::{ApiError, Result, ResultCode, exported, exported_async},
    task::Task,
};

/// With `blocking = 0`, how long a function waits for the streams before it returns
/// `ncclInProgress`. Idle streams answer well within this.
const NONBLOCKING_WAIT: Duration = Duration::from_millis(50);

/// Whether this thread may wait for the communicator's streams.
fn may_wait(comm: &Comm) -> Result<bool> {
    let on_gpu = comm.backends()?.on_gpu().filter(|_| !comm.options.blocking);
    Ok(on_gpu.is_none_or(|on_gpu| on_gpu.passes_calls_within(NONBLOCKING_WAIT)))
}

fn in_background(comm: Arc<Comm>, wait: fn(Arc<Comm>) -> Result<()>) -> Result<ResultCode> {
    let status = comm.tasks.clone();
    group::begin(Task::new(&status, false, move || wait(comm)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: CommHandle) -> ResultCode {
    exported_async("ncclCommFinalize", || {
        if comm.is_null() {
            return Ok(ResultCode::SUCCESS);
        }
        let comm = comm.get()?;
        let backends = comm.open()?;
        comm.finalized.store(true, SeqCst);
        match may_wait(&comm)? {
            true => backends.synchronize().map(|()| ResultCode::SUCCESS),
            false => in_background(comm.clone(), |comm| comm.backends()?.synchronize()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: CommHandle) -> ResultCode {
    exported("ncclCommDestroy", || {
        if comm.is_null() {
            return Ok(());
        }
        let comm = comm.retire()?;
        comm.cancel_grow_id("the communicator that was to grow was destroyed");
        group::clean_up(Cleanup::AfterDestroy(comm))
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
        comm.cancel_grow_id("the communicator that was to grow was aborted");
        group::clean_up(Cleanup::AfterAbort(comm))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: CommHandle, flags: c_int) -> ResultCode {
    exported_async("ncclCommRevoke", || {
        if comm.is_null() {
            return Ok(ResultCode::SUCCESS);
        }
        if flags != 0 {
            return Err(ApiError::argument(format!("revokeFlags is {flags}, and must be 0")));
        }
        let comm = comm.get()?.clone();
        comm.revoke()?;
        match may_wait(&comm)? {
            true => group::clean_up(Cleanup::AfterAbort(comm)).map(|()| ResultCode::SUCCESS),
            false => in_background(comm, |comm| Cleanup::AfterAbort(comm).run()),
        }
    })
}
