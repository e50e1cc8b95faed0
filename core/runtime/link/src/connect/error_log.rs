//! Records why a network link's connections failed, and words that for the user.

use std::sync::atomic::Ordering::Relaxed;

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

    /// Warns that a link continues over `active_paths` without the `lost` paths, unless this rank
    /// has already warned about all their adapters.
    pub(super) fn warn(&self, ctx: &PeerCtx<'_>, lost: PathSet, active_paths: &ActivePaths) {
        let is_new = |&path: &usize| {
            let adapter = ctx.adapter(path);
            let bit = 1 << adapter.rail;
            adapter.net.warned.fetch_or(bit, Relaxed) & bit == 0
        };
        if paths_in(lost).filter(is_new).count() > 0 {
            let [me, peer] = [ctx.comm.rank, ctx.peer].map(|rank| ctx.oob.name(rank));
            (ctx.comm.transports.warn)(&format!(
                "{me} and {peer} continue over {}, since {}",
                name(ctx, super::paths::set_of(active_paths.paths.iter().copied())),
                self.describe(ctx, lost)
            ));
        }
    }
}

/// This rank's adapters on some paths, as in `network a on a0, a1 and network b on b0`.
fn name(ctx: &PeerCtx<'_>, paths: PathSet) -> String {
    let mut rails: Vec<usize> = paths_in(paths & ctx.paths.all(|_| true)).collect();
    let place = |&path: &usize| (ctx.paths.get(path).net, ctx.paths.get(path).rail);
    rails.sort_by_key(place);
    rails.dedup_by_key(|path| place(path));
    let network = |paths: &[usize]| {
        let names: Vec<String> = paths.iter().map(|&path| ctx.adapter(path).name()).collect();
        format!("network {} on {}", ctx.adapter(paths[0]).net.name, names.join(", "))
    };
    let networks = rails.chunk_by(|a, b| place(a).0 == place(b).0).map(network);
    networks.collect::<Vec<_>>().join(" and ")
}
