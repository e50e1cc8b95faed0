//! Where the FIFOs between two local peers lie, in the page and the area that each has for the
//! other.
//!
//! A batch reads its peers' areas, and its flags are in the pages. A kernel plan writes to its
//! peers' areas instead, since a store does not wait for a round trip, and its flags are in the
//! areas.

use oxccl_link::LinkClass;

use crate::{
    buffer_config::{BufferConfig, PACKET_BYTES},
    fifo::{FLAG_BYTES, Fifo, FifoKey, Route},
    fifo_table::{FifoTable, FlagPlace},
    flag::{DualAddress, PinnedWords},
    mailbox::MAILBOX_END,
    shutdown::LocalPeer,
    slot_flags::SLOT_FLAG_BYTES,
};

/// Where in a page the flags start, after the token, the shutdown stage and the mailbox.
const FLAGS_AT: usize = FLAG_BYTES;
const _: () = assert!(MAILBOX_END <= FLAGS_AT);
const _: () = assert!(FLAGS_AT + LinkClass::ALL.len() * FLAG_BYTES <= 4096, "the smallest page");

/// The flags of a class of FIFO in a page.
pub(crate) fn pinned_flags(page: PinnedWords, class: LinkClass) -> PinnedWords {
    page.add(FLAGS_AT + class as usize * FLAG_BYTES)
}

/// The layout of an area, which is the same for every pair.
#[derive(Clone, Copy)]
pub(crate) struct AreaLayout {
    pub(crate) buffers: BufferConfig,
}

impl AreaLayout {
    /// The bytes of a kernel plan's flags and packets for one class of FIFO.
    pub(crate) fn control_bytes(&self, class: LinkClass) -> usize {
        let packet_bytes = self.buffers.depth(class) * 2 * PACKET_BYTES;
        let bytes = (SLOT_FLAG_BYTES + packet_bytes).next_multiple_of(rustix::param::page_size());
        if self.buffers.runs_kernel_plans { bytes } else { 0 }
    }

    /// Where in an area the slots of a class start, and where its flags and packets do. Both ends
    /// of an area are slots, so that the check of a mapping writes over nothing else.
    pub(crate) fn offsets(&self, class: LinkClass) -> (usize, usize) {
        let first = self.buffers.fifo_bytes(LinkClass::Collective);
        if class == LinkClass::Collective {
            return (0, first);
        }
        let control = first + self.control_bytes(LinkClass::Collective);
        (control + self.control_bytes(class), control)
    }

    /// The size of an area.
    pub(crate) fn bytes(&self) -> usize {
        let bytes = |&class| self.buffers.fifo_bytes(class) + self.control_bytes(class);
        LinkClass::ALL.iter().map(bytes).sum()
    }

    /// One of the FIFOs with a local peer, given this rank's area for it and its area for this
    /// rank.
    pub(crate) fn fifo(
        &self,
        key: FifoKey,
        route: Route,
        [own, theirs]: [DualAddress; 2],
        peer: &LocalPeer,
        table: Option<&FifoTable>,
    ) -> Result<Fifo, String> {
        let (sender, receiver) = if key.sends { (own, theirs) } else { (theirs, own) };
        let (slots, control) = self.offsets(key.class);
        let Some(table) = table else {
            let page = if key.sends { peer.own } else { peer.theirs };
            return Ok(Fifo::new(
                key,
                route,
                &self.buffers,
                pinned_flags(page, key.class),
                sender.add(slots),
            ));
        };
        let fifo = Fifo::new(
            key,
            route,
            &self.buffers,
            pinned_flags(peer.own, key.class),
            receiver.add(slots),
        );
        let place = if route == Route::Mapped {
            FlagPlace::Devices {
                sender: sender.add(control).device,
                receiver: receiver.add(control).device,
                packets: receiver.add(control + SLOT_FLAG_BYTES).device,
            }
        } else {
            // SAFETY: the area is in a region that the rank's memory keeps.
            FlagPlace::Pinned(unsafe { PinnedWords::new(receiver.add(control)) })
        };
        table.add(fifo, place)
    }
}
