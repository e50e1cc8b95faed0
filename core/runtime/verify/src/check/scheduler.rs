//! The rules for when a step may run, on the host and on a device.
//!
//! | Rank | Order of steps | Messages sent but not yet received |
//! |---|---|---|
//! | On the host | Any order that the dependencies allow, within [`ROUNDS_IN_FLIGHT`] | One, to another host rank. The send completes early only if it is [buffered](BUFFERED_BYTES) |
//! | On a device | [Serial](bursts) | As many as a FIFO has slots, to or from any rank |

use std::collections::{HashMap, VecDeque};

use oxccl_abi::{BUFFERED_BYTES, Plan, ROUNDS_IN_FLIGHT};

use super::{BlockedRank, CheckError, WorkBudget};
use crate::{DeviceLayout, Direction, StepRound, bursts, messages};

/// The most ranks that a deadlock report lists.
const MAX_BLOCKED_SHOWN: usize = 8;

/// The steps that send to one peer, or receive from one peer.
#[derive(Default)]
struct ChannelSteps {
    /// In the plan's order.
    steps: Vec<usize>,
    /// The index in `steps` of the step whose message is next.
    turn: usize,
}

struct RankProgress {
    /// Rounds that each step has completed.
    done: Vec<usize>,
    directions: HashMap<Direction, ChannelSteps>,
    /// For a rank on a device, the bursts that it has not begun.
    bursts: Option<VecDeque<Vec<StepRound>>>,
}

struct QueuedMessage<M> {
    message: M,
    /// The step that completes when the message is received, or `None` if the send was buffered.
    sender: Option<usize>,
}

/// One scan of a rank's steps for those that are ready.
pub(super) struct ReadyScan {
    rank: usize,
    /// On the host: the next step to examine, and the first time beyond the window of rounds.
    step: usize,
    window_end: usize,
    /// On a device: the rest of the current burst.
    burst: std::vec::IntoIter<StepRound>,
}

/// The progress of each rank, and the messages of type `M` that are in flight.
pub(super) struct Scheduler<'a, M> {
    plans: &'a [Plan],
    budget: &'a WorkBudget,
    ranks: Vec<RankProgress>,
    /// The number of slots in a FIFO.
    slots: usize,
    /// Messages in flight, by sender and receiver.
    links: HashMap<(usize, usize), VecDeque<QueuedMessage<M>>>,
}

impl<'a, M> Scheduler<'a, M> {
    pub(super) fn new(
        plans: &'a [Plan],
        devices: Option<&DeviceLayout>,
        budget: &'a WorkBudget,
    ) -> Self {
        let rank = |(rank, plan): (usize, &Plan)| {
            let mut directions: HashMap<Direction, ChannelSteps> = HashMap::new();
            for (index, step) in plan.steps.iter().enumerate() {
                messages(step).for_each(|it| directions.entry(it.0).or_default().steps.push(index));
            }
            for ChannelSteps { steps, turn } in directions.values_mut() {
                *turn = (0..steps.len()).min_by_key(|&at| plan.steps[steps[at]].lag).unwrap_or(0);
            }
            let is_on_device = devices.is_some_and(|devices| devices.on_device()[rank]);
            let bursts = is_on_device.then(|| bursts(plan).into());
            RankProgress { done: vec![0; plan.steps.len()], directions, bursts }
        };
        let ranks = plans.iter().enumerate().map(rank).collect();
        let slots = devices.map_or(0, DeviceLayout::slots);
        Self { plans, budget, ranks, slots, links: HashMap::new() }
    }

    /// The number of copies of its scratch that `rank` has.
    pub(super) fn rounds_in_flight(&self, rank: usize) -> usize {
        if self.is_on_device(rank) { 1 } else { ROUNDS_IN_FLIGHT }
    }

    /// The round that a step runs next.
    pub(super) fn round(&self, rank: usize, step: usize) -> usize {
        self.ranks[rank].done[step]
    }

    /// The index, among the steps that use `direction`, of the step whose message is next.
    pub(super) fn turn(&self, rank: usize, direction: Direction) -> usize {
        self.ranks[rank].directions[&direction].turn
    }

    pub(super) fn begin_scan(&self, rank: usize) -> ReadyScan {
        let mut scan = ReadyScan { rank, step: 0, window_end: 0, burst: Vec::new().into_iter() };
        if !self.is_on_device(rank) {
            let floor = self.unfinished(rank).map(|step| self.time(rank, step)).min();
            scan.window_end = floor.unwrap_or(0) + ROUNDS_IN_FLIGHT;
        }
        scan
    }

    /// Returns the next ready step. The caller must run the step before calling again.
    pub(super) fn next_step(&mut self, scan: &mut ReadyScan) -> Option<usize> {
        let rank = scan.rank;
        if !self.is_on_device(rank) {
            let mut steps = scan.step..self.plans[rank].steps.len();
            let ready = steps.find(|&step| self.is_ready_on_host(rank, step, scan.window_end))?;
            scan.step = ready + 1;
            return Some(ready);
        }
        if scan.burst.len() == 0 && self.blocked_fifo(rank).is_none() {
            scan.burst = self.ranks[rank].bursts.as_mut()?.pop_front()?.into_iter();
        }
        scan.burst.next().map(|next| next.step)
    }

