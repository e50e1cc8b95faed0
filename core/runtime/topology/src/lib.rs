//! Where the ranks and devices of a job are, and which network adapters are nearest to each.
//!
//! A [`Topology`] gives the [`Position`] of a device or of a rank's cores, from sysfs and from a
//! file in NCCL's XML. `docs/topology.md` has the rules.

#![forbid(unsafe_code)]

mod file;
mod notation;
mod place;
mod position;
mod tree;

pub use file::{FileError, Kind};
pub use place::{Place, crowding, hosts};
pub use position::{Device, Distance, Position};
pub use tree::Topology;

#[cfg(test)]
mod tests;
