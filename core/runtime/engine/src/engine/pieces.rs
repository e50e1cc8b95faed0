//! Sends and receives with a peer whose [`Guest`](super::Guest) has no room for a whole message.
//! Both ends cut it into the same [pieces](Transfer::pieces).

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use oxccl_verify::Devices;

use super::{Claim, Engine, Ticket};
use crate::{Failure, Transfer};

pub(super) struct Pieces {
    peers: Vec<bool>,
    bytes: usize,
    /// The pieces that are left of each transfer, and whether a caller waits for it.
    open: HashMap<u64, (VecDeque<Ticket>, bool)>,
    next: u64,
}

impl Pieces {
    pub(super) fn applies_to(&self, peer: usize) -> bool {
        self.peers[peer]
    }
}

impl Engine {
    /// Readies a rank in host memory to work with `devices`. It plans its collectives for them. It
    /// cuts its transfers with them into pieces of `piece_bytes`, and pairs those in order, as a guest
    /// does. No call may have been submitted yet.
    pub fn join_devices(&mut self, devices: Arc<Devices>, piece_bytes: usize) {
        let peers = devices.on_device().to_vec();
        self.collectives.planner.devices = Some(devices);
        self.tagged.in_order.clone_from(&peers);
        self.pieces =
            Some(Box::new(Pieces { peers, bytes: piece_bytes, open: HashMap::new(), next: 0 }));
    }

    fn pieces(&mut self) -> &mut Pieces {
        self.pieces.as_mut().expect("the engine sends in pieces")
    }

    #[cold]
    pub(super) fn submit_pieces(&mut self, whole: &Transfer) -> Ticket {
        let size = self.pieces().bytes;
        let submit = |piece| {
            let (slot, link) = self.tagged.submit(&piece, &mut self.context.links);
            Ticket(Claim::Transfer { slot, link })
        };
        let tickets = whole.pieces(size).map(submit).collect();
        let pieces = self.pieces();
        pieces.next += 1;
        pieces.open.insert(pieces.next, (tickets, false));
        Ticket(Claim::Pieces(pieces.next))
    }

    /// Gives the first piece that is left the deadline of its transfer.
    #[cold]
    pub(super) fn await_pieces(&mut self, number: u64) {
        let Some((tickets, is_awaited)) = self.pieces().open.get_mut(&number) else { return };
        *is_awaited = true;
        if let Some(&first) = tickets.front() {
            self.await_call(first);
        }
    }

    #[cold]
    pub(super) fn pieces_outcome(&mut self, number: u64) -> Option<Result<(), Failure>> {
        let (mut tickets, is_awaited) = self.pieces().open.remove(&number)?;
        let before = tickets.len();
        while tickets.pop_front_if(|&mut first| self.piece_is_over(first)).is_some() {}
        let Some(&first) = tickets.front() else { return Some(Ok(())) };
        if is_awaited && tickets.len() < before {
            self.await_call(first);
        }
        if self.failure.is_none() {
            self.pieces().open.insert(number, (tickets, is_awaited));
        }
        self.report_failure().map(Err)
    }

    /// Whether a piece has ended well. One that does not fit fails the communicator, since the two
    /// ends no longer agree on where a message starts.
    pub(super) fn piece_is_over(&mut self, ticket: Ticket) -> bool {
        match self.outcome(ticket) {
            Some(Err(mut failure)) if self.failure.is_none() => {
                failure.text += ". With a rank on a device, that ends the communicator";
                self.fail(failure);
                false
            }
            outcome => outcome == Some(Ok(())),
        }
    }
}
