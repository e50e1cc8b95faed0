//! Ranks that die at any moment. With `--nocapture` these print how soon all survivors knew.

use std::{collections::BTreeSet, fs, thread, time::Duration};

use oxccl::{Communicator, ErrorKind, Result, op};

use super::processes::{config, given, start_ranks, work_until_failure};
use crate::{
    common::{is_rank, ranks},
    processes::{RankProcesses, pause, report_checkpoint},
    support::{assert_fails, assert_usable},
};

#[track_caller]
pub(crate) fn assert_names_the_dead<T: std::fmt::Debug>(outcome: Result<T>) {
    let victim = given::<usize>("VICTIM");
    let host = rustix::system::uname();
    let words = format!("rank {victim} on {} died", host.nodename().to_str().unwrap());
    let error = assert_fails(outcome, ErrorKind::PeerGone, &[]);
    assert!(error.to_string().starts_with(&words) && error.rank() == Some(victim), "{error}");
}

fn kill_and_time(mut ranks_under_test: RankProcesses, victim: usize, case: &str) {
    let killed = ranks_under_test.kill(victim).0;
    ranks_under_test.release(ranks_under_test.running());
    let known = ranks_under_test.await_checkpoint(ranks_under_test.running(), "failure");
    println!("rank {victim} killed {case}: all knew after {:?}", known.saturating_sub(killed));
    ranks_under_test.finish_all();
}

#[test]
fn a_rank_that_is_killed_while_all_work_is_named() {
    if is_rank() {
        assert_names_the_dead(work_until_failure(&config().init().unwrap(), given("LEN")));
        return pause();
    }
    for (transport, victim, len) in [(0, 0, 300_000), (1, 5, 2), (2, 0, 2), (2, 3, 300_000)] {
        let mut ranks_under_test = start_ranks(8, transport, &[("VICTIM", victim), ("LEN", len)]);
        ranks_under_test.await_checkpoint(0..8, "work");
        kill_and_time(ranks_under_test, victim, "in mid-call");
    }
}

#[test]
fn a_rank_that_is_killed_while_idle_fails_the_next_call_of_any_kind() {
    if is_rank() {
        let world = config().init().unwrap();
        if given::<usize>("LINKED") == 1 {
            assert_usable(&world);
        }
        report_checkpoint("idle");
        pause();
        let outcome = match world.rank() {
            1 => world.recv(&mut [0], 2, 0),
            2 => poll_for_failure(&world),
            _ => world.barrier(),
        };
        report_checkpoint("failure");
        assert_names_the_dead(outcome);
        return pause();
    }
    for (transport, victim, linked) in [(0, 0, 0), (0, 4, 1), (2, 0, 1), (2, 4, 0)] {
        let mut ranks_under_test =
            start_ranks(6, transport, &[("VICTIM", victim), ("LINKED", linked)]);
        ranks_under_test.await_checkpoint(0..6, "idle");
        kill_and_time(ranks_under_test, victim, "while idle");
    }
}

#[test]
fn an_idle_communicator_reports_a_death_and_asking_fails_no_call() {
    if is_rank() {
        let world = config().init().unwrap();
        report_checkpoint("idle");
        pause();
        assert_names_the_dead(await_failure(&world));
        report_checkpoint("failure");
        let mut word = [0];
        world.send_recv(&[7], world.rank(), &mut word, world.rank(), 0).unwrap();
        assert_eq!(word, [7]);
        return pause();
    }
    let mut ranks_under_test = start_ranks(3, 0, &[("VICTIM", 1)]);
    ranks_under_test.await_checkpoint(0..3, "idle");
    kill_and_time(ranks_under_test, 1, "with no call to follow");
}

/// Leaves a call to the background, and asks for the communicator's failure until there is one.
fn poll_for_failure(world: &Communicator) -> Result<()> {
    let _request = world.start(op::barrier());
    await_failure(world)
}

fn await_failure(world: &Communicator) -> Result<()> {
    while world.failure().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    Err(world.failure().unwrap())
}

#[test]
fn a_rank_that_is_killed_during_start_up_is_named() {
    if is_rank() {
        let outcome = config().init();
        report_checkpoint("failure");
        assert_names_the_dead(outcome);
        return pause();
    }
    for victim in [0, 1] {
        let mut ranks = ranks(4, |_| Vec::new());
        // The last rank never comes.
        ranks.pop();
        let variables = [("VICTIM", &*victim.to_string()), ("TRANSPORT", "0")];
        let log = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "BOOTSTRAP")];
        let mut ranks_under_test = RankProcesses::start(ranks, &[variables, log].concat());
        (0..3).for_each(|rank| _ = ranks_under_test.await_output(rank, "registered"));
        kill_and_time(ranks_under_test, victim, "during start-up");
    }
}

#[test]
fn survivors_that_exit_at_once_are_not_blamed_for_the_death() {
    if is_rank() {
        let world = config().init().unwrap();
        assert_names_the_dead(work_until_failure(&world, 2));
        report_checkpoint("the right error");
        std::process::exit(0);
    }
    let mut ranks_under_test = start_ranks(8, 0, &[("VICTIM", 7)]);
    ranks_under_test.await_checkpoint(0..8, "work");
    ranks_under_test.kill(7);
    ranks_under_test.await_checkpoint(0..7, "the right error");
}

#[test]
fn an_abort_waits_for_no_peer_that_is_dead_or_stopped() {
    if is_rank() {
        let world = config().set("TIMEOUT", "0").init().unwrap();
        return thread::scope(|scope| {
            let work = scope.spawn(|| work_until_failure(&world, 300_000));
            pause();
            world.abort();
            let kind = work.join().unwrap().unwrap_err().kind();
            assert!(matches!(kind, ErrorKind::Aborted | ErrorKind::PeerGone), "{kind:?}");
        });
    }
    for transport in [0, 2] {
        let mut ranks_under_test = start_ranks(4, transport, &[]);
        ranks_under_test.await_checkpoint(0..4, "work");
        ranks_under_test.stop(1);
        ranks_under_test.kill(2);
        ranks_under_test.finish([0, 3]);
    }
}

/// The files that this process has open, or shares a mapping of.
fn files_in_use() -> BTreeSet<String> {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fd?.path().read_link());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    let mapped = shared.filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    let names = targets.map(|path| path.display().to_string()).chain(mapped);
    names.filter(|name| name.starts_with('/')).collect()
}

#[test]
fn a_job_that_is_killed_leaves_nothing_in_the_way_of_the_next() {
    if is_rank() {
        let before = files_in_use();
        let world = config().init().unwrap();
        assert_usable(&world);
        // Whatever has no name ends with the processes, and so belongs to no user.
        let used = &files_in_use() - &before;
        assert!(
            !used.is_empty() && used.iter().all(|name| name.starts_with("/memfd:")),
            "{used:?}"
        );
        return drop(work_until_failure(&world, 300_000));
    }
    let jobs = [(); 2].map(|()| ranks(3, |_| Vec::new()));
    let port = jobs[0][0].get_envs().find(|variable| variable.0 == "MASTER_PORT").unwrap().1;
    let port = port.unwrap().to_str().unwrap().to_owned();
    for job in jobs {
        RankProcesses::start(job, &[("MASTER_PORT", &port), ("TRANSPORT", "0")])
            .await_checkpoint(0..3, "work");
    }
}
