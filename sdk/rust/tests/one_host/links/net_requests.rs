//! What a network may ask of the runtime: timers, and facts about its peers.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use super::net_log::NetLog;
use crate::{common::threads, support::assert_usable};

/// How often each value occurs at `position` in the log's lines that start with `word`.
fn tally(log: &NetLog, word: &str, position: usize) -> BTreeMap<usize, usize> {
    let mut counts = BTreeMap::new();
    log.lines(word).iter().for_each(|line| *counts.entry(line[position]).or_default() += 1);
    counts
}

#[test]
fn every_connections_timers_run_while_the_program_makes_no_calls() {
    // The world has private links, and its duplicate has shared links.
    let (log, config) = NetLog::with_config(1, "");
    threads(&config.set("STRICT_TIMER", "5"), 2, |world| {
        let duplicate = world.duplicate().unwrap();
        [&world, &duplicate].into_iter().for_each(assert_usable);
        let (start, before) = (Instant::now(), tally(&log, "timer", 0));
        let connection_ends = log.lines("peer").len();
        loop {
            let expired = tally(&log, "timer", 0).into_iter();
            let kept = expired.filter(|(end, count)| count - before.get(end).unwrap_or(&0) >= 20);
            match kept.count() {
                count if count == connection_ends => break,
                count => assert!(start.elapsed().as_secs() < 30, "{count} of {connection_ends}"),
            }
            thread::sleep(Duration::from_millis(20));
        }
        [&world, &duplicate].into_iter().for_each(assert_usable);
    });
}

#[test]
fn a_network_learns_its_peers_rank_in_the_job_and_the_traffic_class() {
    let (log, config) = NetLog::with_config(1, "");
    threads(&config.set("NET_TRAFFIC_CLASS", "0x6a"), 4, |world| {
        let pair = world.split(Some(world.rank() as u32 % 2), 0).unwrap().unwrap();
        (0..2).for_each(|_| world.barrier().unwrap());
        if world.rank() % 2 == 1 {
            assert_usable(&pair.duplicate_with_private_links().unwrap());
        }
    });
    let lines = log.lines("peer");
    assert!(lines.iter().all(|line| line.get(2) == Some(&0x6a)), "{lines:?}");
    let mut groups = BTreeMap::<usize, BTreeMap<usize, usize>>::new();
    for line in &lines {
        *groups.entry(line[1]).or_default().entry(line[0]).or_default() += 1;
    }
    // A link has four one-way connections, and each end names the other.
    for peers in groups.values() {
        assert_eq!(Vec::from_iter(peers.values()), [&4, &4], "{groups:?}");
    }
    // The last link is that of the pair, whose own ranks are 0 and 1.
    assert_eq!(Vec::from_iter(groups[&lines.last().unwrap()[1]].keys()), [&1, &3]);
}
