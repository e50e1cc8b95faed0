//! Makes a program for each new call, and keeps the programs of recent calls.

use oxccl_abi::{Call, Collective};
use oxccl_link::{CommInfo, Links};
use oxccl_reduce::Kernel;
use oxccl_select::{Cached, Choice, PlanCache, PlanError, Planner};

use crate::program::{Op, Program};

impl Cached for Program {
    const WEIGHT_KEPT: usize = 8192;

    fn weight(&self) -> usize {
        self.ops.len()
    }
}

#[derive(Default)]
pub(crate) struct Cache {
    programs: PlanCache<Program>,
    /// The choice for one collective, instead of the chooser's.
    imposed: Option<(Collective, Choice)>,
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
        self.programs.current()
    }

    pub(crate) fn latest_choice(&self) -> Option<&Choice> {
        self.current().map(|program| &program.choice).or(self.trimmed_choice.as_ref())
    }

    /// About how much memory the programs take, with the state of a run of them.
    pub(crate) fn bytes(&self) -> usize {
        self.programs.bytes(2 * size_of::<Op>())
    }

    /// Drops every program.
    pub(crate) fn trim(&mut self) {
        self.trimmed_choice = self.latest_choice().cloned();
        self.programs = PlanCache::default();
    }

    /// Makes `call`'s program the current one.
    #[inline]
    pub(crate) fn select(
        &mut self,
        call: &Call<'_>,
        rank: (&CommInfo, &Planner),
        links: &mut Links,
    ) -> Result<&Program, PlanError> {
        self.programs.select(call, || compile(call, self.imposed.as_ref(), rank, links))
    }
}

#[cold]
#[inline(never)]
fn compile(
    call: &Call<'_>,
    imposed: Option<&(Collective, Choice)>,
    (setup, planner): (&CommInfo, &Planner),
    links: &mut Links,
) -> Result<Program, PlanError> {
    let imposed = imposed.filter(|imposed| imposed.0 == call.collective);
    let (choice, plan) = planner.plan(call, imposed.map(|imposed| &imposed.1))?;
    let built_in = call.collective.reduces() && !call.op.is_custom();
    let kernel = built_in.then(|| Kernel::new(call.data_type, call.op)).transpose();
    let kernel = kernel.map_err(|why| PlanError::Unserved(format!(": {why}")))?;
    links.resources.needs_slow_path = true;
    Ok(Program::bind(&plan, call, setup, choice, kernel, links))
}
