//! Any bytes in a slot, as the receiver of a link meets them.

use std::sync::Arc;

use super::{Access, Segment, ShmLink, segment::SLOT_PAYLOAD};
use crate::{Commons, Lane, Parts, frame::Header};

/// Publishes `bytes` as a header and what follows it, and panics if the receiver then finds a
/// payload outside the segment.
pub fn fuzz_shm_frame(bytes: &[u8]) {
    let Some((header, rest)) = bytes.split_at_checked(size_of::<Header>()) else { return };
    let commons = &mut Commons::new(0, Parts::bare());
    let segment = Arc::new(Segment::private(true).expect("there is memory for a pool"));
    let end = || (segment.clone(), 0);
    let mut link = ShmLink::new(commons, "", end(), end(), Lane::Collective, Access::default());
    // SAFETY: the ring is new, and the slot has room.
    unsafe {
        link.ring.vacant().set_header(&bytemuck::pod_read_unaligned(header));
        link.ring.vacant().payload().copy_from(rest[..rest.len().min(SLOT_PAYLOAD)].into());
    }
    link.ring.publish();
    if let Ok(Some(head)) = link.peek(commons)
        && let Ok(payload) = link.view(commons, 1)
        && payload.size() > 0
    {
        let (address, len) = (payload.start().addr(), payload.size());
        let last = segment.slice(crate::memory::SLICES - 1).expect("the segment has a pool");
        let (start, end) = (link.inbound.ring().addr(), last.start().addr() + last.size());
        assert!(len == head.len && start <= address && address + len <= end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{frame::Label, seeded};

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
            carriage in 0..7_u8,
            len in size(),
            offset in size(),
        ) {
            let header = Header::new(0, 0, Label::default(), carriage, len);
            fuzz_shm_frame(&[bytemuck::bytes_of(&header), &offset.to_ne_bytes()].concat());
        }
    }
}
