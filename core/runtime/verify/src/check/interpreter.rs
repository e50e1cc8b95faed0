//! Runs all ranks' plans on symbolic values, in an order that the [`Scheduler`] allows.

use std::ops::Range;

use oxccl_abi::{Action, Call, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp, Step};
use oxccl_plan::{Layout, Memory, RangeMap};

use super::{
    BitSet, CheckError, WorkBudget,
    expr::{Expr, ExprTable},
    scheduler::Scheduler,
};
use crate::{DeviceLayout, Direction};

/// The [`WorkBudget`] cost of computing one run of elements of one input.
const COMPUTE_COST: usize = 64;

/// Consecutive elements that each hold `expr`, applied to consecutive input elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct ElementRun {
    pub(super) len: usize,
    /// `None` if the elements were never written.
    pub(super) expr: Option<Expr>,
    /// The input index of the first element.
    pub(super) index: usize,
}

/// The contents of a memory range: an expression, and the input index minus the position.
type Cell = Option<(Expr, usize)>;

struct SymbolicMessage {
    runs: Vec<ElementRun>,
    /// The element size, the message's element count and the step's element count. The receiver
    /// must expect the same three values.
    shape: (usize, usize, usize),
    /// The sending step's position among the steps that send to this peer. The receiving step must
    /// have the same position among the steps that receive from the sender.
    position: usize,
    /// The ranks that the sender knew to have entered the call.
    entered: BitSet,
}

struct SymbolicRank {
    /// Each kind of memory, with a copy for each round in flight. Only scratch uses more than one
    /// copy.
    memory: [[RangeMap<Cell>; ROUNDS_IN_FLIGHT]; Memory::COUNT],
    /// For each step, the ranks known to have entered the call when the step completed.
    entered: Vec<BitSet>,
}

pub(super) struct Interpreter<'a> {
    calls: &'a [Call<'a>],
    plans: &'a [Plan],
    layouts: &'a [Layout],
    budget: &'a WorkBudget,
    ranks: Vec<SymbolicRank>,
    scheduler: Scheduler<'a, SymbolicMessage>,
    pub(super) exprs: ExprTable,
}

