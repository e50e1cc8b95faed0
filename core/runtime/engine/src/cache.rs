//! Builds a schedule for each new call, and caches the schedules of recent calls.

use oxccl_abi::Collective;
use oxccl_link::{CommInfo, Links};
use oxccl_reduce::{Kernel, in_default_float_mode};
use oxccl_select::{CachedPlan, CallDescription, CallKey, Choice, PlanCache, PlanError, Planner};

use crate::{
    CollArgs,
    schedule::{BoundStep, RoundGroups, Schedule, moves_whole_blocks},
};

impl CachedPlan for Schedule {
    const MAX_WEIGHT: usize = 8192;

    fn weight(&self) -> usize {
        self.steps.len()
    }

    fn takes_any_counts(&self) -> bool {
        self.block_starts.is_some()
    }
}

#[derive(Default)]
pub(crate) struct ScheduleCache {
    schedules: PlanCache<Schedule>,
    /// A choice that replaces the chooser's for one collective.
    forced: Option<(Collective, Choice)>,
    /// The choice for the latest call, if its schedule has been trimmed away.
    trimmed_choice: Option<Choice>,
}

impl ScheduleCache {
    pub(crate) fn with_forced(forced: Option<(Collective, Choice)>) -> Self {
        Self { forced, ..Self::default() }
    }

    /// The schedule of the latest call, if there was one.
    #[inline]
    pub(crate) fn current(&self) -> Option<&Schedule> {
        self.schedules.current()
    }

    pub(crate) fn latest_choice(&self) -> Option<&Choice> {
        self.current().map(|schedule| &schedule.choice).or(self.trimmed_choice.as_ref())
    }

    /// About how much memory the schedules take, with the state of their execution.
    pub(crate) fn bytes(&self) -> usize {
        self.schedules.bytes(2 * size_of::<BoundStep>())
    }

    /// Drops every schedule.
    pub(crate) fn trim(&mut self) {
        self.trimmed_choice = self.latest_choice().cloned();
        self.schedules = PlanCache::default();
    }

    /// Makes the call's schedule the current one, building it if it is not cached.
    #[inline]
    pub(crate) fn select(
        &mut self,
        args: &CollArgs,
        rank: (&CommInfo, &Planner),
        links: &mut Links,
    ) -> Result<&Schedule, PlanError> {
        let make = || compile(args, self.forced.as_ref(), rank, links);
        let schedule = self.schedules.select(&args.call, args.label, make)?;
        schedule.recount(args, rank.0);
        Ok(schedule)
    }

    /// As [`Self::select`], for a schedule that is cached.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        key: CallKey,
        args: &CollArgs,
        comm: &CommInfo,
    ) -> Option<&Schedule> {
        let schedule = self.schedules.find(key, &args.call)?;
        schedule.recount(args, comm);
        Some(schedule)
    }
}

/// Asks the planner for a plan, and binds the plan to links and a reduction kernel.
#[cold]
#[inline(never)]
fn compile(
    args: &CollArgs,
    forced: Option<&(Collective, Choice)>,
    (comm, planner): (&CommInfo, &Planner),
    links: &mut Links,
) -> Result<Schedule, PlanError> {
    let call = &args.call;
    let forced = forced.filter(|forced| forced.0 == call.collective);
    let (choice, plan) = planner.plan(call, forced.map(|forced| &forced.1))?;
    let built_in = call.collective.reduces() && !call.op.is_custom();
    let kernel = built_in.then(|| Kernel::new(call.data_type, call.op)).transpose();
    let kernel = kernel.map_err(|why| PlanError::NoAlgorithm(format!(": {why}")))?;
    links.resources.needs_slow_path = true;
    let groups = RoundGroups::of(comm, planner, &choice);
    let description = planner.chooser.describe(call, &choice);
    let how = (description, choice, groups);
    let for_any_counts = compile_for_any_counts(args, how.clone(), (comm, planner), links);
    Ok(for_any_counts
        .unwrap_or_else(|| Schedule::bind(&plan, (call, args.label), comm, how, kernel, links)))
}

/// A schedule that serves the call whatever its uneven counts, if its algorithm allows one. Only a
/// built-in algorithm is known to treat every count alike.
fn compile_for_any_counts(
    args: &CollArgs,
    how: (CallDescription, Choice, RoundGroups),
    (comm, planner): (&CommInfo, &Planner),
    links: &mut Links,
) -> Option<Schedule> {
    let call = &args.call;
    let has_private_counts = call.collective.is_uneven() && !call.collective.counts_are_shared();
    if !has_private_counts
        || call.in_place
        || planner.chooser.third_party.contains(&how.1.algorithm)
    {
        return None;
    }
    let ones = vec![1; comm.hosts.len()];
    let mut unit =
        call.with_counts(&ones[..call.input_counts().len()], &ones[..call.output_counts().len()]);
    unit.count = 1;
    let plan =
        in_default_float_mode(|| planner.chooser.plan(&how.1, &unit, &planner.target(), comm.rank));
    let plan = plan.ok().filter(moves_whole_blocks)?;
    let mut schedule = Schedule::bind(&plan, (&unit, args.label), comm, how, None, links);
    schedule.allow_recounts().then_some(schedule)
}
