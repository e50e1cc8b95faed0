//! Receives an engine's control events, and answers at once those that need no engine.

use std::sync::Arc;

use oxccl_link::{ControlQueue, OobEvent, decode, encode};

use crate::{
    CommError, CommRegistry,
    flight_recorder::{FlightRecorder, RankStatus},
    messages::EngineMsg,
};

pub(crate) type QueuedEvent = oxccl_link::ControlEvent<EngineMsg, EngineEvent>;

/// What an engine must act on, other than a peer's message or departure.
#[derive(Debug)]
pub(crate) enum EngineEvent {
    Failed(CommError),
    /// A rank has asked about a call that had not begun.
    Asked {
        from: usize,
        call: u64,
    },
    /// The rank's budget wants the communicator's private links back.
    ReleaseLinks,
    /// The rank's budget wants the communicator's caches freed.
    Trim,
}

/// The part of an engine that the bootstrap thread can reach: its queue of control events, and its
/// flight recorder.
#[derive(Default)]
pub struct ControlEndpoint {
    pub(crate) queue: ControlQueue<EngineMsg, EngineEvent>,
    pub(crate) recorder: Arc<FlightRecorder>,
}

impl ControlEndpoint {
    /// The endpoint of communicator `id`, which has these `ranks` of the job. Its recorder is added
    /// to `registry`.
    pub fn new(registry: &Arc<CommRegistry>, id: u64, ranks: Arc<[u32]>) -> Self {
        Self { queue: ControlQueue::default(), recorder: registry.add(id, ranks) }
    }

    /// Queues `event` for the engine. A request about this rank's calls is answered at once
    /// instead, whatever the rank is doing, and the bytes returned go back to the sender.
    pub fn deliver(&self, incoming: OobEvent) -> Option<Vec<u8>> {
        let event = match incoming {
            OobEvent::Message { from, bytes } => match decode(&bytes) {
                Some(EngineMsg::StatusRequest { call, .. }) => {
                    // A rank that makes the communicator much later has missed the announcement.
                    if let Some(failure) = self.recorder.announced_failure() {
                        return Some(encode(&EngineMsg::Failed(failure)));
                    }
                    let status = self.recorder.status(call);
                    if status.latest < call {
                        self.notify(EngineEvent::Asked { from, call });
                    }
                    return Some(encode(&EngineMsg::RankStatus(status.into())));
                }
                Some(EngineMsg::MismatchReport(failure)) => {
                    return Some(encode(&EngineMsg::MismatchDecision(
                        self.recorder.decide_mismatch(failure),
                    )));
                }
                Some(EngineMsg::Failed(failure)) => {
                    QueuedEvent::Other(EngineEvent::Failed(failure))
                }
                Some(message) => QueuedEvent::Message(from, message),
                None => QueuedEvent::Malformed(from),
            },
            OobEvent::Announcement(bytes) => {
                QueuedEvent::Other(EngineEvent::Failed(decode(&bytes)?))
            }
            OobEvent::Gone { rank, death } => QueuedEvent::Gone(rank, death),
        };
        self.queue.post(event);
        None
    }

    pub(crate) fn notify(&self, notify: EngineEvent) {
        self.queue.post(QueuedEvent::Other(notify));
    }

    /// As [`ControlQueue::wake_with`].
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.queue.wake_with(waker);
    }
}

impl CommRegistry {
    /// The reply to a message for `communicator` that came before this rank had made it, if the
    /// message is a status request. `has_closed` says whether the rank has destroyed a
    /// communicator.
    pub fn reply_early(
        &self,
        communicator: u64,
        message: &[u8],
        has_closed: &dyn Fn(u64) -> bool,
    ) -> Option<Vec<u8>> {
        let EngineMsg::StatusRequest { call, parent } = decode(message)? else { return None };
        // Check the parent first. A rank that makes the communicator does so before the parent
        // ends, so the later lookup then finds the communicator.
        let failure = parent.and_then(|id| self.find(id)?.known_failure());
        let has_parent_ended = failure.is_some() || parent.is_some_and(has_closed);
        let reply = match self.find(communicator) {
            Some(recorder) => EngineMsg::RankStatus(recorder.status(call).into()),
            None if has_closed(communicator) => return None,
            None if has_parent_ended => EngineMsg::NeverMade(failure),
            None => {
                let status =
                    RankStatus { asked: call, elsewhere: self.any_wait(), ..<_>::default() };
                EngineMsg::RankStatus(status.into())
            }
        };
        Some(encode(&reply))
    }
}

/// Delivers `bytes` as a message and as an announcement, and panics unless a message that was
/// accepted reads back the same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_control_message(bytes: &[u8]) {
    let control = ControlEndpoint::default();
    control.deliver(OobEvent::Message { from: 0, bytes: bytes.into() });
    control.deliver(OobEvent::Announcement(bytes.into()));
    if let Some(again) = decode::<EngineMsg>(bytes).as_ref().map(encode) {
        assert_eq!(decode::<EngineMsg>(&again).as_ref().map(encode).as_ref(), Some(&again));
    }
}

#[cfg(test)]
mod tests;
