//! Runs all ranks' plans on symbols.

use std::{collections::HashMap, ops::Range};

use oxccl_abi::{
    Action, BUFFERED_BYTES, Call, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp, Step,
};

use super::{
    Budget, Flaw, Set,
    expr::{Expr, Exprs},
};
use crate::{Layout, layout::Memory, range_map::RangeMap};

/// What one run of one input takes from the [`Budget`].
const COMPUTE_COST: usize = 64;

/// Consecutive elements that hold `expr` of consecutive input elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) len: usize,
    /// None where nothing was written.
    pub(super) expr: Option<Expr>,
    /// The index, in the inputs, of the first element.
    pub(super) index: usize,
}

/// What memory holds: an expression, and the input index less the position.
type Cell = Option<(Expr, usize)>;

struct Message {
    runs: Vec<Run>,
    /// The size of an element, and of the whole step, which the receiver must expect.
    shape: (usize, usize, usize),
    /// The position of the sending step among those that send to this peer. The receiving step
    /// must have the same among those that receive from that one.
    position: usize,
    /// The step that completes when this is received, unless it was buffered.
    sender: Option<usize>,
    heard: Set,
}

/// The steps that send to one peer, or receive from it.
#[derive(Default)]
struct Channel {
    /// In the plan's order.
    users: Vec<usize>,
    /// The position among them of the one whose message is next.
    turn: usize,
}

struct Rank {
    /// Each memory, once for each round in flight; only scratch uses more than the first.
    memory: [[RangeMap<Cell>; ROUNDS_IN_FLIGHT]; Memory::COUNT],
    /// Rounds that each step has completed.
    done: Vec<usize>,
    /// The ranks known to have entered the call when each step completed.
    heard: Vec<Set>,
    /// By the peer, and whether they send to it.
    channels: HashMap<(usize, bool), Channel>,
}

pub(super) struct Machine<'a> {
    calls: &'a [Call<'a>],
    plans: &'a [Plan],
    layouts: &'a [Layout],
    budget: &'a Budget,
    ranks: Vec<Rank>,
    /// The one message in flight from a rank to another.
    links: HashMap<(usize, usize), Message>,
    pub(super) exprs: Exprs,
}

fn channels_of(step: &Step) -> impl Iterator<Item = (usize, bool)> {
    let receives = step.inputs.iter().filter_map(Operand::peer).map(|peer| (peer, false));
    receives.chain(step.output.peer().map(|peer| (peer, true)))
}

