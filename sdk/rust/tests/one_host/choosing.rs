//! What steers the choice of algorithm: NCCL's grammar, reproducible mode and a tuning file.

use std::fs;

use oxccl::{Config, ErrorKind, Sum, bf16};
use oxccl_tune::tune;

use crate::{
    common::{TestTransport, config, threads},
    exact,
};

#[test]
fn reproducible_sums_have_the_same_bits_under_any_algorithm_transport_and_size() {
    let algorithms =
        ["", "oneshot", "twoshot,direct", "binomial", "halving", "doubling", "ring", "tree", "PAT"];
    for (turn, algorithm) in algorithms.into_iter().enumerate() {
        for size in [3, 4, 7, 11] {
            let transport = TestTransport::ALL[(turn + size) % TestTransport::ALL.len()];
            let config = transport.config(false).set("REPRODUCIBLE", "1").set("ALGO", algorithm);
            let sizes = [4, 100, 4096, 70_000, 1 << 20, if size == 3 { 64 << 20 } else { 8 }];
            threads(&config, size, |world| exact::assert_pairwise(&world, &sizes));
        }
    }
}

#[test]
fn a_reproducible_scan_has_the_bits_of_an_all_reduce_of_its_prefix() {
    for (turn, algorithm) in ["", "scan_oneshot", "scan_doubling", "scan_chain"].iter().enumerate()
    {
        for size in [3, 4, 7, 11] {
            let transport = TestTransport::ALL[(turn + size) % TestTransport::ALL.len()];
            let config = transport.config(false).set("REPRODUCIBLE", "1").set("ALGO", algorithm);
            let sizes = [4, 100, 4096, 70_000, 1 << 20];
            threads(&config, size, |world| exact::assert_pairwise_prefixes(&world, &sizes));
        }
    }
}

#[test]
fn every_scan_rounds_a_narrow_sum_once() {
    for algorithm in ["scan_oneshot", "scan_doubling", "scan_chain"] {
        threads(&config().set("ALGO", algorithm).set("CHUNK_BYTES", "4096"), 6, |world| {
            // In bf16, 256 + 1 is 256, so a rounded partial result would lose every 1.
            let rank = world.rank();
            let input = vec![bf16::from_f32(if rank == 0 { 256.0 } else { 1.0 }); 2500];
            let [mut inclusive, mut exclusive] = [input.clone(), input];
            world.scan_in_place(&mut inclusive, Sum).unwrap();
            world.exscan_in_place(&mut exclusive, Sum).unwrap();
            assert_eq!(world.latest_algorithm().unwrap(), algorithm);
            let sum = |ones: usize| vec![bf16::from_f32(256.0 + ones as f32); 2500];
            assert!(inclusive == sum(rank), "scan by {algorithm}");
            assert!(exclusive == sum(rank.saturating_sub(1)), "exscan by {algorithm}");
        });
    }
}

#[test]
fn every_algorithm_rounds_a_narrow_sum_once() {
    for algorithm in ["oneshot", "twoshot", "binomial", "doubling", "ring", "halving", "tree"] {
        // The larger size takes several rounds.
        let config = config().set("ALGO", algorithm).set("CHUNK_BYTES", "4096");
        threads(&config, 6, |world| {
            assert_eq!([3, 2500].map(|n| exact::assert_rounded_once(&world, n)), [algorithm; 2]);
        });
    }
}

#[test]
fn a_ring_of_64_ranks_sums_1_0625_to_68() {
    threads(&config().set("ALGO", "ring"), 64, |world| {
        assert_eq!(exact::assert_rounded_once(&world, 1), "ring");
    });
}

#[test]
fn a_tuning_files_winners_round_a_narrow_sum_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, VERSION_1).unwrap();
    threads(&config().set("TUNING_FILE", file.path()), 4, |world| {
        assert_eq!([4, 2048].map(|n| exact::assert_rounded_once(&world, n)), ["ring", "tree"]);
    });
}

/// The algorithms of an all-reduce, a broadcast and an all-gather of `count` f32 among 4 ranks.
fn chosen(config: &Config, count: usize) -> [String; 3] {
    let mut all = threads(config, 4, |world| {
        let data = &mut vec![1.0_f32; count];
        let after =
            |call: oxccl::Result<()>| call.map(|()| world.latest_algorithm().unwrap()).unwrap();
        [
            after(world.all_reduce_in_place(data, Sum)),
            after(world.broadcast_in_place(data, 1)),
            after(world.all_gather_in_place(data)),
        ]
    });
    assert!(all.iter().all(|rank| *rank == all[0]));
    all.remove(0)
}

#[test]
fn only_algorithms_that_keep_the_order_run_in_reproducible_mode() {
    let reproducible =
        |algorithm| chosen(&config().set("REPRODUCIBLE", "1").set("ALGO", algorithm), 4096);
    for algorithm in ["oneshot", "twoshot", "halving", "binomial", "doubling"] {
        assert_eq!(reproducible(algorithm)[0], algorithm);
    }
    let [all_reduce, broadcast, _] = reproducible("ring");
    assert!(all_reduce != "ring" && broadcast == "ring");
}

