//! Ranks that differ in their calls or settings.

use std::{
    sync::{Barrier, Mutex},
    thread,
    time::Instant,
};

use oxccl::{Builtin, Communicator, Custom, ErrorKind, Reach, Result, Sum};

use crate::{
    common::{config, threads},
    support::{
        LARGE, Latch, TRANSPORTS, assert_fails, assert_usable, on_each_transport, with_latch,
    },
};

/// Has two ranks make `call` on buffers full of their own mark. Both must hear of the `values`,
/// in that call or, if it only sent, in the next; and neither may get anything of the other's.
fn assert_caught(
    len: usize,
    values: [&str; 2],
    call: impl Fn(&Communicator, &mut [u32]) -> Result<()> + Sync,
) {
    on_each_transport(2, |world| {
        let mark = 10 + world.rank() as u32;
        let mut data = vec![mark; len];
        let outcome = call(&world, &mut data).and_then(|()| world.barrier());
        assert_fails(outcome, ErrorKind::Mismatch, &["rank 0", "rank 1", values[0], values[1]]);
        assert!(data.iter().all(|&element| element == mark), "data of another call was taken");
        assert_eq!(world.failure().map(|error| error.kind()), Some(ErrorKind::Mismatch));
    });
}

#[test]
fn the_collective_differs() {
    for len in [4, LARGE] {
        assert_caught(len, ["all_reduce(", "all_gather("], |world, data| match world.rank() {
            0 => world.all_reduce_in_place(data, Sum),
            _ => world.all_gather_in_place(data),
        });
    }
    assert_caught(0, ["all_reduce(", "barrier"], |world, data| match world.rank() {
        0 => world.all_reduce_in_place(data, Sum),
        _ => world.barrier(),
    });
}

#[test]
fn scans_differ() {
    for len in [4, LARGE] {
        assert_caught(len, [" scan(", "exscan("], |world, data| match world.rank() {
            0 => world.scan_in_place(data, Sum),
            _ => world.exscan_in_place(data, Sum),
        });
    }
    assert_caught(8, ["count 7,", "count 8,"], |world, data| {
        world.exscan_in_place(&mut data[..7 + world.rank()], Sum)
    });
    assert_caught(8, ["scan(u32", "scan(i32"], |world, data| match world.rank() {
        0 => world.scan_in_place(data, Sum),
        _ => world.scan_in_place::<i32>(bytemuck::cast_slice_mut(data), Sum),
    });
    // Both ranks only send.
    assert_caught(4, ["scan(", "broadcast("], |world, data| match world.rank() {
        0 => world.scan_in_place(data, Sum),
        _ => world.broadcast_in_place(data, 1),
    });
}

#[test]
fn the_count_differs() {
    for counts in [[1000, 1001], [0, 1], [LARGE, LARGE - 1]] {
        let [first, second] = counts.map(|count| format!("count {count},"));
        assert_caught(LARGE, [&first, &second], |world, data| {
            world.all_reduce_in_place(&mut data[..counts[world.rank()]], Sum)
        });
    }
}

#[test]
fn the_type_differs() {
    assert_caught(8, ["(u32", "(i32"], |world, data| match world.rank() {
        0 => world.broadcast_in_place(data, 0),
        _ => world.broadcast_in_place::<i32>(bytemuck::cast_slice_mut(data), 0),
    });
    assert_caught(6, ["8-byte", "12-byte"], |world, data| match world.rank() {
        0 => world.all_to_all_in_place::<[u32; 2]>(bytemuck::cast_slice_mut(&mut data[..4])),
        _ => world.all_to_all_in_place::<[u32; 3]>(bytemuck::cast_slice_mut(data)),
    });
}

#[test]
fn the_operator_differs() {
    assert_caught(8, ["sum", "max"], |world, data| {
        world.all_reduce_in_place(data, [Builtin::Sum, Builtin::Max][world.rank()])
    });
    assert_caught(8, ["ordered", "commutative"], |world, data| match world.rank() {
        0 => world.all_reduce_in_place(data, Custom::ordered(u32::wrapping_add)),
        _ => world.all_reduce_in_place(data, Custom::commutative(u32::wrapping_add)),
    });
}

#[test]
fn the_root_differs_and_all_send() {
    for len in [4, LARGE] {
        assert_caught(len, ["root 0", "root 1"], |world, data| {
            world.broadcast_in_place(data, world.rank())
        });
    }
}

#[test]
fn the_root_differs_and_all_wait_to_receive() {
    assert_caught(4, ["root 0", "root 1"], |world, data| {
        world.broadcast_in_place(data, 1 - world.rank())
    });
}

#[test]
fn counts_that_all_ranks_know_differ() {
    assert_caught(7, ["sum to 6", "sum to 7"], |world, data| {
        let counts = [3, 3 + world.rank()];
        world.all_gather_v_in_place(&mut data[..6 + world.rank()], counts)
    });
    assert_caught(7, ["all_gather_v", "hash to"], |world, data| {
        world.all_gather_v_in_place(data, [[3, 4], [4, 3]][world.rank()])
    });
}

