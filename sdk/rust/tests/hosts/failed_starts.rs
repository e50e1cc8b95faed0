//! Start-ups that cannot succeed end long before the timeout, and those that are only late succeed.

use std::{env, fs, thread, time::Duration};

use oxccl::{Communicator, Config, ErrorKind, Reach};
use oxccl_harness::{
    cluster::{Cluster, ipv4, run},
    common::{self, assert_all_passed, is_rank},
};

use crate::addresses::{
    add_silent_default_route, await_interfaces, launch_with_id_file, shared_id, variable,
};

fn two_hosts() -> Cluster {
    let cluster = Cluster::new(&["ash", "birch"], ipv4);
    (0..2).for_each(|host| await_interfaces(&cluster, host, 1));
    cluster
}

fn config() -> Config {
    common::config().set("TIMEOUT", "120")
}

/// Asserts that start-up has failed for the cause that `words` name, and not by its timeout.
#[track_caller]
fn assert_refused(outcome: oxccl::Result<Communicator>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Startup, "{error}");
    assert!(words.iter().all(|words| error.to_string().contains(words)), "{error}");
}

#[test]
fn an_address_with_no_route_or_no_host_fails_every_rank() {
    if is_rank() {
        let address = env::var("MASTER_ADDR").unwrap();
        return assert_refused(config().init(), &[&address, &env::var("CAUSE").unwrap()]);
    }
    let test = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for (address, cause) in [
            ("203.0.113.1", "Network is unreachable"),
            ("192.0.2.77", "No route to host"),
            ("198.51.100.1", "timed out"),
        ] {
            let case = move || {
                let cluster = two_hosts();
                if cause == "timed out" {
                    (0..2).for_each(|host| add_silent_default_route(&cluster, host, "eth0"));
                }
                launch_with_id_file(&cluster, 2, &[("MASTER_ADDR", address), ("CAUSE", cause)]);
            };
            thread::Builder::new().name(test.clone()).spawn_scoped(scope, case).unwrap();
        }
    });
}

#[test]
fn localhost_on_rank_0_is_named_by_every_rank() {
    if is_rank() {
        return assert_refused(
            config().init(),
            &["rank 0 was given localhost", "on birch looks for it at 192.0.2.1"],
        );
    }
    let cluster = two_hosts();
    let mut ranks = common::ranks(4, |rank| cluster.enter(rank / 2));
    for (rank, address) in
        ranks.iter_mut().zip(["localhost", "localhost", "192.0.2.1", "192.0.2.1"])
    {
        rank.env("MASTER_ADDR", address);
    }
    assert_all_passed(&common::outputs(ranks));
}

#[test]
fn ranks_that_each_create_an_id_are_told_so() {
    if is_rank() {
        let config = config().set("TIMEOUT", env::var("LIMIT").unwrap());
        let id = config.create_job(Reach::Network).unwrap();
        let outcome = config.join(&id, variable("RANK"), variable("WORLD_SIZE"));
        if variable("LIMIT") == 120 {
            return assert_refused(outcome, &["each created an id", "send it to every rank"]);
        }
        // A rank that is alone on its host cannot tell this from late ranks.
        let error = outcome.unwrap_err();
        return assert!(error.to_string().contains("if every rank creates an id"), "{error}");
    }
    let cluster = two_hosts();
    let mut ranks = common::ranks(4, |rank| cluster.enter(rank / 2));
    ranks.iter_mut().for_each(|rank| _ = rank.env("LIMIT", "120"));
    assert_all_passed(&common::outputs(ranks));
    launch_with_id_file(&cluster, 2, &[("LIMIT", "2")]);
}

#[test]
fn an_id_that_was_used_is_refused_although_one_of_its_addresses_is_silent() {
    if is_rank() {
        let id = shared_id(&config());
        let world = config().join(&id, variable("RANK"), 2).unwrap();
        world.barrier().unwrap();
        assert_refused(config().join(&id, variable("RANK"), 2), &["an id can be used once"]);
        return world.barrier().unwrap();
    }
    let cluster = Cluster::new(&["ash", "birch"], |host| format!("10.{host}.0.1/24"));
    cluster.add_network("eth1", ipv4);
    for host in 0..2 {
        await_interfaces(&cluster, host, 2);
        add_silent_default_route(&cluster, host, "eth0");
    }
    launch_with_id_file(&cluster, 2, &[]);
}

#[test]
fn an_id_that_leads_nowhere_fails_and_lists_its_addresses() {
    if is_rank() {
        let id = shared_id(&config());
        if variable("RANK") == 1 {
            assert_refused(
                config().join(&id, 1, 2),
                &["10.0.0.1:", "10.0.1.1:", "NCCL_SOCKET_IFNAME"],
            );
        }
        return;
    }
    let cluster = Cluster::new(&["ash", "birch"], |host| format!("10.{host}.0.1/24"));
    cluster.add_network("eth1", |host| format!("10.{host}.1.1/24"));
    await_interfaces(&cluster, 0, 2);
    launch_with_id_file(&cluster, 2, &[]);
}

#[test]
fn a_late_rank_0_a_late_name_and_late_joiners_of_an_id_still_start() {
    // Longer than any of the waits after which a mistake is reported.
    const LATE: Duration = Duration::from_secs(25);
    if is_rank() {
        let case = env::var("CASE").unwrap();
        let rank = variable("RANK");
        let world = match case.as_str() {
            "id" => {
                let id = shared_id(&config());
                thread::sleep(LATE * rank as u32);
                // The id's creator is not rank 0.
                config().join(&id, 1 - rank, 2)
            }
            _ => {
                let is_late = (case.as_str(), rank) == ("rank 0", 0)
                    || (case.as_str(), rank) == ("loopback", 1);
                thread::sleep(LATE * u32::from(is_late));
                config().init()
            }
        };
        return world.unwrap().barrier().unwrap();
    }
    let test = thread::current().name().unwrap().to_owned();
    thread::scope(|scope| {
        for (case, address) in
            [("rank 0", "192.0.2.1"), ("name", "pod-0"), ("id", ""), ("loopback", "localhost")]
        {
            let run_case = move || {
                let cluster = two_hosts();
                let names = tempfile::NamedTempFile::new().unwrap();
                for host in 0..2 {
                    run(
                        &cluster.enter(host),
                        &format!("mount --bind {} /etc/hosts", names.path().display()),
                    );
                }
                let variables = [("CASE", case), ("MASTER_ADDR", address)];
                if case == "loopback" {
                    let mut ranks = common::ranks(2, |_| cluster.enter(0));
                    ranks.iter_mut().for_each(|rank| _ = rank.envs(variables));
                    return assert_all_passed(&common::outputs(ranks));
                }
                thread::scope(|scope| {
                    scope.spawn(|| {
                        thread::sleep(LATE);
                        fs::write(&names, "192.0.2.1 pod-0\n").unwrap();
                    });
                    launch_with_id_file(&cluster, 2, &variables);
                });
            };
            thread::Builder::new().name(test.clone()).spawn_scoped(scope, run_case).unwrap();
        }
    });
}
