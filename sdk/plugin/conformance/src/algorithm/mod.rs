//! The rules for `Algorithm`s.

mod cases;

use std::{
    collections::{BTreeSet, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use oxccl_abi::{AlgorithmBox, Call, Facts, Outcome, Plan, PluginBox};
use oxccl_verify::{CheckError, Guarantee, check, validate};

use self::cases::Case;
use crate::{
    probe::{Probe, attempt, demand, fail},
    rule::{self, Rule},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::alone("algorithm.start", start, "it starts, with names that NCCL_ALGO can select")
        .basic(),
    Rule::alone("algorithm.cost", cost, "each serves some call, in a time that is a number"),
    Rule::alone("algorithm.plans", plans, "the plans of all ranks carry out the call"),
    Rule::alone("algorithm.order", order, "a plan that claims the reproducible order keeps it"),
    Rule::alone("algorithm.device", device, "the plans also work in the order of a device"),
    Rule::alone("algorithm.scale", scale, "a vast call's plan is valid, and its scratch bounded"),
    Rule::paired("algorithm.pure", pure, "every process gets the same answers, every time"),
];

/// An algorithm, and a case that it is asked about.
struct Question<'a> {
    algorithm: &'a AlgorithmBox,
    case: &'a Case,
    calls: &'a [Call<'a>],
    facts: Facts<'a>,
}

impl Question<'_> {
    fn fail(&self, how: impl std::fmt::Display) -> ! {
        fail(format!("{}: {how}, in {}", self.algorithm.name(), self.case))
    }

    fn ask<T>(&self, name: &'static str, code: impl FnOnce() -> Outcome<T>) -> T {
        attempt(name, code).unwrap_or_else(|why| self.fail(why))
    }

    fn cost(&self) -> Option<f64> {
        self.ask("cost", || self.algorithm.cost(&self.calls[0].shared(), &self.facts)).into()
    }

    fn keeps_order(&self) -> bool {
        let call = self.calls[0].shared();
        call.collective.reduces()
            && self.ask("keeps_order", || self.algorithm.keeps_order(&call, &self.facts))
    }

    fn plan(&self, rank: usize) -> Plan {
        self.plan_for(&self.calls[rank], rank)
    }

    /// A rank's plan for `call`, which must be valid.
    fn plan_for(&self, call: &Call<'_>, rank: usize) -> Plan {
        let plan = self.ask("plan", || self.algorithm.plan(call, &self.facts, rank));
        let verdict = validate(&plan, call, rank, self.calls.len());
        verdict.unwrap_or_else(|why| self.fail(CheckError::InvalidPlan { rank, why }));
        plan
    }

    fn plans(&self) -> Vec<Plan> {
        (0..self.calls.len()).map(|rank| self.plan(rank)).collect()
    }

    /// The plans that the case's devices would run, unless another algorithm would get the call.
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

