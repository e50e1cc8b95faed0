//! How the new ranks of a growing job learn that the existing ranks have agreed to keep it.
//!
//! A death can let a new rank finish start-up while the existing ranks fail. Without this commit,
//! the new rank would shrink on its own, and there would be two jobs.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use crate::{Error, Event, Job, background, wire};

const CHANNEL: u64 = u64::MAX - 3;

/// The channel's only announcement.
type GrowCommit = Result<(), Error>;

impl Job {
    /// Ends the new ranks' [wait](Self::await_grow_commit). Every existing rank calls this, or
    /// leaves.
    pub fn commit_grow(&self) {
        self.announce_commit(&Ok(()));
    }

    /// Waits for an existing rank's [`Self::commit_grow`], and fails if any rank is lost first.
    pub fn await_grow_commit(&self, timeout: Option<Duration>) -> Result<(), Error> {
        let (sender, events) = mpsc::channel();
        let _channel = self.open(CHANNEL, Arc::new(sender));
        let deadline = background::deadline(timeout);
        let commit = loop {
            match events.recv_timeout(background::remaining(deadline)) {
                Ok(Event::Announcement { bytes, .. }) => {
                    break wire::decode::<GrowCommit>(&bytes)
                        .map_err(Error::system("read the decision to grow"))?;
                }
                Ok(Event::Gone { rank, why }) => {
                    break Err(Error::lost(rank, &self.ranks()[rank as usize].host_name, &why));
                }
                Ok(Event::Message { .. }) => {}
                Err(_) => {
                    let why = "every rank joined, but the old ranks have not agreed to grow";
                    break Err(Error::Timeout(why.into()));
                }
            }
        };
        // Repeat the result. If this rank exits now, its neighbours hear that first and do not
        // blame it.
        self.announce_commit(&commit);
        commit
    }

    fn announce_commit(&self, commit: &GrowCommit) {
        self.member().update(|state| state.announce(CHANNEL, wire::body(commit)));
        self.member().flush();
    }
}
