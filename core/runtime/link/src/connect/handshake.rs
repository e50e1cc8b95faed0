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
use oxccl_os::{Limit, check_descriptors, check_memory};
use serde::{Deserialize, Serialize};

use super::{
    Attempt, NetConnectMsg, PeerCtx,
    error_log::ErrorLog,
    paths::{ActivePaths, PathSet, set_of},
    pending::{Adapter, PendingConn},
};
use crate::{
    Counts,
    net::{ConnSet, Direction, NetResult},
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

/// How an attempt ended.
pub(super) enum AttemptResult {
    /// All connections are up. The counts are the peer's.
    Connected(ConnSet, Counts),
    Failed {
        failed: PathSet,
        silent: PathSet,
    },
}

pub(super) struct Handshake {
    attempt: Attempt,
    active_paths: ActivePaths,
    /// The connections, in the order of [`ConnSet`], each with its path.
    pending_conns: Vec<(usize, PendingConn)>,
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
        counts: Counts,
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
            counts: None,
            own_report: HandshakeReport::default(),
            last_sent: HandshakeReport::default(),
            peer_report: HandshakeReport::default(),
            next_tick: None,
            limit: None,
        };
        let mut addresses = Vec::new();
        for path in layout.into_iter().filter(|_| listens) {
            let (conn, address) = new.try_on_path(ctx, path, error_log, Adapter::listen).unzip();
            new.pending_conns.push((path, conn.unwrap_or(PendingConn::Failed)));
            addresses.push(address);
        }
        ctx.send(NetConnectMsg::ConnectRequest(ConnectRequest { attempt, addresses, counts, why }));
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
        for (index, address) in request.addresses.iter().enumerate() {
            if let (Some(&(path, PendingConn::AwaitingAddress)), Some(address)) =
                (self.pending_conns.get(index), address)
            {
                let conn =
                    self.try_on_path(ctx, path, error_log, |adapter| adapter.connect(address));
                self.pending_conns[index].1 = conn.unwrap_or(PendingConn::Failed);
            }
        }
    }

    pub(super) fn on_report(&mut self, report: HandshakeReport) {
        self.peer_report = report;
    }

    /// Advances the attempt. A link that `has_worked` gives up sooner on paths that are silent.
    pub(super) fn advance(
        &mut self,
        ctx: &PeerCtx<'_>,
        has_worked: bool,
        error_log: &mut ErrorLog,
        now: Instant,
    ) -> Option<AttemptResult> {
        let counts = self.counts?;

        // Poll our connections, and report every change to the peer.
        if !self.own_report.is_last {
            self.advance_conns(ctx, error_log);
            self.advance_tick(ctx, has_worked, error_log, now);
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
        let failed = (self.own_report.failed | self.peer_report.failed) & self.all();
        let connected =
            |(_, conn)| if let PendingConn::Connected(rail) = conn { Some(rail) } else { None };
        let rails: Vec<_> =
            std::mem::take(&mut self.pending_conns).into_iter().map(connected).collect();
        Some(match rails.into_iter().collect::<Option<Vec<_>>>().filter(|_| failed == 0) {
            Some(rails) => AttemptResult::Connected(
                ConnSet::new(rails.into_iter(), self.active_paths.paths.len()),
                counts,
            ),
            None => AttemptResult::Failed {
                failed,
                silent: self.own_report.silent | self.peer_report.silent,
            },
        })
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
        set_of(self.active_paths.paths.iter().copied())
    }

    /// The paths that have not failed, and have a connection that is not up yet.
    fn pending(&self) -> PathSet {
        let unconnected =
            self.pending_conns.iter().filter(|conn| !matches!(conn.1, PendingConn::Connected(_)));
        set_of(unconnected.map(|conn| conn.0)) & !(self.own_report.failed | self.peer_report.failed)
    }

    /// Begins the next tick when that is due. After the last tick, fails the paths that are
    /// pending.
    fn advance_tick(
        &mut self,
        ctx: &PeerCtx<'_>,
        has_worked: bool,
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
        let has_others = ctx.paths.active_paths(self.attempt.lost | pending).is_some();
        let gives_up_early = has_others && (has_worked || pending != self.all());
        let max_ticks = if gives_up_early { SHORT_TIMEOUT_TICKS } else { LONG_TIMEOUT_TICKS };
        if pending != 0 && self.own_report.tick >= max_ticks {
            self.own_report.failed |= pending;
            self.own_report.silent = pending;
            let why = format!("no connection within {:?}", TICK * max_ticks);
            self.own_report.why.get_or_insert(error_log.note(&why));
        }
    }
}
