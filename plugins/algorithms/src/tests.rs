//! Runs every algorithm through the checker, for every call that it claims to support.

use std::collections::BTreeSet;

use oxccl_abi::Action;
use oxccl_sdk::{Algorithm, Builder, Call, Collective, DataType, Facts, ReduceOp};
use oxccl_verify::{Guarantee, SampleCall, check};

use crate::{
    all, direct::Direct, hierarchical::Hierarchical, ring::Ring, tree::Tree, two_shot::TwoShot,
};

#[derive(Clone, Copy, Debug)]
struct TestCase {
    call: Call<'static>,
    size: usize,
    /// Bit r, modulo 8, says whether rank r calls in place.
    in_place: u8,
    chunk_bytes: usize,
}

impl TestCase {
    /// Checks each algorithm that supports the case, and returns their names.
    fn check(&self) -> Vec<&'static str> {
        self.check_on(
            &Vec::from_iter((0..self.size as u32).map(SampleCall::irregular_host)),
            &all(),
        )
    }

    fn check_on(&self, hosts: &[u32], algorithms: &[Box<dyn Algorithm>]) -> Vec<&'static str> {
        let Self { call, size, .. } = *self;
        let mut facts = Facts::new(hosts, true);
        facts.chunk_bytes = self.chunk_bytes;
        let sample = SampleCall::new(call, size, self.in_place);
        let calls = sample.calls();
        let mut supported = Vec::new();
        for algorithm in algorithms.iter().filter(|a| a.cost(&calls[0].shared(), &facts).is_some())
        {
            let plan = |rank: usize| {
                let mut builder = Builder::new(&calls[rank], &facts, rank);
                algorithm.plan(&mut builder);
                builder.build()
            };
            let plans: Vec<_> = (0..size).map(plan).collect();
            let keeps_order = algorithm.keeps_order(&calls[0].shared(), &facts);
            let guarantee =
                if keeps_order { Guarantee::Reproducible } else { Guarantee::RoundedOnce };
            if let Err(error) = check(&calls, &plans, guarantee, None) {
                panic!("{}: {error}\n{self:?}", algorithm.name());
            }
            supported.push(algorithm.name());
        }
        assert!(!supported.is_empty(), "no algorithm supports {self:?}");
        supported
    }
}

