//! Gives each MPI communicator a slot, and reuses the slots of those that have been freed.
//!
//! An oxccl communicator costs much more to create and to drop than an MPI communicator. So the slot
//! of a freed MPI communicator stays *idle*, and the next MPI communicator with the same ranks takes
//! it over, links and plans included.

use std::{
    collections::{HashMap, VecDeque},
    ffi::c_int,
    mem, ptr,
    sync::{Arc, Mutex},
};

use oxccl_os::lock;

use crate::{
    library::{Handle, Library, Raised, SUCCESS, abi::UNDEFINED, check, never_copy, output},
    progress::Progress,
    slot::{Slot, SlotState},
};

/// When more slots than this are idle, the older half is dropped.
const MAX_IDLE: usize = 64;

/// The slots of all communicators but `MPI_COMM_WORLD`, which is not in the pool.
#[derive(Default)]
struct Pool {
    /// Every slot, in use or idle, by its address.
    all: HashMap<usize, Arc<Slot>>,
    /// Oldest first.
    idle: VecDeque<Arc<Slot>>,
    /// The last key that this rank has offered for a new slot.
    last_key: u64,
}

pub(crate) struct Slots {
    mpi: &'static Library,
    pub(crate) world: Slot,
    world_group: Handle,
    /// The attribute whose value is the address of a communicator's slot, or 0 if the communicator's
    /// calls are passed.
    keyval: c_int,
    /// Never freed, because the library may delete an attribute after the job has stopped.
    pool: &'static Mutex<Pool>,
}

/// The delete callback of the attribute, which makes a freed communicator's slot idle.
unsafe extern "C" fn release(_: Handle, _: c_int, slot: usize, pool: usize) -> c_int {
    // SAFETY: the keyval was created with the address of the pool.
    let mut pool = lock(unsafe { &*ptr::with_exposed_provenance::<Mutex<Pool>>(pool) });
    let slot = pool.all.get(&slot).cloned();
    pool.idle.extend(slot);
    SUCCESS
}

impl Slots {
    /// # Safety
    /// MPI must be initialised, and stay so until [`Self::close`].
    pub(crate) unsafe fn new(mpi: &'static Library, world: Slot) -> Result<Self, Raised> {
        let pool: &'static Mutex<Pool> = Box::leak(Box::default());
        let pool_address = ptr::from_ref(pool).expose_provenance();
        // SAFETY: `release` expects the pool's address.
        unsafe {
            let world_group = output(|group| (mpi.Comm_group)(mpi.world, group))?;
            let keyval = output(|keyval| {
                (mpi.Comm_create_keyval)(never_copy, release, keyval, pool_address)
            })?;
            Ok(Self { mpi, world, world_group, keyval, pool })
        }
    }

    /// The slot of `comm`, or `None` if its calls are passed. The first time, this is a collective
    /// call of the MPI library on `comm`.
    ///
    /// # Safety
    /// The slot must not be used after `comm` is freed.
    #[inline(always)]
    pub(crate) unsafe fn find(
        &self,
        comm: Handle,
        progress: &Progress,
    ) -> Result<Option<&Slot>, Raised> {
        if comm == self.mpi.world {
            return Ok(Some(&self.world));
        } else if comm == self.mpi.comm_null || comm.0 == 0 {
            return Ok(None);
        }
        let mut address = 0;
        // SAFETY: the attribute's value is null, or the address of a slot that the pool keeps at
        // least until `comm` is freed.
        unsafe {
            if output(|found| (self.mpi.Comm_get_attr)(comm, self.keyval, &mut address, found))?
                == 0
            {
                address = self.attach(comm, progress)?;
            }
            Ok(ptr::with_exposed_provenance::<Slot>(address).as_ref())
        }
    }

