//! Sends and receives with a peer on a device, whose FIFO has no room for a whole message. Both
//! ends split the message into the same [pieces](Transfer::pieces).

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use oxccl_verify::DeviceLayout;

use super::{Engine, RequestId, RequestKind};
use crate::{CommError, Transfer};

pub(super) struct SplitTransfers {
    peers: Vec<bool>,
    bytes: usize,
    /// The pieces that are left of each transfer, and whether a caller waits for it.
    open: HashMap<u64, (VecDeque<RequestId>, bool)>,
    next: u64,
}

impl SplitTransfers {
    pub(super) fn applies_to(&self, peer: usize) -> bool {
        self.peers[peer]
    }

    /// The last piece of a transfer, unless its outcome has been collected. Pieces end in order.
    pub(super) fn last_of(&self, number: u64) -> Option<RequestId> {
        self.open.get(&number)?.0.back().copied()
    }
}

impl Engine {
    /// Prepares a rank in host memory to work with ranks on `devices`. It plans its collectives
    /// under the devices' rules. It splits its transfers with them into pieces of `piece_bytes`,
    /// and matches those in order, as a device does. No call may have been submitted yet.
    pub fn join_devices(&mut self, devices: Arc<DeviceLayout>, piece_bytes: usize) {
        let peers = devices.on_device().to_vec();
        self.collectives.planner.devices = Some(devices);
        self.tagged.in_order.clone_from(&peers);
        self.pieces = Some(Box::new(SplitTransfers {
            peers,
            bytes: piece_bytes,
            open: HashMap::new(),
            next: 0,
        }));
    }

    fn pieces(&mut self) -> &mut SplitTransfers {
        self.pieces.as_mut().expect("the engine sends in pieces")
    }

    #[cold]
    pub(super) fn submit_pieces(&mut self, whole: &Transfer) -> RequestId {
        let size = self.pieces().bytes;
        let submit = |piece| {
            let (slot, link) = self.tagged.submit(&piece, &mut self.context.links);
            RequestId(RequestKind::Transfer { slot, link })
        };
        let request_ids = whole.pieces(size).map(submit).collect();
        let pieces = self.pieces();
        pieces.next += 1;
        pieces.open.insert(pieces.next, (request_ids, false));
        RequestId(RequestKind::Pieces(pieces.next))
    }

    /// Gives the first piece that is left the deadline of its transfer.
    #[cold]
    pub(super) fn await_pieces(&mut self, number: u64) {
        let Some((request_ids, is_awaited)) = self.pieces().open.get_mut(&number) else { return };
        *is_awaited = true;
        if let Some(&first) = request_ids.front() {
            self.await_call(first);
        }
    }

    #[cold]
    pub(super) fn pieces_outcome(&mut self, number: u64) -> Option<Result<(), CommError>> {
        let (mut request_ids, is_awaited) = self.pieces().open.remove(&number)?;
        let before = request_ids.len();
        while request_ids.pop_front_if(|&mut first| self.piece_is_over(first)).is_some() {}
        let Some(&first) = request_ids.front() else { return Some(Ok(())) };
        if is_awaited && request_ids.len() < before {
            self.await_call(first);
        }
        if self.failure.is_none() {
            self.pieces().open.insert(number, (request_ids, is_awaited));
        }
        self.report_failure().map(Err)
    }

    /// Whether a piece has succeeded. A piece that does not match fails the communicator, since the
    /// two ends no longer agree on where a message starts.
    pub(super) fn piece_is_over(&mut self, request_id: RequestId) -> bool {
        match self.outcome(request_id) {
            Some(Err(mut failure)) if self.failure.is_none() => {
                failure.text += ". With a rank on a device, that ends the communicator";
                self.fail(failure);
                false
            }
            outcome => outcome == Some(Ok(())),
        }
    }
}
