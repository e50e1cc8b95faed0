//! How the new ranks of a job that grows hear that its founders have agreed to keep it.
//!
//! A death can let a new rank through start-up and fail the founders. Left to itself, that rank
//! would shrink, and there would be two jobs.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use crate::{Error, Event, Job, background, wire};

const CHANNEL: u64 = u64::MAX - 3;

/// The channel's one notice.
type Word = Result<(), Error>;

impl Job {
    /// Ends the new ranks' [wait](Self::await_welcome). Every founder calls this, or else leaves.
    pub fn welcome(&self) {
        self.tell(&Ok(()));
    }

    /// Waits for a founder's [`Self::welcome`], and fails if any rank goes first.
    pub fn await_welcome(&self, timeout: Option<Duration>) -> Result<(), Error> {
        let (sender, events) = mpsc::channel();
        let _channel = self.open(CHANNEL, Arc::new(sender));
        let deadline = background::deadline(timeout);
        let word = loop {
            match events.recv_timeout(background::remaining(deadline)) {
                Ok(Event::Notice { bytes, .. }) => {
                    break wire::decode::<Word>(&bytes).map_err(Error::system("read a welcome"))?;
                }
                Ok(Event::Gone { rank, why }) => {
                    break Err(Error::lost(rank, &self.members()[rank as usize].host_name, &why));
                }
                Ok(Event::Mail { .. }) => {}
                Err(_) => {
                    let why = "every rank joined, but the old ranks have not agreed to grow";
                    break Err(Error::Timeout(why.into()));
                }
            }
        };
        // Should this rank go now, its neighbours have the word first, and do not blame it.
        self.tell(&word);
        word
    }

    fn tell(&self, word: &Word) {
        self.node().update(|state| state.announce(CHANNEL, wire::body(word)));
        self.node().flush();
    }
}
