//! The checker under a device's rule, and the plans that devices are given.

use oxccl_abi::{Call, Collective, DataType, Facts, Plan};
use oxccl_plan::{Builder, Source};
use oxccl_verify::{DeviceLayout, Guarantee, bursts, check, validate};

const SMALL_SLOT: usize = 64 << 10;
const LARGE_SLOT: usize = 16 << 20;

/// A call among ranks of one host, whose FIFOs have 8 slots.
struct DeviceCase {
    call: Call<'static>,
    plans: Vec<Plan>,
}

impl DeviceCase {
    fn new(call: Call<'static>, size: usize, write: impl Fn(&mut Builder<'_>)) -> Self {
        let hosts = vec![0; size];
        let plan = |rank| {
            let mut builder = Builder::new(&call, &Facts::new(&hosts, true), rank);
            write(&mut builder);
            builder.build()
        };
        Self { call, plans: (0..size).map(plan).collect() }
    }

    /// The checker's result where `places` has a `D` for each rank that is on a device.
    fn check_result(&self, places: &str, slot_bytes: usize) -> String {
        let devices = devices(places, slot_bytes);
        let mut plans = self.plans.clone();
        plans.iter_mut().for_each(|plan| devices.merge_rounds(plan, &self.call));
        let devices = places.contains('D').then_some(&devices);
        let check_result = check(&vec![self.call; plans.len()], &plans, Guarantee::Any, devices);
        check_result.map_or_else(|flaw| flaw.to_string(), |()| "right".into())
    }
}

fn devices(places: &str, slot_bytes: usize) -> DeviceLayout {
    let on_device = places.chars().map(|place| place == 'D').collect();
    DeviceLayout::new(&vec![0; places.len()], on_device, slot_bytes)
}

fn all_gather(count: usize) -> Call<'static> {
    Call::new(Collective::ALL_GATHER, DataType::F32, count)
}

/// An all-gather of two ranks that sends all of so many `parts`, and then receives them.
fn swap(parts: usize) -> DeviceCase {
    DeviceCase::new(all_gather(10_000), 2, |plan| {
        let input = plan.input();
        let peer = 1 - plan.rank();
        (0..parts).for_each(|part| plan.send(input.part(part, parts), peer));
        (0..parts).for_each(|part| plan.receive(peer, plan.output_block(peer).part(part, parts)));
        plan.copy(input, plan.output_block(plan.rank()));
    })
}

#[test]
fn a_device_runs_no_step_before_an_earlier_one_is_over() {
    let job = DeviceCase::new(all_gather(4), 2, |plan| {
        let peer = 1 - plan.rank();
        plan.receive(peer, plan.output_block(peer));
        plan.send(plan.input(), peer);
        plan.copy(plan.input(), plan.output_block(plan.rank()));
    });
    assert_eq!(["hh", "Dh"].map(|places| job.check_result(places, SMALL_SLOT)), ["right"; 2]);
    assert_eq!(
        job.check_result("DD", SMALL_SLOT),
        "deadlock: rank 0 waits at step 0 for a message from rank 1, \
         rank 1 waits at step 0 for a message from rank 0"
    );
}

#[test]
fn a_fifo_holds_as_many_messages_as_it_has_slots() {
    assert_eq!(swap(8).check_result("DD", SMALL_SLOT), "right");
    assert_eq!(swap(9).check_result("hh", SMALL_SLOT), "right");
    assert_eq!(
        swap(9).check_result("DD", SMALL_SLOT),
        "deadlock: rank 0 waits at step 8 for a free slot to rank 1, \
         rank 1 waits at step 8 for a free slot to rank 0"
    );
    let between_hosts = DeviceLayout::new(&[0, 1], vec![true; 2], SMALL_SLOT);
    let is_right = |job: DeviceCase| {
        check(&[job.call; 2], &job.plans, Guarantee::Any, Some(&between_hosts)).is_ok()
    };
    assert_eq!([16, 17].map(swap).map(is_right), [true, false]);
}

#[test]
fn the_steps_of_a_batch_wait_together() {
    // Rank 0 takes nine parts from rank 1, and the first in a batch with the one message of rank 2.
    // That comes only after rank 1 has sent all nine, for which the first slot must be free.
    let job = |is_one_batch: bool| {
        DeviceCase::new(Call::new(Collective::GATHER, DataType::F32, 90), 3, move |plan| {
            let input = plan.input();
            let nothing = plan.input().slice(0..0);
            match plan.rank() {
                0 => {
                    let block = plan.output_block(1);
                    let own = plan.output_block(0);
                    plan.receive(1, block.part(0, 9));
                    if !is_one_batch {
                        plan.copy(input, own);
                    }
                    plan.receive(2, plan.output_block(2));
                    (1..9).for_each(|part| plan.receive(1, block.part(part, 9)));
                    plan.copy(input, own);
                }
                1 => {
                    (0..9).for_each(|part| plan.send(input.part(part, 9), 0));
                    plan.send(nothing, 2);
                }
                _ => {
                    let signal = plan.scratch(0);
                    plan.receive(1, signal);
                    plan.send(input, 0);
                }
            }
        })
    };
    assert_eq!(bursts(&job(true).plans[0])[0].len(), 2);
    assert_eq!(job(false).check_result("DDD", SMALL_SLOT), "right");
    let flaw = job(true).check_result("DDD", SMALL_SLOT);
    assert!(
        flaw.starts_with("deadlock: rank 0 waits at step 1 for a message from rank 2"),
        "{flaw}"
    );
}

