//! The sends and receives of one group, as operations that run at once.

use std::collections::BTreeMap;

use oxccl_abi::{DEVICE_SLOTS, DEVICE_TRANSFERS, DeviceTransfer};
use oxccl_engine::{Envelope, Transfer};
use oxccl_link::LinkClass;

use crate::{
    batch::Batch,
    call_table::{CallRecord, ProxyArgs, ProxyMsg, ProxyMsgKind},
    fifo::{Fifo, FifoKey},
    flag::stamp_of,
};

pub(crate) fn fifo_key(transfer: &Transfer) -> FifoKey {
    FifoKey { peer: transfer.peer, class: LinkClass::Tagged, sends: transfer.sends }
}

/// The copies that implement a rank's messages to itself.
pub(crate) fn to_itself(transfers: &[Transfer]) -> Result<Batch, String> {
    let (sends, receives): (Vec<&Transfer>, Vec<_>) = transfers.iter().partition(|t| t.sends);
    if !sends.iter().map(|t| t.envelope()).eq(receives.iter().map(|t| t.envelope())) {
        return Err("a rank's sends to itself and its receives from itself must be in one group, \
                    and alike in order, tag, type and length"
            .into());
    }
    let mut batch = Batch::default();
    for (send, receive) in sends.into_iter().zip(receives) {
        let [to, from] = [receive, send].map(|it| it.buffer.start().addr() as u64);
        batch.copy(to, from, send.buffer.size());
    }
    Ok(batch)
}

/// The operations of `transfers` with other ranks, and what the proxy must do for them.
pub(crate) fn lower(
    transfers: &[Transfer],
    (rank, size): (usize, usize),
    piece_bytes: usize,
    fifos: &BTreeMap<FifoKey, Fifo>,
) -> (Batch, CallRecord) {
    // A group that is too large for one operation is split between rounds. A message is in the same
    // round at both ends, so the earliest remaining message can always move.
    let mut rounds = BTreeMap::<_, Vec<DeviceTransfer>>::new();
    let mut counts = BTreeMap::new();
    let mut proxy_work = Vec::new();
    for transfer in transfers {
        let Transfer { sends, peer, buffer, .. } = *transfer;
        let Envelope { signature, bytes } = transfer.envelope();
        let fifo = fifos[&fifo_key(transfer)];
        let stamp = stamp_of(&[signature, bytes as u64]);
        let earlier: &mut usize = counts.entry(fifo.key).or_default();
        let distance = if sends { size + peer - rank } else { size + rank - peer } % size;
        let round = rounds.entry((*earlier, distance)).or_default();
        *earlier += 1;

        let whole = bytes / piece_bytes;
        let rest = bytes % piece_bytes;
        let part = |first: usize, bytes: usize| {
            let slots = fifo.slots_for(bytes);
            DeviceTransfer {
                buffer: buffer.part(first * piece_bytes, bytes).start().addr() as u64,
                bytes: bytes as u64,
                slots: slots.first.device,
                full: fifo.full(0).device(),
                free: fifo.free(0).device(),
                stamp,
                slot_bytes: slots.bytes as u32,
                first: (first % DEVICE_SLOTS) as u8,
                sends,
            }
        };
        round.extend((whole > 0).then(|| part(0, bytes - rest)));
        round.push(part(whole, rest));

        if fifo.is_proxied() {
            let message = |(index, piece): (usize, Transfer)| ProxyMsg {
                slot: index % DEVICE_SLOTS,
                bytes: piece.buffer.size(),
                stamp,
                kind: ProxyMsgKind::Piece(piece),
            };
            let messages = transfer.pieces(piece_bytes).enumerate().map(message).collect();
            proxy_work.push(ProxyArgs { fifo, messages });
        }
    }

    let mut batch = Batch::default();
    let mut together = Vec::new();
    for round in rounds.into_values() {
        if together.len() + round.len() > DEVICE_TRANSFERS {
            batch.exchange(std::mem::take(&mut together));
        }
        together.extend(round);
    }
    if !together.is_empty() {
        batch.exchange(together);
    }
    (batch, CallRecord { description: None, proxy_work })
}
