//! Connects one network link and keeps it connected: decides when to reconnect, and which paths to
//! give up. The first connection is just the first attempt, which resumes the link from frame zero.
//!
//! Either rank may start an attempt by sending a [`ConnectRequest`]. A rank that gets a request for
//! a different attempt from its own moves to the later number, and gives up every path that either
//! rank has given up. So the two ranks always converge on one attempt.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    PeerCtx,
    error_log::ErrorLog,
    handshake::{AttemptResult, ConnectRequest, Handshake, HandshakeReport},
    link_name,
    paths::{ActivePaths, PathSet, paths_in, set_of},
    stall_probe::StallProbe,
};
use crate::{
    Counts, LinkError, LinkResources,
    net::{ConnSet, NetLink},
};

/// How many attempts in a row may fail on a path before it is given up, if there are other paths.
const MAX_FAILURES: u32 = 3;
/// The same limit, if there are no other paths.
const MAX_FAILURES_ON_LAST_PATH: u32 = 9;

/// How many times in a row a network may connect and then fail to deliver the same frame.
const MAX_STALLED_RESUMES: u32 = 8;

/// The pause before reconnecting. It doubles with each retry in a row, up to `DOUBLINGS` times.
const PAUSE: Duration = Duration::from_millis(2);
const DOUBLINGS: u32 = 7;

/// Identifies one attempt to connect a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    number: u64,
    /// The paths that are given up.
    pub(super) lost: PathSet,
}

impl Attempt {
    pub(super) fn to_words(self) -> [u64; 3] {
        [self.number, self.lost as u64, (self.lost >> 64) as u64]
    }
}

/// The control messages that the two ends of a network link exchange.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum NetConnectMsg {
    ConnectRequest(ConnectRequest),
    Report(Attempt, HandshakeReport),
    /// Asks for `Counts`.
    Probe,
    Counts(Counts),
}

#[derive(Default)]
enum Phase {
    /// Waiting to reconnect: the further paths to give up, and when the wait began.
    Down(PathSet, Option<Instant>),
    Connecting(Box<Handshake>),
    Up,
    /// Not yet opened, or the peer has gone.
    #[default]
    Idle,
}

/// A link, with the resources that it shares with the engine's other links.
pub(super) type LinkAndResources<'a> = (&'a mut NetLink, &'a mut LinkResources);

#[derive(Default)]
pub(super) struct ConnectState {
    attempt: Attempt,
    phase: Phase,
    /// The paths that were lost when the link was last up, if it has been.
    lost_when_up: Option<PathSet>,
    failures: BTreeMap<usize, u32>,
    stalled_resumes: u32,
    /// The link's progress when its connections last failed. `retries` counts the attempts since it
    /// last changed.
    progress: u64,
    retries: u32,
    probe: StallProbe,
    error_log: ErrorLog,
}

impl ConnectState {
    /// Drops the link's connections, and asks the peer to join the current attempt.
    pub(super) fn begin(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
    ) -> Result<(), LinkError> {
        link.disconnect(resources);
        self.phase = Phase::Idle;

        // A network whose plugin has panicked is never tried again.
        while let net = self.active_paths(ctx)?.net
            && let Some(panic) = ctx.comm.transports.nets[net].first_panic()
        {
            self.error_log.note_break(&panic);
            self.attempt.lost |= ctx.paths.all(|path| path.net == net);
        }
        let attempt = (self.attempt, self.active_paths(ctx)?);
        let handshake = Handshake::begin(ctx, attempt, link.counts(), &mut self.error_log);
        self.phase = Phase::Connecting(Box::new(handshake));
        Ok(())
    }

    fn active_paths(&self, ctx: &PeerCtx<'_>) -> Result<ActivePaths, LinkError> {
        ctx.paths.active_paths(self.attempt.lost).ok_or_else(|| match ctx.paths.active_paths(0) {
            Some(_) => LinkError::new(self.error_log.describe(ctx, self.attempt.lost)),
            None => LinkError::new(
                "they cannot share memory and have no network in common; check that both load \
                 the same network plugins, and have the same NCCL_NET",
            ),
        })
    }

