//! The table of loops for each instruction set, type and operator.
//!
//! Tables share a loop wherever the bits are the same, which keeps the build short.

use bytemuck::Pod;
use oxccl_abi::{DataType, ReduceOp};

use crate::arithmetic::{And, Max, Min, Number, Operator, Or, Product, Sum, Xor};
use crate::format::{Bf16, E4m3, E5m2, E5m2Copy, F32, F64, Format, Plain};
use crate::isa::Loops;

pub(crate) type Combine = unsafe fn(target: *mut u8, a: *const u8, b: *const u8, count: usize);
type CombineTwice = unsafe fn(targets: [*mut u8; 2], sources: [*const u8; 2], count: usize);
type Convert = unsafe fn(target: *mut u8, source: *const u8, count: usize);
type Divide = unsafe fn(target: *mut u8, source: *const u8, count: usize, divisor: u32);
type Scale = unsafe fn(target: *mut u8, source: *const u8, count: usize, factor: [u8; 8]);

/// The loops of one kernel. Index 1 stands for a wide buffer; a type that is not a narrow float is
/// its own wide form.
pub(crate) struct Routines {
    pub(crate) is_float: bool,
    /// Bytes in an element.
    pub(crate) size: [usize; 2],
    /// By target, then by the number of wide sources. If only one is wide, it comes first.
    pub(crate) combine: [[Combine; 3]; 2],
    /// No buffer is wide.
    pub(crate) combine_twice: CombineTwice,
    /// By target, then by source.
    pub(crate) convert: [[Convert; 2]; 2],
    /// By target. The source is wide.
    pub(crate) divide: [Divide; 2],
    pub(crate) scale: Scale,
}

/// The table for a type and an operator, if the operator is built in and takes that type.
pub(crate) fn find<L: Loops>(data_type: DataType, op: ReduceOp) -> Option<&'static Routines> {
    let op =
        if matches!(op, ReduceOp::AVERAGE | ReduceOp::SCALED_SUM) { ReduceOp::SUM } else { op };
    match data_type {
        DataType::I8 => find_integer::<L, i8, u8>(op),
        DataType::U8 => find_integer::<L, u8, u8>(op),
        DataType::I16 => find_integer::<L, i16, u16>(op),
        DataType::U16 => find_integer::<L, u16, u16>(op),
        DataType::I32 => find_integer::<L, i32, u32>(op),
        DataType::U32 => find_integer::<L, u32, u32>(op),
        DataType::I64 => find_integer::<L, i64, u64>(op),
        DataType::U64 => find_integer::<L, u64, u64>(op),
        DataType::F32 => find_float::<L, F32, F32, F32>(op),
        DataType::F64 => find_float::<L, F64, F64, F64>(op),
        DataType::F16 => find_float::<L, L::F16, F32, L::F16>(op),
        DataType::BF16 => find_float::<L, Bf16, F32, Bf16>(op),
        DataType::F8E4M3 => find_float::<L, E4m3, F32, E4m3>(op),
        DataType::F8E5M2 => find_float::<L, E5m2, F32, E5m2Copy>(op),
        _ => None,
    }
}

/// `U` is the unsigned type as wide as `T`.
fn find_integer<L: Loops, T: Number, U: Pod>(op: ReduceOp) -> Option<&'static Routines>
where
    Sum: Operator<U>,
    Product: Operator<U>,
    Min: Operator<T>,
    Max: Operator<T>,
{
    Some(match op {
        ReduceOp::SUM => &const { integer::<L, T, U>(on_elements::<L, Sum, U>()) },
        ReduceOp::PRODUCT => &const { integer::<L, T, U>(on_elements::<L, Product, U>()) },
        ReduceOp::MIN => &const { integer::<L, T, U>(on_elements::<L, Min, T>()) },
        ReduceOp::MAX => &const { integer::<L, T, U>(on_elements::<L, Max, T>()) },
        ReduceOp::BIT_AND => &const { integer::<L, T, U>(on_bytes::<L, And, U>()) },
        ReduceOp::BIT_OR => &const { integer::<L, T, U>(on_bytes::<L, Or, U>()) },
        ReduceOp::BIT_XOR => &const { integer::<L, T, U>(on_bytes::<L, Xor, U>()) },
        _ => return None,
    })
}

