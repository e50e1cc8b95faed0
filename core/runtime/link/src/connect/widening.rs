//! Decides when a link on an IP network moves from one connection to several.
//!
//! Clouds cap each flow at a fraction of an adapter's rate, and the kernel caps each flow's window.
//! But connections cost descriptors and memory, and a rank with many busy peers has many flows
//! already. So a link widens only once it has carried large messages, and only a few links do.

use std::sync::Arc;

use oxccl_os::check_descriptors;

use super::PeerCtx;

/// How many connections carry the frames of a wide link.
pub(super) const WIDE_FLOWS: usize = 8;

/// The most wide links that a rank has.
const MAX_WIDE_LINKS: usize = 16;

/// How many bytes of large messages a link sends before it asks to widen. After each request, the
/// threshold doubles.
const WIDEN_AFTER: u64 = 4 << 20;

/// A link widens only if this many descriptors are free: enough for all the links that may be
/// widening at the same moment, and many more for the program.
const FREE_DESCRIPTORS: usize = MAX_WIDE_LINKS * WIDE_FLOWS + 64;

#[derive(Default)]
pub(super) struct Widening {
    requests: u32,
    /// Counts this link among the rank's wide links.
    slot: Option<Arc<()>>,
}

impl Widening {
    /// Whether this rank lets a link widen that has `flows` connections on `path`'s network.
    pub(super) fn allows(&self, ctx: &PeerCtx<'_>, path: usize, flows: usize) -> bool {
        let transports = &ctx.comm.transports;
        flows < WIDE_FLOWS
            && transports.net_options.flows.is_none()
            && ctx.is_ip_between_hosts(path)
            && (self.slot.is_some() || Arc::strong_count(&transports.wide_links) <= MAX_WIDE_LINKS)
            && check_descriptors(FREE_DESCRIPTORS).is_ok()
    }

    /// Whether it is time to ask again, for a link that has sent `bulk_bytes` of large messages.
    pub(super) fn is_due(&mut self, bulk_bytes: u64) -> bool {
        let is_due = bulk_bytes >> self.requests >= WIDEN_AFTER;
        self.requests += u32::from(is_due);
        is_due
    }

    /// Counts the link as wide. Many links may be due in the same call, so each counts from the
    /// moment that it asks.
    pub(super) fn reserve(&mut self, ctx: &PeerCtx<'_>) {
        self.slot.get_or_insert_with(|| ctx.comm.transports.wide_links.clone());
    }

    pub(super) fn release(&mut self) {
        self.slot = None;
    }
}
