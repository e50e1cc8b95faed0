//! The extra rules for plans in a communicator that has ranks on devices.
//!
//! A device runs a plan in [serial order](crate::bursts). Every message to or from a device passes
//! through a FIFO, which has a fixed number of slots of a fixed size.

use oxccl_abi::{Call, Facts, LinkCost, Plan, ROUNDS_IN_FLIGHT, SCRATCH_LIMIT, Shape};

use crate::{InvalidPlan, call_of_rank, merge::merge_rounds, messages, validate::validate_within};

/// The slots per FIFO in a single-host communicator. Multi-host communicators get twice as many,
/// because trees between hosts send more in each round.
const SLOTS_ON_ONE_HOST: usize = 8;

/// The limits on a slot's size. The minimum is a whole number of pages on every system.
const MIN_SLOT_BYTES: usize = 64 << 10;
const MAX_SLOT_BYTES: usize = 16 << 20;

/// The most rounds of a plan that are merged into one round.
const MAX_MERGED_ROUNDS: usize = 16;

/// The cost of a FIFO between two devices of a host, and of a device's memory, for comparing
/// algorithms. These are orders of magnitude and were not measured: on a device a wait costs far
/// more than on the host, and a byte far less.
const NEAR: LinkCost = LinkCost { latency: 1e-5, overhead: 5e-7, bandwidth: 1e11 };
const MEMORY_BANDWIDTH: f64 = 1e12;

/// Which ranks of a communicator are on devices, and the size of their FIFOs. It is the same on all
/// ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceLayout {
    on_device: Vec<bool>,
    all_on_devices: bool,
    slots: usize,
    slot_bytes: usize,
    rank_bandwidth: Option<u64>,
}

impl DeviceLayout {
    /// The most slots in a FIFO.
    pub const MAX_SLOTS: usize = 2 * SLOTS_ON_ONE_HOST;

    /// The slots per FIFO for a communicator whose ranks are on `hosts`.
    pub fn slots_among(hosts: &[u32]) -> usize {
        if hosts.iter().all(|&host| host == 0) { SLOTS_ON_ONE_HOST } else { Self::MAX_SLOTS }
    }

    /// Describes ranks on `hosts`, of which those marked in `on_device` are on devices.
    /// `slot_bytes` is clamped to the allowed range and rounded down to a power of two.
    pub fn new(hosts: &[u32], on_device: Vec<bool>, slot_bytes: usize) -> Self {
        assert_eq!(hosts.len(), on_device.len(), "one flag for each rank");
        Self {
            all_on_devices: !on_device.contains(&false),
            on_device,
            slots: Self::slots_among(hosts),
            slot_bytes: 1 << slot_bytes.clamp(MIN_SLOT_BYTES, MAX_SLOT_BYTES).ilog2(),
            rank_bandwidth: None,
        }
    }

    /// Sets [`Self::rank_bandwidth`].
    pub fn with_rank_bandwidth(self, rank_bandwidth: Option<u64>) -> Self {
        Self { rank_bandwidth, ..self }
    }

    /// The bytes a second that the slowest device's own rails claim to carry, if that is known.
    pub fn rank_bandwidth(&self) -> Option<u64> {
        self.rank_bandwidth
    }

    /// For each rank, whether it is on a device.
    pub fn on_device(&self) -> &[bool] {
        &self.on_device
    }

    /// The number of messages that a FIFO holds.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The largest message.
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// The scratch that a device needs for one round of any plan.
    pub fn scratch_bytes(&self) -> usize {
        SCRATCH_LIMIT.max(SCRATCH_LIMIT / ROUNDS_IN_FLIGHT * self.max_merged_rounds())
    }

    /// Rounds are merged only if all ranks are on devices: a host rank has no scratch for them.
    fn max_merged_rounds(&self) -> usize {
        if self.all_on_devices {
            (self.slot_bytes / MIN_SLOT_BYTES).min(MAX_MERGED_ROUNDS)
        } else {
            1
        }
    }

    /// Replaces the host's costs in `facts` with a device's, if all ranks are on devices.
    pub fn with_device_costs<'a>(&self, mut facts: Facts<'a>) -> Facts<'a> {
        if self.all_on_devices {
            facts.near = NEAR;
            facts.memory_bandwidth = MEMORY_BANDWIDTH;
            facts.crowding = 1.0;
        }
        facts
    }

    /// The number of elements of `call` that fit in a slot, even as wide partial results.
    fn slot_elements(&self, call: &Call<'_>) -> usize {
        self.slot_bytes / if call.widens() { size_of::<f32>() } else { call.element_size }
    }

    /// The largest [`Facts::chunk_bytes`] for `call`.
    pub fn chunk_bytes(&self, call: &Call<'_>) -> usize {
        self.slot_elements(call) * call.element_size
    }

    /// Whether an algorithm's plans fit the FIFOs, for the `shared` part of a call. `plan_of`
    /// returns a rank's plan for that rank's call. The answer does not depend on the calling rank,
    /// so all ranks agree.
    ///
    /// A missing plan counts as fitting, because it is reported when the plan is checked or needed.
    pub fn plans_fit(
        &self,
        shared: &Call<'_>,
        facts: &Facts<'_>,
        plan_of: impl Fn(&Call<'_>, usize) -> Option<Plan>,
    ) -> bool {
        self.messages_fit(shared, &plan_of) && !self.may_overfill(shared, facts, &plan_of)
    }

    /// Whether the whole call fits in a slot, or rank 0's plan is a pipeline whose chunk fits.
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
        // Any rank's blocks may be large, so ask for the plan with large blocks.
        let large = vec![2 * most; size];
        let counts = |shape| if shape == Shape::BlockPerRank { &large[..] } else { &[] };
        let mut call =
            shared.with_counts(counts(shared.input_shape(0)), counts(shared.output_shape(0)));
        call.count = 2 * most;
        is_pipelined(&call)
    }

    /// Whether some rank has steps with a lag, and sends more in two rounds than a FIFO holds.
    ///
    /// The built-in algorithms are not checked at run time, so this test guards them. They can
    /// overfill a FIFO only if hosts are so unequal that one rank of a small host exchanges data
    /// with more ranks than half a FIFO has slots. The plans of all ranks are built only in that
    /// case.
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
            let mut directions =
                Vec::from_iter(plan.steps.iter().flat_map(messages).map(|it| it.0));
            directions.sort_unstable();
            plan.steps.iter().any(|step| step.lag > 0)
                && directions.chunk_by(PartialEq::eq).any(|uses| 2 * uses.len() > self.slots)
        };
        facts.most_per_host() > fewest * self.slots / 2
            && !shared.collective.is_uneven()
            && (0..facts.size()).filter_map(|rank| plan_of(shared, rank)).any(overfills)
    }

    /// Merges as many rounds of a valid plan as fit in a slot, which saves kernel launches.
    pub fn merge_rounds(&self, plan: &mut Plan, call: &Call<'_>) {
        let fitting = (self.slot_elements(call) / plan.chunk).clamp(1, self.max_merged_rounds());
        // A plan with fewer rounds becomes one round, as the matching messages do on its peers.
        merge_rounds(plan, fitting.min(plan.rounds()));
    }

    /// Like [`validate`](crate::validate), for the plan that `rank` runs in this communicator.
    pub fn validate(&self, plan: &Plan, call: &Call<'_>, rank: usize) -> Result<(), InvalidPlan> {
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
                    return Err(InvalidPlan::MessageExceedsSlot {
                        step: index,
                        bytes,
                        slot: self.slot_bytes,
                    });
                }
            }
        }
        Ok(())
    }
}
