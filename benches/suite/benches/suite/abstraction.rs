//! One integer reduced to a root in each of the five ways.

use std::hint::black_box;

use criterion::Criterion;
use oxccl::Config;
use oxccl_benches::ways::Way;

use crate::pair::on_two_cores;

pub(crate) fn run(criterion: &mut Criterion) {
    let ranks = &Config::new().threads(2).unwrap();
    // With one root the sender runs ahead, so the time is the root's work. With two, each call
    // waits for the one before, so it is the latency.
    for (name, roots) in [("one root", 1), ("roots in turn", 2)] {
        let mut group = criterion.benchmark_group(format!("abstraction/{name}"));
        for way in Way::ALL {
            let prepare = |rank: usize| {
                move |call: u64| {
                    let (value, root) = (call as i64, (call & (roots - 1)) as usize);
                    let sum = black_box(way).reduce(&ranks[rank], value << rank, root).unwrap();
                    assert_eq!(sum, (rank == root).then_some(3 * value));
                }
            };
            group.bench_function(way.name(), |b| b.iter_custom(|n| on_two_cores(n, prepare)));
        }
    }
}
