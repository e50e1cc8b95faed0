//! An all-reduce through rank 0, with faults.

mod common;

use std::process;

use oxccl_conformance::{Check, Options};
use oxccl_example_algorithm::Star;
use oxccl_sdk::{
    Algorithm, Builder, Call, DataType, Facts, Host, Plugin, ReduceOp, Result, Source,
};

use crate::common::{choose_fault, faults, has};

faults! {
    twin_algorithms: "algorithm.start", "two are named \"faulty\"";
    nan_cost: "algorithm.cost", "the cost is NaN";
    supports_nothing: "algorithm.cost", "faulty supported none";
    deadlocks: "algorithm.plans", "faulty: deadlock";
    forgets_an_input: "algorithm.plans", "rank 0's output";
    shifts_a_span: "algorithm.plans", "steps 0 and 1 use spans that overlap but start at different";
    cuts_long_scratch: "algorithm.plans", "to be sliced only from its start";
    wrong_from_32_ranks: "algorithm.ranks", "lacks rank 31's input, in all_reduce of 64 ";
    wrong_from_1001_ranks: "algorithm.ranks", "lacks rank 1000's input";
    rounds_fp8_at_every_hop: "algorithm.rounding", "is rounded to f8e5m2 3 times";
    sums_backwards: "algorithm.order", "faulty: element 0";
    receives_first: "algorithm.device", "rank 0 waits at step 1 for a message from rank 1";
    overfills_a_fifo: "algorithm.device", "for a free slot to rank 1";
    overfills_a_fifo_at_middling_sizes: "algorithm.device", "for a free slot to rank 1";
    sums_backwards_on_devices: "algorithm.device", "not bracketed pairwise";
    receives_first_if_reproducible: "algorithm.device", "in reproducible mode, deadlock";
    pipelines_on_rank_0_only: "algorithm.device", "call `pipeline` on every rank";
    unbounded_scratch: "algorithm.scale", "scratch";
    cost_by_process: "algorithm.pure", "two processes got different";
}

oxccl_sdk::plugin!(Plugin::new("broken").algorithms(start), export_if = any());

fn start(host: &Host) -> Result<Vec<Box<dyn Algorithm>>> {
    choose_fault(host);
    Ok((0..if has("twin_algorithms") { 2 } else { 1 })
        .map(|_| Box::new(FaultyAlgorithm) as _)
        .collect())
}

struct FaultyAlgorithm;

impl Algorithm for FaultyAlgorithm {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        let is_served = call.op == ReduceOp::SUM && facts.size() > 1 && !has("supports_nothing");
        Star.cost(call, facts).filter(|_| is_served).map(|cost| match () {
            () if has("nan_cost") => f64::NAN,
            () if has("cost_by_process") => process::id().into(),
            () => cost,
        })
    }

    fn keeps_order(&self, _call: &Call<'_>, _facts: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        let input = plan.input();
        let output = plan.output();
        let peers = 1..plan.size();
        let is_on_devices = plan.facts().near.bandwidth > 5e10;
        let is_over_a_chunk = plan.call().bytes(plan.size()) > plan.facts().chunk_bytes;
        let sums_backwards =
            has("sums_backwards") || has("sums_backwards_on_devices") && is_on_devices;
        if has("unbounded_scratch") {
            let scratch = plan.scratch(input.len());
            plan.copy(input, scratch);
        } else if has("deadlocks") {
            plan.receive((plan.rank() + 1) % plan.size(), output);
            plan.send(output, (plan.rank() + plan.size() - 1) % plan.size());
        } else if has("receives_first")
            || has("receives_first_if_reproducible") && plan.facts().reproducible
        {
            exchange(plan, 1, true);
        } else if has("overfills_a_fifo") {
            exchange(plan, 9, false);
        } else if has("overfills_a_fifo_at_middling_sizes") && (4000..50_000).contains(&input.len())
        {
            exchange(plan, input.len() / 1024, false);
        } else if has("pipelines_on_rank_0_only") && plan.rank() > 0 && is_over_a_chunk {
            plan.send(input, 0);
            plan.receive(0, output);
        } else if has("shifts_a_span") && is_over_a_chunk && !plan.call().in_place {
            plan.pipeline(1);
            plan.copy(input, output);
            plan.send(output.part(1, 2), (plan.rank() + 1) % plan.size());
        } else if has("cuts_long_scratch") && is_over_a_chunk {
            plan.pipeline(1);
            plan.scratch(input.len()).part(1, 2);
        } else if has("rounds_fp8_at_every_hop") && plan.call().data_type == DataType::F8E5M2 {
            chain(plan);
        } else if let Some(ranks) = most_ranks().filter(|&ranks| plan.size() > ranks) {
            star_of_the_first(plan, ranks);
        } else if plan.rank() == 0 && (has("forgets_an_input") || sums_backwards) {
            plan.pipeline(plan.size());
            let own = Some(input.into()).filter(|_| sums_backwards);
            plan.finish(peers.clone().rev().map(Source::peer).chain(own), output);
            peers.for_each(|peer| plan.send(output, peer));
        } else {
            Star.plan(plan);
        }
    }
}

