//! The cost of abstraction: one integer, summed at a root in five ways.

use std::ptr;

use bytemuck::{Pod, Zeroable};
use oxccl::{
    Communicator, Custom, Result, Sum,
    device::{DataType, ReduceOp, Span, op},
};

/// How the integer is given, and added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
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
struct Tally {
    total: i64,
}

impl Way {
    /// Every way, with the one that the others are held to first.
    pub const ALL: [Self; 5] =
        [Self::Raw, Self::Typed, Self::Closure, Self::Struct, Self::Serialised];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Typed => "typed",
            Self::Closure => "closure",
            Self::Struct => "struct",
            Self::Serialised => "serialised",
        }
    }

    /// Gives `root` the wrapping sum of every rank's `value`, and the other ranks none.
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
                let add = |a: Tally, b: Tally| Tally { total: a.total.wrapping_add(b.total) };
                let mut tally = [Tally::zeroed()];
                world.reduce(
                    &[Tally { total: value }],
                    &mut tally,
                    Custom::commutative(add),
                    root,
                )?;
                sum[0] = tally[0].total;
            }
            Self::Serialised => return world.reduce_values(&value, i64::wrapping_add, root),
        }
        Ok((world.rank() == root).then_some(sum[0]))
    }
}