impl<'a> Interpreter<'a> {
    pub(super) fn new(
        calls: &'a [Call<'a>],
        plans: &'a [Plan],
        layouts: &'a [Layout],
        devices: Option<&DeviceLayout>,
        budget: &'a WorkBudget,
    ) -> Self {
        let rank = |plan: &Plan| SymbolicRank {
            memory: Default::default(),
            entered: vec![BitSet::default(); plan.steps.len()],
        };
        let ranks = plans.iter().map(rank).collect();
        let scheduler = Scheduler::new(plans, devices, budget);
        let mut interpreter =
            Self { calls, plans, layouts, budget, ranks, scheduler, exprs: ExprTable::default() };
        for (rank, layout) in layouts.iter().enumerate() {
            let expr = Some(interpreter.exprs.input(rank));
            let input = Operand { place: Place::INPUT, wide: false, at: 0 };
            interpreter.write(
                rank,
                input,
                0,
                &[ElementRun { len: layout.input_len(), expr, index: 0 }],
            );
        }
        interpreter
    }

    pub(super) fn run(&mut self) -> Result<(), CheckError> {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for rank in 0..self.ranks.len() {
                let mut scan = self.scheduler.begin_scan(rank);
                while let Some(step) = self.scheduler.next_step(&mut scan) {
                    self.execute(rank, step).map_err(|what| CheckError::Step {
                        rank,
                        step,
                        what,
                    })?;
                    self.budget.check()?;
                    moved = true;
                }
                self.budget.check()?;
            }
        }
        self.scheduler.check_ended()
    }

    pub(super) fn output(&mut self, rank: usize, range: Range<usize>) -> Vec<ElementRun> {
        let output = Operand { place: Place::OUTPUT, wide: false, at: range.start };
        self.read(rank, output, 0, range.len())
    }

    /// The ranks that `rank` knows to have entered the call by the time it leaves.
    pub(super) fn entered(&self, rank: usize) -> BitSet {
        let mut all = BitSet::of(rank);
        self.ranks[rank].entered.iter().for_each(|entered| all.extend(entered));
        all
    }

    /// Executes the next round of a step that the scheduler found ready.
    fn execute(&mut self, rank: usize, index: usize) -> Result<(), String> {
        let call = &self.calls[rank];
        let plan = &self.plans[rank];
        let step = &plan.steps[index];
        let round = self.scheduler.round(rank, index);
        let len = (step.count - round * plan.chunk.min(step.count)).min(plan.chunk);
        let shape = |operand: &Operand| (operand.width(call.element_size), len, step.count);
        let mut entered = BitSet::of(rank);
        step.after.iter().for_each(|&other| entered.extend(&self.ranks[rank].entered[other]));

        // Read the local inputs, and receive the others. A message must match the step exactly.
        let mut inputs = Vec::new();
        for operand in &step.inputs {
            let Some(peer) = operand.peer() else {
                inputs.push(self.read(rank, *operand, round, len));
                continue;
            };
            let position = self.scheduler.turn(rank, Direction { peer, sends: false });
            let message = self.scheduler.receive(rank, peer);
            if message.shape != shape(operand) {
                let text = |(width, len, all)| format!("{len} of {all} {width}-byte elements");
                let want = text(shape(operand));
                let got = text(message.shape);
                return Err(format!("expects {want} from rank {peer}, which sends {got}"));
            }
            if message.position != position {
                return Err(format!(
                    "is receive {position} from rank {peer}, but their lags pair it with send {}",
                    message.position
                ));
            }
            entered.extend(&message.entered);
            inputs.push(message.runs);
        }
        if inputs.iter().flatten().any(|run| run.expr.is_none()) {
            return Err("reads elements that nothing has written".into());
        }
        let operands = inputs.len();
        let runs = self.compute(rank, step, inputs)?;
        self.budget.spend(COMPUTE_COST * operands * runs.len());

        // Write the result locally or send it. A send may complete only when it is received.
        self.ranks[rank].entered[index] = entered.clone();
        if let Some(peer) = step.output.peer() {
            let shape = shape(&step.output);
            let position = self.scheduler.turn(rank, Direction { peer, sends: true });
            let message = SymbolicMessage { runs, shape, position, entered };
            self.scheduler.send(rank, index, peer, message, shape.0 * len);
        } else {
            self.write(rank, step.output, round, &runs);
            self.scheduler.complete(rank, index);
        }
        Ok(())
    }

    /// Applies a step to its inputs. The result is split wherever any input starts a new run.
    fn compute(
        &mut self,
        rank: usize,
        step: &Step,
        mut inputs: Vec<Vec<ElementRun>>,
    ) -> Result<Vec<ElementRun>, String> {
        let call = &self.calls[rank];
        inputs.iter_mut().for_each(|runs| runs.reverse());
        let mut result = Vec::new();
        while let Some(len) = inputs.iter().filter_map(|runs| Some(runs.last()?.len)).min() {
            let mut heads = Vec::new();
            for runs in &mut inputs {
                let head = runs.pop().ok_or("has inputs of different lengths")?;
                heads.push(head);
                if head.len > len {
                    runs.push(ElementRun { len: head.len - len, index: head.index + len, ..head });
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
            result.push(ElementRun { len, expr: Some(expr), index });
        }
        Ok(result)
    }

    /// Returns the memory of a local operand, and the offset at which `round` starts.
    fn locate(&mut self, rank: usize, at: Operand, round: usize) -> (&mut RangeMap<Cell>, usize) {
        let extent = self.layouts[rank].extent(at, 0, 0).expect("a local operand");
        let copies = &mut self.ranks[rank].memory[extent.memory as usize];
        if extent.memory.is_scratch() {
            (&mut copies[round % self.scheduler.rounds_in_flight(rank)], extent.range.start)
        } else {
            (&mut copies[0], extent.range.start + round * self.plans[rank].chunk)
        }
    }

    fn read(&mut self, rank: usize, operand: Operand, round: usize, len: usize) -> Vec<ElementRun> {
        let (memory, start) = self.locate(rank, operand, round);
        let cells: Vec<_> = memory.runs(start..start + len).map(|(at, cell)| (at, *cell)).collect();
        let ends = cells.iter().skip(1).map(|next| next.0).chain([start + len]);
        let run = |(&(at, cell), end): (&(usize, Cell), usize)| ElementRun {
            len: end - at,
            expr: cell.map(|cell| cell.0),
            index: cell.map_or(0, |cell| at.wrapping_add(cell.1)),
        };
        cells.iter().zip(ends).map(run).collect()
    }

    fn write(&mut self, rank: usize, operand: Operand, round: usize, runs: &[ElementRun]) {
        let (memory, mut at) = self.locate(rank, operand, round);
        for run in runs {
            memory.set(at..at + run.len, run.expr.map(|expr| (expr, run.index.wrapping_sub(at))));
            at += run.len;
        }
    }
}
