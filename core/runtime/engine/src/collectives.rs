//! A communicator's collectives, which run one at a time in the order that they were submitted.

use std::{collections::VecDeque, sync::Arc};

use oxccl_abi::Collective;
use oxccl_link::{CommInfo, LinkError, Links};
use oxccl_select::{CallKey, Choice, PlanError, Planner};

use crate::{
    CollArgs,
    cache::ScheduleCache,
    call_ranges::CallRanges,
    counters::CallCounts,
    execution::{Execution, ShortStop, StepError},
    flight_recorder::FlightRecorder,
    history::{History, HistoryWriter},
    schedule::Schedule,
};

/// Why the collectives cannot continue.
#[derive(Debug)]
pub(crate) enum CollError {
    Step(StepError),
    /// No plan could be made for the call.
    Unplanned(CollArgs, PlanError),
    /// The call's scratch could not be allocated.
    Unstarted(LinkError),
}

/// How far [`Collectives::run_short`] got.
pub(crate) enum ShortRun {
    Declined,
    /// The call is under way, unless it has met this error.
    Started(Option<Box<CollError>>),
    Done,
}

/// Records that a call has begun, for the peers that ask and for the rank's totals.
#[inline(always)]
fn record(
    schedule: &Schedule,
    sequence: u64,
    (writer, history): (&mut HistoryWriter, &History),
    counts: &CallCounts,
    links: &mut Links,
) {
    if writer.record(history, sequence, &schedule.description, schedule.description_hash) {
        links.resources.needs_slow_path = true;
    }
    let [input, output] = schedule.buffer_bytes;
    counts.add_collective(schedule.description.collective(), input.max(output) as u64);
    links.resources.progress_count += 1;
}

pub(crate) struct Collectives {
    /// Calls that were submitted while another was running. Any other call goes straight to
    /// `execution`.
    waiting: VecDeque<CollArgs>,
    pub(crate) planner: Planner,
    cache: ScheduleCache,
    execution: Execution,
    ranges: CallRanges,
    pub(crate) history_writer: HistoryWriter,
    counts: Arc<CallCounts>,
    submitted: u64,
    completed: u64,
}

impl Collectives {
    pub(crate) fn new(planner: Planner, recorder: &FlightRecorder) -> Self {
        Self {
            planner,
            waiting: VecDeque::new(),
            cache: ScheduleCache::default(),
            execution: Execution::new(),
            ranges: CallRanges::default(),
            history_writer: HistoryWriter::new(&recorder.history),
            counts: recorder.calls.clone(),
            submitted: 0,
            completed: 0,
        }
    }

    /// Makes the first call follow call number `initial_count`.
    pub(crate) fn count_from(&mut self, initial_count: u64) {
        self.submitted = initial_count;
        self.completed = initial_count;
        self.execution.sequence = initial_count;
    }

    /// Queues a call, and returns its number.
    #[inline(always)]
    pub(crate) fn submit(&mut self, args: &CollArgs) -> u64 {
        // Copy straight into the final place, so that the arguments are not first built on the
        // stack.
        let slot = match self.is_busy() {
            true => self.queue(),
            false => &mut self.execution.args,
        };
        *slot = *args;
        self.submitted += 1;
        self.submitted
    }

    /// Appends a slot to the waiting calls.
    #[inline(never)]
    fn queue(&mut self) -> &mut CollArgs {
        // With this much room, timing seldom decides whether a call allocates.
        self.waiting.reserve(if self.waiting.capacity() == 0 { 16 } else { 0 });
        self.waiting.push_back_mut(CollArgs::barrier())
    }

