//! The checker accepts a right plan, and names each fault that is planted in it.

use oxccl_abi::{BUFFERED_BYTES, Call, Collective, DataType, Facts, Place, Plan, ReduceOp};
use oxccl_plan::{Builder, Source};
use oxccl_verify::{Guarantee, check};

fn all_reduce(count: usize) -> Call<'static> {
    Call::new(Collective::ALL_REDUCE, DataType::F32, count)
}

fn in_place(mut call: Call<'static>) -> Call<'static> {
    call.in_place = true;
    call
}

pub(crate) fn plans(call: &Call<'_>, size: usize, write: impl Fn(&mut Builder<'_>)) -> Vec<Plan> {
    let hosts = vec![0; size];
    let plan = |rank| {
        let mut builder = Builder::new(call, &Facts::new(&hosts, true), rank);
        write(&mut builder);
        builder.build()
    };
    (0..size).map(plan).collect()
}

fn check_result(call: Call<'_>, plans: &[Plan]) -> String {
    check(&vec![call; plans.len()], plans, Guarantee::Any, None)
        .map_or_else(|flaw| flaw.to_string(), |()| "right".into())
}

fn send_to_all(plan: &mut Builder<'_>) {
    let rank = plan.rank();
    (0..plan.size()).filter(|&peer| peer != rank).for_each(|peer| plan.send(plan.input(), peer));
}

fn sources(plan: &Builder<'_>) -> Vec<Source> {
    let source = |peer| if peer == plan.rank() { plan.input().into() } else { Source::peer(peer) };
    (0..plan.size()).map(source).collect()
}

fn exchange(plan: &mut Builder<'_>) {
    send_to_all(plan);
    plan.finish(sources(plan), plan.output());
}

#[test]
fn a_right_plan_passes() {
    for call in [all_reduce(10), in_place(all_reduce(10)), all_reduce(1 << 20), all_reduce(0)] {
        assert_eq!(check_result(call, &plans(&call, 3, exchange)), "right");
    }
}

#[test]
fn a_dropped_element_is_found() {
    let call = all_reduce(10);
    let mut plans = plans(&call, 2, exchange);
    plans.iter_mut().flat_map(|plan| &mut plan.steps).for_each(|step| step.count = 9);
    assert_eq!(check_result(call, &plans), "element 9 of rank 0's output is never written");
}

#[test]
fn a_missing_input_is_found() {
    let call = all_reduce(4);
    let plans = plans(&call, 2, |plan| plan.finish([plan.input().into()], plan.output()));
    assert_eq!(check_result(call, &plans), "element 0 of rank 0's output lacks rank 1's input");
}

#[test]
fn a_double_add_is_found() {
    let call = all_reduce(4);
    let plans = plans(&call, 2, |plan| {
        exchange(plan);
        plan.finish([plan.output().into(), plan.input().into()], plan.output());
    });
    assert_eq!(check_result(call, &plans), "step 2 of rank 1 includes rank 1's input twice");
}

#[test]
fn counting_on_more_buffering_than_links_have_is_a_deadlock() {
    let fits = in_place(all_reduce(BUFFERED_BYTES / 4));
    assert_eq!(check_result(fits, &plans(&fits, 2, exchange)), "right");
    let over = in_place(all_reduce(BUFFERED_BYTES / 4 + 1));
    let found = check_result(over, &plans(&over, 2, exchange));
    assert_eq!(found, "deadlock: rank 0 waits at step 0, rank 1 waits at step 0");
}

#[test]
fn a_plan_that_is_safe_only_out_of_place_races_in_place() {
    let plans = plans(&all_reduce(4), 2, exchange);
    let found = check_result(in_place(all_reduce(4)), &plans);
    assert_eq!(found, "on rank 0, steps 0 and 1 touch the same elements in no fixed order");
}

#[test]
fn a_shifted_range_that_would_race_with_the_next_round_is_refused() {
    let call = all_reduce(1 << 20);
    let plans = plans(&call, 1, |plan| {
        plan.pipeline(1);
        plan.finish([plan.input().into()], plan.output());
        let scratch = plan.scratch(1 << 19);
        plan.copy(plan.output().slice(1..(1 << 19) + 1), scratch);
    });
    let found = check_result(call, &plans);
    assert!(found.contains("steps 0 and 1 use spans that overlap"), "{found}");
    assert!(found.contains("`pipeline` allows only inside one chunk"), "{found}");
}

