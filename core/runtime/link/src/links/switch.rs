//! The steps by which a communicator's links to a peer move between shared and private. The engine
//! agrees on each move with the peer.

use std::{collections::BTreeMap, mem, sync::Arc};

use super::{Link, Links, Mode, Multiplexer, Need, stream::Sharing};
use crate::{Counts, Lane, LinkReport};

impl Links {
    /// Has new links be streams of `communicator` on `links`. `ranks` has each rank's rank in the job.
    pub fn share(&mut self, links: Arc<dyn Multiplexer>, communicator: u64, ranks: Arc<[u32]>) {
        let (modes, past_traffic) = (BTreeMap::new(), BTreeMap::new());
        self.sharing = Some(Box::new(Sharing { links, communicator, ranks, modes, past_traffic }));
    }

    fn sharing(&self) -> &Sharing {
        self.sharing.as_ref().expect("only links that start as shared ones switch")
    }

    /// Which links lead to `peer`.
    pub fn mode(&self, peer: usize) -> Mode {
        self.sharing.as_ref().map_or(Mode::Private, |sharing| sharing.mode(peer))
    }

    /// The peers that have left the shared links, or are about to.
    pub fn switched_peers(&self) -> impl Iterator<Item = usize> {
        self.sharing.iter().flat_map(|sharing| sharing.modes.keys().copied())
    }

    /// Why the link with this index wants to be private, if it has come to since it was last asked.
    pub fn take_need(&mut self, index: usize) -> Option<Need> {
        self.routes[index].link.as_shared()?.need.take()
    }

    /// Has the streams to `peer` wait longer before they want private links again.
    pub fn note_refusal(&mut self, peer: usize) {
        for index in self.both(peer) {
            self.routes[index].link.as_shared().into_iter().for_each(|link| link.note_refusal());
        }
    }

    fn both(&self, peer: usize) -> impl Iterator<Item = usize> + use<> {
        Lane::ALL.map(|lane| self.find(peer, lane)).into_iter().flatten()
    }

    /// For each lane, how many frames have been sent to `peer` on the shared link.
    pub fn sent_on_shared(&self, peer: usize) -> [u64; 2] {
        Lane::ALL.map(|lane| self.sharing().links.counts(self.sharing().stream(peer, lane)).0)
    }

    /// Has the frames that `peer` has `sent` on the shared link be read before any on a private link.
    /// It gives none if those counts cannot be true.
    pub fn expect_on_shared(&mut self, peer: usize, sent: [u64; 2]) -> Option<()> {
        for lane in Lane::ALL {
            let (_, released) = self.sharing().links.counts(self.sharing().stream(peer, lane));
            let left = sent[lane as usize].checked_sub(released)?;
            if left > 0 {
                let index = self.want(peer, lane);
                self.routes[index].link.as_shared()?.frames_left = left;
            }
        }
        Some(())
    }

    /// Changes the mode of both links to `peer`. Going back to shared links drops the private ones,
    /// on which both ranks must have consumed every frame.
    pub fn set_mode(&mut self, peer: usize, mode: Mode) {
        let indices = self.both(peer);
        let Some(sharing) = &mut self.sharing else { return };
        let was_private = matches!(sharing.mode(peer), Mode::Private | Mode::Releasing);
        sharing.modes.insert(peer, mode);
        sharing.modes.retain(|_, mode| *mode != Mode::Shared);
        for index in indices {
            let route = &mut self.routes[index];
            if was_private && mode == Mode::Shared {
                let past = sharing.past_traffic.entry(peer).or_default();
                let mut report = LinkReport { peer, plugin: String::new(), sent: *past };
                route.link.private().report(&mut report);
                route.link.private().release(&mut self.commons);
                *past = report.sent;
            }
            route.link = match mem::replace(&mut route.link, Link::Pending) {
                Link::Shared(mut shared) => {
                    shared.mode = mode;
                    shared.finish_moving().unwrap_or(Link::Shared(shared))
                }
                private => sharing.link(peer, route.lane, private),
            };
        }
        if was_private && sharing.modes.is_empty() {
            self.free_buffers();
        }
    }

    /// For each lane, the counts of the private link to `peer`, unless a frame has yet to be consumed
    /// that those do not show.
    pub fn private_counts(&mut self, peer: usize) -> Option<[Counts; 2]> {
        let [collective, tagged] = Lane::ALL.map(|lane| {
            let Some(index) = self.find(peer, lane) else {
                return Link::Pending.counts(&self.commons);
            };
            let link = &mut self.routes[index].link;
            let has_shared_frames = link.as_shared().is_some_and(|link| link.frames_left > 0);
            link.private().counts(&self.commons).filter(|_| !has_shared_frames)
        });
        Some([collective?, tagged?])
    }
}
