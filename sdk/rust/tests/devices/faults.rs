//! Whatever goes wrong, a wait for the stream ends with an error that names the cause.

use std::{thread, time::Duration};

use oxccl::{
    ErrorKind::*,
    Max, Sum,
    device::{Call, op},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    common,
    device_rank::{self, DeviceRank, DeviceSlice, config, each_route},
    support::{assert_fails, assert_usable, pattern},
};

#[test]
fn an_abort_releases_every_waiting_stream() {
    device_rank::threads(&each_route(), 3, |world, device_rank| {
        let data = device_rank.put(&pattern(0, 200_000));
        let mut graph = device_rank
            .stream
            .capture(|| device_rank.group([op::all_reduce(data, data, Sum)]))
            .unwrap();
        match world.rank() {
            0 => (0..3).for_each(|_| device_rank.enqueue(op::all_reduce(data, data, Sum))),
            1 => device_rank.enqueue(op::recv(data, 2, 0)),
            _ => {}
        }
        world.barrier().unwrap();
        graph.launch(&device_rank.stream).unwrap();
        if world.rank() == 0 {
            thread::sleep(Duration::from_millis(50));
            device_rank.ranks.abort();
        }
        assert_fails(device_rank.finish(), Aborted, &["rank 0", "aborted"]);
        assert_fails(device_rank.group([op::barrier()]), Aborted, &["rank 0"]);
        assert_fails(device_rank.ranks.synchronize(), Aborted, &["rank 0"]);
        device_rank.ranks.abort();
        device_rank.stream.synchronize().unwrap();
    });
}

fn a_peer_dies(route: usize) {
    if !common::is_rank() {
        let outputs = common::outputs(common::ranks(3, |_| Vec::new()));
        return common::assert_all_passed(&outputs[..2]);
    }
    let world = each_route()[route].init().unwrap();
    let device_rank = DeviceRank::new(&world);
    let data = device_rank.put(&pattern(0, 200_000));
    device_rank.enqueue(op::all_reduce(data, data, Sum));
    device_rank.finish().unwrap();
    if world.rank() < 2 {
        device_rank.enqueue(op::all_reduce(data, data, Sum));
    }
    let _ = world.barrier();
    if world.rank() == 2 {
        let own = rustix::process::getpid();
        rustix::process::kill_process(own, rustix::process::Signal::KILL).unwrap();
    }
    assert_eq!(assert_fails(device_rank.finish(), PeerGone, &["rank 2", "died"]).rank(), Some(2));
}

#[test]
fn a_dead_neighbour_is_named() {
    a_peer_dies(0);
}

#[test]
fn a_dead_peer_of_the_proxy_is_named() {
    a_peer_dies(2);
}

