//! Hosts that are cut off, or that reach each other only in some ways.

use std::{env, time::Duration};

use oxccl::{
    ErrorKind, Sum,
    unstable::{State, Status},
};

use crate::{
    cast::{Cast, now, pause, reach},
    cluster::{Cluster, ipv4, run},
    common::{config, is_rank, ranks},
};

const PLACEMENT: [usize; 6] = [0, 0, 1, 1, 2, 2];
const NAMES: [&str; 3] = ["ash", "birch", "cedar"];

fn start(cluster: &Cluster, cut: usize) -> Cast {
    let ranks = ranks(PLACEMENT.len(), |rank| cluster.enter(PLACEMENT[rank]));
    Cast::start(ranks, &[("MASTER_ADDR", "192.0.2.1"), ("CUT", &cut.to_string())])
}

/// With `--nocapture` it prints how soon all knew.
#[test]
fn each_side_of_a_partition_names_the_other_and_shrinks_to_itself() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(4);
    if is_rank() {
        let cut: usize = env::var("CUT").unwrap().parse().unwrap();
        let world =
            config().set("PEER_TIMEOUT", PEER_TIMEOUT.as_secs().to_string()).init().unwrap();
        let is_near = |rank: &usize| (PLACEMENT[*rank] == cut) == (PLACEMENT[world.rank()] == cut);
        let mut calls = std::iter::repeat_with(|| world.all_reduce_in_place(&mut [0; 50_000], Sum));
        calls.next().unwrap().unwrap();
        reach("work");
        let error = calls.find_map(Result::err).unwrap();
        reach("failure");
        let named = error.rank().unwrap();
        let words = format!("rank {named} on {} died", NAMES[PLACEMENT[named]]);
        assert!(error.kind() == ErrorKind::PeerGone && !is_near(&named), "{error}");
        assert!(error.to_string().starts_with(&words), "{error}");

        let side = world.shrink(&[]).unwrap();
        let mut found = vec![world.rank(); side.size()];
        side.all_gather_in_place(&mut found).unwrap();
        return assert_eq!(found, Vec::from_iter((0..world.size()).filter(is_near)));
    }
    for cut in [0, 2] {
        let cluster = Cluster::new(&NAMES, ipv4);
        let mut cast = start(&cluster, cut);
        cast.hear(0..6, "work");
        // Packets vanish, and no host is told why.
        run(&cluster.on_switch(), &format!("ip link set port{cut} nomaster"));
        let (severed, known) = (now(), cast.hear(0..6, "failure"));
        println!(
            "host {cut} cut off, under {PEER_TIMEOUT:?}: all knew after {:?}",
            known - severed
        );
        cast.finish_all();
    }
}

#[test]
fn a_partition_that_heals_in_time_goes_unseen() {
    if is_rank() {
        let world = config().init().unwrap();
        for point in ["work", "the end"] {
            let mut data = vec![1; 50_000];
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == world.size()));
            reach(point);
            pause();
        }
        return;
    }
    let cluster = Cluster::new(&NAMES, ipv4);
    let mut cast = start(&cluster, 1);
    cast.hear(0..6, "work");
    run(&cluster.on_switch(), "ip link set port1 nomaster");
    cast.release(0..6);
    std::thread::sleep(Duration::from_millis(2500));
    run(&cluster.on_switch(), "ip link set port1 master switch");
    cast.hear(0..6, "the end");
    cast.finish_all();
}

#[test]
fn status_finds_the_job_on_its_host_and_asks_the_ranks_on_others() {
    if !is_rank() {
        return Cluster::new(&NAMES[..2], ipv4).launch(&[0, 1, 1], "192.0.2.1");
    }
    let world = config().init().unwrap();
    world.barrier().unwrap();
    // A host of the cluster sees no processes but this test's.
    let [job] = Status::of_processes(None).unwrap().try_into().unwrap();
    let seen = Vec::from_iter(job.ranks.iter().map(|rank| (&*rank.host, rank.state)));
    assert_eq!(seen, ["ash", "birch", "birch"].map(|host| (host, State::Running)));
    world.barrier().unwrap();
}

#[test]
fn a_host_with_both_families_meets_one_with_either() {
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
