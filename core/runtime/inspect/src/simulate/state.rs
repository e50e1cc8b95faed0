//! The plans of all ranks, packed into a few flat tables.

use std::{collections::HashSet, hash::Hash, ops::Range};

use oxccl_abi::{Action, BUFFERED_BYTES, Call, Facts, LinkCost, Operand, Plan, Step};

use super::SimulationError;

/// An index into a table. The budget keeps every table small enough for 32 bits.
pub(super) type Id = u32;

pub(super) fn span(range: &Range<Id>) -> Range<usize> {
    range.start as usize..range.end as usize
}

#[derive(Default)]
pub(super) struct SimState {
    pub(super) ranks: Vec<SimRank>,
    pub(super) tasks: Vec<Task>,
    pub(super) link_ends: Vec<LinkEnd>,
    /// Storage for the lists that tasks and link ends point into.
    pub(super) lists: Vec<Id>,
    /// For each time of each rank, the number of rounds that have not completed.
    pub(super) pending: Vec<u32>,
}

pub(super) struct SimRank {
    pub(super) tasks: Range<Id>,
    /// The rank's link ends, sorted by peer, with receiving before sending.
    link_ends: Range<Id>,
    /// The rank's range of `pending`, starting at its oldest incomplete time.
    pub(super) times: Range<Id>,
    pub(super) chunk: usize,
    /// When the processor will finish the work that is queued.
    pub(super) free_at: f64,
}

/// A step and its progress.
pub(super) struct Task {
    pub(super) rank: Id,
    pub(super) count: usize,
    pub(super) rounds: u32,
    /// The index in `pending` of the first round.
    pub(super) first_time: Id,
    /// The boundaries of three consecutive lists: the tasks that this task waits for, its link
    /// ends, and the tasks that wait for this task.
    bounds: [Id; 4],
    /// Processor seconds per round, and per element in a round.
    pub(super) overhead: f32,
    pub(super) per_element: f32,
    /// The size of a sent element, or 0 if the task is not a send.
    pub(super) sent_width: u32,
    /// The numbers of rounds started, processed and completed.
    pub(super) started: u32,
    pub(super) worked: u32,
    pub(super) done: u32,
    /// How many entries of the first two lists are known to allow the next round.
    pub(super) cleared: u32,
}

impl Task {
    pub(super) fn after(&self) -> Range<usize> {
        span(&(self.bounds[0]..self.bounds[1]))
    }

    pub(super) fn link_ends(&self) -> Range<usize> {
        span(&(self.bounds[1]..self.bounds[2]))
    }

    pub(super) fn before(&self) -> Range<usize> {
        span(&(self.bounds[2]..self.bounds[3]))
    }
}

/// One end of one direction of a link.
pub(super) struct LinkEnd {
    pub(super) peer: Id,
    sends: bool,
    /// The other end.
    pub(super) remote_end: Id,
    /// The task that owns each message, in order.
    pub(super) message_tasks: Range<Id>,
    /// The number of messages sent or received. At a receiving end, `arrived` counts arrivals.
    pub(super) passed: u32,
    pub(super) arrived: u32,
    /// At a sending end, whether the send of the oldest message in flight is already complete.
    pub(super) buffered: bool,
}

/// The range of times in which a plan has work.
pub(super) fn times(plan: &Plan) -> Range<usize> {
    let end = |step: &Step| step.lag.saturating_add(plan.rounds_of(step.count));
    let first = plan.steps.iter().map(|step| step.lag).min();
    first.unwrap_or(0)..plan.steps.iter().map(end).max().unwrap_or(0)
}

/// The costs of a simulated job.
#[derive(Clone, Copy)]
pub(super) struct Machine<'a> {
    pub(super) facts: &'a Facts<'a>,
    /// The same ranks with each domain as a host, if hosts have several domains.
    pub(super) domains: Option<&'a Facts<'a>>,
}

impl Machine<'_> {
    /// The cost of the link between two ranks, and whether the link is within a host.
    pub(super) fn link(self, a: usize, b: usize) -> (LinkCost, bool) {
        let inside =
            |level: &Facts<'_>| (level.hosts()[a] == level.hosts()[b]).then_some(level.near);
        let near = self.domains.and_then(inside).or(inside(self.facts));
        (near.unwrap_or(self.facts.far), near.is_some())
    }
}

fn remotes(step: &Step) -> impl Iterator<Item = (&Operand, bool)> {
    let all = step.inputs.iter().map(|input| (input, false)).chain([(&step.output, true)]);
    all.filter(|(operand, _)| operand.peer().is_some())
}

/// The processor seconds that `rank` spends per round of a step, and per element in a round.
fn round_cost(step: &Step, rank: usize, call: &Call<'_>, machine: Machine<'_>) -> (f64, f64) {
    let width = |operand: &Operand| operand.width(call.element_size) as f64;
    let mut overhead = 0.0;
    let mut per_element = 0.0;
    for (operand, _) in remotes(step) {
        let (cost, is_near) = machine.link(rank, operand.at);
        overhead += cost.overhead;
        per_element += if is_near { width(operand) / cost.bandwidth / 2.0 } else { 0.0 };
    }
    if step.action != Action::COPY || remotes(step).next().is_none() {
        let touched = step.inputs.iter().skip(usize::from(step.inputs.len() > 1));
        per_element += touched.map(width).sum::<f64>() / machine.facts.memory_bandwidth;
    }
    (overhead * machine.facts.crowding, per_element * machine.facts.crowding)
}

