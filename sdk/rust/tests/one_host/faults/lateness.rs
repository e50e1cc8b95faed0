//! Ranks that are late or stopped, and what the others say of them.

use std::{process, thread, time::Duration};

use oxccl::{ErrorKind, Sum};
use oxccl_context::{JobStatus, RankState};

use super::processes::{config, given, start_ranks, work_until_failure};
use crate::{
    common::{self, is_rank, processes, threads},
    processes::{pause, report_checkpoint},
    support::{Latch, assert_fails, assert_usable},
};

#[test]
fn a_timeout_lists_every_rank_that_has_not_arrived_and_what_it_does() {
    let latch = Latch::default();
    threads(&common::config().set("TIMEOUT", "4").set("ALGO", "allreduce:ring"), 12, |world| {
        let pair = world.split(Some(0).filter(|_| matches!(world.rank(), 5 | 7)), 0).unwrap();
        world.broadcast_in_place(&mut [0_u8; 3], 0).unwrap();
        match (world.rank(), pair) {
            (5, Some(pair)) => {
                // It starts later, so that its own timeout is not the first.
                thread::sleep(Duration::from_millis(2500));
                pair.recv(&mut [0], 1, 9).unwrap();
            }
            (7, Some(pair)) => {
                latch.wait(8);
                pair.send(&[0], 0, 9).unwrap();
            }
            (2 | 10, _) => latch.wait(8),
            _ => {
                let outcome = world.all_reduce_in_place(&mut [0; 64], Sum);
                latch.signal();
                let words = [
                    "for 4s in call 3, all_reduce(i32, count 64, sum), waiting for rank",
                    "rank 2 on",
                    "rank 7 on",
                    "rank 10 on",
                    "(not arrived: in no call since call 2, broadcast(u8, count 3, root 0))",
                    "rank 5 on",
                    "(not arrived: in a receive with tag 9, of another communicator, held up by \
                     rank 7",
                ];
                let error = assert_fails(outcome, ErrorKind::Timeout, &words);
                assert_eq!(error.to_string().matches(" on ").count(), 5, "{error}");
            }
        }
    });
}

#[test]
fn many_late_ranks_are_all_listed_in_few_words() {
    let ranks = common::config().set("TIMEOUT", "1").threads(24).unwrap();
    let words = ["rank 1 on", "rank 16 on", "ranks 17-23 (not arrived: before any collective)"];
    assert_fails(ranks[0].barrier(), ErrorKind::Timeout, &words);
}

#[test]
fn silent_ranks_that_are_asked_first_do_not_get_the_others_blamed() {
    if is_rank() {
        let timeout = if given::<usize>("RANK") == 0 { "8" } else { "0" };
        let world = config().set("TIMEOUT", timeout).init().unwrap();
        report_checkpoint("idle");
        pause();
        let words = ["rank 16 on", "ranks 17-44 (not answering: stopped or cut off). If"];
        assert_fails(world.barrier(), ErrorKind::Timeout, &words);
        report_checkpoint("failure");
        return pause();
    }
    // Rank 0 has no connection to 35 of the silent ranks, nor to some of those after them.
    let mut ranks_under_test = start_ranks(52, 0, &[]);
    ranks_under_test.await_checkpoint(0..52, "idle");
    (1..45).for_each(|rank| ranks_under_test.stop(rank));
    ranks_under_test.release((45..52).chain([0]));
    ranks_under_test.await_checkpoint([0], "failure");
}

#[test]
fn one_stopped_rank_of_eight_is_named_and_not_those_that_wait_for_it() {
    if is_rank() {
        let world = config().set("TIMEOUT", "4").set("ALGO", "ring").init().unwrap();
        let words = ["waiting for rank 5 on", "(not answering: stopped or cut off)"];
        let error = assert_fails(work_until_failure(&world, 1000), ErrorKind::Timeout, &words);
        assert_eq!(error.rank(), Some(5));
        return pause();
    }
    for transport in [0, 2] {
        let mut ranks_under_test = start_ranks(8, transport, &[]);
        ranks_under_test.await_checkpoint(0..8, "work");
        ranks_under_test.stop(5);
        ranks_under_test.await_checkpoint((0..8).filter(|&rank| rank != 5), "failure");
        ranks_under_test.kill(5);
        ranks_under_test.finish_all();
    }
}

