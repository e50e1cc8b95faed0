//! Plain `srun`, which gives ranks no way to talk. With `--mpi` it offers PMI or PMIx instead.

use std::num::NonZeroU16;

use crate::{
    Launch, Launcher, Result, Terms, Way,
    handoff::Handoff,
    variables::{identity, optional, required},
};

/// A batch script has `SLURM_PROCID` too, but is no step.
pub(crate) const LAUNCHER: Launcher = Launcher {
    marks: &["SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"],
    read,
};

pub(crate) fn is_one_host() -> Result<bool> {
    Ok(optional::<usize>("SLURM_STEP_NUM_NODES")? == Some(1))
}

fn read(terms: &Terms) -> Result<Launch> {
    let seat = (required("SLURM_PROCID")?, required("SLURM_STEP_NUM_TASKS")?);
    let one_host = is_one_host()?;
    Launch::new("srun", seat, one_host, || {
        let step = identity(&["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"]);
        if one_host {
            return Ok(Way::Store(Box::new(Handoff::new(&step))));
        }
        let key = terms.key_under("Without --mpi=pmix or --mpi=pmi2, srun")?;
        let host = first_host(&required::<String>("SLURM_STEP_NODELIST")?);
        let port = match optional::<NonZeroU16>("MASTER_PORT")? {
            Some(port) => port.get(),
            None => port(required("SLURM_JOB_ID")?, required("SLURM_STEP_ID")?),
        };
        // Steps that share a key, and by chance a port, must not take each other's ranks.
        Ok(Way::Address { host, port, key: format!("{step}{key}") })
    })
}

/// A port below those that Linux picks, which differs among the steps and jobs of a moment.
fn port(job: usize, step: usize) -> u16 {
    20_000 + ((job % 10_000 * 101 + step % 10_000) % 10_000) as u16
}

/// The first name in a list such as `rack[1-2]-n[07,09-12],other`.
pub(crate) fn first_host(list: &str) -> String {
    let mut host = String::new();
    // Text outside brackets, and inside, comes by turns.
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
