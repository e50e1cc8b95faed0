//! Non-blocking calls.

use std::{fs, mem, sync::mpsc, thread, time::Duration};

use oxccl::{ErrorKind, Sum, op};

use crate::{
    common::processes,
    support::{LARGE, assert_fails, assert_usable, on_each_transport, pattern, summed, with_latch},
};

#[test]
fn calls_progress_while_their_caller_is_outside_the_library() {
    with_latch(2, |world, latch| {
        if world.rank() == 0 {
            let reducing = world.start(op::all_reduce_in_place(pattern(0, LARGE), Sum)).unwrap();
            let receiving = world.start(op::recv(vec![0_u32; LARGE], 1, 0)).unwrap();
            latch.signal();
            latch.wait(2);
            assert!(reducing.wait().unwrap() == summed(0..2, LARGE));
            assert!(receiving.wait().unwrap() == summed(0..2, LARGE));
        } else {
            latch.wait(1);
            let mut data = pattern(1, LARGE);
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            world.send(&data, 0, 0).unwrap();
            latch.signal();
        }
    });
}

#[test]
fn hundreds_are_in_flight_and_waited_for_in_any_order() {
    on_each_transport(3, |world| {
        let len = |call: usize| 1 + call * [1, 100][call % 2];
        let start = |call| {
            let data = pattern(call + world.rank(), len(call));
            (call, world.start(op::all_reduce_in_place(data, Sum)).unwrap())
        };
        let mut requests: Vec<_> = (0..300).map(start).collect();
        requests.rotate_left(world.rank() * 149);
        for (call, request) in requests.into_iter().rev() {
            assert!(request.wait().unwrap() == summed(call..call + 3, len(call)), "call {call}");
        }
    });
}

#[test]
fn a_blocking_call_takes_its_turn_after_those_started() {
    on_each_transport(3, |world| {
        let mut first = pattern(world.rank(), LARGE);
        if world.rank() == 0 {
            world.all_reduce_in_place(&mut first, Sum).unwrap();
            assert_usable(&world);
        } else {
            let mut request = world.start(op::all_reduce_in_place(first, Sum)).unwrap();
            assert_usable(&world);
            first = thread::scope(|scope| {
                let finish = move || {
                    while !request.is_complete() {
                        thread::yield_now();
                    }
                    request.wait().unwrap()
                };
                scope.spawn(finish).join().unwrap()
            });
        }
        assert!(first == summed(0..3, LARGE));
    });
}

#[test]
fn a_request_is_incomplete_until_its_peers_come() {
    with_latch(2, |world, latch| {
        latch.wait(world.rank());
        let mut request = world.start(op::all_gather([world.rank()], [9; 2])).unwrap();
        if world.rank() == 0 {
            assert!(!request.is_complete());
            latch.signal();
        }
        assert_eq!(request.wait().unwrap(), ([world.rank()], [0, 1]));
    });
}

#[test]
fn a_request_that_is_dropped_or_forgotten_still_does_its_part() {
    on_each_transport(3, |world| {
        let data = pattern(world.rank(), LARGE);
        let request = world.start(op::all_reduce_in_place(data, Sum)).unwrap();
        match world.rank() {
            0 => drop(request),
            1 => mem::forget(request),
            _ => assert!(request.wait().unwrap() == summed(0..3, LARGE)),
        }
        assert_usable(&world);
    });
}

#[test]
fn a_request_outlives_its_communicator() {
    on_each_transport(2, |world| {
        let data = pattern(world.rank(), LARGE);
        let request = world.start(op::all_reduce_in_place(data, Sum)).unwrap();
        drop(world);
        assert!(request.wait().unwrap() == summed(0..2, LARGE));
    });
}

#[test]
fn a_failed_call_gives_its_buffers_back() {
    with_latch(2, |world, latch| {
        if world.rank() == 1 {
            return latch.wait(1);
        }
        let refused = world.start(op::all_reduce(vec![1, 2], vec![3], Sum)).unwrap_err();
        assert_eq!(refused.buffers, (vec![1, 2], vec![3]));
        assert_fails(Err::<(), _>(refused), ErrorKind::InvalidArgument, &["the input has 2"]);

        let request = world.start(op::all_reduce(vec![1, 2], vec![0; 2], Sum)).unwrap();
        world.abort();
        let failed = request.wait().unwrap_err();
        assert_eq!((failed.error.kind(), failed.buffers.0), (ErrorKind::Aborted, vec![1, 2]));
        latch.signal();
    });
}

/// How many times the progress thread has gone to sleep.
fn sleeps_of_the_progress_thread() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let mut statuses = threads.filter_map(|path| fs::read_to_string(path.join("status")).ok());
    let status = statuses.find(|status| status.contains("oxccl-progress")).unwrap();
    let count = status.split_once("\nvoluntary_ctxt_switches:").unwrap().1;
    count.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn the_progress_thread_does_not_poll_for_a_receive_that_is_posted() {
    processes(1, || {
        with_latch(2, |world, latch| {
            let both = [&world, &world.duplicate().unwrap()];
            let peer = 1 - world.rank();
            for ranks in both {
                ranks.send_recv(&[1], peer, &mut [0], peer, 0).unwrap();
            }
            if world.rank() == 1 {
                latch.wait(1);
                return both.iter().for_each(|ranks| ranks.send(&[7], 0, 0).unwrap());
            }
            let (sender, results) = mpsc::channel();
            for (ranks, sender) in both.into_iter().zip([sender.clone(), sender]) {
                let request = ranks.start(op::recv([0], 1, 0)).unwrap();
                request.on_complete(move |result| sender.send(result.unwrap()).unwrap());
            }
            // A busy machine makes fewer sleeps, and polling would make a thousand.
            let before = sleeps_of_the_progress_thread();
            thread::sleep(Duration::from_secs(1));
            let sleeps = sleeps_of_the_progress_thread() - before;
            latch.signal();
            assert_eq!(Vec::from_iter(results), [[7], [7]]);
            println!("{sleeps} sleeps");
            assert!(sleeps < 100, "{sleeps} sleeps");
        });
    });
}
