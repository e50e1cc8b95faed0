//! Maps Rust types to element types.

use std::{any::TypeId, fmt::Debug};

use bytemuck::Pod;
use half::{bf16, f16};
use oxccl_abi::DataType;
use oxccl_reduce::{F8E4M3, F8E5M2};

mod sealed {
    pub trait Sealed {}
}

/// An element type that the built-in operators can reduce. Any other [`Pod`] type can be moved, and
/// can be reduced with a [`Custom`](crate::Custom) operator.
pub trait Number: Pod + Send + Sync + PartialEq + Debug + sealed::Sealed {}

/// A [`Number`] that the bitwise operators reduce.
pub trait Integer: Number {}

macro_rules! numbers {
    ($($number:ty => $data_type:ident $(, $integer:ident)?;)*) => {
        $(
            impl sealed::Sealed for $number {}
            impl Number for $number {}
            $(impl $integer for $number {})?
        )*

        /// The element type of `T`, which ranks compare. The compiler folds this to a constant.
        #[inline]
        pub(crate) fn data_type<T: Pod>() -> DataType {
            $(if TypeId::of::<T>() == TypeId::of::<$number>() {
                return DataType::$data_type;
            })*
            DataType::OPAQUE
        }
    };
}

numbers! {
    i8 => I8, Integer;
    u8 => U8, Integer;
    i16 => I16, Integer;
    u16 => U16, Integer;
    i32 => I32, Integer;
    u32 => U32, Integer;
    i64 => I64, Integer;
    u64 => U64, Integer;
    isize => I64, Integer;
    usize => U64, Integer;
    F8E4M3 => F8E4M3;
    F8E5M2 => F8E5M2;
    f16 => F16;
    bf16 => BF16;
    f32 => F32;
    f64 => F64;
}

const _: () = assert!(usize::BITS == 64, "oxccl needs a 64-bit target");