    /// Handles a control message from the peer's end of the link.
    pub(super) fn on_message(
        &mut self,
        ctx: &PeerCtx<'_>,
        ends: LinkAndResources<'_>,
        message: NetConnectMsg,
    ) -> Result<(), LinkError> {
        let (link, resources) = ends;
        match (message, &mut self.phase) {
            (NetConnectMsg::ConnectRequest(request), phase) => {
                // Merge the peer's attempt with ours, and restart if that changes ours.
                let theirs = request.attempt;
                let number = self.attempt.number.max(theirs.number);
                let mut merged = Attempt { number, lost: self.attempt.lost | theirs.lost };
                let is_new = merged != self.attempt;
                if is_new {
                    merged.lost |= if let Phase::Down(to_drop, _) = phase { *to_drop } else { 0 };
                    let why = link.take_broken();
                    self.disconnect(ctx, (link, resources), why.as_deref(), 0)?;
                }
                self.error_log.note_peers(ctx, request.why.as_deref());
                if is_new {
                    self.attempt = merged;
                    self.begin(ctx, (link, resources))?;
                }

                // Connect only when both ranks are on the very same attempt.
                if let Phase::Connecting(handshake) = &mut self.phase
                    && theirs == self.attempt
                {
                    handshake.handle_request(ctx, request, &mut self.error_log);
                }
            }
            (NetConnectMsg::Report(attempt, report), Phase::Connecting(handshake))
                if attempt == self.attempt =>
            {
                self.error_log.note_peers(ctx, report.why.as_deref());
                handshake.on_report(report);
            }
            (NetConnectMsg::Probe, _) => {
                resources.needs_service = true;
                ctx.send(NetConnectMsg::Counts(link.counts()));
            }
            (NetConnectMsg::Counts(counts), Phase::Up) => {
                let active_paths = self.active_paths(ctx)?;
                let is_last = ctx
                    .paths
                    .active_paths(self.attempt.lost | 1 << active_paths.paths[0])
                    .is_none();
                if let Some(rail) = self.probe.on_answer(link, counts, is_last) {
                    // A rail that connects and then carries nothing would be retried for ever.
                    let is_dead_path = self.stalled_resumes > 0 && self.progress == link.progress();
                    let to_drop =
                        if is_dead_path && !is_last { 1 << active_paths.paths[rail] } else { 0 };
                    self.disconnect(
                        ctx,
                        (link, resources),
                        Some("what was sent did not arrive"),
                        to_drop,
                    )?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Drops the connections. `why` is this rank's reason, or none if the peer asked for it.
    fn disconnect(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        why: Option<&str>,
        to_drop: PathSet,
    ) -> Result<(), LinkError> {
        link.disconnect(resources);
        if mem::replace(&mut self.progress, link.progress()) != link.progress() {
            (self.error_log, self.retries) = Default::default();
        }
        if let Some(why) = why {
            oxccl_log::info!(INIT | NET, ctx.comm.rank, "reconnecting to rank {}: {why}", ctx.peer);

            self.error_log.note_break(why);
        }
        self.phase = Phase::Down(to_drop, None);
        Ok(())
    }

    /// Drops an attempt that the peer will never answer.
    pub(super) fn abandon(&mut self) {
        if self.is_connecting() {
            self.phase = Phase::Idle;
        }
    }

    pub(super) fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Down(..) | Phase::Connecting(_))
    }

    /// Advances the current attempt, or starts an attempt if the link needs one.
    pub(super) fn poll(
        &mut self,
        ctx: &PeerCtx<'_>,
        ends: LinkAndResources<'_>,
        now: Instant,
    ) -> Result<(), LinkError> {
        let (link, resources) = ends;
        if let Some(why) = link.take_broken() {
            self.disconnect(ctx, (link, resources), Some(&why), 0)?;
        }
        match &mut self.phase {
            Phase::Down(to_drop, since) => {
                let pause = PAUSE * ((1 << self.retries.min(DOUBLINGS)) - 1);
                if now >= *since.get_or_insert(now) + pause {
                    let number = self.attempt.number.saturating_add(1);
                    self.attempt = Attempt { number, lost: self.attempt.lost | *to_drop };
                    self.retries += 1;
                    self.begin(ctx, (link, resources))?;
                }
            }
            Phase::Connecting(handshake) => {
                let has_worked = self.lost_when_up.is_some();
                let outcome = handshake.advance(ctx, has_worked, &mut self.error_log, now);
                // Neither another attempt nor another path would avoid a system limit.
                if let Some(limit) = handshake.limit {
                    let peer = ctx.oob.name(ctx.peer);
                    return Err(LinkError::exhausted(
                        format!("open a connection to {peer}"),
                        limit,
                    ));
                }
                match outcome {
                    Some(AttemptResult::Connected(conns, peer)) => {
                        self.resume(ctx, (link, resources), conns, peer)?
                    }
                    Some(AttemptResult::Failed { failed, silent }) => {
                        self.count_failure(ctx, failed, silent)
                    }
                    None => {}
                }
            }
            Phase::Up if self.probe.is_due(link, now) => ctx.send(NetConnectMsg::Probe),
            Phase::Up | Phase::Idle => {}
        }
        Ok(())
    }

    /// Counts a failed attempt against the paths that failed it.
    fn count_failure(&mut self, ctx: &PeerCtx<'_>, failed: PathSet, silent: PathSet) {
        let is_last = ctx.paths.active_paths(self.attempt.lost | failed).is_none();
        let limit = if is_last { MAX_FAILURES_ON_LAST_PATH } else { MAX_FAILURES };

        // An attempt that got no answer has already waited long, so it counts as several failures.
        // The exception is the last paths of a link that has worked, which may be in an outage.
        let counts_more = if is_last && self.lost_when_up.is_some() { 0 } else { silent };

        // Only failures in a row count. Give up the paths that reach the limit.
        self.failures.retain(|&path, _| failed & 1 << path != 0);
        let is_exhausted = |&path: &usize| {
            let failures = self.failures.entry(path).or_default();
            *failures += if counts_more & 1 << path != 0 { MAX_FAILURES } else { 1 };
            *failures >= limit
        };
        self.phase = Phase::Down(set_of(paths_in(failed).filter(is_exhausted)), None);
    }

    /// Resumes the link on new connections.
    fn resume(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        conns: ConnSet,
        peer: Counts,
    ) -> Result<(), LinkError> {
        let active_paths = self.active_paths(ctx)?;
        let lost = self.attempt.lost;
        let name = &ctx.comm.transports.nets[active_paths.net].name;
        let rank = ctx.comm.rank;
        let was_stalled = link.resume(resources, name, conns, peer);
        let newly_lost = lost & !self.lost_when_up.replace(lost).unwrap_or(0);
        self.stalled_resumes =
            if was_stalled && newly_lost == 0 { self.stalled_resumes + 1 } else { 0 };
        self.phase = Phase::Up;
        self.failures.clear();
        self.probe.reset();
        let link_name = link_name(ctx.comm, ctx.peer, ctx.class);
        oxccl_log::info!(INIT | NET, rank, "{link_name} via NET/{name}");
        self.error_log.warn(ctx, newly_lost & ctx.paths.all(|_| true), &active_paths);
        if self.stalled_resumes == MAX_STALLED_RESUMES {
            let to_drop = ctx.paths.all(|path| path.net == active_paths.net);
            self.disconnect(
                ctx,
                (link, resources),
                Some("it keeps failing on the same frame"),
                to_drop,
            )?;
        }
        Ok(())
    }
}
