//! One integer reduced to a root, in each of the five API styles.

use std::hint::black_box;

use criterion::Criterion;
use oxccl::Config;
use oxccl_benches::styles::CallStyle;

use crate::pair::on_two_cores;

pub(crate) fn run(criterion: &mut Criterion) {
    let ranks = &Config::new().threads(2).unwrap();
    // With a fixed root the sender runs ahead, so the time is the root's work. With alternating
    // roots each call waits for the previous call, so the time is the latency.
    for (name, roots) in [("one root", 1), ("roots in turn", 2)] {
        let mut group = criterion.benchmark_group(format!("abstraction/{name}"));
        for style in CallStyle::ALL {
            let prepare = |rank: usize| {
                move |call: u64| {
                    let value = call as i64;
                    let root = (call & (roots - 1)) as usize;
                    let sum = black_box(style).reduce(&ranks[rank], value << rank, root).unwrap();
                    assert_eq!(sum, (rank == root).then_some(3 * value));
                }
            };
            group.bench_function(style.name(), |b| b.iter_custom(|n| on_two_cores(n, prepare)));
        }
    }
}
