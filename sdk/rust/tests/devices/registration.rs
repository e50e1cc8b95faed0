//! Registered buffers, and those of graphs. The mock drivers show where the bytes go.

use oxccl::{
    Sum,
    device::{Route, op},
};

use crate::{
    common,
    device_rank::{self, DeviceRank, config, small_fifos},
    routes::{nearest, part, run},
    support::{pattern, summed},
};

/// More 4-byte elements than a small FIFO holds, even in one rank's part of a call. No round is
/// short enough for packets.
const LONG: usize = 36 << 14;

fn run_registered(device_rank: &DeviceRank, seed: usize) {
    // Rank 1 registers nothing, so some messages are read in place and some are copied.
    let registers = device_rank.ranks.rank() != 1;
    let _registration = registers.then(|| device_rank.register_arena());
    run(device_rank, part(seed, 3, seed), |peer| nearest(device_rank, peer));
}

#[test]
fn processes_with_registered_buffers_get_the_same_results() {
    common::processes(3, || {
        let config = small_fifos(config()).set("DEVICE_WAIT", "spin");
        run_registered(&DeviceRank::new(&config.init().unwrap()), 0);
    });
}

#[test]
fn threads_with_registered_buffers_get_the_same_results() {
    device_rank::threads(&[small_fifos(config())], 3, |_, rank| run_registered(rank, 1));
}

