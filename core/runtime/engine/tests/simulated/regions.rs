//! The handshake for shared memory, which links and devices both use.

use std::sync::Arc;

use oxccl_link::{CommInfo, RegionHandle, RegionKind};

use crate::one_thread::{engines, parts};

const SIZE: usize = 8192;

#[test]
fn a_region_is_attached_only_as_what_its_owner_offered() {
    let (engines, _) = engines(3, "", |warning| panic!("{warning}"));
    let (owner, peer) = (engines[0].setup(), engines[1].setup());
    let (_region, offer) =
        RegionHandle::create(owner, RegionKind::DeviceFifos, SIZE).unwrap().unwrap();
    let attaches = |setup: &CommInfo, kind, owner, size| {
        offer.attach(setup, kind, owner, size).unwrap().is_some()
    };
    assert!(attaches(peer, RegionKind::DeviceFifos, 0, SIZE));

    assert!(!attaches(peer, RegionKind::Segment, 0, SIZE), "another kind");
    assert!(!attaches(peer, RegionKind::DeviceFifos, 2, SIZE), "another owner");
    assert!(!attaches(peer, RegionKind::DeviceFifos, 0, 1 << 20), "more than there is");
    let mut renamed = parts(|warning| panic!("{warning}"));
    renamed.shm.as_mut().unwrap().name = "other".into();
    for (setup, what) in [
        (CommInfo { id: 2, ..peer.clone() }, "communicator"),
        (CommInfo { key: [8; 32], ..peer.clone() }, "job"),
        (CommInfo { transports: Arc::new(renamed), ..peer.clone() }, "plugin"),
    ] {
        assert!(!attaches(&setup, RegionKind::DeviceFifos, 0, SIZE), "another {what}");
    }
}
