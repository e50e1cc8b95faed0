//! Picks the algorithm, protocol and chunk for a call. Every rank picks alike.

use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_abi::{
    AlgorithmBox, BUFFERED_BYTES, Call, Collective, DataType, Facts, INLINE_BYTES, LinkCost, Plan,
    Protocol, ReduceOp,
};
use oxccl_verify::{Guarantee, validate};

use crate::{
    Measured, Table, Target,
    admission::{Admissions, OutsideAlgorithm},
    selection::Selection,
};

/// The sizes of chunk at which a call is priced. Of two that cost the same, the earlier is used.
const CHUNKS: [usize; 7] = [64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 32 << 10, 16 << 10];

/// Seconds that a message takes on its way, and at each end, on a network that is slower than is
/// typical, and so most likely TCP on plain Ethernet.
const SLOW_LATENCY: f64 = 2e-5;
const SLOW_OVERHEAD: f64 = 1.2e-5;

/// Another name that users may give, and the algorithm that it means, if there is one.
pub type Alias = (&'static str, Option<&'static str>);

/// The largest element that [`Protocol::LL`] reduces: a buffered message must still fit in a ring
/// when frames hold whole elements.
const LL_ELEMENT: usize = 16;

/// How a call is to be run.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The position of the algorithm in the chooser's list.
    pub algorithm: usize,
    /// How links cut its messages.
    pub protocol: Protocol,
    /// See [`Facts::chunk_bytes`].
    pub chunk_bytes: usize,
    /// What the algorithm predicts.
    pub seconds: f64,
    /// If this is not what the user asked for, a sentence that says why.
    pub fallback: Option<String>,
}

/// Why a call has no plan.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// This algorithm's plugin failed to price the call, for this reason.
    #[error("algorithm {0} gave no cost: {1}")]
    Cost(String, String),
    /// This algorithm's plugin failed, or its plan is malformed in this way.
    #[error("algorithm {0} gave no usable plan: {1}")]
    Plan(String, String),
    /// No algorithm may serve the call. The text says where, and why any were refused.
    #[error("no algorithm that is loaded serves the call{0}")]
    Unserved(String),
}

/// The algorithms, and all that steers the choice among them.
pub struct Chooser {
    algorithms: Vec<AlgorithmBox>,
    aliases: &'static [Alias],
    allowed: Selection,
    protocols: Selection,
    /// A bit for each collective that has fallen back.
    fallen_back: AtomicU64,
    admissions: Admissions,
    /// The positions of the algorithms from outside, which serve only if checked or named.
    pub outside: Vec<usize>,
    /// The only size of chunk to use.
    pub chunk_bytes: Option<usize>,
    /// Whether reductions must keep the reproducible order.
    pub reproducible: bool,
    /// Bytes a second that a host's adapters claim to carry, for a network that was not measured.
    pub claimed_bandwidth: f64,
    /// What was measured.
    pub table: Table,
}

/// Whether the bits of a call's result can depend on the order of reduction.
fn order_matters(call: &Call<'_>) -> bool {
    let float =
        call.data_type.is_narrow_float() || matches!(call.data_type, DataType::F32 | DataType::F64);
    let selects = matches!(call.op, ReduceOp::MIN | ReduceOp::MAX);
    call.collective.reduces() && (call.op.is_custom() || float && !selects)
}

impl Chooser {
    /// Chooses freely among `algorithms`, by their own predictions.
    pub fn new(algorithms: Vec<AlgorithmBox>) -> Self {
        let (allowed, protocols, fallen_back, table) = Default::default();
        Self {
            algorithms,
            aliases: &[],
            allowed,
            protocols,
            fallen_back,
            admissions: Admissions::default(),
            outside: Vec::new(),
            chunk_bytes: None,
            reproducible: false,
            claimed_bandwidth: LinkCost::NETWORK.bandwidth,
            table,
        }
    }

    /// The names of the algorithms.
    pub fn names(&self) -> Vec<&str> {
        self.algorithms.iter().map(|algorithm| algorithm.name().as_str()).collect()
    }

