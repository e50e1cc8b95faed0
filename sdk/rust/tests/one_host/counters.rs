//! The totals that `oxccl status` shows.

use std::{process, thread, time::Duration};

use oxccl::{Sum, op};
use oxccl_context::JobStatus;
use oxccl_engine::Counters;

use crate::common::{TestTransport, processes, threads};

const LATE: Duration = Duration::from_millis(400);

/// Runs in a process of its own, so the process has only one job.
fn counters_of(rank: usize) -> Counters {
    let [job] = &JobStatus::of_processes(Some(process::id())).unwrap()[..] else { panic!() };
    job.ranks[rank].report.counters.clone()
}

#[test]
fn calls_and_bytes_are_counted_by_kind_and_outlast_their_communicator() {
    processes(1, || {
        threads(&TestTransport::Shm.config(false), 2, |world| {
            let copy = world.duplicate().unwrap();
            let before = counters_of(world.rank());
            for communicator in [&world, &copy, &copy] {
                communicator.all_reduce_in_place(&mut [1_u32; 100], Sum).unwrap();
            }
            copy.all_gather_in_place(&mut [0_u64; 6]).unwrap();
            let peer = 1 - world.rank();
            copy.send_recv(&[0_u8; 5], peer, &mut [0_u8; 5], peer, 0).unwrap();
            drop(copy);

            let after = counters_of(world.rank());
            let added = ["all_reduce", "all_gather", "send", "recv"].map(|name| {
                let [before, after] = [&before, &after].map(|counters| {
                    let found = counters.calls.iter().find(|counter| counter.call == name);
                    found.map_or((0, 0), |counter| (counter.count, counter.bytes))
                });
                (after.0 - before.0, after.1 - before.1)
            });
            assert_eq!(added, [(3, 1200), (1, 48), (1, 5), (1, 5)]);
            world.barrier().unwrap();
        });
    });
}

#[test]
fn a_wait_is_counted_for_the_late_peer_whichever_thread_waits() {
    processes(1, || {
        for is_blocking in [true, false] {
            threads(&TestTransport::Shm.config(false), 3, |world| {
                // Ranks 1 and 2 of the job are ranks 0 and 1 here.
                let pair = world.split(Some((world.rank() > 0).into()), 0).unwrap().unwrap();
                pair.barrier().unwrap();
                world.barrier().unwrap();
                if world.rank() == 2 {
                    // Stay away until the peer has counted most of its wait.
                    let waited = || {
                        counters_of(1)
                            .peers
                            .iter()
                            .find(|it| it.peer == 2)
                            .map(|it| it.waited_seconds)
                    };
                    let before = waited().unwrap_or(0.0);
                    let has_risen = |_| {
                        thread::sleep(LATE / 4);
                        waited() > Some(before + LATE.as_secs_f64())
                    };
                    assert!((0..600).any(has_risen));
                }
                if is_blocking {
                    pair.barrier().unwrap();
                } else {
                    let (done, is_done) = std::sync::mpsc::channel();
                    pair.start(op::barrier()).unwrap().on_complete(move |_| done.send(()).unwrap());
                    is_done.recv().unwrap();
                }
                world.barrier().unwrap();
            });
        }
    });
}