#[test]
fn a_chain_of_receives_is_followed_to_its_end() {
    let latch = Latch::default();
    threads(&common::config().set("TIMEOUT", "2"), 4, |world| {
        if world.rank() == 3 {
            return latch.wait(3);
        }
        let outcome = world.recv(&mut [0], world.rank() + 1, 0);
        latch.signal();
        let error = assert_fails(outcome, ErrorKind::Timeout, &["waiting for rank 3 on"]);
        assert_eq!(error.rank(), Some(3));
    });
}

#[test]
fn a_late_rank_causes_one_warning_at_start_up_and_one_in_a_call() {
    if is_rank() {
        let delay = || thread::sleep(Duration::from_millis(5500 * given::<u64>("RANK")));
        delay();
        // Under a short timeout the warning comes half way.
        let world = config().set("TIMEOUT", "8").init().unwrap();
        delay();
        return assert_usable(&world);
    }
    let said = start_ranks(2, 0, &[]).finish_all();
    let [start, call] = said[0].lines().collect::<Vec<_>>()[..] else { panic!("{said:?}") };
    assert_eq!(start, "oxccl: warning: start-up has waited 4s for rank 1 to join");
    for words in ["for 4s in call 1, all_reduce", "rank 1 on", "not arrived: before any collective"]
    {
        assert!(call.contains(words), "{call}");
    }
    assert_eq!(said[1], "");
}

#[test]
fn a_job_that_is_suspended_for_longer_than_its_timeouts_continues() {
    if is_rank() {
        let world = config().set("TIMEOUT", "4").set("PEER_TIMEOUT", "4").init().unwrap();
        assert_usable(&world);
        report_checkpoint("the call");
        if world.rank() == 1 {
            pause();
        }
        return assert_usable(&world);
    }
    let mut ranks_under_test = start_ranks(2, 0, &[]);
    ranks_under_test.await_checkpoint(0..2, "the call");
    thread::sleep(Duration::from_millis(100));
    (0..2).for_each(|rank| ranks_under_test.stop(rank));
    thread::sleep(Duration::from_secs(6));
    (0..2).for_each(|rank| ranks_under_test.resume(rank));
    thread::sleep(Duration::from_millis(1500));
    ranks_under_test.finish_all();
}

#[test]
fn status_follows_waits_across_communicators_and_finds_a_cycle() {
    processes(1, || {
        threads(&common::config(), 6, |world| {
            let half = world.split(Some(world.rank() as u32 / 3), 0).unwrap().unwrap();
            let outcome = match world.rank() {
                0 => world.recv(&mut [0_u8; 5], 4, 7),
                1 => half.recv(&mut [0], 2, 0),
                2 => world.recv(&mut [0], 1, 0),
                3 | 4 => half.barrier(),
                _ => {
                    let status = settled_status();
                    assert_eq!((status.holdups[0].rank, status.holdups.len()), (5, 1));
                    assert!(status.ranks.iter().all(|rank| rank.state == RankState::Running));
                    let first = |rank: usize| &status.ranks[rank].report.communicators[0];
                    assert_eq!(
                        first(0).recent.last().unwrap(),
                        "receive(5 bytes, tag 7) from rank 4"
                    );
                    assert_eq!(first(3).current.as_deref(), Some("call 1, barrier"));
                    assert_eq!((&first(5).current, first(5).recent.len()), (&None, 1));
                    half.abort();
                    return world.abort();
                }
            };
            half.abort();
            assert!(outcome.is_err());
        });
    });
}

fn settled_status() -> JobStatus {
    let look = |_| {
        thread::sleep(Duration::from_millis(100));
        JobStatus::of_processes(Some(process::id())).unwrap().remove(0)
    };
    let is_settled = |status: &JobStatus| {
        status.deadlocked == [1, 2] && status.holdups.iter().any(|h| h.waiting == [0, 3, 4])
    };
    (0..300).map(look).find(is_settled).unwrap_or_else(|| panic!("{:#?}", look(0)))
}
