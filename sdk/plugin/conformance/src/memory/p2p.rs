//! The rules for a `P2p`.

use oxccl_abi::{Handle, P2pBox, PluginBox, RegionBox};

use super::{MappedRegion, Mapper, exchange_with_peer};
use crate::{
    pattern,
    rule::Rule,
    worker::{TestContext, Watched, attempt, call, ensure, fail},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single(
        "p2p.allocate",
        |p| super::fresh(p, &*start(p)),
        "a new allocation is whole pages of zeros",
    )
    .basic(),
    Rule::paired(
        "p2p.share",
        |p| super::share(p, &*start(p)),
        "two processes see each other's writes",
    )
    .basic(),
    Rule::paired("p2p.freed", freed, "a stale mapping is readable and shows no other allocation"),
    Rule::paired(
        "p2p.unshare",
        unshare,
        "unshared pages keep their bytes, and miss a peer's writes",
    ),
    Rule::paired("p2p.read", read, "a peer reads just the bytes that it asks for"),
    Rule::paired("p2p.bounds", bounds, "a read past an exported buffer's end fails"),
    Rule::paired("p2p.dead-peer", dead_peer, "a read from a dead peer fails"),
    Rule::paired(
        "p2p.cleanup",
        |p| super::cleanup(p, &*start(p)),
        "an allocation ends with its last user",
    ),
    Rule::paired(
        "p2p.leaks",
        |p| super::leaks(p, &*start(p)),
        "a dropped allocation leaves nothing behind",
    ),
];

fn start(context: &TestContext) -> Watched<P2pBox> {
    context.start(PluginBox::p2p)
}

impl Mapper for P2pBox {
    fn make(&self, size: usize) -> MappedRegion {
        MappedRegion::new(call("allocate", || self.allocate(size)), size)
    }

    fn try_map(&self, handle: &Handle) -> Result<RegionBox, String> {
        attempt("map", || self.map(handle))
    }
}

fn freed(context: &TestContext) {
    const SIZE: usize = 70_001;
    let p2p = start(context);
    let (own, mut theirs) = p2p.pair(context, SIZE, 0);
    drop(own);
    let mut later: Vec<_> = (0..4).map(|_| p2p.make(SIZE)).collect();
    later.iter_mut().for_each(|mapping| pattern::fill(mapping.bytes(SIZE), 2));
    context.barrier();
    let old = pattern::make(SIZE, 1 - context.side);
    let is_clean = theirs.bytes(SIZE).iter().zip(old).all(|(&now, old)| now == old || now == 0);
    ensure!(is_clean, "it shows bytes that are neither its own nor zeros");
    context.barrier();
}

fn unshare(context: &TestContext) {
    let size = 2 * rustix::param::page_size();
    let p2p = start(context);
    let (mut own, mut theirs) = p2p.pair(context, size, 0);
    let address = own.0.address().expose_provenance();
    // SAFETY: the range is empty or is the allocation, which the peer leaves alone until the
    // barrier.
    let unshare = |size| attempt("unshare", || unsafe { p2p.unshare(address, size) });
    if unshare(0).is_err() {
        return context.note("pages cannot be unshared, so peers only read allocations");
    }
    unshare(size).unwrap_or_else(|why| fail(why));
    context.barrier();
    pattern::fill(theirs.bytes(size), 2);
    context.barrier();
    own.ensure_pattern(size, context.side, "unshared pages have changed");
}

/// Each side's view of a buffer that the other has exported.
struct PeerReader {
    p2p: Watched<P2pBox>,
    handle: Handle,
    /// The buffer that the peer reads, followed by bytes that it must not read.
    _exported: Vec<u8>,
}

impl PeerReader {
    /// Returns `None` if this machine forbids such reads. The runtime then works without them.
    fn start(context: &TestContext, size: usize) -> Option<Self> {
        let p2p = start(context);
        let exported = pattern::make(size + 64, context.side);
        let own = attempt("export", || p2p.export(exported.as_ptr().expose_provenance(), size));
        let handle = exchange_with_peer(context, own.clone().unwrap_or(Handle([0; _])));
        let denial = Self::either(context, own.err());
        let reader = Self { p2p, handle, _exported: exported };
        let denial = denial.or_else(|| Self::either(context, reader.read(0, &mut [0]).err()));
        match denial {
            Some(why) if context.side == 0 => {
                context.note(format!("reads are refused here: {why}"))
            }
            Some(_) => {}
            None => return Some(reader),
        }
        None
    }

    /// This side's error, or else the peer's.
    fn either(context: &TestContext, error: Option<String>) -> Option<String> {
        let theirs = context.exchange_with_peer(&error);
        error.or(theirs)
    }

    fn read(&self, offset: usize, target: &mut [u8]) -> Result<(), String> {
        let address = target.as_mut_ptr();
        let size = target.len();
        // SAFETY: `target` is an exclusive slice of `size` bytes.
        attempt("read", || unsafe { self.p2p.read(&self.handle, offset, address, size) })
    }
}

fn read(context: &TestContext) {
    let size = context.options.largest;
    let Some(reader) = PeerReader::start(context, size) else { return };
    let theirs = pattern::make(size, 1 - context.side);
    for range in [0..1, 0..size, 1..4095, size - 3..size, 77..77] {
        let mut target = vec![0; range.len()];
        reader.read(range.start, &mut target).unwrap_or_else(|why| fail(why));
        ensure!(target == theirs[range.clone()], "a read of bytes {range:?} gave others");
    }
    context.barrier();
}

fn bounds(context: &TestContext) {
    let Some(reader) = PeerReader::start(context, 100) else { return };
    for (offset, size) in [(0, 101), (100, 1), (usize::MAX, 2)] {
        let is_refused = reader.read(offset, &mut vec![0; size]).is_err();
        ensure!(is_refused, "{size} bytes were read from offset {offset} in a buffer of 100");
    }
    context.barrier();
}

fn dead_peer(context: &TestContext) {
    let Some(reader) = PeerReader::start(context, 100) else { return };
    context.kill_second();
    ensure!(reader.read(0, &mut [0; 100]).is_err(), "it succeeded");
}
