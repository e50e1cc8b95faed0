//! How partial results travel in the algorithms that are about bandwidth and keep no order.

use oxccl_sdk::{Builder, Call, ReduceOp, Span};

use crate::cost::Size;

/// A partial result of a narrow float travels as f32, so that only the final result is rounded. A
/// minimum or maximum is one of the inputs, and loses nothing by staying narrow.
fn travels_wide(call: &Call<'_>) -> bool {
    !matches!(call.op, ReduceOp::MIN | ReduceOp::MAX)
}

/// How many times larger than an input a partial result is. Two ranks send each other only inputs.
pub(crate) fn widening(call: &Call<'_>, size: &Size) -> f64 {
    if travels_wide(call) && size.ranks > 2.0 { size.widening } else { 1.0 }
}

/// New scratch for a partial result.
pub(crate) fn scratch(plan: &mut Builder<'_>, len: usize) -> Span {
    if travels_wide(&plan.call()) { plan.wide_scratch(len) } else { plan.scratch(len) }
}
