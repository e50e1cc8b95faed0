//! One attempt to make all the connections of a link.
//!
//! Each rank sends reports on the attempt until each of its connections is up or has failed. It
//! keeps all of them open until it has the peer's last report. So no path fails because the peer
//! gave up on another path, and both ranks learn which paths failed.
//!
//! Time is counted in ticks. Each report carries its sender's tick, and neither rank runs ahead of
//! the other. So a rank that is stopped or starved of CPU does not cost a rail.

use std::time::{Duration, Instant};

use abi_stable::std_types::RString;
use oxccl_noise::Session;
use oxccl_os::{Limit, check_descriptors, check_memory};
use serde::{Deserialize, Serialize};

use super::{
    Attempt, NetConnectMsg, PeerCtx,
    error_log::ErrorLog,
    keys::Keys,
    paths::{ActivePaths, PathSet, set_of},
    pending::{Adapter, PendingConn},
};
use crate::{
    Counts,
    net::{ConnSet, Direction, NetResult, RailConn},
};

/// The shortest tick.
const TICK: Duration = Duration::from_millis(100);

/// How many ticks a path has to answer. The short timeout applies if there are other paths, and
/// either the link has worked before or some of those paths have answered.
const SHORT_TIMEOUT_TICKS: u32 = 20;
const LONG_TIMEOUT_TICKS: u32 = 100;

/// A connection that fails while fewer descriptors are free has failed for lack of them. The
/// failure itself may have freed one less than this many.
const DESCRIPTORS_NEEDED: usize = 3;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ConnectRequest {
    pub(super) attempt: Attempt,
    /// The addresses at which the sender listens, if it listens. An entry is none where listening
    /// failed.
    addresses: Vec<Option<Vec<u8>>>,
    counts: Counts,
    /// The first message of each connection's key exchange, if the sender starts those.
    key_messages: Vec<u8>,
    /// Whether the sender's links carry device memory, which a lesser network may not take.
    pub(super) uses_device_memory: bool,
    /// Why the sender's last connections failed.
    pub(super) why: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HandshakeReport {
    tick: u32,
    /// The paths that have failed. `silent` has those that failed by not answering.
    failed: PathSet,
    silent: PathSet,
    /// Whether this is the last report: the sender is connected on all the other paths.
    is_last: bool,
    /// The first failure.
    pub(super) why: Option<String>,
}

/// What decides how long an attempt waits for paths that do not answer.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    /// Whether the link has been up before.
    pub(super) has_worked: bool,
    /// The paths that the link could not go on with, if those of this attempt failed.
    pub(super) unusable: PathSet,
}

impl Patience {
    /// A trial never waits long, since the link has other paths.
    pub(super) const TRIAL: Self = Self { has_worked: true, unusable: 0 };
}

/// How an attempt ended.
pub(super) enum AttemptResult {
    /// All connections are up, in the order of [`ConnSet`], each with its keys if it is encrypted.
    /// The counts are the peer's.
    Connected(Vec<(RailConn, Option<Session>)>, Counts),
    Failed {
        failed: PathSet,
        silent: PathSet,
    },
}

pub(super) struct Handshake {
    pub(super) attempt: Attempt,
    pub(super) active_paths: ActivePaths,
    /// The connections, in the order of [`ConnSet`], each with its path.
    pending_conns: Vec<(usize, PendingConn)>,
    keys: Keys,
    /// The frame counts from the peer's request.
    counts: Option<Counts>,
    own_report: HandshakeReport,
    last_sent: HandshakeReport,
    peer_report: HandshakeReport,
    next_tick: Option<Instant>,
    /// The system limit that this rank was at when one of its connections failed.
    pub(super) limit: Option<Limit>,
}

impl Handshake {
    /// Starts listening, and sends the peer a request with the addresses.
    pub(super) fn begin(
        ctx: &PeerCtx<'_>,
        (attempt, active_paths): (Attempt, ActivePaths),
        (counts, uses_device_memory): (Counts, bool),
        error_log: &mut ErrorLog,
    ) -> Self {
        let rank = ctx.comm.rank;
        let why = error_log.take_unsent();

        // The higher rank connects and the lower listens. On a one-way network, each does both.
        let (connects, listens) =
            match ctx.comm.transports.nets[active_paths.net].properties.one_way {
                true => (true, true),
                false => (rank > ctx.peer, rank < ctx.peer),
            };
        let layout: Vec<usize> = ConnSet::layout(&active_paths.paths).collect();
        let pending_conns =
            layout.iter().filter(|_| connects).map(|&path| (path, PendingConn::AwaitingAddress));
        let mut new = Self {
            attempt,
            active_paths,
            pending_conns: pending_conns.collect(),
            keys: Keys::None,
            counts: None,
            own_report: HandshakeReport::default(),
            last_sent: HandshakeReport::default(),
            peer_report: HandshakeReport::default(),
            next_tick: None,
            limit: None,
        };
        let mut addresses = Vec::new();
        for path in layout.into_iter().filter(|_| listens) {
            let listen = |adapter: Adapter<'_>| adapter.listen(&ctx.net_peer(attempt));
            let (conn, address) = new.try_on_path(ctx, path, error_log, listen).unzip();
            new.pending_conns.push((path, conn.unwrap_or(PendingConn::Failed)));
            addresses.push(address);
        }
        let mut key_messages = Vec::new();
        if !attempt.is_trial && ctx.encrypts(new.active_paths.paths[0]) {
            (new.keys, key_messages) = Keys::start(ctx, attempt, new.pending_conns.len());
        }
        let request =
            ConnectRequest { attempt, addresses, counts, key_messages, uses_device_memory, why };
        ctx.send(NetConnectMsg::ConnectRequest(request));
        new
    }

