//! The operators of untyped calls.

use oxccl_abi::{DataType, ReduceOp};

use crate::{
    Average, BitAnd, BitOr, BitXor, Builtin, Max, Min, Number, Product, ScaledSum, Sum,
    element::data_type, operator::sealed::Sealed,
};

/// A built-in operator. Whether it suits the element type is checked at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub(super) op: ReduceOp,
    /// The type of a scaled sum's factor, and its bytes.
    pub(super) factor: Option<(DataType, [u8; 8])>,
    /// Whether the factor's bytes are instead its address on the device.
    pub(super) is_on_device: bool,
}

impl Reduction {
    /// A [`ScaledSum`] whose factor is the element of `data_type` at the start of `factor`.
    pub fn scaled_sum(data_type: DataType, factor: [u8; 8]) -> Self {
        Self { op: ReduceOp::SCALED_SUM, factor: Some((data_type, factor)), is_on_device: false }
    }

    /// A [`ScaledSum`] whose factor the device reads from `address` as each call runs.
    ///
    /// # Safety
    /// As for [`Span::from_raw`](super::Span::from_raw), with one element.
    pub unsafe fn scaled_sum_at(data_type: DataType, address: u64) -> Self {
        Self { is_on_device: true, ..Self::scaled_sum(data_type, address.to_ne_bytes()) }
    }

    fn of<T: Number>(operator: &impl Sealed<T>) -> Self {
        let factor = operator.factor().map(|value| {
            let mut bytes = [0; 8];
            bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
            (data_type::<T>(), bytes)
        });
        Self { op: operator.op(), factor, is_on_device: false }
    }
}

/// Any operator that needs no factor and no closure.
impl From<ReduceOp> for Reduction {
    #[inline]
    fn from(op: ReduceOp) -> Self {
        Self { op, factor: None, is_on_device: false }
    }
}

macro_rules! from_operators {
    ($($plain:ident)*; $($typed:ident)*) => {
        $(impl From<$plain> for Reduction {
            fn from(operator: $plain) -> Self {
                Self::of::<u8>(&operator)
            }
        })*
        $(impl<T: Number> From<$typed<T>> for Reduction {
            fn from(operator: $typed<T>) -> Self {
                Self::of(&operator)
            }
        })*
    };
}

from_operators!(Sum Product Min Max Average BitAnd BitOr BitXor; ScaledSum Builtin);