fn with_root(mut call: Call<'static>, root: usize) -> Call<'static> {
    call.root = if call.collective.is_rooted() { root } else { 0 };
    call
}

#[test]
fn every_algorithm_is_right_for_every_root() {
    let mut seen = BTreeSet::new();
    for size in 1..=33 {
        for call in SampleCall::kinds(3) {
            for root in 0..if call.collective.is_rooted() { size } else { 1 } {
                let case = TestCase {
                    call: with_root(call, root),
                    size,
                    in_place: 0b0110_0101,
                    chunk_bytes: 1 << 16,
                };
                seen.extend(case.check());
            }
        }
    }
    assert_eq!(seen, all().iter().map(|algorithm| algorithm.name()).collect());
}

#[test]
fn empty_buffered_unbuffered_and_looping_messages_are_right_in_and_out_of_place() {
    for size in [1, 2, 3, 4, 5, 8] {
        for (count, chunk_bytes) in
            [(0, 64), (1, 64), (150, 64), (5000, 1 << 16), (90_001, 1 << 13)]
        {
            for call in SampleCall::kinds(count) {
                for in_place in [0, 0xff, 0b1001_0010] {
                    TestCase { call: with_root(call, size / 2), size, in_place, chunk_bytes }
                        .check();
                }
            }
        }
    }
}

#[test]
fn larger_communicators_are_right() {
    for size in [48, 100, 256] {
        for call in SampleCall::kinds(size).filter(|call| size < 100 || call.op == ReduceOp::SUM) {
            TestCase { call: with_root(call, 21), size, in_place: 0x0f, chunk_bytes: 1 << 16 }
                .check();
        }
    }
}

/// The checker would take minutes for so many ranks, so this test inspects the steps.
#[test]
fn no_algorithm_narrows_a_partial_result_of_512_ranks() {
    let hosts: Vec<u32> = (0..512).map(|rank| rank / 8).collect();
    let facts = Facts::new(&hosts, true);
    let mut seen = BTreeSet::new();
    let is_narrow_sum = |call: &Call<'_>| call.widens() && !call.collective.is_uneven();
    for call in [1, 1 << 20].into_iter().flat_map(SampleCall::kinds).filter(is_narrow_sum) {
        for algorithm in all().iter().filter(|a| a.cost(&call, &facts).is_some()) {
            for rank in [0, 8, 130, 256, 511] {
                let mut builder = Builder::new(&call, &facts, rank);
                algorithm.plan(&mut builder);
                let steps = builder.build().steps;
                let mut partials = steps.iter().filter(|step| step.action == Action::REDUCE);
                assert!(partials.all(|step| step.output.wide), "{} of {call:?}", algorithm.name());
                seen.extend(steps.iter().any(|step| step.output.wide).then(|| algorithm.name()));
            }
        }
    }
    let with_partials =
        "binomial circulant doubling halving hierarchical ring scan_chain scan_doubling tree";
    assert_eq!(Vec::from_iter(seen).join(" "), with_partials);
}

#[test]
fn narrow_products_and_scaled_sums_are_rounded_once() {
    for op in [ReduceOp::PRODUCT, ReduceOp::SCALED_SUM, ReduceOp::AVERAGE, ReduceOp::MAX] {
        for mut call in SampleCall::kinds(5000).filter(|call| call.data_type == DataType::BF16) {
            if op == ReduceOp::AVERAGE && call.collective.is_scan() {
                continue;
            }
            call.op = op;
            TestCase { call: with_root(call, 3), size: 11, in_place: 0x5a, chunk_bytes: 4096 }
                .check();
        }
    }
}

#[test]
fn wide_partial_results_are_priced_where_they_travel() {
    let cost = |algorithm: &dyn Algorithm, size: u32, data_type: DataType, op| {
        let hosts: Vec<u32> = (0..size).collect();
        let count = (1 << 30) / data_type.size().unwrap();
        let mut call = Call::new(Collective::ALL_REDUCE, data_type, count);
        call.op = op;
        algorithm.cost(&call, &Facts::new(&hosts, true)).unwrap()
    };
    for algorithm in [&Ring as &dyn Algorithm, &Tree] {
        let over_f32 = |size, op| {
            cost(algorithm, size, DataType::BF16, op) / cost(algorithm, size, DataType::F32, op)
        };
        assert!((1.4..=1.5).contains(&over_f32(64, ReduceOp::SUM)), "{}", algorithm.name());
        assert_eq!([over_f32(64, ReduceOp::MAX), over_f32(2, ReduceOp::SUM)], [1.0; 2]);
    }
}

#[test]
fn deep_pipelines_and_many_segments_are_right() {
    for (size, count, chunk_bytes) in [
        (23, 30_000, 1 << 13),
        (32, 30_000, 1 << 13),
        (7, 2_500_000, 1 << 20),
        (6, 2_500_000, 1 << 20),
    ] {
        for call in SampleCall::kinds(count).filter(|c| size < 8 || c.bytes(2) == c.bytes(1)) {
            TestCase { call: with_root(call, size - 2), size, in_place: 0x5a, chunk_bytes }.check();
        }
    }
}

#[test]
fn a_ring_across_hosts_sends_large_blocks_in_two_channels() {
    let steps = |hosts: &[u32], count| {
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, count);
        let mut builder = Builder::new(&call, &Facts::new(hosts, true), 0);
        Ring.plan(&mut builder);
        builder.build().steps.len()
    };
    let single = steps(&[0, 1, 2], 1000);
    assert_eq!([steps(&[0, 0, 0], 1 << 20), steps(&[0, 1, 2], 1 << 20)], [single, 2 * single]);
    for (size, in_place) in [(4, 0), (5, 0xff)] {
        for call in SampleCall::kinds(400_001).filter(|call| !call.collective.is_rooted()) {
            TestCase { call, size, in_place, chunk_bytes: 1 << 17 }.check();
        }
    }
}

fn is_gather_or_scatter_of_all(call: &Call<'_>) -> bool {
    matches!(call.collective.even(), Collective::ALL_GATHER | Collective::REDUCE_SCATTER)
        && call.op != ReduceOp::ORDERED
}