/// How many ranks' inputs the algorithm can take, if that is its fault.
fn most_ranks() -> Option<usize> {
    let limits = [("wrong_from_32_ranks", 31), ("wrong_from_1001_ranks", 1000)];
    limits.into_iter().find(|limit| has(limit.0)).map(|limit| limit.1)
}

/// Rank 0 reduces the inputs of only the first `ranks`.
fn star_of_the_first(plan: &mut Builder<'_>, ranks: usize) {
    let (input, output) = (plan.input(), plan.output());
    plan.pipeline(ranks);
    if plan.rank() == 0 {
        plan.finish([input.into()].into_iter().chain((1..ranks).map(Source::peer)), output);
        return (1..plan.size()).for_each(|peer| plan.send(output, peer));
    }
    if plan.rank() < ranks {
        plan.send(input, 0);
    }
    plan.receive(0, output);
}

/// Each rank adds its input to its predecessor's sum, in the call's own type.
fn chain(plan: &mut Builder<'_>) {
    let (input, output) = (plan.input(), plan.output());
    let (rank, last) = (plan.rank(), plan.size() - 1);
    plan.pipeline(1);
    if rank == 0 {
        plan.send(input, 1);
    } else {
        plan.reduce([Source::peer(rank - 1), input.into()], output);
    }
    if rank == last {
        return (0..last).for_each(|peer| plan.send(output, peer));
    }
    if rank > 0 {
        plan.send(output, rank + 1);
    }
    plan.receive(last, output);
}

/// Each rank sends its input to all others in so many `parts`, and reduces those of all ranks. A
/// host runs the sends and the reductions at once, whichever come first in the plan.
fn exchange(plan: &mut Builder<'_>, parts: usize, reduces_first: bool) {
    let rank = plan.rank();
    let size = plan.size();
    let output = plan.output();
    plan.pipeline(size + parts);
    let copy = |part| {
        let input = plan.input().part(part, parts);
        let copy = plan.scratch(input.len());
        plan.copy(input, copy);
        copy
    };
    let inputs = Vec::from_iter((0..parts).map(copy));
    for reduces in [reduces_first, !reduces_first] {
        for (part, &input) in inputs.iter().enumerate() {
            let source = |peer| if peer == rank { input.into() } else { Source::peer(peer) };
            if reduces {
                plan.finish((0..size).map(source), output.part(part, parts));
            } else {
                (0..size).filter(|&peer| peer != rank).for_each(|peer| plan.send(input, peer));
            }
        }
    }
}

#[test]
fn plans_that_deadlock_only_on_a_device_break_no_other_rule() {
    let report = common::check("receives_first", &[], 30);
    assert_eq!(report.broken(), ["algorithm.device"], "{report}");
}

#[test]
fn the_ranks_that_are_asked_for_replace_the_samples() {
    let mut options = Options::default();
    options.ranks = vec![19, 45];
    options.rules = vec!["algorithm.ranks".into()];
    let report =
        Check::linked(&ENTRY).set("FAULT", "wrong_from_32_ranks").options(options).report();
    assert!(report.to_string().contains(", 45 ranks on hosts"), "{report}");
}