#[test]
fn a_plan_can_be_right_on_hosts_and_on_devices_and_wrong_on_a_mix() {
    // Rank 2 lists its receive from rank 0 first, so on a device it sends nothing before that. Rank
    // 0 sends to it once its own send to rank 1 is complete, and rank 1 receives that only after it
    // has heard from rank 2. A FIFO would hold rank 0's message, but a link between hosts does not.
    let job = DeviceCase::new(Call::new(Collective::BROADCAST, DataType::F32, 5000), 3, |plan| {
        let output = plan.output();
        match plan.rank() {
            0 => {
                let copy = plan.scratch(output.len());
                plan.copy(plan.input(), copy);
                plan.send(copy, 1);
                plan.copy(plan.input(), copy);
                plan.send(copy, 2);
                plan.copy(copy, output);
            }
            1 => {
                let signal = plan.scratch(0);
                plan.receive(2, signal);
                plan.fence();
                plan.receive(0, output);
            }
            _ => {
                plan.receive(0, output);
                let signal = plan.scratch(0);
                plan.send(signal, 1);
            }
        }
    });
    assert_eq!(["hhh", "DDD"].map(|places| job.check_result(places, SMALL_SLOT)), ["right"; 2]);
    assert!(job.check_result("hhD", SMALL_SLOT).starts_with("deadlock"));
}

#[test]
fn a_message_that_is_larger_than_a_slot_is_found() {
    let job = DeviceCase::new(
        Call::new(Collective::BROADCAST, DataType::U8, SMALL_SLOT + 1),
        2,
        |plan| {
            if plan.rank() == 1 {
                return plan.receive(0, plan.output());
            }
            plan.send(plan.input(), 1);
            plan.copy(plan.input(), plan.output());
        },
    );
    assert_eq!(job.check_result("DD", 2 * SMALL_SLOT), "right");
    let flaw = job.check_result("DD", SMALL_SLOT);
    assert!(flaw.contains("step 0 has a message of 65537 bytes, and a device's slot holds 65536"));
}

#[test]
fn merged_rounds_keep_scratch_that_overlaps_together() {
    // Rank 0 takes a short head of rank 1's input in two halves, and reduces the head whole.
    let job = DeviceCase::new(Call::new(Collective::REDUCE, DataType::F32, 1 << 20), 2, |plan| {
        plan.pipeline(4);
        let input = plan.input();
        let output = plan.output();
        let head = 0..100;
        let tail = 100..input.len();
        if plan.rank() == 1 {
            (0..2).for_each(|half| plan.send(input.slice(head.clone()).part(half, 2), 0));
            return plan.send(input.slice(tail), 0);
        }
        let [long, short] = [tail.len(), head.len()].map(|len| plan.scratch(len));
        (0..2).for_each(|half| plan.receive(1, short.part(half, 2)));
        plan.receive(1, long);
        for (range, theirs) in [(head, short), (tail, long)] {
            plan.finish([input.slice(range.clone()).into(), theirs.into()], output.slice(range));
        }
    });
    let mut merged = job.plans[0].clone();
    devices("DD", LARGE_SLOT).merge_rounds(&mut merged, &job.call);
    assert_eq!((job.plans[0].rounds(), merged.rounds()), (64, 4));
    assert_eq!(["hh", "DD"].map(|places| job.check_result(places, LARGE_SLOT)), ["right"; 2]);
}

#[test]
fn a_valid_plan_still_fits_a_devices_scratch_when_its_rounds_are_merged() {
    const CHUNK: usize = 16 << 10;
    for (rounds, spans) in [(2, 64), (3, 42), (4, 32), (100, 32)] {
        let job = DeviceCase::new(
            Call::new(Collective::REDUCE, DataType::F32, rounds * CHUNK),
            1,
            |plan| {
                plan.pipeline(1);
                (0..spans).for_each(|_| _ = plan.scratch(CHUNK));
                plan.finish([Source::from(plan.input())], plan.output());
            },
        );
        assert_eq!(job.plans[0].rounds(), rounds);
        assert_eq!(validate(&job.plans[0], &job.call, 0, 1), Ok(()));
        assert_eq!(job.check_result("D", LARGE_SLOT), "right", "{rounds} rounds");
    }
}
