//! The three ABIs of MPI libraries, and the constants in which they differ.

use std::ffi::c_int;

/// Any MPI handle. MPICH's handles are 32-bit integers, and the others are pointers. Both kinds are
/// passed in one register or stack slot, and on a little-endian machine both can be written into a
/// zeroed `Handle`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) usize);

const _: () = assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);

pub(crate) const SUCCESS: c_int = 0;
pub(crate) const ERR_COUNT: c_int = 2;
pub(crate) const UNDEFINED: c_int = -32766;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Abi {
    /// MPICH, and libraries derived from it, such as Intel MPI.
    Mpich,
    OpenMpi,
    /// The ABI of the MPI 5.0 standard.
    Standard,
}

/// A predefined handle: its value in MPICH's ABI and in the standard's, and the symbol whose
/// address it is in Open MPI's.
#[derive(Clone, Copy)]
pub(crate) struct Constant(pub(crate) u32, pub(crate) u16, pub(crate) &'static str);

pub(crate) const COMM_NULL: Constant = Constant(0x0400_0000, 0x100, "ompi_mpi_comm_null");
pub(crate) const COMM_WORLD: Constant = Constant(0x4400_0000, 0x101, "ompi_mpi_comm_world");
pub(crate) const COMM_SELF: Constant = Constant(0x4400_0001, 0x102, "ompi_mpi_comm_self");
pub(crate) const DATATYPE_NULL: Constant = Constant(0x0c00_0000, 0x200, "ompi_mpi_datatype_null");
pub(crate) const BYTE: Constant = Constant(0x4c00_010d, 0x247, "ompi_mpi_byte");
pub(crate) const INT64: Constant = Constant(0x4c00_083a, 0x258, "ompi_mpi_int64_t");
pub(crate) const OP_NULL: Constant = Constant(0x1800_0000, 0x20, "ompi_mpi_op_null");
pub(crate) const MAX: Constant = Constant(0x5800_0001, 0x23, "ompi_mpi_op_max");
pub(crate) const BXOR: Constant = Constant(0x5800_000a, 0x2a, "ompi_mpi_op_bxor");
pub(crate) const REPLACE: Constant = Constant(0x5800_000d, 0x3c, "ompi_mpi_op_replace");
pub(crate) const NO_OP: Constant = Constant(0x5800_000e, 0x3d, "ompi_mpi_op_no_op");

/// How a datatype was made, as far as the interposer tells the ways apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Combiner {
    Named,
    DupOrResized,
    Contiguous,
    Struct,
    F90Real,
    F90Complex,
    F90Integer,
    /// From `MPI_Type_get_value_index`. It is predefined, but has no name.
    ValueIndex,
    Other,
}

impl Combiner {
    /// Whether such a datatype has no parts, and must not be freed.
    pub(crate) fn is_predefined(self) -> bool {
        !matches!(self, Self::DupOrResized | Self::Contiguous | Self::Struct | Self::Other)
    }
}

impl Abi {
    /// The bytes in a handle.
    #[inline]
    pub(crate) fn handle_size(self) -> usize {
        if self == Self::Mpich { size_of::<c_int>() } else { size_of::<Handle>() }
    }

    /// Clears the half of an argument that is undefined when the caller passed a 32-bit handle.
    #[inline]
    pub(crate) fn handle(self, argument: Handle) -> Handle {
        if self == Self::Mpich { Handle(argument.0 as u32 as usize) } else { argument }
    }

    /// # Safety
    /// `address` must point to a handle of this ABI.
    pub(crate) unsafe fn read_handle(self, address: *const u8) -> Handle {
        let mut bytes = [0; size_of::<Handle>()];
        // SAFETY: the caller guarantees that many bytes.
        unsafe { address.copy_to_nonoverlapping(bytes.as_mut_ptr(), self.handle_size()) };
        Handle(usize::from_le_bytes(bytes))
    }

    /// Whether `buffer` is `MPI_IN_PLACE`.
    #[inline]
    pub(crate) fn is_in_place(self, buffer: *mut u8) -> bool {
        buffer.addr() == if self == Self::Mpich { usize::MAX } else { 1 }
    }

    /// Whether a handle's value shows that it is predefined. Open MPI's handles never show that.
    pub(crate) fn looks_predefined(self, handle: Handle) -> bool {
        match self {
            Self::Mpich => handle.0 >> 30 < 2,
            Self::OpenMpi | Self::Standard => handle.0 < 0x400,
        }
    }

    /// `MPI_ROOT`.
    pub(crate) fn root(self) -> c_int {
        if self == Self::Mpich { -3 } else { -4 }
    }

    pub(crate) fn err_other(self) -> c_int {
        if self == Self::Mpich { 15 } else { 16 }
    }

    pub(crate) fn err_no_mem(self) -> c_int {
        if self == Self::Mpich { 34 } else { 39 }
    }

    pub(crate) fn err_not_same(self) -> c_int {
        if self == Self::Mpich { 35 } else { 40 }
    }

    pub(crate) fn combiner(self, code: c_int) -> Combiner {
        const ROWS: [(Combiner, [c_int; 3]); 9] = [
            (Combiner::Named, [1, 0, 101]),
            (Combiner::DupOrResized, [2, 1, 102]),
            (Combiner::Contiguous, [3, 2, 103]),
            (Combiner::Struct, [12, 11, 110]),
            (Combiner::F90Real, [15, 14, 113]),
            (Combiner::F90Complex, [16, 15, 114]),
            (Combiner::F90Integer, [17, 16, 115]),
            (Combiner::DupOrResized, [18, 17, 116]),
            (Combiner::ValueIndex, [20, 19, 117]),
        ];
        ROWS.iter().find(|row| row.1[self as usize] == code).map_or(Combiner::Other, |row| row.0)
    }
}
