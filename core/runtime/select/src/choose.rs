//! Chooses the algorithm, protocol and chunk size for a call. Every rank makes the same choice.

use std::sync::atomic::{AtomicU64, Ordering};

use oxccl_abi::{
    AlgorithmBox, BUFFERED_BYTES, Call, Collective, CommunicatorInfo, Cost, DataType, Facts,
    INLINE_BYTES, LinkCost, Plan, Protocol, ReduceOp,
};
use oxccl_verify::{DeviceLayout, Guarantee, validate};

use crate::{
    CallDescription, Choice, CommTuners, NamedTuner, NominalBandwidth, PlanError, PlanTarget,
    TuningTable,
    chunk_sizes::chunk_sizes,
    filter::NameFilter,
    third_party::{CheckCache, ThirdPartyAlgorithm},
};

/// The latency and per-message overhead, in seconds, of a network that is slower than the default.
/// Such a network is most likely TCP on plain Ethernet.
const SLOW_LATENCY: f64 = 2e-5;
const SLOW_OVERHEAD: f64 = 1.2e-5;

/// An alternative name that users may give, and the algorithm that it selects, if any.
pub type Alias = (&'static str, Option<&'static str>);

/// The largest element that [`Protocol::LL`] reduces: a buffered message must still fit in a ring
/// when frames hold whole elements.
const LL_ELEMENT: usize = 16;

/// The loaded algorithms, and the settings and measurements that guide the choice among them.
pub struct Chooser {
    algorithms: Vec<AlgorithmBox>,
    aliases: &'static [Alias],
    allowed: NameFilter,
    protocols: NameFilter,
    /// One bit for each collective whose fallback warning has been printed.
    fallen_back: AtomicU64,
    checks: CheckCache,
    /// The indices of the third-party algorithms, which run only if checked or selected by name.
    pub third_party: Vec<usize>,
    /// If set, the only chunk size to use.
    pub chunk_bytes: Option<usize>,
    /// Whether reductions must keep the reproducible order.
    pub reproducible: bool,
    /// Whether every rank of the job has threads that share its large copies and reductions.
    pub all_have_workers: bool,
    /// What the adapters claim to carry. A measured bandwidth takes its place.
    pub nominal_bandwidth: NominalBandwidth,
    /// Measurements from the tuning file.
    pub table: TuningTable,
    /// The tuner of the tuning file's winners, if there is a file.
    file_tuner: Option<NamedTuner>,
    /// The plugins' tuners, which edit the costs after the tuning file, in this order.
    pub tuners: Vec<NamedTuner>,
}

/// Whether the bits of a call's result can depend on the order of reduction.
fn order_matters(call: &Call<'_>) -> bool {
    let float =
        call.data_type.is_narrow_float() || matches!(call.data_type, DataType::F32 | DataType::F64);
    let selects = matches!(call.op, ReduceOp::MIN | ReduceOp::MAX);
    call.collective.reduces() && (call.op.is_custom() || float && !selects)
}

/// The smallest protocol that carries all of a call among `size` ranks. A larger protocol would
/// carry a small message in the same way.
fn smallest_protocol(call: &Call<'_>, size: usize) -> Protocol {
    let widest =
        if call.data_type.is_narrow_float() { size_of::<f32>() / call.element_size } else { 1 };
    match call.shared().bytes(size).saturating_mul(widest) {
        bytes if bytes == 0 || bytes > BUFFERED_BYTES => Protocol::SIMPLE,
        ..=INLINE_BYTES => Protocol::LL,
        _ => Protocol::LL128,
    }
}

impl Chooser {
    /// A chooser that may use any of `algorithms`, and trusts their cost estimates.
    pub fn new(algorithms: Vec<AlgorithmBox>) -> Self {
        let (allowed, protocols, fallen_back, table) = Default::default();
        Self {
            algorithms,
            aliases: &[],
            allowed,
            protocols,
            fallen_back,
            checks: CheckCache::default(),
            third_party: Vec::new(),
            chunk_bytes: None,
            reproducible: false,
            all_have_workers: false,
            nominal_bandwidth: NominalBandwidth::TYPICAL,
            table,
            file_tuner: None,
            tuners: Vec::new(),
        }
    }

