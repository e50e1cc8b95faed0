//! The other end of a pipe whose peer is reached over a link.
//!
//! The proxy stands where the peer's device would: it waits for the flags that this rank's device
//! raises, and raises those that it waits for. Every slot can be on its way at once.

use std::{collections::VecDeque, sync::Arc};

use oxccl_engine::{ProxyContext, ProxyOp, RequestId, Transfer};
use oxccl_link::RawBuf;

use crate::{
    flag::{CALL, RAISED},
    ledger::{Cargo, Message, Record},
    pipe::Pipe,
};

/// An errand of a call that the device has begun.
struct Trip {
    record: Arc<Record>,
    errand: usize,
    next: usize,
    counter: u64,
}

enum Load {
    Parcel(ProxyOp),
    Piece(RequestId),
}

/// A message that has its slot.
struct Moving {
    slot: usize,
    stamp: u64,
    load: Load,
}

pub(crate) struct ProxyQueues {
    pipe: Pipe,
    trips: VecDeque<Trip>,
    moving: VecDeque<Moving>,
}

impl ProxyQueues {
    pub(crate) fn new(pipe: Pipe) -> Self {
        Self { pipe, trips: VecDeque::new(), moving: VecDeque::new() }
    }

    /// Takes on an errand of the call that began with the queue's counter at `counter`.
    pub(crate) fn add(&mut self, record: Arc<Record>, errand: usize, counter: u64) {
        self.trips.push_back(Trip { record, errand, next: 0, counter });
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.trips.is_empty() || self.is_waiting()
    }

    /// Whether it waits for the peer, and not for the device.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Moves messages along, and returns how many arrived.
    pub(crate) fn poll(&mut self, ports: &mut ProxyContext<'_>) -> u64 {
        // A link takes the bytes of one parcel at a time.
        while self.moving.back_mut().is_none_or(|last| match &mut last.load {
            // SAFETY: the slot is the proxy's until it raises the flag, and outlasts the links.
            Load::Parcel(parcel) => unsafe { ports.progress(parcel) },
            Load::Piece(_) => true,
        }) && let Some(next) = self.start(ports)
        {
            self.moving.push_back(next);
        }
        let mut arrived = 0;
        while let Some(Moving { slot, stamp, .. }) =
            self.moving.pop_front_if(|first| match &first.load {
                Load::Parcel(parcel) => ports.is_complete(parcel),
                Load::Piece(ticket) => ports.is_over(*ticket),
            })
        {
            self.pipe.flags(slot).0.raise(if self.pipe.way.sends { RAISED } else { stamp });
            arrived += 1;
        }
        arrived
    }

    /// Starts on the next message, if the device is done with its slot.
    fn start(&mut self, ports: &mut ProxyContext<'_>) -> Option<Moving> {
        let trip = self.trips.front_mut()?;
        let messages = &trip.record.errands[trip.errand].messages;
        let Message { slot, bytes, stamp, cargo } = messages[trip.next];
        self.pipe.flags(slot).1.take()?;
        let (peer, sends) = (self.pipe.way.peer, self.pipe.way.sends);
        let bytes = RawBuf::new(self.pipe.address(slot, bytes).pointer(), bytes);
        let moving = match cargo {
            Cargo::Step { step_bytes, granule, position } => {
                let identity = trip.record.identity.expect("a step is a collective's");
                let call = (trip.counter / CALL, identity);
                let progress = Default::default();
                let parcel = ProxyOp {
                    peer,
                    sends,
                    call,
                    step_bytes,
                    position,
                    granule,
                    bytes,
                    state: progress,
                };
                Moving { slot, stamp: stamp.wrapping_add(trip.counter), load: Load::Parcel(parcel) }
            }
            Cargo::Piece(piece) => {
                let piece = Transfer { buffer: bytes, ..piece };
                // SAFETY: the slot is the proxy's until it raises the flag, and outlasts the links.
                Moving { slot, stamp, load: Load::Piece(unsafe { ports.transfer(&piece) }) }
            }
        };
        trip.next += 1;
        if trip.next == messages.len() {
            self.trips.pop_front();
        }
        Some(moving)
    }
}
