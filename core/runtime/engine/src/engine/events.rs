//! How an engine handles control events from its peers, and errors of its own calls.

use std::fmt::Display;

use oxccl_link::{Exhausted, LinkClass, LinkError};
use oxccl_select::{CallDescription, element_name};

use super::Engine;
use crate::{
    CommError, Envelope, ErrorKind,
    collectives::CollError,
    control::{EngineEvent, QueuedEvent},
    execution::StepError,
    messages::EngineMsg,
    tagged::TransferMismatch,
};

impl Engine {
    #[cold]
    pub(super) fn handle_events(&mut self) {
        self.context.links.resources.progress_count += 1;
        for event in self.control.queue.take() {
            match event {
                _ if self.failure.is_some() => {}
                QueuedEvent::Message(from, message) => self.handle_message(from, message),
                QueuedEvent::Malformed(from) => {
                    self.link_failed(from, LinkError::bad_control_message())
                }
                QueuedEvent::Other(EngineEvent::Failed(failure)) => {
                    self.control.recorder.note_announced();
                    self.stop(self.sanitized(failure));
                }
                QueuedEvent::Gone(rank, Some(how)) if rank == self.context.comm.rank => {
                    let me = self.context.oob.name(rank);
                    let text = format!("the other ranks have declared {me} dead: {how}");
                    self.stop(CommError { kind: ErrorKind::LeftOut, rank, text });
                }
                QueuedEvent::Gone(rank, death) => {
                    self.watchdog.note_gone(rank, death);
                    self.cancel_switch(rank);
                }
                QueuedEvent::Other(EngineEvent::Asked { from, call }) => {
                    self.status_waiters.insert(from, call);
                    self.context.links.resources.needs_slow_path = true;
                }
                QueuedEvent::Other(EngineEvent::ReleaseLinks) => self.release_private_links(),
                QueuedEvent::Other(EngineEvent::Trim) => self.trim(),
            }
        }
    }

    fn handle_message(&mut self, from: usize, message: EngineMsg) {
        match message {
            EngineMsg::Closing(theirs) => {
                // The peer is waiting to hear that its frames arrived, so receive them now.
                let drained =
                    self.tagged.drain(from, &mut self.context.links).map_err(|error| (from, error));
                let serviced = drained.and_then(|()| self.context.links.service());
                let ack = EngineMsg::ClosingAck(self.context.links.class_counts(from));
                self.context.send(from, &ack);
                self.watchdog.note_closing(from, theirs);
                self.context.links.acknowledge(from, theirs);
                if let Err((peer, error)) = serviced {
                    self.link_failed(peer, error);
                }
            }
            EngineMsg::ClosingAck(theirs) => self.context.links.acknowledge(from, theirs),
            EngineMsg::RankStatus(status) => {
                let number = status.asked;
                let call = status.call;
                self.watchdog.note_status(from, *status, &self.context);
                self.compare(from, number, call);
            }
            EngineMsg::NeverMade(failure) => self.fail(self.never_made(from, failure)),
            EngineMsg::StatusQuery(message) => {
                self.watchdog.note_status_query(from, message, &self.context)
            }
            EngineMsg::SwitchMsg(switch) => {
                if let Err(error) = self.handle_switch(from, switch) {
                    self.link_failed(from, error);
                }
            }
            EngineMsg::MismatchDecision(failure) => self.fail(self.sanitized(failure)),
            EngineMsg::LastCalls(calls) => self.watchdog.note_last_calls(from, calls),
            EngineMsg::Connect(message) if self.has_private_links_to(from) => {
                if let Err(error) = self.connector.on_message(&mut self.context, from, message) {
                    self.link_failed(from, error);
                }
            }
            // This rank has no private links to the peer, so there is nothing to connect.
            EngineMsg::Connect(_) => {}
            // `ControlEndpoint::deliver` has handled these.
            EngineMsg::StatusRequest { .. }
            | EngineMsg::MismatchReport(_)
            | EngineMsg::Failed(_) => {}
        }
    }

