//! Jobs under the real launchers, on hosts made of namespaces.

mod slurm;

use std::{env, process::Command, thread};

use oxccl_harness::{
    common,
    site::{ADDRESSES, NAMES, TestSite, installed, outcome},
};

const OXCCL: &str = env!("CARGO_BIN_EXE_oxccl");
const KEY: [(&str, &str); 1] = [("OXCCL_JOB_KEY", "a key that the test knows")];

fn perf() -> String {
    format!("{OXCCL} perf all_reduce -b 64K -e 64K -n 1")
}

/// The calling test, as a rank.
fn this_test() -> String {
    let program = env::current_exe().unwrap();
    let thread = thread::current();
    format!(
        "env OXCCL_TEST_RANK=1 {} --exact {} --nocapture",
        program.display(),
        thread.name().unwrap()
    )
}

fn openmpi() -> String {
    installed(
        "OXCCL_TEST_PEERS",
        "openmpi/bin/mpirun --allow-run-as-root --oversubscribe --bind-to none",
    )
}

fn mpich() -> String {
    installed("OXCCL_TEST_PEERS", "mpich/bin/mpiexec")
}

fn torchrun() -> String {
    installed("OXCCL_TEST_TORCH", "bin/torchrun --no-python --nproc-per-node 2")
}

/// Asserts that `oxccl perf` got the right sums in one job that `launcher` started, with rank `r`
/// on host `placement[r]`.
#[track_caller]
fn assert_ran<const N: usize>(commands: [&mut Command; N], launcher: &str, placement: &[usize]) {
    let (succeeded, text) = outcome(commands);
    assert!(succeeded == [true; N] && text.contains("Out of bounds values : 0 OK"), "{text}");
    let started = text.matches(&format!("started by {launcher}\n")).count();
    let ranks = text.lines().filter(|line| line.starts_with("#  Rank"));
    let hosts: Vec<_> =
        ranks.filter_map(|line| NAMES.iter().position(|n| line.contains(n))).collect();
    assert_eq!((started, &hosts[..]), (placement.len(), placement), "{text}");
}

#[track_caller]
fn assert_refused<const N: usize>(commands: [&mut Command; N], why: &str) {
    let (succeeded, text) = outcome(commands);
    assert!(succeeded == [false; N] && text.contains(why), "{text}");
}

/// Asserts that `count` ranks have run [`this_test`] to its end.
#[track_caller]
fn assert_passed<const N: usize>(commands: [&mut Command; N], count: usize) {
    let (succeeded, text) = outcome(commands);
    assert!(succeeded == [true; N] && text.matches("1 passed").count() == count, "{text}");
}

fn join_and_all_reduce() {
    let world = oxccl::init().unwrap();
    assert!(world.size() > 1);
    world.barrier().unwrap();
}

#[test]
fn open_mpi_starts_a_job() {
    let site = TestSite::new();
    let here = format!("{} -n 3 {}", openmpi(), perf());
    assert_ran([&mut site.command(Some(1), &here)], "PMIx", &[1, 1, 1]);
    let [first, second] = ADDRESSES;
    let shell = site.remote_shell();
    let remote = format!("--prtemca plm_ssh_agent {shell} -H {first}:2,{second}:2");
    let across = format!("{} {remote} -n 4 {}", openmpi(), perf());
    assert_ran([&mut site.command(None, &across)], "PMIx", &[0, 0, 1, 1]);
}

/// The words that make a rank find a PMIx library that cannot be loaded.
fn without_pmix(site: &TestSite) -> String {
    site.write("libpmix.so.2", "");
    format!("env OMPI_LIBDIR_LOC={}", site.directory().display())
}

#[test]
fn open_mpi_starts_a_job_without_the_pmix_library() {
    const LAUNCHER: &str = "mpirun without PMIx";
    let site = TestSite::new();
    let program = format!("{} {}", without_pmix(&site), perf());
    let here = format!("{} -n 3 {program}", openmpi());
    assert_ran([&mut site.command(Some(1), &here)], LAUNCHER, &[1, 1, 1]);
    let [first, second] = ADDRESSES;
    let remote = format!("--prtemca plm_ssh_agent {} -H {first}:2,{second}:2", site.remote_shell());
    let across =
        |words: &str| site.command(None, &format!("{} {remote} {words} -n 4 {program}", openmpi()));
    assert_refused([&mut across("")], "Without PMIx: a job across hosts needs MASTER_ADDR");
    let passed = format!("-x MASTER_ADDR={first} -x MASTER_PORT=29500 -x OXCCL_JOB_KEY");
    assert_ran([across(&passed).envs(KEY)], LAUNCHER, &[0, 0, 1, 1]);
}

