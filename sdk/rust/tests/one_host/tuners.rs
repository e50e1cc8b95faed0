//! Tuner plugins.

use oxccl::{Communicator, Config, ErrorKind, Sum};

use crate::{
    common::{config, directory_of, threads},
    support::{TRANSPORTS, assert_fails, pattern, summed, tuning_file},
};

fn preferring(config: Config, algorithms: &str) -> Config {
    config.set("PLUGIN_PATH", directory_of("liboxccl_test_tuner.so")).set("TEST_TUNER", algorithms)
}

/// Asserts that an all-reduce is right, and returns its algorithm.
pub(crate) fn all_reduce(world: &Communicator, len: usize) -> String {
    let mut data = pattern(world.rank(), len);
    world.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(data == summed(0..world.size(), len));
    world.latest_algorithm().unwrap()
}

#[test]
fn a_tuner_chooses_the_algorithm_in_every_communicator() {
    for algorithm in ["ring", "binomial"] {
        threads(&preferring(config(), algorithm), 4, |world| {
            let part = world.split(Some(u32::from(world.rank() == 0)), 0).unwrap().unwrap();
            let communicators = [&world, &world.duplicate().unwrap(), &part];
            for communicator in communicators.into_iter().filter(|it| it.size() > 1) {
                assert_eq!([5, 100_000].map(|len| all_reduce(communicator, len)), [algorithm; 2]);
            }
        });
    }
}

#[test]
fn nccl_algo_limits_a_tuner_and_a_tuner_edits_after_the_tuning_file() {
    threads(&preferring(config(), "ring").set("ALGO", "tree"), 3, |world| {
        assert_eq!(all_reduce(&world, 5), "tree");
    });
    let file = tuning_file(3, "binomial");
    for (preferred, chosen) in [("", "binomial"), ("oneshot", "oneshot")] {
        threads(&preferring(config(), preferred).set("TUNING_FILE", file.path()), 3, |world| {
            assert_eq!(all_reduce(&world, 1), chosen);
        });
    }
}

#[test]
fn ranks_that_choose_differently_get_a_mismatch_that_names_both_choices() {
    let cases =
        ["ring,binomial", "oneshot,doubling", "twoshot,tree"].map(|it| [(it, 5), (it, 100_000)]);
    for (turn, (algorithms, len)) in cases.concat().into_iter().enumerate() {
        let transport = TRANSPORTS[turn % TRANSPORTS.len()];
        threads(&preferring(transport.config(false), algorithms), 2, |world| {
            let outcome = world.all_reduce_in_place(&mut pattern(world.rank(), len), Sum);
            let (first, second) = algorithms.split_once(',').unwrap();
            let words = ["chose differently", "rank 0", "rank 1", first, second];
            assert_fails(outcome, ErrorKind::Mismatch, &words);
        });
    }
}

#[test]
fn a_rank_without_the_tuner_is_named_at_start_up() {
    crate::common::processes(2, || {
        let has_tuner = std::env::var("RANK").unwrap() == "1";
        let config = if has_tuner { preferring(config(), "ring") } else { config() };
        let error = config.init().unwrap_err().to_string();
        assert!(error.contains("test-tuner") && error.contains("rank 1"), "{error}");
    });
}

#[test]
fn a_tuner_that_fails_fails_the_call_and_is_named() {
    for (fault, why) in [("nan", "a cost of NaN"), ("panic", "it was told to")] {
        threads(&preferring(config(), fault), 2, |world| {
            let outcome = world.all_reduce_in_place(&mut [1_u32], Sum);
            assert_fails(outcome, ErrorKind::Plugin, &["tuner test-tuner failed", why]);
        });
    }
}
