//! MPI's predefined datatypes and operators.

use std::ffi::c_char;

use self::Kind::*;
use crate::library::{Constant, abi};

/// What the bytes of a predefined datatype mean. The MPI library gives their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// `MPI_BYTE` or `MPI_PACKED`, either of which may stand for data of any type.
    Bytes,
    Signed,
    Unsigned,
    /// An IEEE float.
    Real,
    LongDouble,
    Complex,
    LongDoubleComplex,
    Bool,
    /// Fortran's `LOGICAL`, whose true value depends on the compiler.
    Logical,
    /// An integer and an `int`, for `MPI_MINLOC` and `MPI_MAXLOC`.
    SignedAndInt,
    RealAndInt,
    LongDoubleAndInt,
    TwoSigned,
    TwoReals,
}

const CHAR: Kind = if c_char::MIN == 0 { Unsigned } else { Signed };

pub(crate) const DATATYPES: &[(&str, Kind, Constant)] = &[
    ("MPI_BYTE", Bytes, abi::BYTE),
    ("MPI_PACKED", Bytes, Constant(0x4c00_010f, 0x207, "ompi_mpi_packed")),
    ("MPI_CHAR", CHAR, Constant(0x4c00_0101, 0x243, "ompi_mpi_char")),
    ("MPI_CHARACTER", Signed, Constant(0x4c00_011a, 0x21e, "ompi_mpi_character")),
    ("MPI_WCHAR", Signed, Constant(0x4c00_040e, 0x23c, "ompi_mpi_wchar")),
    ("MPI_SIGNED_CHAR", Signed, Constant(0x4c00_0118, 0x244, "ompi_mpi_signed_char")),
    ("MPI_SHORT", Signed, Constant(0x4c00_0203, 0x208, "ompi_mpi_short")),
    ("MPI_INT", Signed, Constant(0x4c00_0405, 0x209, "ompi_mpi_int")),
    ("MPI_LONG", Signed, Constant(0x4c00_0807, 0x20a, "ompi_mpi_long")),
    ("MPI_LONG_LONG", Signed, Constant(0x4c00_0809, 0x20b, "ompi_mpi_long_long_int")),
    ("MPI_INT8_T", Signed, Constant(0x4c00_0137, 0x240, "ompi_mpi_int8_t")),
    ("MPI_INT16_T", Signed, Constant(0x4c00_0238, 0x248, "ompi_mpi_int16_t")),
    ("MPI_INT32_T", Signed, Constant(0x4c00_0439, 0x250, "ompi_mpi_int32_t")),
    ("MPI_INT64_T", Signed, abi::INT64),
    ("MPI_AINT", Signed, Constant(0x4c00_0843, 0x201, "ompi_mpi_aint")),
    ("MPI_OFFSET", Signed, Constant(0x4c00_0844, 0x203, "ompi_mpi_offset")),
    ("MPI_COUNT", Signed, Constant(0x4c00_0845, 0x202, "ompi_mpi_count")),
    ("MPI_INTEGER", Signed, Constant(0x4c00_041b, 0x219, "ompi_mpi_integer")),
    ("MPI_INTEGER1", Signed, Constant(0x4c00_012d, 0x2c1, "ompi_mpi_integer1")),
    ("MPI_INTEGER2", Signed, Constant(0x4c00_022f, 0x2c9, "ompi_mpi_integer2")),
    ("MPI_INTEGER4", Signed, Constant(0x4c00_0430, 0x2d1, "ompi_mpi_integer4")),
    ("MPI_INTEGER8", Signed, Constant(0x4c00_0831, 0x2d9, "ompi_mpi_integer8")),
    ("MPI_INTEGER16", Signed, Constant(0x4c00_1032, 0x2e1, "ompi_mpi_integer16")),
    ("MPI_UNSIGNED_CHAR", Unsigned, Constant(0x4c00_0102, 0x245, "ompi_mpi_unsigned_char")),
    ("MPI_UNSIGNED_SHORT", Unsigned, Constant(0x4c00_0204, 0x20c, "ompi_mpi_unsigned_short")),
    ("MPI_UNSIGNED", Unsigned, Constant(0x4c00_0406, 0x20d, "ompi_mpi_unsigned")),
    ("MPI_UNSIGNED_LONG", Unsigned, Constant(0x4c00_0808, 0x20e, "ompi_mpi_unsigned_long")),
    (
        "MPI_UNSIGNED_LONG_LONG",
        Unsigned,
        Constant(0x4c00_0819, 0x20f, "ompi_mpi_unsigned_long_long"),
    ),
    ("MPI_UINT8_T", Unsigned, Constant(0x4c00_013b, 0x241, "ompi_mpi_uint8_t")),
    ("MPI_UINT16_T", Unsigned, Constant(0x4c00_023c, 0x249, "ompi_mpi_uint16_t")),
    ("MPI_UINT32_T", Unsigned, Constant(0x4c00_043d, 0x251, "ompi_mpi_uint32_t")),
    ("MPI_UINT64_T", Unsigned, Constant(0x4c00_083e, 0x259, "ompi_mpi_uint64_t")),
    ("MPI_FLOAT", Real, Constant(0x4c00_040a, 0x210, "ompi_mpi_float")),
    ("MPI_DOUBLE", Real, Constant(0x4c00_080b, 0x214, "ompi_mpi_double")),
    ("MPI_REAL", Real, Constant(0x4c00_041c, 0x21a, "ompi_mpi_real")),
    ("MPI_DOUBLE_PRECISION", Real, Constant(0x4c00_081f, 0x21c, "ompi_mpi_dblprec")),
    ("MPI_REAL2", Real, Constant(0x4c00_0226, 0x2ca, "ompi_mpi_real2")),
    ("MPI_REAL4", Real, Constant(0x4c00_0427, 0x2d2, "ompi_mpi_real4")),
    ("MPI_REAL8", Real, Constant(0x4c00_0829, 0x2da, "ompi_mpi_real8")),
    ("MPI_REAL16", Real, Constant(0x4c00_102b, 0x2e2, "ompi_mpi_real16")),
    ("MPI_LONG_DOUBLE", LongDouble, Constant(0x4c00_100c, 0x220, "ompi_mpi_long_double")),
    ("MPI_C_FLOAT_COMPLEX", Complex, Constant(0x4c00_0840, 0x212, "ompi_mpi_c_float_complex")),
    ("MPI_C_DOUBLE_COMPLEX", Complex, Constant(0x4c00_1041, 0x216, "ompi_mpi_c_double_complex")),
    ("MPI_CXX_FLOAT_COMPLEX", Complex, Constant(0x4c00_0834, 0x213, "ompi_mpi_cxx_cplex")),
    ("MPI_CXX_DOUBLE_COMPLEX", Complex, Constant(0x4c00_1035, 0x217, "ompi_mpi_cxx_dblcplex")),
    ("MPI_COMPLEX", Complex, Constant(0x4c00_081e, 0x21b, "ompi_mpi_cplex")),
    ("MPI_DOUBLE_COMPLEX", Complex, Constant(0x4c00_1022, 0x21d, "ompi_mpi_dblcplex")),
    ("MPI_COMPLEX4", Complex, Constant(0x4c00_042e, 0x2d3, "ompi_mpi_complex4")),
    ("MPI_COMPLEX8", Complex, Constant(0x4c00_0828, 0x2db, "ompi_mpi_complex8")),
    ("MPI_COMPLEX16", Complex, Constant(0x4c00_102a, 0x2e3, "ompi_mpi_complex16")),
    ("MPI_COMPLEX32", Complex, Constant(0x4c00_202c, 0x2eb, "ompi_mpi_complex32")),
    (
        "MPI_C_LONG_DOUBLE_COMPLEX",
        LongDoubleComplex,
        Constant(0x4c00_2042, 0x224, "ompi_mpi_c_long_double_complex"),
    ),
    (
        "MPI_CXX_LONG_DOUBLE_COMPLEX",
        LongDoubleComplex,
        Constant(0x4c00_2036, 0x225, "ompi_mpi_cxx_ldblcplex"),
    ),
    ("MPI_C_BOOL", Bool, Constant(0x4c00_013f, 0x238, "ompi_mpi_c_bool")),
    ("MPI_CXX_BOOL", Bool, Constant(0x4c00_0133, 0x239, "ompi_mpi_cxx_bool")),
    ("MPI_LOGICAL", Logical, Constant(0x4c00_041d, 0x218, "ompi_mpi_logical")),
    ("MPI_LOGICAL1", Logical, Constant(0x4c00_0147, 0x2c0, "ompi_mpi_logical1")),
    ("MPI_LOGICAL2", Logical, Constant(0x4c00_0248, 0x2c8, "ompi_mpi_logical2")),
    ("MPI_LOGICAL4", Logical, Constant(0x4c00_0449, 0x2d0, "ompi_mpi_logical4")),
    ("MPI_LOGICAL8", Logical, Constant(0x4c00_084a, 0x2d8, "ompi_mpi_logical8")),
    ("MPI_LOGICAL16", Logical, Constant(0x4c00_104b, 0x2e0, "ompi_mpi_logical16")),
    ("MPI_SHORT_INT", SignedAndInt, Constant(0x8c00_0003, 0x22c, "ompi_mpi_short_int")),
    ("MPI_LONG_INT", SignedAndInt, Constant(0x8c00_0002, 0x22a, "ompi_mpi_long_int")),
    ("MPI_FLOAT_INT", RealAndInt, Constant(0x8c00_0000, 0x228, "ompi_mpi_float_int")),
    ("MPI_DOUBLE_INT", RealAndInt, Constant(0x8c00_0001, 0x229, "ompi_mpi_double_int")),
    ("MPI_LONG_DOUBLE_INT", LongDoubleAndInt, Constant(0x8c00_0004, 0x22d, "ompi_mpi_longdbl_int")),
    ("MPI_2INT", TwoSigned, Constant(0x4c00_0816, 0x22b, "ompi_mpi_2int")),
    ("MPI_2INTEGER", TwoSigned, Constant(0x4c00_0820, 0x232, "ompi_mpi_2integer")),
    ("MPI_2REAL", TwoReals, Constant(0x4c00_0821, 0x230, "ompi_mpi_2real")),
    ("MPI_2DOUBLE_PRECISION", TwoReals, Constant(0x4c00_1023, 0x231, "ompi_mpi_2dblprec")),
];

