//! Streams, graphs and groups.

use oxccl::{
    Sum,
    device::{Group, op},
};

use crate::{
    common,
    device_rank::{self, DeviceRank, config, device, each_route, vendor},
    support::{pattern, summed},
};

/// More 4-byte elements than a small FIFO holds.
const LONG: usize = 300_000;

#[test]
fn a_call_returns_before_its_peer_has_made_it() {
    calls_return_in_turn();
}

pub(crate) fn calls_return_in_turn() {
    device_rank::threads(&each_route(), 2, |world, device_rank| {
        let data = device_rank.put(&pattern(world.rank(), LONG));
        for turn in 0..2 {
            if turn == world.rank() {
                device_rank.enqueue(op::all_reduce(data, data, Sum));
            }
            world.barrier().unwrap();
        }
        assert_eq!(data.get(), summed(0..2, LONG));
        device_rank.finish().unwrap();
    });
}

#[test]
fn a_barrier_holds_a_stream_until_all_have_come() {
    let has_come = std::sync::atomic::AtomicUsize::new(0);
    device_rank::threads(&[config()], 3, |world, device_rank| {
        std::thread::sleep(std::time::Duration::from_millis(100) * world.rank() as u32);
        has_come.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        device_rank.enqueue(op::barrier());
        device_rank.finish().unwrap();
        assert_eq!(has_come.load(std::sync::atomic::Ordering::SeqCst), 3);
    });
}

#[test]
fn graphs_replay_among_eager_calls_with_new_data() {
    device_rank::threads(&each_route(), 3, |world, device_rank| {
        let rank = world.rank();
        let next = (world.rank() + 1) % 3;
        let previous = (world.rank() + 2) % 3;
        let [input, sum, passed] = [(); 3].map(|()| device_rank.put(&[0_u32; LONG]));
        let small = device_rank.put(&[0_u32; 3]);
        let counter = device_rank.put(&[1_u64]);
        let calls = || {
            device_rank.enqueue(op::all_reduce(input, sum, Sum));
            device_rank.group([op::send(input, next, 1), op::recv(passed, previous, 1)])
        };
        // These are the first calls, so all that they need is made during the capture.
        let mut large = device_rank.stream.capture(calls).unwrap();
        let triple = || device_rank.group([op::all_reduce(counter, counter, Sum)]);
        let mut triple = device_rank.stream.capture(triple).unwrap();
        assert_eq!(counter.get(), [1], "capturing runs nothing");
        for round in 0..4 {
            input.set(&pattern(3 * round + rank, LONG));
            small.set(&pattern(round + rank, 3));
            triple.launch(&device_rank.stream).unwrap();
            // One rank makes eagerly what the others replay.
            if rank == round { calls() } else { large.launch(&device_rank.stream) }.unwrap();
            device_rank.enqueue(op::broadcast(small, small, 1));
            triple.launch(&device_rank.stream).unwrap();
            assert_eq!(sum.get(), summed(3 * round..3 * round + 3, LONG));
            assert_eq!(passed.get(), pattern(3 * round + previous, LONG));
            assert_eq!(small.get(), pattern(round + 1, 3));
        }
        assert_eq!(counter.get(), [3_u64.pow(8)]);
        device_rank.finish().unwrap();
    });
}

#[test]
fn calls_keep_their_order_across_streams() {
    device_rank::threads(&each_route(), 2, |world, device_rank| {
        let other = device_rank.ranks.device().stream().unwrap();
        let data = device_rank.put(&pattern(1, LONG));
        let copy = device_rank.put(&[0_u32; LONG]);
        for turn in 0..6 {
            let stream = if turn % 2 == world.rank() { &other } else { &device_rank.stream };
            device_rank.ranks.enqueue(stream, op::all_reduce(data, data, Sum)).unwrap();
        }
        let mut group = Group::new();
        let peer = 1 - world.rank();
        group.add(&device_rank.ranks, &device_rank.stream, op::send(data, peer, 0));
        group.add(&device_rank.ranks, &other, op::recv(copy, peer, 0));
        group.enqueue().unwrap();
        assert_eq!(copy.get(), summed([1; 64], LONG));
        device_rank.ranks.synchronize().unwrap();
    });
}

