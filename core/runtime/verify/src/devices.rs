//! What a communicator with ranks on devices demands of its plans.
//!
//! A device runs a plan in [serial order](crate::bursts). Every message to or from a device goes
//! through a pipe, which holds a fixed number of messages, each in a slot of a fixed size.

use oxccl_abi::{Call, Facts, LinkCost, Plan, ROUNDS_IN_FLIGHT, SCRATCH_LIMIT, Shape};

use crate::{Malformed, call_of_rank, merge::merge_rounds, messages, validate::validate_within};

/// The slots of a pipe on one host. Trees between hosts send more in each round, and get twice
/// this.
const SLOTS_ON_ONE_HOST: usize = 8;

/// The least size of a slot, which is whole pages on any system, and the largest.
const SMALLEST_SLOT: usize = 64 << 10;
const LARGEST_SLOT: usize = 16 << 20;

/// The most rounds of a plan that run as one.
const MOST_MERGED: usize = 16;

/// A pipe between two devices of a host, and a device's own memory, for pricing algorithms. These
/// are orders of magnitude, and were not measured: a wait costs far more than on a host, and a byte
/// far less.
const NEAR: LinkCost = LinkCost { latency: 1e-5, overhead: 5e-7, bandwidth: 1e11 };
const MEMORY_BANDWIDTH: f64 = 1e12;

/// Which ranks of a communicator are on devices, and the size of their pipes. All ranks agree on
/// it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Devices {
    on_device: Vec<bool>,
    all_on_devices: bool,
    slots: usize,
    slot_bytes: usize,
}

impl Devices {
    /// The most slots that a pipe has.
    pub const MOST_SLOTS: usize = 2 * SLOTS_ON_ONE_HOST;

    /// The slots of a pipe among ranks that are placed on `hosts`.
    pub fn slots_among(hosts: &[u32]) -> usize {
        if hosts.iter().all(|&host| host == 0) { SLOTS_ON_ONE_HOST } else { Self::MOST_SLOTS }
    }

    /// Ranks that are placed on `hosts`, of which those marked are `on_device`. A slot is the
    /// allowed size that is nearest to `slot_bytes`, rounding down.
    pub fn new(hosts: &[u32], on_device: Vec<bool>, slot_bytes: usize) -> Self {
        assert_eq!(hosts.len(), on_device.len(), "one mark for each rank");
        Self {
            all_on_devices: !on_device.contains(&false),
            on_device,
            slots: Self::slots_among(hosts),
            slot_bytes: 1 << slot_bytes.clamp(SMALLEST_SLOT, LARGEST_SLOT).ilog2(),
        }
    }

    /// For each rank, whether it is on a device.
    pub fn on_device(&self) -> &[bool] {
        &self.on_device
    }

    /// The messages that a pipe holds.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The largest message.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The scratch that a device needs for one round of any plan.
    pub fn scratch_bytes(&self) -> usize {
        SCRATCH_LIMIT.max(SCRATCH_LIMIT / ROUNDS_IN_FLIGHT * self.most_merged())
    }

    /// A rank in host memory has no scratch for merged rounds.
    fn most_merged(&self) -> usize {
        if self.all_on_devices { (self.slot_bytes / SMALLEST_SLOT).min(MOST_MERGED) } else { 1 }
    }

