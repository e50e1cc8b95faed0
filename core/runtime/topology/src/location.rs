//! The host and cores of each rank.

use std::{collections::HashMap, fs};

use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::{
    cpu_domains::CpuDomains,
    cpu_quota::{self, CpuQuota},
};

/// The host and cores of one rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLocation {
    host_name: String,
    /// Identifies the running kernel. Containers on one machine share it.
    boot_id: String,
    /// A bit for each core that the rank may run on.
    cores: Vec<u8>,
    quotas: Vec<CpuQuota>,
    domains: CpuDomains,
}

impl RankLocation {
    /// The location of the calling thread.
    pub fn here() -> Self {
        let host_name = rustix::system::uname().nodename().to_string_lossy().into();
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        let allowed = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
        let domains = CpuDomains::read("/sys/devices/system".as_ref(), &allowed);
        Self {
            quotas: cpu_quota::of_this_process(),
            domains,
            ..Self::new(host_name, boot_id, allowed)
        }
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
        Self { host_name, boot_id, cores, quotas: Vec::new(), domains: CpuDomains::default() }
    }

    /// The host's name.
    pub fn host_name(&self) -> &str {
        &self.host_name
    }

    /// The NUMA node that has all the rank's cores, if its host has several.
    pub fn numa_node(&self) -> Option<u16> {
        self.domains.numa_node
    }

    /// How many cores this rank has to itself, and at least 1. A core that several ranks of `job`
    /// may run on is divided among them, and so is a cgroup's quota.
    pub fn owned_cores<'a>(&self, job: impl IntoIterator<Item = &'a Self>) -> usize {
        let machine = Vec::from_iter(job.into_iter().filter(|other| other.boot_id == self.boot_id));
        let share = |is_shared: &dyn Fn(&Self) -> bool| {
            1.0 / machine.iter().filter(|it| is_shared(it)).count().max(1) as f64
        };
        let own = (0..8 * self.cores.len()).filter(|&core| self.may_run_on(core));
        let by_cores = own.map(|core| share(&|other| other.may_run_on(core))).sum();
        let by_quota = self.quotas.iter().map(|quota| {
            quota.millicpus as f64 / 1e3 * share(&|other| other.quotas.contains(quota))
        });
        // Shares such as three thirds may add up to slightly less than a whole core.
        ((by_quota.fold(by_cores, f64::min) + 1e-6) as usize).max(1)
    }

    fn may_run_on(&self, core: usize) -> bool {
        self.cores.get(core / 8).is_some_and(|byte| byte >> (core % 8) & 1 == 1)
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

    /// The oversubscription of this rank's machine: ranks of `job` per CPU, and at least 1. Above
    /// 1, a spinning rank would keep another rank from running.
    pub fn crowding<'a>(&self, job: impl IntoIterator<Item = &'a Self>) -> f64 {
        crowding(job.into_iter().filter(|location| location.boot_id == self.boot_id))
    }

    /// Whether this rank is in a cgroup whose quota would run out if its ranks in `job` all waited
    /// by polling. The kernel would then stop all of them until the quota's next period.
    pub fn is_over_quota<'a>(&self, job: impl IntoIterator<Item = &'a Self> + Clone) -> bool {
        self.quotas.iter().any(|quota| {
            let shares =
                |other: &&Self| other.boot_id == self.boot_id && other.quotas.contains(quota);
            let mut cores = Vec::new();
            let sharing = job.clone().into_iter().filter(shares);
            let ranks = sharing.inspect(|other| add_cores(&mut cores, &other.cores)).count();
            1000 * (ranks as u64).min(count(&cores).into()) > quota.millicpus
        })
    }
}

fn add_cores(all: &mut Vec<u8>, more: &[u8]) {
    all.resize(all.len().max(more.len()), 0);
    all.iter_mut().zip(more).for_each(|(all, more)| *all |= more);
}

fn count(cores: &[u8]) -> u32 {
    cores.iter().map(|byte| byte.count_ones()).sum::<u32>().max(1)
}

