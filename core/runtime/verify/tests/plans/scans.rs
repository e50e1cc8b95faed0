//! The checker accepts right plans for scan and exscan, and names each fault that is planted.

use oxccl_abi::{Call, Collective, DataType, ReduceOp};
use oxccl_plan::{Builder, Source};
use oxccl_verify::{Guarantee, check};

use crate::checker::plans;

fn scan() -> Call<'static> {
    Call::new(Collective::SCAN, DataType::F32, 4)
}

fn exscan() -> Call<'static> {
    Call::new(Collective::EXSCAN, DataType::F32, 4)
}

/// The result of checking the plans that `write` gives for 5 ranks.
fn outcome(call: Call<'_>, guarantee: Guarantee, write: impl Fn(&mut Builder<'_>)) -> String {
    check(&[call; 5], &plans(&call, 5, write), guarantee, None)
        .map_or_else(|flaw| flaw.to_string(), |()| "right".into())
}

/// Plans in which each rank reduces the inputs of `ranks_of` that rank, in that order.
fn reducing(ranks_of: impl Fn(usize) -> Vec<usize>) -> impl Fn(&mut Builder<'_>) {
    move |plan| {
        let rank = plan.rank();
        for peer in (0..plan.size()).filter(|&peer| peer != rank) {
            if ranks_of(peer).contains(&rank) {
                plan.send(plan.input(), peer);
            }
        }
        let source = |peer| if peer == rank { plan.input().into() } else { Source::peer(peer) };
        let sources = Vec::from_iter(ranks_of(rank).into_iter().map(source));
        if !sources.is_empty() {
            plan.finish(sources, plan.output());
        }
    }
}

fn inclusive(rank: usize) -> Vec<usize> {
    (0..=rank).collect()
}

fn exclusive(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// A scan in which each rank adds its input to the previous rank's output.
fn chain(plan: &mut Builder<'_>) {
    let rank = plan.rank();
    let previous = rank.checked_sub(1).map(Source::peer);
    plan.finish(previous.into_iter().chain([plan.input().into()]), plan.output());
    if rank + 1 < plan.size() {
        plan.send(plan.output(), rank + 1);
    }
}

#[test]
fn right_plans_pass() {
    assert_eq!(outcome(scan(), Guarantee::Reproducible, reducing(inclusive)), "right");
    assert_eq!(outcome(exscan(), Guarantee::Reproducible, reducing(exclusive)), "right");
}

#[test]
fn a_prefix_that_is_too_short_is_found() {
    let found = outcome(scan(), Guarantee::Any, reducing(|rank| exclusive(rank.max(1))));
    assert_eq!(found, "element 0 of rank 1's output lacks rank 1's input");
    let found =
        outcome(exscan(), Guarantee::Any, reducing(|rank| Vec::from_iter(rank.checked_sub(1))));
    assert_eq!(found, "element 0 of rank 2's output lacks rank 0's input");
}

#[test]
fn a_prefix_that_is_too_long_is_found() {
    let all_reduce = outcome(scan(), Guarantee::Any, reducing(|_| inclusive(4)));
    assert_eq!(
        all_reduce,
        "element 0 of rank 0's output includes rank 1's input, which is not in its prefix"
    );
    let with_own_input = reducing(|rank| if rank == 3 { inclusive(3) } else { exclusive(rank) });
    assert_eq!(
        outcome(exscan(), Guarantee::Any, with_own_input),
        "element 0 of rank 3's output includes rank 3's input, which is not in its prefix"
    );
}

#[test]
fn an_exscan_that_writes_rank_0s_output_is_malformed() {
    for in_place in [false, true] {
        let [mut call, mut like_a_scan] = [exscan(), scan()];
        call.in_place = in_place;
        like_a_scan.in_place = in_place;
        let plans = plans(&like_a_scan, 1, reducing(inclusive));
        assert_eq!(
            check(&[call], &plans, Guarantee::Any, None).unwrap_err().to_string(),
            "rank 0's plan is malformed: step 0 reaches past the end of a buffer"
        );
    }
}

#[test]
fn an_ordered_operator_needs_the_lower_ranks_on_the_left() {
    let backwards = || reducing(|rank| (0..=rank).rev().collect());
    let mut call = scan();
    assert_eq!(outcome(call, Guarantee::Any, backwards()), "right");
    call.op = ReduceOp::ORDERED;
    let found = outcome(call, Guarantee::Any, backwards());
    assert_eq!(found, "element 0 of rank 1's output is not in rank order");
}

#[test]
fn a_chain_is_not_reproducible_and_must_not_round_at_each_hop() {
    let mut call = scan();
    assert_eq!(outcome(call, Guarantee::RoundedOnce, chain), "right");
    let found = outcome(call, Guarantee::Reproducible, chain);
    assert_eq!(found, "element 0 of rank 3's output is not bracketed pairwise and rounded once");
    call = Call::new(Collective::SCAN, DataType::BF16, 4);
    let found = outcome(call, Guarantee::RoundedOnce, chain);
    assert!(
        found.starts_with("element 0 of rank 2's output is rounded to bf16 2 times"),
        "{found}"
    );
}
