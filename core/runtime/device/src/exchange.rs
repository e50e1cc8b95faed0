//! The sends and receives of one group, as operations that run at once.

use std::collections::BTreeMap;

use oxccl_abi::{DEVICE_SLOTS, DEVICE_TRANSFERS, DeviceTransfer};
use oxccl_engine::{Envelope, Transfer};
use oxccl_link::LinkClass;

use crate::{
    batch::Batch,
    flag::stamp_of,
    ledger::{Cargo, Errand, Message, Record},
    pipe::{Pipe, Way},
};

pub(crate) fn way(transfer: &Transfer) -> Way {
    Way { peer: transfer.peer, lane: LinkClass::Tagged, sends: transfer.sends }
}

/// The copies that a rank's messages to itself come to.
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
    pipes: &BTreeMap<Way, Pipe>,
) -> (Batch, Record) {
    // A group that is too large for one operation is cut between turns. A message's turn is the
    // same at both ends, so the earliest that is left can always move.
    let mut turns = BTreeMap::<_, Vec<DeviceTransfer>>::new();
    let (mut counts, mut errands) = (BTreeMap::new(), Vec::new());
    for transfer in transfers {
        let Transfer { sends, peer, buffer, .. } = *transfer;
        let Envelope { signature, bytes } = transfer.envelope();
        let (pipe, stamp) = (pipes[&way(transfer)], stamp_of(&[signature, bytes as u64]));
        let earlier: &mut usize = counts.entry(pipe.way).or_default();
        let distance = if sends { size + peer - rank } else { size + rank - peer } % size;
        let turn = turns.entry((*earlier, distance)).or_default();
        *earlier += 1;

        let (whole, rest) = (bytes / piece_bytes, bytes % piece_bytes);
        let part = |first: usize, bytes: usize| {
            let slots = pipe.slots_for(bytes);
            DeviceTransfer {
                buffer: buffer.part(first * piece_bytes, bytes).start().addr() as u64,
                bytes: bytes as u64,
                slots: slots.first.device,
                full: pipe.full(0).device(),
                free: pipe.free(0).device(),
                stamp,
                slot_bytes: slots.bytes as u32,
                first: (first % DEVICE_SLOTS) as u8,
                sends,
            }
        };
        turn.extend((whole > 0).then(|| part(0, bytes - rest)));
        turn.push(part(whole, rest));

        if pipe.is_proxied() {
            let message = |(index, piece): (usize, Transfer)| Message {
                slot: index % DEVICE_SLOTS,
                bytes: piece.buffer.size(),
                stamp,
                cargo: Cargo::Piece(piece),
            };
            let messages = transfer.pieces(piece_bytes).enumerate().map(message).collect();
            errands.push(Errand { pipe, messages });
        }
    }

    let (mut batch, mut together) = (Batch::default(), Vec::new());
    for turn in turns.into_values() {
        if together.len() + turn.len() > DEVICE_TRANSFERS {
            batch.exchange(std::mem::take(&mut together));
        }
        together.extend(turn);
    }
    if !together.is_empty() {
        batch.exchange(together);
    }
    (batch, Record { identity: None, errands })
}
