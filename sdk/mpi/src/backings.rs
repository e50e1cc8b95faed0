//! Gives each MPI communicator a backing, and finds it again from the communicator's handle.

use std::{
    cell::Cell,
    ffi::c_int,
    mem, ptr,
    sync::{LazyLock, Mutex},
};

use oxccl_os::lock;

use crate::{
    backing::{Backing, BackingState},
    call_log::Logs,
    library::{Handle, Library, Raised, SUCCESS, abi::UNDEFINED, check, never_copy, output},
    pool::{Pool, address_of},
    progress::Progress,
};

/// Outlives the job, because the library may delete an attribute after the job has stopped.
static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

pub(crate) struct Backings {
    mpi: &'static Library,
    world: Backing,
    world_group: Handle,
    /// The attribute whose value is the address of a communicator's backing, or 0 if the
    /// communicator's calls are passed.
    keyval: c_int,
}

/// A communicator that this thread is freeing.
///
/// The program's delete callbacks may make collectives on it, also after the interposer's attribute
/// has been deleted. So its backing is looked up here, and is released only afterwards.
struct Freeing {
    comm: Handle,
    backing: usize,
    is_deleted: Cell<bool>,
    /// The communicator whose callback is freeing this one, or null.
    outer: *const Freeing,
}

thread_local! {
    static FREEING: Cell<*const Freeing> = const { Cell::new(ptr::null()) };
}

impl Freeing {
    /// # Safety
    /// The result must not be used after the current call from the program or library has returned.
    #[inline(always)]
    unsafe fn find<'a>(is_it: impl Fn(&Self) -> bool) -> Option<&'a Self> {
        // SAFETY: each entry is on this thread's stack, and takes itself off the list when dropped.
        let follow = |entry: *const Self| unsafe { entry.as_ref() };
        std::iter::successors(follow(FREEING.get()), |entry| follow(entry.outer))
            .find(|entry| is_it(entry))
    }
}

impl Drop for Freeing {
    fn drop(&mut self) {
        FREEING.set(self.outer);
        if self.is_deleted.get() {
            lock(&POOL).release(self.backing);
        }
    }
}

/// The delete callback of the attribute. A library may call it some time after `MPI_Comm_free`.
extern "C" fn release(_: Handle, _: c_int, backing: usize, _: usize) -> c_int {
    // SAFETY: the entry is used only here.
    match unsafe { Freeing::find(|freeing| freeing.backing == backing) } {
        Some(freeing) => freeing.is_deleted.set(true),
        None => lock(&POOL).release(backing),
    }
    SUCCESS
}

impl Backings {
    /// # Safety
    /// MPI must be initialised, and stay so until [`Self::close`].
    pub(crate) unsafe fn new(mpi: &'static Library, world: Backing) -> Result<Self, Raised> {
        // SAFETY: MPI is initialised, and the callbacks use no extra state.
        unsafe {
            let world_group = output(|group| (mpi.Comm_group)(mpi.world, group))?;
            let keyval = output(|keyval| (mpi.Comm_create_keyval)(never_copy, release, keyval, 0))?;
            Ok(Self { mpi, world, world_group, keyval })
        }
    }

    /// The backing of `comm`, or `None` if its calls are passed. The first time, this is a
    /// collective call of the MPI library on `comm`.
    ///
    /// # Safety
    /// The backing must not be used after `comm` is freed.
    #[inline(always)]
    pub(crate) unsafe fn find(
        &self,
        comm: Handle,
        progress: &Progress,
    ) -> Result<Option<&Backing>, Raised> {
        if comm == self.mpi.world {
            return Ok(Some(&self.world));
        } else if self.is_null(comm) {
            return Ok(None);
        }
        // SAFETY: the address is null, or that of a backing which the pool keeps at least until
        // `comm` is freed.
        unsafe {
            let address = match Freeing::find(|freeing| freeing.comm == comm) {
                Some(freeing) => freeing.backing,
                None => self.attribute(comm)?.map_or_else(|| self.attach(comm, progress), Ok)?,
            };
            Ok(ptr::with_exposed_provenance::<Backing>(address).as_ref())
        }
    }

    #[inline(always)]
    fn is_null(&self, comm: Handle) -> bool {
        comm == self.mpi.comm_null || comm.0 == 0
    }

    #[inline(always)]
    unsafe fn attribute(&self, comm: Handle) -> Result<Option<usize>, Raised> {
        let mut value = 0;
        // SAFETY: the library checks the handle.
        let found = output(|found| unsafe {
            (self.mpi.Comm_get_attr)(comm, self.keyval, &mut value, found)
        })?;
        Ok((found != 0).then_some(value))
    }

    /// Calls `free`, which frees `comm`, and returns its error code.
    ///
    /// # Safety
    /// `comm` must be a program's argument.
    pub(crate) unsafe fn while_freeing(
        &self,
        comm: Handle,
        free: impl FnOnce() -> c_int,
    ) -> Result<c_int, Raised> {
        if self.is_null(comm) {
            return Ok(free());
        }
        // SAFETY: the caller passes the program's argument.
        let backing = unsafe { self.attribute(comm) }?.unwrap_or(0);
        let (is_deleted, outer) = (Cell::new(false), FREEING.get());
        let freeing = Freeing { comm, backing, is_deleted, outer };
        FREEING.set(&freeing);
        Ok(free())
    }