#[test]
fn the_grammar_picks_for_each_collective_and_unsupported_calls_fall_back() {
    let under = |text| chosen(&config().set("ALGO", text), 4096);
    assert_eq!(under("Ring;AllReduce:Tree;allgather:PAT"), ["tree", "ring", "circulant"]);
    let free = under("");
    assert_eq!(under("NVLS,CollNetChain"), free);
    assert_eq!(under("tree")[2], free[2]);
    let others = chosen(&config().set("ALGO", format!("^{}", free.join(","))), 4096);
    assert!(others.iter().all(|algorithm| !free.contains(algorithm)), "{others:?}");
}

#[test]
fn a_name_that_nobody_knows_is_an_error_that_lists_the_known() {
    let error = |name, text| config().set(name, text).threads(1).unwrap_err().to_string();
    let unknown = error("ALGO", "ring,trees");
    assert!(
        unknown.starts_with(r#"in OXCCL_ALGO or NCCL_ALGO, "trees" is none of: direct, "#),
        "{unknown}"
    );
    assert!(unknown.contains("scan_doubling, scan_chain, PAT, CollNetDirect"), "{unknown}");
    assert_eq!(
        error("PROTO", "fast"),
        r#"in OXCCL_PROTO or NCCL_PROTO, "fast" is none of: LL, LL128, Simple"#
    );
}

/// A file of version 1, as it must be read in every later release.
const VERSION_1: &str = r#"{
  "oxccl_tuning": 1, "ranks": 4, "hosts": 1, "shared_memory": true,
  "links": { "memory": { "latency": 1e-7, "overhead": 1e-7, "bandwidth": 1e10 }, "loopback": null, "network": null },
  "winners": [
    { "collective": "all_reduce", "bytes": 16, "algorithm": "ring", "protocol": "LL", "chunk_bytes": 65536 },
    { "collective": "all_reduce", "bytes": 16384, "algorithm": "tree", "protocol": "LL128", "chunk_bytes": 16384 },
    { "collective": "broadcast", "bytes": 16384, "algorithm": "gone", "protocol": "Simple", "chunk_bytes": 65536 }
  ]
}"#;

#[test]
fn a_tuning_files_winners_run_at_the_nearest_size_unless_something_else_is_asked_for() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = config().set("TUNING_FILE", file.path());
    for text in
        [VERSION_1.to_owned(), format!("\u{feff}{}\r\n\r\n", VERSION_1.replace('\n', "\r\n"))]
    {
        fs::write(&file, text).unwrap();
        assert_eq!(
            [4, 8, 3000].map(|count| chosen(&config, count)[0].clone()),
            ["ring", "ring", "tree"]
        );
    }
    assert_eq!(chosen(&config.clone().set("ALGO", "halving"), 4096)[0], "halving");
    assert_ne!(chosen(&config.clone().set("REPRODUCIBLE", "1"), 4096)[0], "tree");
}

#[test]
fn a_bad_tuning_file_is_named_with_the_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        (
            VERSION_1.replace(r#"tuning": 1"#, r#"tuning": 2"#),
            "it has version 2, and this oxccl reads 1",
        ),
        (VERSION_1.replace("1e10", "0"), r#"link "memory" needs a bandwidth above 0"#),
        (VERSION_1.replace("LL128", "LL64"), r#""LL64" is none of: LL, LL128, Simple"#),
        (VERSION_1.replace("hosts", "host"), "unknown field `host`"),
        (VERSION_1[..200].into(), "EOF while parsing"),
        (" ".repeat(2 << 20), "it is larger than 1 MiB"),
    ] {
        fs::write(&file, text).unwrap();
        let error = config().set("TUNING_FILE", file.path()).threads(1).unwrap_err();
        let start = format!("cannot use the tuning file {}: {cause}", file.path().display());
        assert!(
            error.kind() == ErrorKind::Startup && error.to_string().starts_with(&start),
            "{error}"
        );
    }
}

#[test]
fn what_tuning_finds_fastest_is_what_then_runs() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("tuning.json");
    let winners = threads(&config(), 4, |world| {
        let mut winners = Vec::new();
        let tuning = tune(&world, &["all_reduce", "broadcast", "allgather"], &[16_384], |trial| {
            assert!(
                trial.tried.len() > 2
                    && trial.tried.contains(&trial.automatic)
                    && trial.ratio >= 1.0
            );
            let own = trial.tried.iter().filter(|way| way.algorithm == trial.automatic.algorithm);
            let protocols = Vec::from_iter(own.map(|way| way.protocol));
            assert!(protocols.contains(&"LL128") && protocols.contains(&"Simple"), "{protocols:?}");
            assert!(trial.simulated.unwrap() > 0.0);
            winners.push(trial.tried[0].algorithm.clone());
        });
        fs::write(&path, tuning.unwrap()).unwrap();
        assert!(
            tune(&world, &["gossip"], &[8], |_| {})
                .unwrap_err()
                .to_string()
                .contains("is none of: all_reduce")
        );
        winners
    });
    assert!(winners.iter().all(|rank| *rank == winners[0]));
    assert_eq!(chosen(&config().set("TUNING_FILE", &path), 4096)[..], winners[0]);
}
