//! The rules for `Algorithm`s.

mod cases;
mod many_ranks;

use std::{
    collections::{BTreeSet, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use oxccl_abi::{AlgorithmBox, Call, Facts, Outcome, Plan, PluginBox};
use oxccl_verify::{CheckError, Guarantee, check, validate};

use self::cases::TestCase;
use crate::{
    rule::{self, Rule},
    worker::{TestContext, attempt, ensure, fail},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single("algorithm.start", start, "it starts, with names that NCCL_ALGO can select")
        .basic(),
    Rule::single("algorithm.cost", cost, "each supports some call, with a finite cost"),
    Rule::single("algorithm.plans", plans, "the plans of all ranks together perform the call"),
    Rule::single("algorithm.ranks", many_ranks::prove, "the plans are also right for many ranks"),
    Rule::single("algorithm.rounding", rounding, "every narrow float is rounded only once"),
    Rule::single("algorithm.order", order, "a plan that claims the reproducible order keeps it"),
    Rule::single("algorithm.device", device, "the plans also work in the order of a device"),
    Rule::single(
        "algorithm.scale",
        scale,
        "a very large call's plan is valid, and its scratch is bounded",
    ),
    Rule::paired("algorithm.pure", pure, "every process gets the same answers, every time"),
];

/// An algorithm, and the case on which it is being tested.
struct AlgorithmCase<'a> {
    algorithm: &'a AlgorithmBox,
    case: &'a TestCase,
    calls: &'a [Call<'a>],
    facts: Facts<'a>,
}

impl AlgorithmCase<'_> {
    fn fail(&self, how: impl std::fmt::Display) -> ! {
        fail(format!("{}: {how}, in {}", self.algorithm.name(), self.case))
    }

    fn call_plugin<T>(&self, name: &'static str, code: impl FnOnce() -> Outcome<T>) -> T {
        attempt(name, code).unwrap_or_else(|why| self.fail(why))
    }

    fn cost(&self) -> Option<f64> {
        self.call_plugin("cost", || self.algorithm.cost(&self.calls[0].shared(), &self.facts))
            .into()
    }

    fn keeps_order(&self) -> bool {
        let call = self.calls[0].shared();
        call.collective.reduces()
            && self.call_plugin("keeps_order", || self.algorithm.keeps_order(&call, &self.facts))
    }

    fn plan(&self, rank: usize) -> Plan {
        self.plan_for(&self.calls[rank], rank)
    }

    /// Gets a rank's plan for `call`, and fails unless the plan is valid.
    fn plan_for(&self, call: &Call<'_>, rank: usize) -> Plan {
        let plan = self.call_plugin("plan", || self.algorithm.plan(call, &self.facts, rank));
        let result = validate(&plan, call, rank, self.calls.len());
        result.unwrap_or_else(|why| self.fail(CheckError::InvalidPlan { rank, why }));
        plan
    }

    fn plans(&self) -> Vec<Plan> {
        (0..self.calls.len()).map(|rank| self.plan(rank)).collect()
    }

    /// The plans that the case's devices would run, or `None` if they do not fit the FIFOs.
    fn plans_on_devices(&self) -> Option<Vec<Plan>> {
        let devices = self.case.devices.as_ref()?;
        let plan_of = |call: &Call<'_>, rank| Some(self.plan_for(call, rank));
        if !devices.plans_fit(&self.calls[0].shared(), &self.facts, plan_of) {
            return None;
        }
        let mut plans = self.plans();
        plans.iter_mut().zip(self.calls).for_each(|(plan, call)| devices.merge_rounds(plan, call));
        Some(plans)
    }
}

