//! A channel's own registered memory: room for an announcement, and for a window of chunks.

use std::sync::{
    Arc,
    mpsc::{Receiver, TryRecvError},
};

use oxccl_sdk::{Error, Result};

use super::{Announcement, WINDOW};
use crate::{
    comm::{NetComm, Registered},
    service::{STOPPED, Service},
};

/// The largest chunk.
pub(super) const CHUNK_BYTES: usize = 256 << 10;

/// The largest chunk that a small slot takes. That covers acknowledgements and small frames.
const SMALL_BYTES: usize = 8 << 10;

/// The large slots, which many connections never need.
enum LargeSlots {
    None,
    Requested(Receiver<Result<Registered>>),
    Ready(Registered),
}

pub(super) struct Staging {
    comm: Arc<NetComm>,
    service: Arc<Service>,
    /// The small slots, and then the announcement.
    small: Registered,
    large: LargeSlots,
    /// The slots are used in turn.
    next_slot: usize,
}

impl Staging {
    /// It must run on the service thread.
    pub(super) fn new(comm: Arc<NetComm>, service: Arc<Service>) -> Result<Self> {
        let small = comm.allocate(WINDOW * SMALL_BYTES + size_of::<Announcement>())?;
        Ok(Self { comm, service, small, large: LargeSlots::None, next_slot: 0 })
    }

    pub(super) fn announcement(&self) -> Registered {
        self.small.part(WINDOW * SMALL_BYTES, size_of::<Announcement>())
    }

    /// Room for the next chunk, or `None` while the service thread is registering it. The chunk
    /// that came a [`WINDOW`] before must be finished.
    pub(super) fn take_slot(&mut self, size: usize) -> Result<Option<Registered>> {
        let (slots, slot_bytes) = match size {
            ..=SMALL_BYTES => (Some(self.small), SMALL_BYTES),
            _ => (self.large_slots()?, CHUNK_BYTES),
        };
        let slot = slots.map(|slots| slots.part(self.next_slot * slot_bytes, size));
        self.next_slot = (self.next_slot + usize::from(slot.is_some())) % WINDOW;
        Ok(slot)
    }

    fn large_slots(&mut self) -> Result<Option<Registered>> {
        self.large = match &self.large {
            LargeSlots::Ready(slots) => return Ok(Some(*slots)),
            LargeSlots::None => {
                let comm = self.comm.clone();
                LargeSlots::Requested(
                    self.service.submit(move || comm.allocate(WINDOW * CHUNK_BYTES)),
                )
            }
            LargeSlots::Requested(answer) => match answer.try_recv() {
                Ok(slots) => LargeSlots::Ready(slots?),
                Err(TryRecvError::Empty) => return Ok(None),
                Err(TryRecvError::Disconnected) => return Err(Error::new(STOPPED)),
            },
        };
        Ok(None)
    }
}
