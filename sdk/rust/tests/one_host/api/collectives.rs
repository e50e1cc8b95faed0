//! Collectives in awkward shapes and rhythms.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use oxccl::Sum;

use crate::{
    common::{TestTransport, threads},
    support::{assert_usable, on_each_transport, pattern, summed},
};

#[test]
fn all_to_all_v_where_each_direction_has_its_own_count() {
    on_each_transport(4, |world| {
        for scale in [1, 1000, 70_001] {
            let count = |from: usize, to: usize| (from * 3 + to * to) % 5 * scale;
            let block = |from, to| pattern(from * 4 + to, count(from, to));
            let me = world.rank();
            let ranks = [0, 1, 2, 3];
            let input = ranks.map(|to| block(me, to)).concat();
            let expected = ranks.map(|from| block(from, me)).concat();
            let mut output = vec![0; expected.len()];
            let sent = ranks.map(|to| count(me, to));
            let received = ranks.map(|r| count(r, me));
            world.all_to_all_v(&input, &mut output, sent, received).unwrap();
            assert!(output == expected, "scale {scale}");
        }
    });
}

#[test]
fn the_largest_elements_move() {
    on_each_transport(3, |world| {
        let mut data = vec![[world.rank() as u8; 65535]; 3 * 5];
        world.all_to_all_in_place(&mut data).unwrap();
        assert!(data.iter().enumerate().all(|(i, element)| *element == [i as u8 / 5; 65535]));
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last_has_entered() {
    for size in [2, 5, 8] {
        let entered = AtomicUsize::new(0);
        on_each_transport(size, |world| {
            for late in 0..size {
                if world.rank() == late {
                    thread::sleep(Duration::from_millis(10));
                }
                let round = entered.fetch_add(1, SeqCst) / size;
                world.barrier().unwrap();
                assert!(entered.load(SeqCst) >= (round + 1) * size, "rank {late} had not entered");
            }
        });
    }
}

#[test]
fn more_shapes_of_call_than_plans_are_kept() {
    on_each_transport(3, |world| {
        for len in (0..400).chain(0..400) {
            let mut data = pattern(world.rank() + len, len);
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert_eq!(data, summed(len..len + 3, len));
        }
    });
}

#[test]
fn sizes_alternate_while_a_rank_is_delayed_at_random() {
    on_each_transport(3, |world| {
        for step in 0..120_usize {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            if random % 3 == world.rank() {
                thread::sleep(Duration::from_micros((random % 2000) as u64));
            }
            let len = [1, 100_000, 9, 3000, 0, 20_000][step % 6];
            let mut data = pattern(step + world.rank(), len);
            if random % 7 < 3 {
                world.broadcast_in_place(&mut data, step % 3).unwrap();
                assert!(data == pattern(step + step % 3, len), "step {step}");
            } else {
                world.all_reduce_in_place(&mut data, Sum).unwrap();
                assert!(data == summed(step..step + 3, len), "step {step}");
            }
        }
    });
}

#[test]
fn a_root_may_run_far_ahead_of_the_others() {
    on_each_transport(3, |world| {
        if world.rank() == 2 {
            thread::sleep(Duration::from_millis(100));
        }
        for step in 0..3000 {
            let mut data = pattern(step * usize::from(world.rank() == 0), 1 + step % 40);
            world.broadcast_in_place(&mut data, 0).unwrap();
            assert_eq!(data, pattern(step, 1 + step % 40));
        }
        assert_usable(&world);
    });
}

#[test]
fn a_message_of_more_than_two_gibibytes_arrives_whole() {
    const BYTES: usize = (1 << 31) + 100;
    // Sparse marks leave most pages of the input untouched, which saves time and memory.
    let mut input = vec![0_u8; BYTES];
    for (mark, at) in (0..BYTES).step_by(30_000_001).chain(BYTES - 101..BYTES).enumerate() {
        input[at] = mark as u8 + 1;
    }
    let output = Mutex::new(vec![0; BYTES]);
    for transport in [TestTransport::Both, TestTransport::Socket] {
        threads(&transport.config(false), 2, |world| {
            if world.rank() == 0 {
                return world.send(&input, 1, 0).unwrap();
            }
            let mut output = output.lock().unwrap();
            output.fill(u8::MAX);
            world.recv(&mut output, 0, 0).unwrap();
            assert!(*output == input, "over {transport:?}");
        });
    }
}

#[test]
fn every_collective_takes_no_elements_and_fewer_than_there_are_ranks() {
    on_each_transport(5, |world| {
        for count in [0, 1, 4] {
            let me = world.rank();
            let counts = [count; 5];
            let own = vec![me; count];
            let all = Vec::from_iter((0..5 * count).map(|i| i / count));
            let sum = vec![10; count];
            let fives = vec![5 * me; count];
            let mine = vec![me; 5 * count];
            let check = |expected: &[usize], call: &dyn Fn(&mut [usize]) -> oxccl::Result<()>| {
                let mut output = vec![99; expected.len()];
                call(&mut output).unwrap();
                assert_eq!(output, expected);
            };
            let at_root = |expected| if me == 3 { expected } else { &[][..] };
            check(&sum, &|output| world.all_reduce(&own, output, Sum));
            check(at_root(&sum), &|output| world.reduce(&own, output, Sum, 3));
            check(&vec![3; count], &|output| world.broadcast(&own, output, 3));
            check(&all, &|output| world.all_gather(&own, output));
            check(&all, &|output| world.all_gather_v(&own, output, counts));
            check(&fives, &|output| world.reduce_scatter(&all, output, Sum));
            check(&fives, &|output| world.reduce_scatter_v(&all, output, counts, Sum));
            check(at_root(&all), &|output| world.gather(&own, output, 3));
            check(at_root(&all), &|output| world.gather_v(&own, output, counts, 3));
            check(&own, &|output| world.scatter(&all, output, 3));
            check(&own, &|output| world.scatter_v(&all, output, counts, 3));
            check(&all, &|output| world.all_to_all(&mine, output));
            check(&all, &|output| world.all_to_all_v(&mine, output, counts, counts));
        }
    });
}
