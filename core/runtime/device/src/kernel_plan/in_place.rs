//! Finds the sends of a plan that a peer may read in the sender's own buffer.
//!
//! The peer reads such a message some time after the send, and the sender waits for that only as
//! its kernel plan ends. So nothing may overwrite the data before the peer has read it.

use oxccl_abi::{Action, Call, Place, Plan, Step};
use oxccl_plan::Layout;

use super::PlanContext;
use crate::buffer_config::PACKET_BYTES;

/// Whether the step at `index` is such a send.
pub(super) fn is_allowed(
    plan: &Plan,
    index: usize,
    call: &Call<'_>,
    layout: &Layout,
    context: PlanContext,
) -> bool {
    let send = &plan.steps[index];
    let source = send.inputs[0];
    let is_large = send.count.min(plan.chunk) * call.element_size > PACKET_BYTES;
    let is_in_buffer = matches!(source.place, Place::INPUT | Place::OUTPUT);
    let (Some(peer), Some(sent), true) = (
        send.output.peer(),
        layout.extent(source, send.count, plan.chunk),
        is_large && is_in_buffer,
    ) else {
        return false;
    };
    let written = |step: &Step| layout.extent(step.output, step.count, plan.chunk);
    // A step that overwrites the data depends on the send, so it comes later in the list.
    let mut later = plan.steps[index + 1..].iter();
    let Some(writer) = later.find(|step| written(step).is_some_and(|it| it.overlaps(&sent))) else {
        return true;
    };
    // An in-place all-reduce sends a part to a peer, and gets the reduced part back in its place.
    // In oxccl's own algorithms such an answer is sent only after the part has been read, which a
    // test proves. No check proves that of another plugin's plans.
    context.is_built_in
        && call.collective == oxccl_abi::Collective::ALL_REDUCE
        && writer.action == Action::COPY
        && writer.inputs[0].peer() == Some(peer)
        && written(writer) == Some(sent)
}
