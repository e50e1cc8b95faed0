//! Gives the receiver of a shared-memory link a slot with arbitrary bytes.

use std::sync::Arc;

use super::{PeerAccess, Segment, ShmLink, segment::SLOT_PAYLOAD};
use crate::{LinkClass, LinkResources, Transports, frame::Header};

/// Publishes `bytes` as a header and what follows it, and panics if the receiver then finds a
/// payload outside the segment.
pub fn fuzz_shm_frame(bytes: &[u8]) {
    let Some((header, rest)) = bytes.split_at_checked(size_of::<Header>()) else { return };
    let resources = &mut LinkResources::new(0, Transports::bare());
    let segment = Arc::new(Segment::private(true).expect("there is memory for a pool"));
    let end = || (segment.clone(), 0);
    let mut link =
        ShmLink::new(resources, "", end(), end(), LinkClass::Collective, PeerAccess::default());
    // SAFETY: the ring is new, and the slot has room.
    unsafe {
        link.ring.next_slot().set_header(&bytemuck::pod_read_unaligned(header));
        link.ring.next_slot().payload().copy_from(rest[..rest.len().min(SLOT_PAYLOAD)].into());
    }
    link.ring.publish();
    if let Ok(Some(head)) = link.peek(resources)
        && let Ok(payload) = link.view(resources, 1)
        && payload.size() > 0
    {
        let address = payload.start().addr();
        let len = payload.size();
        let last = segment.pool_from(0).expect("the segment has a pool");
        let start = link.inbound.ring().addr();
        let end = last.start().addr() + last.size();
        assert!(len == head.len && start <= address && address + len <= end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{frame::MatchInfo, seeded};

    /// Numbers at and around each size that matters, and any others.
    fn size() -> impl Strategy<Value = usize> {
        let edges = prop::sample::select(&[0_usize, 96, 256, 512, 16 << 10, 32 << 10][..]);
        let near = (edges, -1..=1_isize).prop_map(|(edge, off)| edge.wrapping_add_signed(off));
        prop_oneof![9 => near, 1 => any::<usize>()]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_frame_is_refused_or_lies_in_the_segment(
            payload_kind in 0..8_u8,
            len in size(),
            offset in size(),
        ) {
            let header = Header::new(0, 0, MatchInfo::default(), payload_kind, len);
            fuzz_shm_frame(&[bytemuck::bytes_of(&header), &offset.to_ne_bytes()].concat());
        }
    }
}
