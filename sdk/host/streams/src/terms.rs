//! What the ranks of a communicator with devices agree on, and the plans that follow from it.

use oxccl_abi::{
    Call, Facts, LinkCost, Place, Plan, Protocol, ROUNDS_IN_FLIGHT, SCRATCH_LIMIT, Step,
};
use oxccl_plan::{Choice, Chooser};

use crate::schedule;

/// Slots in a collective's pipe. A stream makes a plan's steps one after another, so a pipe must
/// hold what is sent in two rounds, which between hosts is more.
const SLOTS_ON_ONE_HOST: usize = 8;
pub(crate) const MOST_SLOTS: usize = 16;

/// What a rank spends on its pipes, where all are read by devices. Large slots save launches, and
/// turns where processes share a device.
const BUDGET: usize = 128 << 20;

/// The usual size of a slot, the least, and the most. The least is whole pages on any system.
const USUAL_SLOT: usize = 512 << 10;
const SMALLEST_SLOT: usize = 64 << 10;
const LARGEST_SLOT: usize = 16 << 20;

/// The most rounds of a plan that are run as one.
const MOST_MERGED: usize = 16;

/// A pipe between two devices of a host, and a device's own memory, for pricing algorithms. These
/// are orders of magnitude, and were not measured: a wait costs far more than on a host, and a byte
/// far less.
const NEAR: LinkCost = LinkCost { latency: 1e-5, overhead: 5e-7, bandwidth: 1e11 };
const MEMORY_BANDWIDTH: f64 = 1e12;

/// The same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) slots: usize,
    /// The largest message of a collective.
    pub(crate) slot_bytes: usize,
    /// Sends go in pieces of this size, and then one that is shorter.
    pub(crate) piece_bytes: usize,
    /// The most rounds that are run as one. A rank in host memory has scratch for only one.
    merged: usize,
    all_have_devices: bool,
}

/// Who is in a communicator.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Company {
    pub(crate) ranks: usize,
    pub(crate) is_on_one_host: bool,
    pub(crate) all_have_devices: bool,
    /// Whether no pair is expected to need the proxy.
    pub(crate) all_share_memory: bool,
}

impl Terms {
    /// `pipe_bytes` is the user's wish.
    pub(crate) fn new(company: Company, pipe_bytes: Option<usize>) -> Self {
        let slots = if company.is_on_one_host { SLOTS_ON_ONE_HOST } else { MOST_SLOTS };
        let wanted = match pipe_bytes {
            Some(bytes) => bytes / slots,
            None if company.all_share_memory => BUDGET / slots / (company.ranks - 1).max(1),
            None => USUAL_SLOT,
        };
        let slot_bytes: usize = 1 << wanted.clamp(SMALLEST_SLOT, LARGEST_SLOT).ilog2();
        let merged = if company.all_have_devices { slot_bytes / SMALLEST_SLOT } else { 1 };
        let (piece_bytes, merged) = (slot_bytes.min(USUAL_SLOT), merged.min(MOST_MERGED));
        Self { slots, slot_bytes, piece_bytes, merged, all_have_devices: company.all_have_devices }
    }

    /// The scratch that one round of any plan fits in.
    pub(crate) fn scratch_bytes(&self) -> usize {
        SCRATCH_LIMIT.max(SCRATCH_LIMIT / ROUNDS_IN_FLIGHT * self.merged)
    }

