//! What a network may ask of the runtime: timers, and facts about its peers.

use std::{
    collections::BTreeMap,
    sync::Barrier,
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
    let all_ranks = Barrier::new(4);
    threads(&config.set("NET_TRAFFIC_CLASS", "0x6a"), 4, |world| {
        // Ranks 1 and 3 of the job are ranks 0 and 1 of the pair.
        let pair = (world.rank() % 2 == 1).then(|| world.subset(&[1, 3]).unwrap());
        let private = pair.as_ref().map(|pair| pair.duplicate_with_private_links().unwrap());
        pair.iter().chain(&private).for_each(assert_usable);
        all_ranks.wait();
        let (lines, peers, groups) =
            (log.lines("peer"), tally(&log, "peer", 0), tally(&log, "peer", 1));
        all_ranks.wait();

        assert!(lines.iter().all(|line| line.get(2) == Some(&0x6a)), "{lines:?}");
        // Each of the two links has four one-way connections, whose ends name each other.
        assert_eq!(peers, [(1, 8), (3, 8)].into());
        assert_eq!(Vec::from_iter(groups.into_values()), [8, 8]);
    });
}