    /// Limits the algorithms as a value of `NCCL_ALGO` says, and returns its usual spelling.
    pub fn limit_algorithms(
        &mut self,
        text: &str,
        aliases: &'static [Alias],
    ) -> Result<String, String> {
        let known: Vec<&str> =
            self.names().into_iter().chain(aliases.iter().map(|a| a.0)).collect();
        (self.allowed, self.aliases) = (Selection::parse(text, &known)?, aliases);
        Ok(self.allowed.text())
    }

    /// Limits the protocols as a value of `NCCL_PROTO` says, and returns its usual spelling.
    pub fn limit_protocols(&mut self, text: &str) -> Result<String, String> {
        let known: Vec<&str> = Protocol::ALL.iter().map(|protocol| protocol.name()).collect();
        self.protocols = Selection::parse(text, &known)?;
        Ok(self.protocols.text())
    }

    /// The facts of ranks placed on `hosts`, with whatever was measured.
    pub fn facts<'a>(&self, hosts: &'a [u32], shared_memory: bool, crowding: f64) -> Facts<'a> {
        let mut facts = Facts::new(hosts, shared_memory);
        let near = if shared_memory { self.table.memory } else { self.table.loopback };
        facts.near = near.unwrap_or(facts.near);
        let bandwidth = self.claimed_bandwidth;
        let claimed = match bandwidth < facts.far.bandwidth {
            true => LinkCost { latency: SLOW_LATENCY, overhead: SLOW_OVERHEAD, bandwidth },
            false => LinkCost { bandwidth, ..facts.far },
        };
        facts.far = self.table.network.unwrap_or(claimed);
        (facts.reproducible, facts.crowding) = (self.reproducible, crowding);
        facts
    }

    /// The name of a choice's algorithm.
    pub fn name(&self, choice: &Choice) -> &str {
        self.algorithms[choice.algorithm].name().as_str()
    }

    /// Every algorithm that offers to serve `call`, whatever the user asked for, with each size of
    /// chunk that it may run with. Ask [`Self::admits`] before running one.
    pub fn candidates(
        &self,
        call: &Call<'_>,
        target: &Target<'_>,
    ) -> Result<Vec<Choice>, PlanError> {
        let (call, mut all) = (call.shared(), Vec::new());
        let chunks = self.chunk_bytes.as_ref().map_or(&CHUNKS[..], std::slice::from_ref);
        for algorithm in 0..self.algorithms.len() {
            let candidate =
                |chunk| self.candidate(algorithm, &call, &target.with_chunk(chunk).facts);
            let first = all.len();
            for &chunk_bytes in chunks {
                all.extend(candidate(chunk_bytes)?);
            }
            // A launch costs so much that a device's chunk is as large as a slot allows. Costs are
            // modelled on a host's chunks, though, so the cheapest of those is still the price.
            if let Some(devices) = target.devices {
                let seconds = all.drain(first..).map(|choice| choice.seconds).reduce(f64::min);
                let chunk = devices.chunk_bytes(&call).min(self.chunk_bytes.unwrap_or(usize::MAX));
                let repriced = |it: Choice| Choice { seconds: seconds.unwrap_or(it.seconds), ..it };
                all.extend(candidate(chunk)?.map(repriced));
            }
        }
        Ok(all)
    }

    /// One algorithm as a candidate for the `shared` part of a call, if it offers to serve.
    fn candidate(
        &self,
        algorithm: usize,
        shared: &Call<'_>,
        facts: &Facts<'_>,
    ) -> Result<Option<Choice>, PlanError> {
        let plugin = &self.algorithms[algorithm];
        let blame = |why| PlanError::Cost(plugin.name().into(), String::from(why));
        let cost = plugin.cost(shared, facts).into_result().map_err(blame)?;
        let Some(seconds) = cost.into_option() else { return Ok(None) };
        let needs_order = facts.reproducible && order_matters(shared);
        if needs_order && !plugin.keeps_order(shared, facts).into_result().map_err(blame)? {
            return Ok(None);
        }
        let chunk_bytes = facts.chunk_bytes;
        Ok(Some(Choice {
            algorithm,
            protocol: Protocol::SIMPLE,
            chunk_bytes,
            seconds,
            fallback: None,
        }))
    }

    /// Whether `choice` may run `call`. Its plans must fit any devices' pipes. An algorithm from
    /// outside must also have been named by the user, or else have plans that pass the checker. All
    /// ranks get the same answer.
    pub fn admits(&self, choice: &Choice, call: &Call<'_>, target: &Target<'_>) -> bool {
        let (name, shared) = (self.name(choice), call.shared());
        let target = &target.with_chunk(choice.chunk_bytes);
        let facts = &target.facts;
        let written_plan =
            |call: &Call<'_>, rank| self.written_plan(choice, call, facts, rank).ok();
        if target.devices.is_some_and(|devices| !devices.plans_fit(&shared, facts, written_plan)) {
            return false;
        }
        if !self.outside.contains(&choice.algorithm) {
            return true;
        }
        // A tuning file's winners were measured on f32 in host memory, which says nothing of how
        // they round, or of whether they deadlock on a device.
        let winner = self.measured(call.collective, shared.bytes(facts.size()), facts);
        let has_won = winner.is_some_and(|winner| winner.algorithm == name)
            && !call.widens()
            && target.devices.is_none();
        if has_won || self.allowed.asks_for(call.collective, name) {
            return true;
        }
        let needs_order = facts.reproducible && order_matters(call);
        let algorithm = OutsideAlgorithm {
            index: choice.algorithm,
            name,
            bits: if needs_order { Guarantee::Reproducible } else { Guarantee::RoundedOnce },
            plan: &|call, rank| self.runnable_plan(choice, call, target, rank),
        };
        self.admissions.admits(&algorithm, &shared, target)
    }

    /// Why [`Self::admits`] refused algorithms on the way to `choice`. Each algorithm comes up once
    /// for failing the checker, and once for being too large for it.
    pub fn take_warnings(&self, choice: &Choice) -> Vec<String> {
        self.admissions.take_warnings(Some(choice.algorithm))
    }

    /// Among the admitted algorithms that the user allows, or else among all that are admitted: the
    /// one that was measured to be fastest, or else the one that predicts the least time.
    pub fn choose(&self, call: &Call<'_>, target: &Target<'_>) -> Result<Choice, PlanError> {
        let (facts, has_devices) = (&target.facts, target.devices.is_some());
        let (collective, bytes) = (call.collective, call.shared().bytes(facts.size()));
        let mut candidates = self.candidates(call, target)?;
        candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let (allowed, others): (Vec<_>, _) = candidates.iter().partition(|choice| {
            let name = self.name(choice);
            let alias = self.aliases.iter().find(|alias| alias.1 == Some(name));
            self.allowed.allows(collective, &[name, alias.map_or(name, |alias| alias.0)])
        });
        // A larger protocol carries a small message just as a smaller one does.
        let widest =
            if call.data_type.is_narrow_float() { size_of::<f32>() / call.element_size } else { 1 };
        let smallest = match bytes.saturating_mul(widest) {
            bytes if bytes == 0 || bytes > BUFFERED_BYTES => Protocol::SIMPLE,
            ..=INLINE_BYTES => Protocol::LL,
            _ => Protocol::LL128,
        };
        let winner = self.measured(collective, bytes, facts);
        // Admission may run the checker, so it is asked only of a choice that would otherwise run.
        let best_of = |pool: &[&Choice]| {
            let as_winner = |&choice: &&Choice| {
                let winner = winner.filter(|winner| winner.algorithm == self.name(choice))?;
                (has_devices || winner.chunk_bytes == choice.chunk_bytes)
                    .then(|| (choice.clone(), winner.protocol))
            };
            let by_cost = pool.iter().map(|&choice| (choice.clone(), smallest));
            let mut ranked = pool.iter().filter_map(as_winner).chain(by_cost);
            ranked.find(|(choice, _)| self.admits(choice, call, target))
        };
        let best_allowed = best_of(&allowed);
        let is_allowed = best_allowed.is_some();
        let (choice, best) = best_allowed.or_else(|| best_of(&others)).ok_or_else(|| {
            let reasons = self.admissions.take_warnings(None);
            let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
            PlanError::Unserved(format!("{}{reasons}", target.on_devices_text()))
        })?;

        let fits = |protocol: &Protocol| {
            *protocol != Protocol::LL || !collective.reduces() || call.element_size <= LL_ELEMENT
        };
        let mut usable =
            [best, Protocol::SIMPLE, Protocol::LL128, Protocol::LL].into_iter().filter(fits);
        let protocol = match has_devices {
            // The smaller protocols would have a link copy from a device's memory.
            true => Some(Protocol::SIMPLE),
            false => usable.clone().find(|it| self.protocols.allows(collective, &[it.name()])),
        };
        let excuse = |setting: &str, asked: &Selection, used: &str| {
            let mode = if facts.reproducible && order_matters(call) {
                " in reproducible mode"
            } else {
                ""
            };
            format!(
                "{setting}={} allows nothing that serves this {collective}{}{mode}; using {used}",
                asked.text(),
                target.on_devices_text()
            )
        };
        let used = protocol.or(usable.next()).unwrap_or(Protocol::SIMPLE);
        let fallback = match protocol {
            // Alone, a rank sends nothing, so it makes no difference.
            _ if facts.size() == 1 => None,
            _ if !is_allowed => Some(excuse("NCCL_ALGO", &self.allowed, self.name(&choice))),
            None => Some(excuse("NCCL_PROTO", &self.protocols, used.name())),
            Some(_) => None,
        };
        Ok(Choice { protocol: used, fallback, ..choice })
    }

    /// The winner at the nearest size, if that is within a factor of four.
    fn measured(
        &self,
        collective: Collective,
        bytes: usize,
        facts: &Facts<'_>,
    ) -> Option<&Measured> {
        let same_shape =
            self.table.shape == (facts.size(), facts.host_count(), facts.shared_memory);
        let winners =
            self.table.winners.iter().filter(|w| same_shape && w.collective == collective.even());
        let ratio =
            |w: &Measured| w.bytes.max(bytes).max(1) as f64 / w.bytes.min(bytes).max(1) as f64;
        winners.filter(|w| ratio(w) <= 4.0).min_by(|a, b| ratio(a).total_cmp(&ratio(b)))
    }

    /// True only the first time that it is asked about a collective, so that a warning comes once.
    pub(crate) fn is_first_fallback(&self, collective: Collective) -> bool {
        let bit = 1 << (collective.even().code() % 64);
        self.fallen_back.fetch_or(bit, Ordering::Relaxed) & bit == 0
    }

    /// The plan that `rank` runs, validated.
    pub fn plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        target: &Target<'_>,
        rank: usize,
    ) -> Result<Plan, PlanError> {
        self.runnable_plan(choice, call, &target.with_chunk(choice.chunk_bytes), rank)
            .map_err(|why| PlanError::Plan(self.name(choice).into(), why))
    }

    /// The algorithm's plan, with its rounds merged for any devices. Admission and the executors
    /// all get their plans from here. The `target` has the choice's chunk.
    fn runnable_plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        target: &Target<'_>,
        rank: usize,
    ) -> Result<Plan, String> {
        let mut plan = self.written_plan(choice, call, &target.facts, rank)?;
        if let Some(devices) = target.devices {
            if self.chunk_bytes.is_none() {
                devices.merge_rounds(&mut plan, call);
            }
            devices.validate(&plan, call, rank).map_err(|why| why.to_string())?;
        }
        Ok(plan)
    }

    /// The plan as the algorithm wrote it, validated.
    fn written_plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        facts: &Facts<'_>,
        rank: usize,
    ) -> Result<Plan, String> {
        let plan = self.algorithms[choice.algorithm].plan(call, facts, rank).into_result()?;
        validate(&plan, call, rank, facts.size()).map_err(|why| why.to_string())?;
        Ok(plan)
    }
}
