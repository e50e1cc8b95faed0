//! Turns an algorithm's steps, written in order, into a plan.

use std::collections::HashMap;

use oxccl_abi::{
    Action, BUFFERED_BYTES, Call, Facts, Operand, Place, Plan, ROUNDS_IN_FLIGHT, ReduceOp,
    SCRATCH_LIMIT, Step,
};

use crate::{Layout, Source, Span, hazards::Hazards};

/// Collects one rank's steps.
///
/// Write the steps as if they ran one after another, with sends that do not wait: a rank's nth
/// send to a peer is for that peer's nth receive from it. The builder orders only steps that touch
/// the same memory, drops copies that a call in place makes needless, and scales the input of a
/// scaled sum before its first use.
///
/// A device does run the steps one after another, and its ninth send to a peer may wait until the
/// peer has received the first. The rule `algorithm.device` of `oxccl plugin check` proves that a
/// plan allows for that.
#[derive(Debug)]
pub struct Builder<'a> {
    call: Call<'a>,
    facts: Facts<'a>,
    rank: usize,
    layout: Layout,
    plan: Plan,
    hazards: Hazards,
    lag: usize,
    /// The steps that every new step waits for.
    fence: Vec<usize>,
    /// The steps that received something since the last fence.
    receives: Vec<usize>,
    /// The scaled copy of each piece of the input, by its start and length.
    scaled: HashMap<(usize, usize), Operand>,
    /// The two scratch spans that [`Self::kept`] copies to, most recently used first.
    spares: [Option<Span>; 2],
}

impl<'a> Builder<'a> {
    /// An empty plan for `rank`.
    #[doc(hidden)]
    pub fn new(call: &Call<'a>, facts: &Facts<'a>, rank: usize) -> Self {
        Self {
            call: *call,
            facts: *facts,
            rank,
            layout: Layout::new(call, rank, facts.size()),
            plan: Plan { steps: Vec::new().into(), chunk: usize::MAX, scratch: 0, wide_scratch: 0 },
            hazards: Hazards::default(),
            lag: 0,
            fence: Vec::new(),
            receives: Vec::new(),
            scaled: HashMap::new(),
            spares: [None; 2],
        }
    }

    /// The finished plan.
    #[doc(hidden)]
    pub fn build(self) -> Plan {
        self.plan
    }

