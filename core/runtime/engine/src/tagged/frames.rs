//! The frames of tagged messages.

use oxccl_abi::BUFFERED_BYTES;
use oxccl_link::{
    Completion, Link, LinkError, LinkResources, MatchInfo, Outgoing, RawBuf, SendPattern,
};

use crate::Envelope;

const EAGER: u64 = 1;
const RTS: u64 = 2;
const CTS: u64 = 3;
const REJECT: u64 = 4;
/// Part of the body of a message that was cleared to send. It is read straight into place.
pub(super) const BODY: u64 = 5;
const CREDIT: u64 = 6;

/// The `rest` of the body of the message with this `number`.
pub(super) fn body(number: u64, envelope: Envelope, rest: RawBuf) -> Outgoing {
    let match_info = MatchInfo { kind: BODY, sequence: number, signature: envelope.signature };
    Outgoing {
        total_bytes: envelope.bytes,
        ..Outgoing::new(match_info, rest, SendPattern::SenderBusy)
    }
}

/// Any frame but a body. The first number is that of the message that the frame is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaggedFrame<'a> {
    /// A whole small message.
    Eager(u64, Envelope, &'a [u8]),
    /// Request to send: the sender has this message, and waits for a receive.
    Rts(u64, Envelope),
    /// Clear to send: a receive wants the message.
    Cts(u64),
    /// The receive with the message's tag does not match it, and has this envelope.
    Reject(u64, Envelope),
    /// The total credit that the receiver has returned.
    Credit(u64),
}

impl<'a> TaggedFrame<'a> {
    pub(super) fn parse(match_info: MatchInfo, payload: &'a [u8]) -> Option<Self> {
        let MatchInfo { kind, sequence, signature } = match_info;
        let make_envelope = |bytes| Envelope { signature, bytes };
        let stated = || Some(make_envelope(usize::from_le_bytes(payload.try_into().ok()?)));
        match (kind, payload.len()) {
            (EAGER, len @ 0..=BUFFERED_BYTES) => {
                Some(Self::Eager(sequence, make_envelope(len), payload))
            }
            (RTS, _) => Some(Self::Rts(sequence, stated()?)),
            (CTS, 0) => Some(Self::Cts(sequence)),
            (REJECT, _) => Some(Self::Reject(sequence, stated()?)),
            (CREDIT, 0) => Some(Self::Credit(sequence)),
            _ => None,
        }
    }

    fn encode<T>(self, with: impl FnOnce(MatchInfo, &[u8]) -> T) -> T {
        let (kind, sequence, signature, payload): (_, _, _, &[u8]) = match self {
            Self::Eager(number, envelope, bytes) => (EAGER, number, envelope.signature, bytes),
            Self::Rts(number, envelope) => {
                (RTS, number, envelope.signature, &envelope.bytes.to_le_bytes())
            }
            Self::Cts(number) => (CTS, number, 0, &[]),
            Self::Reject(number, envelope) => {
                (REJECT, number, envelope.signature, &envelope.bytes.to_le_bytes())
            }
            Self::Credit(freed) => (CREDIT, freed, 0, &[]),
        };
        with(MatchInfo { kind, sequence, signature }, payload)
    }

    /// Sends the whole frame, unless there is no room.
    pub(super) fn send(
        self,
        link: &mut Link,
        resources: &mut LinkResources,
        completion: &mut Completion,
    ) -> Result<bool, LinkError> {
        self.encode(|match_info, bytes| {
            let outgoing = Outgoing::new(match_info, bytes.into(), SendPattern::SenderBusy);
            // SAFETY: a link copies a payload this small before it returns.
            Ok(unsafe { link.send(resources, &outgoing, completion) }?.is_some())
        })
    }
}

pub(super) fn unexpected_frame() -> LinkError {
    LinkError::new(
        "a frame of a tagged message arrived out of order. Check that both ranks run the same \
         build of oxccl",
    )
}

/// Parses `bytes` as a header and a payload, and panics unless an accepted frame reads back the
/// same.
#[cfg(any(fuzzing, test))]
pub fn fuzz_tagged_frame(bytes: &[u8]) {
    let Some(([kind, words @ ..], payload)) = bytes.split_first_chunk::<17>() else { return };
    let [sequence, signature] = bytemuck::pod_read_unaligned(words);
    if let Some(frame) =
        TaggedFrame::parse(MatchInfo { kind: (*kind).into(), sequence, signature }, payload)
    {
        assert!(payload.len() <= BUFFERED_BYTES);
        frame.encode(|match_info, payload| {
            assert_eq!(TaggedFrame::parse(match_info, payload), Some(frame))
        });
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
            kind in 0..8_u8,
            words: [u8; 16],
            len in prop_oneof![Just(0), 7..10_usize, BUFFERED_BYTES..BUFFERED_BYTES + 2],
            byte: u8,
        ) {
            fuzz_tagged_frame(&[&[kind][..], &words, &vec![byte; len]].concat());
        }
    }
}
