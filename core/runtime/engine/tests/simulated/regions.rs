//! The handshake for shared memory, which links and devices both use.

use std::sync::Arc;

use oxccl_link::{RegionKind, RegionOffer, Setup};

use crate::one_thread::{engines, parts};

const SIZE: usize = 8192;

#[test]
fn a_region_is_attached_only_as_what_its_owner_offered() {
    let (engines, _) = engines(3, "", |warning| panic!("{warning}"));
    let (owner, peer) = (engines[0].setup(), engines[1].setup());
    let (_region, offer) = RegionOffer::create(owner, RegionKind::Pipes, SIZE).unwrap().unwrap();
    let attaches = |setup: &Setup, kind, owner, size| {
        offer.attach(setup, kind, owner, size).unwrap().is_some()
    };
    assert!(attaches(peer, RegionKind::Pipes, 0, SIZE));

    assert!(!attaches(peer, RegionKind::Segment, 0, SIZE), "another kind");
    assert!(!attaches(peer, RegionKind::Pipes, 2, SIZE), "another owner");
    assert!(!attaches(peer, RegionKind::Pipes, 0, 1 << 20), "more than there is");
    let mut renamed = parts(|warning| panic!("{warning}"));
    renamed.shm.as_mut().unwrap().name = "other".into();
    for (setup, what) in [
        (Setup { id: 2, ..peer.clone() }, "communicator"),
        (Setup { key: [8; 32], ..peer.clone() }, "job"),
        (Setup { parts: Arc::new(renamed), ..peer.clone() }, "plugin"),
    ] {
        assert!(!attaches(&setup, RegionKind::Pipes, 0, SIZE), "another {what}");
    }
}