    /// The call that is being planned.
    pub fn call(&self) -> Call<'a> {
        self.call
    }

    /// The communicator's topology and link costs.
    pub fn facts(&self) -> Facts<'a> {
        self.facts
    }

    /// The rank whose plan this is.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.facts.size()
    }

    /// All of the input.
    pub fn input(&self) -> Span {
        Span::new(Place::INPUT, false, 0..self.layout.input_len())
    }

    /// All of the output.
    pub fn output(&self) -> Span {
        Span::new(Place::OUTPUT, false, 0..self.layout.output_len())
    }

    /// `rank`'s block of the input; all of an input that is one block.
    pub fn input_block(&self, rank: usize) -> Span {
        Span::new(Place::INPUT, false, self.layout.input_block(rank))
    }

    /// `rank`'s block of the output; all of an output that is one block.
    pub fn output_block(&self, rank: usize) -> Span {
        Span::new(Place::OUTPUT, false, self.layout.output_block(rank))
    }

    /// Makes the plan a loop over chunks, so that its steps overlap and its scratch is bounded.
    ///
    /// `slots` is how many chunk-sized buffers one round needs. The chunk shrinks until they fit in
    /// the limit on scratch. Count the most scratch spans that any rank takes, plus the most peers
    /// that any one step reduces from. If the input is read in more pieces than that, give the
    /// number of pieces. All ranks must give the same number.
    ///
    /// In a pipelined plan, spans that overlap must start at the same element, unless they are
    /// parts of a span that is no longer than a chunk. A plan that writes one of two spans that
    /// break this rule is refused.
    ///
    /// # Panics
    /// If the plan already has steps or scratch.
    pub fn pipeline(&mut self, slots: usize) {
        assert!(self.plan.steps.is_empty() && self.plan.scratch_bytes(1) == 0, "pipeline first");
        let slots = if self.call.op == ReduceOp::SCALED_SUM { 2 * slots } else { slots };
        let widest = if self.call.widens() { size_of::<f32>() } else { self.call.element_size };
        let fits = SCRATCH_LIMIT / ROUNDS_IN_FLIGHT / slots.max(1) / widest;
        let chunk = fits.min(self.facts.chunk_bytes / self.call.element_size);
        self.plan.chunk = 1 << chunk.max(1).ilog2();
    }

    /// Sets the pipeline offset: later steps start `rounds` late, for a pipeline deeper than the
    /// rounds in flight. The value replaces the previous lag. Give each receiving step its sender's
    /// lag plus one. If lags would deliver a message to the wrong step, the call fails before that
    /// step takes any data.
    pub fn lag(&mut self, rounds: usize) {
        self.lag = rounds;
    }

    /// New scratch in the call's type.
    pub fn scratch(&mut self, len: usize) -> Span {
        self.take_scratch(len, false)
    }

    /// New scratch for partial results: f32 where the call reduces a narrower float, so that the
    /// result is rounded only once.
    pub fn wide_scratch(&mut self, len: usize) -> Span {
        self.take_scratch(len, self.call.widens())
    }

    /// The elements of `span`, converted to the type of [`Self::wide_scratch`].
    pub fn widened(&mut self, span: Span) -> Span {
        if !self.call.widens() {
            return span;
        }
        let wide = self.wide_scratch(span.len);
        self.reduce([span.into()], wide);
        wide
    }

    /// In a scaled sum, scales `input` into the start of `scratch` and returns that copy. Otherwise
    /// returns `input`. Without this call, the builder takes new scratch for every scaled piece.
    pub fn scaled_into(&mut self, input: Span, scratch: Span) -> Span {
        if self.call.op != ReduceOp::SCALED_SUM {
            return input;
        }
        let scaled = scratch.slice(0..input.len);
        self.push(Action::SCALE, vec![input.operand], scaled.operand, input.len);
        scaled
    }

    /// A span with the elements of `span` that is safe to send while this rank receives into its
    /// output. It is a copy if the call is in place and the message is too large to be buffered.
    /// Copies alternate between two scratch spans, so the third call overwrites the first copy.
    pub fn kept(&mut self, span: Span) -> Span {
        let bytes = span.len.min(self.plan.chunk) * self.call.element_size;
        let shared = self.call.in_place && span.operand.place == Place::INPUT;
        if !shared || self.call.op == ReduceOp::SCALED_SUM || bytes <= BUFFERED_BYTES {
            return span;
        }
        self.spares.swap(0, 1);
        let spare = self.spares[0].unwrap_or_else(|| self.scratch(self.layout.input_len()));
        self.spares[0] = Some(spare);
        self.copy(span, spare.slice(0..span.len));
        spare.slice(0..span.len)
    }

    /// Sends `span` to `peer`.
    pub fn send(&mut self, span: Span, peer: usize) {
        self.push(Action::COPY, vec![span.operand], span.like_from(peer).0, span.len);
    }

    /// Receives the next message from `peer` into `span`.
    pub fn receive(&mut self, peer: usize, span: Span) {
        self.push(Action::COPY, vec![span.like_from(peer).0], span.operand, span.len);
    }

    /// Copies `from` to `to`.
    ///
    /// # Panics
    /// If their lengths differ.
    pub fn copy(&mut self, from: Span, to: Span) {
        assert_eq!(from.len, to.len, "a copy between spans of different lengths");
        let extent = |span: Span| self.layout.extent(span.operand, span.len, self.plan.chunk);
        if !to.is_empty() && extent(from) != extent(to) {
            self.push(Action::COPY, vec![from.operand], to.operand, to.len);
        }
    }

    /// Combines `sources` into a partial result, bracketed pairwise: a range of sources splits at
    /// the largest power of two below its length.
    pub fn reduce(&mut self, sources: impl IntoIterator<Item = Source>, to: Span) {
        self.push(Action::REDUCE, sources.into_iter().map(|s| s.0).collect(), to.operand, to.len);
    }

    /// As [`Self::reduce`], where the result holds every rank's input: an average divides here.
    pub fn finish(&mut self, sources: impl IntoIterator<Item = Source>, to: Span) {
        self.push(Action::FINISH, sources.into_iter().map(|s| s.0).collect(), to.operand, to.len);
    }

    /// Makes all later steps wait for everything received so far, as a barrier needs.
    pub fn fence(&mut self) {
        if !self.receives.is_empty() {
            self.fence = std::mem::take(&mut self.receives);
        }
    }

    fn take_scratch(&mut self, len: usize, wide: bool) -> Span {
        let used = if wide { &mut self.plan.wide_scratch } else { &mut self.plan.scratch };
        let start = *used;
        *used += len.min(self.plan.chunk);
        Span::scratch(wide, start, len, self.plan.chunk)
    }

    fn scaled(&mut self, input: Operand, count: usize) -> Operand {
        if let Some(&scaled) = self.scaled.get(&(input.at, count)) {
            return scaled;
        }
        let scaled = self.scratch(count).operand;
        self.push(Action::SCALE, vec![input], scaled, count);
        self.scaled.insert((input.at, count), scaled);
        scaled
    }

    fn push(&mut self, action: Action, mut inputs: Vec<Operand>, output: Operand, count: usize) {
        if self.call.op == ReduceOp::SCALED_SUM && action != Action::SCALE {
            for input in inputs.iter_mut().filter(|input| input.place == Place::INPUT) {
                *input = self.scaled(*input, count);
            }
        }
        let index = self.plan.steps.len();
        let extent = |operand: &Operand| self.layout.extent(*operand, count, self.plan.chunk);
        let mut after = self.hazards.add(
            self.plan.rounds_of(count),
            inputs.iter().filter_map(extent),
            extent(&output),
        );
        after.extend(&self.fence);
        if inputs.iter().any(|input| input.place == Place::PEER) {
            self.receives.push(index);
        }
        let inputs = inputs.into();
        let after = after.into();
        self.plan.steps.push(Step { action, inputs, output, count, lag: self.lag, after });
    }
}
