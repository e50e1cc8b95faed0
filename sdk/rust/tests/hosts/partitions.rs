//! Hosts that are cut off, or that reach each other only in some ways.

use std::{env, ops::Range, thread, time::Duration};

use oxccl::{Communicator, Config, ErrorKind, Reach, Sum};
use oxccl_context::{JobStatus, RankState};

use crate::{
    cluster::{Cluster, ipv4, run},
    common::{config, is_rank, ranks},
    processes::{RankProcesses, now, pause, report_checkpoint},
};

const PLACEMENT: [usize; 6] = [0, 0, 1, 1, 2, 2];
const NAMES: [&str; 3] = ["ash", "birch", "cedar"];
const PEER_TIMEOUT: Duration = Duration::from_secs(4);

fn start(cluster: &Cluster, placement: &[usize], variables: &[(&str, &str)]) -> RankProcesses {
    let ranks = ranks(placement.len(), |rank| cluster.enter(placement[rank]));
    RankProcesses::start(ranks, &[variables, &[("MASTER_ADDR", "192.0.2.1")]].concat())
}

/// Packets to and from `host` vanish, and no host is told why.
fn cut_by_silence(cluster: &Cluster, host: usize) {
    run(&cluster.on_switch(), &format!("ip link set port{host} nomaster"));
}

/// A firewall on `host` answers with a reset every packet to or from the `addresses`.
fn cut_by_resets(cluster: &Cluster, host: usize, addresses: &str) {
    let chain = |hook: &str, filter: &str| {
        format!(
            "add chain ip cut {hook} {{ type filter hook {hook} priority 0; }}; add rule ip cut \
             {hook} {filter} {addresses} tcp flags & rst == 0 reject with tcp reset"
        )
    };
    let input = chain("input", "iifname eth0 ip saddr");
    let output = chain("output", "oifname eth0 ip daddr");
    run(&cluster.enter(host), &format!("nft add table ip cut; {input}; {output}"));
}

const EVERY_HOST: &str = "192.0.2.0/24";

fn short_peer_timeout() -> Config {
    config().set("PEER_TIMEOUT", PEER_TIMEOUT.as_secs().to_string())
}

/// Reaches "work" after the first call, and "failure" after the last.
fn work_until_failure(world: &Communicator) -> oxccl::Error {
    let mut calls = std::iter::repeat_with(|| world.all_reduce_in_place(&mut [0; 50_000], Sum));
    calls.next().unwrap().unwrap();
    report_checkpoint("work");
    calls.find_map(Result::err).inspect(|_| report_checkpoint("failure")).unwrap()
}

#[track_caller]
fn assert_made_of(world: &Communicator, ranks: impl IntoIterator<Item = usize>) {
    let mut found = vec![world.job_rank(world.rank()); world.size()];
    world.all_gather_in_place(&mut found).unwrap();
    assert_eq!(found, Vec::from_iter(ranks));
}

#[track_caller]
fn assert_no_majority(outcome: oxccl::Result<Communicator>, others: Range<usize>) {
    let error = outcome.expect_err("both sides continue");
    let words = format!("{} may be alive", oxccl_log::ranks(others));
    assert_eq!(error.kind(), ErrorKind::LeftOut, "{error}");
    assert!(
        [&words, "OXCCL_QUORUM_DISABLE"].iter().all(|w| error.to_string().contains(w)),
        "{error}"
    );
}

/// With `--nocapture` it prints how soon all knew.
#[test]
fn each_side_of_a_partition_names_the_other_and_only_the_larger_shrinks() {
    if is_rank() {
        let cut: usize = env::var("CUT").unwrap().parse().unwrap();
        let world = short_peer_timeout().init().unwrap();
        let is_cut = |rank: usize| PLACEMENT[rank] == cut;
        let error = work_until_failure(&world);
        let named = error.rank().unwrap();
        let words = format!("rank {named} on {} died", NAMES[PLACEMENT[named]]);
        assert_eq!(error.kind(), ErrorKind::PeerGone, "{error}");
        assert!(is_cut(named) != is_cut(world.rank()), "{error}");
        assert!(error.to_string().starts_with(&words), "{error}");

        let larger = if cut == 0 { 2..6 } else { 0..4 };
        return match is_cut(world.rank()) {
            true => assert_no_majority(world.shrink(&[]), larger),
            false => assert_made_of(&world.shrink(&[]).unwrap(), larger),
        };
    }
    for (cut, way) in [(0, "silence"), (2, "resets")] {
        let cluster = Cluster::new(&NAMES, ipv4);
        let mut ranks_under_test = start(&cluster, &PLACEMENT, &[("CUT", &cut.to_string())]);
        ranks_under_test.await_checkpoint(0..6, "work");
        match way {
            "silence" => cut_by_silence(&cluster, cut),
            _ => cut_by_resets(&cluster, cut, EVERY_HOST),
        }
        let severed = now();
        let known = ranks_under_test.await_checkpoint(0..6, "failure");
        let delay = known.saturating_sub(severed);
        println!("host {cut} cut off by {way}, under {PEER_TIMEOUT:?}: all knew after {delay:?}");
        ranks_under_test.finish_all();
    }
}

