//! Runs all ranks' plans on symbols, in the order that the [`Scheduler`] allows.

use std::ops::Range;

use oxccl_abi::{Action, Call, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp, Step};
use oxccl_plan::{Layout, Memory, RangeMap};

use super::{
    Budget, Flaw, Set,
    expr::{Expr, Exprs},
    scheduler::Scheduler,
};
use crate::{Channel, Devices};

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
    heard: Set,
}

struct Rank {
    /// Each memory, once for each round in flight; only scratch uses more than the first.
    memory: [[RangeMap<Cell>; ROUNDS_IN_FLIGHT]; Memory::COUNT],
    /// The ranks known to have entered the call when each step completed.
    heard: Vec<Set>,
}

pub(super) struct Machine<'a> {
    calls: &'a [Call<'a>],
    plans: &'a [Plan],
    layouts: &'a [Layout],
    budget: &'a Budget,
    ranks: Vec<Rank>,
    scheduler: Scheduler<'a, Message>,
    pub(super) exprs: Exprs,
}

impl<'a> Machine<'a> {
    pub(super) fn new(
        calls: &'a [Call<'a>],
        plans: &'a [Plan],
        layouts: &'a [Layout],
        devices: Option<&Devices>,
        budget: &'a Budget,
    ) -> Self {
        let rank = |plan: &Plan| Rank {
            memory: Default::default(),
            heard: vec![Set::default(); plan.steps.len()],
        };
        let ranks = plans.iter().map(rank).collect();
        let scheduler = Scheduler::new(plans, devices, budget);
        let mut machine =
            Self { calls, plans, layouts, budget, ranks, scheduler, exprs: Exprs::default() };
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
                let mut pass = self.scheduler.begin_pass(rank);
                while let Some(step) = self.scheduler.next_step(&mut pass) {
                    self.fire(rank, step).map_err(|what| Flaw::Step { rank, step, what })?;
                    self.budget.check()?;
                    moved = true;
                }
                self.budget.check()?;
            }
        }
        self.scheduler.check_ended()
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

    fn fire(&mut self, rank: usize, index: usize) -> Result<(), String> {
        let (call, plan) = (&self.calls[rank], &self.plans[rank]);
        let (step, round) = (&plan.steps[index], self.scheduler.round(rank, index));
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
            let position = self.scheduler.turn(rank, Channel { peer, sends: false });
            let message = self.scheduler.receive(rank, peer);
            if message.shape != shape(operand) {
                let text = |(width, len, all)| format!("{len} of {all} {width}-byte elements");
                let (want, got) = (text(shape(operand)), text(message.shape));
                return Err(format!("expects {want} from rank {peer}, which sends {got}"));
            }
            if message.position != position {
                return Err(format!(
                    "is receive {position} from rank {peer}, but their lags pair it with send {}",
                    message.position
                ));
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
            let position = self.scheduler.turn(rank, Channel { peer, sends: true });
            let message = Message { runs, shape, position, heard };
            self.scheduler.send(rank, index, peer, message, shape.0 * len);
        } else {
            self.write(rank, step.output, round, &runs);
            self.scheduler.complete(rank, index);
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
            (&mut copies[round % self.scheduler.rounds_in_flight(rank)], extent.range.start)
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
