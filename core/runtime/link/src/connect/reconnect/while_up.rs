//! What makes a link leave connections that still carry frames, or seem to: a stall, lost
//! acknowledgements, or better connections.

use std::time::Instant;

use super::{ConnectState, LinkAndResources, NetConnectMsg, Phase};
use crate::{
    Counts, LinkError,
    connect::{
        Attempt, PeerCtx,
        change::ChangeMsg,
        error_log::{describe_stall, warn_of_stuck_send},
        paths::ActivePaths,
        stall_probe::{DropPolicy, ProbeFinding},
        widening::WIDE_FLOWS,
    },
    net::NetLink,
};

impl ConnectState {
    /// Watches a link that is up for a stall, and for a chance of better connections.
    pub(super) fn poll_up(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        now: Instant,
    ) -> Result<(), LinkError> {
        if self.probe.is_due(link, now) {
            ctx.send(NetConnectMsg::Probe);
        }

        // The peer may have exited and left frames to be read. So the peer starts the reconnection.
        if let Some(why) = link.take_ack_failure() {
            self.ack_failure = Some(why);
            ctx.send(NetConnectMsg::AcksFailed(self.attempt));
        }

        if let Some(better) = self.find_better_attempt(ctx, link, now) {
            self.changes.request(ctx, link, (self.attempt, better), now);
        }
        if let Some(better) = self.changes.advance(ctx, link, now) {
            if better.lost != self.attempt.lost {
                self.trials.note_return(now);
            }
            self.disconnect(ctx, (link, resources), None, 0);
            self.attempt = better.next(0);
            self.begin(ctx, (link, resources))?;
        }
        Ok(())
    }

    /// An attempt with paths that have passed a trial, or with more connections if those are due.
    fn find_better_attempt(
        &mut self,
        ctx: &PeerCtx<'_>,
        link: &NetLink,
        now: Instant,
    ) -> Option<Attempt> {
        self.trials.start_if_due(ctx, self.attempt, link.progress(), now);
        if let Some(working) = self.trials.advance(ctx, now) {
            return Some(self.attempt.regaining(working));
        }
        if self.attempt.flows() >= WIDE_FLOWS || self.changes.is_pending() {
            return None;
        }
        // Any earlier request to widen has come to nothing.
        if self.attempt.flows() == 1 {
            self.widening.release();
        }
        let best_path = (!self.attempt.lost).trailing_zeros() as usize;
        let widens = ctx.is_ip_between_hosts(best_path)
            && self.widening.is_due(link.bulk_bytes())
            && self.try_reserve_wide_link(ctx);
        widens.then(|| self.attempt.with_flows(WIDE_FLOWS))
    }

    /// Handles the peer's answer to a probe.
    pub(super) fn on_counts(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        counts: Counts,
    ) -> Result<(), LinkError> {
        let active_paths = self.active_paths(ctx)?;
        let is_last = self.are_last(ctx, 1 << active_paths.paths[0]);
        let policy = match is_last {
            _ if ctx.needs_patience(&active_paths) => DropPolicy::Never,
            true => DropPolicy::Late,
            false => DropPolicy::Soon,
        };
        match self.probe.on_answer(link, counts, policy) {
            ProbeFinding::Nothing => {}
            ProbeFinding::Healthy => link.set_stall(None),
            ProbeFinding::Stalled => link.set_stall(Some(describe_stall(ctx, &active_paths))),
            ProbeFinding::Dead { rail } => {
                // A rail that connects and then carries nothing would be retried for ever.
                let is_dead_path = self.stalled_resumes > 0 && self.progress == link.progress();
                let to_drop =
                    if is_dead_path && !is_last { 1 << active_paths.paths[rail] } else { 0 };
                let why = "what was sent did not arrive";
                self.disconnect(ctx, (link, resources), Some(why), to_drop);
            }
            ProbeFinding::StuckSend => {
                let why = warn_of_stuck_send(ctx, &active_paths);
                self.disconnect(ctx, (link, resources), Some(&why), 0);
            }
        }
        Ok(())
    }

    /// Handles the peer's message about a change of connections.
    pub(super) fn on_change(&mut self, ctx: &PeerCtx<'_>, link: &mut NetLink, message: ChangeMsg) {
        let accepts = match message {
            ChangeMsg::Request { from, flows, .. } => {
                matches!(self.phase, Phase::Up)
                    && from == self.attempt
                    && (flows == from.flows() || self.try_reserve_wide_link(ctx))
            }
            _ => false,
        };
        self.changes.on_message(ctx, link, message, accepts);
    }

    /// Counts the link among this rank's wide links, unless it may not widen.
    fn try_reserve_wide_link(&mut self, ctx: &PeerCtx<'_>) -> bool {
        let allows = |ActivePaths { paths, .. }| self.widening.allows(ctx, paths[0], paths.len());
        let is_allowed = self.active_paths(ctx).is_ok_and(allows);
        if is_allowed {
            self.widening.reserve(ctx);
        }
        is_allowed
    }
}
