//! The cost of abstraction: one integer, summed at a root through five API styles.

use std::ptr;

use bytemuck::{Pod, Zeroable};
use oxccl::{
    Communicator, Custom, Result, Sum,
    device::{DataType, ReduceOp, Span, op},
};

/// How the integer and the operator are passed to the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// By address, with codes for its type and the operator, as the C API does.
    Raw,
    /// In a slice, with the built-in sum.
    Typed,
    /// In a slice, with a closure.
    Closure,
    /// In a plain-data struct, with a closure.
    Struct,
    /// As a serde value, with a closure.
    Serialised,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Total {
    total: i64,
}

impl CallStyle {
    /// Every style. The first is the baseline for the others.
    pub const ALL: [Self; 5] =
        [Self::Raw, Self::Typed, Self::Closure, Self::Struct, Self::Serialised];

    /// The style's name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Typed => "typed",
            Self::Closure => "closure",
            Self::Struct => "struct",
            Self::Serialised => "serialised",
        }
    }

    /// Returns the wrapping sum of every rank's `value` on `root`, and `None` on the other ranks.
    #[inline]
    pub fn reduce(self, world: &Communicator, value: i64, root: usize) -> Result<Option<i64>> {
        let mut sum = [0];
        match self {
            // SAFETY: each span is one local `i64`, which outlasts the call.
            Self::Raw => unsafe {
                let [input, output] = [ptr::from_ref(&value).cast_mut(), sum.as_mut_ptr()]
                    .map(|at| Span::from_raw(at.expose_provenance() as u64, 1, DataType::I64));
                world.run(op::reduce(input, output, ReduceOp::SUM, root).on_host())?;
            },
            Self::Typed => world.reduce(&[value], &mut sum, Sum, root)?,
            Self::Closure => {
                world.reduce(&[value], &mut sum, Custom::commutative(i64::wrapping_add), root)?;
            }
            Self::Struct => {
                let add = |a: Total, b: Total| Total { total: a.total.wrapping_add(b.total) };
                let mut total = [Total::zeroed()];
                world.reduce(
                    &[Total { total: value }],
                    &mut total,
                    Custom::commutative(add),
                    root,
                )?;
                sum[0] = total[0].total;
            }
            Self::Serialised => return world.reduce_values(&value, i64::wrapping_add, root),
        }
        Ok((world.rank() == root).then_some(sum[0]))
    }
}
