//! The communicator that a plan is for.

use oxccl_abi::Facts;
use oxccl_verify::DeviceLayout;

/// With the shared part of a call, all that steers the choice of algorithm and the plans.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// What algorithms are told.
    pub facts: Facts<'a>,
    /// The ranks that are on devices, if any are.
    pub devices: Option<&'a DeviceLayout>,
}

impl<'a> Target<'a> {
    /// Ranks with these `facts` about their hosts, of which some may be on `devices`.
    pub fn new(facts: Facts<'a>, devices: Option<&'a DeviceLayout>) -> Self {
        Self { facts: devices.map_or(facts, |devices| devices.with_device_costs(facts)), devices }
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
