//! Adds ranks to a communicator.

use std::{ffi::c_int, sync::Arc};

use oxccl::{Communicator, Config, Reach};
use oxccl_os::lock;

use crate::{
    comm::Comm,
    comm_init::{CommInit, cleared},
    config::RawConfig,
    group,
    handle::CommHandle,
    init,
    result::{ApiError, Out, Result, ResultCode, exported, non_negative, non_null},
    shrink,
    unique_id::{Destination, UniqueId},
};

/// The `rank` that the ranks of the old communicator pass.
const EXISTING_RANK: c_int = -1;

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: CommHandle, id: Out<'_, UniqueId>) -> ResultCode {
    exported("ncclCommGetUniqueId", || {
        let stored = non_null("uniqueId", id)?;
        let comm = comm.get()?;
        comm.as_parent()?;
        let id = comm.options.settings.create_job(Reach::Network)?;
        stored.write(UniqueId::of_server(&id));
        comm.cancel_grow_id("ncclCommGetUniqueId has made a newer id");
        *lock(&comm.grow_id) = Some(id);
        Ok(())
    })
}

/// Prepares the part of a rank of the old communicator.
///
/// # Safety
/// As for [`CommInit::from_parent`].
unsafe fn grow(
    parent: Arc<Comm>,
    size: usize,
    id: Option<&UniqueId>,
    config: *const RawConfig,
) -> Result<CommInit> {
    let old_size = parent.as_parent()?.world.size();
    if size <= old_size {
        let text = format!("nRanks is {size}, and must be more than the {old_size} ranks of comm");
        return Err(ApiError::argument(text));
    }
    let given = match id.map(UniqueId::decode).transpose()? {
        Some(Destination::Server(id)) => Some(id),
        Some(Destination::Address { .. }) => {
            let rule = "uniqueId holds NCCL_COMM_ID, and must come from ncclCommGetUniqueId";
            return Err(ApiError::argument(rule));
        }
        None => None,
    };
    let comm = parent.clone();
    let join = move |world: &Communicator, settings: &Config| {
        // Even the rank that made the id may pass none, as PyTorch's does.
        let id = given.or(lock(&comm.grow_id).take());
        let restored = shrink::restored_if_revoked(&comm)?;
        Ok(Some(settings.grow(restored.as_ref().unwrap_or(world), id.as_ref(), size)?))
    };
    // SAFETY: the caller guarantees what `CommInit::from_parent` requires.
    unsafe { CommInit::from_parent(parent, config, join) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGrow(
    comm: CommHandle,
    size: c_int,
    id: Option<&UniqueId>,
    rank: c_int,
    grown: Out<'_, CommHandle>,
    config: *const RawConfig,
) -> ResultCode {
    group::exported_in_group("ncclCommGrow", || {
        let stored = cleared("newcomm", grown)?;
        if comm.is_null() {
            let id = non_null("a new rank's uniqueId", id)?;
            // SAFETY: `nccl.h` requires `config` to be null or initialised.
            return unsafe { init::join(stored, (rank, size), id, None, config) };
        }
        if rank != EXISTING_RANK {
            let rule = format!("rank is {rank}, and must be -1 on a rank that passes comm");
            return Err(ApiError::argument(rule));
        }
        // SAFETY: `nccl.h` requires `config` to be null or initialised.
        let init = unsafe { grow(comm.get()?.clone(), non_negative("nRanks", size)?, id, config) };
        init?.submit(Some(stored))
    })
}
