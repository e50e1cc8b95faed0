//! Plain `srun`, which gives ranks no way to exchange data. With `--mpi` it offers PMI or PMIx.

use std::{
    net::ToSocketAddrs,
    num::NonZeroU16,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::{
    Launch, LaunchOptions, Launcher, RendezvousMethod, Result,
    deadline::Deadline,
    local_store::LocalStore,
    variables::{identity, optional, required},
};

/// A batch script also has `SLURM_PROCID`, but is not a job step, so a step variable comes first.
pub(crate) const LAUNCHER: Launcher = Launcher {
    variables: &["SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"],
    read,
};

pub(crate) fn is_one_host() -> Result<bool> {
    Ok(optional::<usize>("SLURM_STEP_NUM_NODES")? == Some(1))
}

fn read(options: &LaunchOptions) -> Result<Launch> {
    let rank_and_size = (required("SLURM_PROCID")?, required("SLURM_STEP_NUM_TASKS")?);
    let one_host = is_one_host()?;
    Launch::new("srun", rank_and_size, one_host, || {
        let step = identity(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
        if one_host {
            return Ok(RendezvousMethod::Store(Box::new(LocalStore::new(&step))));
        }
        let key = options.require_key("Without --mpi=pmix or --mpi=pmi2, srun")?;
        let host = address_of(&first_host(&required::<String>("SLURM_STEP_NODELIST")?), options)?;
        let port = match optional::<NonZeroU16>("MASTER_PORT")? {
            Some(port) => port.get(),
            None => port(required("SLURM_JOB_ID")?, required("SLURM_STEP_ID")?),
        };
        // Include the step in the key, so that two steps with the same key and port cannot mix
        // ranks.
        Ok(RendezvousMethod::Address { host, port, key: format!("{step}{key}") })
    })
}

/// A name for the `node` that resolves. Slurm's own name for a node may be an alias.
fn address_of(node: &str, options: &LaunchOptions) -> Result<String> {
    /// How long a passing fault of the name service is given, before `MASTER_ADDR` is believed.
    const MASTER_ADDR_AFTER: Duration = Duration::from_secs(5);
    let resolves = |name: &&str| (*name, 0).to_socket_addrs().is_ok();
    if resolves(&node) {
        return Ok(node.into());
    }
    // `MASTER_ADDR` comes last, since a script may set it for the job and not for this step.
    let configured = configured_address(node);
    let master = optional::<String>("MASTER_ADDR")?;
    let slurms = Vec::from_iter([Some(node), configured.as_deref()].into_iter().flatten());
    let names = [&slurms[..], &Vec::from_iter(master.as_deref())].concat();
    let start = Instant::now();
    let found = Deadline::after(options.timeout).retry(|| {
        let believed = if start.elapsed() < MASTER_ADDR_AFTER { &slurms } else { &names };
        Ok(believed.iter().copied().find(resolves))
    });
    found.map(Into::into).map_err(|_| {
        format!(
            "Slurm calls the step's first node {node}, and no address was found for {names:?}. Set \
             MASTER_ADDR to that node's address, or use `srun --mpi=pmi2`"
        )
    })
}

/// The `NodeAddr` of the `node`, if `scontrol` is there to give it.
fn configured_address(node: &str) -> Option<String> {
    let mut scontrol = Command::new("scontrol");
    let output = scontrol.args(["show", "node", node]).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr=")).map(Into::into)
}

/// Derives a port below Linux's ephemeral range. Nearby job and step numbers get different ports.
fn port(job: usize, step: usize) -> u16 {
    20_000 + ((job % 10_000 * 101 + step % 10_000) % 10_000) as u16
}

/// The first name in a list such as `rack[1-2]-n[07,09-12],other`.
pub(crate) fn first_host(list: &str) -> String {
    let mut host = String::new();
    // The parts alternate between text outside brackets and text inside them.
    for (index, part) in list.split(['[', ']']).enumerate() {
        let is_range = index % 2 == 1;
        host.extend(part.split(|c| c == ',' || is_range && c == '-').next());
        if !is_range && part.contains(',') {
            break;
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_is_found_in_any_form_of_list() {
        for (list, first) in [
            ("solo", "solo"),
            ("gpu-a,gpu-b", "gpu-a"),
            ("n[007-012]", "n007"),
            ("n[3,5-9],m[1-2]", "n3"),
            ("login,n[1-4]", "login"),
            ("rack[1-2]-n[07,09-12].site,other", "rack1-n07.site"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }

    #[test]
    fn neighbouring_jobs_and_steps_have_ports_of_their_own() {
        let steps = (9_990..10_040).flat_map(|job| (0..100).map(move |step| port(job, step)));
        let ports: std::collections::BTreeSet<_> = steps.collect();
        assert_eq!(ports.len(), 5000);
        assert!(ports.iter().all(|port| (20_000..30_000).contains(port)));
    }
}