    /// Runs `work` on a path's adapter, unless the path has failed. An error fails the path.
    fn try_on_path<'a, T>(
        &mut self,
        ctx: &PeerCtx<'a>,
        path: usize,
        error_log: &mut ErrorLog,
        work: impl FnOnce(Adapter<'a>) -> NetResult<T>,
    ) -> Option<T> {
        if (self.own_report.failed | self.peer_report.failed) & set_of([path]) != 0 {
            return None;
        }
        let adapter = ctx.adapter(path);
        let failed = |reason: &RString| {
            let checked = check_descriptors(DESCRIPTORS_NEEDED).and_then(|()| check_memory(0));
            self.limit = self.limit.or(checked.err());
            let is_panic = adapter.net.first_panic().is_some();
            let all = self.active_paths.paths.iter().copied();
            self.own_report.failed |= set_of(all.filter(|&other| is_panic || other == path));
            self.own_report.why.get_or_insert(error_log.note(reason));
        };
        adapter.net.first_panic().map_or_else(|| work(adapter), Err).inspect_err(failed).ok()
    }

    /// Connects to the addresses in the peer's request for this attempt.
    pub(super) fn handle_request(
        &mut self,
        ctx: &PeerCtx<'_>,
        request: ConnectRequest,
        error_log: &mut ErrorLog,
    ) {
        if self.counts.replace(request.counts).is_some() {
            return;
        }
        let connections = (self.attempt, self.pending_conns.len());
        if let Some(answers) = self.keys.on_request(ctx, connections, &request.key_messages) {
            ctx.send(NetConnectMsg::KeyAnswers(self.attempt, answers));
        }
        for (index, address) in request.addresses.iter().enumerate() {
            if let (Some(&(path, PendingConn::AwaitingAddress)), Some(address)) =
                (self.pending_conns.get(index), address)
            {
                let peer = ctx.net_peer(self.attempt);
                let connect = |adapter: Adapter<'_>| adapter.connect(address, &peer);
                let conn = self.try_on_path(ctx, path, error_log, connect);
                self.pending_conns[index].1 = conn.unwrap_or(PendingConn::Failed);
            }
        }
    }

    pub(super) fn on_report(&mut self, report: HandshakeReport) {
        self.peer_report = report;
    }

    pub(super) fn on_key_answers(&mut self, answers: &[u8]) {
        self.keys.on_answers(answers);
    }

    /// Advances the attempt, and returns how it ended once both ranks know.
    pub(super) fn advance(
        &mut self,
        ctx: &PeerCtx<'_>,
        patience: Patience,
        error_log: &mut ErrorLog,
        now: Instant,
    ) -> Option<AttemptResult> {
        let counts = self.counts?;

        // Poll our connections, and report every change to the peer.
        if !self.own_report.is_last {
            if let Keys::Failed(error) = &self.keys {
                self.own_report.failed = self.all();
                self.own_report.why =
                    Some(error_log.note(&format!("in the key exchange, {error}")));
            }
            self.advance_conns(ctx, error_log);
            self.advance_tick(ctx, patience, error_log, now);
            self.own_report.is_last = self.pending() == 0;
            if self.own_report != self.last_sent {
                self.last_sent.clone_from(&self.own_report);
                ctx.send(NetConnectMsg::Report(self.attempt, self.own_report.clone()));
            }
        }

        // Both ranks decide from the same two last reports, so they reach the same result.
        if !(self.own_report.is_last && self.peer_report.is_last) {
            return None;
        }
        Some(self.finish(ctx, counts))
    }

    /// Whether the attempt has lasted so long that errors should name its paths.
    pub(super) fn is_slow(&self) -> bool {
        self.own_report.tick.max(self.peer_report.tick) > SHORT_TIMEOUT_TICKS
    }

