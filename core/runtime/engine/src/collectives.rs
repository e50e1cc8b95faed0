//! A communicator's collectives, which run one at a time in the order that they were submitted.

use std::collections::VecDeque;

use oxccl_abi::Collective;
use oxccl_link::{CommInfo, LinkError, Links};
use oxccl_select::{Choice, PlanError, Planner};

use crate::{
    Job,
    cache::Cache,
    history::{History, Recorder},
    program::Program,
    run::{Run, Stop},
};

/// Why the collectives cannot go on.
#[derive(Debug)]
pub(crate) enum Halt {
    Run(Stop),
    /// The call got no program, for this reason.
    Unplanned(Job, PlanError),
    /// The call got no scratch.
    Unstarted(LinkError),
}

pub(crate) struct Collectives {
    /// Jobs that came while another was not complete. Any other goes straight to the run.
    waiting: VecDeque<Job>,
    pub(crate) planner: Planner,
    cache: Cache,
    run: Run,
    pub(crate) recorder: Recorder,
    submitted: u64,
    completed: u64,
}

impl Collectives {
    pub(crate) fn new(planner: Planner, history: &History) -> Self {
        Self {
            planner,
            waiting: VecDeque::new(),
            cache: Cache::default(),
            run: Run::new(),
            recorder: Recorder::new(history),
            submitted: 0,
            completed: 0,
        }
    }

    /// Has the first call follow call number `origin`.
    pub(crate) fn count_from(&mut self, origin: u64) {
        (self.submitted, self.completed, self.run.sequence) = (origin, origin, origin);
    }

    /// Queues a job, and returns its number.
    #[inline(always)]
    pub(crate) fn submit(&mut self, job: &Job) -> u64 {
        // No call takes the job itself, so it is built in its place and not first on the stack.
        let place = match self.is_busy() {
            true => self.queue(),
            false => &mut self.run.job,
        };
        *place = *job;
        self.submitted += 1;
        self.submitted
    }

    /// A place behind the jobs that are waiting.
    #[inline(never)]
    fn queue(&mut self) -> &mut Job {
        // With this much room, timing seldom decides whether a call allocates.
        self.waiting.reserve(if self.waiting.capacity() == 0 { 16 } else { 0 });
        self.waiting.push_back_mut(Job::barrier())
    }

    /// About how much memory [`Self::trim`] would free.
    pub(crate) fn spare_bytes(&self) -> usize {
        self.cache.bytes()
            + self.recorder.spare_bytes()
            + self.run.scratch_bytes()
            + self.waiting.capacity() * size_of::<Job>()
    }

    /// Frees the programs, the scratch and most of the history. Every call must be over.
    pub(crate) fn trim(&mut self, history: &History) {
        assert!(!self.is_busy());
        self.cache.trim();
        self.recorder.trim(history);
        self.waiting = VecDeque::new();
        self.run = Run::new();
        self.run.sequence = self.completed;
    }

    #[inline]
    pub(crate) fn completed(&self) -> u64 {
        self.completed
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.completed < self.submitted
    }

    /// The run and program of the call that is under way.
    pub(crate) fn running(&self) -> Option<(&Run, &Program)> {
        self.latest().filter(|_| self.completed < self.run.sequence)
    }

    /// The run and program of the latest call, whose counts may be gone once it has an outcome.
    pub(crate) fn latest(&self) -> Option<(&Run, &Program)> {
        Some((&self.run, self.cache.current()?))
    }

    pub(crate) fn latest_choice(&self) -> Option<&Choice> {
        self.cache.latest_choice()
    }

    /// Makes later calls use `choice`, unless some call is not over.
    pub(crate) fn impose(&mut self, choice: Option<(Collective, Choice)>) {
        if !self.is_busy() {
            self.cache = Cache::imposing(choice);
        }
    }

    /// All of a small call's work is inlined here. Each loop that waits for a call inlines
    /// `Engine::poll` instead, so that a poll is one function call.
    #[inline(never)]
    pub(crate) fn poll(
        &mut self,
        setup: &CommInfo,
        history: &History,
        links: &mut Links,
    ) -> Result<(), Box<Halt>> {
        let program = if self.completed < self.run.sequence {
            self.cache.current().expect("a running call has a program")
        } else {
            if self.waiting.len() as u64 == self.submitted - self.completed {
                let Some(job) = self.waiting.pop_front() else { return Ok(()) };
                self.run.job = job;
            }
            let program = self.cache.select(&self.run.job.call, (setup, &self.planner), links);
            let program = program.map_err(|why| Halt::Unplanned(self.run.job, why))?;
            self.run.start(program).map_err(Halt::Unstarted)?;
            if self.recorder.record(
                history,
                self.run.sequence,
                &program.description,
                program.signature,
            ) {
                links.resources.needs_slow_path = true;
            }
            links.replenish_pool();
            links.resources.progress_count += 1;
            program
        };
        self.run.poll(program, links).map_err(Halt::Run)?;
        if self.run.is_complete() {
            self.completed += 1;
            history.finish(self.completed);
        }
        Ok(())
    }
}
