//! Kernel plans, on the [model](super::kernel_plan_model).

use std::collections::BTreeSet;

use oxccl_abi::{Call, Collective, DataType, Facts, Operand, Place, Plan, Step};
use oxccl_plan::Layout;
use oxccl_select::PlanTarget;
use oxccl_verify::{DeviceLayout, Guarantee, check};

use super::{
    chooser,
    kernel_plan_model::{Model, base, lower},
    random_plans,
};
use crate::{buffer_config, kernel_plan::PlanContext};

/// Where a rank's output starts, unless its call is in place.
const OUTPUT: u64 = 1 << 32;

fn context(rank: usize, size: usize) -> PlanContext {
    PlanContext { rank, size, is_built_in: true }
}

fn hosts(placement: &[usize]) -> Vec<u32> {
    (0..).zip(placement).flat_map(|(host, &ranks)| vec![host; ranks]).collect()
}

#[test]
fn plans_that_pass_the_checker_do_not_deadlock_as_kernel_plans() {
    let call = Call::new(Collective::ALL_GATHER, DataType::U32, 0);
    let mut random = fastrand::Rng::with_seed(2);
    let mut passed = 0;
    for _ in 0..2000 {
        let size = random.usize(2..5);
        let devices = buffer_config::devices(&vec![0; size], vec![true; size], None, true);
        let mut plans = random_plans(&mut random, &call, size);
        // With a single operand, every send can be merged into the step before it.
        let steps = plans.iter_mut().flat_map(|plan| plan.steps.iter_mut());
        let operands = steps.flat_map(|step| step.inputs.iter_mut().chain([&mut step.output]));
        operands.filter(|it| it.place == Place::SCRATCH).for_each(|operand| operand.at = 0);
        if check(&vec![call; size], &plans, Guarantee::Any, Some(&devices)).is_ok() {
            let rank =
                |rank| lower(&plans[rank], &call, context(rank, size), &devices, [0; 2], false);
            let calls = Vec::from_iter((0..size).map(rank));
            assert!(Model::default().run(&calls, devices.slots() + 1, &mut random), "{plans:?}");
            passed += 1;
        }
    }
    assert!(passed > 300, "{passed}");
}

fn input(rank: usize, at: usize) -> u32 {
    ((rank + 1) * 1_000_003 + at * (rank + 7)) as u32
}

/// What `rank` must get at `at` in its output.
fn expected(call: &Call<'_>, rank: usize, size: usize, at: usize) -> u32 {
    let sum = |ranks: usize, at| (0..ranks).fold(0, |sum: u32, it| sum.wrapping_add(input(it, at)));
    let (block, within) = (at / call.count, at % call.count);
    match call.collective {
        Collective::ALL_REDUCE | Collective::REDUCE => sum(size, at),
        Collective::SCAN => sum(rank + 1, at),
        Collective::REDUCE_SCATTER => sum(size, rank * call.count + at),
        Collective::BROADCAST => input(call.root, at),
        Collective::SCATTER => input(call.root, rank * call.count + at),
        Collective::ALL_GATHER | Collective::GATHER => input(block, within),
        _ => input(block, rank * call.count + within),
    }
}

