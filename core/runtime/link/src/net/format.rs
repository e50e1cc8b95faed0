//! The messages of a link over a `Net`, and the checks on those that arrive.

use bytemuck::{Pod, Zeroable};
use oxccl_abi::BUFFERED_BYTES;

use crate::{frame::Header, memory::BLOCK};

/// The payload is the next message.
pub(super) const SEPARATE: u8 = 1;
/// The sender will wait for the batch's last frame to be acknowledged.
pub(super) const WANTS_ACK: u8 = 2;

/// The most bytes in a batch.
pub(crate) const MAX_BATCH: usize = 16 * BLOCK;

/// The largest message that starts with a header.
pub(crate) const MAX_HEADER_MSG: usize = size_of::<NetHeader>() + BUFFERED_BYTES;

/// The header of a batch: one frame, or several that match alike.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct NetHeader {
    /// The first frame's header.
    pub(super) header: Header,
    /// How many frames the sender has received.
    pub(super) received: u64,
    /// Bytes in the other frames. Each is a message as long as the first, except for the last.
    pub(super) following: u32,
    pub(super) checksum: u32,
}

impl NetHeader {
    /// The header at the start of `message`, if it is valid for the frame that follows `earlier`
    /// others.
    pub(super) fn parse(message: &[u8], communicator: u32, earlier: u64) -> Option<Self> {
        let (head, inline) = message.split_at_checked(size_of::<Self>())?;
        let parsed @ Self { header, following, .. } = bytemuck::pod_read_unaligned(head);
        let len = header.len as usize;
        let is_consistent = match parsed.is_separate() {
            false => inline.len() == len && len <= BUFFERED_BYTES && following == 0,
            true => {
                let shortest = if following > 0 { BUFFERED_BYTES } else { 1 };
                inline.is_empty()
                    && (shortest..=BLOCK).contains(&len)
                    && parsed.batch_len() <= MAX_BATCH
            }
        };
        let is_next = header.number == Header::number_after(earlier);
        (header.is_from(communicator) && is_next && is_consistent).then_some(parsed)
    }

    pub(super) fn is_separate(&self) -> bool {
        self.header.payload_kind & SEPARATE != 0
    }

    /// Bytes of payload in the whole batch.
    pub(super) fn batch_len(&self) -> usize {
        self.header.len as usize + self.following as usize
    }

    /// What the `checksum` of a lone frame should be.
    pub(super) fn checksum_with(&self, payload: &[u8]) -> u32 {
        crate::frame::checksum(bytemuck::bytes_of(&Self { checksum: 0, ..*self }), payload)
    }
}

/// How many frames the sender has received, and its complement. A damaged count could otherwise
/// free a buffer that must still be sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Ack([u64; 2]);

impl Ack {
    pub(super) fn new(received: u64) -> Self {
        Self([received, !received])
    }

    /// The count in `message`, if it is intact.
    pub(super) fn parse(message: &[u8]) -> Option<u64> {
        let Self([received, complement]) = bytemuck::try_pod_read_unaligned(message).ok()?;
        (received == !complement).then_some(received)
    }
}

/// Parses `bytes` as each kind of message, and panics if a header past a limit is accepted.
#[cfg(any(fuzzing, test))]
pub fn fuzz_net_message(bytes: &[u8]) {
    Ack::parse(bytes);
    let Some(head) = bytes.get(..size_of::<Header>()) else { return };
    let Header { communicator, number, .. } = bytemuck::pod_read_unaligned(head);
    if let Some(parsed) = NetHeader::parse(bytes, communicator, number.wrapping_sub(1).into()) {
        assert!(bytes.len() <= MAX_HEADER_MSG && parsed.header.len as usize <= BLOCK);
        assert!(parsed.batch_len() <= MAX_BATCH);
        assert_eq!(parsed.is_separate(), bytes.len() < size_of::<NetHeader>() + parsed.batch_len());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{frame::MatchInfo, seeded};

    fn message(payload_kind: u8, len: usize, following: usize, inline: usize) -> Vec<u8> {
        let header = Header::new(7, 4, MatchInfo::default(), payload_kind, len);
        let head = NetHeader { header, received: 0, following: following as u32, checksum: 0 };
        [bytemuck::bytes_of(&head), &vec![0; inline]].concat()
    }

    #[test]
    fn headers_are_taken_up_to_each_limit_and_no_further() {
        let rest = MAX_BATCH - BLOCK;
        for (payload_kind, len, following, inline, is_valid) in [
            (0, 0, 0, 0, true),
            (0, BUFFERED_BYTES, 0, BUFFERED_BYTES, true),
            (0, BUFFERED_BYTES + 1, 0, BUFFERED_BYTES + 1, false),
            (0, 8, 0, 7, false),
            (0, 8, 8, 8, false),
            (SEPARATE, 0, 0, 0, false),
            (SEPARATE, 1, 1, 0, false),
            (SEPARATE, BLOCK, rest, 0, true),
            (SEPARATE, BLOCK, rest + 1, 0, false),
            (SEPARATE, BLOCK + 1, 0, 0, false),
        ] {
            let message = message(payload_kind, len, following, inline);
            assert_eq!(NetHeader::parse(&message, 7, 4).is_some(), is_valid, "{len} {following}");
            assert!(
                NetHeader::parse(&message, 8, 4).or(NetHeader::parse(&message, 7, 5)).is_none()
            );
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_header_is_refused_or_within_limits(
            separate: bool,
            len in 0..=BUFFERED_BYTES,
            damage in prop::collection::vec((0..size_of::<NetHeader>(), any::<u8>()), 0..3),
            cut in 0..2_usize,
        ) {
            let mut bytes = message(separate.into(), len, 0, if separate { 0 } else { len });
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            fuzz_net_message(&bytes[..bytes.len() - cut]);
        }

        #[test]
        fn an_ack_with_a_flipped_bit_is_refused(received: u64, bit in 0..128_usize) {
            let mut bytes = bytemuck::bytes_of(&Ack::new(received)).to_vec();
            prop_assert_eq!(Ack::parse(&bytes), Some(received));
            bytes[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(Ack::parse(&bytes), None);
        }
    }
}
