//! Positions in a host's PCI tree, and the distances between them.

use std::{cmp::Reverse, fmt};

use serde::Serialize;

/// The PCI distance between two devices of a host, under NCCL's names. Nearer is smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Distance {
    /// One PCI switch.
    Pix,
    /// Several PCI switches, and no processor.
    Pxb,
    /// A processor's host bridge. This is also the distance when nothing is known.
    Phb,
    /// The link between two NUMA nodes.
    Sys,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Sys => "SYS",
        })
    }
}

/// Where a device or a set of cores is attached. The default means unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PciPosition {
    /// The NUMA node, if exactly one is known.
    pub numa_node: Option<u32>,
    /// The bus ids of the PCI switches on the path from the processor down.
    pub(crate) switches: Vec<String>,
}

impl PciPosition {
    /// The distance to `other`.
    pub fn distance(&self, other: &Self) -> Distance {
        if self.numa_node.zip(other.numa_node).is_some_and(|(own, other)| own != other) {
            Distance::Sys
        } else if self.switches.is_empty() || self.switches.first() != other.switches.first() {
            Distance::Phb
        } else if self.switches == other.switches {
            Distance::Pix
        } else {
            Distance::Pxb
        }
    }

    /// The indices in `nics` of the best adapters for this position, in order. The best adapters
    /// are the fastest of the nearest.
    pub fn rails(&self, nics: &[PciDevice]) -> Vec<usize> {
        let score = |nic: &PciDevice| (self.distance(&nic.position), Reverse(nic.speed));
        let best = nics.iter().map(score).min();
        (0..nics.len()).filter(|&index| Some(score(&nics[index])) == best).collect()
    }
}

/// A GPU or a network adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PciDevice {
    /// The device's name, or its bus id if it has no name.
    pub name: String,
    /// The PCI address, if the device has one.
    pub bus_id: Option<String>,
    /// Megabits a second, or 0 if unknown.
    pub speed: u64,
    /// The position in the PCI tree.
    pub position: PciPosition,
}