#[test]
fn the_rings_of_rails_are_right_on_equal_unequal_and_interleaved_hosts() {
    let placements: [&[u32]; 5] = [
        &[0, 0, 1, 1],
        &[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3],
        &[0, 1, 2, 0, 1, 2],
        &[0, 1, 1, 1, 1, 1, 2],
        &[0, 0, 1, 1, 1, 1, 1, 2, 2, 2],
    ];
    for hosts in placements {
        for (count, chunk_bytes) in [(1, 64), (5001, 1 << 11), (300_001, 1 << 17)] {
            for call in SampleCall::kinds(count).filter(is_gather_or_scatter_of_all) {
                for in_place in [0, 0xff, 0b1001_0010] {
                    let case = TestCase { call, size: hosts.len(), in_place, chunk_bytes };
                    case.check_on(hosts, &[Box::new(Hierarchical)]);
                }
            }
        }
    }
}

#[test]
fn in_the_rings_of_rails_every_rank_sends_an_equal_share_to_the_like_rank_of_the_next_host() {
    const COUNT: usize = 1 << 20;
    let hosts: Vec<u32> = (0..32).map(|rank| rank / 8).collect();
    let facts = Facts::new(&hosts, true);
    for collective in [Collective::ALL_GATHER, Collective::REDUCE_SCATTER] {
        for rank in 0..32 {
            let mut builder =
                Builder::new(&Call::new(collective, DataType::F32, COUNT), &facts, rank);
            Hierarchical.plan(&mut builder);
            let mut sent = 0;
            for step in &builder.build().steps {
                if let Some(peer) = step.output.peer().filter(|&peer| hosts[peer] != hosts[rank]) {
                    assert_eq!(peer, (rank + 8) % 32);
                    sent += step.count;
                }
            }
            assert_eq!(sent, 3 * COUNT, "{collective}");
        }
    }
}

/// Each rank's plan from `hierarchical`, for ranks on these hosts and in these domains.
fn plans_with_domains(calls: &[Call<'_>], hosts: &[u32], domains: &[u32]) -> Vec<oxccl_abi::Plan> {
    let mut facts = Facts::new(hosts, true);
    facts.chunk_bytes = 1 << 13;
    let domains = Facts::new(domains, true);
    assert!(Hierarchical.cost_with_domains(&calls[0].shared(), &facts, &domains).unwrap() > 0.0);
    let plan = |(rank, call)| {
        let mut builder = Builder::new(call, &facts, rank);
        Hierarchical.plan_with_domains(&mut builder, &domains);
        builder.build()
    };
    calls.iter().enumerate().map(plan).collect()
}

fn assert_right_with_domains(call: Call<'static>, hosts: &[u32], domains: &[u32]) {
    let sample = SampleCall::new(call, hosts.len(), 0b1001_0110);
    let plans = plans_with_domains(&sample.calls(), hosts, domains);
    let result = check(&sample.calls(), &plans, Guarantee::RoundedOnce, None);
    assert_eq!(result, Ok(()), "{call:?} in {domains:?}");
}

fn tree_calls(count: usize) -> impl Iterator<Item = Call<'static>> {
    let collectives = [Collective::ALL_REDUCE, Collective::REDUCE, Collective::BROADCAST];
    SampleCall::kinds(count)
        .filter(move |call| collectives.contains(&call.collective) && call.op != ReduceOp::ORDERED)
}

#[test]
fn the_level_of_domains_is_right_on_equal_unequal_and_interleaved_domains() {
    let placements: [(&[u32], &[u32]); 5] = [
        (&[0; 4], &[0, 0, 1, 1]),
        (&[0; 7], &[0, 1, 2, 0, 1, 0, 0]),
        (&[0, 0, 0, 0, 1, 1, 1, 1], &[0, 0, 1, 1, 2, 2, 3, 3]),
        (&[0, 1, 0, 1, 0, 2, 0, 1], &[0, 1, 2, 1, 0, 3, 2, 1]),
        (&[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3], &[0, 0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 5]),
    ];
    for (hosts, domains) in placements {
        for call in [0, 3, 5001, 150_001].into_iter().flat_map(tree_calls) {
            for root in if call.collective.is_rooted() { 0..hosts.len() } else { 0..1 } {
                assert_right_with_domains(with_root(call, root), hosts, domains);
            }
        }
    }
}

