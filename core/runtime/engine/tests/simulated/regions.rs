//! The handshake for shared memory, which links and devices both use.

use std::sync::Arc;

use oxccl_link::{CommInfo, RegionHandle, RegionKind};

use crate::one_thread::{engines, transports};

const SIZE: usize = 8192;

#[test]
fn a_region_is_attached_only_as_what_its_owner_offered() {
    let (engines, _) = engines(3, "", |warning| panic!("{warning}"));
    let owner = engines[0].comm_info();
    let peer = engines[1].comm_info();
    let (_region, offer) =
        RegionHandle::create(owner, RegionKind::DeviceFifos, SIZE).unwrap().unwrap();
    let attaches = |comm: &CommInfo, kind, owner, size| {
        offer.attach(comm, kind, owner, size).unwrap().is_some()
    };
    assert!(attaches(peer, RegionKind::DeviceFifos, 0, SIZE));

    assert!(!attaches(peer, RegionKind::Segment, 0, SIZE), "another kind");
    assert!(!attaches(peer, RegionKind::DeviceFifos, 2, SIZE), "another owner");
    assert!(!attaches(peer, RegionKind::DeviceFifos, 0, 1 << 20), "more than there is");
    let mut renamed = transports(|warning| panic!("{warning}"));
    renamed.shm.as_mut().unwrap().name = "other".into();
    for (comm, what) in [
        (CommInfo { id: 2, ..peer.clone() }, "communicator"),
        (CommInfo { key: [8; 32], ..peer.clone() }, "job"),
        (CommInfo { transports: Arc::new(renamed), ..peer.clone() }, "plugin"),
    ] {
        assert!(!attaches(&comm, RegionKind::DeviceFifos, 0, SIZE), "another {what}");
    }
}