    /// About how much memory [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.cache.bytes()
            + self.history_writer.spare_bytes()
            + self.execution.scratch_bytes()
            + self.waiting.capacity() * size_of::<CollArgs>()
    }

    /// Frees the schedules, the scratch and most of the history. Every call must be over.
    pub(crate) fn trim(&mut self, history: &History) {
        assert!(!self.is_busy());
        self.cache.trim();
        self.history_writer.trim(history);
        self.waiting = VecDeque::new();
        self.execution = Execution::new();
        self.execution.sequence = self.completed;
    }

    /// Ends the registrations of a call that will never complete.
    pub(crate) fn close(&mut self) {
        self.ranges.end();
    }

    #[inline]
    pub(crate) fn submitted(&self) -> u64 {
        self.submitted
    }

    #[inline]
    pub(crate) fn completed(&self) -> u64 {
        self.completed
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.completed < self.submitted
    }

    /// The execution and schedule of the call that is under way.
    pub(crate) fn running(&self) -> Option<(&Execution, &Schedule)> {
        self.latest().filter(|_| self.completed < self.execution.sequence)
    }

    /// The execution and schedule of the latest call, whose counts may be gone once it has an
    /// outcome.
    pub(crate) fn latest(&self) -> Option<(&Execution, &Schedule)> {
        Some((&self.execution, self.cache.current()?))
    }

    pub(crate) fn latest_choice(&self) -> Option<&Choice> {
        self.cache.latest_choice()
    }

    /// Makes later calls use `choice`, unless some call is not over.
    pub(crate) fn force_choice(&mut self, choice: Option<(Collective, Choice)>) {
        if !self.is_busy() {
            self.cache = ScheduleCache::with_forced(choice);
        }
    }

    /// Runs a call at once, if it is short and like an earlier call. No call may be under way.
    #[inline(always)]
    pub(crate) fn run_short(
        &mut self,
        (key, args): (CallKey, &CollArgs),
        patience: usize,
        (comm, history): (&CommInfo, &History),
        links: &mut Links,
    ) -> ShortRun {
        let Some(schedule) = self.cache.find(key, args, comm).filter(|schedule| schedule.is_short)
        else {
            return ShortRun::Declined;
        };
        if self.execution.scratch_bytes() < schedule.scratch_bytes {
            return ShortRun::Declined;
        }
        self.submitted += 1;
        record(schedule, self.submitted, (&mut self.history_writer, history), &self.counts, links);
        let Err((step, stop)) = self.execution.run_short(schedule, args, patience, links) else {
            self.completed += 1;
            history.finish(self.completed);
            return ShortRun::Done;
        };

        // Turn the call into an ordinary one that has got as far.
        self.execution.args = *args;
        let started = start(&mut self.execution, &mut self.ranges, schedule, comm, links)
            .map_err(CollError::Unstarted);
        let error =
            started.map(|()| self.execution.skip_steps(schedule, step)).err().or(match stop {
                ShortStop::Blocked => None,
                ShortStop::Failed(error) => Some(CollError::Step(*error)),
            });
        ShortRun::Started(error.map(Box::new))
    }

    /// Starts the next call if none is running, and advances the running call.
    ///
    /// All of a small call's work is inlined here. Each loop that waits for a call inlines
    /// `Engine::poll` instead, so that a poll is one function call.
    #[inline(never)]
    pub(crate) fn poll(
        &mut self,
        comm: &CommInfo,
        history: &History,
        links: &mut Links,
    ) -> Result<(), Box<CollError>> {
        let schedule = if self.completed < self.execution.sequence {
            self.cache.current().expect("a running call has a schedule")
        } else {
            // Start the next call: find its schedule, and record it for peers that ask. A call that
            // is not in `waiting` was put straight into `execution.args` by `submit`.
            if self.waiting.len() as u64 == self.submitted - self.completed {
                let Some(args) = self.waiting.pop_front() else { return Ok(()) };
                self.execution.args = args;
            }
            let schedule = self.cache.select(&self.execution.args, (comm, &self.planner), links);
            let schedule =
                schedule.map_err(|why| CollError::Unplanned(self.execution.args, why))?;
            start(&mut self.execution, &mut self.ranges, schedule, comm, links)
                .map_err(CollError::Unstarted)?;
            let sequence = self.execution.sequence;
            record(schedule, sequence, (&mut self.history_writer, history), &self.counts, links);
            schedule
        };
        self.execution.poll(schedule, links).map_err(CollError::Step)?;
        if self.execution.is_complete() {
            self.execution.finish(schedule, links);
            self.ranges.end();
            self.completed += 1;
            history.finish(self.completed);
        }
        Ok(())
    }
}

/// Begins the call in `execution.args`, and prepares its links.
#[inline(always)]
fn start(
    execution: &mut Execution,
    ranges: &mut CallRanges,
    schedule: &Schedule,
    comm: &CommInfo,
    links: &mut Links,
) -> Result<(), LinkError> {
    execution.start(schedule, links)?;
    // SAFETY: a call's buffers are valid until it completes or the engine stops, and both end the
    // ranges.
    unsafe { ranges.begin(&execution.args, schedule, comm, links) };
    links.replenish_pool();
    Ok(())
}
