//! A program's buffer. oxccl works on packed bytes, so a buffer that is not packed already goes
//! through a [`Staging`] copy.

use std::{ffi::c_int, mem::MaybeUninit, ptr, sync::Mutex};

use oxccl::ErrorKind;
use oxccl_os::lock;

use crate::{
    failure::Stop,
    library::{Handle, Library, Raised, Status, check, output},
    types::Datatype,
};

/// An array of counts or displacements, with an entry for each rank.
#[derive(Clone, Copy)]
pub(crate) enum Integers {
    Int(*const c_int),
    Large(*const i64),
}

impl From<*const c_int> for Integers {
    fn from(array: *const c_int) -> Self {
        Self::Int(array)
    }
}

impl From<*const i64> for Integers {
    fn from(array: *const i64) -> Self {
        Self::Large(array)
    }
}

impl Integers {
    #[inline(always)]
    pub(crate) fn is_null(self) -> bool {
        matches!(self, Self::Int(array) if array.is_null())
            || matches!(self, Self::Large(array) if array.is_null())
    }

    /// # Safety
    /// The array must have this entry.
    #[inline(always)]
    pub(crate) unsafe fn get(self, rank: usize) -> i64 {
        // SAFETY: the caller guarantees the entry.
        unsafe {
            match self {
                Self::Int(array) => array.add(rank).read().into(),
                Self::Large(array) => array.add(rank).read(),
            }
        }
    }
}

/// How a buffer is divided into blocks, one for each rank.
#[derive(Clone, Copy)]
pub(crate) enum Blocks {
    /// The buffer is one block.
    One,
    /// The blocks lie end to end, and each has this many items.
    Even(usize),
    Uneven {
        counts: Integers,
        /// `None` if the blocks lie end to end.
        displacements: Option<Integers>,
        ranks: usize,
    },
}

/// A buffer whose arguments have been checked. Its memory, and the arrays of its blocks, are valid
/// for as long as it exists.
#[derive(Clone, Copy)]
pub(crate) struct Buffer<'a> {
    /// Where item 0 is. It may be `MPI_BOTTOM`.
    pub(crate) address: *mut u8,
    pub(crate) datatype: &'a Datatype,
    /// The items in all blocks, and their bytes when packed.
    pub(crate) count: usize,
    pub(crate) bytes: usize,
    pub(crate) blocks: Blocks,
    /// The item at which the blocks start, if they follow each other in rank order with no gap.
    pub(crate) run_start: Option<isize>,
}

impl<'a> Buffer<'a> {
    /// One block of `count` items, whose bytes do not overflow.
    #[inline(always)]
    pub(crate) fn new(address: *mut u8, datatype: &'a Datatype, count: usize) -> Self {
        let bytes = count * datatype.size;
        Self { address, datatype, count, bytes, blocks: Blocks::One, run_start: Some(0) }
    }

    /// The `count` items from item `first`.
    #[inline(always)]
    pub(crate) fn part(self, first: isize, count: usize) -> Self {
        let address = self.address.wrapping_offset(first.wrapping_mul(self.datatype.extent));
        Self::new(address, self.datatype, count)
    }

    /// The block of `rank`.
    #[inline(always)]
    pub(crate) fn block(self, rank: usize) -> Self {
        let (first, count) = match self.blocks {
            Blocks::One => (0, self.count),
            Blocks::Even(count) => ((rank * count) as i64, count),
            // SAFETY: a buffer's arrays are valid.
            Blocks::Uneven { counts, displacements, .. } => unsafe {
                let first = match displacements {
                    Some(displacements) => displacements.get(rank),
                    None => (0..rank).map(|lower| counts.get(lower)).sum(),
                };
                (first, counts.get(rank) as usize)
            },
        };
        self.part(first as isize, count)
    }

    /// The runs of consecutive items, in the order in which they are packed. None is empty.
    fn runs(self) -> impl Iterator<Item = Self> {
        let whole = self.run_start.map(|first| self.part(first, self.count));
        let scattered = match self.blocks {
            Blocks::Uneven { ranks, .. } if whole.is_none() => 0..ranks,
            _ => 0..0,
        };
        let runs = whole.into_iter().chain(scattered.map(move |rank| self.block(rank)));
        runs.filter(|run| run.bytes > 0)
    }

    #[inline(always)]
    pub(crate) fn first_byte(self) -> *mut u8 {
        self.address.wrapping_offset(self.datatype.true_lower_bound)
    }

    /// The buffer's first byte, if the buffer is packed already.
    #[inline(always)]
    pub(crate) fn packed(self) -> Option<*mut u8> {
        match self.run_start {
            _ if self.bytes == 0 => Some(NO_BYTES),
            Some(first) if self.datatype.is_dense => Some(self.part(first, 0).first_byte()),
            _ => None,
        }
    }
}

/// The address of a buffer that is empty or unused. oxccl's buffers are never null.
pub(crate) const NO_BYTES: *mut u8 = ptr::dangling_mut::<u128>().cast();

#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Uninitialised memory that is aligned for any type.
pub(crate) struct Staging(Vec<MaybeUninit<CacheLine>>);