    /// Sets the attribute of `comm`, and returns its value.
    #[inline(never)]
    unsafe fn attach(&self, comm: Handle, progress: &Progress) -> Result<usize, Raised> {
        // SAFETY: the library has just accepted `comm` as a communicator.
        unsafe {
            let address = match self.world_ranks(comm)? {
                Some(ranks) => self.agree_on_slot(comm, &ranks)?,
                None => 0,
            };
            check((self.mpi.Comm_set_attr)(comm, self.keyval, address))?;
            self.drop_oldest(progress);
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

    /// Chooses the same slot on all ranks of `comm`, and returns its address. The ranks talk on
    /// `comm` itself, so threads that do this for other communicators cannot interfere.
    unsafe fn agree_on_slot(&self, comm: Handle, ranks: &[usize]) -> Result<usize, Raised> {
        let rank = ranks.iter().position(|&rank| rank == self.world.rank);
        let rank = rank.expect("a rank is in its own communicator");

        // Offer the idle slot with the highest key, which does not depend on the order in which
        // communicators were freed. Rank 0 also offers a key for a new slot.
        let mut pool = lock(self.pool);
        let candidates = pool.idle.iter().enumerate().filter(|(_, slot)| *slot.ranks == *ranks);
        let best = candidates.max_by_key(|(_, slot)| slot.key).map(|(index, _)| index);
        let offered = best.and_then(|index| pool.idle.remove(index));
        pool.last_key += 1;
        let new_key = if rank == 0 { pool.last_key as i64 } else { 0 };
        drop(pool);

        // Reuse the slot only if every rank offers it, after the same number of calls. Otherwise a
        // message that was never received could reach a call of the new communicator.
        // SAFETY: this thread has taken the slot from the pool.
        let usable = offered.as_ref().map(|slot| (slot.key, unsafe { slot.state() }));
        let usable = usable.filter(|(_, state)| state.is_reusable());
        let [key, calls] = usable.map_or([0; 2], |(key, state)| [key as i64, state.calls as i64]);
        let offer = [key, -key, calls, -calls, new_key];
        // SAFETY: the caller passes an intra-communicator.
        let [greatest @ .., new_key] = unsafe { self.mpi.greatest(comm, offer) }?;
        let all_agree = key != 0 && greatest[0] == -greatest[1] && greatest[2] == -greatest[3];
        if let Some(slot) = offered.as_ref().filter(|_| all_agree) {
            return Ok(Arc::as_ptr(slot).expose_provenance());
        }

        let slot = Arc::new(Slot::new(ranks.into(), rank, new_key as u64, None));
        let address = Arc::as_ptr(&slot).expose_provenance();
        let mut pool = lock(self.pool);
        offered.into_iter().for_each(|slot| pool.idle.push_front(slot));
        pool.all.insert(address, slot);
        Ok(address)
    }

    fn drop_oldest(&self, progress: &Progress) {
        let mut pool = lock(self.pool);
        if pool.idle.len() > MAX_IDLE {
            let Pool { all, idle, .. } = &mut *pool;
            let oldest = idle.drain(..idle.len() - MAX_IDLE / 2);
            let oldest =
                Vec::from_iter(oldest.filter_map(|slot| all.remove(&Arc::as_ptr(&slot).addr())));
            drop(pool);
            // SAFETY: this thread has taken the slots from the pool.
            if oldest.iter().any(|slot| unsafe { slot.state() }.has_communicator()) {
                progress.drop_elsewhere(oldest);
            }
        }
    }

    /// Empties every slot, and returns what the slots held.
    ///
    /// # Safety
    /// `self` must not be used again.
    pub(crate) unsafe fn close(&self) -> Vec<SlotState> {
        // SAFETY: the group is freed only here.
        unsafe { (self.mpi.Group_free)(&mut { self.world_group }) };
        let pool = mem::take(&mut *lock(self.pool));
        let slots = pool.all.values().map(|slot| &**slot).chain([&self.world]);
        // SAFETY: no call uses a slot any more.
        slots.map(|slot| mem::take(unsafe { slot.state() })).collect()
    }
}