    /// Ends the attempt of a peer that has gone, if this rank has sent its last report. The peer
    /// may have used the connections from then on, though its own last report never came.
    pub(super) fn finish_without_peer(&mut self, ctx: &PeerCtx<'_>) -> Option<AttemptResult> {
        let counts = self.counts.filter(|_| self.own_report.is_last)?;
        Some(self.finish(ctx, counts))
    }

    fn finish(&mut self, ctx: &PeerCtx<'_>, counts: Counts) -> AttemptResult {
        let failed = (self.own_report.failed | self.peer_report.failed) & self.all();
        let connected =
            |(_, conn)| if let PendingConn::Connected(rail) = conn { Some(rail) } else { None };
        let rails: Vec<_> =
            std::mem::take(&mut self.pending_conns).into_iter().map(connected).collect();
        match rails.into_iter().collect::<Option<Vec<_>>>().filter(|_| failed == 0) {
            Some(rails) => AttemptResult::Connected(self.with_keys(ctx, rails), counts),
            None => AttemptResult::Failed {
                failed,
                silent: self.own_report.silent | self.peer_report.silent,
            },
        }
    }

    /// Pairs each connection with its keys.
    fn with_keys(
        &mut self,
        ctx: &PeerCtx<'_>,
        rails: Vec<RailConn>,
    ) -> Vec<(RailConn, Option<Session>)> {
        let mut sessions = match std::mem::replace(&mut self.keys, Keys::None) {
            Keys::None => return rails.into_iter().map(|rail| (rail, None)).collect(),
            Keys::Agreed(sessions) => sessions,
            _ => unreachable!("an attempt fails unless its keys are agreed"),
        };
        // On a one-way network, the connections that the lower rank has first are the higher rank's
        // last.
        if ctx.comm.rank > ctx.peer {
            sessions.rotate_left(ConnSet::layout(&self.active_paths.paths).count());
        }
        rails.into_iter().zip(sessions.into_iter().map(Some)).collect()
    }

    fn advance_conns(&mut self, ctx: &PeerCtx<'_>, error_log: &mut ErrorLog) {
        let rank = ctx.comm.rank;
        let each_direction = ConnSet::layout(&self.active_paths.paths).count();
        let mut pending_conns = std::mem::take(&mut self.pending_conns);
        let attempt = self.attempt;
        for (position, (path, conn)) in pending_conns.iter_mut().enumerate() {
            let proof = |direction| {
                let (from, to) =
                    if direction == Direction::Out { (rank, ctx.peer) } else { (ctx.peer, rank) };
                let position_words =
                    [from, to, ctx.class as usize, position % each_direction].map(|w| w as u64);
                ctx.comm.proof(&[&position_words[..], &attempt.to_words()].concat())
            };
            self.try_on_path(ctx, *path, error_log, |adapter| conn.advance(adapter, proof));
        }
        self.pending_conns = pending_conns;
    }

    fn all(&self) -> PathSet {
        self.active_paths.set()
    }

    /// The paths that have not failed, and have a connection that is not up or lacks its keys.
    fn pending(&self) -> PathSet {
        let is_up = |conn: &PendingConn| matches!(conn, PendingConn::Connected(_));
        let unconnected =
            self.pending_conns.iter().filter(|conn| !is_up(&conn.1) || self.keys.is_pending());
        set_of(unconnected.map(|conn| conn.0)) & !(self.own_report.failed | self.peer_report.failed)
    }

    /// Begins the next tick when that is due. After the last tick, fails the paths that are
    /// pending.
    fn advance_tick(
        &mut self,
        ctx: &PeerCtx<'_>,
        Patience { has_worked, unusable }: Patience,
        error_log: &mut ErrorLog,
        now: Instant,
    ) {
        let peer_keeps_up =
            self.peer_report.is_last || self.peer_report.tick >= self.own_report.tick;
        if now < *self.next_tick.get_or_insert(now + TICK) || !peer_keeps_up {
            return;
        }
        self.own_report.tick += 1;
        self.next_tick = Some(now + TICK);
        let pending = self.pending();
        let has_others = ctx.paths.active_paths(unusable | pending).is_some();
        let gives_up_early = has_others && (has_worked || pending != self.all());
        let max_ticks = if gives_up_early { SHORT_TIMEOUT_TICKS } else { LONG_TIMEOUT_TICKS };
        // A trial has its limit on any network, since the link does not wait for it.
        let has_limit = self.attempt.is_trial || !ctx.needs_patience(&self.active_paths);
        if has_limit && pending != 0 && self.own_report.tick >= max_ticks {
            self.own_report.failed |= pending;
            self.own_report.silent = pending;
            let why = format!("no connection within {:?}", TICK * max_ticks);
            self.own_report.why.get_or_insert(error_log.note(&why));
        }
    }
}