/// Runs `test` for each algorithm and each of the `cases` that it supports. Returns the names of
/// the algorithms that supported none.
fn for_each_supported(
    context: &TestContext,
    cases: impl Iterator<Item = TestCase>,
    mut test: impl FnMut(&mut AlgorithmCase<'_>),
) -> Vec<String> {
    let algorithms = context.start(PluginBox::algorithms);
    let mut unused: Vec<String> = algorithms.iter().map(|a| a.name().into()).collect();
    for case in cases {
        let calls = &case.sample.calls();
        let facts = case.facts();
        for algorithm in algorithms.iter() {
            let mut subject = AlgorithmCase { algorithm, case: &case, calls, facts };
            if subject.cost().is_some() {
                unused.retain(|name| algorithm.name() != name.as_str());
                test(&mut subject);
            }
        }
    }
    unused
}

/// Reports how many calls a rule proved, and the `unused` algorithms, for which it proved none.
fn note_proved(context: &TestContext, proved: usize, unused: &[String]) {
    context.note(format!("{proved} calls proved"));
    if !unused.is_empty() {
        context.note(format!("none of {}", unused.join(", ")));
    }
}

fn start(context: &TestContext) {
    let algorithms = context.start(PluginBox::algorithms);
    ensure!(!algorithms.is_empty(), "it has no algorithms");
    let names: Vec<&str> = algorithms.iter().map(|algorithm| algorithm.name().as_str()).collect();
    let mut seen = HashSet::new();
    for name in &names {
        ensure!(rule::is_usable(name), "one is named {name:?}");
        ensure!(seen.insert(name.to_ascii_lowercase()), "two are named {name:?}");
    }
    context.note(names.join(", "));
}

fn cost(context: &TestContext) {
    let unused =
        for_each_supported(context, cases::provable().chain(cases::very_large()), |subject| {
            if let Some(seconds) = subject.cost().filter(|s| !(s.is_finite() && *s >= 0.0)) {
                subject.fail(format!("the cost is {seconds}"));
            }
        });
    ensure!(unused.is_empty(), "{} supported none of the calls that were tried", unused.join(", "));
}

fn plans(context: &TestContext) {
    prove_each(context, cases::provable());
}

fn rounding(context: &TestContext) {
    prove_each(context, cases::narrow_floats());
}

fn prove_each(context: &TestContext, cases: impl Iterator<Item = TestCase>) {
    let mut proved = 0;
    let unused = for_each_supported(context, cases, |subject| {
        let result = check(subject.calls, &subject.plans(), Guarantee::RoundedOnce, None);
        result.unwrap_or_else(|error| subject.fail(error));
        proved += 1;
    });
    note_proved(context, proved, &unused);
}

fn order(context: &TestContext) {
    let mut proved = 0;
    for_each_supported(context, cases::provable(), |subject| {
        subject.facts.reproducible = true;
        if subject.cost().is_some() && subject.keeps_order() {
            let result = check(subject.calls, &subject.plans(), Guarantee::Reproducible, None);
            result.unwrap_or_else(|error| subject.fail(error));
            proved += 1;
        }
    });
    context.note(format!("{proved} calls proved"));
}

fn device(context: &TestContext) {
    let mut proved = 0;
    let mut skipped = BTreeSet::new();
    let unused = for_each_supported(context, cases::on_devices(), |subject| {
        let calls = subject.calls;
        let devices = subject.case.devices.as_ref();
        let usual = subject.plans_on_devices();
        subject.facts.reproducible = true;
        let keeps_order = subject.cost().is_some() && subject.keeps_order();
        let reproducible = keeps_order.then(|| subject.plans_on_devices()).flatten();

        // The two modes usually have the same plans, and then the stricter check covers both.
        if let Some(plans) = usual.as_ref().filter(|_| usual != reproducible) {
            let result = check(calls, plans, Guarantee::RoundedOnce, devices);
            result.unwrap_or_else(|error| subject.fail(error));
        }
        if let Some(plans) = &reproducible {
            let mode = if usual == reproducible { "" } else { "in reproducible mode, " };
            let result = check(calls, plans, Guarantee::Reproducible, devices);
            result.unwrap_or_else(|error| subject.fail(format!("{mode}{error}")));
        }
        match usual {
            Some(_) => proved += 1,
            None => _ = skipped.insert(subject.algorithm.name().to_string()),
        }
    });
    note_proved(context, proved, &unused);
    if !skipped.is_empty() {
        let names = Vec::from_iter(skipped).join(", ");
        context.note(format!("some calls of {names} do not fit a device's FIFOs"));
    }
}

fn scale(context: &TestContext) {
    for_each_supported(context, cases::very_large(), |subject| {
        // Getting a plan validates it.
        subject.plan(0);
        subject.plan(subject.calls.len() - 1);
    });
}

fn pure(context: &TestContext) {
    let mut digest = DefaultHasher::new();
    // The step is not a multiple of the number of placements, so every placement occurs.
    for_each_supported(context, cases::provable().step_by(5), |subject| {
        let answers = || (subject.cost().map(f64::to_bits), subject.keeps_order(), subject.plan(0));
        let first = answers();
        if answers() != first {
            subject.fail("it gave another answer when it was asked again");
        }
        format!("{first:?}").hash(&mut digest);
    });
    let digest = digest.finish();
    ensure!(
        context.exchange_with_peer(&digest) == digest,
        "two processes got different costs or plans"
    );
}
