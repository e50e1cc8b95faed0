//! The communicator that a plan is for.

use oxccl_abi::Facts;
use oxccl_verify::DeviceLayout;

/// Everything besides the call that affects the choice of algorithm and the plans.
#[derive(Clone, Copy, Debug)]
pub struct PlanTarget<'a> {
    /// The properties that algorithms see.
    pub facts: Facts<'a>,
    /// The ranks that are on devices, if any are.
    pub devices: Option<&'a DeviceLayout>,
}

impl<'a> PlanTarget<'a> {
    /// A communicator with these `facts`, some of whose ranks may be on `devices`.
    pub fn new(facts: Facts<'a>, devices: Option<&'a DeviceLayout>) -> Self {
        Self { facts: devices.map_or(facts, |devices| devices.with_device_costs(facts)), devices }
    }

    pub(crate) fn with_chunk(mut self, chunk_bytes: usize) -> Self {
        self.facts.chunk_bytes = chunk_bytes;
        self
    }

    /// A suffix for messages that says whether the call runs on devices.
    pub(crate) fn on_devices_text(&self) -> &'static str {
        if self.devices.is_some() { " on devices" } else { "" }
    }
}
