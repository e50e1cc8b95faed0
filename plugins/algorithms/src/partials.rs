//! How partial results travel in the algorithms that are about bandwidth and keep no order.

use oxccl_sdk::{Builder, Call, ReduceOp, Span};

use crate::cost::Size;

/// Narrow partial results halve the bytes of an f16 or bf16 sum, but fp8 has too few bits for
/// that, and the sum inside an average could overflow.
fn travels_wide(call: &Call<'_>) -> bool {
    let selects = matches!(call.op, ReduceOp::MIN | ReduceOp::MAX);
    !selects && (call.op == ReduceOp::AVERAGE || call.element_size == 1)
}

/// How many times larger than an input a partial result is.
pub(crate) fn widening(call: &Call<'_>, size: &Size) -> f64 {
    if travels_wide(call) { size.widening } else { 1.0 }
}

/// New scratch for a partial result.
pub(crate) fn scratch(plan: &mut Builder<'_>, len: usize) -> Span {
    if travels_wide(&plan.call()) { plan.wide_scratch(len) } else { plan.scratch(len) }
}
