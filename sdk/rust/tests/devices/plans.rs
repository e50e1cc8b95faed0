//! What plans do on devices: how often they round, and what a wrong one leads to.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use oxccl::{Config, ErrorKind, Sum, bf16, device::op};

use crate::{
    common::{self, directory_of},
    device_rank::{self, DeviceRank, each_route, plugin_directory},
    support::{assert_fails, pattern, summed, tuning_file},
};

/// Each route, with one of the algorithms of `xtask/fixtures/test-algorithms`.
fn each_route_with(algorithm: &str) -> [Config; 3] {
    let directories = [plugin_directory(), directory_of("liboxccl_test_algorithms.so")];
    let path = env::join_paths(directories).unwrap();
    each_route().map(|config| config.set("PLUGIN_PATH", &path).set("TEST_ALGORITHM", algorithm))
}

#[test]
fn a_bf16_sum_is_rounded_once() {
    let configs = ["ring", "tree"].map(|name| device_rank::config().set("ALGO", name));
    device_rank::threads(&configs, 5, |world, device_rank| {
        // In bf16, 256 + 1 is 256. Each rank has the 256 of some elements.
        let value = |index: usize| if index % 5 == world.rank() { 256.0 } else { 1.0 };
        let data = device_rank.put(&Vec::from_iter((0..10_000).map(value).map(bf16::from_f32)));
        device_rank.enqueue(op::all_reduce(data, data, Sum));
        device_rank.finish().unwrap();
        assert!(data.get().iter().all(|sum| sum.to_f32() == 260.0));
    });
}

#[test]
fn an_algorithm_whose_plans_fail_the_checker_is_not_used() {
    device_rank::threads(&each_route_with("idle")[..1], 2, |world, device_rank| {
        let data = device_rank.put(&pattern(world.rank(), 1000));
        device_rank.enqueue(op::all_reduce(data, data, Sum));
        device_rank.finish().unwrap();
        assert!(data.get() == summed(0..2, 1000));
    });
}

/// Asserts that an all-reduce of `len` elements is right, and returns its algorithm.
fn all_reduce(device_rank: &DeviceRank, len: usize) -> String {
    let data = device_rank.put(&pattern(device_rank.ranks.rank(), len));
    device_rank.enqueue(op::all_reduce(data, data, Sum));
    device_rank.finish().unwrap();
    assert!(data.get() == summed(0..device_rank.ranks.size(), len));
    device_rank.ranks.latest_algorithm().unwrap()
}

/// Runs `rank` in each of `size` processes, and asserts that they give one warning, with `words`.
fn assert_one_warning(size: usize, words: &[&str], rank: impl FnOnce()) {
    if common::is_rank() {
        return rank();
    }
    let outputs = common::outputs(common::ranks(size, |_| Vec::new()));
    common::assert_all_passed(&outputs);
    let said: String = outputs.iter().map(|o| String::from_utf8_lossy(&o.stderr)).collect();
    let warnings = Vec::from_iter(said.lines().filter(|line| line.starts_with("oxccl: warning")));
    let [warning] = warnings[..] else { panic!("not one warning: {said}") };
    assert!(words.iter().all(|word| warning.contains(word)), "{warning}");
}

#[test]
fn an_algorithm_that_would_deadlock_on_devices_runs_only_on_hosts_even_if_tuning_chose_it() {
    let words = ["unordered", "on devices", "rank 0 waits at step 1 for a message from rank 1"];
    assert_one_warning(2, &words, || {
        let [config, ..] = each_route_with("unordered");
        let file = tuning_file(2, "unordered");
        let world = config.set("TUNING_FILE", file.path()).init().unwrap();
        let device_rank = DeviceRank::new(&world);
        for len in [1, 100_000] {
            world.all_reduce_in_place(&mut pattern(0, len), Sum).unwrap();
            assert_eq!(world.latest_algorithm().unwrap(), "unordered");
            assert_ne!(all_reduce(&device_rank, len), "unordered");
        }
    });
}