#[test]
fn an_order_that_differs_between_ranks_is_found() {
    let call = all_reduce(4);
    let plans = plans(&call, 3, |plan| {
        send_to_all(plan);
        let mut sources = sources(plan);
        sources.rotate_left(plan.rank());
        plan.finish(sources, plan.output());
    });
    assert_eq!(check_result(call, &plans), "ranks 0 and 1 compute element 0 in different orders");
}

#[test]
fn a_rounding_that_differs_between_ranks_is_found() {
    let call = Call::new(Collective::ALL_REDUCE, DataType::BF16, 4);
    let plans = plans(&call, 3, |plan| {
        send_to_all(plan);
        let sources = sources(plan);
        let partial = if plan.rank() == 2 { plan.scratch(4) } else { plan.wide_scratch(4) };
        plan.reduce([sources[0], sources[1]], partial);
        plan.finish([partial.into(), sources[2]], plan.output());
    });
    assert_eq!(check_result(call, &plans), "ranks 0 and 2 compute element 0 in different orders");
}

#[test]
fn an_order_that_all_ranks_share_may_still_not_be_the_reproducible_one() {
    let call = all_reduce(4);
    let calls = [call; 4];
    assert_eq!(check(&calls, &plans(&call, 4, exchange), Guarantee::Reproducible, None), Ok(()));
    let left_to_right = plans(&call, 4, |plan| {
        send_to_all(plan);
        let sources = sources(plan);
        plan.reduce(sources[..3].iter().copied(), plan.output());
        plan.finish([plan.output().into(), sources[3]], plan.output());
    });
    assert_eq!(check_result(call, &left_to_right), "right");
    let flaw =
        check(&calls, &left_to_right, Guarantee::Reproducible, None).unwrap_err().to_string();
    assert_eq!(flaw, "element 0 of rank 0's output is not bracketed pairwise and rounded once");
}

#[test]
fn a_partial_result_that_is_rounded_is_found() {
    let flaw = |op, is_wide: bool| {
        let mut call = Call::new(Collective::REDUCE, DataType::BF16, 4);
        call.op = op;
        let plans = plans(&call, 3, |plan| {
            if plan.rank() > 0 {
                return plan.send(plan.input(), 0);
            }
            let partial = if is_wide { plan.wide_scratch(4) } else { plan.scratch(4) };
            plan.reduce([plan.input().into(), Source::peer(1)], partial);
            plan.finish([partial.into(), Source::peer(2)], plan.output());
        });
        check(&[call; 3], &plans, Guarantee::RoundedOnce, None).err().map(|flaw| flaw.to_string())
    };
    let found = flaw(ReduceOp::SUM, false).unwrap();
    assert!(
        found.starts_with("element 0 of rank 0's output is rounded to bf16 2 times"),
        "{found}"
    );
    assert_eq!([flaw(ReduceOp::SUM, true), flaw(ReduceOp::MAX, false)], [None, None]);
}

#[test]
fn lags_that_pair_a_send_with_another_receive_are_found() {
    let call = Call::new(Collective::BROADCAST, DataType::F32, 1 << 20);
    let with_lags = |lags: [usize; 2]| {
        let plans = plans(&call, 2, |plan| {
            plan.pipeline(0);
            for (half, lag) in lags.into_iter().enumerate() {
                let output = plan.output().part(half, 2);
                if plan.rank() == 0 {
                    plan.send(plan.input().part(half, 2), 1);
                    plan.copy(plan.input().part(half, 2), output);
                } else {
                    plan.lag(lag);
                    plan.receive(0, output);
                }
            }
        });
        check_result(call, &plans)
    };
    assert_eq!(with_lags([1, 1]), "right");
    let found = "step 0 of rank 1 is receive 0 from rank 0, but their lags pair it with send 1";
    assert_eq!(with_lags([1, 2]), found);
}

