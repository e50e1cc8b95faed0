//! Chooses the code that applies a predefined operator to a predefined datatype.
//!
//! oxccl's own code is used wherever Rust has the type, so that the bits do not depend on the MPI
//! library.

use std::{
    marker::PhantomData,
    ops::{Add, Mul, Sub},
    ptr::NonNull,
};

use bytemuck::{Pod, Zeroable};
use oxccl_abi::{DataType, ReduceOp};
use oxccl_engine::Combine;
use oxccl_reduce::Source;

use super::checked::Elements;
use crate::types::{
    Element,
    predefined::{Kind, Op},
};

/// The elements for oxccl's built-in kernel, if it has one.
#[inline(always)]
pub(super) fn built_in(op: Op, Element { kind, size, .. }: Element) -> Option<Elements> {
    let (built_in, is_bitwise) = match op {
        Op::Sum => (ReduceOp::SUM, false),
        Op::Product => (ReduceOp::PRODUCT, false),
        Op::Min => (ReduceOp::MIN, false),
        Op::Max => (ReduceOp::MAX, false),
        Op::BitAnd => (ReduceOp::BIT_AND, true),
        Op::BitOr => (ReduceOp::BIT_OR, true),
        Op::BitXor => (ReduceOp::BIT_XOR, true),
        _ => return None,
    };
    // A complex sum is the sum of each part.
    let (kind, size) = match kind {
        Kind::Complex if op == Op::Sum => (Kind::Real, size / 2),
        Kind::Bytes if is_bitwise => (Kind::Unsigned, size),
        _ => (kind, size),
    };
    let data_type = match (kind, size) {
        (Kind::Signed, 1) => DataType::I8,
        (Kind::Signed, 2) => DataType::I16,
        (Kind::Signed, 4) => DataType::I32,
        (Kind::Signed, 8) => DataType::I64,
        (Kind::Unsigned, 1) => DataType::U8,
        (Kind::Unsigned, 2) => DataType::U16,
        (Kind::Unsigned, 4) => DataType::U32,
        (Kind::Unsigned, 8) => DataType::U64,
        (Kind::Real, 2) if !is_bitwise => DataType::F16,
        (Kind::Real, 4) if !is_bitwise => DataType::F32,
        (Kind::Real, 8) if !is_bitwise => DataType::F64,
        _ => return None,
    };
    Some(Elements { data_type, size: size.into(), op: built_in, combine: None })
}

/// Who applies an operator that is not [`built_in`].
pub(super) enum Kernel {
    Own(Elements),
    /// `MPI_Reduce_local`.
    Library,
    /// The standard does not define the operator on the datatype.
    Undefined,
}

pub(super) fn closure(op: Op, Element { kind, size, .. }: Element) -> Kernel {
    match (op, kind) {
        (Op::And, _) => logical::<AND>(kind, size),
        (Op::Or, _) => logical::<OR>(kind, size),
        (Op::Xor, _) => logical::<XOR>(kind, size),
        (Op::MinLoc, _) => location::<true>(kind, size),
        (Op::MaxLoc, _) => location::<false>(kind, size),
        (Op::Product, Kind::Complex) if size == 8 => own::<ComplexProduct<f32>>(),
        (Op::Product, Kind::Complex) if size == 16 => own::<ComplexProduct<f64>>(),
        (_, Kind::Signed | Kind::Unsigned)
        | (Op::Sum | Op::Product | Op::Min | Op::Max, Kind::Real | Kind::LongDouble)
        | (Op::Sum | Op::Product, Kind::Complex | Kind::LongDoubleComplex) => Kernel::Library,
        _ => Kernel::Undefined,
    }
}

/// An operator on one pair of elements.
trait Binary: 'static {
    type Element: Pod;

    fn apply(a: Self::Element, b: Self::Element) -> Self::Element;
}

struct Closure<B>(PhantomData<fn() -> B>);

impl<B: Binary> Combine for Closure<B> {
    unsafe fn combine(&self, target: *mut u8, sources: &[Source], count: usize) -> bool {
        // SAFETY: `Combine::combine` has the same requirements as `reduce_with`.
        let reduce = || unsafe { oxccl_reduce::reduce_with(target, sources, count, &B::apply) };
        oxccl_reduce::in_default_float_mode(reduce);
        true
    }
}

