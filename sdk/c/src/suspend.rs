//! Frees the GPU memory of an idle communicator, restores it, and reports how much there is.

use std::{ffi::c_int, sync::atomic::Ordering::SeqCst};

use oxccl::Max;
use oxccl_os::lock;

use crate::{
    binding,
    comm::Comm,
    group,
    handle::CommHandle,
    result::{ApiError, Out, Result, ResultCode, exported, non_null},
    task::Task,
};

const SUSPEND_MEMORY: c_int = 1;

/// The values of `ncclCommMemStat_t`.
const STAT_SUSPENDABLE: c_int = 0;
const STAT_IS_SUSPENDED: c_int = 1;
const STAT_PERSISTENT: c_int = 2;
const STAT_TOTAL: c_int = 3;

fn suspend(comm: &Comm) -> Result<()> {
    let backends = comm.backends()?;
    let world = &backends.world;

    // Wait for this rank's calls, and then for the other ranks'. A rank whose calls failed still
    // takes part, so that the others do not wait for it. Each entry is 0, or a rank plus 1.
    let finished = backends.synchronize();
    let own_if = |condition: bool| if condition { world.rank() as u64 + 1 } else { 0 };
    let mut ranks = [own_if(finished.is_err()), own_if(binding::any_is_captured())];
    let agreed = world.all_reduce_in_place(&mut ranks, Max);
    finished?;
    agreed?;

    // Peers map each other's memory, so either every rank frees its own, or none does.
    match ranks.map(|entry| entry.checked_sub(1)) {
        [Some(failed), _] => {
            return Err(ApiError::remote(format!("a GPU call has failed on rank {failed}")));
        }
        [None, Some(captured)] => oxccl_log::info!(
            INIT,
            world.rank(),
            "suspending keeps the GPU memory, because rank {captured} has a graph with a call"
        ),
        [None, None] => backends.unbind(),
    }
    comm.suspended.store(true, SeqCst);
    Ok(())
}

fn resume(comm: &Comm) -> Result<()> {
    let backends = comm.backends()?;
    backends.bind()?;
    comm.suspended.store(false, SeqCst);
    lock(&comm.registrations).values_mut().try_for_each(|buffer| buffer.register_on_gpu(backends))
}

/// Runs `change` now, or at the end of the open group.
fn begin(comm: CommHandle, change: fn(&Comm) -> Result<()>) -> Result<ResultCode> {
    let comm = comm.get()?.clone();
    let status = comm.tasks.clone();
    group::begin(Task::after_calls(&status, comm.options.blocking, move || change(&comm)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSuspend(comm: CommHandle, flags: c_int) -> ResultCode {
    group::exported_in_group("ncclCommSuspend", || {
        comm.get()?.callable()?;
        match flags {
            0 => Ok(ResultCode::SUCCESS),
            SUSPEND_MEMORY => begin(comm, suspend),
            _ => Err(ApiError::argument(format!("flags is {flags}, and must be 0 or 1"))),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommResume(comm: CommHandle) -> ResultCode {
    group::exported_in_group("ncclCommResume", || {
        let state = comm.get()?;
        state.open()?;
        match state.suspended.load(SeqCst) {
            true => begin(comm, resume),
            false => Err(ApiError::usage("comm is not suspended")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommMemStats(comm: CommHandle, stat: c_int, value: Out<'_, u64>) -> ResultCode {
    exported("ncclCommMemStats", || {
        let value = non_null("value", value)?;
        let comm = comm.get()?;
        let total = comm.ready()?.on_gpu().map_or(0, |on_gpu| on_gpu.memory().device_bytes as u64);
        let is_suspended = comm.suspended.load(SeqCst);
        // Memory that a suspended communicator still has was kept for some rank's graph.
        let persistent = if is_suspended || binding::any_is_captured() { total } else { 0 };
        value.write(match stat {
            STAT_SUSPENDABLE => total - persistent,
            STAT_IS_SUSPENDED => is_suspended.into(),
            STAT_PERSISTENT => persistent,
            STAT_TOTAL => total,
            _ => return Err(ApiError::argument(format!("stat is {stat}, and must be 0 to 3"))),
        });
        Ok(())
    })
}