/// Gives `test` each algorithm with each of the `cases` that it serves. Returns the names of the
/// algorithms that served none.
fn served(
    probe: &Probe,
    cases: impl Iterator<Item = Case>,
    mut test: impl FnMut(&mut Question<'_>),
) -> Vec<String> {
    let algorithms = probe.start(PluginBox::algorithms);
    let mut idle: Vec<String> = algorithms.iter().map(|a| a.name().into()).collect();
    for case in cases {
        let (calls, facts) = (&case.sample.calls(), case.facts());
        for algorithm in algorithms.iter() {
            let mut question = Question { algorithm, case: &case, calls, facts };
            if question.cost().is_some() {
                idle.retain(|name| algorithm.name() != name.as_str());
                test(&mut question);
            }
        }
    }
    idle
}

/// Reports how many calls a rule proved, and the `idle` algorithms, of which it proved none.
fn note_proved(probe: &Probe, proved: usize, idle: &[String]) {
    probe.note(format!("{proved} calls proved"));
    if !idle.is_empty() {
        probe.note(format!("none of {}", idle.join(", ")));
    }
}

fn start(probe: &Probe) {
    let algorithms = probe.start(PluginBox::algorithms);
    demand!(!algorithms.is_empty(), "it has no algorithms");
    let names: Vec<&str> = algorithms.iter().map(|algorithm| algorithm.name().as_str()).collect();
    let mut seen = HashSet::new();
    for name in &names {
        demand!(rule::is_usable(name), "one is named {name:?}");
        demand!(seen.insert(name.to_ascii_lowercase()), "two are named {name:?}");
    }
    probe.note(names.join(", "));
}

fn cost(probe: &Probe) {
    let idle = served(probe, cases::provable().chain(cases::vast()), |question| {
        if let Some(seconds) = question.cost().filter(|s| !(s.is_finite() && *s >= 0.0)) {
            question.fail(format!("the cost is {seconds}"));
        }
    });
    demand!(idle.is_empty(), "{} served none of the calls that were tried", idle.join(", "));
}

fn plans(probe: &Probe) {
    let mut proved = 0;
    let idle = served(probe, cases::provable(), |question| {
        let verdict = check(question.calls, &question.plans(), Guarantee::RoundedOnce, None);
        verdict.unwrap_or_else(|flaw| question.fail(flaw));
        proved += 1;
    });
    note_proved(probe, proved, &idle);
}

fn order(probe: &Probe) {
    let mut proved = 0;
    served(probe, cases::provable(), |question| {
        question.facts.reproducible = true;
        if question.cost().is_some() && question.keeps_order() {
            let verdict = check(question.calls, &question.plans(), Guarantee::Reproducible, None);
            verdict.unwrap_or_else(|flaw| question.fail(flaw));
            proved += 1;
        }
    });
    probe.note(format!("{proved} calls proved"));
}

fn device(probe: &Probe) {
    let mut proved = 0;
    let mut passed_over = BTreeSet::new();
    let idle = served(probe, cases::on_devices(), |question| {
        let (calls, devices) = (question.calls, question.case.devices.as_ref());
        let usual = question.plans_on_devices();
        question.facts.reproducible = true;
        let keeps_order = question.cost().is_some() && question.keeps_order();
        let reproducible = keeps_order.then(|| question.plans_on_devices()).flatten();

        // Mostly the two modes have the same plans, and then the stricter check does for both.
        if let Some(plans) = usual.as_ref().filter(|_| usual != reproducible) {
            let verdict = check(calls, plans, Guarantee::RoundedOnce, devices);
            verdict.unwrap_or_else(|flaw| question.fail(flaw));
        }
        if let Some(plans) = &reproducible {
            let mode = if usual == reproducible { "" } else { "in reproducible mode, " };
            let verdict = check(calls, plans, Guarantee::Reproducible, devices);
            verdict.unwrap_or_else(|flaw| question.fail(format!("{mode}{flaw}")));
        }
        match usual {
            Some(_) => proved += 1,
            None => _ = passed_over.insert(question.algorithm.name().to_string()),
        }
    });
    note_proved(probe, proved, &idle);
    if !passed_over.is_empty() {
        let names = Vec::from_iter(passed_over).join(", ");
        probe.note(format!("some calls of {names} do not fit a device's pipes"));
    }
}

fn scale(probe: &Probe) {
    served(probe, cases::vast(), |question| {
        // Getting a plan validates it.
        question.plan(0);
        question.plan(question.calls.len() - 1);
    });
}

fn pure(probe: &Probe) {
    let mut digest = DefaultHasher::new();
    // Not a multiple of the number of placements, so that all of them come up.
    served(probe, cases::provable().step_by(5), |question| {
        let answers =
            || (question.cost().map(f64::to_bits), question.keeps_order(), question.plan(0));
        let first = answers();
        if answers() != first {
            question.fail("it gave another answer when it was asked again");
        }
        format!("{first:?}").hash(&mut digest);
    });
    let digest = digest.finish();
    demand!(probe.swap(&digest) == digest, "two processes got different costs or plans");
}