fn own<B: Binary>() -> Kernel {
    let closure: &'static dyn Combine = const { &Closure::<B>(PhantomData) };
    Kernel::Own(Elements {
        data_type: DataType::OPAQUE,
        size: size_of::<B::Element>(),
        op: ReduceOp::COMMUTATIVE,
        combine: Some(NonNull::from(closure)),
    })
}

struct ComplexProduct<T>(PhantomData<T>);

impl<T: Pod + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> Binary for ComplexProduct<T> {
    type Element = [T; 2];

    fn apply([a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
        [a * c - b * d, a * d + b * c]
    }
}

const AND: u8 = 0;
const OR: u8 = 1;
const XOR: u8 = 2;

/// A logical operator. A true result is 1 in C. In Fortran it is one of the operands, since only
/// the program's compiler knows the value of `.TRUE.`.
struct Logical<T, const OP: u8, const IS_FORTRAN: bool>(PhantomData<T>);

impl<T: Pod + Eq + From<bool>, const OP: u8, const IS_FORTRAN: bool> Binary
    for Logical<T, OP, IS_FORTRAN>
{
    type Element = T;

    fn apply(a: T, b: T) -> T {
        let (x, y) = (a != T::zeroed(), b != T::zeroed());
        let is_true = match OP {
            AND => x & y,
            OR => x | y,
            _ => x ^ y,
        };
        match IS_FORTRAN && is_true {
            true if x => a,
            true => b,
            false => is_true.into(),
        }
    }
}

fn logical<const OP: u8>(kind: Kind, size: u8) -> Kernel {
    fn sized<const OP: u8, const IS_FORTRAN: bool>(size: u8) -> Kernel {
        match size {
            1 => own::<Logical<u8, OP, IS_FORTRAN>>(),
            2 => own::<Logical<u16, OP, IS_FORTRAN>>(),
            4 => own::<Logical<u32, OP, IS_FORTRAN>>(),
            8 => own::<Logical<u64, OP, IS_FORTRAN>>(),
            _ => Kernel::Library,
        }
    }
    match kind {
        Kind::Signed | Kind::Unsigned | Kind::Bool => sized::<OP, false>(size),
        Kind::Logical => sized::<OP, true>(size),
        _ => Kernel::Undefined,
    }
}

/// A value and its location, as they are packed.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Located<V, L> {
    value: V,
    location: L,
}

/// `MPI_MINLOC`, or else `MPI_MAXLOC`. Of equal values, the lower location wins. A NaN beats any
/// number, as in oxccl's min and max, so the result does not depend on the order.
struct Location<V, L, const IS_MIN: bool>(PhantomData<(V, L)>);

impl<V: Pod + PartialOrd, L: Pod + PartialOrd, const IS_MIN: bool> Binary
    for Location<V, L, IS_MIN>
{
    type Element = Located<V, L>;

    fn apply(a: Located<V, L>, b: Located<V, L>) -> Located<V, L> {
        let is_nan = |value: V| value.partial_cmp(&value).is_none();
        let beats = |x: V, y: V| if IS_MIN { x < y } else { x > y } || is_nan(x) && !is_nan(y);
        let is_earlier = { b.location } < { a.location };
        if beats(b.value, a.value) || is_earlier && !beats(a.value, b.value) { b } else { a }
    }
}

fn location<const IS_MIN: bool>(kind: Kind, size: u8) -> Kernel {
    match (kind, size) {
        (Kind::SignedAndInt, 6) => own::<Location<i16, i32, IS_MIN>>(),
        (Kind::TwoSigned, 8) => own::<Location<i32, i32, IS_MIN>>(),
        (Kind::SignedAndInt, 12) => own::<Location<i64, i32, IS_MIN>>(),
        (Kind::RealAndInt, 8) => own::<Location<f32, i32, IS_MIN>>(),
        (Kind::RealAndInt, 12) => own::<Location<f64, i32, IS_MIN>>(),
        (Kind::TwoReals, 8) => own::<Location<f32, f32, IS_MIN>>(),
        (Kind::TwoReals, 16) => own::<Location<f64, f64, IS_MIN>>(),
        (Kind::LongDoubleAndInt | Kind::TwoSigned | Kind::TwoReals, _) => Kernel::Library,
        _ => Kernel::Undefined,
    }
}