/// Runs each algorithm that can serve `call`, and returns their names and the parts read in place.
fn run_each_algorithm(
    call: Call<'static>,
    hosts: &[u32],
    only: Option<&str>,
    random: &mut fastrand::Rng,
) -> (BTreeSet<String>, usize) {
    let size = hosts.len();
    let chooser = chooser();
    let devices = DeviceLayout::new(hosts, vec![true; size], 64 << 10);
    let target = PlanTarget::new(Facts::new(hosts, true), Some(&devices));
    let mut found = (BTreeSet::new(), 0);
    for choice in chooser.candidates(&call, &target).unwrap() {
        let name = chooser.name(&choice);
        if !chooser.may_run(&choice, &call, &target) || only.is_some_and(|only| only != name) {
            continue;
        }
        let mut model = Model::default();
        let mut outputs = Vec::new();
        let all_to_all_in_place = random.bool();
        let lower_rank = |rank: usize| {
            let mut call = call;
            let layout = Layout::new(&call, rank, size);
            let is_all_to_all = call.collective == Collective::ALL_TO_ALL;
            call.in_place = layout.input_len().min(layout.output_len()) > 0
                && if is_all_to_all { all_to_all_in_place } else { random.bool() };
            let layout = Layout::new(&call, rank, size);
            let start = |place| {
                let extent = layout.extent(Operand { place, wide: false, at: 0 }, 0, 1).unwrap();
                4 * extent.range.start as u64
            };
            let output = start(Place::OUTPUT) + if call.in_place { 0 } else { OUTPUT };
            for at in 0..layout.input_len() {
                *model.element(base(rank) + start(Place::INPUT) + 4 * at as u64) = input(rank, at);
            }
            outputs.push((base(rank) + output, layout.output_len()));
            let plan = chooser.plan(&choice, &call, &target, rank).unwrap();
            let buffers = [start(Place::INPUT), output];
            lower(&plan, &call, context(rank, size), &devices, buffers, random.u8(..4) > 0)
        };
        let calls = Vec::from_iter((0..size).map(lower_rank));
        assert!(model.run(&calls, devices.slots() + 1, random), "{name} deadlocks in {call:?}");
        for (rank, (start, len)) in outputs.into_iter().enumerate() {
            let is_wrong = |&at: &usize| {
                *model.element(start + 4 * at as u64) != expected(&call, rank, size, at)
            };
            assert_eq!((0..len).find(is_wrong), None, "{name}, rank {rank} of {hosts:?}, {call:?}");
        }
        found.0.insert(name.into());
        found.1 += model.parts_read_in_place;
    }
    found
}

#[test]
fn every_algorithm_is_right_however_far_blocks_and_ranks_drift_apart() {
    use Collective as C;
    let mut random = fastrand::Rng::with_seed(3);
    let mut seen = BTreeSet::new();
    let mut read_in_place = 0;
    for placement in [&[2][..], &[3], &[4], &[6], &[2, 2], &[1, 3, 1]] {
        let hosts = hosts(placement);
        for collective in [
            C::ALL_REDUCE,
            C::REDUCE,
            C::SCAN,
            C::REDUCE_SCATTER,
            C::BROADCAST,
            C::SCATTER,
            C::ALL_GATHER,
            C::GATHER,
            C::ALL_TO_ALL,
        ] {
            // The first count fits in a slot, where algorithms may split a buffer as they like.
            let blocks = if collective == C::ALL_REDUCE { hosts.len() } else { 1 };
            for count in [random.usize(1500..2700), blocks * random.usize(20_000..40_000)] {
                let mut call = Call::new(collective, DataType::U32, count);
                call.root = if collective.is_rooted() { random.usize(..hosts.len()) } else { 0 };
                let (names, parts) = run_each_algorithm(call, &hosts, None, &mut random);
                seen.extend(names);
                read_in_place += parts;
            }
        }
    }
    assert_eq!(seen, chooser().names().into_iter().map(String::from).collect());
    assert!(read_in_place > 1000, "{read_in_place}");
}

#[test]
fn calls_that_are_too_large_for_one_kernel_plan_are_right() {
    let mut random = fastrand::Rng::with_seed(4);
    for (name, size, count) in
        [("oneshot", 131, 700), ("ring", 20, 20 * 17_000), ("twoshot", 70, 9000)]
    {
        let call = Call::new(Collective::ALL_REDUCE, DataType::U32, count);
        let (names, _) = run_each_algorithm(call, &vec![0; size], Some(name), &mut random);
        assert_eq!(names.len(), 1, "{name}");
    }
}