#[test]
fn of_two_equal_sides_the_one_with_the_lowest_rank_shrinks_unless_the_rule_is_waived() {
    if is_rank() {
        let world = short_peer_timeout().init().unwrap();
        work_until_failure(&world);
        let (own, other) = if world.rank() < 2 { (0..2, 2..4) } else { (2..4, 0..2) };
        let shrunk = world.shrink(&[]);
        return match own.start == 0 || env::var("OXCCL_QUORUM_DISABLE").unwrap() == "on" {
            true => assert_made_of(&shrunk.unwrap(), own),
            false => assert_no_majority(shrunk, other),
        };
    }
    for waived in ["off", "on"] {
        let cluster = Cluster::new(&NAMES[..2], ipv4);
        let mut ranks_under_test =
            start(&cluster, &[0, 0, 1, 1], &[("OXCCL_QUORUM_DISABLE", waived)]);
        ranks_under_test.await_checkpoint(0..4, "work");
        cut_by_silence(&cluster, 1);
        ranks_under_test.finish_all();
    }
}

#[test]
fn a_few_ranks_continue_without_the_many_on_a_silent_host_that_one_of_them_lists() {
    if is_rank() {
        let world = config().init().unwrap();
        world.barrier().unwrap();
        report_checkpoint("work");
        pause();
        let listed: &[usize] = if world.rank() == 4 { &[0, 1, 2] } else { &[] };
        return assert_made_of(&world.shrink(listed).unwrap(), 3..5);
    }
    let cluster = Cluster::new(&NAMES[..2], ipv4);
    let mut ranks_under_test = start(&cluster, &[0, 0, 0, 1, 1], &[]);
    ranks_under_test.await_checkpoint(0..5, "work");
    cut_by_silence(&cluster, 0);
    ranks_under_test.release(3..5);
    ranks_under_test.finish(3..5);
}

#[test]
fn a_side_that_is_cut_off_while_the_job_grows_is_left_out() {
    if is_rank() {
        let config = short_peer_timeout();
        let world = config.init().unwrap();
        world.barrier().unwrap();
        report_checkpoint("work");
        pause();
        let id = (world.rank() == 0).then(|| config.create_job(Reach::Network).unwrap());
        let grown = config.grow(&world, id.as_ref(), 4);
        if world.rank() == 0 {
            assert_no_majority(grown, 1..3);
            return assert_no_majority(world.shrink(&[]), 1..3);
        }
        assert_eq!(grown.unwrap_err().kind(), ErrorKind::PeerGone);
        return assert_made_of(&world.shrink(&[]).unwrap(), 1..3);
    }
    let cluster = Cluster::new(&NAMES, ipv4);
    let mut ranks_under_test = start(&cluster, &[0, 1, 2], &[]);
    ranks_under_test.await_checkpoint(0..3, "work");
    cut_by_silence(&cluster, 0);
    ranks_under_test.finish_all();
}

#[test]
fn of_two_ranks_that_cannot_reach_each_other_one_continues_with_the_rest() {
    if is_rank() {
        let world = short_peer_timeout().init().unwrap();
        work_until_failure(&world);
        let ranks = match world.shrink(&[]) {
            Ok(side) => Vec::from_iter((0..side.size()).map(|rank| side.job_rank(rank))),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::LeftOut, "{error}");
                Vec::new()
            }
        };
        println!("\nshrank to {ranks:?}");
        return pause();
    }
    let cluster = Cluster::new(&NAMES, ipv4);
    let mut ranks_under_test = start(&cluster, &[0, 1, 2], &[]);
    ranks_under_test.await_checkpoint(0..3, "work");
    cut_by_resets(&cluster, 0, "192.0.2.3");
    let found = [0, 1, 2].map(|rank| ranks_under_test.await_output(rank, "shrank to "));
    assert!(
        found == ["[0, 1]", "[0, 1]", "[]"] || found == ["[]", "[1, 2]", "[1, 2]"],
        "{found:?}"
    );
    ranks_under_test.finish_all();
}

