//! What plans do on devices: how often they round, and what a wrong one leads to.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use oxccl::{Config, ErrorKind, Sum, bf16, device::op};

use crate::{
    common::folder_of,
    rig::{self, each_route, plugin_folder},
    support::{assert_fails, pattern, summed},
};

/// Each route, with one of the algorithms of `tests/test-algorithms`.
fn each_route_with(algorithm: &str) -> [Config; 3] {
    let folders = [plugin_folder(), folder_of("liboxccl_test_algorithms.so")];
    let path = env::join_paths(folders).unwrap();
    each_route().map(|config| config.set("PLUGIN_PATH", &path).set("TEST_ALGORITHM", algorithm))
}

#[test]
fn a_bf16_sum_is_rounded_once() {
    let configs = ["ring", "tree"].map(|name| rig::config().set("ALGO", name));
    rig::threads(&configs, 5, |world, rig| {
        // In bf16, 256 + 1 is 256. Each rank has the 256 of some elements.
        let value = |index: usize| if index % 5 == world.rank() { 256.0 } else { 1.0 };
        let data = rig.put(&Vec::from_iter((0..10_000).map(value).map(bf16::from_f32)));
        rig.enqueue(op::all_reduce(data, data, Sum));
        rig.finish().unwrap();
        assert!(data.get().iter().all(|sum| sum.to_f32() == 260.0));
    });
}

#[test]
fn an_algorithm_whose_plans_fail_the_checker_does_not_serve() {
    rig::threads(&each_route_with("idle")[..1], 2, |world, rig| {
        let data = rig.put(&pattern(world.rank(), 1000));
        rig.enqueue(op::all_reduce(data, data, Sum));
        rig.finish().unwrap();
        assert!(data.get() == summed(0..2, 1000));
    });
}

#[test]
fn a_wrong_lag_is_an_error_that_names_both_ranks() {
    let named = |name| each_route_with(name).map(|config| config.set("ALGO", name));
    let configs = ["late", "swapped"].map(named).concat();
    let configs = Vec::from_iter(configs.into_iter().map(|it| it.set("CHUNK_BYTES", "16384")));
    rig::threads(&configs, 2, |world, rig| {
        let sent = pattern(0, 1 << 15);
        let data = rig.put(&if world.rank() == 0 { sent.clone() } else { vec![0; sent.len()] });
        rig.enqueue(op::broadcast(data, data, 0));
        let start = Instant::now();
        while rig.ranks.failure().is_none() && start.elapsed().as_secs() < 10 {
            thread::sleep(Duration::from_millis(10));
        }
        let outcome = rig.ranks.failure().map_or(Ok(()), Err);
        rig.ranks.abort();
        assert_fails(outcome, ErrorKind::Mismatch, &["rank 0", "rank 1", "lag"]);
        assert!(data.get().iter().zip(&sent).all(|(&got, &sent)| got == 0 || got == sent));
    });
}