/// A predefined operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Sum,
    Product,
    Min,
    Max,
    BitAnd,
    BitOr,
    BitXor,
    And,
    Or,
    Xor,
    MinLoc,
    MaxLoc,
}

/// In the order of [`Op`].
pub(crate) const OPERATORS: [(&str, Op, Constant); 12] = [
    ("MPI_SUM", Op::Sum, Constant(0x5800_0003, 0x21, "ompi_mpi_op_sum")),
    ("MPI_PROD", Op::Product, Constant(0x5800_0004, 0x24, "ompi_mpi_op_prod")),
    ("MPI_MIN", Op::Min, Constant(0x5800_0002, 0x22, "ompi_mpi_op_min")),
    ("MPI_MAX", Op::Max, abi::MAX),
    ("MPI_BAND", Op::BitAnd, Constant(0x5800_0006, 0x28, "ompi_mpi_op_band")),
    ("MPI_BOR", Op::BitOr, Constant(0x5800_0008, 0x29, "ompi_mpi_op_bor")),
    ("MPI_BXOR", Op::BitXor, abi::BXOR),
    ("MPI_LAND", Op::And, Constant(0x5800_0005, 0x30, "ompi_mpi_op_land")),
    ("MPI_LOR", Op::Or, Constant(0x5800_0007, 0x31, "ompi_mpi_op_lor")),
    ("MPI_LXOR", Op::Xor, Constant(0x5800_0009, 0x32, "ompi_mpi_op_lxor")),
    ("MPI_MINLOC", Op::MinLoc, Constant(0x5800_000b, 0x38, "ompi_mpi_op_minloc")),
    ("MPI_MAXLOC", Op::MaxLoc, Constant(0x5800_000c, 0x39, "ompi_mpi_op_maxloc")),
];