#[test]
fn a_groups_sends_and_receives_do_not_hold_each_other_up() {
    device_rank::threads(&each_route(), 2, |world, device_rank| {
        let own = device_rank.put(&pattern(world.rank(), LONG));
        let theirs = device_rank.put(&[0_u32; LONG]);
        if world.rank() == 0 {
            device_rank.group([op::recv(theirs, 1, 5), op::send(own, 1, 4)]).unwrap();
        } else {
            device_rank.enqueue(op::recv(theirs, 0, 4));
            device_rank.enqueue(op::send(own, 0, 5));
        }
        assert_eq!(theirs.get(), pattern(1 - world.rank(), LONG));
        device_rank.finish().unwrap();
    });
}

#[test]
fn a_group_may_have_more_messages_than_one_launch_takes() {
    const EACH: usize = 20_000;
    device_rank::threads(&each_route(), 3, |world, device_rank| {
        let rank = world.rank();
        let own = device_rank.put(&pattern(rank, 15 * EACH));
        let all = device_rank.put(&[0_u32; 45 * EACH]);
        let piece = |index: usize| index * EACH..(index + 1) * EACH;
        let sends = (0..45).map(|i| op::send(own.part(piece(i % 15)), i / 15, 0));
        device_rank
            .group(sends.chain((0..45).map(|i| op::recv(all.part(piece(i)), i / 15, 0))))
            .unwrap();
        assert!(all.get() == [0, 1, 2].map(|rank| pattern(rank, 15 * EACH)).concat());
        device_rank.finish().unwrap();
    });
}

#[test]
fn one_thread_makes_the_calls_of_several_ranks_and_communicators() {
    common::processes(1, || {
        for config in each_route() {
            let rigs = common::threads(&config, 3, |world| {
                [DeviceRank::new(&world), DeviceRank::new(&world)]
            });
            let mut group = Group::new();
            let mut results = Vec::new();
            for (rank, both) in rigs.iter().enumerate() {
                for (device_rank, len) in both.iter().zip([4 * LONG, 5]).cycle().skip(rank).take(2)
                {
                    let data = device_rank.put(&pattern(rank, len));
                    group.add(&device_rank.ranks, &both[0].stream, op::all_reduce(data, data, Sum));
                    results.push((data, len));
                }
            }
            group.enqueue().unwrap();
            rigs.iter().for_each(|both| both[0].finish().unwrap());
            assert!(results.into_iter().all(|(data, len)| data.get() == summed(0..3, len)));
        }
    });
}

#[test]
fn a_rank_that_only_sent_may_leave_at_once() {
    common::processes(2, || {
        for config in each_route() {
            let world = config.init().unwrap();
            let device_rank = DeviceRank::new(&world);
            let data = device_rank.put(&pattern(world.rank(), 50_000));
            std::thread::sleep(std::time::Duration::from_millis(300) * world.rank() as u32);
            device_rank.enqueue(op::broadcast(data, data, 0));
            if world.rank() == 1 {
                assert_eq!(data.get(), pattern(0, 50_000));
                device_rank.finish().unwrap();
            }
        }
    });
}

#[test]
fn streams_and_graphs_keep_alive_what_their_calls_use() {
    common::processes(2, || {
        let world = config().init().unwrap();
        let device = device(&vendor(), world.rank());
        let ranks = world.on_device(&device).unwrap();
        let stream = device.stream().unwrap();
        let output = device.allocate::<u32>(LONG).unwrap();
        let mut result = vec![0_u32; LONG];
        let call = |seed: usize| {
            let input = device.allocate::<u32>(LONG).unwrap();
            device.stream()?.write(&input, &pattern(seed + world.rank(), LONG))?;
            ranks.enqueue(&stream, op::all_reduce(&input, &output, Sum))
        };
        call(0).unwrap();
        stream.read(&output, &mut result).unwrap();
        assert_eq!(result, summed(0..2, LONG));

        let input = device.allocate::<u32>(LONG).unwrap();
        stream.write(&input, &pattern(5 + world.rank(), LONG)).unwrap();
        let capture = || ranks.enqueue(&stream, op::all_reduce(&input, &output, Sum));
        let mut graph = stream.capture(capture).unwrap();
        stream.synchronize().unwrap();
        drop(input);
        graph.launch(&stream).unwrap();
        stream.read(&output, &mut result).unwrap();
        assert_eq!(result, summed(5..7, LONG));
    });
}
