//! Gets a rank's plan for a call, whether a host or a device will run it.

use oxccl_abi::{Call, Plan};
use oxccl_plan::{Choice, Target};

use crate::{Setup, description::Description};

impl Setup {
    /// What steers the choice of plan.
    pub fn target(&self) -> Target<'_> {
        let facts = self.parts.chooser.facts(&self.hosts, self.shared_memory, self.crowding);
        Target::new(facts, self.devices.as_deref())
    }

    /// This rank's plan for `call`, by the `imposed` choice or else by the chooser's.
    pub fn plan(
        &self,
        call: &Call<'_>,
        imposed: Option<&Choice>,
    ) -> Result<(Choice, Plan), String> {
        let (chooser, target) = (&self.parts.chooser, self.target());
        let choice = match imposed {
            Some(choice) => choice.clone(),
            None => chooser.choose(call, &target)?,
        };
        let plan = chooser.plan(&choice, call, &target, self.rank)?;
        self.report_choice(call, &choice);
        Ok((choice, plan))
    }

    /// Logs how a call will be run, and warns if that is not what the user asked for, or if an
    /// algorithm was refused.
    fn report_choice(&self, call: &Call<'_>, choice: &Choice) {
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