/// The job's oversubscription: the most ranks per core on any machine, or per CPU of any cgroup's
/// quota, and at least 1.
pub fn crowding<'a>(locations: impl IntoIterator<Item = &'a RankLocation>) -> f64 {
    let mut machines: HashMap<&str, (f64, Vec<u8>)> = HashMap::new();
    let mut cgroups: HashMap<(&str, u64), (u64, u64)> = HashMap::new();
    for location in locations {
        let (ranks, cores) = machines.entry(&location.boot_id).or_default();
        *ranks += 1.0;
        add_cores(cores, &location.cores);
        for CpuQuota { cgroup, millicpus } in &location.quotas {
            cgroups.entry((&location.boot_id, *cgroup)).or_insert((0, *millicpus)).0 += 1;
        }
    }
    let by_cores = machines.values().map(|(ranks, cores)| ranks / f64::from(count(cores)));
    let by_quota =
        cgroups.values().map(|(ranks, millicpus)| (1000 * ranks) as f64 / *millicpus as f64);
    by_cores.chain(by_quota).fold(1.0, f64::max)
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

/// Numbers the *domains* from 0 in order of first appearance, and returns each rank's number. A
/// domain is a last-level cache, or else a NUMA node, within which ranks exchange data faster than
/// with the rest of their host.
///
/// It returns `None` unless every rank is within one domain, some host has several domains, and the
/// domains have two ranks or more on average.
pub fn domains<'a>(
    locations: impl IntoIterator<Item = &'a RankLocation> + Clone,
) -> Option<Vec<u32>> {
    let hosts = hosts(locations.clone());
    let host_count = *hosts.iter().max()? as usize + 1;
    let levels: [fn(&CpuDomains) -> Option<u16>; 2] = [|it| it.cache, |it| it.numa_node];
    levels.into_iter().find_map(|domain_of| {
        let mut numbers = HashMap::new();
        let number = |(location, host): (&RankLocation, &u32)| {
            let next = numbers.len() as u32;
            Some(*numbers.entry((*host, domain_of(&location.domains)?)).or_insert(next))
        };
        let domains: Vec<u32> =
            locations.clone().into_iter().zip(&hosts).map(number).collect::<Option<_>>()?;
        (host_count + 1..=hosts.len() / 2).contains(&numbers.len()).then_some(domains)
    })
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
        let here = [RankLocation { quotas: Vec::new(), ..RankLocation::here() }];
        assert_eq!(here[0].crowding(&here), 1.0);
    }

    #[test]
    fn ranks_share_the_quota_of_each_cgroup_that_holds_them() {
        let rank = |boot_id, quotas: &[(u64, u64)]| RankLocation {
            quotas: quotas
                .iter()
                .map(|&(cgroup, millicpus)| CpuQuota { cgroup, millicpus })
                .collect(),
            ..location("a", boot_id, &[0, 1, 2, 3, 4, 5, 6, 7])
        };
        let outcome = |job: &[RankLocation]| (job[0].crowding(job), job[0].is_over_quota(job));
        let in_one = |ranks, millicpus| vec![rank("1", &[(1, millicpus)]); ranks];
        assert_eq!(outcome(&in_one(4, 2000)), (2.0, true));
        assert_eq!(outcome(&in_one(4, 4000)), (1.0, false));
        assert_eq!(outcome(&in_one(1, 500)), (2.0, true));
        // The cores run out before the quota does.
        assert_eq!(outcome(&in_one(16, 8000)), (2.0, false));
        assert_eq!(outcome(&[rank("1", &[(1, 1000)]), rank("1", &[(2, 1000)])]), (1.0, false));
        assert_eq!(outcome(&[rank("1", &[(1, 1000)]), rank("2", &[(1, 1000)])]), (1.0, false));
        let siblings = [2, 3].map(|own| rank("1", &[(own, 1000), (1, 1000)]));
        assert_eq!(outcome(&siblings), (2.0, true));
    }

    #[test]
    fn a_rank_owns_its_share_of_each_core_and_of_its_quota() {
        let owned = |job: &[RankLocation]| job[0].owned_cores(job);
        let nine = location("a", "1", &Vec::from_iter(0..9));
        assert_eq!(owned(&vec![nine.clone(); 3]), 3);
        assert_eq!(owned(&vec![nine.clone(); 20]), 1);
        assert_eq!(owned(&[nine.clone(), location("a", "1", &[9]), location("b", "2", &[0])]), 9);
        assert_eq!(owned(&[nine.clone(), location("container", "1", &[0, 1, 2])]), 7);
        let quotas = vec![CpuQuota { cgroup: 1, millicpus: 5000 }];
        assert_eq!(owned(&vec![RankLocation { quotas, ..nine }; 2]), 2);
    }

    #[test]
    fn a_domain_is_the_smallest_level_that_groups_ranks() {
        let domains_of = |ranks: &[(&str, Option<u16>, Option<u16>)]| {
            let rank = |&(host, numa_node, cache): &(&str, _, _)| RankLocation {
                domains: CpuDomains { numa_node, cache },
                ..location(host, host, &[0])
            };
            domains(&Vec::from_iter(ranks.iter().map(rank)))
        };
        let on = |node, cache| ("a", Some(node), Some(cache));
        assert_eq!(domains_of(&[on(0, 8), on(0, 0), on(0, 8), on(0, 0)]), Some(vec![0, 1, 0, 1]));
        assert_eq!(domains_of(&[on(0, 0), on(0, 1), on(1, 2), on(1, 3)]), Some(vec![0, 0, 1, 1]));
        assert_eq!(domains_of(&[on(0, 0); 4]), None);
        assert_eq!(domains_of(&[on(0, 0), on(0, 0), on(1, 2), ("a", None, None)]), None);
        let other_host = ("b", Some(0), Some(0));
        assert_eq!(domains_of(&[on(0, 0), on(0, 0), other_host, other_host]), None);
    }

    #[test]
    fn another_machine_affects_only_the_crowding_of_the_job() {
        let job = [location("a", "1", &[0]), location("b", "2", &[0]), location("b", "2", &[0])];
        assert_eq!((job[0].crowding(&job), job[1].crowding(&job), crowding(&job)), (1.0, 2.0, 2.0));
    }
}
