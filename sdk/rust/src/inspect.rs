//! Shows what a collective would do and how long it would take, with no job running.
//!
//! ```
//! use oxccl::inspect::{Collective, Format, Query};
//!
//! let mut query = Query::new(Collective::BROADCAST, 8);
//! (query.hosts, query.root) = (2, 3);
//! let report = oxccl::Config::new().set("ALGO", "ring").inspect(&query)?;
//! assert_eq!(report.plans[3].sends_to, [4]);
//! println!("{}", report.render(Format::Text));
//! # Ok::<(), oxccl::Error>(())
//! ```

use std::time::{Duration, Instant};

use oxccl_abi::{Call, Plan};
use oxccl_context::PluginRegistry;
use oxccl_inspect::{SimulationError, simulate};
use oxccl_log::warn;
use oxccl_reduce::Kernel;
use oxccl_select::PlanTarget;

use crate::{Config, Error, ErrorKind, Result, op::prepare::check_scan_operator};

pub use oxccl_abi::{Collective, DataType, ReduceOp};
pub use oxccl_inspect::{Format, RankReport, Report, StepReport};

/// The largest job and the largest call that can be inspected.
const MAX_RANKS: usize = 1 << 18;
const MAX_BYTES: usize = 1 << 48;

/// The most ranks and steps in a report, unless the query names one rank.
const RANKS_SHOWN: usize = 32;
const STEPS_SHOWN: usize = 2048;

/// The time limit for building the plans of all ranks. An algorithm that reads every rank's host
/// for each plan is slow but makes few steps, so the simulator's own budget does not catch it.
const BUILD_TIME: Duration = Duration::from_secs(40);

/// Describes an out-of-place call, and the job that makes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Query {
    /// The collective. It must have even counts.
    pub collective: Collective,
    /// The number of ranks, up to 262,144.
    pub ranks: usize,
    /// The number of hosts. Ranks fill the hosts in order, as evenly as possible.
    pub hosts: usize,
    /// The number of shared caches or NUMA nodes on each host. Its ranks fill them in the same way.
    pub domains: usize,
    /// The root, if the collective takes one.
    pub root: usize,
    /// Bytes in the larger buffer, rounded down to whole elements in each block.
    pub bytes: usize,
    /// The type of an element.
    pub data_type: DataType,
    /// The operator, if the collective takes one.
    pub op: ReduceOp,
    /// One rank to show in full. With `None`, the report shows the root and the first ranks, up to
    /// 32 ranks and 2,048 steps.
    pub rank: Option<usize>,
}

impl Query {
    /// A call of 1 MiB of f32 on one host, with the sum operator and root 0.
    pub fn new(collective: Collective, ranks: usize) -> Self {
        let data_type = DataType::F32;
        let op = ReduceOp::SUM;
        Self {
            collective,
            ranks,
            hosts: 1,
            domains: 1,
            root: 0,
            bytes: 1 << 20,
            data_type,
            op,
            rank: None,
        }
    }

    fn call(&self) -> Result<Call<'static>> {
        let Self { collective, ranks, hosts, bytes, data_type, .. } = *self;
        let mut call = Call::new(collective, data_type, 1);
        call.root = if collective.is_rooted() { self.root } else { 0 };
        call.op = if collective.reduces() { self.op } else { call.op };
        let problem = if collective.is_uneven() || !Collective::ALL.contains(&collective) {
            format!("only a collective with even counts can be shown, and {collective} is not one")
        } else if !(1..=MAX_RANKS).contains(&ranks) {
            format!("a job of {ranks} ranks cannot be shown: it must have from 1 to {MAX_RANKS}")
        } else if !(1..=ranks).contains(&hosts) {
            format!("the ranks cannot fill {hosts} hosts: there must be from 1 to {ranks}")
        } else if !(1..=ranks / hosts).contains(&self.domains) {
            format!(
                "a host's ranks cannot fill {} domains: there must be from 1 to {}",
                self.domains,
                ranks / hosts
            )
        } else if call.root >= ranks {
            format!("root {} is not a rank of this job, whose last is {}", call.root, ranks - 1)
        } else if let Some(rank) = self.rank.filter(|&rank| rank >= ranks) {
            format!("there is no rank {rank} in this job, whose last is {}", ranks - 1)
        } else if bytes > MAX_BYTES {
            format!("a call of {bytes} bytes cannot be shown: the limit is {MAX_BYTES}")
        } else {
            Kernel::new(data_type, call.op).map_err(Error::invalid)?;
            check_scan_operator(collective, call.op)?;
            call.count =
                if collective == Collective::BARRIER { 0 } else { bytes / call.bytes(ranks) };
            return Ok(call);
        };
        Err(Error::invalid(problem))
    }

    /// The ranks to show, in order, with their plans.
    fn shown(
        &self,
        root: usize,
        plan_of: impl Fn(usize) -> std::result::Result<Plan, String>,
    ) -> std::result::Result<Vec<(usize, Plan)>, String> {
        let first = self.rank.unwrap_or(root);
        let mut shown = vec![(first, plan_of(first)?)];
        let mut steps = shown[0].1.steps.len();
        let others = (0..self.ranks).filter(|&rank| rank != first);
        for rank in others.take(if self.rank.is_some() { 0 } else { RANKS_SHOWN - 1 }) {
            let plan = plan_of(rank)?;
            steps += plan.steps.len();
            if steps > STEPS_SHOWN {
                break;
            }
            shown.push((rank, plan));
        }
        shown.sort_by_key(|(rank, _)| *rank);
        Ok(shown)
    }
}

