//! Profiler plugins, on calls in host memory.

use std::collections::BTreeSet;

use oxccl::{Config, Sum};
use oxccl_harness::profile::{Profile, assert_events};

use crate::{
    common::{assert_passed, config, directory_of, is_rank, outputs, ranks, threads},
    support::{TRANSPORTS, assert_usable, pattern},
};

fn profiled(config: Config, events: &str) -> (Profile, Config) {
    let directory = directory_of("liboxccl_test_profiler.so");
    Profile::with_config(config.set("PLUGIN_PATH", directory), events)
}

#[test]
fn every_call_begins_and_ends_in_its_own_communicator() {
    for transport in TRANSPORTS {
        let (profile, config) = profiled(transport.config(false), "calls");
        threads(&config.set("ALGO", "allreduce:ring"), 3, |world| {
            (0..2).for_each(|_| assert_usable(&world));
            world.broadcast_in_place(&mut [0_u8; 100_000], 2).unwrap();
            world.duplicate().unwrap().barrier().unwrap();
        });
        for rank in 0..3 {
            let [world, duplicate] = &profile.events(rank)[..] else { panic!("rank {rank}") };
            let sum = "CallBegan..collective: all_reduce..u32..count: 5, bytes: 20..ring";
            let broadcast = "CallBegan { number: 3..broadcast..root: 2, count: 100000";
            let ended = [1, 2, 3].map(|number| format!("CallEnded {{ number: {number} }}"));
            assert_events(world, &[sum, &ended[0], sum, &ended[1], broadcast, &ended[2]]);
            assert_events(duplicate, &["CallBegan { number: 1..barrier", &ended[0]]);
        }
    }
}

#[test]
fn every_round_of_every_step_begins_and_ends_inside_its_call() {
    let (profile, config) = profiled(config(), "calls,steps");
    threads(&config.set("ALGO", "ring").set("CHUNK_BYTES", "16384"), 3, |world| {
        world.all_reduce_in_place(&mut pattern(world.rank(), 3 * 4 * 4096), Sum).unwrap();
    });
    let [events] = &profile.events(1)[..] else { panic!() };
    let [first, steps @ .., last] = &events[..] else { panic!("{events:#?}") };
    assert_events(&[first.clone(), last.clone()], &["CallBegan", "CallEnded"]);
    let mut running = BTreeSet::new();
    let mut sent = 0;
    for event in steps {
        let words = Vec::from_iter(event.split([' ', ',']).filter(|word| !word.is_empty()));
        let round = (words[3], words[5]);
        match words[0] {
            "StepBegan" => assert!(running.insert(round), "{events:#?}"),
            _ => assert!(running.remove(&round), "{events:#?}"),
        }
        if event.contains("kind: send") {
            assert!(event.contains("count: 4096, peers: [2]"), "{event}");
            sent += 1;
        }
    }
    // A ring of three ranks sends four of its three parts, each in four rounds.
    assert_eq!((running.len(), sent), (0, 16), "{events:#?}");
}

#[test]
fn sends_and_receives_are_reported_and_the_mask_leaves_out_the_rest() {
    for (transport, len) in TRANSPORTS.map(|it| [(it, 3), (it, 1 << 20)]).concat() {
        let (profile, config) = profiled(transport.config(false), "transfers");
        threads(&config, 2, |world| {
            assert_usable(&world);
            match world.rank() {
                0 => world.send(&pattern(0, len), 1, 9).unwrap(),
                _ => world.recv(&mut pattern(1, len), 0, 9).unwrap(),
            }
        });
        for (rank, sends) in [(0, true), (1, false)] {
            let (peer, bytes) = (1 - rank, 4 * len);
            let began =
                format!("Began {{ id: 1..sends: {sends}..peer: {peer}, tag: 9, bytes: {bytes}");
            assert_events(&profile.events(rank).concat(), &[&began, "TransferEnded { id: 1 }"]);
        }
    }
}

#[test]
fn a_failure_is_the_last_event_whatever_the_mask() {
    let (profile, config) = profiled(config(), "transfers");
    threads(&config, 2, |world| {
        world.all_reduce_in_place(&mut pattern(0, 5 + world.rank()), Sum).unwrap_err();
        world.send(&[0_u8], 1 - world.rank(), 0).unwrap_err();
    });
    (0..2).for_each(|rank| assert_events(&profile.events(rank).concat(), &["Failed..rank"]));
}

#[test]
fn a_profiler_that_panics_costs_a_warning_and_the_job_goes_on() {
    if is_rank() {
        let (profile, config) = profiled(config(), "calls,panic");
        threads(&config, 2, |world| (0..3).for_each(|_| assert_usable(&world)));
        return assert_events(&profile.events(0).concat(), &["CallBegan"]);
    }
    let output = outputs(ranks(1, |_| Vec::new())).remove(0);
    assert_passed(&output);
    let text = String::from_utf8_lossy(&output.stderr);
    let warnings = Vec::from_iter(text.lines().filter(|line| line.contains("warning")));
    let is_named = |line: &&str| line.contains("test-profiler") && line.contains("it was told to");
    assert!(warnings.len() == 1 && warnings.iter().all(is_named), "{text}");
}
