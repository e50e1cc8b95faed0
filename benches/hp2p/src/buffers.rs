//! The messages that a pair exchanges, and their verification.

use oxccl::Result;

use crate::messenger::{Messenger, Word};
use crate::options::RunSettings;

/// A buffer to send from, and one to receive into.
pub(crate) struct MessageBuffers {
    outgoing: AlignedBytes,
    incoming: AlignedBytes,
}

struct AlignedBytes {
    memory: Vec<u8>,
    start: usize,
}

impl AlignedBytes {
    fn new(settings: &RunSettings) -> Option<Self> {
        let mut memory = Vec::<u8>::new();
        memory.try_reserve_exact(settings.message_bytes + settings.alignment).ok()?;
        let start = memory.as_ptr().align_offset(settings.alignment);
        memory.resize(start + settings.message_bytes, 0);
        Some(Self { memory, start })
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

/// Identifies a payload. Every payload of a run is different, so a stale or misdelivered message is
/// detected.
#[derive(Clone, Copy)]
pub(crate) struct PayloadId {
    pub(crate) round: u64,
    pub(crate) sender: usize,
    pub(crate) is_timed: bool,
}

impl PayloadId {
    /// The payload, eight bytes at a time.
    pub(crate) fn words(self) -> impl Iterator<Item = Word> {
        let seed = self.round << 25 ^ (self.sender as u64) << 1 ^ u64::from(self.is_timed);
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(move || random.u64(..).to_le_bytes())
    }
}

impl MessageBuffers {
    pub(crate) fn new(settings: &RunSettings) -> Option<Self> {
        Some(Self {
            outgoing: AlignedBytes::new(settings)?,
            incoming: AlignedBytes::new(settings)?,
        })
    }

    pub(crate) fn fill(&mut self, messenger: &dyn Messenger, payload: PayloadId) -> Result<()> {
        let (whole, rest) = self.outgoing.bytes().as_chunks_mut();
        let mut words = payload.words();
        whole.iter_mut().zip(&mut words).for_each(|(to, word)| *to = word);
        rest.iter_mut().zip(words.flatten()).for_each(|(to, byte)| *to = byte);
        messenger.load(self.outgoing.bytes())
    }

    pub(crate) fn exchange(&mut self, messenger: &dyn Messenger, peer: usize) -> Result<()> {
        messenger.exchange(self.outgoing.bytes(), self.incoming.bytes(), peer)
    }

    /// Whether the last received message is `payload`.
    pub(crate) fn holds(&mut self, messenger: &dyn Messenger, payload: PayloadId) -> Result<bool> {
        messenger.unload(self.incoming.bytes())?;
        let (whole, rest) = self.incoming.bytes().as_chunks();
        let mut words = payload.words();
        Ok(whole.iter().zip(&mut words).all(|(found, word)| *found == word)
            && rest.iter().zip(words.flatten()).all(|(found, byte)| *found == byte))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hp2pOptions;

    #[test]
    fn any_wrong_bit_or_other_payload_is_caught() {
        let settings =
            RunSettings { message_bytes: 21, alignment: 4096, ..Hp2pOptions::default().settings };
        let alone = oxccl::Config::new().threads(1).unwrap();
        let payload = PayloadId { round: 3, sender: 0, is_timed: true };
        let messenger = &alone[0];
        let mut buffers = MessageBuffers::new(&settings).unwrap();
        assert_eq!(buffers.incoming.bytes().as_ptr().addr() % 4096, 0);
        buffers.fill(messenger, payload).unwrap();
        buffers.exchange(messenger, 0).unwrap();
        assert!(buffers.holds(messenger, payload).unwrap());
        for other in [
            PayloadId { round: 2, ..payload },
            PayloadId { sender: 1, ..payload },
            PayloadId { is_timed: false, ..payload },
        ] {
            assert!(!buffers.holds(messenger, other).unwrap());
        }
        for index in 0..21 {
            buffers.incoming.bytes()[index] ^= 4;
            assert!(!buffers.holds(messenger, payload).unwrap());
            buffers.incoming.bytes()[index] ^= 4;
        }
    }
}
