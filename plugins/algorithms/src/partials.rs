//! The type in which the bandwidth-oriented algorithms send partial results.

use oxccl_sdk::{Builder, Call, ReduceOp, Span};

use crate::cost::CallSize;

/// A partial result of a narrow float is sent as f32, so that only the final result is rounded. A
/// minimum or maximum equals one of the inputs, so it can stay narrow.
pub(crate) fn travels_wide(call: &Call<'_>) -> bool {
    !matches!(call.op, ReduceOp::MIN | ReduceOp::MAX)
}

/// The size of a partial result relative to an input. Two ranks exchange only inputs.
pub(crate) fn widening(call: &Call<'_>, size: &CallSize) -> f64 {
    if travels_wide(call) && size.ranks > 2.0 { size.widening } else { 1.0 }
}

/// Allocates scratch for a partial result.
pub(crate) fn scratch(plan: &mut Builder<'_>, len: usize) -> Span {
    if travels_wide(&plan.call()) { plan.wide_scratch(len) } else { plan.scratch(len) }
}
