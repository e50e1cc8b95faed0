//! The steps by which a communicator's links to a peer switch between shared and private. The
//! engine agrees on each switch with the peer.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{Link, LinkMode, Links, Multiplexer, SwitchReason, substream::SharedState};
use crate::{Counts, LinkClass, LinkReport};

impl Links {
    /// Makes new links substreams of `communicator` on `links`. `ranks` has each rank's rank in the
    /// job.
    pub fn share(&mut self, links: Arc<dyn Multiplexer>, communicator: u64, ranks: Arc<[u32]>) {
        let modes = BTreeMap::new();
        let past_traffic = BTreeMap::new();
        self.sharing =
            Some(Box::new(SharedState { links, communicator, ranks, modes, past_traffic }));
    }

    fn sharing(&self) -> &SharedState {
        self.sharing.as_ref().expect("only links that start as shared ones switch")
    }

    /// Which links lead to `peer`.
    pub fn mode(&self, peer: usize) -> LinkMode {
        self.sharing.as_ref().map_or(LinkMode::Private, |sharing| sharing.mode(peer))
    }

    /// The peers that have left the shared links, or are about to.
    pub fn switched_peers(&self) -> impl Iterator<Item = usize> {
        self.sharing.iter().flat_map(|sharing| sharing.modes.keys().copied())
    }

    /// Why link `index` wants to be private, if it has asked since the last call.
    pub fn take_switch_reason(&mut self, index: usize) -> Option<SwitchReason> {
        self.entries[index].link.as_shared()?.switch_reason.take()
    }

    /// Makes the substreams to `peer` wait longer before they ask for private links again.
    pub fn note_refusal(&mut self, peer: usize) {
        for index in self.both(peer) {
            self.entries[index].link.as_shared().into_iter().for_each(|link| link.note_refusal());
        }
    }

    fn both(&self, peer: usize) -> impl Iterator<Item = usize> + use<> {
        LinkClass::ALL.map(|class| self.find(peer, class)).into_iter().flatten()
    }

    /// For each class, how many frames have been sent to `peer` on the shared link.
    pub fn sent_on_shared(&self, peer: usize) -> [u64; 2] {
        LinkClass::ALL
            .map(|class| self.sharing().links.counts(self.sharing().substream(peer, class)).0)
    }

    /// Arranges for the frames that `peer` has `sent` on the shared link to be read before any on a
    /// private link. Returns none if those counts cannot be true.
    pub fn expect_on_shared(&mut self, peer: usize, sent: [u64; 2]) -> Option<()> {
        for class in LinkClass::ALL {
            let (_, released) = self.sharing().links.counts(self.sharing().substream(peer, class));
            let left = sent[class as usize].checked_sub(released)?;
            if left > 0 {
                let index = self.get_or_add(peer, class);
                self.entries[index].link.as_shared()?.frames_left = left;
            }
        }
        Some(())
    }

    /// Changes the mode of both links to `peer`. Going back to shared links drops the private ones,
    /// on which both ranks must have consumed every frame.
    pub fn set_mode(&mut self, peer: usize, mode: LinkMode) {
        let indices = self.both(peer);
        let Some(sharing) = &mut self.sharing else { return };
        let was_private = matches!(sharing.mode(peer), LinkMode::Private | LinkMode::Releasing);
        sharing.modes.insert(peer, mode);
        sharing.modes.retain(|_, mode| *mode != LinkMode::Shared);
        for index in indices {
            let entry = &mut self.entries[index];
            if was_private && mode == LinkMode::Shared {
                let past = sharing.past_traffic.entry(peer).or_default();
                let mut report = LinkReport::new(peer, *past);
                entry.link.private().report(&mut report);
                entry.link.private().release(&mut self.resources);
                *past = report.sent;
            }
            entry.link = match mem::replace(&mut entry.link, Link::Pending) {
                Link::Shared(mut shared) => {
                    shared.mode = mode;
                    shared.finish_switch().unwrap_or(Link::Shared(shared))
                }
                private => sharing.link(peer, entry.class, private),
            };
        }
        if was_private && sharing.modes.is_empty() {
            self.free_buffers();
        }
    }

    /// For each class, the counts of the private link to `peer`. Returns none if a frame that those
    /// counts do not show has yet to be consumed.
    pub fn private_counts(&mut self, peer: usize) -> Option<[Counts; 2]> {
        let [collective, tagged] = LinkClass::ALL.map(|class| {
            let Some(index) = self.find(peer, class) else {
                return Link::Pending.counts(&self.resources);
            };
            let link = &mut self.entries[index].link;
            let has_shared_frames = link.as_shared().is_some_and(|link| link.frames_left > 0);
            link.private().counts(&self.resources).filter(|_| !has_shared_frames)
        });
        Some([collective?, tagged?])
    }
}
