//! Locates a job's ranks and devices, and finds the nearest network adapters for each.
//!
//! A [`RankLocation`] is a rank's host and cores. A [`Topology`] gives the [`PciPosition`] of a
//! device or of a rank's cores, from sysfs and from a file in NCCL's XML format. `docs/topology.md`
//! has the rules.

#![forbid(unsafe_code)]

mod cpu_domains;
mod cpu_quota;
mod file;
mod location;
mod notation;
mod position;
mod tree;

pub use file::{DeviceKind, FileError};
pub use location::{RankLocation, crowding, domains, hosts};
pub use position::{Distance, PciDevice, PciPosition};
pub use tree::Topology;

#[cfg(test)]
mod tests;
