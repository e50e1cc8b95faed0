//! What a third-party algorithm may run, and what a wrong one does.

use std::env;

use oxccl::{
    Communicator, Config, ErrorKind, Sum, bf16,
    inspect::{Collective, Query},
};
use oxccl_tune::tune;

use crate::{
    common::{
        TestTransport, assert_all_passed, assert_passed, config, directory_of, is_rank, outputs,
        ranks, threads,
    },
    support::{TRANSPORTS, assert_fails, pattern, summed, tuning_file},
};

/// `config` with one of the algorithms of `xtask/fixtures/test-algorithms`, which claims to cost
/// nothing.
fn with(config: Config, algorithm: &str) -> Config {
    let directory = directory_of("liboxccl_test_algorithms.so");
    config.set("PLUGIN_PATH", directory).set("TEST_ALGORITHM", algorithm)
}

/// Asserts that an all-reduce of `len` elements is right, and returns its algorithm.
fn all_reduce(world: &Communicator, len: usize) -> String {
    let mut data = pattern(world.rank(), len);
    world.all_reduce_in_place(&mut data, Sum).unwrap();
    assert!(data == summed(0..world.size(), len), "{:?} is wrong", world.latest_algorithm());
    world.latest_algorithm().unwrap()
}

#[test]
fn a_wrong_lag_is_an_error_that_names_both_ranks() {
    for (algorithm, transport) in ["late", "swapped"].map(|a| TRANSPORTS.map(|t| (a, t))).concat() {
        let config = with(transport.config(false), algorithm).set("ALGO", algorithm);
        threads(&config.set("CHUNK_BYTES", "16384"), 2, |world| {
            let sent = pattern(0, 1 << 15);
            let mut data = if world.rank() == 0 { sent.clone() } else { vec![0; sent.len()] };
            let outcome = world.broadcast_in_place(&mut data, 0).and_then(|()| world.barrier());
            let misplaced = data.iter().zip(&sent).filter(|&(&got, &sent)| got != 0 && got != sent);
            assert_eq!(misplaced.count(), 0, "elements are misplaced by {algorithm}");
            assert_fails(outcome, ErrorKind::Mismatch, &["rank 0", "rank 1", algorithm, "lag"]);
        });
    }
}

#[test]
fn an_algorithm_whose_plans_pass_the_checker_runs_by_default() {
    threads(&with(config(), "sound").set("REPRODUCIBLE", "1"), 3, |world| {
        assert_eq!([0, 5, 100_000].map(|len| all_reduce(&world, len)), ["sound"; 3]);
    });
}

#[test]
fn an_algorithm_whose_plans_fail_costs_one_warning_and_the_next_is_used() {
    if is_rank() {
        let algorithm = env::var("ALGORITHM").unwrap();
        let world = with(config(), &algorithm).init().unwrap();
        // The ranks decide alike, although only some call in place.
        for len in [5, 6, 100_000] {
            let input = pattern(world.rank(), len);
            let mut output = pattern(world.rank(), len);
            match world.rank() {
                0 => world.all_reduce(&input, &mut output, Sum).unwrap(),
                _ => world.all_reduce_in_place(&mut output, Sum).unwrap(),
            }
            assert!(output == summed(0..3, len), "{:?} is wrong", world.latest_algorithm());
        }
        return;
    }
    for (algorithm, flaw) in
        [("idle", "lacks rank 1's input"), ("clobbering", "input twice"), ("panicking", "no plan")]
    {
        let mut ranks = ranks(3, |_| Vec::new());
        ranks.iter_mut().for_each(|rank| _ = rank.env("ALGORITHM", algorithm));
        let outputs = outputs(ranks);
        assert_all_passed(&outputs);
        let said: String = outputs.iter().map(|o| String::from_utf8_lossy(&o.stderr)).collect();
        let warnings =
            Vec::from_iter(said.lines().filter(|line| line.starts_with("oxccl: warning")));
        let [warning] = warnings[..] else { panic!("not one warning: {said}") };
        assert!([algorithm, flaw, "NCCL_ALGO"].iter().all(|word| warning.contains(word)), "{said}");
    }
}