    /// Sets the attribute of `comm`, and returns its value.
    #[inline(never)]
    unsafe fn attach(&self, comm: Handle, progress: &Progress) -> Result<usize, Raised> {
        // SAFETY: the library has just accepted `comm` as a communicator, and nothing else uses
        // backings that the pool has removed.
        unsafe {
            let address = match self.world_ranks(comm)? {
                Some(ranks) => self.agree_on_backing(comm, &ranks)?,
                None => 0,
            };
            check((self.mpi.Comm_set_attr)(comm, self.keyval, address))?;
            let surplus = lock(&POOL).remove_surplus();
            if surplus.iter().any(|backing| backing.state().has_communicator()) {
                progress.drop_elsewhere(surplus);
            }
            Ok(address)
        }
    }

    /// The ranks of `comm` in `MPI_COMM_WORLD`, unless its calls are to be passed. Every rank of
    /// `comm` decides that alike: if any process is from another world, each process sees one.
    unsafe fn world_ranks(&self, comm: Handle) -> Result<Option<Vec<usize>>, Raised> {
        let mpi = self.mpi;
        // SAFETY: the caller passes a communicator, and both lists of ranks have `size` entries.
        unsafe {
            let size = output(|size| (mpi.Comm_size)(comm, size))?;
            if size == 1 || output(|is_inter| (mpi.Comm_test_inter)(comm, is_inter))? != 0 {
                return Ok(None);
            }
            let mut group = output(|group| (mpi.Comm_group)(comm, group))?;
            let mut ranks = vec![UNDEFINED; size as usize];
            // In one of MPICH's thread communicators, ranks outnumber processes.
            if output(|size| (mpi.Group_size)(group, size))? == size {
                let own = Vec::from_iter(0..size);
                let (from, to) = (own.as_ptr(), ranks.as_mut_ptr());
                check((mpi.Group_translate_ranks)(group, size, from, self.world_group, to))?;
            }
            check((mpi.Group_free)(&mut group))?;
            Ok(ranks.into_iter().map(|rank| usize::try_from(rank).ok()).collect())
        }
    }

    /// Chooses the same backing on all ranks of `comm`, and returns its address. The ranks talk on
    /// `comm` itself, so threads that do this for other communicators cannot interfere.
    unsafe fn agree_on_backing(&self, comm: Handle, ranks: &[usize]) -> Result<usize, Raised> {
        let rank = ranks.iter().position(|&rank| rank == self.world.rank);
        let rank = rank.expect("a rank is in its own communicator");

        // Each rank offers an idle backing, and rank 0 also offers a key for a new backing.
        let mut pool = lock(&POOL);
        let offered = pool.take_idle(ranks);
        let new_key = if rank == 0 { pool.new_key() as i64 } else { 0 };
        drop(pool);

        // Reuse a backing only if every rank offers it, after the same calls. Otherwise a message
        // that was never received could reach a call of the new communicator. The greatest of a
        // number equals the negated greatest of its negation only if all ranks have that number.
        //
        // SAFETY: this thread has taken the backing from the pool.
        let usable = offered.as_ref().map(|backing| (backing.key, unsafe { backing.state() }));
        let usable = usable.filter(|(_, state)| !state.has_failed());
        let [key, calls] =
            usable.map_or([0; 2], |(key, state)| [key as i64, (state.log.hash >> 1) as i64]);
        // SAFETY: the caller passes an intra-communicator.
        let [high_key, low_key, high_calls, low_calls, new_key] =
            unsafe { self.mpi.greatest(comm, [key, -key, calls, -calls, new_key]) }?;
        let offered = offered.as_ref().map_or(0, address_of);
        if key != 0 && high_key == -low_key && high_calls == -low_calls {
            return Ok(offered);
        }
        let mut pool = lock(&POOL);
        pool.release(offered);
        Ok(pool.add(Backing::new(ranks.into(), rank, new_key as u64, None)))
    }

    /// Empties every backing. Returns what the backings held, and their logs.
    ///
    /// # Safety
    /// `self` must not be used again.
    pub(crate) unsafe fn close(&self) -> (Vec<BackingState>, Logs) {
        // SAFETY: the group is freed only here.
        unsafe { (self.mpi.Group_free)(&mut { self.world_group }) };
        let (backings, mut logs) = mem::take(&mut *lock(&POOL)).into_parts();
        let empty = |backing: &Backing| {
            // SAFETY: no call uses a backing any more.
            let state = mem::take(unsafe { backing.state() });
            logs.entries.push(backing.entry(&state));
            logs.has_failed |= state.has_failed();
            state
        };
        let states =
            [&self.world].into_iter().chain(backings.iter().map(|it| &**it)).map(empty).collect();
        (states, logs)
    }
}