#[test]
fn a_moment_of_resets_loses_no_rank() {
    if is_rank() {
        let world = config().init().unwrap();
        world.barrier().unwrap();
        report_checkpoint("work");
        pause();
        let mut data = vec![1; 50_000];
        if env::var("FIRST").unwrap() == "all-reduce" {
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 6));
        }
        // It sends on every control connection, and connects to ranks that it has never spoken to.
        return assert_made_of(&world.shrink(&[]).unwrap(), 0..6);
    }
    for first in ["shrink", "all-reduce"] {
        let cluster = Cluster::new(&NAMES, ipv4);
        let mut ranks_under_test = start(&cluster, &PLACEMENT, &[("FIRST", first)]);
        ranks_under_test.await_checkpoint(0..6, "work");
        cut_by_resets(&cluster, 1, EVERY_HOST);
        ranks_under_test.release(0..6);
        thread::sleep(Duration::from_millis(2500));
        run(&cluster.enter(1), "nft delete table ip cut");
        ranks_under_test.finish_all();
    }
}

#[test]
fn a_process_that_ends_on_another_host_does_not_count() {
    if is_rank() {
        // Silence kills nobody, and rank 2 alone is no majority.
        let world = config().set("PEER_TIMEOUT", "0").init().unwrap();
        world.barrier().unwrap();
        report_checkpoint("work");
        pause();
        if world.rank() < 2 {
            // Stopped, it leaves control messages unread, and so its kernel resets that connection
            // at the end.
            let script = "kill -STOP $PPID; sleep 2.5; kill -KILL $PPID";
            std::process::Command::new("sh").args(["-c", script]).status().unwrap();
        }
        let error = world.barrier().unwrap_err();
        assert!(error.to_string().contains("its process has ended"), "{error}");
        return assert_made_of(&world.shrink(&[]).unwrap(), [2]);
    }
    let cluster = Cluster::new(&NAMES, ipv4);
    // Behind a shell, since nsenter stops when its own child does.
    let behind_shell = ["sh", "-c", "\"$@\"; exit $?", "sh"].map(String::from);
    let ranks = ranks(3, |rank| [&cluster.enter(rank)[..], &behind_shell].concat());
    let mut ranks_under_test = RankProcesses::start(ranks, &[("MASTER_ADDR", "192.0.2.1")]);
    ranks_under_test.await_checkpoint(0..3, "work");
    ranks_under_test.release(0..3);
    ranks_under_test.finish([2]);
}

#[test]
fn a_partition_that_heals_in_time_goes_unseen() {
    if is_rank() {
        let world = config().init().unwrap();
        for point in ["work", "the end"] {
            let mut data = vec![1; 50_000];
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == world.size()));
            report_checkpoint(point);
            pause();
        }
        return;
    }
    let cluster = Cluster::new(&NAMES, ipv4);
    let mut ranks_under_test = start(&cluster, &PLACEMENT, &[]);
    ranks_under_test.await_checkpoint(0..6, "work");
    cut_by_silence(&cluster, 1);
    ranks_under_test.release(0..6);
    thread::sleep(Duration::from_millis(2500));
    run(&cluster.on_switch(), "ip link set port1 master switch");
    ranks_under_test.await_checkpoint(0..6, "the end");
    ranks_under_test.finish_all();
}

#[test]
fn status_finds_the_job_on_its_host_and_asks_the_ranks_on_others() {
    if !is_rank() {
        return Cluster::new(&NAMES[..2], ipv4).launch(&[0, 1, 1], "192.0.2.1");
    }
    let world = config().init().unwrap();
    world.barrier().unwrap();
    // A host of the cluster sees no processes but this test's.
    let [job] = JobStatus::of_processes(None).unwrap().try_into().unwrap();
    let seen = Vec::from_iter(job.ranks.iter().map(|rank| (&*rank.host, rank.state)));
    assert_eq!(seen, ["ash", "birch", "birch"].map(|host| (host, RankState::Running)));
    world.barrier().unwrap();
}

#[test]
fn a_dual_stack_host_joins_an_ipv4_or_ipv6_host() {
    if is_rank() {
        let world = config().init().unwrap();
        let mut sum = [1; 10_000];
        world.all_reduce_in_place(&mut sum, Sum).unwrap();
        return assert_eq!(sum, [3; 10_000]);
    }
    let ipv6 = |host: usize| format!("2001:db8::{}/64 nodad", host + 1);
    for (common, master, extra) in
        [(ipv4 as fn(_) -> _, "192.0.2.1", ipv6(0)), (ipv6, "2001:db8::1", ipv4(0))]
    {
        let cluster = Cluster::new(&NAMES[..2], common);
        run(&cluster.enter(0), &format!("ip address add {extra} dev eth0"));
        cluster.launch(&[0, 1, 0], master);
    }
}
