//! Vectorised reduction kernels.
//!
//! A [`Kernel`] combines buffers of one built-in type with one built-in operator, and
//! [`reduce_with`] does the same for a user's type and closure. Neither allocates, and a kernel's
//! results have the same bits on every [`Isa`]. `docs/arithmetic.md` states the rules.
//!
//! ```
//! use oxccl_abi::{DataType, ReduceOp};
//! use oxccl_reduce::{Kernel, Source, Target};
//!
//! let inputs = [[1.0f32, 2.0], [3.0, 6.0]];
//! let mut mean = [0.0f32; 2];
//! let sources = inputs.each_ref().map(|input| Source { ptr: input.as_ptr().cast(), wide: false });
//! let target = Target { ptr: mean.as_mut_ptr().cast(), wide: false };
//!
//! let kernel = Kernel::new(DataType::F32, ReduceOp::AVERAGE)?;
//! // SAFETY: the three arrays are disjoint, and each holds two `f32`.
//! unsafe { kernel.reduce(target, &sources, 2, Some(2)) };
//! assert_eq!(mean, [2.0, 4.0]);
//! # Ok::<(), oxccl_reduce::Unsupported>(())
//! ```

mod arithmetic;
mod copy;
mod custom;
mod float_mode;
mod format;
mod fp8;
mod isa;
mod kernel;
mod loops;
mod narrow;
mod operand;
mod routines;
mod tree;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use copy::copy;
pub use custom::reduce_with;
pub use float_mode::in_default_float_mode;
pub use fp8::{F8E4M3, F8E5M2};
pub use isa::Isa;
pub use kernel::{Kernel, PreparedPair, Unsupported};
pub use operand::{Source, Target};