    /// Applies a tuning file's link costs and winners.
    pub fn use_tuning_file(&mut self, table: TuningTable) {
        self.file_tuner = Some(NamedTuner { name: "file".into(), tuner: table.tuner() });
        self.table = table;
    }

    /// Opens the tuners of a new communicator.
    pub fn open_tuners(&self, communicator: &CommunicatorInfo<'_>) -> CommTuners {
        CommTuners::open(self.file_tuner.iter().chain(&self.tuners), communicator)
    }

    /// Describes `call` as it runs under `choice`. Only a plugin's tuner can make ranks choose
    /// differently, so only then is the choice among what ranks compare.
    pub fn describe(&self, call: &Call<'_>, choice: &Choice) -> CallDescription {
        let description = CallDescription::of(call);
        if self.tuners.is_empty() { description } else { description.with_choice(choice) }
    }

    /// Names the choice that [`Self::describe`] put in a description.
    pub fn choice_in(&self, description: &CallDescription) -> String {
        let named = description.choice().and_then(|(algorithm, protocol, chunk_bytes)| {
            let name = self.algorithms.get(algorithm)?.name();
            Some(format!("{name} with protocol {protocol} and chunks of {chunk_bytes} bytes"))
        });
        named.unwrap_or_else(|| "an unknown algorithm".into())
    }

    /// The names of the algorithms.
    pub fn names(&self) -> Vec<&str> {
        self.algorithms.iter().map(|algorithm| algorithm.name().as_str()).collect()
    }

    /// Applies a value of `NCCL_ALGO`, and returns its canonical spelling.
    pub fn limit_algorithms(
        &mut self,
        text: &str,
        aliases: &'static [Alias],
    ) -> Result<String, String> {
        let known: Vec<&str> =
            self.names().into_iter().chain(aliases.iter().map(|a| a.0)).collect();
        self.allowed = NameFilter::parse(text, &known)?;
        self.aliases = aliases;
        Ok(self.allowed.text())
    }

    /// Whether `selection`, in the grammar of `NCCL_ALGO`, allows every algorithm that `NCCL_ALGO`
    /// allows for `collective`. It may also list `foreign` names, which select nothing.
    pub fn stays_within(
        &self,
        selection: &str,
        foreign: &[&str],
        collective: Collective,
    ) -> Result<bool, String> {
        let aliases = self.aliases.iter().map(|alias| alias.0);
        let known = Vec::from_iter(self.names().into_iter().chain(aliases));
        let selected = NameFilter::parse(selection, &[&known, foreign].concat())?;
        let mut names = self.names().into_iter().map(|name| self.with_alias(name));
        Ok(names
            .all(|it| !self.allowed.allows(collective, &it) || selected.allows(collective, &it)))
    }

