//! All that the CUDA and ROCm plugins share.
//!
//! HIP copies most of the CUDA driver's interface. So a plugin gives a [`Driver`] its library's
//! [`Api`], its compiled kernels and a [`Vendor`] for what differs, and gets an
//! [`oxccl_sdk::Device`].

mod api;
mod binding;
mod devices;
mod driver;
mod launch;
mod memory;
mod queue;
mod steps;
mod stream;
mod vendor;

pub use api::{Api, Extensions, IpcHandle, Object, Status, text};
#[doc(hidden)]
pub use binding::{function, type_of};
pub use driver::{Driver, Images};
pub use vendor::{Memory, Vendor};
