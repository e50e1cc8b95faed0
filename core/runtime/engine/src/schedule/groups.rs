//! Groups of rounds, which keep a long link full.
//!
//! Messages to a peer go in order of round. So where a step forwards what an earlier step has
//! received, a link has one round in flight, however long the link is. A schedule therefore takes
//! several rounds as one *group*: a step sends all the rounds of a group before the next step has
//! its turn, and four groups are in flight.
//!
//! That is the order of the same plan with a larger chunk, so it cannot deadlock where that plan
//! does not. But a step still waits only for its own round, so the link never idles between steps.
//! Each element is computed by the same steps whatever the group, so the group changes no bits.

use oxccl_abi::ROUNDS_IN_FLIGHT;
use oxccl_link::CommInfo;
use oxccl_select::{Choice, Planner};

/// The limits of a group, which bound its scratch.
const MAX_GROUP_BYTES: usize = 16 << 20;
const MAX_GROUP_ROUNDS: usize = 64;

/// How many rounds form a group: a power of two, and the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundGroups {
    shift: u32,
}

impl RoundGroups {
    pub(crate) fn of(comm: &CommInfo, planner: &Planner, choice: &Choice) -> Self {
        // A rank on a device runs round after round, and its peers must keep the same order.
        let is_grouped = planner.devices.is_none() && comm.hosts.iter().any(|&host| host > 0);
        let bytes = if is_grouped { comm.transports.net_options.in_flight_bytes } else { 0 };
        let rounds = bytes.min(MAX_GROUP_BYTES) / choice.chunk_bytes.max(1);
        Self { shift: rounds.clamp(1, MAX_GROUP_ROUNDS).next_power_of_two().ilog2() }
    }

    /// The most rounds of one step that may be in flight.
    pub(crate) fn rounds_in_flight(self) -> usize {
        ROUNDS_IN_FLIGHT << self.shift
    }

    /// The group that has `round`.
    #[inline]
    pub(crate) fn of_round(self, round: usize) -> usize {
        round >> self.shift
    }

    /// Whether `round` is the last of its group, in a step of that many `rounds`.
    #[inline]
    pub(crate) fn is_last(self, round: usize, rounds: usize) -> bool {
        round + 1 == rounds || self.of_round(round + 1) != self.of_round(round)
    }
}
