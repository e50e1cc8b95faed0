//! Reduction operators. `docs/arithmetic.md` has the rules.

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
};

use bytemuck::Pod;
use oxccl_abi::ReduceOp;
use oxccl_engine::Combine;
use oxccl_reduce::Source;

use crate::{Integer, Number};

pub(crate) mod sealed {
    use super::{Combine, ReduceOp};

    pub trait Sealed<T> {
        fn op(&self) -> ReduceOp;

        fn factor(&self) -> Option<T> {
            None
        }

        fn closure(&self) -> Option<&dyn Combine> {
            None
        }
    }
}

use sealed::Sealed;

/// A way to combine elements of type `T`: a built-in operator, or a [`Custom`] one.
pub trait Operator<T>: Sealed<T> {}

impl<T, R: Sealed<T>> Operator<T> for R {}

macro_rules! plain_operators {
    ($($(#[$doc:meta])* $name:ident of $device_holds:ident => $op:ident;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub struct $name;

            impl<T: $device_holds> Sealed<T> for $name {
                #[inline]
                fn op(&self) -> ReduceOp {
                    ReduceOp::$op
                }
            }
        )*

        /// A built-in operator that is chosen at run time. A bitwise operator on floats is an
        /// error.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Builtin<T> {
            $($(#[$doc])* $name,)*
            /// See [`ScaledSum`].
            ScaledSum(T),
        }

        impl<T: Number> Sealed<T> for Builtin<T> {
            #[inline]
            fn op(&self) -> ReduceOp {
                match self {
                    $(Self::$name => ReduceOp::$op,)*
                    Self::ScaledSum(_) => ReduceOp::SCALED_SUM,
                }
            }

            #[inline]
            fn factor(&self) -> Option<T> {
                if let Self::ScaledSum(factor) = self { Some(*factor) } else { None }
            }
        }
    };
}

plain_operators! {
    /// The sum. Integers wrap.
    Sum of Number => SUM;
    /// The product. Integers wrap.
    Product of Number => PRODUCT;
    /// The minimum, or NaN if any input is NaN.
    Min of Number => MIN;
    /// The maximum, or NaN if any input is NaN.
    Max of Number => MAX;
    /// The sum, divided once by the number of ranks. Integers truncate.
    Average of Number => AVERAGE;
    /// Bitwise and.
    BitAnd of Integer => BIT_AND;
    /// Bitwise or.
    BitOr of Integer => BIT_OR;
    /// Bitwise exclusive or.
    BitXor of Integer => BIT_XOR;
}

/// The sum of the inputs, after each rank has multiplied its input by its own factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaledSum<T>(pub T);

impl<T: Number> Sealed<T> for ScaledSum<T> {
    fn op(&self) -> ReduceOp {
        ReduceOp::SCALED_SUM
    }

    fn factor(&self) -> Option<T> {
        Some(self.0)
    }
}

/// A user-defined operator, on any plain-data type of up to 4 KiB.
///
/// The closure must be associative, and the same on every rank. It may run on another thread, and
/// must not use the communicator. If it panics, the communicator is aborted.
///
/// ```
/// #[repr(C)]
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// struct Best {
///     loss: f32,
///     rank: u32,
/// }
///
/// let world = oxccl::init()?;
/// let mut best = [Best { loss: 0.25, rank: world.rank() as u32 }];
/// let lower = |a: Best, b: Best| if b.loss < a.loss { b } else { a };
/// world.all_reduce_in_place(&mut best, oxccl::Custom::ordered(lower))?;
/// assert_eq!(best[0].rank, 0);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Custom<T, F> {
    closure: Closure<T, F>,
    op: ReduceOp,
}

#[derive(Clone, Copy, Debug)]
struct Closure<T, F>(F, PhantomData<fn(T) -> T>);

impl<T: Pod, F: Fn(T, T) -> T + Sync> Custom<T, F> {
    /// An operator whose first operand always comes from lower ranks than its second.
    pub fn ordered(combine: F) -> Self {
        Self { closure: Closure(combine, PhantomData), op: ReduceOp::ORDERED }
    }

    /// An operator whose operands may be swapped. More algorithms support this kind.
    pub fn commutative(combine: F) -> Self {
        Self { closure: Closure(combine, PhantomData), op: ReduceOp::COMMUTATIVE }
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Combine for Closure<T, F> {
    unsafe fn combine(&self, target: *mut u8, sources: &[Source], count: usize) -> bool {
        // SAFETY: `Combine::combine` has the same requirements as `reduce_with`.
        let reduce = || unsafe { oxccl_reduce::reduce_with(target, sources, count, &self.0) };
        catch_unwind(AssertUnwindSafe(reduce)).is_ok()
    }
}

impl<T: Pod, F: Fn(T, T) -> T + Sync> Sealed<T> for Custom<T, F> {
    fn op(&self) -> ReduceOp {
        self.op
    }

    fn closure(&self) -> Option<&dyn Combine> {
        Some(&self.closure)
    }
}

/// The placeholder operator of a call that does not reduce.
pub(crate) struct NoOperator;

impl<T> Sealed<T> for NoOperator {
    #[inline]
    fn op(&self) -> ReduceOp {
        ReduceOp::SUM
    }
}