#[test]
fn a_rank_that_has_left_is_named() {
    common::processes(2, || {
        for config in each_route() {
            let world = config.init().unwrap();
            let device_rank = DeviceRank::new(&world);
            if world.rank() == 0 {
                device_rank.enqueue(op::barrier());
                assert_fails(device_rank.finish(), PeerGone, &["rank 1", "has left", "barrier"]);
            }
            drop(device_rank);
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_wait_has_a_deadline_even_in_a_replay() {
    common::processes(1, || {
        for config in each_route() {
            let rigs =
                common::threads(&config.set("TIMEOUT", "3"), 2, |world| DeviceRank::new(&world));
            let mut graph = rigs[0].stream.capture(|| rigs[0].group([op::barrier()])).unwrap();
            graph.launch(&rigs[0].stream).unwrap();
            let error = assert_fails(rigs[0].finish(), Timeout, &["call 1, barrier", "rank 1"]);
            assert_eq!(error.rank(), Some(1));
        }
    });
}

/// Has rank 1 make other calls than rank 0, each from `data` to `output`, and asserts that a rank
/// which receives keeps its output, and fails with all the `words`.
fn differ(
    words: &[&str],
    calls: impl for<'a> Fn(usize, DeviceSlice<'a, u32>, DeviceSlice<'a, u32>) -> Vec<Call<'a>> + Sync,
) {
    device_rank::threads(&each_route(), 2, |world, device_rank| {
        let data = device_rank.put(&[7_u32; 8]);
        let output = device_rank.put(&[0_u32; 8]);
        // A call may find that the communicator has failed already.
        let _ = calls(world.rank(), data, output)
            .into_iter()
            .try_for_each(|call| device_rank.group([call]));
        if world.rank() == 1 {
            assert_fails(device_rank.finish(), Mismatch, words);
            device_rank.ranks.abort();
            assert_eq!(output.get(), [0; 8]);
        }
        world.barrier().unwrap();
        device_rank.ranks.abort();
    });
}

#[test]
fn calls_that_differ_in_operator_are_not_combined() {
    differ(&["call 1 differs", "count 8, sum", "count 8, max"], |rank, data, output| {
        vec![[op::all_reduce(data, output, Sum), op::all_reduce(data, output, Max)][rank]]
    });
}

#[test]
fn calls_that_differ_in_count_are_not_combined() {
    differ(&["call 1 differs", "count 8", "count 7"], |rank, data, output| {
        vec![op::all_reduce(data.part(rank..8), output.part(rank..8), Sum)]
    });
}

#[test]
fn uneven_counts_are_compared_pair_by_pair() {
    differ(&["scatter_v"], |rank, data, output| {
        vec![op::scatter_v(data, output.part(0..[3, 4][rank]), &[3, 5], 0)]
    });
}

#[test]
fn a_message_left_from_an_earlier_call_is_not_taken_for_a_like_one() {
    differ(&["call"], |rank, data, output| {
        vec![op::broadcast(data, data, rank), op::broadcast(data, output, 0)]
    });
}

#[test]
fn a_receive_of_another_length_fails() {
    differ(&["rank 0", "rank 1"], |rank, data, output| {
        vec![[op::send(data, 1, 0), op::recv(output.part(0..7), 0, 0)][rank]]
    });
}

#[test]
fn a_receive_with_another_tag_fails() {
    differ(&["rank 0", "rank 1", "tag"], |rank, data, output| {
        vec![[op::send(data, 1, 0), op::recv(output, 0, 1)][rank]]
    });
}

#[test]
fn a_rank_in_host_memory_takes_no_data_from_another_call() {
    common::processes(2, || {
        let world = config().init().unwrap();
        for sends in [false, true] {
            if world.rank() == 0 {
                let device_rank = DeviceRank::new(&world);
                let data = device_rank.put(&pattern(1, 200_000));
                device_rank.enqueue(if sends {
                    op::send(data, 1, 0)
                } else {
                    op::broadcast(data, data, 0)
                });
                world.barrier().unwrap();
            } else {
                let ranks = world.on_host().unwrap();
                let mut data = vec![0_u32; 199_999];
                let outcome = if sends {
                    ranks.recv(&mut data, 0, 0)
                } else {
                    ranks.broadcast_in_place(&mut data, 0)
                };
                assert_fails(outcome, Mismatch, &["rank 0", "rank 1"]);
                assert!(ranks.failure().is_some());
                world.barrier().unwrap();
            }
        }
    });
}

#[test]
fn a_limit_on_shared_memory_fails_the_binding_on_every_rank() {
    common::processes(2, || {
        let world = config().init().unwrap();
        let device = device_rank::device(&device_rank::vendor(), world.rank());
        if world.rank() == 1 {
            // Room for a link's segment, but not for the FIFOs.
            let limit = Rlimit { current: Some(32 << 20), ..getrlimit(Resource::Fsize) };
            setrlimit(Resource::Fsize, limit).unwrap();
        }
        let error = assert_fails(world.on_device(&device), Device, &["shared memory", "ulimit -f"]);
        assert_eq!(error.rank(), Some(1));
        assert_usable(&world);
    });
}
