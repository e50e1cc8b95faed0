//! Applies an operator through `MPI_Reduce_local`, which can call a user's function in any
//! language.

use std::{cell::Cell, ffi::c_int};

use oxccl_abi::{DataType, ReduceOp};
use oxccl_engine::{Combine, erase_lifetime};
use oxccl_reduce::Source;

use super::{
    buffer::{Buffer, Direction, Packer, Staging},
    checked::Elements,
};
use crate::{
    failure::Stop,
    library::{Handle, Raised, check},
    types::Datatype,
};

/// About how many bytes one call of the operator covers, so that its operands stay in the cache.
const TILE_BYTES: usize = 16 << 10;

/// An operator, with room for its operands.
///
/// The operator gets copies of its operands. It expects them aligned and laid out as the datatype
/// says, and may write both, whereas oxccl's sources are packed and may be a peer's memory.
pub(super) struct LibraryOperator<'a> {
    packer: Packer<'a>,
    op: Handle,
    datatype: &'a Datatype,
    /// The items in one of oxccl's elements.
    items_per_element: usize,
    /// The items in a tile. A tile holds one operand.
    tile_items: usize,
    /// Where item 0 of the first tile is, and the distance to the next tile's.
    first_tile: *mut u8,
    tile_stride: usize,
    _tiles: Staging,
    /// The error that the library raised, if it did.
    pub(super) raised: Cell<Option<Raised>>,
}

// SAFETY: oxccl runs the closure of a blocking call only on a thread that waits on its
// communicator, and MPI allows one such thread.
unsafe impl Sync for LibraryOperator<'_> {}

impl<'a> LibraryOperator<'a> {
    /// An operator for `ranks` buffers of at most `count` items each.
    pub(super) fn new(
        packer: Packer<'a>,
        op: Handle,
        datatype: &'a Datatype,
        items_per_element: usize,
        (count, ranks): (usize, usize),
    ) -> Result<Self, Stop> {
        let step = datatype.extent.unsigned_abs();
        let tile_items = (TILE_BYTES / step.max(1)).max(items_per_element).min(count).max(1);

        // A tile's data reaches down from item 0 if the extent is negative. Item 0 must be aligned.
        let reach = (tile_items - 1).saturating_mul(step);
        let lowest =
            datatype.true_lower_bound - if datatype.extent < 0 { reach as isize } else { 0 };
        let padding = lowest.rem_euclid(64) as usize;
        // An operator may copy whole structs, with the padding that follows their last member.
        let last_item = datatype.true_extent.unsigned_abs().max(step);
        let tile_stride = (padding + last_item)
            .saturating_add(reach)
            .min(isize::MAX as usize)
            .next_multiple_of(64);

        // A pairwise reduction holds one partial result for each level of its tree.
        let levels = ranks.next_power_of_two().ilog2() as usize + 1;
        let mut tiles = Staging::new(tile_stride.saturating_mul(levels))?;
        let first_tile = tiles.start().wrapping_add(padding).wrapping_offset(lowest.wrapping_neg());
        let raised = Cell::new(None);
        Ok(Self {
            packer,
            op,
            datatype,
            items_per_element,
            tile_items,
            first_tile,
            tile_stride,
            _tiles: tiles,
            raised,
        })
    }

    /// The elements for a call that uses this operator, which must outlive the call.
    pub(super) fn elements(&self, is_commutative: bool) -> Elements {
        Elements {
            data_type: DataType::OPAQUE,
            size: (self.datatype.size * self.items_per_element).max(1),
            op: if is_commutative { ReduceOp::COMMUTATIVE } else { ReduceOp::ORDERED },
            combine: Some(erase_lifetime(self)),
        }
    }

    fn tile(&self, index: usize, count: usize) -> Buffer<'a> {
        Buffer::new(self.first_tile.wrapping_add(index * self.tile_stride), self.datatype, count)
    }

    /// Reduces `count` items at `offset` in each source into the tile `index`, in oxccl's pairwise
    /// order. It overwrites the tiles after that tile.
    unsafe fn fold(
        &self,
        index: usize,
        sources: &[Source],
        offset: usize,
        count: usize,
    ) -> Result<(), Raised> {
        let result = self.tile(index, count);
        // SAFETY: the caller guarantees the sources, and the tree is no deeper than there are
        // tiles.
        unsafe {
            if let [only] = sources {
                return self.packer.copy(
                    Direction::Unpack,
                    result,
                    only.ptr.add(offset).cast_mut(),
                );
            }
            // MPI's operators write their second operand, which is the higher ranks'.
            let (lower, higher) = sources.split_at(1 << (sources.len() - 1).ilog2());
            self.fold(index, higher, offset, count)?;
            self.fold(index + 1, lower, offset, count)?;
            let first = self.tile(index + 1, count).address;
            check((self.packer.mpi.Reduce_local)(
                first,
                result.address,
                count as c_int,
                self.datatype.handle,
                self.op,
            ))
        }
    }

    /// As [`Combine::combine`], of `items` items.
    pub(super) unsafe fn reduce(
        &self,
        target: *mut u8,
        sources: &[Source],
        items: usize,
    ) -> Result<(), Raised> {
        for first in (0..items).step_by(self.tile_items) {
            let count = self.tile_items.min(items - first);
            let offset = first * self.datatype.size;
            // SAFETY: the caller guarantees that many items in the target and in each source.
            unsafe {
                self.fold(0, sources, offset, count)?;
                self.packer.copy(Direction::Pack, self.tile(0, count), target.add(offset))?;
            }
        }
        Ok(())
    }
}

impl Combine for LibraryOperator<'_> {
    unsafe fn combine(&self, target: *mut u8, sources: &[Source], count: usize) -> bool {
        // SAFETY: the requirements are the same.
        let result = unsafe { self.reduce(target, sources, count * self.items_per_element) };
        self.raised.set(result.err());
        result.is_ok()
    }
}