#[test]
fn the_usual_calls_of_up_to_16_devices_are_one_kernel_plan_at_any_size() {
    let chooser = chooser();
    for size in 1..=16 {
        let hosts = vec![0; size];
        let devices = buffer_config::devices(&hosts, vec![true; size], None, true);
        let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
        for &collective in Collective::ALL.iter().filter(|it| !it.is_uneven()) {
            for (data_type, bytes) in [DataType::F32, DataType::BF16]
                .into_iter()
                .flat_map(|it| (3..=33).step_by(3).map(move |power| (it, 1_usize << power)))
            {
                let is_empty = collective == Collective::BARRIER;
                let count = if is_empty { 0 } else { bytes / data_type.size().unwrap() };
                let mut call = Call::new(collective, data_type, count);
                call.in_place = bytes % 7 == 1 && !collective.is_rooted();
                let choice = chooser.choose(&call, &target).unwrap();
                for rank in [0, size - 1] {
                    let plan = chooser.plan(&choice, &call, &target, rank).unwrap();
                    let lowered = lower(&plan, &call, context(rank, size), &devices, [0; 2], false);
                    let mut kernel_plans = Vec::new();
                    lowered.add_kernel_plans([0; 2], &mut kernel_plans);
                    assert_eq!(
                        kernel_plans.len(),
                        1,
                        "{} on {size}: {call:?}",
                        chooser.name(&choice)
                    );
                }
            }
        }
    }
}

/// The position of the step at `index` among those of its plan that `is_like` it.
fn position(plan: &Plan, index: usize, is_like: impl Fn(&Step) -> bool) -> usize {
    plan.steps[..index].iter().filter(|step| is_like(step)).count()
}

/// The rule on which `in_place.rs` relies.
#[test]
fn an_all_reduce_overwrites_what_it_sent_only_with_an_answer_to_that_message() {
    let chooser = chooser();
    let mut answers = 0;
    let one_host = (2..=17).map(|size| vec![size]);
    for placement in one_host.chain([vec![4, 4], vec![8, 8, 8], vec![3, 2], vec![1, 5, 2]]) {
        let hosts = hosts(&placement);
        let size = hosts.len();
        let devices = DeviceLayout::new(&hosts, vec![true; size], 512 << 10);
        let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
        for (count, peer_in_place) in
            [100_000, 10_000_000].into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let mut call = Call::new(Collective::ALL_REDUCE, DataType::F32, count);
            let mut peer_call = call;
            (call.in_place, peer_call.in_place) = (true, peer_in_place);
            let choices = chooser.candidates(&call, &target).unwrap();
            for choice in choices.iter().filter(|it| chooser.may_run(it, &call, &target)) {
                let plans = |call| {
                    Vec::from_iter(
                        (0..size).map(|it| chooser.plan(choice, call, &target, it).unwrap()),
                    )
                };
                let peer_plans = plans(&peer_call);
                for (rank, plan) in plans(&call).iter().enumerate() {
                    let layout = Layout::new(&call, rank, size);
                    let extent =
                        |operand, step: &Step| layout.extent(operand, step.count, plan.chunk);
                    let sends_to = |peer| move |step: &Step| step.output.peer() == Some(peer);
                    let receives_from = |peer| {
                        move |step: &Step| step.inputs.iter().any(|it| it.peer() == Some(peer))
                    };
                    for (at, send) in plan.steps.iter().enumerate() {
                        let Some(peer) = send.output.peer() else { continue };
                        let is_answer = |step: &Step| {
                            step.inputs[0].peer() == Some(peer)
                                && step.output.place == Place::OUTPUT
                                && extent(step.output, step) == extent(send.inputs[0], send)
                        };
                        let Some(later) = plan.steps[at..].iter().position(is_answer) else {
                            continue;
                        };
                        let theirs = &peer_plans[peer].steps;
                        let order = |is_like: &dyn Fn(&Step) -> bool, position| {
                            let found =
                                theirs.iter().enumerate().filter(|it| is_like(it.1)).nth(position);
                            found.map(|(index, step)| (step.lag, index)).unwrap()
                        };
                        let read = order(&receives_from(rank), position(plan, at, sends_to(peer)));
                        let answered =
                            order(&sends_to(rank), position(plan, at + later, receives_from(peer)));
                        assert!(read < answered, "{} on {placement:?}", chooser.name(choice));
                        answers += 1;
                    }
                }
            }
        }
    }
    assert!(answers > 1000, "{answers}");
}
