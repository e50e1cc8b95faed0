//! Collective communication across threads, processes and hosts.
//!
//! Every rank of a job runs the same program, and makes the same calls in the same order:
//!
//! ```
//! use oxccl::Sum;
//!
//! let world = oxccl::init()?;
//! let input = vec![world.rank() as f32 + 1.0; 1024];
//! let mut output = vec![0.0; 1024];
//! world.all_reduce(&input, &mut output, Sum)?;
//! assert_eq!(output[0], (1..=world.size()).sum::<usize>() as f32);
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! Start the program with `oxccl run --np 4 -- PROGRAM`. Without a launcher, the job has one rank.
//!
//! - [`Communicator`] has the blocking calls, and splits into smaller communicators.
//! - [`op`] has the same calls as values, for [`Communicator::start`] and for a [`Group`].
//! - [`Config`] gives settings in code, and other ways to form a job.
//! - [`SharedBuffer`] is memory that peers on the host read with no copy.
//! - [`Registered`] is memory that networks such as RDMA register only once.
//! - [`device`] has the calls on the memory of GPUs.
//! - [`untyped`] has the calls for programs that choose their types at run time.
//! - [`inspect`] shows what a call would do, with no job running.
//!
//! Everything in these pages keeps working in later releases: see `docs/stability.md`.

mod buffer;
mod communicator;
mod config;
pub mod device;
mod element;
mod group;
mod grow;
pub mod inspect;
mod linked_in;
pub mod op;
mod operator;
mod registered;
mod request;
pub mod untyped;
mod values;

pub use buffer::SharedBuffer;
pub use bytemuck::Pod;
pub use communicator::Communicator;
pub use config::{Config, JobId, init};
pub use element::{Integer, Number};
pub use group::Group;
pub use half::{bf16, f16};
pub use op::Operation;
pub use operator::{
    Average, BitAnd, BitOr, BitXor, Builtin, Custom, Max, Min, Operator, Product, ScaledSum, Sum,
};
pub use oxccl_bootstrap::{Reach, Store};
pub use oxccl_context::{Error, ErrorKind, PluginReport, Result};
pub use oxccl_link::{LinkReport, Traffic};
pub use oxccl_reduce::{F8E4M3, F8E5M2};

pub use registered::{Registered, Registration};
pub use request::{Failed, Request};

/// Runs the examples in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/rust.md")]
#[doc = include_str!("../../../docs/communicators.md")]
#[doc = include_str!("../../../docs/faults.md")]
#[doc = include_str!("../../../docs/inspecting.md")]
struct Manual;
