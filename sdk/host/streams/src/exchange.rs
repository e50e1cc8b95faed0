//! The sends and receives of one group, as operations that run at once.

use std::collections::BTreeMap;

use oxccl_abi::{DEVICE_SLOTS, DEVICE_TRANSFERS, DeviceTransfer};
use oxccl_engine::{Lane, Transfer};

use crate::{
    batch::Batch,
    flag::stamp_of,
    ledger::{Cargo, Errand, Message, Record},
    pipe::{Pipe, Way},
};

pub(crate) fn way(transfer: &Transfer) -> Way {
    Way { peer: transfer.peer, lane: Lane::Tagged, sends: transfer.sends }
}

/// What a send and its receive must agree on.
fn envelope(transfer: &Transfer) -> [u64; 4] {
    let Transfer { tag, data_type, element_size, bytes, .. } = *transfer;
    [tag, data_type.code().into(), element_size as u64, bytes as u64]
}

/// The copies that a rank's messages to itself come to.
pub(crate) fn to_itself(transfers: &[Transfer]) -> Result<Batch, String> {
    let (sends, receives): (Vec<&Transfer>, Vec<_>) = transfers.iter().partition(|t| t.sends);
    if !sends.iter().map(|t| envelope(t)).eq(receives.iter().map(|t| envelope(t))) {
        return Err("a rank's sends to itself and its receives from itself must be in one group, \
                    and alike in order, tag, type and length"
            .into());
    }
    let mut batch = Batch::default();
    for (send, receive) in sends.into_iter().zip(receives) {
        batch.copy(receive.address.addr() as u64, send.address.addr() as u64, send.bytes);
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
        let (pipe, stamp) = (pipes[&way(transfer)], stamp_of(&envelope(transfer)));
        let Transfer { sends, peer, tag, data_type, element_size, address, bytes } = *transfer;
        let earlier: &mut usize = counts.entry(pipe.way).or_default();
        let distance = if sends { size + peer - rank } else { size + rank - peer } % size;
        let turn = turns.entry((*earlier, distance)).or_default();
        *earlier += 1;

        let (whole, rest) = (bytes / piece_bytes, bytes % piece_bytes);
        let part = |first: usize, bytes: usize| {
            let slots = pipe.slots_for(bytes);
            DeviceTransfer {
                buffer: (address.addr() + first * piece_bytes) as u64,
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
            let message = |piece: usize| Message {
                slot: piece % DEVICE_SLOTS,
                bytes: if piece < whole { piece_bytes } else { rest },
                stamp,
                cargo: Cargo::Piece { tag, data_type, element_size },
            };
            errands.push(Errand { pipe, messages: (0..=whole).map(message).collect() });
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
