//! Where the ranks of a job are: on which hosts, and on which cores.

use std::{collections::HashMap, fs};

use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

/// Where one rank is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    host_name: String,
    /// Names the running kernel, which containers on one machine share.
    machine: String,
    /// A bit for each core that the rank may run on.
    cores: Vec<u8>,
}

impl Place {
    /// The place of the calling thread.
    pub fn here() -> Self {
        let host_name = rustix::system::uname().nodename().to_string_lossy().into();
        let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        Self::new(host_name, machine, (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)))
    }

    pub(crate) fn new(
        host_name: String,
        machine: String,
        allowed: impl IntoIterator<Item = usize>,
    ) -> Self {
        let mut cores = Vec::new();
        for core in allowed {
            cores.resize(cores.len().max(core / 8 + 1), 0);
            cores[core / 8] |= 1 << (core % 8);
        }
        Self { host_name, machine, cores }
    }

    /// The name of its host.
    pub fn host_name(&self) -> &str {
        &self.host_name
    }

    /// How many of `others` are on its host.
    pub fn neighbours<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> usize {
        let is_near =
            |other: &&Self| (&other.host_name, &other.machine) == (&self.host_name, &self.machine);
        others.into_iter().filter(is_near).count()
    }

    /// Whether `mask`, with a bit for each core, has all the cores that the rank may run on.
    pub(crate) fn is_within(&self, mask: &[u8]) -> bool {
        let mask = mask.iter().chain(std::iter::repeat(&0));
        self.cores.iter().zip(mask).all(|(own, allowed)| own & !allowed == 0)
    }

    /// How many of the ranks in `job` share a core on this one's machine, and at least 1. Above
    /// that, a rank that spins would keep another from running.
    pub fn crowding<'a>(&self, job: impl IntoIterator<Item = &'a Self>) -> f64 {
        crowding(job.into_iter().filter(|place| place.machine == self.machine))
    }
}

/// The most ranks that share a core on any machine, and at least 1.
pub fn crowding<'a>(places: impl IntoIterator<Item = &'a Place>) -> f64 {
    let mut machines: HashMap<&str, (f64, Vec<u8>)> = HashMap::new();
    for place in places {
        let (ranks, cores) = machines.entry(&place.machine).or_default();
        *ranks += 1.0;
        cores.resize(cores.len().max(place.cores.len()), 0);
        cores.iter_mut().zip(&place.cores).for_each(|(all, own)| *all |= own);
    }
    let count =
        |cores: &[u8]| f64::from(cores.iter().map(|byte| byte.count_ones()).sum::<u32>().max(1));
    machines.values().map(|(ranks, cores)| ranks / count(cores)).fold(1.0, f64::max)
}

/// The host of each place, numbered from 0 in order of first appearance. Ranks on one host may be
/// able to share memory; only a probe shows that they can.
pub fn hosts<'a>(places: impl IntoIterator<Item = &'a Place>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |place: &'a Place| {
        let next = numbers.len() as u32;
        *numbers.entry((&place.host_name, &place.machine)).or_insert(next)
    };
    places.into_iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(host: &str, machine: &str, cores: &[usize]) -> Place {
        Place::new(host.into(), machine.into(), cores.iter().copied())
    }

    #[test]
    fn a_host_is_a_name_on_a_machine() {
        let places =
            [("b", "1"), ("a", "1"), ("b", "1"), ("b", "2")].map(|(h, m)| place(h, m, &[0]));
        assert_eq!(hosts(&places), [0, 1, 0, 2]);
        assert_eq!(places[0].neighbours(&places[1..]), 1);
    }

    #[test]
    fn ranks_are_crowded_by_the_cores_that_they_have_between_them() {
        let pinned = [place("a", "1", &[0]), place("a", "1", &[9]), place("b", "2", &[0])];
        assert_eq!(pinned[0].crowding(&pinned), 1.0);
        let containers =
            [place("a", "1", &[0, 1]), place("b", "1", &[0, 1]), place("c", "1", &[1])];
        assert_eq!(containers[0].crowding(&containers), 1.5);
        let here = [Place::here()];
        assert_eq!(here[0].crowding(&here), 1.0);
    }

    #[test]
    fn a_crowd_on_another_machine_is_the_jobs_but_not_this_ranks() {
        let job = [place("a", "1", &[0]), place("b", "2", &[0]), place("b", "2", &[0])];
        assert_eq!((job[0].crowding(&job), job[1].crowding(&job), crowding(&job)), (1.0, 2.0, 2.0));
    }
}