#[test]
fn a_registered_buffer_may_change_as_soon_as_its_stream_goes_on() {
    device_rank::threads(&[small_fifos(config())], 2, |world, device_rank| {
        let _registration = device_rank.register_arena();
        let data = device_rank.put(&pattern(world.rank(), LONG));
        if world.rank() == 1 {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        device_rank.enqueue(op::broadcast(data, data, 0));
        match world.rank() {
            0 => data.set(&vec![0; LONG]),
            _ => assert!(data.get() == pattern(0, LONG)),
        }
        device_rank.finish().unwrap();
    });
}

#[test]
fn two_ranks_can_both_send_before_they_receive_from_registered_buffers() {
    device_rank::threads(&[config()], 2, |world, device_rank| {
        let _registration = device_rank.register_arena();
        let own = device_rank.put(&pattern(world.rank(), LONG));
        let theirs = device_rank.put(&vec![0_u32; LONG]);
        let peer = 1 - world.rank();
        device_rank.enqueue(op::send(own, peer, 0));
        device_rank.enqueue(op::recv(theirs, peer, 0));
        assert!(theirs.get() == pattern(peer, LONG));
    });
}

#[test]
fn a_send_in_place_does_not_make_a_later_short_send_wait() {
    device_rank::threads(&[small_fifos(config())], 2, |world, device_rank| {
        let _registration = device_rank.register_arena();
        let [long, short] = [LONG, 2].map(|len| device_rank.put(&pattern(world.rank(), len)));
        match world.rank() {
            0 => device_rank.group([op::send(long, 1, 0), op::send(short, 1, 0)]).unwrap(),
            _ => device_rank.enqueue(op::recv(long, 0, 0)),
        }
        device_rank.enqueue(op::barrier());
        if world.rank() == 1 {
            device_rank.enqueue(op::recv(short, 0, 0));
        }
        assert!(long.get() == pattern(0, LONG) && short.get() == pattern(0, 2));
    });
}

mod mock_driver {
    use std::time::{Duration, Instant};

    use oxccl::ErrorKind;

    use super::*;
    use crate::{
        device_rank::{DeviceSlice, device, vendor},
        mock_counters::{Traffic, traffic_of},
        support::assert_fails,
    };

    const BYTES: u64 = 4 * LONG as u64;

    /// Whether a call that sent `bytes` had them read where they lay, and copied none.
    #[track_caller]
    fn is_in_place(traffic: Traffic, bytes: u64) -> bool {
        let is_read = traffic.peer_loads == bytes && traffic.peer_stores < bytes / 50;
        assert!(is_read || traffic.peer_loads == 0 && traffic.peer_stores > bytes, "{traffic:?}");
        is_read
    }

    #[test]
    fn registered_buffers_are_read_where_they_lie_until_they_are_deregistered() {
        common::processes(3, || {
            let world = small_fifos(config()).set("ALGO", "twoshot").init().unwrap();
            let device_rank = DeviceRank::new(&world);
            let [input, output] = [(); 2].map(|()| device_rank.put(&vec![0_u32; LONG]));
            let all_reduce = |output: DeviceSlice<'_, u32>| {
                input.set(&pattern(world.rank(), LONG));
                let traffic = traffic_of(&device_rank, || {
                    device_rank.enqueue(op::all_reduce(input, output, Sum));
                });
                assert!(output.get() == summed(0..3, LONG));
                is_in_place(traffic, 4 * BYTES / 3)
            };
            assert!(!all_reduce(output));
            let registration = device_rank.register_arena();
            assert!(registration.is_shared() && all_reduce(output) && all_reduce(input));

            let next = (world.rank() + 1) % 3;
            let passed = traffic_of(&device_rank, || {
                let previous = (world.rank() + 2) % 3;
                device_rank
                    .group([op::send(input, next, 0), op::recv(output, previous, 0)])
                    .unwrap();
            });
            assert!(passed.peer_loads > BYTES * 9 / 10 && output.get() == summed(0..3, LONG));
            drop(registration);
            assert!(!all_reduce(output));
        });
    }

    #[test]
    fn a_graphs_buffers_are_read_where_they_lie_unless_that_is_turned_off() {
        common::processes(2, || {
            for registers in [true, false] {
                let setting = if registers { "1" } else { "0" };
                let world = config().set("GRAPH_REGISTER", setting).init().unwrap();
                let device_rank = DeviceRank::new(&world);
                let input = device_rank.put(&vec![0_u32; LONG]);
                let output = device_rank.put(&vec![0_u32; 2 * LONG]);
                let call = || device_rank.group([op::all_gather(input, output)]);
                // The first rank to capture makes no call after the other has.
                let mut graph = None;
                for turn in 0..2 {
                    if turn == world.rank() {
                        graph = Some(device_rank.stream.capture(call).unwrap());
                    }
                    world.barrier().unwrap();
                }
                for round in [0, 2] {
                    input.set(&pattern(round + world.rank(), LONG));
                    let launch = || graph.as_mut().unwrap().launch(&device_rank.stream).unwrap();
                    assert_eq!(is_in_place(traffic_of(&device_rank, launch), BYTES), registers);
                    assert!(
                        output.get() == [round, round + 1].map(|it| pattern(it, LONG)).concat()
                    );
                }
                // Nothing says that the graph's buffers are still allocated.
                assert!(!is_in_place(traffic_of(&device_rank, || call().unwrap()), BYTES));
            }
        });
    }

    /// The mock aborts a process that frees what a peer still maps.
    #[test]
    fn buffers_are_unmapped_and_then_freed_once_their_graphs_and_registrations_are_gone() {
        crate::mock_driver::with_variable(
            2,
            "OXCCL_TEST_GPU_MEMORY=1000000000",
            |_| true,
            || {
                let world = config().init().unwrap();
                let device = device(&vendor(), world.rank());
                let ranks = world.on_device(&device).unwrap();
                let stream = device.stream().unwrap();
                for round in 0..4 {
                    // Only one such buffer fits.
                    let start = Instant::now();
                    let buffer = loop {
                        match device.allocate::<u8>(500_000_000) {
                            Ok(buffer) => break buffer,
                            Err(e) => assert!(start.elapsed() < Duration::from_secs(60), "{e}"),
                        }
                        std::thread::sleep(Duration::from_millis(5));
                    };
                    // A peer cannot unmap while it waits in a call.
                    world.barrier().unwrap();
                    let data = buffer.slice(..BYTES as usize);
                    let call = || ranks.enqueue(&stream, op::broadcast(data, data, round % 2));
                    if round < 2 {
                        let mut graph = stream.capture(call).unwrap();
                        graph.launch(&stream).unwrap();
                        stream.synchronize().unwrap();
                    } else {
                        // The call keeps the buffer registered.
                        let registration = ranks.register(&buffer).unwrap();
                        call().unwrap();
                        drop(registration);
                        stream.synchronize().unwrap();
                    }
                }
            },
        );
    }

    #[test]
    fn a_buffer_is_not_freed_while_its_peer_is_too_busy_to_unmap_it() {
        common::processes(2, || {
            let world = config().init().unwrap();
            let device_rank = DeviceRank::new(&world);
            let buffer = device_rank.ranks.device().allocate::<u8>(1).unwrap();
            let registration = device_rank.ranks.register(&buffer).unwrap();
            if world.rank() == 1 {
                device_rank.enqueue(op::barrier());
            }
            world.barrier().unwrap();
            if world.rank() == 0 {
                drop((buffer, registration));
                device_rank.enqueue(op::barrier());
            }
            device_rank.finish().unwrap();
        });
    }

    #[test]
    fn a_late_reader_takes_nothing_from_a_sender_that_has_aborted() {
        common::processes(2, || {
            let world = config().init().unwrap();
            let device_rank = DeviceRank::new(&world);
            let _registration = device_rank.register_arena();
            let data = device_rank.put(&pattern(world.rank(), LONG));
            let call = || device_rank.group([op::broadcast(data, data, 0)]);
            let mut graph = device_rank.stream.capture(call).unwrap();
            world.barrier().unwrap();
            if world.rank() == 0 {
                graph.launch(&device_rank.stream).unwrap();
                device_rank.ranks.abort();
                data.set(&vec![0; LONG]);
            }
            world.barrier().unwrap();
            if world.rank() == 1 {
                // All of the message has come, so this call never waits.
                graph.launch(&device_rank.stream).unwrap();
                assert_fails(device_rank.stream.synchronize(), ErrorKind::Aborted, &["rank 0"]);
            }
        });
    }

    #[test]
    fn memory_that_no_peer_can_read_is_registered_to_no_effect() {
        common::processes(2, || {
            let device_rank = DeviceRank::new(&config().set("P2P_DISABLE", "1").init().unwrap());
            assert!(!device_rank.register_arena().is_shared());
            run(&device_rank, part(0, 97, 2), |_| Route::Staged);
            let elsewhere = device(&vendor(), 3).allocate::<u8>(1).unwrap();
            let refused = device_rank.ranks.register(&elsewhere);
            assert_fails(refused, ErrorKind::InvalidArgument, &["must belong to"]);
        });
    }
}
