//! How an engine takes news: of its peers, and of things gone wrong.

use std::time::Instant;

use super::Engine;
use crate::{
    Failure, FailureKind,
    collectives::Halt,
    connect::Context,
    description::{Description, element_name},
    link::{Fault, Lane},
    mail::{Account, Event, Letter, Tally, encode},
    run::Stop,
    tagged::{Clash, Envelope},
    watch::tally,
};

/// A failure that was seen on a link. The peer's own word, or news of its death, would say more,
/// so the engine stands still for a moment before it settles for this.
pub(super) struct Doubt {
    pub(super) failure: Failure,
    pub(super) since: Option<Instant>,
    /// For a frame of the right call: the bytes that its step sends, and those expected.
    sizes: Option<(u64, usize)>,
}

impl Engine {
    #[cold]
    pub(super) fn read_news(&mut self) {
        self.links.commons.moves += 1;
        for event in self.mailbox.take() {
            match event {
                _ if self.failure.is_some() => {}
                Event::Letter(from, letter) => self.read_letter(from, letter),
                Event::Unreadable(from) => self.fault(from, Fault::new("a letter is unreadable")),
                Event::Failed(failure) => self.stop(failure),
                Event::Gone(rank, death) => self.watch.note_gone(rank, death),
            }
        }
    }

    fn read_letter(&mut self, from: usize, letter: Letter) {
        let (setup, courier) = (&self.setup, &*self.courier);
        let mut context = Context { setup, courier, links: &mut self.links };
        match letter {
            Letter::Closing(theirs) => {
                // Polling takes in whatever the peer is waiting to hear has arrived.
                let drained = self.tagged.drain(from, context.links).map_err(|fault| (from, fault));
                let serviced = drained.and_then(|()| context.links.service());
                courier.send(from, encode(&Letter::Receipt(tally(&mut context, from))));
                self.watch.note_closing(from, theirs);
                self.acknowledge(from, theirs);
                if let Err((peer, fault)) = serviced {
                    self.fault(peer, fault);
                }
            }
            Letter::Receipt(theirs) => self.acknowledge(from, theirs),
            Letter::Account(account) => self.compare(from, account),
            letter => {
                if let Err(fault) = self.connector.read(&mut context, from, letter) {
                    self.fault(from, fault);
                }
            }
        }
    }

    fn acknowledge(&mut self, peer: usize, tally: Tally) {
        for lane in Lane::ALL {
            let Some(index) = self.links.find(peer, lane) else { continue };
            let (link, commons) = self.links.get(index);
            if let Some(link) = link.as_net() {
                link.acknowledge(commons, tally.received[lane as usize]);
            }
        }
    }

    /// Fails if a peer's account shows that its call, or its count, differs from this rank's.
    fn compare(&mut self, peer: usize, account: Account) {
        self.watch.note_account(peer, account);
        let (number, rank) = (account.asked, self.setup.rank);
        let Some((mine, theirs)) = self.mailbox.history.get(number).zip(account.call) else {
            return;
        };
        let sizes = self.doubt.as_ref().filter(|d| d.failure.rank == peer).and_then(|d| d.sizes);
        let name = |rank| self.courier.name(rank);
        let text = if mine != theirs {
            let mut calls = [(rank, mine), (peer, theirs)];
            calls.sort_by_key(|call| call.0);
            let [first, second] = calls.map(|(rank, call)| format!("{} called {call}", name(rank)));
            format!("call {number} differs between ranks: {first}, and {second}")
        } else if let Some((sent, expected)) =
            sizes.filter(|_| number == self.mailbox.history.latest())
        {
            let size = mine.0[1];
            format!(
                "the counts of call {number}, {mine}, differ between ranks: {} sends {} elements, \
                 and {} expects {}",
                name(peer),
                sent / size,
                name(rank),
                expected as u64 / size
            )
        } else {
            return;
        };
        self.fail(Failure { kind: FailureKind::Mismatch, rank: peer, text });
    }

    #[cold]
    pub(super) fn halt(&mut self, halt: Halt) {
        let (rank, me) = (self.setup.rank, self.courier.name(self.setup.rank));
        match halt {
            Halt::Unplanned(job, why) => {
                let text = format!("{me} cannot run {}: {why}", Description::of(&job.call));
                self.fail(Failure { kind: FailureKind::Plugin, rank, text });
            }
            Halt::Run(Stop::Panicked) => self.abort("panicked in its operator"),
            Halt::Run(Stop::Link(link, fault)) => self.fault(self.links.routes[link].peer, fault),
            Halt::Run(Stop::Foreign { link, label, expected_bytes }) => {
                let Some((run, program)) = self.collectives.running() else { return };
                let peer = self.links.routes[link].peer;
                let text = format!(
                    "{me} is in call {}, {}, and got data from a different call {} of {}. Every \
                     rank must make the same calls in the same order",
                    run.sequence,
                    program.description,
                    label.sequence,
                    self.courier.name(peer)
                );
                let sent = label.signature.wrapping_sub(program.signature);
                let sizes = (label.sequence == run.sequence).then_some((sent, expected_bytes));
                self.courier.send(peer, encode(&Letter::Ask(label.sequence.min(run.sequence))));
                let failure = Failure { kind: FailureKind::Mismatch, rank: peer, text };
                self.doubt = Some(Box::new(Doubt { failure, since: None, sizes }));
            }
        }
    }

    #[cold]
    pub(super) fn fault(&mut self, peer: usize, Fault(why): Fault) {
        let [me, other] = [self.setup.rank, peer].map(|rank| self.courier.name(rank));
        let text = format!("there is no working link between {me} and {other}: {why}");
        let failure = Failure { kind: FailureKind::Transport, rank: peer, text };
        self.doubt.get_or_insert(Box::new(Doubt { failure, since: None, sizes: None }));
    }

    /// The error of a send and receive that did not fit. The communicator carries on.
    pub(super) fn clash(&self, clash: &Clash) -> Failure {
        let (mut sender, mut receiver) = (self.setup.rank, clash.peer);
        if !clash.sends {
            std::mem::swap(&mut sender, &mut receiver);
        }
        let contents = |envelope: Envelope| {
            let (data_type, size) = envelope.element();
            format!("{} bytes of {}", envelope.bytes, element_name(data_type, size))
        };
        let text = format!(
            "with tag {}, {} sent {}, and {} expected {}; the message was dropped",
            clash.sent.tag(),
            self.courier.name(sender),
            contents(clash.sent),
            self.courier.name(receiver),
            contents(clash.expected)
        );
        Failure { kind: FailureKind::Mismatch, rank: clash.peer, text }
    }
}