#[test]
fn a_host_of_256_ranks_is_right_with_and_without_domains() {
    let domains = Vec::from_iter((0..256).map(|rank| rank / 16));
    for call in
        [2, 1 << 16].into_iter().flat_map(tree_calls).filter(|call| call.op == ReduceOp::SUM)
    {
        let call = with_root(call, 21);
        assert_right_with_domains(call, &[0; 256], &domains);
        let multicasting: [Box<dyn Algorithm>; 2] = [Box::new(Direct), Box::new(TwoShot)];
        TestCase { call, size: 256, in_place: 0x0f, chunk_bytes: 1 << 16 }
            .check_on(&[0; 256], &multicasting);
    }
}

#[test]
fn a_domain_sends_the_buffer_out_less_than_twice_however_many_ranks_it_has() {
    const COUNT: usize = 3 << 18;
    let domains = Vec::from_iter((0..32).map(|rank| rank / 8));
    let calls = [Call::new(Collective::ALL_REDUCE, DataType::F32, COUNT); 32];
    let plans = plans_with_domains(&calls, &[0; 32], &domains);
    let steps = plans[..8].iter().flat_map(|plan| &plan.steps);
    let leaving = steps.filter(|step| step.output.peer().is_some_and(|peer| peer >= 8));
    assert_eq!(leaving.map(|step| step.count).sum::<usize>(), 2 * COUNT * 3 / 4);
}

#[test]
fn scratch_stays_within_the_limit_at_any_size() {
    let on_one_host = [(2, 1 << 40), (7, 1 << 17), (7, 1 << 15), (300, 1 << 30), (300, 800)];
    let cases = on_one_host.map(|(size, count)| (size, count, size));
    for (size, count, per_host) in cases.into_iter().chain([(300, 1 << 30, 8), (300, 1 << 30, 150)])
    {
        let hosts = Vec::from_iter((0..size).map(|rank| (rank / per_host) as u32));
        let facts = Facts::new(&hosts, false);
        for mut call in SampleCall::kinds(count).filter(|call| !call.collective.is_uneven()) {
            call.in_place = true;
            for algorithm in all().iter().filter(|a| a.cost(&call.shared(), &facts).is_some()) {
                let mut builder = Builder::new(&call, &facts, 0);
                algorithm.plan(&mut builder);
                let result = oxccl_verify::validate(&builder.build(), &call, 0, size);
                assert_eq!(result, Ok(()), "{} of {call:?}", algorithm.name());
            }
        }
    }
}

#[test]
fn small_calls_take_few_hops_and_large_ones_move_few_bytes() {
    let cheapest = |collective, count, size: u32, one_host: bool| {
        let hosts: Vec<u32> = (0..size).map(|rank| if one_host { 0 } else { rank }).collect();
        let call = Call::new(collective, DataType::F32, count);
        let mut facts = Facts::new(&hosts, true);
        facts.chunk_bytes = 256 << 10;
        let costs = all().into_iter().filter_map(|a| Some((a.cost(&call, &facts)?, a.name())));
        costs.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
    };
    for (collective, small, large) in [
        (Collective::ALL_REDUCE, "doubling", &["ring", "halving"][..]),
        (Collective::REDUCE, "binomial", &["ring", "tree"]),
        (Collective::BROADCAST, "binomial", &["ring", "tree"]),
        (Collective::ALL_GATHER, "circulant", &["ring"]),
        (Collective::REDUCE_SCATTER, "circulant", &["ring"]),
        (Collective::GATHER, "binomial", &["direct"]),
        (Collective::SCATTER, "binomial", &["direct"]),
        (Collective::ALL_TO_ALL, "bruck", &["pairwise"]),
        (Collective::SCAN, "scan_doubling", &["scan_chain"]),
        (Collective::EXSCAN, "scan_doubling", &["scan_chain"]),
    ] {
        assert_eq!(cheapest(collective, 2, 64, false), small, "{collective}");
        let chosen = cheapest(collective, 1 << 26, 64, false);
        assert!(large.contains(&chosen), "{chosen} for {collective}");
    }
    assert_eq!(cheapest(Collective::BARRIER, 0, 64, false), "circulant");
    assert_eq!(cheapest(Collective::ALL_REDUCE, 2, 2, true), "oneshot");
    assert_eq!(cheapest(Collective::ALL_REDUCE, 1 << 22, 8, true), "twoshot");
    assert_eq!(cheapest(Collective::SCAN, 2, 2, true), "scan_oneshot");
    assert_eq!(cheapest(Collective::SCAN, 1 << 22, 8, true), "scan_chain");
}
