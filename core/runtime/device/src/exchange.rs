//! The sends and receives of one group, which all run at once.

use std::collections::BTreeMap;

use oxccl_abi::{DEVICE_SLOTS, DEVICE_TRANSFERS, DeviceTransfer, KernelOperand, KernelPlace};
use oxccl_engine::{Envelope, Transfer};
use oxccl_link::LinkClass;

use crate::{
    batch::Batch,
    call_table::{CallRecord, ProxyArgs, ProxyMsg, ProxyMsgKind},
    fifo::{Fifo, FifoKey, Route},
    flag::stamp_of,
    kernel_plan::{KernelCall, fifo_operand, memory_operand},
    messages::slices,
};

pub(crate) fn fifo_key(transfer: &Transfer) -> FifoKey {
    FifoKey { peer: transfer.peer, class: LinkClass::Tagged, sends: transfer.sends }
}

/// A send or a receive with another rank.
struct Message {
    transfer: Transfer,
    fifo: Fifo,
    stamp: u64,
}

/// A message from a rank to itself.
pub(crate) struct OwnCopy {
    target: u64,
    source: u64,
    bytes: usize,
}

pub(crate) struct Exchange {
    copies: Vec<OwnCopy>,
    /// A group that is too large for one launch is split between these. A message is in the same
    /// stage at both ends, so the earliest remaining message can always move.
    stages: Vec<Vec<Message>>,
    piece_bytes: usize,
}

fn address(transfer: &Transfer) -> u64 {
    transfer.buffer.start().addr() as u64
}

/// The copies that implement a rank's messages to itself.
pub(crate) fn to_itself(transfers: &[Transfer]) -> Result<Vec<OwnCopy>, String> {
    let (sends, receives): (Vec<&Transfer>, Vec<_>) = transfers.iter().partition(|t| t.sends);
    if !sends.iter().map(|t| t.envelope()).eq(receives.iter().map(|t| t.envelope())) {
        return Err("a rank's sends to itself and its receives from itself must be in one group, \
                    and alike in order, tag, type and length"
            .into());
    }
    let copy = |(send, receive): (&Transfer, &Transfer)| OwnCopy {
        target: address(receive),
        source: address(send),
        bytes: send.buffer.size(),
    };
    let copies = sends.into_iter().zip(receives).map(copy);
    Ok(copies.filter(|copy| copy.bytes > 0 && copy.target != copy.source).collect())
}

impl Exchange {
    /// The `copies` of a rank, and its `transfers` with other ranks.
    pub(crate) fn new(
        copies: Vec<OwnCopy>,
        transfers: &[Transfer],
        (rank, size): (usize, usize),
        piece_bytes: usize,
        fifos: &BTreeMap<FifoKey, Fifo>,
    ) -> Self {
        let mut stages = BTreeMap::<_, Vec<Message>>::new();
        let mut counts = BTreeMap::new();
        for &transfer in transfers {
            let Transfer { sends, peer, .. } = transfer;
            let Envelope { signature, bytes } = transfer.envelope();
            let fifo = fifos[&fifo_key(&transfer)];
            let earlier: &mut usize = counts.entry(fifo.key).or_default();
            let distance = if sends { size + peer - rank } else { size + rank - peer } % size;
            let stamp = stamp_of(&[signature, bytes as u64]);
            stages.entry((*earlier, distance)).or_default().push(Message { transfer, fifo, stamp });
            *earlier += 1;
        }
        Self { copies, stages: stages.into_values().collect(), piece_bytes }
    }

    /// What the proxy must do.
    pub(crate) fn record(&self) -> CallRecord {
        let proxy_args = |&Message { transfer, fifo, stamp }: &Message| {
            let message = |(index, piece): (usize, Transfer)| ProxyMsg {
                slot: index % DEVICE_SLOTS,
                bytes: piece.buffer.size(),
                slices: slices(piece.buffer.size()),
                stamp,
                kind: ProxyMsgKind::Piece(piece),
            };
            let messages = transfer.pieces(self.piece_bytes).enumerate().map(message).collect();
            ProxyArgs { fifo, messages }
        };
        let proxied = self.stages.iter().flatten().filter(|message| message.fifo.is_proxied());
        CallRecord { description: None, proxy_work: proxied.map(proxy_args).collect() }
    }

    /// The exchange as a kernel plan. `address_for` is as for a collective.
    pub(crate) fn to_kernel_plan(
        &self,
        mut address_for: impl FnMut(usize, u64, u64) -> Option<u64>,
    ) -> KernelCall {
        let is_proxied = self.stages.iter().flatten().any(|message| message.fifo.is_proxied());
        let mut call = KernelCall::new(self.piece_bytes as u64, true, is_proxied);
        let in_buffer = |address| memory_operand(KernelPlace::Buffer, address, false);
        for &OwnCopy { target, source, bytes } in &self.copies {
            call.push_copy(bytes as u64, 0, in_buffer(source), in_buffer(target));
        }
        for stage in &self.stages {
            call.reserve(stage.len(), 2 * stage.len());
            for Message { transfer, fifo, stamp } in stage {
                let end =
                    fifo.kernel_plan.expect("a queue that runs kernel plans has FIFOs for them");
                let message = fifo_operand(end.index, 0, false);
                let own = address(transfer);
                let bytes = transfer.buffer.size() as u64;
                if !transfer.sends {
                    call.push_copy(bytes, *stamp, message, in_buffer(own));
                    continue;
                }
                // A send in place ends only once it has been received. Users may count on a
                // shorter send to end sooner, but one that overfills the FIFO waits anyway.
                let overfills = transfer.buffer.size() >= fifo.depth * self.piece_bytes;
                let may_be_in_place = overfills && fifo.route == Route::Mapped;
                let theirs = may_be_in_place.then(|| address_for(transfer.peer, own, bytes));
                let message = KernelOperand { address: theirs.flatten().unwrap_or(0), ..message };
                call.push_copy(bytes, *stamp, in_buffer(own), message);
            }
        }
        call
    }

    /// The exchange as operations.
    pub(crate) fn to_batch(&self) -> Batch {
        let mut batch = Batch::default();
        self.copies.iter().for_each(|copy| batch.copy(copy.target, copy.source, copy.bytes));
        let mut together = Vec::new();
        for stage in &self.stages {
            let transfers: Vec<_> = stage.iter().flat_map(|it| self.transfers(it)).collect();
            if together.len() + transfers.len() > DEVICE_TRANSFERS {
                batch.exchange(std::mem::take(&mut together));
            }
            together.extend(transfers);
        }
        if !together.is_empty() {
            batch.exchange(together);
        }
        batch
    }

    /// A message's whole pieces, if it has any, and its last piece, which may take other slots.
    fn transfers(&self, message: &Message) -> impl Iterator<Item = DeviceTransfer> + use<> {
        let Message { transfer, fifo, stamp } = *message;
        let part = |first: usize, bytes: usize| {
            let slots = fifo.slots_for(bytes);
            DeviceTransfer {
                buffer: address(&transfer) + (first * self.piece_bytes) as u64,
                bytes: bytes as u64,
                slots: slots.first.device,
                full: fifo.full(0).device(),
                free: fifo.free(0).device(),
                stamp,
                slot_bytes: slots.bytes as u32,
                first: (first % DEVICE_SLOTS) as u8,
                sends: transfer.sends,
            }
        };
        let whole = transfer.buffer.size() / self.piece_bytes;
        let rest = transfer.buffer.size() % self.piece_bytes;
        let full_pieces = (whole > 0).then(|| part(0, whole * self.piece_bytes));
        full_pieces.into_iter().chain([part(whole, rest)])
    }
}