/// `N` is the type's format, `W` that of its wide form, and `C` the one in which it is copied.
fn find_float<L: Loops, N, W, C: Format>(op: ReduceOp) -> Option<&'static Routines>
where
    N: Format<Value: Number>,
    W: Format<Value = N::Value>,
    Sum: Operator<N::Value>,
    Product: Operator<N::Value>,
    Min: Operator<N::Value>,
    Max: Operator<N::Value>,
{
    Some(match op {
        ReduceOp::SUM => &const { float::<L, Sum, N, W, C>() },
        ReduceOp::PRODUCT => &const { float::<L, Product, N, W, C>() },
        ReduceOp::MIN => &const { float::<L, Min, N, W, C>() },
        ReduceOp::MAX => &const { float::<L, Max, N, W, C>() },
        _ => return None,
    })
}

const fn integer<L: Loops, T: Number, U: Pod>(
    (combine, combine_twice): (Combine, CombineTwice),
) -> Routines
where
    Product: Operator<U>,
{
    Routines {
        is_float: false,
        size: [size_of::<T>(); 2],
        combine: [[combine; 3]; 2],
        combine_twice,
        convert: [[copy::<U>; 2]; 2],
        divide: [L::divide::<Plain<T>, Plain<T>>; 2],
        scale: L::apply::<Product, Plain<U>>,
    }
}

const fn float<L: Loops, O: Operator<N::Value>, N, W, C: Format>() -> Routines
where
    N: Format<Value: Number>,
    W: Format<Value = N::Value>,
    Product: Operator<N::Value>,
{
    Routines {
        is_float: true,
        size: [size_of::<N::Element>(), size_of::<W::Element>()],
        combine: [
            [L::combine::<O, N, N, N>, L::combine::<O, N, W, N>, L::combine::<O, N, W, W>],
            [L::combine::<O, W, N, N>, L::combine::<O, W, W, N>, L::combine::<O, W, W, W>],
        ],
        combine_twice: L::combine_twice::<O, N>,
        convert: [
            [L::convert::<C, C>, L::convert::<N, W>],
            [L::convert::<W, N>, L::convert::<W, W>],
        ],
        divide: [L::divide::<N, W>, L::divide::<W, W>],
        scale: L::apply::<Product, N>,
    }
}

/// The loops that combine integers of type `T`.
const fn on_elements<L: Loops, O: Operator<T>, T: Pod>() -> (Combine, CombineTwice) {
    (L::combine::<O, Plain<T>, Plain<T>, Plain<T>>, L::combine_twice::<O, Plain<T>>)
}

/// The loops that combine integers of type `T` byte by byte.
const fn on_bytes<L: Loops, O: Operator<u8>, T>() -> (Combine, CombineTwice) {
    (
        // SAFETY: these are the caller's ranges, counted in bytes.
        |target, a, b, count| unsafe {
            on_elements::<L, O, u8>().0(target, a, b, count * size_of::<T>());
        },
        // SAFETY: these are the caller's ranges, counted in bytes.
        |targets, sources, count| unsafe {
            on_elements::<L, O, u8>().1(targets, sources, count * size_of::<T>());
        },
    )
}

/// # Safety
/// Both pointers are valid for `count` elements of type `T`, at any alignment.
pub(crate) unsafe fn copy<T>(target: *mut u8, source: *const u8, count: usize) {
    // SAFETY: the caller guarantees that both ranges are valid, and `copy` allows overlap.
    unsafe { crate::copy(target, source, count * size_of::<T>()) }
}