#[test]
fn an_old_file_of_oxccls_own_algorithms_falls_back_to_the_linked_in_copy() {
    if is_rank() {
        return assert_ne!(all_reduce(&with(config(), "sound").init().unwrap(), 5), "sound");
    }
    let mut ranks = ranks(2, |_| Vec::new());
    ranks.iter_mut().for_each(|rank| _ = rank.env("TEST_OLD_ALGORITHMS", "1"));
    for output in outputs(ranks) {
        assert_passed(&output);
        assert!(String::from_utf8_lossy(&output.stderr).contains("older than the linked-in copy"));
    }
}

#[test]
fn counts_that_only_the_root_knows_are_no_way_round_the_checker() {
    for (algorithm, expected) in [("uneven", "uneven"), ("shuffling", "direct")] {
        threads(&with(config(), algorithm), 3, |world| {
            let mut all = [0; 3];
            world.gather_v(&[world.rank() as u32], &mut all, [1; 3], 0).unwrap();
            assert_eq!(all, if world.rank() == 0 { [0, 1, 2] } else { [0; 3] });
            assert_eq!(world.latest_algorithm().unwrap(), expected);
        });
    }
}

#[test]
fn an_algorithm_that_rounds_at_each_hop_sums_narrow_floats_only_when_named() {
    let config = with(config(), "rounding");
    let file = tuning_file(3, "rounding");
    let tuned = config.clone().set("TUNING_FILE", file.path());
    let named = config.clone().set("ALGO", "rounding");
    for (config, expected) in [(config, 258.0), (tuned, 258.0), (named, 256.0)] {
        threads(&config, 3, |world| {
            let mut sum = [bf16::from_f32([1.0, 1.0, 256.0][world.rank()])];
            world.all_reduce_in_place(&mut sum, Sum).unwrap();
            assert_eq!(sum[0].to_f32(), expected);
            assert_eq!(all_reduce(&world, 1), "rounding");
        });
    }
}

#[test]
fn a_false_claim_to_keep_the_order_is_not_believed() {
    threads(&with(config(), "rounding").set("REPRODUCIBLE", "1"), 3, |world| {
        let mut sum = [[1e8_f32, -1e8, 1.0][world.rank()]];
        world.all_reduce_in_place(&mut sum, Sum).unwrap();
        assert_eq!(sum, [1.0]);
    });
}

#[test]
fn beyond_the_checkers_limits_a_third_party_algorithm_runs_only_when_named() {
    let chosen = |config: &Config, ranks, bytes| {
        let mut query = Query::new(Collective::ALL_REDUCE, ranks);
        query.bytes = bytes;
        config.inspect(&query).unwrap().algorithm
    };
    let config = with(config(), "sound");
    let file = tuning_file(257, "sound");
    assert_eq!(chosen(&config, 256, 4), "sound");
    assert_ne!(chosen(&config, 257, 4), "sound");
    assert_ne!(chosen(&config, 2, 1 << 40), "sound");
    assert_ne!(chosen(&config.clone().set("ALGO", "^ring;reduce:sound"), 257, 4), "sound");
    assert_eq!(chosen(&config.clone().set("ALGO", "allreduce:sound"), 257, 4), "sound");
    assert_eq!(chosen(&config.set("TUNING_FILE", file.path()), 257, 4), "sound");
    // oxccl's own need no check, even when they come from a file.
    assert_eq!(
        chosen(&TestTransport::Both.config(true), 1024, 4),
        chosen(&self::config(), 1024, 4)
    );
}

#[test]
fn tuning_does_not_try_an_algorithm_whose_plans_fail() {
    threads(&with(config(), "idle"), 2, |world| {
        let file = tune(&world, &["all_reduce"], &[8], |trial| {
            assert!(trial.tried.len() > 1 && trial.tried.iter().all(|way| way.algorithm != "idle"));
        });
        assert!(!file.unwrap().contains("idle"));
    });
}
