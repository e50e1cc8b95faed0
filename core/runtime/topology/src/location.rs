//! The host and cores of each rank.

use std::{collections::HashMap, fs};

use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

/// The host and cores of one rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLocation {
    host_name: String,
    /// Identifies the running kernel. Containers on one machine share it.
    boot_id: String,
    /// A bit for each core that the rank may run on.
    cores: Vec<u8>,
}

impl RankLocation {
    /// The location of the calling thread.
    pub fn here() -> Self {
        let host_name = rustix::system::uname().nodename().to_string_lossy().into();
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        Self::new(host_name, boot_id, (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)))
    }

    pub(crate) fn new(
        host_name: String,
        boot_id: String,
        allowed: impl IntoIterator<Item = usize>,
    ) -> Self {
        let mut cores = Vec::new();
        for core in allowed {
            cores.resize(cores.len().max(core / 8 + 1), 0);
            cores[core / 8] |= 1 << (core % 8);
        }
        Self { host_name, boot_id, cores }
    }

    /// The host's name.
    pub fn host_name(&self) -> &str {
        &self.host_name
    }

    /// Counts the ranks in `others` that are on this rank's host.
    pub fn count_on_same_host<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> usize {
        let is_near =
            |other: &&Self| (&other.host_name, &other.boot_id) == (&self.host_name, &self.boot_id);
        others.into_iter().filter(is_near).count()
    }

    /// Whether `mask`, which has one bit per core, includes every core that the rank may run on.
    pub(crate) fn is_within(&self, mask: &[u8]) -> bool {
        let mask = mask.iter().chain(std::iter::repeat(&0));
        self.cores.iter().zip(mask).all(|(own, allowed)| own & !allowed == 0)
    }

    /// The oversubscription of this rank's machine: ranks of `job` per core, and at least 1. Above
    /// 1, a spinning rank would keep another rank from running.
    pub fn crowding<'a>(&self, job: impl IntoIterator<Item = &'a Self>) -> f64 {
        crowding(job.into_iter().filter(|location| location.boot_id == self.boot_id))
    }
}

/// The job's oversubscription: the most ranks per core on any machine, and at least 1.
pub fn crowding<'a>(locations: impl IntoIterator<Item = &'a RankLocation>) -> f64 {
    let mut machines: HashMap<&str, (f64, Vec<u8>)> = HashMap::new();
    for location in locations {
        let (ranks, cores) = machines.entry(&location.boot_id).or_default();
        *ranks += 1.0;
        cores.resize(cores.len().max(location.cores.len()), 0);
        cores.iter_mut().zip(&location.cores).for_each(|(all, own)| *all |= own);
    }
    let count =
        |cores: &[u8]| f64::from(cores.iter().map(|byte| byte.count_ones()).sum::<u32>().max(1));
    machines.values().map(|(ranks, cores)| ranks / count(cores)).fold(1.0, f64::max)
}

/// Numbers the hosts from 0 in order of first appearance, and returns each rank's host number.
/// Ranks on one host may still be unable to share memory, so links probe that separately.
pub fn hosts<'a>(locations: impl IntoIterator<Item = &'a RankLocation>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |location: &'a RankLocation| {
        let next = numbers.len() as u32;
        *numbers.entry((&location.host_name, &location.boot_id)).or_insert(next)
    };
    locations.into_iter().map(number).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn location(host: &str, boot_id: &str, cores: &[usize]) -> RankLocation {
        RankLocation::new(host.into(), boot_id.into(), cores.iter().copied())
    }

    #[test]
    fn a_host_is_identified_by_name_and_boot_id() {
        let locations =
            [("b", "1"), ("a", "1"), ("b", "1"), ("b", "2")].map(|(h, m)| location(h, m, &[0]));
        assert_eq!(hosts(&locations), [0, 1, 0, 2]);
        assert_eq!(locations[0].count_on_same_host(&locations[1..]), 1);
    }

    #[test]
    fn crowding_is_ranks_per_available_core() {
        let pinned = [location("a", "1", &[0]), location("a", "1", &[9]), location("b", "2", &[0])];
        assert_eq!(pinned[0].crowding(&pinned), 1.0);
        let containers =
            [location("a", "1", &[0, 1]), location("b", "1", &[0, 1]), location("c", "1", &[1])];
        assert_eq!(containers[0].crowding(&containers), 1.5);
        let here = [RankLocation::here()];
        assert_eq!(here[0].crowding(&here), 1.0);
    }

    #[test]
    fn another_machine_affects_only_the_crowding_of_the_job() {
        let job = [location("a", "1", &[0]), location("b", "2", &[0]), location("b", "2", &[0])];
        assert_eq!((job[0].crowding(&job), job[1].crowding(&job), crowding(&job)), (1.0, 2.0, 2.0));
    }
}
