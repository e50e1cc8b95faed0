//! Slurm, with its daemons on the two hosts. They run as `nobody`, who may start only its own jobs,
//! because root in a user namespace cannot change its groups.

use std::{
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use oxccl_harness::site::{TestSite, outcome};

use crate::{KEY, assert_ran, assert_refused, openmpi, perf, torchrun, without_pmix};

const AS_NOBODY: &str = "unshare --map-user=nobody --map-group=nogroup";

const SETTINGS: &str = "ClusterName=test SlurmctldHost=node01 SlurmUser=nobody SlurmdUser=nobody
    AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none
    MpiDefault=none SelectType=select/linear SlurmdParameters=config_overrides MessageTimeout=100
    MailProg=/bin/true StateSaveLocation=HERE SlurmctldPidFile=HERE/control.pid TmpFS=HERE/%n
    SlurmdPidFile=HERE/%n.pid SlurmdSpoolDir=HERE/%n";

const NODES: &str = "NodeName=node[01-02] CPUs=2\nPartitionName=all Nodes=ALL Default=YES\n";

struct Slurm {
    site: Option<TestSite>,
    daemons: Vec<Child>,
}

impl Slurm {
    fn start() -> Self {
        Self::with_nodes(NODES)
    }

    fn with_nodes(nodes: &str) -> Self {
        let site = TestSite::new();
        let settings = SETTINGS.split_whitespace().map(|line| line.to_owned() + "\n");
        let settings =
            settings.collect::<String>().replace("HERE", site.directory().to_str().unwrap());
        site.write("slurm.conf", &(settings + nodes));
        let mut slurm = Self { site: Some(site), daemons: Vec::new() };
        for (host, daemon) in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")] {
            let mut command = slurm.on(host, &format!("/usr/sbin/{daemon} -D"));
            slurm
                .daemons
                .push(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        }
        let start = Instant::now();
        while outcome([&mut slurm.on(0, "sinfo -h -o %D%t")]).1.trim() != "2idle" {
            assert!(start.elapsed() < Duration::from_secs(120), "Slurm's nodes did not come up");
            thread::sleep(Duration::from_millis(200));
        }
        slurm
    }

    fn on(&self, host: usize, line: &str) -> Command {
        let site = self.site.as_ref().unwrap();
        let mut command = site.command(Some(host), &format!("{AS_NOBODY} {line}"));
        command.env("SLURM_CONF", site.directory().join("slurm.conf"));
        command
    }

    fn srun(&self, words: &str) -> Command {
        self.on(0, &format!("srun {words} {}", perf()))
    }
}

impl Drop for Slurm {
    /// The daemons end with their hosts.
    fn drop(&mut self) {
        self.site = None;
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.wait());
    }
}

#[test]
fn srun_starts_a_job_with_each_kind_of_mpi_support() {
    let slurm = Slurm::start();
    for (mpi, launcher) in [("none", "srun"), ("pmi2", "PMI"), ("pmix", "PMIx")] {
        assert_ran([&mut slurm.srun(&format!("--mpi={mpi} -w node02 -n 2"))], launcher, &[1, 1]);
        let mut across = slurm.srun(&format!("--mpi={mpi} -N 2 -n 4"));
        if mpi == "none" {
            assert_refused([&mut across], "OXCCL_JOB_KEY is not set. Without --mpi=pmix");
            across.envs(KEY);
        }
        assert_ran([&mut across], launcher, &[0, 0, 1, 1]);
    }
}

#[test]
fn srun_with_pmix_falls_back_where_the_library_cannot_be_loaded() {
    let slurm = Slurm::start();
    let broken = without_pmix(slurm.site.as_ref().unwrap());
    let srun = |words: &str| slurm.srun(&format!("--mpi=pmix {words} {broken}"));
    assert_ran([&mut srun("-w node02 -n 1")], "srun", &[1]);
    assert_ran([&mut srun("-w node02 -n 2")], "srun", &[1, 1]);
    assert_refused([&mut srun("-N 2 -n 4")], "`srun --mpi=none` does not try PMIx");
    assert_ran([srun("-N 2 -n 4").envs(KEY)], "srun", &[0, 0, 1, 1]);
    // The ranks of another launcher, started inside a step, must not each run alone.
    let mut nested = slurm.srun(&format!("--mpi=pmix -n 1 {broken} PMIX_NAMESPACE=prterun-ash@1"));
    assert_refused([&mut nested], "cannot reach the launcher by PMIx");
}

#[test]
fn plain_srun_finds_a_node_whose_name_is_an_alias() {
    let slurm = Slurm::with_nodes(&NODES.replace("NodeName=", "NodeName=alias[1-2] NodeHostname="));
    assert_ran([slurm.srun("-N 2 -n 4").envs(KEY)], "srun", &[0, 0, 1, 1]);
    // A container has no `scontrol`.
    let mut bare = slurm.srun("-N 2 -n 4 env PATH=/nowhere");
    assert_refused([bare.envs(KEY).env("OXCCL_TIMEOUT", "2")], "first node alias1, and no address");
    let named = bare.env("OXCCL_TIMEOUT", "300").env("MASTER_ADDR", "node01");
    assert_ran([named], "srun", &[0, 0, 1, 1]);
}

#[test]
fn a_launcher_inside_slurm_wins() {
    let slurm = Slurm::start();
    // Neither a batch script nor an allocation is a step, so a program in one is alone.
    let site = slurm.site.as_ref().unwrap();
    site.write("job", &format!("#!/bin/sh\n{}\n", perf()));
    site.write("submit", "sbatch --wait -N 2 -n 4 -o output job && cat output");
    assert_ran([&mut slurm.on(0, "sh submit")], "no launcher", &[0]);
    assert_ran([&mut slurm.on(0, &format!("salloc -N 2 -n 4 {}", perf()))], "no launcher", &[0]);
    let mpirun = format!("salloc -N 2 {} -n 4 --map-by ppr:2:node {}", openmpi(), perf());
    assert_ran([&mut slurm.on(0, &mpirun)], "PMIx", &[0, 0, 1, 1]);
    let agents = format!(
        "--mpi=pmi2 -N 2 {} --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node01",
        torchrun()
    );
    assert_ran([slurm.srun(&agents).envs(KEY)], "torchrun", &[0, 0, 1, 1]);
}
