//! Creates communicators, by joining a job or from a parent.

use std::{ffi::c_int, ptr::NonNull, slice};

use oxccl::{Communicator, Config};

use crate::{
    comm_init::{CommInit, cleared},
    config::{CommOptions, RawConfig},
    gpus::{GPUS, current_gpu},
    group,
    handle::CommHandle,
    result::{ApiError, Out, Result, ResultCode, exported_async, non_negative, non_null},
    shrink,
    task::Task,
    unique_id::{Destination, UniqueId},
};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Joins the job at `id`. Then closes the rendezvous server of `unused_id`, which would otherwise
/// wait for ever.
///
/// # Safety
/// As for [`CommOptions::with`].
pub(crate) unsafe fn join(
    stored: &mut CommHandle,
    (rank, size): (c_int, c_int),
    id: &UniqueId,
    unused_id: Option<Destination>,
    config: *const RawConfig,
) -> Result<ResultCode> {
    let rank = non_negative("rank", rank)?;
    let size = non_negative("nranks", size)?;
    if rank >= size {
        return Err(ApiError::argument(format!(
            "rank is {rank}, and must be below nranks, {size}"
        )));
    }
    let destination = id.decode()?;
    // SAFETY: the caller guarantees what `CommOptions::with` requires.
    let options = unsafe { CommOptions::from_env().with(config) }?;
    let join = move |settings: &Config| {
        let world = destination.join(settings, rank, size)?;
        unused_id.inspect(|unused_id| unused_id.cancel(settings, "its job used another id"));
        Ok(Some(world))
    };
    CommInit::new(options, current_gpu()?, join).submit(Some(stored))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    comm: Out<'_, CommHandle>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
) -> ResultCode {
    group::exported_in_group("ncclCommInitRank", || {
        // SAFETY: a null config is always valid.
        unsafe { join(cleared("comm", comm)?, (rank, size), &id, None, std::ptr::null()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: Out<'_, CommHandle>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: *const RawConfig,
) -> ResultCode {
    group::exported_in_group("ncclCommInitRankConfig", || {
        // SAFETY: `nccl.h` requires `config` to be null or initialised.
        unsafe { join(cleared("comm", comm)?, (rank, size), &id, None, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Out<'_, CommHandle>,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<NonNull<UniqueId>>,
    config: *const RawConfig,
) -> ResultCode {
    group::exported_in_group("ncclCommInitRankScalable", || {
        let stored = cleared("comm", comm)?;
        if !(1..=size).contains(&id_count) {
            return Err(ApiError::argument(format!("nId is {id_count}, and must be 1 to {size}")));
        }
        // SAFETY: `nccl.h` requires `commIds` to hold `nId` ids.
        let ids =
            unsafe { slice::from_raw_parts(non_null("commIds", ids)?.as_ptr(), id_count as usize) };
        // The job uses only the first id. Rank `i` closes the server of id `i`.
        let unused_id = ids.get(rank as usize).filter(|_| rank > 0);
        let unused_id = unused_id.map(UniqueId::decode).transpose()?;
        // SAFETY: `nccl.h` requires `config` to be null or initialised.
        unsafe { join(stored, (rank, size), &ids[0], unused_id, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    comms: *mut CommHandle,
    size: c_int,
    gpus: *const c_int,
) -> ResultCode {
    exported_async("ncclCommInitAll", || {
        let comms = non_null("comms", NonNull::new(comms))?;
        let size = non_negative("ndev", size)?;
        let gpu_of = |rank: usize| {
            // SAFETY: `nccl.h` requires `devlist` to be null or to hold `ndev` numbers.
            let listed = (!gpus.is_null()).then(|| unsafe { gpus.add(rank).read() });
            let number = listed.map_or(Ok(rank), |number| non_negative("a device", number))?;
            let absent = || format!("there is no GPU {number} among {}", GPUS.len());
            match GPUS.get(number) {
                None if !GPUS.is_empty() => Err(ApiError::argument(absent())),
                gpu => Ok(gpu.cloned()),
            }
        };
        let options = CommOptions::from_env();
        let mut inits = Vec::new();
        for (rank, world) in options.settings.threads(size)?.into_iter().enumerate() {
            inits.push(CommInit::new(options.clone(), gpu_of(rank)?, |_| Ok(Some(world))));
        }
        let (made, tasks): (Vec<_>, _) = inits.into_iter().map(|it| (it.child, it.task)).unzip();
        let code = Task::begin_all(tasks)?;
        for (rank, comm) in made.into_iter().enumerate() {
            // SAFETY: `nccl.h` requires `comms` to have room for `ndev` handles.
            unsafe { comms.add(rank).write(CommHandle::new(comm)) };
        }
        Ok(code)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: CommHandle,
    color: c_int,
    key: c_int,
    child: Out<'_, CommHandle>,
    config: *const RawConfig,
) -> ResultCode {
    group::exported_in_group("ncclCommSplit", || {
        let stored = cleared("newcomm", child)?;
        let color = (color != NO_COLOR).then_some(color.cast_unsigned());
        let parent = comm.get()?.clone();
        let comm = parent.clone();
        let split = move |world: &Communicator, _: &Config| {
            let restored = shrink::restored_if_revoked(&comm)?;
            Ok(restored.as_ref().unwrap_or(world).split(color, key.into())?)
        };
        // SAFETY: `nccl.h` requires `config` to be null or initialised.
        unsafe { CommInit::from_parent(parent, config, split) }?.submit(color.and(Some(stored)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: CommHandle,
    excluded: *const c_int,
    count: c_int,
    child: Out<'_, CommHandle>,
    config: *const RawConfig,
    flags: c_int,
) -> ResultCode {
    group::exported_in_group("ncclCommShrink", || {
        let stored = cleared("newcomm", child)?;
        let parent = comm.get()?.clone();
        let backends = parent.as_parent()?;
        let count = non_negative("excludeRanksCount", count)?;
        let own = backends.world.rank();
        let size = backends.world.size();
        if count >= size || (count > 0 && excluded.is_null()) {
            return Err(ApiError::argument(format!(
                "there is no list of {count} ranks out of {size}"
            )));
        }
        if flags & !SHRINK_ABORT != 0 {
            return Err(ApiError::argument(format!("shrinkFlags is {flags}, and must be 0 or 1")));
        }
        // SAFETY: `nccl.h` requires `excludeRanksList` to hold `count` ranks.
        let listed = (count > 0).then(|| unsafe { slice::from_raw_parts(excluded, count) });
        let other = |&rank: &c_int| {
            let wrong = || {
                format!(
                    "excludeRanksList has {rank}, which is not one of the other ranks among \
                     {size}"
                )
            };
            let other = usize::try_from(rank).ok().filter(|&rank| rank < size && rank != own);
            other.ok_or_else(|| ApiError::argument(wrong()))
        };
        let excluded = listed.into_iter().flatten().map(other).collect::<Result<Vec<_>>>()?;
        let shrink = move |world: &Communicator, _: &Config| {
            shrink::shrink_exactly(world, &excluded).map(Some)
        };
        // SAFETY: `nccl.h` requires `config` to be null or initialised.
        let init = unsafe { CommInit::from_parent(parent.clone(), config, shrink) }?;
        if flags == SHRINK_ABORT {
            backends.abort();
        }
        init.submit(Some(stored))
    })
}