impl<'a> Machine<'a> {
    pub(super) fn new(
        calls: &'a [Call<'a>],
        plans: &'a [Plan],
        layouts: &'a [Layout],
        budget: &'a Budget,
    ) -> Self {
        let rank = |plan: &Plan| {
            let mut channels: HashMap<_, Channel> = HashMap::new();
            for (index, step) in plan.steps.iter().enumerate() {
                channels_of(step)
                    .for_each(|key| channels.entry(key).or_default().users.push(index));
            }
            for Channel { users, turn } in channels.values_mut() {
                *turn = (0..users.len()).min_by_key(|&at| plan.steps[users[at]].lag).unwrap_or(0);
            }
            let (done, heard) = (vec![0; plan.steps.len()], vec![Set::default(); plan.steps.len()]);
            Rank { memory: Default::default(), done, heard, channels }
        };
        let (ranks, links) = (plans.iter().map(rank).collect(), HashMap::new());
        let mut machine =
            Self { calls, plans, layouts, budget, ranks, links, exprs: Exprs::default() };
        for (rank, layout) in layouts.iter().enumerate() {
            let expr = Some(machine.exprs.input(rank));
            let input = Operand { place: Place::INPUT, wide: false, at: 0 };
            machine.write(rank, input, 0, &[Run { len: layout.input_len(), expr, index: 0 }]);
        }
        machine
    }

    pub(super) fn run(&mut self) -> Result<(), Flaw> {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for rank in 0..self.ranks.len() {
                let floor = self.waiting(rank).map(|step| self.time(rank, step)).min();
                let horizon = floor.unwrap_or(0) + ROUNDS_IN_FLIGHT;
                for step in 0..self.plans[rank].steps.len() {
                    if self.is_ready(rank, step, horizon) {
                        self.fire(rank, step).map_err(|what| Flaw::Step { rank, step, what })?;
                        moved = true;
                    }
                }
                self.budget.check()?;
            }
        }
        let stuck = (0..self.ranks.len()).filter_map(|r| Some((r, self.waiting(r).next()?)));
        let stuck: Vec<_> = stuck.take(8).collect();
        match self.links.keys().min() {
            _ if !stuck.is_empty() => Err(Flaw::Deadlock { stuck }),
            Some(&(from, to)) => Err(Flaw::Unreceived { from, to }),
            None => Ok(()),
        }
    }

    pub(super) fn output(&mut self, rank: usize, range: Range<usize>) -> Vec<Run> {
        let output = Operand { place: Place::OUTPUT, wide: false, at: range.start };
        self.read(rank, output, 0, range.len())
    }

    /// The ranks that `rank` knows to have entered the call by the time that it leaves.
    pub(super) fn heard(&self, rank: usize) -> Set {
        let mut all = Set::of(rank);
        self.ranks[rank].heard.iter().for_each(|heard| all.extend(heard));
        all
    }

    fn is_finished(&self, rank: usize, step: usize) -> bool {
        let plan = &self.plans[rank];
        self.ranks[rank].done[step] == plan.rounds_of(plan.steps[step].count)
    }

    fn time(&self, rank: usize, step: usize) -> usize {
        self.ranks[rank].done[step] + self.plans[rank].steps[step].lag
    }

    fn waiting(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.plans[rank].steps.len()).filter(move |&step| !self.is_finished(rank, step))
    }

    fn is_ready(&self, rank: usize, index: usize, horizon: usize) -> bool {
        let (state, step) = (&self.ranks[rank], &self.plans[rank].steps[index]);
        let round = state.done[index];
        self.budget.spend(1 + step.after.len());
        let is_past = |other: usize| self.is_finished(rank, other) || state.done[other] > round;
        let has_turn = |(peer, sends): (usize, bool)| {
            let link = if sends { (rank, peer) } else { (peer, rank) };
            let Channel { users, turn } = &state.channels[&(peer, sends)];
            self.budget.spend(1);
            users[*turn] == index && self.links.contains_key(&link) != sends
        };
        !self.is_finished(rank, index)
            && self.time(rank, index) < horizon
            && step.after.iter().all(|&other| is_past(other))
            && channels_of(step).all(has_turn)
    }

    /// Ends a step's round, and gives each of its channels to the step whose message is next.
    fn complete(&mut self, rank: usize, index: usize) {
        self.ranks[rank].done[index] += 1;
        for key in channels_of(&self.plans[rank].steps[index]) {
            let users = &self.ranks[rank].channels[&key].users;
            self.budget.spend(users.len());
            let pending = (0..users.len()).filter(|&at| !self.is_finished(rank, users[at]));
            if let Some(next) = pending.min_by_key(|&at| self.time(rank, users[at])) {
                self.ranks[rank].channels.entry(key).or_default().turn = next;
            }
        }
    }

    fn fire(&mut self, rank: usize, index: usize) -> Result<(), String> {
        let (call, plan) = (&self.calls[rank], &self.plans[rank]);
        let (step, round) = (&plan.steps[index], self.ranks[rank].done[index]);
        let len = (step.count - round * plan.chunk.min(step.count)).min(plan.chunk);
        let shape = |operand: &Operand| (operand.width(call.element_size), len, step.count);
        let mut heard = Set::of(rank);
        step.after.iter().for_each(|&other| heard.extend(&self.ranks[rank].heard[other]));

        let mut inputs = Vec::new();
        for operand in &step.inputs {
            let Some(peer) = operand.peer() else {
                inputs.push(self.read(rank, *operand, round, len));
                continue;
            };
            let message = self.links.remove(&(peer, rank)).ok_or("has no message to receive")?;
            if message.shape != shape(operand) {
                let text = |(width, len, all)| format!("{len} of {all} {width}-byte elements");
                let (want, got) = (text(shape(operand)), text(message.shape));
                return Err(format!("expects {want} from rank {peer}, which sends {got}"));
            }
            let position = self.ranks[rank].channels[&(peer, false)].turn;
            if message.position != position {
                return Err(format!(
                    "is receive {position} from rank {peer}, but their lags pair it with send {}",
                    message.position
                ));
            }
            if let Some(sender) = message.sender {
                self.complete(peer, sender);
            }
            heard.extend(&message.heard);
            inputs.push(message.runs);
        }
        if inputs.iter().flatten().any(|run| run.expr.is_none()) {
            return Err("reads elements that nothing has written".into());
        }
        let operands = inputs.len();
        let runs = self.compute(rank, step, inputs)?;
        self.budget.spend(COMPUTE_COST * operands * runs.len());

        self.ranks[rank].heard[index] = heard.clone();
        if let Some(peer) = step.output.peer() {
            let shape = shape(&step.output);
            let sender = (shape.0 * len > BUFFERED_BYTES).then_some(index);
            let position = self.ranks[rank].channels[&(peer, true)].turn;
            self.links.insert((rank, peer), Message { runs, shape, position, sender, heard });
            if sender.is_none() {
                self.complete(rank, index);
            }
        } else {
            self.write(rank, step.output, round, &runs);
            self.complete(rank, index);
        }
        Ok(())
    }

    /// Applies a step to the runs of its inputs, cut wherever any of them changes.
    fn compute(
        &mut self,
        rank: usize,
        step: &Step,
        mut inputs: Vec<Vec<Run>>,
    ) -> Result<Vec<Run>, String> {
        let call = &self.calls[rank];
        inputs.iter_mut().for_each(|runs| runs.reverse());
        let mut result = Vec::new();
        while let Some(len) = inputs.iter().filter_map(|runs| Some(runs.last()?.len)).min() {
            let mut heads = Vec::new();
            for runs in &mut inputs {
                let head = runs.pop().ok_or("has inputs of different lengths")?;
                heads.push(head);
                if head.len > len {
                    runs.push(Run { len: head.len - len, index: head.index + len, ..head });
                }
            }
            let index = heads[0].index;
            if let Some(other) = heads.iter().find(|head| head.index != index) {
                return Err(format!("combines input element {index} with {}", other.index));
            }
            let operands: Vec<Expr> = heads.iter().filter_map(|head| head.expr).collect();
            let mut expr = self.exprs.combined(&operands)?;
            if step.action == Action::SCALE {
                expr = self.exprs.scaled(expr, rank)?;
            } else if step.action == Action::FINISH && call.op == ReduceOp::AVERAGE {
                expr = self.exprs.divided(expr)?;
            }
            if call.data_type.is_narrow_float() && !step.output.wide {
                expr = self.exprs.rounded(expr);
            }
            result.push(Run { len, expr: Some(expr), index });
        }
        Ok(result)
    }

    /// The memory of a local operand, and where a round starts in it.
    fn locate(&mut self, rank: usize, at: Operand, round: usize) -> (&mut RangeMap<Cell>, usize) {
        let extent = self.layouts[rank].extent(at, 0, 0).expect("a local operand");
        let copies = &mut self.ranks[rank].memory[extent.memory as usize];
        if extent.memory.is_scratch() {
            (&mut copies[round % ROUNDS_IN_FLIGHT], extent.range.start)
        } else {
            (&mut copies[0], extent.range.start + round * self.plans[rank].chunk)
        }
    }

    fn read(&mut self, rank: usize, operand: Operand, round: usize, len: usize) -> Vec<Run> {
        let (memory, start) = self.locate(rank, operand, round);
        let cells: Vec<_> = memory.runs(start..start + len).map(|(at, cell)| (at, *cell)).collect();
        let ends = cells.iter().skip(1).map(|next| next.0).chain([start + len]);
        let run = |(&(at, cell), end): (&(usize, Cell), usize)| Run {
            len: end - at,
            expr: cell.map(|cell| cell.0),
            index: cell.map_or(0, |cell| at.wrapping_add(cell.1)),
        };
        cells.iter().zip(ends).map(run).collect()
    }

    fn write(&mut self, rank: usize, operand: Operand, round: usize, runs: &[Run]) {
        let (memory, mut at) = self.locate(rank, operand, round);
        for run in runs {
            memory.set(at..at + run.len, run.expr.map(|expr| (expr, run.index.wrapping_sub(at))));
            at += run.len;
        }
    }
}
