//! A plan, in the form in which a device runs it.

use std::{collections::BTreeMap, sync::Arc};

use oxccl_abi::{Call, Plan};
use oxccl_select::{CachedPlan, CallDescription};

use crate::{
    batch_schedule::BatchSchedule,
    buffer_config::BufferConfig,
    call_table::CallRecord,
    fifo::{Fifo, FifoKey},
    kernel_plan::{KernelSchedule, PlanContext},
    messages::PlanMessages,
};

/// Everything that a call needs except its buffers.
pub(crate) struct DeviceSchedule {
    pub(crate) algorithm: String,
    pub(crate) record: Arc<CallRecord>,
    pub(crate) form: ScheduleForm,
}

pub(crate) enum ScheduleForm {
    KernelPlan(KernelSchedule),
    /// For a queue that does not run kernel plans.
    Batch(BatchSchedule),
}

impl CachedPlan for DeviceSchedule {
    const MAX_WEIGHT: usize = 1 << 18;

    fn weight(&self) -> usize {
        let proxied: usize = self.record.proxy_work.iter().map(|work| work.messages.len()).sum();
        proxied
            + match &self.form {
                ScheduleForm::KernelPlan(kernel_plan) => kernel_plan.weight(),
                ScheduleForm::Batch(batch) => batch.weight(),
            }
    }
}

impl DeviceSchedule {
    /// Schedules a valid plan, unless it needs too much scratch. `fifos` must have all of its
    /// [keys](crate::messages::fifo_keys).
    pub(crate) fn new(
        plan: Plan,
        call: &Call<'_>,
        context: PlanContext,
        algorithm: String,
        buffers: &BufferConfig,
        fifos: &BTreeMap<FifoKey, Fifo>,
    ) -> Result<Self, String> {
        let messages = PlanMessages::new(&plan, call, fifos);
        let proxy_work = messages.proxy_work(&plan, call);
        let form = if buffers.runs_kernel_plans {
            let kernel_plan =
                KernelSchedule::new(&plan, call, context, &messages, buffers.scratch_bytes);
            ScheduleForm::KernelPlan(kernel_plan.ok_or_else(|| too_much_scratch(&algorithm))?)
        } else {
            ScheduleForm::Batch(BatchSchedule::new(plan, call, context.size, messages))
        };
        let description = Some(CallDescription::of(call));
        Ok(Self { algorithm, record: Arc::new(CallRecord { description, proxy_work }), form })
    }
}

pub(crate) fn too_much_scratch(algorithm: &str) -> String {
    format!("algorithm {algorithm} needs too much scratch")
}