    /// An algorithm's name and its alias, which is the name again if it has none.
    fn with_alias<'a>(&self, name: &'a str) -> [&'a str; 2] {
        let alias = self.aliases.iter().find(|alias| alias.1 == Some(name));
        [name, alias.map_or(name, |alias| alias.0)]
    }

    /// Applies a value of `NCCL_PROTO`, and returns its canonical spelling.
    pub fn limit_protocols(&mut self, text: &str) -> Result<String, String> {
        let known: Vec<&str> = Protocol::ALL.iter().map(|protocol| protocol.name()).collect();
        self.protocols = NameFilter::parse(text, &known)?;
        Ok(self.protocols.text())
    }

    /// The [`Facts`] of ranks on `hosts`, with measured link costs where there are any.
    pub fn facts<'a>(&self, hosts: &'a [u32], shared_memory: bool, crowding: f64) -> Facts<'a> {
        let mut facts = Facts::new(hosts, shared_memory);
        let near = if shared_memory { self.table.memory } else { self.table.loopback };
        facts.near = near.unwrap_or(facts.near);
        let NominalBandwidth { host: bandwidth, rank } = self.nominal_bandwidth;
        let nominal = match bandwidth < facts.far.bandwidth {
            true => LinkCost { latency: SLOW_LATENCY, overhead: SLOW_OVERHEAD, bandwidth },
            false => LinkCost { bandwidth, ..facts.far },
        };
        // A link is measured between two ranks, so it shows only one rank's rails.
        let of_host =
            |link: LinkCost| LinkCost { bandwidth: link.bandwidth * (bandwidth / rank), ..link };
        facts.far = self.table.network.map_or(nominal, of_host);
        facts.reproducible = self.reproducible;
        facts.crowding = crowding;
        facts
    }

    /// The facts of `target`, with only the bandwidth between hosts that the plans of `algorithm`
    /// reach for the `shared` part of a call.
    fn facts_for<'a>(
        &self,
        algorithm: usize,
        shared: &Call<'_>,
        target: &PlanTarget<'a>,
    ) -> Result<Facts<'a>, PlanError> {
        let mut facts = target.facts;
        let NominalBandwidth { host, rank } = self.nominal_bandwidth;
        let on_device = target.devices.and_then(DeviceLayout::rank_bandwidth);
        let rank = on_device.map_or(rank, |bandwidth| bandwidth as f64);
        if facts.host_count() > 1 && rank < host {
            let plugin = &self.algorithms[algorithm];
            let ranks = plugin.ranks_on_network(shared, &facts).into_result();
            let ranks = ranks.map_err(|why| PlanError::Cost(plugin.name().into(), why.into()))?;
            let ranks = ranks.clamp(1, facts.most_per_host());
            facts.far.bandwidth *= (ranks as f64 * rank / host).min(1.0);
        }
        Ok(facts)
    }

    /// The name of a choice's algorithm.
    pub fn name(&self, choice: &Choice) -> &str {
        self.algorithms[choice.algorithm].name().as_str()
    }

    /// Every algorithm that supports `call`, with each chunk size that it may use, regardless of
    /// `NCCL_ALGO`. Check [`Self::may_run`] before running a candidate.
    pub fn candidates(
        &self,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
    ) -> Result<Vec<Choice>, PlanError> {
        let call = call.shared();
        let mut all = Vec::new();
        let usual = chunk_sizes(&call, target, self.all_have_workers);
        let chunks = self.chunk_bytes.as_ref().map_or(usual, std::slice::from_ref);
        for algorithm in 0..self.algorithms.len() {
            let reached =
                PlanTarget { facts: self.facts_for(algorithm, &call, target)?, ..*target };
            let candidate = |chunk| self.candidate(algorithm, &call, &reached.with_chunk(chunk));
            let first = all.len();
            for &chunk_bytes in chunks {
                all.extend(candidate(chunk_bytes)?);
            }
            // Launches are so costly that a device uses the largest chunk that fits in a slot. The
            // cost formulas model the host's chunks, though, so keep the lowest of those costs.
            if let Some(devices) = target.devices {
                let seconds = all.drain(first..).map(|choice| choice.seconds).reduce(f64::min);
                let chunk = devices.chunk_bytes(&call).min(self.chunk_bytes.unwrap_or(usize::MAX));
                let repriced = |it: Choice| Choice { seconds: seconds.unwrap_or(it.seconds), ..it };
                all.extend(candidate(chunk)?.map(repriced));
            }
        }
        Ok(all)
    }

    /// Returns `algorithm` as a candidate for the `shared` part of a call, if it supports the call.
    fn candidate(
        &self,
        algorithm: usize,
        shared: &Call<'_>,
        PlanTarget { facts, domains, .. }: &PlanTarget<'_>,
    ) -> Result<Option<Choice>, PlanError> {
        let plugin = &self.algorithms[algorithm];
        let cost_error = |why| PlanError::Cost(plugin.name().into(), String::from(why));
        let cost = match domains {
            Some(domains) => plugin.level_cost(shared, &[*facts, *domains]),
            None => plugin.cost(shared, facts),
        };
        let cost = cost.into_result().map_err(cost_error)?;
        let Some(seconds) = cost.into_option() else { return Ok(None) };
        let needs_order = facts.reproducible && order_matters(shared);
        if needs_order && !plugin.keeps_order(shared, facts).into_result().map_err(cost_error)? {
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

    /// Whether `choice` may run `call`. On devices, its plans must fit the FIFOs. A third-party
    /// algorithm must also be selected by name or pass the checker. All ranks get the same answer.
    pub fn may_run(&self, choice: &Choice, call: &Call<'_>, target: &PlanTarget<'_>) -> bool {
        let name = self.name(choice);
        let shared = call.shared();
        let target = &target.with_chunk(choice.chunk_bytes);
        let facts = &target.facts;
        let plugin_plan = |call: &Call<'_>, rank| self.plugin_plan(choice, call, target, rank).ok();
        if target.devices.is_some_and(|devices| !devices.plans_fit(&shared, facts, plugin_plan)) {
            return false;
        }
        if !self.third_party.contains(&choice.algorithm) {
            return true;
        }
        // A winner in the tuning file counts as selected, but it was measured on f32 in host
        // memory. That says nothing about its rounding, or about deadlocks on a device.
        let winner = self.table.winner(call.collective, shared.bytes(facts.size()), facts);
        let has_won = winner.is_some_and(|winner| winner.algorithm == name)
            && !call.widens()
            && target.devices.is_none();
        if has_won || self.allowed.asks_for(call.collective, name) {
            return true;
        }
        let needs_order = facts.reproducible && order_matters(call);
        let algorithm = ThirdPartyAlgorithm {
            index: choice.algorithm,
            name,
            bits: if needs_order { Guarantee::Reproducible } else { Guarantee::RoundedOnce },
            plan: &|call, rank| self.runnable_plan(choice, call, target, rank),
        };
        self.checks.may_run(&algorithm, &shared, target)
    }

    /// Takes the warnings about algorithms that [`Self::may_run`] rejected before `choice`. Each
    /// algorithm is reported once for failing the checker, and once for being too large to check.
    pub fn take_warnings(&self, choice: &Choice) -> Vec<String> {
        self.checks.take_warnings(Some(choice.algorithm))
    }

    /// Chooses how to run `call` in a communicator that has no tuners.
    pub fn choose(&self, call: &Call<'_>, target: &PlanTarget<'_>) -> Result<Choice, PlanError> {
        self.choose_tuned(call, target, &CommTuners::default())
    }

    /// The candidates for `call` with their protocols, cheapest first once `tuners` have edited the
    /// costs.
    fn ranked(
        &self,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
        tuners: &CommTuners,
    ) -> Result<Vec<Choice>, PlanError> {
        let mut candidates = self.candidates(call, target)?;
        candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let smallest = smallest_protocol(call, target.facts.size());
        candidates.iter_mut().for_each(|choice| choice.protocol = smallest);
        if tuners.is_empty() {
            return Ok(candidates);
        }

        // Tuners see every protocol, at one cost. The usual protocol is first, and so wins a tie.
        let others = Protocol::ALL.iter().rev().copied().filter(|&other| other != smallest);
        let protocols = Vec::from_iter([smallest].into_iter().chain(others));
        let with_protocols = |choice: &Choice| {
            Vec::from_iter(protocols.iter().map(|&protocol| Choice { protocol, ..choice.clone() }))
        };
        let rows = Vec::from_iter(candidates.iter().flat_map(with_protocols));
        let cost = |it: &Choice| Cost::new(self.name(it), it.protocol, it.chunk_bytes, it.seconds);
        let mut costs = Vec::from_iter(rows.iter().map(cost));
        tuners.tune(call, target, &mut costs)?;
        let mut tuned = Vec::from_iter(costs.iter().map(|cost| cost.seconds).zip(rows));
        tuned.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(tuned.into_iter().map(|row| row.1).collect())
    }

    /// Chooses the cheapest way to run `call`, by the costs as `tuners` leave them. If no algorithm
    /// that `NCCL_ALGO` allows may run the call, falls back to the others.
    pub fn choose_tuned(
        &self,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
        tuners: &CommTuners,
    ) -> Result<Choice, PlanError> {
        let facts = &target.facts;
        let has_devices = target.devices.is_some();
        let collective = call.collective;

        // Separate the candidates that `NCCL_ALGO` allows.
        let candidates = self.ranked(call, target, tuners)?;
        let (allowed, others): (Vec<_>, _) = candidates.iter().partition(|choice| {
            self.allowed.allows(collective, &self.with_alias(self.name(choice)))
        });
        // Pick the algorithm. `may_run` can run the checker, so ask it only about a candidate that
        // would otherwise win.
        let best_of = |pool: &[&Choice]| {
            pool.iter().find(|choice| self.may_run(choice, call, target)).copied().cloned()
        };
        let best_allowed = best_of(&allowed);
        let is_allowed = best_allowed.is_some();
        let choice = best_allowed.or_else(|| best_of(&others)).ok_or_else(|| {
            let reasons = self.checks.take_warnings(None);
            let reasons: String = reasons.iter().map(|reason| format!("; {reason}")).collect();
            PlanError::NoAlgorithm(format!("{}{reasons}", target.on_devices_text()))
        })?;

        // Pick the protocol, within `NCCL_PROTO` if possible.
        let fits = |protocol: &Protocol| {
            *protocol != Protocol::LL || !collective.reduces() || call.element_size <= LL_ELEMENT
        };
        let mut usable = [choice.protocol, Protocol::SIMPLE, Protocol::LL128, Protocol::LL]
            .into_iter()
            .filter(fits);
        let protocol = match has_devices {
            // The smaller protocols would make a link copy from device memory.
            true => Some(Protocol::SIMPLE),
            false => usable.clone().find(|it| self.protocols.allows(collective, &[it.name()])),
        };

        // Explain any fallback.
        let fallback_text = |setting: &str, asked: &NameFilter, used: &str| {
            let mode = if facts.reproducible && order_matters(call) {
                " in reproducible mode"
            } else {
                ""
            };
            format!(
                "{setting}={} allows nothing that supports this {collective}{}{mode}; using \
                 {used}",
                asked.text(),
                target.on_devices_text()
            )
        };
        let used = protocol.or(usable.next()).unwrap_or(Protocol::SIMPLE);
        let fallback = match protocol {
            // A single rank sends nothing, so the choice makes no difference.
            _ if facts.size() == 1 => None,
            _ if !is_allowed => Some(fallback_text("NCCL_ALGO", &self.allowed, self.name(&choice))),
            None => Some(fallback_text("NCCL_PROTO", &self.protocols, used.name())),
            Some(_) => None,
        };
        Ok(Choice { protocol: used, fallback, ..choice })
    }

    /// True only on the first call for each collective, so that its warning is printed once.
    pub(crate) fn is_first_fallback(&self, collective: Collective) -> bool {
        let bit = 1 << (collective.even().code() % 64);
        self.fallen_back.fetch_or(bit, Ordering::Relaxed) & bit == 0
    }

    /// Builds and validates the plan that `rank` runs.
    pub fn plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
        rank: usize,
    ) -> Result<Plan, PlanError> {
        self.runnable_plan(choice, call, &target.with_chunk(choice.chunk_bytes), rank)
            .map_err(|why| PlanError::Plan(self.name(choice).into(), why))
    }

    /// The algorithm's plan, with rounds merged for any devices. The checker and the executors all
    /// get their plans from here. `target` must have the choice's chunk size.
    fn runnable_plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        target: &PlanTarget<'_>,
        rank: usize,
    ) -> Result<Plan, String> {
        let mut plan = self.plugin_plan(choice, call, target, rank)?;
        if let Some(devices) = target.devices {
            if self.chunk_bytes.is_none() {
                devices.merge_rounds(&mut plan, call);
            }
            devices.validate(&plan, call, rank).map_err(|why| why.to_string())?;
        }
        Ok(plan)
    }

    /// The plan as the plugin returned it, validated.
    fn plugin_plan(
        &self,
        choice: &Choice,
        call: &Call<'_>,
        PlanTarget { facts, domains, .. }: &PlanTarget<'_>,
        rank: usize,
    ) -> Result<Plan, String> {
        let plugin = &self.algorithms[choice.algorithm];
        let plan = match domains {
            Some(domains) => plugin.level_plan(call, &[*facts, *domains], rank),
            None => plugin.plan(call, facts, rank),
        };
        let plan = plan.into_result()?;
        validate(&plan, call, rank, facts.size()).map_err(|why| why.to_string())?;
        Ok(plan)
    }
}