#[test]
fn steps_that_share_scratch_must_lag_alike() {
    let call = all_reduce(1 << 20);
    let plans = plans(&call, 1, |plan| {
        plan.pipeline(1);
        let scratch = plan.scratch(1 << 20);
        plan.finish([plan.input().into()], scratch);
        plan.lag(1);
        plan.copy(scratch, plan.output());
    });
    assert!(
        check_result(call, &plans).ends_with("step 1 shares scratch with a step that lags less")
    );
}

#[test]
fn operators_get_what_they_need() {
    let reversed_and_unfinished = |plan: &mut Builder<'_>| {
        send_to_all(plan);
        plan.reduce(sources(plan).into_iter().rev(), plan.output());
    };
    for (op, expected) in [
        (ReduceOp::SUM, "right"),
        (ReduceOp::ORDERED, "element 0 of rank 0's output is not in rank order"),
        (ReduceOp::AVERAGE, "element 0 of rank 0's output is an average that was not divided"),
        (ReduceOp::SCALED_SUM, "element 0 of rank 0's output holds an input that was not scaled"),
    ] {
        let plans = plans(&all_reduce(4), 2, reversed_and_unfinished);
        let mut call = all_reduce(4);
        call.op = op;
        assert_eq!(check_result(call, &plans), expected);
    }
}

#[test]
fn a_block_in_the_wrong_place_is_found() {
    let call = Call::new(Collective::ALL_GATHER, DataType::U8, 2);
    let plans = plans(&call, 2, |plan| {
        let rank = plan.rank();
        let peer = 1 - plan.rank();
        plan.send(plan.input(), peer);
        plan.copy(plan.input(), plan.output_block(peer));
        plan.receive(peer, plan.output_block(rank));
    });
    assert_eq!(check_result(call, &plans), "element 0 of rank 0's output is not from rank 0");
}

#[test]
fn messages_must_match_and_be_received() {
    let call = all_reduce(4);
    let mut short = plans(&call, 2, exchange);
    short[0].steps[0].count = 3;
    assert_eq!(
        check_result(call, &short),
        "step 1 of rank 1 expects 4 of 4 4-byte elements from rank 0, which sends 3 of 3 4-byte \
         elements"
    );
    let extra = plans(&call, 2, |plan| {
        exchange(plan);
        send_to_all(plan);
    });
    assert_eq!(check_result(call, &extra), "rank 0 sends a message that rank 1 never receives");
}

#[test]
fn a_barrier_that_signals_too_soon_is_found() {
    let call = Call::new(Collective::BARRIER, DataType::U8, 0);
    let disseminate = |fenced: bool| {
        plans(&call, 4, |plan| {
            for distance in [1, 2] {
                plan.send(plan.input(), (plan.rank() + distance) % 4);
                plan.receive((plan.rank() + 4 - distance) % 4, plan.output());
                if fenced {
                    plan.fence();
                }
            }
        })
    };
    assert_eq!(check_result(call, &disseminate(true)), "right");
    let found = check_result(call, &disseminate(false));
    assert_eq!(found, "rank 0 can leave the barrier before rank 1 enters it");
}

#[test]
fn a_plan_that_could_harm_memory_is_malformed() {
    let call = all_reduce(4);
    type Damage = fn(&mut Plan);
    let damages: [(Damage, &str); 8] = [
        (|plan| plan.chunk = 0, "its chunk is empty"),
        (|plan| plan.scratch = usize::MAX / 2, "bytes of scratch"),
        (|plan| plan.steps[1].output.at = 1, "step 1 reaches past the end of a buffer"),
        (|plan| plan.steps[0].inputs[0].at = usize::MAX, "step 0 reaches past the end"),
        (|plan| plan.steps[1].output.place = Place::INPUT, "step 1 writes the input"),
        (|plan| plan.steps[0].output.at = 2, "step 0 names a peer"),
        (|plan| plan.steps[0].after.push(1), "step 0 waits for a later step"),
        (|plan| plan.steps[1].output.wide = true, "step 1 widens a type"),
    ];
    for (damage, expected) in damages {
        let mut plans = plans(&call, 2, exchange);
        damage(&mut plans[0]);
        let found = check_result(call, &plans);
        assert!(
            found.starts_with("rank 0's plan is malformed") && found.contains(expected),
            "{found}"
        );
    }
}