    /// Sends a step's message of `bytes` bytes, and completes the step if the link buffers it.
    pub(super) fn send(&mut self, rank: usize, step: usize, peer: usize, message: M, bytes: usize) {
        let is_buffered = self.has_fifo(rank, peer) || bytes <= BUFFERED_BYTES;
        let sender = (!is_buffered).then_some(step);
        self.links.entry((rank, peer)).or_default().push_back(QueuedMessage { message, sender });
        if is_buffered {
            self.complete(rank, step);
        }
    }

    /// Takes the next message from `peer`. The receiving step must be ready.
    pub(super) fn receive(&mut self, rank: usize, peer: usize) -> M {
        let next = self.links.get_mut(&(peer, rank)).and_then(VecDeque::pop_front);
        let QueuedMessage { message, sender } =
            next.expect("a step runs only once its messages are there");
        if let Some(sender) = sender {
            self.complete(peer, sender);
        }
        message
    }

    /// Completes a step's round, and passes each of its directions to the step whose message is
    /// next.
    pub(super) fn complete(&mut self, rank: usize, step: usize) {
        self.ranks[rank].done[step] += 1;
        for (direction, _) in messages(&self.plans[rank].steps[step]) {
            let channel_steps = &self.ranks[rank].directions[&direction].steps;
            self.budget.spend(channel_steps.len());
            let pending =
                (0..channel_steps.len()).filter(|&at| !self.is_finished(rank, channel_steps[at]));
            if let Some(next) = pending.min_by_key(|&at| self.time(rank, channel_steps[at])) {
                self.ranks[rank].directions.entry(direction).or_default().turn = next;
            }
        }
    }

    /// Call this when no step is ready. Fails unless every step ran and every message was received.
    pub(super) fn check_ended(&self) -> Result<(), CheckError> {
        let blocked_at = |rank| match self.blocked_fifo(rank) {
            Some((step, fifo)) => Some(BlockedRank { rank, step, fifo: Some(fifo) }),
            None => Some(BlockedRank { rank, step: self.unfinished(rank).next()?, fifo: None }),
        };
        let blocked =
            Vec::from_iter((0..self.ranks.len()).filter_map(blocked_at).take(MAX_BLOCKED_SHOWN));
        let unreceived = self.links.iter().filter(|link| !link.1.is_empty()).map(|link| *link.0);
        match unreceived.min() {
            _ if !blocked.is_empty() => Err(CheckError::Deadlock { blocked }),
            Some((from, to)) => Err(CheckError::Unreceived { from, to }),
            None => Ok(()),
        }
    }

    fn is_on_device(&self, rank: usize) -> bool {
        self.ranks[rank].bursts.is_some()
    }

    fn has_fifo(&self, rank: usize, peer: usize) -> bool {
        self.is_on_device(rank) || self.is_on_device(peer)
    }

    fn is_finished(&self, rank: usize, step: usize) -> bool {
        let plan = &self.plans[rank];
        self.round(rank, step) == plan.rounds_of(plan.steps[step].count)
    }

    fn time(&self, rank: usize, step: usize) -> usize {
        self.round(rank, step) + self.plans[rank].steps[step].lag
    }

    fn unfinished(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.plans[rank].steps.len()).filter(move |&step| !self.is_finished(rank, step))
    }

    /// Whether `rank` can receive a message from the peer, or has room to send one.
    fn is_open(&self, rank: usize, Direction { peer, sends }: Direction) -> bool {
        self.budget.spend(1);
        let held = |link| self.links.get(&link).map_or(0, VecDeque::len);
        if sends {
            held((rank, peer)) < if self.has_fifo(rank, peer) { self.slots } else { 1 }
        } else {
            held((peer, rank)) > 0
        }
    }

    fn is_ready_on_host(&self, rank: usize, index: usize, window_end: usize) -> bool {
        let step = &self.plans[rank].steps[index];
        self.budget.spend(1 + step.after.len());
        let is_past = |other: usize| {
            self.is_finished(rank, other) || self.round(rank, other) > self.round(rank, index)
        };
        let has_turn = |direction: Direction| {
            let ChannelSteps { steps, turn } = &self.ranks[rank].directions[&direction];
            steps[*turn] == index && self.is_open(rank, direction)
        };
        !self.is_finished(rank, index)
            && self.time(rank, index) < window_end
            && step.after.iter().all(|&other| is_past(other))
            && messages(step).all(|message| has_turn(message.0))
    }

    /// For a rank on a device, the first step and FIFO that block the next burst. Serial order
    /// satisfies every dependency of a valid plan, so only a FIFO can block a burst.
    fn blocked_fifo(&self, rank: usize) -> Option<(usize, Direction)> {
        let burst = self.ranks[rank].bursts.as_ref()?.front()?;
        burst.iter().find_map(|&StepRound { step, .. }| {
            let mut directions = messages(&self.plans[rank].steps[step]).map(|message| message.0);
            Some((step, directions.find(|&direction| !self.is_open(rank, direction))?))
        })
    }
}
