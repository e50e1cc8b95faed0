//! A plan, in the form in which a device runs it.

use std::{collections::BTreeMap, sync::Arc};

use oxccl_abi::{Call, CallInfo, Plan};
use oxccl_select::{CachedPlan, CallDescription};

use crate::{
    batch_schedule::BatchSchedule,
    buffer_config::BufferConfig,
    call_table::CallRecord,
    fifo::{Fifo, FifoKey},
    kernel_plan::{KernelSchedule, PlanContext},
    messages::PlanMessages,
    profiling::WorkInfo,
};

/// Everything that a call needs except its buffers.
pub(crate) struct DeviceSchedule {
    pub(crate) algorithm: String,
    pub(crate) record: Arc<CallRecord>,
    pub(crate) info: Arc<WorkInfo>,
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
        (call, description): (&Call<'_>, CallDescription),
        context: PlanContext,
        info: CallInfo<'_>,
        buffers: &BufferConfig,
        fifos: &BTreeMap<FifoKey, Fifo>,
    ) -> Result<Self, String> {
        let algorithm = String::from(info.algorithm);
        let messages = PlanMessages::new(&plan, call, description.signature(), fifos);
        let proxy_work = messages.proxy_work(&plan, call);
        let form = if buffers.runs_kernel_plans {
            let kernel_plan =
                KernelSchedule::new(&plan, call, context, &messages, buffers.scratch_bytes);
            ScheduleForm::KernelPlan(kernel_plan.ok_or_else(|| too_much_scratch(&algorithm))?)
        } else {
            ScheduleForm::Batch(BatchSchedule::new(plan, call, context.size, messages))
        };
        let record = Arc::new(CallRecord { description: Some(description), proxy_work });
        let CallInfo { collective, data_type, op, protocol, root, count, bytes, .. } = info;
        let unnamed = CallInfo {
            collective,
            data_type,
            op,
            protocol,
            root,
            count,
            bytes,
            algorithm: "".into(),
        };
        let info = Arc::new(WorkInfo::Collective(unnamed, algorithm.clone()));
        Ok(Self { algorithm, record, info, form })
    }
}

pub(crate) fn too_much_scratch(algorithm: &str) -> String {
    format!("algorithm {algorithm} needs too much scratch")
}
