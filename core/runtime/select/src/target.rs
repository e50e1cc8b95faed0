//! The communicator that a plan is for.

use oxccl_abi::{Facts, LinkCost};
use oxccl_verify::Devices;

/// A pipe between two devices of a host, and a device's own memory, for pricing algorithms. These
/// are orders of magnitude, and were not measured: a wait costs far more than on a host, and a byte
/// far less.
const NEAR: LinkCost = LinkCost { latency: 1e-5, overhead: 5e-7, bandwidth: 1e11 };
const MEMORY_BANDWIDTH: f64 = 1e12;

/// With the shared part of a call, all that steers the choice of algorithm and the plans.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// What algorithms are told.
    pub facts: Facts<'a>,
    /// The ranks that are on devices, if any are.
    pub devices: Option<&'a Devices>,
}

impl<'a> Target<'a> {
    /// Ranks with these `facts` about their hosts, of which some may be on `devices`.
    pub fn new(mut facts: Facts<'a>, devices: Option<&'a Devices>) -> Self {
        if devices.is_some_and(Devices::is_all) {
            facts.near = NEAR;
            facts.memory_bandwidth = MEMORY_BANDWIDTH;
            facts.crowding = 1.0;
        }
        Self { facts, devices }
    }

    pub(crate) fn with_chunk(mut self, chunk_bytes: usize) -> Self {
        self.facts.chunk_bytes = chunk_bytes;
        self
    }

    /// What a message about a call adds to say where it runs.
    pub(crate) fn on_devices_text(&self) -> &'static str {
        if self.devices.is_some() { " on devices" } else { "" }
    }
}
