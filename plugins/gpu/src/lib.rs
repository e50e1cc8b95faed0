//! The code that the CUDA and ROCm plugins share.
//!
//! HIP mirrors most of the CUDA driver's interface. A plugin gives [`GpuDriver`] its library's
//! [`Api`], its compiled kernels, and a [`Vendor`] for the differences. It gets back an
//! [`oxccl_sdk::Device`].

mod api;
mod arithmetic;
mod binding;
mod devices;
mod driver;
mod kernel_plan;
mod launch;
mod memory;
mod queue;
mod steps;
mod stream;
mod vendor;

pub use api::{Api, DriverHandle, DriverStatus, Extensions, IpcHandle, StreamWait, text};
#[doc(hidden)]
pub use binding::{function, type_of};
pub use driver::{GpuDriver, Images};
pub use vendor::{GpuFeatures, KernelLaunch, PointerKind, Vendor};
