//! Chooses an algorithm for each new call, and keeps the programs of recent ones.

use oxccl_abi::{Call, Collective, Plan};
use oxccl_plan::Choice;
use oxccl_reduce::Kernel;

use crate::{
    Setup,
    description::{Description, mix, names},
    link::Links,
    program::{Op, Program},
};

/// The cache keeps at most this many programs, and this many ops and counts among them.
const PROGRAMS_KEPT: usize = 256;
const WEIGHT_KEPT: usize = 8192;

/// Makes a rank's valid plan for a call, in place of the chooser.
pub type Planner = Box<dyn Fn(&Call<'_>, &Setup) -> Result<(Choice, Plan), String> + Send>;

struct Entry {
    /// The call, with its counts held apart.
    call: Call<'static>,
    counts: [Box<[usize]>; 2],
    last_used: u64,
    program: Program,
}

impl Entry {
    #[inline]
    fn is_for(&self, call: &Call<'_>) -> bool {
        names(&self.call) == names(call)
            && (self.call.count, self.call.element_size) == (call.count, call.element_size)
            && self.call.in_place == call.in_place
            && (!call.collective.is_uneven()
                || *self.counts[0] == *call.input_counts()
                    && *self.counts[1] == *call.output_counts())
    }

    fn weight(&self) -> usize {
        self.program.ops.len() + self.counts[0].len() + self.counts[1].len()
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    /// A hash of each entry's call, to search by.
    hashes: Vec<u64>,
    entries: Vec<Entry>,
    /// The entry of the latest call.
    current: usize,
    clock: u64,
    /// The choice for one collective, instead of the chooser's.
    imposed: Option<(Collective, Choice)>,
    pub(crate) planner: Option<Planner>,
    /// The choice for the latest call, if its program has been trimmed away.
    trimmed_choice: Option<Choice>,
}

impl Cache {
    pub(crate) fn imposing(imposed: Option<(Collective, Choice)>) -> Self {
        Self { imposed, ..Self::default() }
    }

    /// The program of the latest call, if there was one.
    #[inline]
    pub(crate) fn current(&self) -> Option<&Program> {
        self.entries.get(self.current).map(|entry| &entry.program)
    }

    pub(crate) fn latest_choice(&self) -> Option<&Choice> {
        self.current().map(|program| &program.choice).or(self.trimmed_choice.as_ref())
    }

    /// About how much memory the programs take, with the state of a run of them.
    pub(crate) fn bytes(&self) -> usize {
        let weight: usize = self.entries.iter().map(Entry::weight).sum();
        self.entries.capacity() * size_of::<Entry>() + weight * 2 * size_of::<Op>()
    }

    /// Drops every program.
    pub(crate) fn trim(&mut self) {
        self.trimmed_choice = self.latest_choice().cloned();
        self.entries = Vec::new();
        self.hashes = Vec::new();
    }

    /// Makes `call`'s program the current one.
    #[inline]
    pub(crate) fn select(
        &mut self,
        call: &Call<'_>,
        setup: &Setup,
        links: &mut Links,
    ) -> Result<&Program, String> {
        if !self.entries.get(self.current).is_some_and(|entry| entry.is_for(call)) {
            self.search(call, setup, links)?;
        }
        Ok(&self.entries[self.current].program)
    }

    fn search(&mut self, call: &Call<'_>, setup: &Setup, links: &mut Links) -> Result<(), String> {
        let hash = mix(names(call), call.count as u64);
        let matches =
            |&index: &usize| self.hashes[index] == hash && self.entries[index].is_for(call);
        self.clock += 1;
        self.current = match (0..self.hashes.len()).find(matches) {
            Some(index) => index,
            None => {
                let program = self.compile(call, setup, links)?;
                let counts = [call.input_counts().into(), call.output_counts().into()];
                let entry =
                    Entry { call: call.with_counts(&[], &[]), counts, last_used: 0, program };
                self.make_room(entry.weight());
                links.commons.needs_upkeep = true;
                // Most communicators make few kinds of call, so the first gets no spare room.
                self.entries.reserve_exact(usize::from(self.entries.is_empty()));
                self.hashes.push(hash);
                self.entries.push(entry);
                self.entries.len() - 1
            }
        };
        self.entries[self.current].last_used = self.clock;
        Ok(())
    }

    fn make_room(&mut self, wanted: usize) {
        let mut weight = wanted + self.entries.iter().map(Entry::weight).sum::<usize>();
        while (weight > WEIGHT_KEPT || self.entries.len() >= PROGRAMS_KEPT)
            && let Some(oldest) = (0..self.entries.len()).min_by_key(|&i| self.entries[i].last_used)
        {
            self.hashes.swap_remove(oldest);
            weight -= self.entries.swap_remove(oldest).weight();
        }
    }

    #[cold]
    #[inline(never)]
    fn compile(
        &self,
        call: &Call<'_>,
        setup: &Setup,
        links: &mut Links,
    ) -> Result<Program, String> {
        let (chooser, facts) = (&setup.parts.chooser, setup.facts());
        let (choice, plan) = if let Some(planner) = &self.planner {
            planner(call, setup)?
        } else {
            let imposed = self.imposed.as_ref().filter(|imposed| imposed.0 == call.collective);
            let choice =
                imposed.map_or_else(|| chooser.choose(call, &facts), |it| Ok(it.1.clone()))?;
            let plan = chooser.plan(&choice, call, &facts, setup.rank)?;
            (choice, plan)
        };
        setup.tell_choice(call, &choice);
        let built_in = call.collective.reduces() && !call.op.is_custom();
        let kernel = built_in.then(|| Kernel::new(call.data_type, call.op)).transpose();
        Ok(Program::bind(&plan, call, setup, choice, kernel.map_err(|e| e.to_string())?, links))
    }
}

impl Setup {
    /// Logs how a call will be run, and warns if that is not what the user asked for, or if an
    /// algorithm was refused.
    pub fn tell_choice(&self, call: &Call<'_>, choice: &Choice) {
        let chooser = &self.parts.chooser;
        for warning in chooser.take_warnings(choice).iter().filter(|_| self.rank == 0) {
            (self.parts.warn)(warning);
        }
        if let Some(why) = choice.fallback.as_ref().filter(|_| self.rank == 0)
            && chooser.is_first_fallback(call.collective)
        {
            (self.parts.warn)(why);
        }
        oxccl_log::info!(
            COLL | TUNING,
            self.rank,
            "{}: algorithm {}, protocol {}, chunks of {} bytes, predicted {:.1} us",
            Description::of(call),
            chooser.name(choice),
            choice.protocol,
            choice.chunk_bytes,
            choice.seconds * 1e6
        );
    }
}
