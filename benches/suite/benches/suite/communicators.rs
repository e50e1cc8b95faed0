//! All-reduce between two ranks that hold thousands of communicators: on the first, on a busy one,
//! and on many in turn, of which nearly all stay on shared links.

use criterion::{Criterion, SamplingMode};
use oxccl::{Communicator, Config, Sum};

use crate::pair::on_two_cores;

const LIVE: usize = 10_000;

/// Each rank's communicators: the job's own, and then its duplicates.
type CommsByRank = [Vec<Communicator>; 2];

/// Gives the index of the communicator for the call with a number.
type Pick = fn(usize) -> usize;

/// The all-reduce of `bytes` that `rank` makes on the communicator that `pick` gives for each call.
fn all_reduce(comms: &CommsByRank, rank: usize, bytes: usize, pick: Pick) -> impl FnMut(u64) {
    let input = vec![1.0_f32; bytes / 4];
    let mut output = vec![0.0; bytes / 4];
    move |call| comms[rank][pick(call as usize)].all_reduce(&input, &mut output, Sum).unwrap()
}

pub(crate) fn run(criterion: &mut Criterion) {
    for (transport, over_tcp) in [("shm", "0"), ("socket", "1")] {
        let config = Config::new().set("SHM_DISABLE", over_tcp).set("P2P_DISABLE", over_tcp);
        let mut worlds = config.set("NET", "socket").threads(2).unwrap().into_iter();
        let comms: &CommsByRank = &[(); 2].map(|()| {
            let mut all = Vec::from_iter(worlds.next());
            (0..LIVE).for_each(|_| all.push(all[0].duplicate().unwrap()));
            all
        });
        on_two_cores(LIVE as u64, |rank| all_reduce(comms, rank, 8, |call| call));

        let mut group = criterion.benchmark_group(format!("communicators/{transport}"));
        group.sampling_mode(SamplingMode::Flat);
        let picks: [(_, Pick); 3] =
            [("world", |_| 0), ("100 in turn", |call| 1 + call % 100), ("one busy", |_| LIVE)];
        for bytes in [8, 1 << 20] {
            for (name, pick) in picks {
                group.bench_function(format!("{name}/{bytes}"), |b| {
                    b.iter_custom(|n| on_two_cores(n, |rank| all_reduce(comms, rank, bytes, pick)));
                });
            }
        }
        group.bench_function("duplicate and drop", |b| {
            let make = |rank: usize| move |_| drop(comms[rank][0].duplicate().unwrap());
            b.iter_custom(|n| on_two_cores(n, make));
        });
    }
}