#[test]
fn mpich_starts_a_job() {
    let site = TestSite::new();
    let here = format!("{} -n 3 {}", mpich(), perf());
    assert_ran([&mut site.command(Some(1), &here)], "PMI", &[1, 1, 1]);
    let hosts = ADDRESSES.join(",");
    let shell = site.remote_shell();
    let remote = format!("-launcher rsh -launcher-exec {shell} -iface switch -hosts {hosts}");
    let across = format!("{} {remote} -n 4 {}", mpich(), perf());
    assert_ran([&mut site.command(None, &across)], "PMI", &[0, 1, 0, 1]);
}

#[test]
fn a_rank_of_an_unsupported_launcher_does_not_run_alone() {
    let site = TestSite::new();
    for name in ["PMI_RANK", "PMI_PORT", "OMPI_COMM_WORLD_RANK"] {
        let why = format!("{name} is from a launcher that offers neither");
        assert_refused([site.command(Some(0), &perf()).env(name, "1")], &why);
    }
}

#[test]
fn a_process_joins_again_under_pmix_and_is_told_that_it_cannot_under_pmi() {
    if common::is_rank() {
        join_and_all_reduce();
        if env::var_os("PMI_FD").is_none() {
            return join_and_all_reduce();
        }
        return assert!(oxccl::init().unwrap_err().to_string().contains("only once"));
    }
    let site = TestSite::new();
    for launcher in [openmpi(), mpich()] {
        assert_passed([&mut site.command(Some(0), &format!("{launcher} -n 2 {}", this_test()))], 2);
    }
}

/// torchrun on each of the two hosts.
fn agents(site: &TestSite, words: &str) -> [Command; 2] {
    let nodes = format!("{} --nnodes 2 --master-addr {}", torchrun(), NAMES[0]);
    [0, 1].map(|host| site.command(Some(host), &format!("{nodes} --node-rank {host} {words}")))
}

#[test]
fn torchrun_starts_a_job_and_needs_a_key_only_across_hosts() {
    let site = TestSite::new();
    let here = format!("{} --standalone {}", torchrun(), perf());
    assert_ran([&mut site.command(Some(1), &here)], "torchrun", &[1, 1]);
    let mut agents = agents(&site, &perf());
    assert_refused(agents.each_mut(), "OXCCL_JOB_KEY is not set. torchrun cannot carry a secret");
    assert_ran(agents.each_mut().map(|agent| agent.envs(KEY)), "torchrun", &[0, 0, 1, 1]);
    let unshared = agents.each_mut().map(|a| a.env("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1"));
    assert_ran(unshared, "torchrun", &[0, 0, 1, 1]);
}

#[test]
fn a_rank_waits_for_the_name_of_torchruns_store() {
    let site = TestSite::new();
    // Only the ranks use the name, which resolves some time after they have started.
    let add_name = format!("sleep 3; echo {} late >> hosts", ADDRESSES[0]);
    site.write("rank", &format!("({add_name}) & MASTER_ADDR=late exec {}", perf()));
    let mut agents = agents(&site, "sh rank");
    assert_ran(agents.each_mut().map(|agent| agent.envs(KEY)), "torchrun", &[0, 0, 1, 1]);
}

#[test]
fn ranks_that_torchrun_restarts_rendezvous_again() {
    if common::is_rank() {
        let is_first_life = env::var("TORCHELASTIC_RESTART_COUNT").unwrap() == "0";
        if !is_first_life && env::var("RANK").unwrap() == "0" {
            // The others then find the id of the first attempt in the store.
            thread::sleep(std::time::Duration::from_secs(1));
        }
        join_and_all_reduce();
        join_and_all_reduce();
        return assert!(!is_first_life);
    }
    let site = TestSite::new();
    let mut agents = agents(&site, &format!("--max-restarts 1 {}", this_test()));
    assert_passed(agents.each_mut().map(|agent| agent.envs(KEY)), 4);
}

#[test]
fn the_innermost_launcher_wins() {
    let site = TestSite::new();
    let own = format!("{OXCCL} run --no-pin --np");
    let openmpi = format!("{} -n", openmpi());
    let mpich = format!("{} -n", mpich());
    let torchrun = format!("{} --nproc-per-node", torchrun());
    for (outer, inner, launcher) in [
        (&openmpi, &own, "RANK and WORLD_SIZE"),
        (&torchrun, &own, "RANK and WORLD_SIZE"),
        (&own, &openmpi, "PMIx"),
        (&own, &mpich, "PMI"),
        (&openmpi, &mpich, "PMI"),
        (&mpich, &torchrun, "torchrun"),
    ] {
        let line = format!("{outer} 1 {inner} 2 {}", perf());
        assert_ran([&mut site.command(Some(0), &line)], launcher, &[0, 0]);
    }
}