    /// `facts` with the costs of a device in place of a host's, if no rank is in host memory.
    pub fn with_device_costs<'a>(&self, mut facts: Facts<'a>) -> Facts<'a> {
        if self.all_on_devices {
            facts.near = NEAR;
            facts.memory_bandwidth = MEMORY_BANDWIDTH;
            facts.crowding = 1.0;
        }
        facts
    }

    /// The elements of `call` that fit a slot, even as wide partial results.
    fn slot_elements(&self, call: &Call<'_>) -> usize {
        self.slot_bytes / if call.widens() { size_of::<f32>() } else { call.element_size }
    }

    /// The largest [`Facts::chunk_bytes`] for `call`.
    pub fn chunk_bytes(&self, call: &Call<'_>) -> usize {
        self.slot_elements(call) * call.element_size
    }

    /// Whether an algorithm's plans fit the pipes for the `shared` part of a call. `plan_of` gives
    /// a rank's plan for that rank's call. No rank goes by its own plan, so all reach the same
    /// answer.
    ///
    /// A missing plan counts as fitting: it is reported when the plan is checked or is needed.
    pub fn plans_fit(
        &self,
        shared: &Call<'_>,
        facts: &Facts<'_>,
        plan_of: impl Fn(&Call<'_>, usize) -> Option<Plan>,
    ) -> bool {
        self.messages_fit(shared, &plan_of) && !self.may_overfill(shared, facts, &plan_of)
    }

    /// Whether the whole call fits a slot, or else rank 0's plan is a pipeline whose chunk does.
    fn messages_fit(
        &self,
        shared: &Call<'_>,
        plan_of: impl Fn(&Call<'_>, usize) -> Option<Plan>,
    ) -> bool {
        let size = self.on_device.len();
        let most = self.slot_elements(shared);
        let is_pipelined = |call: &Call<'_>| plan_of(call, 0).is_none_or(|plan| plan.chunk <= most);
        if shared.collective.counts_are_shared() {
            let is_small = shared.bytes(size) / shared.element_size <= most;
            return is_small || is_pipelined(&call_of_rank(shared, 0));
        }
        // Any rank's blocks may be large, so the plan is asked for with large ones.
        let large = vec![2 * most; size];
        let counts = |shape| if shape == Shape::BlockPerRank { &large[..] } else { &[] };
        let mut call =
            shared.with_counts(counts(shared.input_shape(0)), counts(shared.output_shape(0)));
        call.count = 2 * most;
        is_pipelined(&call)
    }

    /// Whether some rank has steps that lag, and sends more in two rounds than a pipe holds.
    ///
    /// oxccl's own algorithms are not registered a job. They do this only where one host has so
    /// many more ranks than another that a rank of the smaller exchanges data for over half a pipe
    /// of them. Only then are the plans of all ranks worth building.
    fn may_overfill(
        &self,
        shared: &Call<'_>,
        facts: &Facts<'_>,
        plan_of: impl Fn(&Call<'_>, usize) -> Option<Plan>,
    ) -> bool {
        let mut ranks_by_host = vec![0; facts.host_count()];
        facts.hosts().iter().for_each(|&host| ranks_by_host[host as usize] += 1);
        let fewest: usize = ranks_by_host.into_iter().min().unwrap_or(0);
        let overfills = |plan: Plan| {
            let mut channels = Vec::from_iter(plan.steps.iter().flat_map(messages).map(|it| it.0));
            channels.sort_unstable();
            plan.steps.iter().any(|step| step.lag > 0)
                && channels.chunk_by(PartialEq::eq).any(|uses| 2 * uses.len() > self.slots)
        };
        facts.most_per_host() > fewest * self.slots / 2
            && !shared.collective.is_uneven()
            && (0..facts.size()).filter_map(|rank| plan_of(shared, rank)).any(overfills)
    }

    /// Has each round of a valid plan do the work of as many as fit a slot, which saves launches.
    pub fn merge_rounds(&self, plan: &mut Plan, call: &Call<'_>) {
        let fitting = (self.slot_elements(call) / plan.chunk).clamp(1, self.most_merged());
        // A plan with fewer rounds than that becomes one round, as its messages do on the peers.
        merge_rounds(plan, fitting.min(plan.rounds()));
    }

    /// As [`validate`](crate::validate), for the plan that `rank` runs among these devices.
    pub fn validate(&self, plan: &Plan, call: &Call<'_>, rank: usize) -> Result<(), Malformed> {
        let size = self.on_device.len();
        if self.on_device[rank] {
            // A device runs one round at a time, so all rounds use the same scratch.
            validate_within(plan, call, rank, size, 1, self.scratch_bytes())?;
        } else {
            crate::validate(plan, call, rank, size)?;
        }
        for (index, step) in plan.steps.iter().enumerate() {
            for (_, operand) in messages(step) {
                let bytes = step.count.min(plan.chunk) * operand.width(call.element_size);
                if bytes > self.slot_bytes {
                    return Err(Malformed::OverSlot { step: index, bytes, slot: self.slot_bytes });
                }
            }
        }
        Ok(())
    }
}
