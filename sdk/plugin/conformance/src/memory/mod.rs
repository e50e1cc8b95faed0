//! The rules for a `Shm` and a `P2p`, and the tests that the two share.

pub(crate) mod p2p;
pub(crate) mod shm;

use std::slice;

use oxccl_abi::{Handle, RegionBox};

use crate::{
    leaks, pattern,
    worker::{TestContext, Watched, ensure, fail},
};

/// Memory that the plugin has mapped.
struct MappedRegion(Watched<RegionBox>);

impl MappedRegion {
    /// Wraps a region, and fails unless it is aligned and has at least `size` bytes.
    fn new(region: RegionBox, size: usize) -> Self {
        let address = region.address();
        let found = region.size();
        ensure!(found >= size, "a region of {size} bytes has only {found}");
        let is_aligned =
            !address.is_null() && address.addr().is_multiple_of(rustix::param::page_size());
        ensure!(is_aligned, "a region starts at {address:?}, which is not the start of a page");
        Self(Watched::new(region))
    }

    /// The first `size` bytes. The peer must not access them meanwhile.
    fn bytes(&mut self, size: usize) -> &mut [u8] {
        // SAFETY: a region is readable and writable while it lives, and the two sides take turns.
        unsafe { &mut slice::from_raw_parts_mut(self.0.address(), self.0.size())[..size] }
    }

    fn ensure_pattern(&mut self, size: usize, seed: usize, otherwise: &str) {
        ensure!(pattern::mismatch(self.bytes(size), seed).is_none(), "{otherwise}");
    }
}

/// Exchanges handles with the peer.
fn exchange_with_peer(context: &TestContext, handle: Handle) -> Handle {
    Handle(
        context.exchange_with_peer(&handle.0.to_vec()).try_into().expect("handles are of one size"),
    )
}

/// A component that creates memory for peers to map.
trait Mapper {
    fn make(&self, size: usize) -> MappedRegion;

    fn try_map(&self, handle: &Handle) -> Result<RegionBox, String>;

    /// Creates `size` bytes filled with this side's pattern, and maps the peer's.
    fn pair(
        &self,
        context: &TestContext,
        size: usize,
        seed: usize,
    ) -> (MappedRegion, MappedRegion) {
        let mut own = self.make(size);
        pattern::fill(own.bytes(size), seed + context.side);
        let theirs = self.try_map(&exchange_with_peer(context, own.0.handle()));
        let theirs = MappedRegion::new(theirs.unwrap_or_else(|why| fail(why)), size);
        context.barrier();
        (own, theirs)
    }
}

/// Sizes that are, and are not, whole pages.
fn sizes(context: &TestContext) -> [usize; 4] {
    [1, 4096, 70_001, context.options.largest]
}

fn fresh(context: &TestContext, mapper: &impl Mapper) {
    // Run twice, since reused memory is the most likely to be dirty.
    for size in sizes(context).repeat(2) {
        let mut mapping = mapper.make(size);
        let is_zero = mapping.bytes(size).chunks(4096).all(|part| *part == [0; 4096][..part.len()]);
        ensure!(is_zero, "a new region of {size} bytes is not all zeros");
        mapping.bytes(size).fill(1);
    }
}

fn share(context: &TestContext, mapper: &impl Mapper) {
    let sizes = sizes(context).into_iter().enumerate();
    let mut all: Vec<_> =
        sizes.map(|(n, size)| (n * 4, size, mapper.pair(context, size, n * 4))).collect();
    for (seed, size, (_, theirs)) in &mut all {
        theirs.ensure_pattern(*size, *seed + 1 - context.side, "a mapping lacks its owner's bytes");
        pattern::fill(theirs.bytes(*size), *seed + 2);
    }
    context.barrier();
    for (seed, size, (own, _)) in &mut all {
        own.ensure_pattern(*size, *seed + 2, "what a peer wrote did not reach the owner");
    }
    context.barrier();
}

fn cleanup(context: &TestContext, mapper: &impl Mapper) {
    let own = mapper.make(4096);
    let theirs = exchange_with_peer(context, own.0.handle());
    context.kill_second();
    let is_gone = mapper.try_map(&theirs).map(Watched::new).is_err();
    ensure!(is_gone, "a region can still be mapped after its only user was killed");
}

fn leaks(context: &TestContext, mapper: &impl Mapper) {
    leaks::ensure_no_leak(context, || drop(mapper.pair(context, 70_001, 0)));
}
