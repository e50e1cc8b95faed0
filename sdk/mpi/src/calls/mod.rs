//! Turns the arguments of an MPI collective into an oxccl collective.
//!
//! Ranks may differ in their datatypes, layouts and use of `MPI_IN_PLACE`, so none of those decides
//! whether a valid call is taken.
//!
//! A usual call's path is inlined into its exported function, and takes the address of no buffer or
//! call. Copying those through memory would slow every small call.

mod buffer;
mod checked;
mod kernels;

mod library_operator;
mod moving;
mod reducing;
mod scattered;

use std::{cell::OnceCell, ffi::c_int};

pub(crate) use self::buffer::Integers;
use self::buffer::{Blocks, Buffer, Packer};
use crate::{
    backing::ActiveBacking,
    failure::Stop,
    library::{Handle, Library},
    types::{Datatype, Types},
};

/// A buffer argument with one count.
#[derive(Clone, Copy)]
pub(crate) struct Even(*mut u8, i64, Handle);

impl Even {
    #[inline(always)]
    pub(crate) fn new(address: *mut u8, count: impl Into<i64>, datatype: Handle) -> Self {
        Self(address, count.into(), datatype)
    }
}

/// A buffer argument with a count and a displacement for each rank.
#[derive(Clone, Copy)]
pub(crate) struct Uneven(
    pub(crate) *mut u8,
    pub(crate) Integers,
    pub(crate) Integers,
    pub(crate) Handle,
);

/// A buffer argument that has a block for each rank.
pub(crate) trait PerRank: Copy {
    fn address(self) -> *mut u8;

    /// # Safety
    /// The argument must be significant on this rank.
    unsafe fn check<'a>(self, context: &Context<'a>) -> Result<Buffer<'a>, Stop>;
}

impl PerRank for Even {
    #[inline(always)]
    fn address(self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    unsafe fn check<'a>(self, context: &Context<'a>) -> Result<Buffer<'a>, Stop> {
        let Self(address, count, datatype) = self;
        let total = count.checked_mul(context.size() as i64).ok_or(Stop::Pass)?;
        // SAFETY: the argument is significant.
        let buffer = unsafe { context.buffer(Even(address, total, datatype)) }?;
        Ok(Buffer { blocks: Blocks::Even(count as usize), ..buffer })
    }
}

impl PerRank for Uneven {
    #[inline(always)]
    fn address(self) -> *mut u8 {
        self.0
    }

    #[inline(always)]
    unsafe fn check<'a>(self, context: &Context<'a>) -> Result<Buffer<'a>, Stop> {
        let Self(address, counts, displacements, datatype) = self;
        // SAFETY: the argument is significant.
        unsafe { context.blocks(address, counts, Some(displacements), datatype) }
    }
}

/// What the job's settings and plugins mean for its calls.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) is_reproducible: bool,
    /// Whether only built-in algorithms are loaded, as [`scattered`] needs.
    pub(crate) shifts_blocks: bool,
}

/// An MPI call that the interposer is working on.
pub(crate) struct Context<'a> {
    pub(crate) mpi: &'a Library,
    pub(crate) types: &'a Types,
    /// Room for the descriptions of the call's derived datatypes.
    pub(crate) derived: &'a [OnceCell<Datatype>; 2],
    pub(crate) backing: ActiveBacking<'a>,
    pub(crate) comm: Handle,

    pub(crate) options: Options,
}

impl<'a> Context<'a> {
    #[inline(always)]
    fn rank(&self) -> usize {
        self.backing.backing.rank
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.backing.backing.ranks.len()
    }

    #[inline(always)]
    fn packer(&self) -> Packer<'a> {
        Packer { mpi: self.mpi, comm: self.comm, own_comm: self.backing.progress.own_comm }
    }

    #[inline(always)]
    fn is_in_place(&self, address: *mut u8) -> bool {
        self.mpi.abi.is_in_place(address)
    }

    #[inline(always)]
    fn root(&self, root: c_int) -> Result<usize, Stop> {
        usize::try_from(root).ok().filter(|&root| root < self.size()).ok_or(Stop::Pass)
    }

    /// Checks a buffer argument. An invalid argument is left for the MPI library to report.
    ///
    /// # Safety
    /// The argument must be significant on this rank.
    #[inline(always)]
    unsafe fn buffer(&self, argument: Even) -> Result<Buffer<'a>, Stop> {
        // SAFETY: the argument is significant.
        self.check_address(unsafe { self.items(argument) }?)
    }

    /// As [`Self::buffer`], but accepts any address.
    #[inline(always)]
    unsafe fn items(&self, Even(address, count, datatype): Even) -> Result<Buffer<'a>, Stop> {
        let count = usize::try_from(count).map_err(|_| Stop::Pass)?;
        let handle = match self.mpi.abi.handle(datatype) {
            handle if !self.types.is_null(handle) => handle,
            _ if count == 0 => self.mpi.byte,
            _ => return Err(Stop::Pass),
        };
        // The call's first derived datatype takes the first room, and its second the other.
        let room = &self.derived[usize::from(self.derived[0].get().is_some())];
        // SAFETY: the handle is the program's, and is not null.
        let datatype = unsafe { self.types.datatype(handle, room) }?;
        match count.checked_mul(datatype.size) {
            Some(bytes) if bytes <= isize::MAX as usize => {
                Ok(Buffer::new(address, datatype, count))
            }
            _ => Err(Stop::Pass),
        }
    }

    /// A null address is `MPI_BOTTOM`, which is valid only if the datatype or the displacements
    /// hold the addresses.
    #[inline(always)]
    fn check_address(&self, buffer: Buffer<'a>) -> Result<Buffer<'a>, Stop> {
        let is_null = buffer.address.is_null()
            && buffer.datatype.true_lower_bound == 0
            && buffer.run_start == Some(0);
        let is_invalid = buffer.bytes > 0 && (is_null || self.is_in_place(buffer.address));
        if is_invalid { Err(Stop::Pass) } else { Ok(buffer) }
    }

    /// As [`Self::buffer`], with a count for each rank.
    #[inline(always)]
    unsafe fn blocks(
        &self,
        address: *mut u8,
        counts: Integers,
        displacements: Option<Integers>,
        datatype: Handle,
    ) -> Result<Buffer<'a>, Stop> {
        if counts.is_null() || displacements.is_some_and(Integers::is_null) {
            return Err(Stop::Pass);
        }
        let ranks = self.size();
        let (mut total, mut start, mut is_one_run) = (0_i64, 0, true);
        // SAFETY: the arguments are significant, so each array has an entry for each rank.
        unsafe {
            // Sum the counts, and see whether each block that is not empty follows the last.
            for rank in 0..ranks {
                let count = counts.get(rank);
                if let Some(displacements) = displacements.filter(|_| count > 0) {
                    let implied_start = displacements.get(rank).wrapping_sub(total);
                    is_one_run &= total == 0 || implied_start == start;
                    start = implied_start;
                }
                total = total.checked_add(count).filter(|_| count >= 0).ok_or(Stop::Pass)?;
            }
            self.check_address(Buffer {
                blocks: Blocks::Uneven { counts, displacements, ranks },
                run_start: is_one_run.then_some(start as isize),
                ..self.items(Even(address, total, datatype))?
            })
        }
    }
}
