//! Building, validating and checking plans, on an all-reduce in which every rank talks to all;
//! and choosing and building one rank's plan in a very large job.

use criterion::Criterion;
use oxccl_abi::{Call, Collective, DataType, Facts, Plan};
use oxccl_plan::{Builder, Source};
use oxccl_select::{Chooser, PlanTarget};
use oxccl_verify::{Guarantee, check, validate};

use crate::boundary;

fn build(call: &Call<'_>, facts: &Facts<'_>, rank: usize) -> Plan {
    let mut plan = Builder::new(call, facts, rank);
    let input = plan.input();
    let size = plan.size();
    plan.pipeline(size);
    (0..size).filter(|&peer| peer != rank).for_each(|peer| plan.send(input, peer));
    let source = |peer| if peer == rank { input.into() } else { Source::peer(peer) };
    plan.finish((0..size).map(source), plan.output());
    plan.build()
}

pub(crate) fn run(criterion: &mut Criterion) {
    let call = Call::new(Collective::ALL_REDUCE, DataType::F32, 1024);
    for size in [8, 64] {
        let hosts = vec![0; size];
        let facts = Facts::new(&hosts, true);
        let plans: Vec<_> = (0..size).map(|rank| build(&call, &facts, rank)).collect();
        let mut group = criterion.benchmark_group(format!("plans/{size} ranks"));
        group.bench_function("build one", |b| b.iter(|| build(&call, &facts, 0)));
        group.bench_function("validate one", |b| {
            b.iter(|| validate(&plans[0], &call, 0, size).unwrap())
        });
        group.bench_function("check all", |b| {
            b.iter(|| check(&vec![call; size], &plans, Guarantee::Any, None).unwrap())
        });
        group.finish();
    }

    let chooser = Chooser::new(boundary::linked_in());
    let hosts: Vec<u32> = (0..131_072).map(|rank| rank / 8).collect();
    for bytes in [8, 1 << 20, 1 << 30] {
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, bytes / 4);
        criterion.bench_function(
            &format!("plans/131072 ranks/choose and build one/{bytes}"),
            |b| {
                b.iter(|| {
                    let target = PlanTarget::new(chooser.facts(&hosts, true, 1.0), None);
                    chooser
                        .plan(&chooser.choose(&call, &target).unwrap(), &call, &target, 65_537)
                        .unwrap()
                });
            },
        );
    }
}
