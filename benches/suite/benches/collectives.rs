//! Calls between two pinned threads over each transport, and the smallest beside a loop that uses
//! no library. Buffers are not rewritten between calls, which flatters shared memory.

use std::{
    hint::{self, black_box},
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use criterion::{Criterion, Throughput};
use oxccl::{Communicator, Config, Result, Sum};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The time that the slower of two pinned threads takes for `calls` calls of what `prepare` gives.
fn on_two_cores<F: FnMut(u64)>(calls: u64, prepare: impl Fn(usize) -> F + Sync) -> Duration {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let start = Barrier::new(2);
    let rank = |rank: usize| {
        let mut own = CpuSet::new();
        own.set(cores[rank % cores.len()]);
        sched_setaffinity(None, &own).unwrap();
        let call = prepare(rank);
        start.wait();
        let began = Instant::now();
        (1..=calls).for_each(call);
        began.elapsed()
    };
    thread::scope(|scope| {
        let threads = [0, 1].map(|number| scope.spawn(move || rank(number)));
        threads.map(|thread| thread.join().unwrap()).into_iter().max().unwrap()
    })
}

/// A number and a payload on a pair of cache lines of their own.
#[repr(align(128))]
#[derive(Default)]
struct Slot([AtomicU64; 2]);

/// An 8-byte all-reduce with nothing but the exchange itself.
fn by_hand(calls: u64) -> Duration {
    let rings: &[[Slot; 16]; 2] = &Default::default();
    on_two_cores(calls, |rank| {
        move |number| {
            let [Slot(mine), Slot(theirs)] =
                [rank, 1 - rank].map(|r| &rings[r][number as usize % 16]);
            mine[1].store(black_box(number), Ordering::Relaxed);
            mine[0].store(number, Ordering::Release);
            while theirs[0].load(Ordering::Acquire) != number {
                hint::spin_loop();
            }
            black_box(theirs[1].load(Ordering::Relaxed) + number);
        }
    })
}

type Collective = fn(&Communicator, &[f32], &mut [f32], usize) -> Result<()>;

const COLLECTIVES: [(&str, Collective); 5] = [
    ("all_reduce", |world, input, output, _| world.all_reduce(input, output, Sum)),
    ("broadcast", |world, input, output, root| world.broadcast(input, output, root)),
    ("all_gather", |world, input, output, _| world.all_gather(&input[..input.len() / 2], output)),
    ("all_to_all", |world, input, output, _| world.all_to_all(input, output)),
    ("send_recv", |world, input, output, _| {
        world.send_recv(input, 1 - world.rank(), output, 1 - world.rank(), 0)
    }),
];

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    criterion.bench_function("by hand/all_reduce/8", |b| b.iter_custom(by_hand));

    let alone = Config::new().threads(1).unwrap().remove(0);
    criterion.bench_function("one rank/all_reduce/8", |b| {
        b.iter(|| {
            alone.all_reduce(black_box(&[1.0_f32; 2]), black_box(&mut [0.0; 2]), Sum).unwrap()
        });
    });

    for (transport, no_shm, no_p2p) in
        [("default", "0", "0"), ("shm", "0", "1"), ("p2p", "1", "0"), ("socket", "1", "1")]
    {
        let config = Config::new().set("SHM_DISABLE", no_shm).set("P2P_DISABLE", no_p2p);
        let ranks = &config.threads(2).unwrap();
        let mut group = criterion.benchmark_group(transport);
        for (name, collective) in COLLECTIVES {
            for bytes in [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20] {
                let prepare = |rank: usize| {
                    let (input, mut output) = (vec![1.0; bytes / 4], vec![1.0; bytes / 4]);
                    move |call| {
                        collective(&ranks[rank], &input, &mut output, call as usize % 2).unwrap()
                    }
                };
                group.throughput(Throughput::Bytes(bytes as u64));
                group.bench_function(format!("{name}/{bytes}"), |b| {
                    b.iter_custom(|n| on_two_cores(n, prepare))
                });
            }
        }
        group.finish();
    }
    criterion.final_summary();
}