    /// The error for a `rank` that will never make this communicator. Either the parent has had
    /// this `failure`, or the rank has destroyed the parent.
    fn never_made(&self, rank: usize, failure: Option<CommError>) -> CommError {
        let kind = failure.as_ref().map_or(ErrorKind::PeerGone, |failure| failure.kind);
        let why = failure.map_or(
            "it has dropped the communicator that this one is made from. Every rank must make the \
             same communicators"
                .into(),
            |failure| format!("the communicator that this one is made from has failed: {failure}"),
        );
        let name = self.context.oob.name(rank);
        CommError {
            kind,
            rank,
            text: format!("{name} will never make this communicator, since {why}"),
        }
    }

    /// The ranks from which a message with this tag has arrived and waits for a receive. If there
    /// are none and a rank is dead, that death is the error, though the communicator continues.
    pub fn senders(&mut self, tag: u64) -> Result<Vec<usize>, CommError> {
        if self.is_healthy() {
            self.connector.add_shm_links(&mut self.context.links, LinkClass::Tagged);
            self.context.links.add_unread(LinkClass::Tagged);
            self.run_slow_path();
        }
        if self.is_healthy() {
            match self.tagged.senders(tag, &mut self.context.links) {
                Ok(senders) if !senders.is_empty() => return Ok(senders),
                Ok(_) => self.watchdog.death(&*self.context.oob).map_or(Ok(()), Err)?,
                Err((peer, error)) => self.link_failed(peer, error),
            }
        }
        self.report_failure().map_or(Ok(Vec::new()), Err)
    }

    /// A peer's error, with its rank clamped to this communicator's ranks.
    fn sanitized(&self, failure: CommError) -> CommError {
        CommError { rank: failure.rank.min(self.context.comm.hosts.len() - 1), ..failure }
    }

    #[cold]
    pub(super) fn handle_coll_error(&mut self, error: CollError) {
        let rank = self.context.comm.rank;
        let me = self.context.oob.name(self.context.comm.rank);
        match error {
            CollError::Unplanned(args, why) => {
                let call = CallDescription::of(&args.call).labelled(args.label);
                let text = format!("{me} cannot run {call}: {why}");
                self.fail(CommError { kind: ErrorKind::Plugin, rank, text });
            }
            CollError::Unstarted(error) => self.link_failed(rank, error),
            CollError::Step(StepError::Panicked) => self.abort("panicked in its operator"),
            CollError::Step(StepError::Link(link, error)) => {
                self.link_failed(self.context.links.entries[link].peer, error)
            }
            CollError::Step(StepError::WrongChunk { link, sent, room }) => {
                self.wrong_chunk(self.context.links.entries[link].peer, sent, room)
            }
            CollError::Step(StepError::WrongFrame { link, match_info, expected }) => {
                self.query_frame(self.context.links.entries[link].peer, match_info, expected);
            }
        }
    }

    /// Fails every call, here and on the other ranks, because this rank has met a system limit.
    #[cold]
    pub fn fail_exhausted(&mut self, why: &Exhausted) {
        self.fail_own(ErrorKind::Exhausted, why);
    }

    /// Fails every call, here and on the other ranks, with this rank at fault. `why` completes a
    /// sentence that starts with this rank's name.
    pub fn fail_own(&mut self, kind: ErrorKind, why: &dyn Display) {
        let rank = self.context.comm.rank;
        let text = format!("{} {why}", self.context.oob.name(rank));
        self.fail(CommError { kind, rank, text });
    }

    /// The error of a send and a receive that did not match. The communicator continues.
    pub(super) fn mismatch_error(&self, mismatch: &TransferMismatch) -> CommError {
        let mut sender = self.context.comm.rank;
        let mut receiver = mismatch.peer;
        if !mismatch.sends {
            std::mem::swap(&mut sender, &mut receiver);
        }
        let contents = |envelope: Envelope| {
            let (data_type, size) = envelope.element();
            format!("{} bytes of {}", envelope.bytes, element_name(data_type, size))
        };
        let other_tag = match mismatch.expected.tag() {
            tag if tag == mismatch.sent.tag() => String::new(),
            tag => format!(" with tag {tag}"),
        };
        let text = format!(
            "with tag {}, {} sent {}, and {} expected {}{other_tag}; the message was dropped",
            mismatch.sent.tag(),
            self.context.oob.name(sender),
            contents(mismatch.sent),
            self.context.oob.name(receiver),
            contents(mismatch.expected)
        );
        CommError { kind: ErrorKind::Mismatch, rank: mismatch.peer, text }
    }
}
