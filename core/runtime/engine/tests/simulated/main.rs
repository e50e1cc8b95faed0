//! Runs real engines, over the real stream adapter, on a simulated network and clock.
//!
//! A seed decides everything: the ranks, their networks and calls, who runs when, how many bytes
//! each read and write moves, how long they take, and what goes wrong.
//! `OXCCL_TEST_SEEDS=FIRST..END` runs other seeds than the usual sample.

mod adapters;
mod calls;
mod chunks;
mod exits;
mod faults;
mod job;
mod lateness;
mod network;
mod networks;
mod one_thread;
mod oob;
mod rank;
mod regions;
mod sums;
mod workers;

use std::{env, ops::Range, panic};

use crate::job::{Scenario, SimJob};

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("OXCCL_TEST_SEEDS") else { return 0..300 };
    let (first, end) = text.split_once("..").expect("OXCCL_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_scenario_hangs_or_gives_a_wrong_result() {
    assert_every_seed_ends_well(Scenario::of);
}

#[test]
fn no_scenario_on_shared_links_hangs_or_gives_a_wrong_result() {
    assert_every_seed_ends_well(Scenario::sharing);
}

fn assert_every_seed_ends_well(scenario: fn(u64) -> Scenario) {
    let mut broken = Vec::new();
    let mut endings = std::collections::BTreeMap::new();
    for seed in seeds() {
        // A faster clock halves the turns, and makes ranks seem to be scheduled later.
        let idle_doublings = if seed % 8 == 0 { 1 } else { 4 };
        let run = || SimJob::new(Scenario { idle_doublings, ..scenario(seed) }).run();
        match panic::catch_unwind(run) {
            Ok(report) => *endings.entry(report.ending).or_insert(0) += 1,
            Err(_) => {
                println!("seed {seed} failed; OXCCL_TEST_SEEDS={seed}..{} repeats it", seed + 1);
                broken.push(seed);
            }
        }
    }
    println!("{endings:#?}");
    assert_eq!(broken, [0; 0], "these seeds failed");
}

/// In each, a rank leaves once it has sent its input to a reduction, and the last input comes just
/// between a poll and the search for who holds the reduction up.
#[test]
fn a_rank_that_has_sent_its_part_and_left_is_not_blamed_for_a_slower_one() {
    for seed in [4026, 5015] {
        let plain = Scenario {
            net_options: Default::default(),
            is_ip: [false; 2],
            ..Scenario::sharing(seed)
        };
        assert!(SimJob::new(plain).run().ending.starts_with("succeeded"));
    }
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..10 {
        assert_eq!(SimJob::new(Scenario::of(seed)).run(), SimJob::new(Scenario::of(seed)).run());
    }
}

#[test]
fn counts_pass_two_to_the_31st_and_32nd_unnoticed() {
    for (seed, power) in (0..8).zip([31, 32].into_iter().cycle()) {
        // Two ranks share memory, and the third is across a network.
        let mut scenario = Scenario { hosts: vec![0, 0, 1], ..Scenario::of(seed) };
        scenario.calls = 300;
        scenario.largest = 2000;
        scenario.initial_count = (1 << power) - 70;
        scenario.faults.retain(|fault| !fault.is_fatal());
        assert!(SimJob::new(scenario).run().ending.starts_with("succeeded"));
    }
}
