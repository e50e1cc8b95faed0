//! What makes a link leave connections that have reported no error: a stall, or better connections.

use std::time::Instant;

use super::{ConnectState, LinkAndResources, NetConnectMsg, Phase};
use crate::{
    Counts, LinkError,
    connect::{
        Attempt, PeerCtx, error_log::describe_stall, paths::ActivePaths, stall_probe::ProbeFinding,
        widening::WIDE_FLOWS,
    },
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
        let best_path = (!self.attempt.lost).trailing_zeros() as usize;
        if self.attempt.flows() < WIDE_FLOWS
            && ctx.is_ip_between_hosts(best_path)
            && self.widening.is_due(link.bulk_bytes())
            && self.may_widen(ctx)?
        {
            self.widening.reserve(ctx);
            ctx.send(NetConnectMsg::Widen(self.attempt));
        }
        self.trials.start_if_due(ctx, self.attempt, link.progress(), now);
        match self.trials.advance(ctx, now) {
            Some(working) => self.improve(ctx, (link, resources), self.attempt.regaining(working)),
            None => Ok(()),
        }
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
        match self.probe.on_answer(link, counts, is_last) {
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
        }
        Ok(())
    }

    /// Handles the peer's request for more connections than `current` has.
    pub(super) fn on_widen(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        current: Attempt,
    ) -> Result<(), LinkError> {
        let is_up = matches!(self.phase, Phase::Up) && link.is_connected();
        if is_up && current == self.attempt && self.may_widen(ctx)? {
            self.widening.reserve(ctx);
            return self.improve(ctx, (link, resources), current.with_flows(WIDE_FLOWS));
        }
        ctx.send(NetConnectMsg::NotWidened);
        Ok(())
    }

    fn may_widen(&self, ctx: &PeerCtx<'_>) -> Result<bool, LinkError> {
        let ActivePaths { paths, .. } = self.active_paths(ctx)?;
        Ok(self.widening.allows(ctx, paths[0], paths.len()))
    }

    /// Leaves working connections for those of a `better` attempt.
    fn improve(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        better: Attempt,
    ) -> Result<(), LinkError> {
        self.disconnect(ctx, (link, resources), None, 0);
        self.attempt = better.next(0);
        self.begin(ctx, (link, resources))
    }
}
