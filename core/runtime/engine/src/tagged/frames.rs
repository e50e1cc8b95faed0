//! The frames of tagged messages.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{
    Completion, Link, LinkError, LinkResources, MatchInfo, Outgoing, RawBuf, SendPattern,
};

use crate::Envelope;

const EAGER: u64 = 1;
const OFFER: u64 = 2;
const ACCEPT: u64 = 3;
const REJECT: u64 = 4;
/// Some of an accepted message, labelled with its number. It is read straight into place.
pub(super) const BODY: u64 = 5;
const CREDIT: u64 = 6;

/// The `rest` of the body of the message with this `number`.
pub(super) fn body(number: u64, envelope: Envelope, rest: RawBuf) -> Outgoing {
    let label = MatchInfo { kind: BODY, sequence: number, signature: envelope.signature };
    Outgoing { message_size: envelope.bytes, ..Outgoing::new(label, rest, SendPattern::SenderBusy) }
}

/// Any frame but a body. The first number is that of the message that it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    /// A whole small message.
    Eager(u64, Envelope, &'a [u8]),
    Offer(u64, Envelope),
    /// A receive wants the offered message.
    Accept(u64),
    /// The receive that has its tag does not fit it, and has this envelope.
    Reject(u64, Envelope),
    /// The room that the receiver has freed in all.
    Credit(u64),
}

impl<'a> Frame<'a> {
    pub(super) fn parse(label: MatchInfo, payload: &'a [u8]) -> Option<Self> {
        let MatchInfo { kind: purpose, sequence, signature } = label;
        let envelope = |bytes| Envelope { signature, bytes };
        let stated = || Some(envelope(usize::from_le_bytes(payload.try_into().ok()?)));
        match (purpose, payload.len()) {
            (EAGER, len @ 0..=BUFFERED_BYTES) => {
                Some(Self::Eager(sequence, envelope(len), payload))
            }
            (OFFER, _) => Some(Self::Offer(sequence, stated()?)),
            (ACCEPT, 0) => Some(Self::Accept(sequence)),
            (REJECT, _) => Some(Self::Reject(sequence, stated()?)),
            (CREDIT, 0) => Some(Self::Credit(sequence)),
            _ => None,
        }
    }

    fn encode<T>(self, with: impl FnOnce(MatchInfo, &[u8]) -> T) -> T {
        let (purpose, sequence, signature, payload): (_, _, _, &[u8]) = match self {
            Self::Eager(number, envelope, bytes) => (EAGER, number, envelope.signature, bytes),
            Self::Offer(number, e) => (OFFER, number, e.signature, &e.bytes.to_le_bytes()),
            Self::Accept(number) => (ACCEPT, number, 0, &[]),
            Self::Reject(number, e) => (REJECT, number, e.signature, &e.bytes.to_le_bytes()),
            Self::Credit(freed) => (CREDIT, freed, 0, &[]),
        };
        with(MatchInfo { kind: purpose, sequence, signature }, payload)
    }

    /// Sends it whole, unless there is no room.
    pub(super) fn send(
        self,
        link: &mut Link,
        commons: &mut LinkResources,
        due: &mut Completion,
    ) -> Result<bool, LinkError> {
        self.encode(|label, bytes| {
            let outgoing = Outgoing::new(label, bytes.into(), SendPattern::SenderBusy);
            // SAFETY: a link copies a payload this small before it returns.
            Ok(unsafe { link.send(commons, &outgoing, due) }?.is_some())
        })
    }
}

pub(super) fn nonsense() -> LinkError {
    LinkError::new("a tagged frame came out of turn")
}

/// Parses `bytes` as a label and a payload, and panics unless what it took reads back the same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_tagged_frame(bytes: &[u8]) {
    let Some(([purpose, words @ ..], payload)) = bytes.split_first_chunk::<17>() else { return };
    let [sequence, signature] = bytemuck::pod_read_unaligned(words);
    if let Some(frame) =
        Frame::parse(MatchInfo { kind: (*purpose).into(), sequence, signature }, payload)
    {
        assert!(payload.len() <= BUFFERED_BYTES);
        frame.encode(|label, payload| assert_eq!(Frame::parse(label, payload), Some(frame)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_frame_is_refused_or_reads_back(
            purpose in 0..8_u8,
            words: [u8; 16],
            len in prop_oneof![Just(0), 7..10_usize, BUFFERED_BYTES..BUFFERED_BYTES + 2],
            byte: u8,
        ) {
            fuzz_tagged_frame(&[&[purpose][..], &words, &vec![byte; len]].concat());
        }
    }
}