#[test]
fn a_host_rank_among_devices_gets_the_same_check_result() {
    common::processes(3, || {
        let [config, ..] = each_route_with("unordered");
        let world = config.init().unwrap();
        // One device can wait for hosts, which send at once. Two would wait for each other.
        for (devices, is_used) in [(1, true), (2, false)] {
            let algorithm = if world.rank() < devices {
                all_reduce(&DeviceRank::new(&world), 100_000)
            } else {
                let ranks = world.on_host().unwrap();
                let mut data = pattern(world.rank(), 100_000);
                ranks.all_reduce_in_place(&mut data, Sum).unwrap();
                assert!(data == summed(0..3, 100_000));
                ranks.latest_algorithm().unwrap()
            };
            assert_eq!(algorithm == "unordered", is_used, "{algorithm} with {devices} devices");
        }
    });
}

#[test]
fn a_fifo_from_a_rank_in_host_memory_holds_what_the_checker_counts_on() {
    common::processes(3, || {
        // Over shared memory, and over TCP.
        let [by_memory, _, by_network] = each_route_with("buffering");
        for config in [by_memory, by_network] {
            let world = config.init().unwrap();
            let sent = pattern(0, 16_000);
            let mut data = if world.rank() == 0 { sent.clone() } else { vec![0; sent.len()] };
            let algorithm = if world.rank() == 1 {
                let device_rank = DeviceRank::new(&world);
                let on_device = device_rank.put(&data);
                device_rank.enqueue(op::broadcast(on_device, on_device, 0));
                device_rank.finish().unwrap();
                data = on_device.get();
                device_rank.ranks.latest_algorithm()
            } else {
                let ranks = world.on_host().unwrap();
                ranks.broadcast_in_place(&mut data, 0).unwrap();
                ranks.latest_algorithm()
            };
            assert_eq!(algorithm.unwrap(), "buffering");
            assert!(data == sent);
        }
    });
}

#[test]
fn a_correct_third_party_algorithm_runs_on_devices_by_default() {
    let [config, ..] = each_route_with("sound");
    device_rank::threads(&[config.set("BUFFSIZE", "16777216")], 3, |_, device_rank| {
        assert_eq!([5, 1_500_000].map(|len| all_reduce(device_rank, len)), ["sound"; 2]);
    });
}

#[test]
fn an_algorithm_that_does_not_fit_the_fifos_falls_back_to_the_next_that_is_allowed() {
    assert_one_warning(2, &["NCCL_ALGO=allreduce:rounding allows nothing", "on devices"], || {
        let [config, ..] = each_route_with("rounding");
        for (allowed, is_tree) in [("allreduce:rounding,tree", true), ("allreduce:rounding", false)]
        {
            let device_rank = DeviceRank::new(&config.clone().set("ALGO", allowed).init().unwrap());
            assert_eq!(all_reduce(&device_rank, 100), "rounding");
            let large = all_reduce(&device_rank, 100_000);
            assert!(large != "rounding" && (large == "tree") == is_tree, "{large} of {allowed}");
        }
    });
}

#[test]
fn a_wrong_lag_is_an_error_that_names_both_ranks() {
    let named = |name| each_route_with(name).map(|config| config.set("ALGO", name));
    let configs = ["late", "swapped"].map(named).concat();
    let configs = Vec::from_iter(configs.into_iter().map(|it| it.set("CHUNK_BYTES", "16384")));
    device_rank::threads(&configs, 2, |world, device_rank| {
        let sent = pattern(0, 1 << 15);
        let data =
            device_rank.put(&if world.rank() == 0 { sent.clone() } else { vec![0; sent.len()] });
        device_rank.enqueue(op::broadcast(data, data, 0));
        let start = Instant::now();
        while device_rank.ranks.failure().is_none() && start.elapsed().as_secs() < 10 {
            thread::sleep(Duration::from_millis(10));
        }
        let outcome = device_rank.ranks.failure().map_or(Ok(()), Err);
        device_rank.ranks.abort();
        assert_fails(outcome, ErrorKind::Mismatch, &["rank 0", "rank 1", "lag"]);
        assert!(data.get().iter().zip(&sent).all(|(&got, &sent)| got == 0 || got == sent));
    });
}
