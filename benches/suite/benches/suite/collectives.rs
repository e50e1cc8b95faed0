//! Collectives between two ranks, by size and by algorithm, and the smallest beside a loop that
//! uses no library. Buffers are not rewritten between calls, which flatters shared memory.

use std::{
    hint::{self, black_box},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use criterion::{Criterion, SamplingMode, Throughput};
use oxccl::{Communicator, Config, Result, Sum};
use oxccl_abi::{Call, Collective, DataType, Facts};

use crate::{boundary, pair::on_two_cores};

/// A number and a payload on a pair of cache lines of their own.
#[repr(align(128))]
#[derive(Default)]
struct Slot([AtomicU64; 2]);

/// An 8-byte all-reduce with nothing but the exchange itself.
fn without_library(calls: u64) -> Duration {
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

/// Makes a call whose longer buffer is as long as these two, with a root if it takes one.
type MakeCall = fn(&Communicator, &[f32], &mut [f32], usize) -> Result<()>;

const COLLECTIVES: [(Collective, MakeCall); 8] = [
    (Collective::ALL_REDUCE, |world, from, to, _| world.all_reduce(from, to, Sum)),
    (Collective::REDUCE, |world, from, to, root| world.reduce(from, to, Sum, root)),
    (Collective::BROADCAST, |world, from, to, root| world.broadcast(from, to, root)),
    (Collective::ALL_GATHER, |world, from, to, _| world.all_gather(&from[..to.len() / 2], to)),
    (Collective::REDUCE_SCATTER, |world, from, to, _| {
        world.reduce_scatter(from, &mut to[..from.len() / 2], Sum)
    }),
    (Collective::GATHER, |world, from, to, root| world.gather(&from[..to.len() / 2], to, root)),
    (Collective::SCATTER, |world, from, to, root| {
        world.scatter(from, &mut to[..from.len() / 2], root)
    }),
    (Collective::ALL_TO_ALL, |world, from, to, _| world.all_to_all(from, to)),
];

/// Asserts that `make` carries out its collective, so that what is timed is the real call. Every
/// element of a rank's input is its rank plus 1, and rank 1 is the root.
fn assert_right(ranks: &[Communicator], (collective, make): (Collective, MakeCall), bytes: usize) {
    let prepare = |rank: usize| {
        move |_| {
            let input = vec![rank as f32 + 1.0; bytes / 4];
            let mut output = vec![0.0; bytes / 4];
            make(&ranks[rank], &input, &mut output, 1).unwrap();
            let halves = match (collective, rank) {
                (Collective::REDUCE | Collective::GATHER, 0) => [0.0, 0.0],
                (Collective::ALL_REDUCE | Collective::REDUCE, _) => [3.0, 3.0],
                (Collective::BROADCAST, _) => [2.0, 2.0],
                (Collective::REDUCE_SCATTER, _) => [3.0, 0.0],
                (Collective::SCATTER, _) => [2.0, 0.0],
                _ => [1.0, 2.0],
            };
            let is_right = |(half, value): (&[f32], f32)| half.iter().all(|&it| it == value);
            assert!(output.chunks(bytes / 8).zip(halves).all(is_right), "{collective} of {bytes}");
        }
    };
    on_two_cores(0, prepare);
}

/// Times one collective, with the ranks as root in turn. If it is given, `algorithm` must run.
fn time(
    criterion: &mut Criterion,
    ranks: &[Communicator],
    (collective, make): (Collective, MakeCall),
    algorithm: Option<&str>,
    bytes: usize,
) {
    let prepare = |rank: usize| {
        let input = vec![1.0; bytes / 4];
        let mut output = vec![1.0; bytes / 4];
        move |call| make(&ranks[rank], &input, &mut output, call as usize % 2).unwrap()
    };
    let mut group = criterion.benchmark_group(format!("collectives/{collective}"));
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Bytes(bytes as u64));
    group.bench_function(format!("{}/{bytes}", algorithm.unwrap_or("chosen")), |b| {
        assert_right(ranks, (collective, make), bytes);
        b.iter_custom(|n| on_two_cores(n, prepare));
        algorithm.inspect(|&name| assert_eq!(ranks[0].latest_algorithm().unwrap(), name));
    });
}

pub(crate) fn run(criterion: &mut Criterion) {
    criterion
        .bench_function("collectives/all_reduce/by hand/8", |b| b.iter_custom(without_library));
    let alone = Config::new().threads(1).unwrap().remove(0);
    criterion.bench_function("collectives/all_reduce/one rank/8", |b| {
        b.iter(|| {
            alone.all_reduce(black_box(&[1.0_f32; 2]), black_box(&mut [0.0; 2]), Sum).unwrap()
        });
    });

    let ranks = Config::new().threads(2).unwrap();
    criterion.bench_function("collectives/barrier/chosen", |b| {
        let ranks = &ranks;
        b.iter_custom(|n| on_two_cores(n, |rank| move |_| ranks[rank].barrier().unwrap()));
    });
    for collective in COLLECTIVES {
        for bytes in [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20] {
            time(criterion, &ranks, collective, None, bytes);
        }
    }

    // Every algorithm that supports two ranks, on each collective that it supports.
    let facts = Facts::new(&[0, 0], true);
    for algorithm in boundary::linked_in() {
        let name = algorithm.name().as_str();
        let ranks = Config::new().set("ALGO", name).threads(2).unwrap();
        for (collective, make) in COLLECTIVES {
            let is_all_reduce = collective == Collective::ALL_REDUCE;
            for &bytes in if is_all_reduce { &[8, 64 << 10, 4 << 20][..] } else { &[64 << 10] } {
                let call = Call::new(collective, DataType::F32, bytes / 4);
                if algorithm.cost(&call, &facts).unwrap().is_some() {
                    time(criterion, &ranks, (collective, make), Some(name), bytes);
                }
            }
        }
    }
}
