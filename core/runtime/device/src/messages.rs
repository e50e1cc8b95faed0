//! The messages of a plan: their FIFOs, their stamps, and the proxy's part in them.

use std::{collections::BTreeMap, mem};

use oxccl_abi::{Call, DEVICE_SLICES, DEVICE_TILE_BYTES, Operand, Plan, Step};
use oxccl_link::LinkClass;
use oxccl_verify::{Direction, StepRound, bursts, messages};

use crate::{
    call_table::{ProxyArgs, ProxyMsg, ProxyMsgKind},
    fifo::{Fifo, FifoKey},
    flag::stamp_of,
};

/// One message of a step in each round.
#[derive(Clone, Copy)]
pub(crate) struct StepMsg {
    /// A position in [`PlanMessages::fifos`].
    pub(crate) fifo: usize,
    /// The step's position among those that use the FIFO.
    position: usize,
    is_wide: bool,
}

impl StepMsg {
    /// What is added to the step's stamp. It is even, so the sum is still odd. The position stops a
    /// wrong lag from bringing a message to another step.
    pub(crate) fn salt(self) -> u16 {
        (self.position << 2 | usize::from(self.is_wide) << 1) as u16
    }
}

/// The messages of one step, in the order of its operands.
pub(crate) struct StepMessages {
    /// A hash of the call and of the step's size, which checks uneven counts too.
    pub(crate) stamp: u64,
    pub(crate) each: Vec<StepMsg>,
}

impl StepMessages {
    pub(crate) fn stamp_of(&self, message: StepMsg) -> u64 {
        self.stamp.wrapping_add(message.salt().into())
    }
}

pub(crate) struct PlanMessages {
    pub(crate) fifos: Vec<Fifo>,
    pub(crate) of_steps: Vec<StepMessages>,
}

/// The FIFOs that a plan uses.
pub(crate) fn fifo_keys(plan: &Plan) -> impl Iterator<Item = FifoKey> {
    plan.steps.iter().flat_map(remotes).map(|remote| remote.0)
}

/// The messages of a step, with the operands that they are.
fn remotes(step: &Step) -> impl Iterator<Item = (FifoKey, &Operand)> {
    let key = |Direction { peer, sends }| FifoKey { peer, class: LinkClass::Collective, sends };
    messages(step).map(move |(channel, operand)| (key(channel), operand))
}

/// The elements that a step handles in one round.
pub(crate) fn round_len(plan: &Plan, StepRound { step, round }: StepRound) -> usize {
    (plan.steps[step].count - round.wrapping_mul(plan.chunk)).min(plan.chunk)
}

/// The slices of a round whose narrow operands have `bytes`.
pub(crate) fn slices(bytes: usize) -> usize {
    bytes.div_ceil(DEVICE_TILE_BYTES).clamp(1, DEVICE_SLICES)
}

impl PlanMessages {
    /// `signature` is that of the call, and `fifos` must have all of the plan's [`fifo_keys`].
    pub(crate) fn new(
        plan: &Plan,
        call: &Call<'_>,
        signature: u64,
        fifos: &BTreeMap<FifoKey, Fifo>,
    ) -> Self {
        let mut used = BTreeMap::new();
        let messages_of = |step: &Step| {
            let message = |(key, operand): (FifoKey, &Operand)| {
                let next = used.len();
                let (fifo, users) = used.entry(key).or_insert((next, 0));
                let position = mem::replace(users, *users + 1);
                StepMsg { fifo: *fifo, position, is_wide: operand.wide }
            };
            let [all, round] =
                [step.count, step.count.min(plan.chunk)].map(|n| (n * call.element_size) as u64);
            let each = remotes(step).map(message).collect();
            StepMessages { stamp: stamp_of(&[signature, all, round]), each }
        };
        let of_steps = plan.steps.iter().map(messages_of).collect();
        let mut used: Vec<_> = used.into_iter().collect();
        used.sort_unstable_by_key(|key| key.1);
        Self { fifos: used.into_iter().map(|key| fifos[&key.0]).collect(), of_steps }
    }

    /// The messages that the proxy must move.
    pub(crate) fn proxy_work(&self, plan: &Plan, call: &Call<'_>) -> Vec<ProxyArgs> {
        if !self.fifos.iter().any(Fifo::is_proxied) {
            return Vec::new();
        }
        let proxy_args = |&fifo| ProxyArgs { fifo, messages: Vec::new() };
        let mut proxy_work: Vec<ProxyArgs> = self.fifos.iter().map(proxy_args).collect();
        for item in bursts(plan).into_iter().flatten() {
            let of_step = &self.of_steps[item.step];
            for &message in of_step.each.iter().filter(|it| self.fifos[it.fifo].is_proxied()) {
                let ProxyArgs { fifo, messages } = &mut proxy_work[message.fifo];
                let width = if message.is_wide { size_of::<f32>() } else { call.element_size };
                let len = round_len(plan, item);
                let kind = ProxyMsgKind::Step {
                    step_bytes: plan.steps[item.step].count * width,
                    granule: if call.collective.reduces() { width } else { 1 },
                    position: message.position,
                };
                messages.push(ProxyMsg {
                    slot: messages.len() % fifo.depth,
                    bytes: len * width,
                    slices: slices(len * call.element_size),
                    stamp: of_step.stamp_of(message),
                    kind,
                });
            }
        }
        proxy_work.retain(|proxy_args| !proxy_args.messages.is_empty());
        proxy_work
    }
}