#[test]
fn the_counts_of_a_pair_differ() {
    for (sent, expected) in [(3, 4), (0, 2), (2, 0), (LARGE, LARGE - 1), (LARGE, LARGE / 2)] {
        let values = [format!("sends {sent} elements"), format!("expects {expected}")];
        assert_caught(LARGE, [&values[0], &values[1]], |world, data| match world.rank() {
            0 => world.gather_v(&[], &mut data[..expected], [0, expected], 0),
            _ => world.gather_v(&data[..sent], &mut [], [], 0),
        });
    }
}

#[test]
fn one_rank_of_many_picks_another_algorithm() {
    on_each_transport(6, |world| {
        let count = if world.rank() == 4 { LARGE } else { 2 };
        let mut data = vec![1_u32; LARGE];
        let outcome = world.all_reduce_in_place(&mut data[..count], Sum);
        assert_fails(outcome, ErrorKind::Mismatch, &["rank 4", "count 2,", "count 1048576,"]);
    });
}

/// With `--nocapture` it prints how soon all knew.
#[test]
fn every_rank_that_waits_gets_the_same_text_however_many_pairs_differ() {
    type Call = fn(&Communicator) -> Result<()>;
    let cases: [(&str, Call); 3] = [
        ("every count", |world| world.all_reduce_in_place(&mut vec![0; 1 + world.rank()], Sum)),
        ("algorithms", |world| {
            world.all_reduce_in_place(&mut vec![0; 8 << (world.rank() % 3 * 8)], Sum)
        }),
        ("all waiting", |world| world.broadcast_in_place(&mut [0], (world.rank() + 1) % 8)),
    ];
    for (transport, (case, call)) in TRANSPORTS.iter().flat_map(|t| cases.map(|case| (t, case))) {
        let last_entry = Mutex::new(Instant::now());
        let all_done = Barrier::new(8);
        let mut errors = threads(&transport.config(false), 8, |world| {
            assert_usable(&world);
            // The fault would also end a slow rank's first call.
            all_done.wait();
            *last_entry.lock().unwrap() = Instant::now();
            (assert_fails(call(&world), ErrorKind::Mismatch, &["call 2 differs"]), Instant::now())
        });
        let known = errors.iter().map(|error| error.1).max().unwrap() - *last_entry.lock().unwrap();
        println!("{case} over {transport:?}: all knew after {known:?}");
        errors.dedup_by_key(|error| error.0.clone());
        assert_eq!(errors.len(), 1, "{errors:#?}");
    }
}

#[test]
fn calls_that_differ_are_found_while_all_other_ranks_are_late() {
    with_latch(12, |world, latch: &Latch| match world.rank() {
        3 | 8 => {
            let outcome = world.broadcast_in_place(&mut vec![0; world.rank()], 0);
            latch.signal();
            assert_fails(
                outcome,
                ErrorKind::Mismatch,
                &["rank 3", "count 3,", "rank 8", "count 8,"],
            );
        }
        _ => latch.wait(2),
    });
}

#[test]
fn the_call_of_a_sender_that_has_run_ahead_and_left_is_still_named() {
    with_latch(2, |world, latch| {
        assert_usable(&world);
        if world.rank() == 0 {
            // Its drop may wait for the peer to take what it sent.
            (1..30).for_each(|len| world.broadcast_in_place(&mut vec![0_u8; len], 0).unwrap());
            latch.signal();
            return;
        }
        latch.wait(1);
        thread::sleep(std::time::Duration::from_millis(200));
        let outcome = world.broadcast_in_place(&mut [0_u8; 99], 0);
        assert_fails(outcome, ErrorKind::Mismatch, &["call 2 differs", "count 1,", "count 99,"]);
    });
}

#[test]
fn settings_that_steer_plans_must_agree_at_start() {
    let tuning = tempfile::NamedTempFile::new().unwrap();
    threads(&config(), 2, |world| {
        let measured = oxccl_tune::tune(&world, &["all_reduce"], &[8], |_| {}).unwrap();
        (world.rank() == 0).then(|| std::fs::write(tuning.path(), measured).unwrap())
    });
    for (name, values, shown) in [
        ("OXCCL_ALGO", ["ring", "doubling"], ["ring", "doubling"]),
        ("OXCCL_CHUNK_BYTES", ["8192", ""], ["8192", "unset"]),
        ("OXCCL_TUNING_FILE", [tuning.path().to_str().unwrap(), ""], ["a file whose", "unset"]),
    ] {
        let id = &config().create_job(Reach::ThisHost).unwrap();
        thread::scope(|scope| {
            for (rank, value) in values.into_iter().enumerate() {
                scope.spawn(move || {
                    let words = [name, "rank 0", "rank 1", shown[0], shown[1]];
                    let outcome = config().set(name, value).join(id, rank, 2);
                    assert_fails(outcome, ErrorKind::Startup, &words);
                });
            }
        });
    }
}
