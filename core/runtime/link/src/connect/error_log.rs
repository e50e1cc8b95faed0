//! Records why a network link's connections failed, and words that for the user.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use super::{
    PeerCtx,
    paths::{ActivePaths, PathSet, paths_in},
};

/// The most bytes of a reason that are kept, or sent.
const MAX_REASON_BYTES: usize = 1024;

/// How many different reasons are kept: the first ones, and the last.
const MAX_REASONS: usize = 4;

/// Why connections have failed since the link last carried a frame.
#[derive(Default)]
pub(super) struct ErrorLog {
    reasons: Vec<String>,
    /// Why this rank dropped its connections, until the peer has been told.
    unsent: Option<String>,
}

impl ErrorLog {
    /// Records a reason, and returns it, truncated if need be.
    pub(super) fn note(&mut self, reason: &str) -> String {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        if !self.reasons.iter().any(|known| known == reason) {
            self.reasons.truncate(MAX_REASONS - 1);
            self.reasons.push(reason.into());
        }
        reason.into()
    }

    /// Records why this rank drops its connections.
    pub(super) fn note_break(&mut self, reason: &str) {
        self.unsent = Some(self.note(reason));
    }

    /// Records a reason that the peer gave.
    pub(super) fn note_peers(&mut self, ctx: &PeerCtx<'_>, reason: Option<&str>) {
        if let Some(reason) = reason.filter(|&new| self.reasons.iter().all(|known| known != new)) {
            self.note(&format!("rank {} says: {reason}", ctx.peer));
        }
    }

    pub(super) fn take_unsent(&mut self) -> Option<String> {
        self.unsent.take()
    }

    /// Says that the `lost` paths failed, and why.
    pub(super) fn describe(&self, ctx: &PeerCtx<'_>, lost: PathSet) -> String {
        format!("{} failed between them ({})", name(ctx, lost), self.reasons.join("; "))
    }

    /// Says that the link is reconnecting on `active_paths`, and why.
    pub(super) fn describe_outage(&self, ctx: &PeerCtx<'_>, active_paths: &ActivePaths) -> String {
        format!("{} is down ({})", name(ctx, active_paths.set()), self.reasons.join("; "))
    }

    /// Warns that a link continues over `active_paths` without the `lost` paths, unless this rank
    /// has already warned about all their adapters.
    pub(super) fn warn(&self, ctx: &PeerCtx<'_>, lost: PathSet, active_paths: &ActivePaths) {
        let is_new = |&path: &usize| {
            let adapter = ctx.adapter(path);
            let bit = 1 << (adapter.rail % 64);
            adapter.net.warned.fetch_or(bit, Relaxed) & bit == 0
        };
        if paths_in(lost).filter(is_new).count() > 0 {
            let [me, peer] = [ctx.comm.rank, ctx.peer].map(|rank| ctx.oob.name(rank));
            (ctx.comm.transports.warn)(&format!(
                "{me} and {peer} continue over {}, since {}",
                name(ctx, active_paths.set()),
                self.describe(ctx, lost)
            ));
        }
    }
}

/// Says that connections on `active_paths` are up, and do not deliver.
pub(super) fn describe_stall(ctx: &PeerCtx<'_>, active_paths: &ActivePaths) -> String {
    format!(
        "{} is connected, but data that was sent does not arrive. Check the MTU and any firewall \
         on that route",
        name(ctx, active_paths.set())
    )
}

/// Says that connections on `active_paths` are taking long to be made.
pub(super) fn describe_slow_start(ctx: &PeerCtx<'_>, active_paths: &ActivePaths) -> String {
    format!("{} is still connecting", name(ctx, active_paths.set()))
}

/// Says that a network has lost a send's completion, and warns of that once for each network.
pub(super) fn warn_of_stuck_send(ctx: &PeerCtx<'_>, active_paths: &ActivePaths) -> String {
    let why =
        format!("{} delivered a send, but did not complete it", name(ctx, active_paths.set()));
    if !ctx.comm.transports.nets[active_paths.net].has_lost_completion.swap(true, Relaxed) {
        let [me, peer] = [ctx.comm.rank, ctx.peer].map(|rank| ctx.oob.name(rank));
        (ctx.comm.transports.warn)(&format!(
            "{me} reconnects to {peer}, since {why}. That is most likely a fault in the network's \
             plugin"
        ));
    }
    why
}

/// The adapters at both ends of some paths, this rank's first, as in `network a on a0, a1 to a0 and
/// network b on b0 to b1`.
fn name(ctx: &PeerCtx<'_>, paths: PathSet) -> String {
    let paths = Vec::from_iter(paths_in(paths & ctx.paths.all(|_| true)));
    let list = |names: BTreeSet<String>| Vec::from_iter(names).join(", ");
    let network = |paths: &[usize]| {
        let own = list(paths.iter().map(|&path| ctx.adapter(path).name()).collect());
        let theirs = paths.iter().map(|&path| ctx.paths.get(path).peer_adapter.clone());
        let net = &ctx.adapter(paths[0]).net.name;
        format!("network {net} on {own} to {}", list(theirs.collect()))
    };
    let networks = paths.chunk_by(|&a, &b| ctx.paths.get(a).net == ctx.paths.get(b).net);
    Vec::from_iter(networks.map(network)).join(" and ")
}