    /// `rank`'s plan, by the first algorithm in the usual order of choice whose messages fit in the
    /// pipes. Its chunk is as large as a slot allows.
    pub(crate) fn plan(
        &self,
        call: &Call<'_>,
        (chooser, facts): (&Chooser, &Facts<'_>),
        rank: usize,
    ) -> Result<(Choice, Plan), String> {
        let mut facts = *facts;
        if self.all_have_devices {
            (facts.near, facts.memory_bandwidth, facts.crowding) = (NEAR, MEMORY_BANDWIDTH, 1.0);
        }
        let facts = &facts;
        let fitted = |choice| self.fit(call, (chooser, facts), rank, choice).transpose();
        if let Some(planned) = fitted(chooser.choose(call, facts)?) {
            return planned;
        }
        let mut others = chooser.candidates(call, facts)?;
        others.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        others.into_iter().find_map(fitted).unwrap_or_else(|| {
            Err(format!("no algorithm keeps its messages to {} bytes", self.slot_bytes))
        })
    }

    /// `rank`'s plan by one algorithm, unless that does not fit or is not admitted, on which all
    /// ranks agree.
    pub(crate) fn fit(
        &self,
        call: &Call<'_>,
        (chooser, facts): (&Chooser, &Facts<'_>),
        rank: usize,
        choice: Choice,
    ) -> Result<Option<(Choice, Plan)>, String> {
        let widest = if call.widens() { size_of::<f32>() } else { call.element_size };
        let (fits, shared) = (self.slot_bytes / widest, call.shared());
        let chunk_bytes = chooser.chunk_bytes.unwrap_or(usize::MAX).min(fits * call.element_size);
        // The smaller protocols would have a link copy from a device's memory.
        let choice = Choice { chunk_bytes, protocol: Protocol::SIMPLE, ..choice };
        if !chooser.admits(&choice, call, facts) {
            return Ok(None);
        }
        let mut plan = chooser.plan(&choice, call, facts, rank)?;
        let is_small = call.collective.counts_are_shared()
            && shared.bytes(facts.size()) / call.element_size <= fits;
        if plan.chunk > fits && !is_small {
            return Ok(None);
        }
        if self.is_lopsided(facts) && !call.collective.is_uneven() {
            for other in 0..facts.size() {
                if self.is_too_deep(&chooser.plan(&choice, &shared, facts, other)?) {
                    return Ok(None);
                }
            }
        }
        if plan.rounds() > 1 && chooser.chunk_bytes.is_none() {
            let rounds = (fits / plan.chunk).clamp(1, self.merged);
            merge_rounds(&mut plan, rounds);
        }
        let is_message = |step: &&Step| schedule::remotes(step).next().is_some();
        if plan.steps.iter().filter(is_message).any(|step| step.count.min(plan.chunk) > fits) {
            return Err(format!(
                "algorithm {} sends more than the call has",
                chooser.name(&choice)
            ));
        }
        Ok(Some((choice, plan)))
    }

    /// Whether one host has so many more ranks than another that a rank of the smaller may speak
    /// for more of them than a pipe is deep. Only then are all ranks' plans worth looking at.
    fn is_lopsided(&self, facts: &Facts<'_>) -> bool {
        let mut ranks = vec![0; facts.host_count()];
        facts.hosts().iter().for_each(|&host| ranks[host as usize] += 1);
        ranks.into_iter().any(|ranks: usize| facts.most_per_host() > ranks * self.slots / 2)
    }

    /// Whether a plan has steps that lag, and two rounds of its messages overfill some pipe.
    fn is_too_deep(&self, plan: &Plan) -> bool {
        let mut ways: Vec<_> = schedule::ways(plan).collect();
        ways.sort_unstable();
        plan.steps.iter().any(|step| step.lag > 0)
            && ways.chunk_by(PartialEq::eq).any(|uses| 2 * uses.len() > self.slots)
    }
}

/// Makes each round do the work of `rounds`. Spans of scratch that overlap start at the same
/// element, so moving all apart keeps them as they were to each other.
fn merge_rounds(plan: &mut Plan, rounds: usize) {
    plan.chunk *= rounds;
    plan.scratch *= rounds;
    plan.wide_scratch *= rounds;
    for step in plan.steps.iter_mut() {
        let operands = step.inputs.iter_mut().chain([&mut step.output]);
        operands.filter(|o| o.place == Place::SCRATCH).for_each(|operand| operand.at *= rounds);
    }
}