/// Whether building the plans of all `ranks` will exceed the limit, once enough are `built` to
/// tell.
fn would_overrun(spent: Duration, built: u32, ranks: usize) -> bool {
    built >= 64 && spent > BUILD_TIME / 16 && spent * ranks as u32 > BUILD_TIME * built
}

impl Config {
    /// Reports what a job with these settings would do for a call. See [`inspect`](crate::inspect).
    pub fn inspect(&self, query: &Query) -> Result<Report> {
        let call = query.call()?;
        let settings = self.0.settings()?;
        let (chooser, _) = PluginRegistry::search(&self.0, &settings).start_chooser(&settings)?;
        let host_of = |rank: usize| (rank * query.hosts / query.ranks) as u32;
        let hosts: Vec<u32> = (0..query.ranks).map(host_of).collect();
        let facts = chooser.facts(&hosts, !(settings.shm_disable && settings.p2p_disable), 1.0);
        let unplanned = |why: String| Error::new(ErrorKind::Plugin, why);
        let domain_of = |rank: usize| (rank * query.hosts * query.domains / query.ranks) as u32;
        let domains = (query.domains > 1).then(|| Vec::from_iter((0..query.ranks).map(domain_of)));
        let target = PlanTarget::new(facts, None).with_domains(domains.as_deref());
        let ranks = Vec::from_iter(0..query.ranks as u32);
        let tuners =
            chooser.open_tuners(&oxccl_abi::CommunicatorInfo::new(0, 0, 0, &ranks, &hosts));
        let choice = chooser.choose_tuned(&call, &target, &tuners);
        let choice = choice.map_err(|why| unplanned(why.to_string()))?;
        chooser.take_warnings(&choice).iter().for_each(|warning| warn(warning));
        let plan_of =
            |rank| chooser.plan(&choice, &call, &target, rank).map_err(|why| why.to_string());

        let shown = query.shown(call.root, plan_of).map_err(unplanned)?;
        let watched: Vec<usize> = shown.iter().map(|(rank, _)| *rank).collect();
        let start = Instant::now();
        let mut built = 0;
        let mut is_slow = false;
        let simulation =
            simulate(&call, &target.facts, target.domains.as_ref(), &watched, |rank| {
                is_slow = would_overrun(start.elapsed(), built, query.ranks);
                built += 1;
                if is_slow { Err(String::new()) } else { plan_of(rank) }
            });
        let (seconds, timelines, unsimulated) = match simulation {
            Ok(simulation) => (simulation.seconds, simulation.timelines, None),
            Err(why @ SimulationError::TooLarge) => {
                (choice.seconds, Vec::new(), Some(why.to_string()))
            }
            Err(_) if is_slow => {
                let why = format!("the plans of all ranks would take over {BUILD_TIME:?} to build");
                (choice.seconds, Vec::new(), Some(why))
            }
            Err(why) => return Err(unplanned(why.to_string())),
        };
        let mut timelines = timelines.into_iter();
        let limit = query.rank.map_or(STEPS_SHOWN, |_| usize::MAX);
        let describe = |(rank, plan): &(usize, Plan)| {
            RankReport::new(*rank, hosts[*rank], plan, timelines.next(), limit)
        };
        let mut report = Report::new(&call, &facts, chooser.name(&choice), &choice);
        report.chunk_bytes = shown[0].1.chunk.saturating_mul(call.element_size).min(report.bytes);
        report.predicted_seconds = seconds;
        report.unsimulated = unsimulated;
        report.plans = shown.iter().map(describe).collect();
        Ok(report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_planning_stops_early_but_not_because_of_one_heavy_root() {
        let after = |seconds, built| would_overrun(Duration::from_secs(seconds), built, 100_000);
        assert_eq!([after(3, 1000), after(3, 10_000), after(3, 1)], [true, false, false]);
    }
}
