//! Makes communicators: by joining a job, or from another.

use std::{ffi::c_int, ptr::NonNull, slice};

use oxccl::{Communicator, JobId, Reach};

use crate::{
    config::{Options, RawConfig},
    founding::Founding,
    gpus::{GPUS, current_gpu},
    group,
    handle::Handle,
    result::{Code, Fault, Out, Result, exported, given, natural, starting},
    shrink,
};

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Stores the handle of `founding` and begins it, or leaves that to the end of the group.
fn submit(founding: Founding, stored: Option<&mut Handle>) -> Result<Code> {
    let Some(stored) = stored else { return group::begin(founding) };
    *stored = Handle::new(founding.child.clone());
    group::begin(founding).inspect_err(|_| drop(std::mem::replace(stored, Handle::NULL).retire()))
}

/// Sets a handle to null, as it stays if the function fails.
fn cleared<'a>(name: &str, out: Out<'a, Handle>) -> Result<&'a mut Handle> {
    Ok(given(name, out)?.write(Handle::NULL))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<'_, UniqueId>) -> Code {
    exported("ncclGetUniqueId", || {
        let id = given("uniqueId", id)?;
        id.write(UniqueId(Options::usual().settings.create_job(Reach::Network)?.to_bytes()));
        Ok(())
    })
}

/// Joins at `id`, and then closes the rendezvous server of any `spare` id, which has no deadline.
///
/// # Safety
/// As for [`Options::with`].
unsafe fn join(
    stored: &mut Handle,
    (rank, size): (c_int, c_int),
    id: &UniqueId,
    spare: Option<JobId>,
    config: *const RawConfig,
) -> Result<Code> {
    let (rank, size) = (natural("rank", rank)?, natural("nranks", size)?);
    if rank >= size {
        return Err(Fault::argument(format!("rank is {rank}, and must be below nranks, {size}")));
    }
    // SAFETY: the caller's promise.
    let (id, options) = (JobId::from_bytes(&id.0)?, unsafe { Options::usual().with(config) }?);
    let settings = options.settings.clone();
    let meet = move || {
        let world = settings.join(&id, rank, size)?;
        spare.inspect(|spare| settings.0.cancel(&spare.0, "its job met at another id"));
        Ok(Some(world))
    };
    submit(Founding::new(options, current_gpu()?, meet), Some(stored))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    comm: Out<'_, Handle>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
) -> Code {
    group::member("ncclCommInitRank", || {
        // SAFETY: there is no config.
        unsafe { join(cleared("comm", comm)?, (rank, size), &id, None, std::ptr::null()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: Out<'_, Handle>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: *const RawConfig,
) -> Code {
    group::member("ncclCommInitRankConfig", || {
        // SAFETY: the header asks that of the caller.
        unsafe { join(cleared("comm", comm)?, (rank, size), &id, None, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: Out<'_, Handle>,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: Option<NonNull<UniqueId>>,
    config: *const RawConfig,
) -> Code {
    group::member("ncclCommInitRankScalable", || {
        let stored = cleared("comm", comm)?;
        if !(1..=size).contains(&id_count) {
            return Err(Fault::argument(format!("nId is {id_count}, and must be 1 to {size}")));
        }
        // SAFETY: the header asks for that many ids.
        let ids =
            unsafe { slice::from_raw_parts(given("commIds", ids)?.as_ptr(), id_count as usize) };
        // The job meets at the first id, and the rank of each other id's number closes that id.
        let spare = ids.get(rank as usize).filter(|_| rank > 0);
        let spare = spare.map(|id| JobId::from_bytes(&id.0)).transpose()?;
        // SAFETY: the header asks that of the caller.
        unsafe { join(stored, (rank, size), &ids[0], spare, config) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(comms: *mut Handle, size: c_int, gpus: *const c_int) -> Code {
    starting("ncclCommInitAll", || {
        let (comms, size) = (given("comms", NonNull::new(comms))?, natural("ndev", size)?);
        let gpu_of = |rank: usize| {
            // SAFETY: the header asks for a list of that size.
            let listed = (!gpus.is_null()).then(|| unsafe { gpus.add(rank).read() });
            let number = listed.map_or(Ok(rank), |number| natural("a device", number))?;
            let absent = || format!("there is no GPU {number} among {}", GPUS.len());
            match GPUS.get(number) {
                None if !GPUS.is_empty() => Err(Fault::argument(absent())),
                gpu => Ok(gpu.cloned()),
            }
        };
        let options = Options::usual();
        let mut foundings = Vec::new();
        for (rank, world) in options.settings.threads(size)?.into_iter().enumerate() {
            foundings.push(Founding::new(options.clone(), gpu_of(rank)?, || Ok(Some(world))));
        }
        let made: Vec<_> = foundings.iter().map(|founding| founding.child.clone()).collect();
        let code = Founding::begin_all(foundings)?;
        for (rank, comm) in made.into_iter().enumerate() {
            // SAFETY: the header asks for room for that many.
            unsafe { comms.add(rank).write(Handle::new(comm)) };
        }
        Ok(code)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: Handle,
    color: c_int,
    key: c_int,
    child: Out<'_, Handle>,
    config: *const RawConfig,
) -> Code {
    group::member("ncclCommSplit", || {
        let stored = cleared("newcomm", child)?;
        let color = (color != NO_COLOR).then_some(color.cast_unsigned());
        let parent = comm.get()?.clone();
        let is_revoked = parent.is_revoked();
        let split = move |world: &Communicator| {
            // A revoked communicator makes no collective, but its ranks can still agree on another.
            let working = is_revoked.then(|| shrink::exactly(world, &[])).transpose()?;
            Ok(working.as_ref().unwrap_or(world).split(color, key.into())?)
        };
        // SAFETY: the header asks that of the caller.
        submit(unsafe { Founding::from_parent(parent, config, split) }?, color.and(Some(stored)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: Handle,
    excluded: *const c_int,
    count: c_int,
    child: Out<'_, Handle>,
    config: *const RawConfig,
    flags: c_int,
) -> Code {
    group::member("ncclCommShrink", || {
        let (stored, parent) = (cleared("newcomm", child)?, comm.get()?.clone());
        let (ranks, count) = (parent.as_parent()?, natural("excludeRanksCount", count)?);
        let (own, size) = (ranks.world.rank(), ranks.world.size());
        if count >= size || (count > 0 && excluded.is_null()) {
            return Err(Fault::argument(format!(
                "there is no list of {count} ranks out of {size}"
            )));
        }
        if flags & !SHRINK_ABORT != 0 {
            return Err(Fault::argument(format!("shrinkFlags is {flags}, and must be 0 or 1")));
        }
        // SAFETY: the header asks for a list of that size.
        let listed = (count > 0).then(|| unsafe { slice::from_raw_parts(excluded, count) });
        let other = |&rank: &c_int| {
            let wrong = || format!("{rank} is to be excluded, and is no other rank among {size}");
            let other = usize::try_from(rank).ok().filter(|&rank| rank < size && rank != own);
            other.ok_or_else(|| Fault::argument(wrong()))
        };
        let excluded = listed.into_iter().flatten().map(other).collect::<Result<Vec<_>>>()?;
        let shrink = move |world: &Communicator| shrink::exactly(world, &excluded).map(Some);
        // SAFETY: the header asks that of the caller.
        let founding = unsafe { Founding::from_parent(parent.clone(), config, shrink) }?;
        if flags == SHRINK_ABORT {
            ranks.abort();
        }
        submit(founding, Some(stored))
    })
}