impl Staging {
    pub(crate) fn new(bytes: usize) -> Result<Self, Stop> {
        let mut lines = Vec::new();
        oxccl_os::reserve(&mut lines, bytes.div_ceil(size_of::<CacheLine>())).map_err(|limit| {
            let text = format!("cannot allocate {bytes} bytes for a copy of its buffer: {limit}");
            Stop::refused(ErrorKind::Exhausted, text)
        })?;
        Ok(Self(lines))
    }

    pub(crate) fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Pack,
    Unpack,
}

/// Copies between buffers and their packed form, which is their elements end to end.
#[derive(Clone, Copy)]
pub(crate) struct Packer<'a> {
    pub(crate) mpi: &'a Library,
    /// The call's communicator, whose error handler hears of a datatype that is not committed.
    pub(crate) comm: Handle,
    /// A private communicator of this rank alone.
    pub(crate) own_comm: Handle,
}

impl Packer<'_> {
    /// # Safety
    /// `packed` must have room for the buffer's bytes, and must not overlap the buffer.
    pub(crate) unsafe fn copy(
        self,
        direction: Direction,
        buffer: Buffer<'_>,
        mut packed: *mut u8,
    ) -> Result<(), Raised> {
        for run in buffer.runs() {
            // `MPI_Pack` counts bytes in an `int`.
            let most = (c_int::MAX as usize / run.datatype.size).max(1);
            for first in (0..run.count).step_by(most) {
                let part = run.part(first as isize, most.min(run.count - first));
                // SAFETY: the part is inside the buffer, and its bytes are inside `packed`.
                unsafe {
                    self.copy_part(direction, part, packed)?;
                    packed = packed.add(part.bytes);
                }
            }
        }
        Ok(())
    }

    unsafe fn copy_part(
        self,
        direction: Direction,
        part: Buffer<'_>,
        packed: *mut u8,
    ) -> Result<(), Raised> {
        let Self { mpi, comm, .. } = self;
        let (items, count, datatype) = (part.address, part.count as c_int, part.datatype.handle);
        // Not every library has `MPI_Pack_c`, and MPICH 4.0's `MPI_Pack` refuses `MPI_BOTTOM`.
        let packable_bytes = c_int::try_from(part.bytes).ok().filter(|_| !items.is_null());
        // SAFETY: the caller guarantees both sides.
        unsafe {
            match (direction, part.datatype.is_dense, packable_bytes) {
                (Direction::Pack, true, _) => {
                    packed.copy_from_nonoverlapping(part.first_byte(), part.bytes)
                }
                (Direction::Unpack, true, _) => {
                    packed.copy_to_nonoverlapping(part.first_byte(), part.bytes)
                }
                (Direction::Pack, _, Some(bytes)) => {
                    check((mpi.Pack)(items, count, datatype, packed, bytes, &mut 0, comm))?
                }
                (Direction::Unpack, _, Some(bytes)) => {
                    check((mpi.Unpack)(packed, bytes, &mut 0, items, count, datatype, comm))?
                }
                (.., None) => self.copy_as_message(direction, part, packed)?,
            }
        }
        Ok(())
    }

    /// Copies a part by sending it to this rank.
    #[cold]
    unsafe fn copy_as_message(
        self,
        direction: Direction,
        part: Buffer<'_>,
        packed: *mut u8,
    ) -> Result<(), Raised> {
        const GIB: usize = 1 << 30;
        /// Two threads' messages must not cross.
        static EXCHANGE: Mutex<()> = Mutex::new(());
        let Self { mpi, own_comm, .. } = self;
        // SAFETY: the struct describes exactly the part's bytes at `packed`.
        unsafe {
            // Describe the packed bytes as whole gibibytes and a remainder.
            let mut gibibyte = output(|new| (mpi.Type_contiguous)(GIB as c_int, mpi.byte, new))?;
            let lengths = [part.bytes / GIB, part.bytes % GIB].map(|length| length as c_int);
            let offsets = [0, (part.bytes / GIB * GIB) as isize];
            let members = [gibibyte, mpi.byte].map(|member| member.0.to_le_bytes());
            let members = members.each_ref().map(|bytes| &bytes[..mpi.abi.handle_size()]).concat();
            let mut bytes = output(|new| {
                (mpi.Type_create_struct)(
                    2,
                    lengths.as_ptr(),
                    offsets.as_ptr(),
                    members.as_ptr(),
                    new,
                )
            })?;
            check((mpi.Type_commit)(&mut bytes))?;

            let mut sides =
                [(part.address, part.count as c_int, part.datatype.handle), (packed, 1, bytes)];
            if direction == Direction::Unpack {
                sides.reverse();
            }
            let [from, to] = sides;
            let _exchange = lock(&EXCHANGE);
            let status = &mut Status::default();
            check((mpi.Sendrecv)(
                from.0, from.1, from.2, 0, 0, to.0, to.1, to.2, 0, 0, own_comm, status,
            ))?;
            check((mpi.Type_free)(&mut bytes))?;
            check((mpi.Type_free)(&mut gibibyte))
        }
    }
}