/// For a large send through shared memory, a value that is equal in all the sends of the same
/// bytes. Only the first of those sends copies the bytes.
fn multicast_of<'a>(
    step: &'a Step,
    rank: usize,
    call: &Call<'_>,
    machine: Machine<'_>,
) -> Option<impl Eq + Hash + use<'a>> {
    let is_in_memory = machine.facts.shared_memory && machine.link(rank, step.output.peer()?).1;
    let from = step.inputs[0];
    let is_large = step.count * from.width(call.element_size) > BUFFERED_BYTES;
    (is_in_memory && is_large)
        .then(|| (from.place.code(), from.wide, from.at, step.count, step.after.as_slice()))
}

impl SimState {
    /// Adds the plan of the next rank.
    pub(super) fn add(&mut self, plan: &Plan, call: &Call<'_>, machine: Machine<'_>) {
        let rank = self.ranks.len();
        let first_task = self.tasks.len() as Id;
        let link_ends = self.add_link_ends(plan, first_task);
        let times = times(plan);
        let first_time = self.pending.len();
        self.pending.resize(first_time + times.len(), 0);
        let mut edges = Vec::new();
        for (index, step) in plan.steps.iter().enumerate() {
            edges.extend(step.after.iter().map(|&earlier| (earlier, first_task + index as Id)));
        }
        edges.sort_unstable();
        let mut edges = edges.into_iter().peekable();
        let mut multicasts = HashSet::new();

        for (index, step) in plan.steps.iter().enumerate() {
            let mut bounds = [self.lists.len() as Id; 4];
            self.lists.extend(step.after.iter().map(|&earlier| first_task + earlier as Id));
            bounds[1] = self.lists.len() as Id;
            for (operand, sends) in remotes(step) {
                self.lists.extend(self.find(&link_ends, operand.at as Id, sends));
            }
            bounds[2] = self.lists.len() as Id;
            while let Some((_, later)) = edges.next_if(|edge| edge.0 == index) {
                self.lists.push(later);
            }
            bounds[3] = self.lists.len() as Id;

            let rounds = plan.rounds_of(step.count);
            let time = first_time + (step.lag - times.start);
            self.pending[time..time + rounds].iter_mut().for_each(|pending| *pending += 1);
            let (overhead, mut per_element) = round_cost(step, rank, call, machine);
            if multicast_of(step, rank, call, machine).is_some_and(|it| !multicasts.insert(it)) {
                per_element = 0.0;
            }
            let sent_width = step.output.peer().map_or(0, |_| step.output.width(call.element_size));
            self.tasks.push(Task {
                rank: rank as Id,
                count: step.count,
                rounds: rounds as u32,
                first_time: time as Id,
                bounds,
                overhead: overhead as f32,
                per_element: per_element as f32,
                sent_width: sent_width as u32,
                started: 0,
                worked: 0,
                done: 0,
                cleared: 0,
            });
        }
        self.ranks.push(SimRank {
            tasks: first_task..self.tasks.len() as Id,
            link_ends,
            times: first_time as Id..self.pending.len() as Id,
            chunk: plan.chunk,
            free_at: 0.0,
        });
    }

    fn add_link_ends(&mut self, plan: &Plan, first_task: Id) -> Range<Id> {
        let mut messages = Vec::new();
        for (step, task) in plan.steps.iter().zip(first_task..) {
            for (operand, sends) in remotes(step) {
                let message = |round| ((operand.at as Id, sends), step.lag + round, task);
                messages.extend((0..plan.rounds_of(step.count)).map(message));
            }
        }
        messages.sort_unstable();
        let first = self.link_ends.len() as Id;
        for messages in messages.chunk_by(|a, b| a.0 == b.0) {
            let (peer, sends) = messages[0].0;
            let start = self.lists.len() as Id;
            self.lists.extend(messages.iter().map(|message| message.2));
            let message_tasks = start..self.lists.len() as Id;
            let remote_end = 0;
            let passed = 0;
            let arrived = 0;
            let buffered = false;
            self.link_ends.push(LinkEnd {
                peer,
                sends,
                remote_end,
                message_tasks,
                passed,
                arrived,
                buffered,
            });
        }
        first..self.link_ends.len() as Id
    }

    fn find(&self, among: &Range<Id>, peer: Id, sends: bool) -> Option<Id> {
        let key = |link_end: &LinkEnd| (link_end.peer, link_end.sends);
        let found = self.link_ends[span(among)].binary_search_by_key(&(peer, sends), key);
        found.ok().map(|index| among.start + index as Id)
    }

    /// Pairs each link end with the peer's end. Call this after all ranks have been added.
    pub(super) fn pair_link_ends(&mut self) -> Result<(), SimulationError> {
        for (rank, state) in self.ranks.iter().enumerate() {
            for index in span(&state.link_ends) {
                let LinkEnd { peer, sends, ref message_tasks, .. } = self.link_ends[index];
                let remote_end =
                    self.find(&self.ranks[peer as usize].link_ends, rank as Id, !sends);
                let fits = |&remote_end: &Id| {
                    self.link_ends[remote_end as usize].message_tasks.len() == message_tasks.len()
                };
                let (from, to) = if sends { (rank, peer as usize) } else { (peer as usize, rank) };
                let remote_end =
                    remote_end.filter(fits).ok_or(SimulationError::Unmatched { from, to })?;
                self.link_ends[index].remote_end = remote_end;
            }
        }
        Ok(())
    }

    /// The task that owns message number `message` of a link end, if there is such a message.
    pub(super) fn task_of_message(&self, link_end: Id, message: u32) -> Option<Id> {
        self.lists[span(&self.link_ends[link_end as usize].message_tasks)]
            .get(message as usize)
            .copied()
    }
}
