//! The communicator that a plan is for.

use oxccl_abi::{Facts, LinkCost};
use oxccl_verify::DeviceLayout;

/// How much slower a link between two domains is than one within a domain: in its latency, and in
/// its time for each byte. Both were measured between the dies of an AMD EPYC.
const ACROSS_LATENCY: f64 = 3.0;
const ACROSS_TIME_PER_BYTE: f64 = 1.7;

/// Everything besides the call that affects the choice of algorithm and the plans.
#[derive(Clone, Copy, Debug)]
pub struct PlanTarget<'a> {
    /// The properties that algorithms see.
    pub facts: Facts<'a>,
    /// The same ranks with each domain as a host, if the ranks of some host are in several domains.
    pub domains: Option<Facts<'a>>,
    /// The ranks that are on devices, if any are.
    pub devices: Option<&'a DeviceLayout>,
}

impl<'a> PlanTarget<'a> {
    /// A communicator with these `facts`, some of whose ranks may be on `devices`.
    pub fn new(facts: Facts<'a>, devices: Option<&'a DeviceLayout>) -> Self {
        Self {
            facts: devices.map_or(facts, |devices| devices.with_device_costs(facts)),
            domains: None,
            devices,
        }
    }

    /// Puts each rank in the domain with that number. Domains matter only to ranks that share host
    /// memory. An algorithm that ignores them is priced as if every message left its domain.
    pub fn with_domains(mut self, numbers: Option<&'a [u32]>) -> Self {
        let facts = &mut self.facts;
        let numbers = numbers.filter(|_| facts.shared_memory && self.devices.is_none());
        self.domains = numbers.map(|numbers| {
            let mut domains = Facts::new(numbers, true);
            let inside @ LinkCost { latency, bandwidth, .. } = facts.near;
            facts.near = LinkCost {
                latency: latency * ACROSS_LATENCY,
                bandwidth: bandwidth / ACROSS_TIME_PER_BYTE,
                ..inside
            };
            (domains.near, domains.far) = (inside, facts.near);
            domains
        });
        self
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
