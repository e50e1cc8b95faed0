//! Ranks of one host in separate namespaces, as containers put them.

use std::{env, fs};

use oxccl::{SharedBuffer, Sum};
use oxccl_context::JobStatus;
use oxccl_harness::{
    cluster::{Cluster, bytes_on, ipv4},
    common::{self, TestTransport, assert_all_passed, assert_passed, is_rank},
    processes::{RankProcesses, pause, report_checkpoint},
};

use crate::addresses::variable;

const USER: &str = "unshare --user --map-root-user";
const USER_AND_PID: &str = "unshare --user --map-root-user --pid --fork --mount-proc";

fn inside(cluster: &Cluster, container: &str) -> Vec<String> {
    cluster.enter(0).into_iter().chain(container.split_whitespace().map(String::from)).collect()
}

#[test]
fn ranks_in_separate_user_and_pid_namespaces_share_memory() {
    const COUNT: usize = 1 << 20;
    if is_rank() {
        for (transport, loaded) in
            [(TestTransport::Both, false), (TestTransport::Both, true), (TestTransport::P2p, false)]
        {
            let world = transport.config(loaded).init().unwrap();
            let mut private = vec![1_u32; COUNT];
            world.all_reduce_in_place(&mut private, Sum).unwrap();
            let mut shared = SharedBuffer::<u32>::zeroed(COUNT).unwrap();
            shared.fill(2);
            world.all_reduce_in_place(&mut shared, Sum).unwrap();
            assert!(private.iter().all(|&sum| sum == 3) && shared.iter().all(|&sum| sum == 6));
            let links = world.links();
            assert!(links.iter().all(|link| link.plugin == transport.plugin()), "{links:?}");
            assert!(links.iter().any(|link| link.sent.mapped > 0), "{links:?}");
        }
        return assert!(bytes_on("lo") < COUNT as u64);
    }
    for containers in [[USER; 3], ["", USER, USER_AND_PID]] {
        let cluster = Cluster::new(&["ash"], ipv4);
        for output in common::outputs(common::ranks(3, |rank| inside(&cluster, containers[rank]))) {
            assert_passed(&output);
            assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        }
    }
}

#[test]
fn a_process_in_another_user_namespace_gets_the_status_and_a_killed_job_leaves_no_socket() {
    let sockets = || fs::read_to_string("/proc/self/net/unix").unwrap().matches("@oxccl-").count();
    if is_rank() {
        if env::var_os("IS_OBSERVER").is_some() {
            let [job] = JobStatus::of_processes(None).unwrap().try_into().unwrap();
            assert!(job.ranks.len() == 2 && sockets() >= 4, "{job:?}");
            report_checkpoint("the status");
            pause();
            return assert_eq!(sockets(), 0);
        }
        let world = common::config().init().unwrap();
        world.barrier().unwrap();
        report_checkpoint("the barrier");
        pause();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
            .unwrap();
    }
    let cluster = Cluster::new(&["ash"], ipv4);
    let mut job = RankProcesses::start(common::ranks(2, |_| inside(&cluster, USER)), &[]);
    job.await_checkpoint(0..2, "the barrier");
    let observer = common::ranks(1, |_| inside(&cluster, USER));
    let mut observer = RankProcesses::start(observer, &[("IS_OBSERVER", "1")]);
    observer.await_checkpoint([0], "the status");
    job.release(0..2);
    for rank in 0..2 {
        // `nsenter` ends when the rank has.
        let options =
            rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT;
        rustix::process::waitid(rustix::process::WaitId::Pid(job.pid(rank)), options).unwrap();
    }
    observer.finish_all();
}

#[test]
fn ranks_of_a_host_that_cannot_share_warn_once_and_choose_as_if_without_shared_memory() {
    if is_rank() {
        let choices = |transport: TestTransport| {
            let world = transport.config(false).init().unwrap();
            Vec::from_iter((0..=20).step_by(2).map(|power| {
                world.all_reduce_in_place(&mut vec![0_f32; 1 << power], Sum).unwrap();
                world.latest_algorithm().unwrap()
            }))
        };
        let is_alike = choices(TestTransport::Both) == choices(TestTransport::Socket);
        return assert_eq!(usize::from(is_alike), variable("WARNINGS"));
    }
    // These have one name and one kernel, and so count as one host.
    let cluster = Cluster::new(&["twin", "twin"], ipv4);
    for (placement, warnings) in [([0, 0, 1, 1], 1), ([0; 4], 0)] {
        let mut ranks = cluster.ranks(&placement, "192.0.2.1");
        for rank in &mut ranks {
            rank.env("WARNINGS", warnings.to_string());
        }
        let outputs = common::outputs(ranks);
        assert_all_passed(&outputs);
        let text = String::from_iter(outputs.iter().map(|it| String::from_utf8_lossy(&it.stderr)));
        assert_eq!(text.matches("cannot share memory with rank").count(), warnings, "{text}");
    }
}

#[test]
fn a_cgroups_quota_is_read_from_the_mounted_hierarchy() {
    if is_rank() {
        return common::config().set("DEBUG", "INFO").init().unwrap().barrier().unwrap();
    }
    // Files of the test's own cover the hierarchies that have the CPU controller.
    let cover = r#"awk '/ - cgroup2 / || / - cgroup .*[ ,]cpu(,|$)/ { print $5 }' /proc/self/mountinfo |
        while read -r at; do mount -t tmpfs none "$at" && echo "$QUOTA" > "$at/cpu.max"; done"#;
    let cluster = Cluster::new(&["ash"], ipv4);
    for (quota, is_over) in [("max 100000", false), ("25000 100000", true)] {
        let enter = cluster.enter(0);
        let mut shell = std::process::Command::new(&enter[0]);
        shell.args(&enter[1..]).args(["sh", "-c", cover]).env("QUOTA", quota);
        assert!(shell.status().unwrap().success());
        for output in common::outputs(common::ranks(2, |_| cluster.enter(0))) {
            assert_passed(&output);
            let log = String::from_utf8_lossy(&output.stdout);
            assert_eq!(log.contains("8 ranks for each CPU: OverQuota"), is_over, "{log}");
        }
    }
}
