//! Connects one network link and keeps it connected: decides when to reconnect, and which paths to
//! give up. The first connection is just the first attempt, which resumes the link from frame zero.
//!
//! Either rank may start an attempt by sending a [`ConnectRequest`]. A rank that gets a request for
//! a different attempt from its own [merges](Attempt::merged) the two, so the ranks always converge
//! on one attempt. A link that is up also [changes](super::change) its connections in order to
//! [widen](super::widening), or to return to paths that have passed a [trial](super::trial).

mod while_up;

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Attempt, PeerCtx,
    change::{ChangeMsg, Changes},
    error_log::{ErrorLog, describe_slow_start, describe_stall},
    handshake::{AttemptResult, ConnectRequest, Handshake, HandshakeReport, Patience},
    link_name,
    paths::{ActivePaths, PathSet, paths_in, set_of},
    stall_probe::StallProbe,
    trial::Trials,
    widening::Widening,
};
use crate::{
    Counts, LinkError, LinkEvent, LinkResources,
    net::{ConnSet, NetLink},
};

/// How many attempts in a row may fail on a path before it is given up, if there are other paths.
const MAX_FAILURES: u32 = 3;
/// The same limit, if there are no other paths.
const MAX_FAILURES_ON_LAST_PATH: u32 = 9;
/// How long a link that has worked keeps trying its last paths, however fast each attempt fails. An
/// RDMA adapter rides out 34 s by default, and a port takes some seconds more to come up.
const LONGEST_OUTAGE: Duration = Duration::from_secs(45);
/// The most time that counts between two polls, since this rank may have been stopped.
const MAX_GAP: Duration = Duration::from_secs(1);

/// How many times in a row a network may connect and then fail to deliver the same frame.
const MAX_STALLED_RESUMES: u32 = 8;

/// The pause before reconnecting. It doubles with each retry in a row, up to `DOUBLINGS` times.
const PAUSE: Duration = Duration::from_millis(2);
const DOUBLINGS: u32 = 7;

