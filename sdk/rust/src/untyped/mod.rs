//! Calls whose collective, type and operator are chosen at run time, as bindings for other
//! languages need.
//!
//! One [`Call`] serves host memory and devices. On a device it goes to
//! [`DeviceCommunicator::enqueue`](crate::device::DeviceCommunicator::enqueue). In host memory,
//! [`Call::on_host`] makes it an [`Operation`](crate::Operation) like any in [`op`](crate::op):
//!
//! ```
//! use oxccl::untyped::{Call, Collective, DataType, ReduceOp, Span};
//!
//! let world = oxccl::init()?;
//! let mut data = [1.5_f32; 4];
//! let address = data.as_mut_ptr().expose_provenance() as u64;
//! // SAFETY: the span is `data`, which nothing else uses until the call is over.
//! unsafe {
//!     let span = Span::from_raw(address, data.len(), DataType::F32);
//!     let call = Call::collective(Collective::ALL_REDUCE, span, span).reduction(ReduceOp::MAX);
//!     world.run(call.on_host())?;
//! }
//! assert_eq!(data, [1.5; 4]);
//! # Ok::<(), oxccl::Error>(())
//! ```

mod call;
mod reduction;
mod span;

pub use call::Call;
pub use oxccl_abi::{Collective, DataType, ReduceOp};
pub use reduction::Reduction;
pub use span::Span;
