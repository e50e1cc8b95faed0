//! Sends and receives a rank's messages, from host memory or device memory.

use std::time::{Duration, Instant};

use oxccl::{Communicator, Result};

/// A small message.
pub(crate) type Word = [u8; 8];

pub(crate) const LARGE_TAG: u32 = 0;
pub(crate) const SMALL_TAG: u32 = 1;
pub(crate) const UNUSED_TAG: u32 = 2;

/// The slices are host buffers. An implementation with device buffers copies them in `load` and
/// `unload`.
pub(crate) trait Messenger {
    fn load(&self, _outgoing: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Sends and receives at once.
    fn exchange(&self, outgoing: &[u8], incoming: &mut [u8], peer: usize) -> Result<()>;

    fn unload(&self, _incoming: &mut [u8]) -> Result<()> {
        Ok(())
    }

    /// Sends `word` to a peer that calls [`Self::echo`]. Returns the reply and the round-trip time.
    fn ping(&self, word: Word, peer: usize) -> Result<(Word, Duration)>;

    fn echo(&self, peer: usize) -> Result<()>;

    /// The name of the transport to `peer`, once a message has been exchanged.
    fn transport(&self, peer: usize) -> Option<String>;
}

impl Messenger for Communicator {
    fn exchange(&self, outgoing: &[u8], incoming: &mut [u8], peer: usize) -> Result<()> {
        self.send_recv(outgoing, peer, incoming, peer, LARGE_TAG)
    }

    fn ping(&self, word: Word, peer: usize) -> Result<(Word, Duration)> {
        let mut back = Word::default();
        let start = Instant::now();
        self.send(&word, peer, SMALL_TAG)?;
        self.recv(&mut back, peer, SMALL_TAG)?;
        Ok((back, start.elapsed()))
    }

    fn echo(&self, peer: usize) -> Result<()> {
        let mut word = Word::default();
        self.recv(&mut word, peer, SMALL_TAG)?;
        self.send(&word, peer, SMALL_TAG)
    }

    fn transport(&self, peer: usize) -> Option<String> {
        Some(self.links().into_iter().find(|link| link.peer == peer)?.plugin)
    }
}
