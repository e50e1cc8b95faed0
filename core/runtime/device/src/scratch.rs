//! How one round of a plan uses a device's scratch.

use oxccl_abi::{Call, Operand, Plan};

/// Every round uses the same scratch, because steps that share any run at the same time. It has the
/// plan's narrow scratch, then its wide scratch, and then spare room for the executor.
#[derive(Clone, Copy)]
pub(crate) struct ScratchLayout {
    element_size: usize,
    wide_at: usize,
    pub(crate) spare_at: usize,
}

impl ScratchLayout {
    pub(crate) fn new(plan: &Plan, call: &Call<'_>) -> Self {
        let element_size = call.element_size;
        let wide_at = (plan.scratch * element_size).next_multiple_of(256);
        let spare_at = (wide_at + plan.wide_scratch * size_of::<f32>()).next_multiple_of(256);
        Self { element_size, wide_at, spare_at }
    }

    /// Where an operand in scratch starts.
    pub(crate) fn offset(&self, operand: &Operand) -> u64 {
        let start = if operand.wide { self.wide_at } else { 0 };
        (start + operand.at * operand.width(self.element_size)) as u64
    }
}
