//! Finds out whether lost paths work again, without disturbing the link.
//!
//! From time to time the lower rank starts a *trial*: a handshake on lost paths, whose connections
//! are dropped as soon as they are up. The link then reconnects with the paths that answered.

use std::time::{Duration, Instant};

use super::{
    Attempt, PeerCtx,
    error_log::ErrorLog,
    handshake::{AttemptResult, ConnectRequest, Handshake, HandshakeReport, Patience},
    paths::PathSet,
};
use crate::Counts;

/// The wait before a trial. It doubles with each trial in a row that fails, up to 32 s.
const INTERVAL: Duration = Duration::from_secs(2);
const MAX_FAILURE_DOUBLINGS: u32 = 4;

/// A path may pass a trial and then fail again, and each such failure stalls the link. So each
/// return also makes the wait four times as long, up to this many times.
const MAX_RETURNS_COUNTED: u32 = 3;
/// Returns are forgotten after this long without another.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Trials {
    running: Option<Box<Handshake>>,
    started: u64,
    failures: u32,
    recent_returns: u32,
    last_return: Option<Instant>,
    /// When the wait for the next trial began, and the link's progress then.
    since: Option<(Instant, u64)>,
}

impl Trials {
    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Ends any trial. Both ranks do so whenever the link reconnects.
    pub(super) fn cancel(&mut self) {
        self.running = None;
        self.since = None;
    }

    /// Starts a trial if that is due, on a link that is up on `current`. An idle link needs none.
    pub(super) fn start_if_due(
        &mut self,
        ctx: &PeerCtx<'_>,
        current: Attempt,
        progress: u64,
        now: Instant,
    ) {
        if current.lost == 0 || ctx.comm.rank > ctx.peer || self.is_running() {
            return;
        }
        if self.last_return.take_if(|last| now >= *last + FORGET_AFTER).is_some() {
            self.recent_returns = 0;
        }
        let doublings = self.failures.min(MAX_FAILURE_DOUBLINGS)
            + 2 * self.recent_returns.min(MAX_RETURNS_COUNTED);
        let (since, progress_then) = *self.since.get_or_insert((now, progress));
        if now < since + INTERVAL * (1 << doublings) || progress == progress_then {
            return;
        }
        self.since = None;

        // A handshake covers one network, so the networks take turns.
        let mut sets = ctx.paths.worth_regaining(current.lost);
        sets.retain(|&set| ctx.adapter(set.trailing_zeros() as usize).net.first_panic().is_none());
        if !sets.is_empty() {
            self.started += 1;
            let tried = sets[self.started as usize % sets.len()];
            self.begin(ctx, current.trial(self.started, tried));
        }
    }

    fn begin(&mut self, ctx: &PeerCtx<'_>, trial: Attempt) {
        self.running = ctx.paths.first_network_of(!trial.lost).map(|paths| {
            let log = &mut ErrorLog::default();
            Box::new(Handshake::begin(ctx, (trial, paths), (Counts::default(), false), log))
        });
    }

    /// Handles the peer's request for a trial.
    pub(super) fn on_request(&mut self, ctx: &PeerCtx<'_>, request: ConnectRequest) {
        if ctx.comm.rank > ctx.peer {
            self.begin(ctx, request.attempt);
        }
        if let Some(handshake) = self.running.as_mut().filter(|it| it.attempt == request.attempt) {
            handshake.handle_request(ctx, request, &mut ErrorLog::default());
        }
    }

    pub(super) fn on_report(&mut self, trial: Attempt, report: HandshakeReport) {
        if let Some(handshake) = self.running.as_mut().filter(|it| it.attempt == trial) {
            handshake.on_report(report);
        }
    }

    /// Advances the trial. On the lower rank, returns the paths that it has shown to work.
    pub(super) fn advance(&mut self, ctx: &PeerCtx<'_>, now: Instant) -> Option<PathSet> {
        let handshake = self.running.as_mut()?;
        let tried = handshake.active_paths.set();
        let working =
            match handshake.advance(ctx, Patience::TRIAL, &mut ErrorLog::default(), now)? {
                AttemptResult::Connected(..) => tried,
                AttemptResult::Failed { failed, .. } => tried & !failed,
            };
        self.running = None;
        // A trial counts as failed until the link has returned, which the peer must agree to.
        self.failures = self.failures.saturating_add(1);
        (working != 0 && ctx.comm.rank < ctx.peer).then_some(working)
    }

    /// Records that the link is returning to paths that have passed a trial.
    pub(super) fn note_return(&mut self, now: Instant) {
        self.failures = 0;
        self.recent_returns += 1;
        self.last_return = Some(now);
    }
}
