//! How an engine takes news: of its peers, and of things gone wrong.

use oxccl_link::{Exhausted, LinkClass, LinkError};
use oxccl_select::{Description, element_name};

use super::Engine;
use crate::{
    Envelope, ErrorKind, Failure,
    collectives::Halt,
    letter::Letter,
    mail::{Event, Prompt},
    run::Stop,
    tagged::Clash,
};

impl Engine {
    #[cold]
    pub(super) fn read_news(&mut self) {
        self.context.links.resources.progress_count += 1;
        for event in self.mailbox.queue.take() {
            match event {
                _ if self.failure.is_some() => {}
                Event::Message(from, letter) => self.read_letter(from, letter),
                Event::Malformed(from) => self.fault(from, LinkError::bad_control_message()),
                Event::Other(Prompt::Failed(failure)) => {
                    self.mailbox.diary.note_announced();
                    self.stop(self.checked(failure));
                }
                Event::Gone(rank, Some(how)) if rank == self.context.comm.rank => {
                    let me = self.context.oob.name(rank);
                    let text = format!("the other ranks have given {me} up for dead: {how}");
                    self.stop(Failure { kind: ErrorKind::LeftOut, rank, text });
                }
                Event::Gone(rank, death) => {
                    self.watch.note_gone(rank, death);
                    self.cancel_switch(rank);
                }
                Event::Other(Prompt::Asked { from, call }) => {
                    self.askers.insert(from, call);
                    self.context.links.resources.needs_slow_path = true;
                }
                Event::Other(Prompt::ReleaseLinks) => self.release_private_links(),
                Event::Other(Prompt::Trim) => self.trim(),
            }
        }
    }

    fn read_letter(&mut self, from: usize, letter: Letter) {
        match letter {
            Letter::Closing(theirs) => {
                // Polling takes in whatever the peer is waiting to hear has arrived.
                let drained =
                    self.tagged.drain(from, &mut self.context.links).map_err(|fault| (from, fault));
                let serviced = drained.and_then(|()| self.context.links.service());
                let receipt = Letter::Receipt(self.context.links.class_counts(from));
                self.context.send(from, &receipt);
                self.watch.note_closing(from, theirs);
                self.context.links.acknowledge(from, theirs);
                if let Err((peer, fault)) = serviced {
                    self.fault(peer, fault);
                }
            }
            Letter::Receipt(theirs) => self.context.links.acknowledge(from, theirs),
            Letter::Account(account) => {
                let (number, call) = (account.asked, account.call);
                self.watch.note_account(from, *account, &self.context);
                self.compare(from, number, call);
            }
            Letter::NeverMade(failure) => self.fail(self.never_made(from, failure)),
            Letter::RollCall(message) => self.watch.note_roll_call(from, message, &self.context),
            Letter::Switch(switch) => {
                if let Err(fault) = self.read_switch(from, switch) {
                    self.fault(from, fault);
                }
            }
            Letter::Ruling(failure) => self.fail(self.checked(failure)),
            Letter::LastCalls(calls) => self.watch.note_last_calls(from, calls),
            Letter::Connect(letter) if self.has_private_links_to(from) => {
                if let Err(fault) = self.connector.on_message(&mut self.context, from, letter) {
                    self.fault(from, fault);
                }
            }
            // The mailbox has dealt with the others.
            Letter::Connect(_) | Letter::Ask { .. } | Letter::Accusation(_) | Letter::Failed(_) => {
            }
        }
    }

    /// The error for a `rank` that will never make this communicator, because the parent has had
    /// this `failure` or, with none, because the rank has destroyed the parent.
    fn never_made(&self, rank: usize, failure: Option<Failure>) -> Failure {
        let kind = failure.as_ref().map_or(ErrorKind::PeerGone, |failure| failure.kind);
        let why = failure.map_or(
            "it has dropped the communicator that this one is made from. Every rank must make the \
             same communicators"
                .into(),
            |failure| format!("the communicator that this one is made from has failed: {failure}"),
        );
        let name = self.context.oob.name(rank);
        Failure {
            kind,
            rank,
            text: format!("{name} will never make this communicator, since {why}"),
        }
    }

    /// The ranks from which a message with this tag has come, and waits for a receive. If there
    /// are none and a rank is dead, that is the error, though the communicator carries on.
    pub fn senders(&mut self, tag: u64) -> Result<Vec<usize>, Failure> {
        if self.is_sound() {
            self.connector.add_shm_links(&mut self.context.links, LinkClass::Tagged);
            self.context.links.add_unread(LinkClass::Tagged);
            self.do_upkeep();
        }
        if self.is_sound() {
            match self.tagged.senders(tag, &mut self.context.links) {
                Ok(senders) if !senders.is_empty() => return Ok(senders),
                Ok(_) => self.watch.death(&*self.context.oob).map_or(Ok(()), Err)?,
                Err((peer, fault)) => self.fault(peer, fault),
            }
        }
        self.report_failure().map_or(Ok(Vec::new()), Err)
    }

    /// A peer's word on why the communicator fails, with a rank that is one of this one's.
    fn checked(&self, failure: Failure) -> Failure {
        Failure { rank: failure.rank.min(self.context.comm.hosts.len() - 1), ..failure }
    }

    #[cold]
    pub(super) fn halt(&mut self, halt: Halt) {
        let (rank, me) = (self.context.comm.rank, self.context.oob.name(self.context.comm.rank));
        match halt {
            Halt::Unplanned(job, why) => {
                let text = format!("{me} cannot run {}: {why}", Description::of(&job.call));
                self.fail(Failure { kind: ErrorKind::Plugin, rank, text });
            }
            Halt::Unstarted(fault) => self.fault(rank, fault),
            Halt::Run(Stop::Panicked) => self.abort("panicked in its operator"),
            Halt::Run(Stop::Link(link, fault)) => {
                self.fault(self.context.links.entries[link].peer, fault)
            }
            Halt::Run(Stop::Foreign { link, label, expected }) => {
                self.query_frame(self.context.links.entries[link].peer, label, expected);
            }
        }
    }

    /// Fails every call, here and on the other ranks, because this rank has met a limit.
    #[cold]
    pub fn exhaust(&mut self, why: &Exhausted) {
        let rank = self.context.comm.rank;
        let text = format!("{} {why}", self.context.oob.name(rank));
        self.fail(Failure { kind: ErrorKind::Exhausted, rank, text });
    }

    /// The error of a send and receive that did not fit. The communicator carries on.
    pub(super) fn clash(&self, clash: &Clash) -> Failure {
        let (mut sender, mut receiver) = (self.context.comm.rank, clash.peer);
        if !clash.sends {
            std::mem::swap(&mut sender, &mut receiver);
        }
        let contents = |envelope: Envelope| {
            let (data_type, size) = envelope.element();
            format!("{} bytes of {}", envelope.bytes, element_name(data_type, size))
        };
        let other_tag = match clash.expected.tag() {
            tag if tag == clash.sent.tag() => String::new(),
            tag => format!(" with tag {tag}"),
        };
        let text = format!(
            "with tag {}, {} sent {}, and {} expected {}{other_tag}; the message was dropped",
            clash.sent.tag(),
            self.context.oob.name(sender),
            contents(clash.sent),
            self.context.oob.name(receiver),
            contents(clash.expected)
        );
        Failure { kind: ErrorKind::Mismatch, rank: clash.peer, text }
    }
}