/// The control messages that the two ends of a network link exchange.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum NetConnectMsg {
    ConnectRequest(ConnectRequest),
    Report(Attempt, HandshakeReport),
    /// The second message of each connection's key exchange.
    KeyAnswers(Attempt, Vec<u8>),
    Change(ChangeMsg),
    /// This attempt's connection for acknowledgements has failed, so the peer is to reconnect.
    AcksFailed(Attempt),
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
    /// The attempt on which the link was last up, if it has been.
    attempt_when_up: Option<Attempt>,
    failures: BTreeMap<usize, u32>,
    stalled_resumes: u32,
    /// The link's progress when its connections last failed. `retries` counts the attempts since it
    /// last changed.
    progress: u64,
    retries: u32,
    /// How long the link has been down, and when that was last counted.
    outage: (Duration, Option<Instant>),
    /// Whether either rank's links carry device memory.
    uses_device_memory: bool,
    /// Whether connections have failed, at either end, since the link was last up.
    has_failed: bool,
    /// The paths of the latest attempt.
    last_tried: PathSet,
    /// Whether the link has lost every path since it last carried a frame, and is giving the paths
    /// that it lost earlier one more attempt each.
    is_last_chance: bool,
    /// Why the connection for acknowledgements failed, once the peer has been told.
    ack_failure: Option<String>,
    probe: StallProbe,
    changes: Changes,
    trials: Trials,
    widening: Widening,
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
        self.uses_device_memory |= !resources.devices.is_empty();
        self.attempt = self.attempt.with_flows(ctx.comm.transports.net_options.flows.unwrap_or(0));

        // Paths that were given up while others remained may be working again by now.
        let lost_earlier = ctx.paths.all(|_| true) & !self.last_tried;
        if ctx.paths.active_paths(self.attempt.lost).is_none()
            && self.attempt_when_up.is_some()
            && !mem::replace(&mut self.is_last_chance, true)
        {
            self.attempt = self.attempt.regaining(lost_earlier);
            self.stalled_resumes = 0;
        }

        // A network whose plugin has panicked is never tried again.
        while let net = self.active_paths(ctx)?.net
            && let Some(panic) = ctx.comm.transports.nets[net].first_panic()
        {
            self.error_log.note_break(&panic);
            self.attempt.lost |= ctx.paths.all(|path| path.net == net);
        }
        let attempt = (self.attempt, self.active_paths(ctx)?);
        self.last_tried = attempt.1.set();
        let own = (link.counts(), self.uses_device_memory);
        let handshake = Handshake::begin(ctx, attempt, own, &mut self.error_log);
        self.phase = Phase::Connecting(Box::new(handshake));
        Ok(())
    }

    fn active_paths(&self, ctx: &PeerCtx<'_>) -> Result<ActivePaths, LinkError> {
        let with_flows = |active: ActivePaths| match ctx.paths.get(active.paths[0]).is_ip {
            true => active.with_flows(self.attempt.flows()),
            false => active,
        };
        let active_paths = ctx.paths.active_paths(self.attempt.lost).map(with_flows);
        active_paths.ok_or_else(|| match ctx.paths.active_paths(0) {
            Some(_) => LinkError::new(self.error_log.describe(ctx, self.attempt.lost)),
            None => LinkError::new(
                "they cannot share memory and have no network in common; check that both load \
                 the same network plugins, and have the same NCCL_NET",
            ),
        })
    }

    /// The paths on which the link could not go on: those that are lost and, if it carries device
    /// memory, those of any other network.
    fn unusable(&self, ctx: &PeerCtx<'_>) -> PathSet {
        let lost = self.attempt.lost;
        let active = self.uses_device_memory.then(|| ctx.paths.active_paths(lost)).flatten();
        lost | active.map_or(0, |active| ctx.paths.all(|path| path.net != active.net))
    }

    /// Whether the link could not go on without the paths `failed`.
    fn are_last(&self, ctx: &PeerCtx<'_>, failed: PathSet) -> bool {
        ctx.paths.active_paths(self.unusable(ctx) | failed).is_none()
    }

    /// Handles a control message from the peer's end of the link.
    pub(super) fn on_message(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        message: NetConnectMsg,
    ) -> Result<(), LinkError> {
        match (message, &mut self.phase) {
            // A trial belongs to one attempt, and ends with that attempt's connections.
            (NetConnectMsg::ConnectRequest(request), phase)
                if request.attempt.is_trial
                    && request.attempt.number == self.attempt.number
                    && !matches!(phase, Phase::Down(..)) =>
            {
                self.trials.on_request(ctx, request)
            }
            (NetConnectMsg::Report(attempt, report), _) if attempt.is_trial => {
                self.trials.on_report(attempt, report)
            }
            (NetConnectMsg::ConnectRequest(request), _) if !request.attempt.is_trial => {
                self.on_request(ctx, (link, resources), request)?
            }
            (NetConnectMsg::Report(attempt, report), Phase::Connecting(handshake))
                if attempt == self.attempt =>
            {
                self.error_log.note_peers(ctx, report.why.as_deref());
                handshake.on_report(report);
            }
            (NetConnectMsg::KeyAnswers(attempt, answers), Phase::Connecting(handshake))
                if attempt == self.attempt =>
            {
                handshake.on_key_answers(&answers)
            }
            (NetConnectMsg::Change(message), _) => self.on_change(ctx, link, message),
            (NetConnectMsg::AcksFailed(attempt), Phase::Up | Phase::Connecting(_))
                if attempt == self.attempt =>
            {
                let why = link.take_broken();
                self.disconnect(ctx, (link, resources), why.as_deref(), 0);
                self.has_failed = true;
            }
            (NetConnectMsg::Probe, _) => {
                resources.needs_service = true;
                ctx.send(NetConnectMsg::Counts(link.counts()));
            }
            (NetConnectMsg::Counts(counts), Phase::Up) => {
                self.on_counts(ctx, (link, resources), counts)?
            }
            _ => {}
        }
        Ok(())
    }

    fn on_request(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        request: ConnectRequest,
    ) -> Result<(), LinkError> {
        // Merge the peer's attempt with ours, and restart if that changes ours.
        let theirs = request.attempt;
        let mut merged = self.attempt.merged(theirs);
        let is_new = merged != self.attempt;
        if is_new {
            merged.lost |= if let Phase::Down(to_drop, _) = self.phase { to_drop } else { 0 };
            let why = link.take_broken();
            self.disconnect(ctx, (link, resources), why.as_deref(), 0);
        }
        self.error_log.note_peers(ctx, request.why.as_deref());
        self.has_failed |= request.why.is_some();
        self.uses_device_memory |= request.uses_device_memory;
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
        Ok(())
    }

    /// Drops the connections. `why` is this rank's reason, or none if they have not failed here.
    fn disconnect(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        why: Option<&str>,
        to_drop: PathSet,
    ) {
        // After an agreed change, an error only shows that the peer has closed the connections.
        let ack_failure = self.ack_failure.take().or_else(|| link.take_ack_failure());
        let why = why.or(ack_failure.as_deref()).filter(|_| !self.changes.has_agreed());
        link.disconnect(resources);
        self.trials.cancel();
        self.changes.cancel(link);
        if mem::replace(&mut self.progress, link.progress()) != link.progress() {
            (self.error_log, self.retries, self.is_last_chance) = Default::default();
        }
        if let Some(why) = why {
            oxccl_log::info!(INIT | NET, ctx.comm.rank, "reconnecting to rank {}: {why}", ctx.peer);
            self.error_log.note_break(why);
            self.has_failed = true;
        }
        self.phase = Phase::Down(to_drop, None);
    }

    /// Drops whatever awaits a peer that has gone. Connections that work stay, for its last frames.
    pub(super) fn abandon(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
    ) -> Result<(), LinkError> {
        link.take_broken();
        self.trials.cancel();
        self.changes.cancel(link);
        if let Phase::Connecting(handshake) = &mut self.phase
            && let Some(AttemptResult::Connected(conns, peer)) = handshake.finish_without_peer(ctx)
        {
            let conns = ConnSet::new(conns, handshake.active_paths.paths.len())?;
            self.resume(ctx, (link, resources), conns, peer)?;
        }
        if self.is_connecting() {
            self.phase = Phase::Idle;
        }
        Ok(())
    }

    pub(super) fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Down(..) | Phase::Connecting(_))
            || self.trials.is_running()
            || self.changes.needs_polling()
    }

    /// Advances the current attempt, or starts an attempt if the link needs one.
    pub(super) fn poll(
        &mut self,
        ctx: &PeerCtx<'_>,
        (link, resources): LinkAndResources<'_>,
        now: Instant,
    ) -> Result<(), LinkError> {
        if let Some(why) = link.take_broken() {
            self.disconnect(ctx, (link, resources), Some(&why), 0);
        }
        if !matches!(self.phase, Phase::Up) {
            let counted = self.outage.1.replace(now).unwrap_or(now);
            self.outage.0 += now.saturating_duration_since(counted).min(MAX_GAP);
        }
        let patience =
            Patience { has_worked: self.attempt_when_up.is_some(), unusable: self.unusable(ctx) };
        match &mut self.phase {
            Phase::Down(to_drop, since) => {
                let pause = PAUSE * ((1 << self.retries.min(DOUBLINGS)) - 1);
                if now >= *since.get_or_insert(now) + pause {
                    self.attempt = self.attempt.next(*to_drop);
                    self.retries += 1;
                    self.begin(ctx, (link, resources))?;
                }
            }
            Phase::Connecting(handshake) => {
                let outcome = handshake.advance(ctx, patience, &mut self.error_log, now);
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
                        let conns = ConnSet::new(conns, handshake.active_paths.paths.len())?;
                        self.resume(ctx, (link, resources), conns, peer)?
                    }
                    Some(AttemptResult::Failed { failed, silent }) => {
                        let outage = self.error_log.describe_outage(ctx, &handshake.active_paths);
                        link.set_stall(Some(outage));
                        self.count_failure(ctx, failed, silent)
                    }
                    None if handshake.is_slow() && link.stall().is_none() => {
                        link.set_stall(Some(describe_slow_start(ctx, &handshake.active_paths)));
                    }
                    None => {}
                }
            }
            Phase::Up => self.poll_up(ctx, (link, resources), now)?,
            Phase::Idle => {}
        }
        Ok(())
    }

    /// Counts a failed attempt against the paths that failed it.
    fn count_failure(&mut self, ctx: &PeerCtx<'_>, failed: PathSet, silent: PathSet) {
        let is_last = self.are_last(ctx, failed);
        let limit = if is_last { MAX_FAILURES_ON_LAST_PATH } else { MAX_FAILURES };

        // An attempt that got no answer has already waited long, so it counts as several failures.
        // The exception is the last paths of a link that has worked, which may be in an outage.
        let may_be_outage = is_last && self.attempt_when_up.is_some();
        let counts_more = if may_be_outage { 0 } else { silent };
        let must_wait = may_be_outage && self.outage.0 < LONGEST_OUTAGE;

        // Only failures in a row count. Give up the paths that reach the limit.
        self.failures.retain(|&path, _| failed & 1 << path != 0);
        let is_exhausted = |&path: &usize| {
            let failures = self.failures.entry(path).or_default();
            *failures += if counts_more & 1 << path != 0 { MAX_FAILURES } else { 1 };
            self.is_last_chance || *failures >= limit && !must_wait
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
        let name = &ctx.comm.transports.nets[active_paths.net].name;
        let was_stalled = link.resume(resources, name, conns, peer);
        let previous = self.attempt_when_up.replace(self.attempt);
        let newly_lost = self.attempt.lost & !previous.map_or(0, |previous| previous.lost);
        self.stalled_resumes =
            if was_stalled && newly_lost == 0 { self.stalled_resumes + 1 } else { 0 };
        self.phase = Phase::Up;
        self.failures.clear();
        self.outage = Default::default();
        self.probe.reset();
        if self.attempt.flows() > 1 {
            self.widening.reserve(ctx);
        }
        self.report_resume(ctx, previous, &active_paths);
        self.has_failed = false;

        // A link that was awaited in vain counts as stalled until a frame or a probe shows otherwise.
        let stall = (self.stalled_resumes > 0).then(|| describe_stall(ctx, &active_paths));
        link.set_stall(stall);
        if self.stalled_resumes >= if self.is_last_chance { 2 } else { MAX_STALLED_RESUMES } {
            let to_drop = ctx.paths.all(|path| path.net == active_paths.net);
            let why = "it connects, and keeps failing on the same frame. Check the MTU";
            self.disconnect(ctx, (link, resources), Some(why), to_drop);
        }
        Ok(())
    }

    /// Logs and counts a new set of connections. The link was last up on the `previous` attempt.
    fn report_resume(&self, ctx: &PeerCtx<'_>, previous: Option<Attempt>, active: &ActivePaths) {
        let link = link_name(ctx.comm, ctx.peer, ctx.class);
        let network = &ctx.comm.transports.nets[active.net].name;
        oxccl_log::info!(INIT | NET, ctx.comm.rank, "{link} via NET/{network}");
        oxccl_log::info!(
            INIT | NET,
            ctx.comm.rank,
            "{link}: connections for data: {}, encrypted: {}",
            active.paths.len(),
            ctx.encrypts(active.paths[0])
        );
        let lost = self.attempt.lost & ctx.paths.all(|_| true);
        let lost_before = previous.map_or(0, |previous| previous.lost) & ctx.paths.all(|_| true);
        self.error_log.warn(ctx, lost & !lost_before, active);
        let event = match previous {
            _ if lost & !lost_before != 0 => LinkEvent::FailedOver,
            _ if lost_before & !lost != 0 => LinkEvent::Returned,
            Some(_) if self.has_failed => LinkEvent::Resumed,
            // The link's first connections, or wider ones.
            _ => return,
        };
        ctx.oob.count(ctx.peer, event);
    }
}
