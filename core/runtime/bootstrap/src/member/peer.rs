//! The task that keeps one connection to one peer, and decides when that peer is gone.

use std::{
    io,
    net::SocketAddr,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, timeout},
};

use super::{
    Member,
    liveness_conn::{Liveness, LivenessConn, LivenessConns},
};
use crate::{
    Gone, background, handshake::Token, liveness_socket, message::Frame, rank_table,
    secure_stream::SecureStream, state::State, wire,
};

/// How long the higher rank of a pair waits for the lower to connect, when both want a connection.
const HIGHER_RANK_DELAY: Duration = Duration::from_millis(50);
/// How long a flooded death may take to arrive. After that, a missing rank is taken to have left.
const FLOOD_DELAY: Duration = Duration::from_millis(250);
/// How long a peer may refuse connections, with no proof that it has ended, before it is given up.
const LONGEST_REFUSAL: Duration = Duration::from_secs(10);
/// How long the last frame to a peer that is gone may take.
const LAST_FRAME_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_HEARTBEAT: Duration = Duration::from_secs(2);
const MIN_HEARTBEAT: Duration = Duration::from_millis(5);

pub(crate) enum Signal {
    /// There is something to send, or the peer is gone.
    Wake,
    /// The peer has connected to this rank.
    Accepted(SecureStream),
    /// The peer has opened a liveness connection.
    LivenessConn(LivenessConn),
}

enum Connection {
    Outgoing(SecureStream),
    Incoming(SecureStream),
}

pub(crate) struct PeerTask {
    member: Arc<Member>,
    peer: u32,
    is_neighbour: bool,
    /// The token of the peer's liveness socket, if this rank can see that socket. Otherwise
    /// liveness connections are used.
    liveness_socket: Option<Token>,
    liveness_conns: LivenessConns,
    signals: UnboundedReceiver<Signal>,
    heartbeat: Interval,
    /// How long the peer has been silent. It is counted in heartbeats and not read from a clock, so
    /// time that this process spent stopped does not count against the peer.
    silence: Duration,
    /// The wait before the next attempt to connect.
    pause: Duration,
}

impl PeerTask {
    pub(crate) fn new(
        member: Arc<Member>,
        peer: u32,
        signals: UnboundedReceiver<Signal>,
    ) -> PeerTask {
        let period = member.rank_table.peer_timeout.map_or(MAX_HEARTBEAT, |timeout| timeout / 16);
        let period = period.clamp(MIN_HEARTBEAT, MAX_HEARTBEAT);
        let mut heartbeat = interval_at(Instant::now() + period, period);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_neighbour =
            rank_table::neighbours(member.rank, member.rank_table.size()).contains(&peer);
        let pause =
            if is_neighbour && member.rank > peer { HIGHER_RANK_DELAY } else { Duration::ZERO };
        PeerTask {
            liveness_socket: member.rank_table.liveness_socket(member.rank, peer),
            liveness_conns: LivenessConns::default(),
            member,
            peer,
            is_neighbour,
            signals,
            heartbeat,
            silence: Duration::ZERO,
            pause,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut next = self.connect().await;
        while let Some(connection) = next {
            next = match self.exchange(connection).await {
                Continue(Some(replacement)) => Some(Connection::Incoming(replacement)),
                Continue(None) => {
                    let min_pause = if self.member.rank > self.peer {
                        HIGHER_RANK_DELAY
                    } else {
                        Duration::ZERO
                    };
                    self.pause = background::back_off(self.pause).max(min_pause);
                    self.connect().await
                }
                Break(()) => None,
            };
        }
        self.liveness_conns.close().await;
    }

    /// Connects, or accepts the peer's connection, whichever comes first. Returns nothing if the
    /// peer is gone.
    async fn connect(&mut self) -> Option<Connection> {
        let rank = self.member.rank;
        let peer = self.peer;
        let mut pause = self.pause;
        let endpoint = &self.member.rank_table.endpoint(&self.member.secret, peer);
        let attempt = |pause: Duration| async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            endpoint.connect(rank).await
        };
        let mut connecting = std::pin::pin!(attempt(pause));
        // The sum of the pauses after refusals. Like `silence`, it is not read from a clock.
        let mut refused_for = Duration::ZERO;
        while !self.member.state().is_cut_off(peer) {
            self.withhold_proof_if_left_out();
            tokio::select! {
                biased;
                signal = self.signals.recv() => match signal? {
                    Signal::Wake => {}
                    Signal::Accepted(stream) => return Some(Connection::Incoming(stream)),
                    Signal::LivenessConn(liveness_conn) => self.liveness_conns.add(liveness_conn),
                },
                outcome = &mut connecting => {
                    let failure = match outcome {
                        Ok(stream) => return Some(Connection::Outgoing(stream)),
                        Err(failure) => failure,
                    };
                    oxccl_log::trace!(BOOTSTRAP, rank as usize, "connecting to rank {peer}: {failure}");
                    pause = background::back_off(pause);
                    if failure.is_refusal() {
                        self.handle_refusal(endpoint.address(), refused_for);
                        refused_for += pause;
                    }
                    connecting.set(attempt(pause));
                }
                _ = self.heartbeat.tick() => if let Some(limit) = self.count_silence() {
                    let address = endpoint.address();
                    self.give_up(format!("job rank {rank} could not reach it at {address} for \
                                          {limit:?}"));
                },
            }
        }
        None
    }

    /// Decides whether the peer is gone, now that it has refused connections for `refused_for`.
    ///
    /// Proof of the peer's end makes it non-voting, so proof is looked for only here. By now any
    /// connection to the peer has been read to the end, so this rank has handled every `LeftOut`
    /// and `Commit` that the peer sent.
    fn handle_refusal(&mut self, address: SocketAddr, refused_for: Duration) {
        let rank = self.member.rank;
        let peer = self.peer;
        let liveness = self.liveness_conns.check();
        let has_proof = liveness == Liveness::FinFromPeer
            || self.liveness_socket.as_ref().is_some_and(liveness_socket::is_released);
        let owes_goodbye = self.owes_goodbye();
        let is_neighbour = self.is_neighbour;
        let is_remote = self.liveness_socket.is_none();
        let limit = self.member.peer_timeout.map_or(LONGEST_REFUSAL, |t| t.min(LONGEST_REFUSAL));
        let refusal = |state: &State| match state.has_connected(peer) {
            true => format!("its connection to job rank {rank} closed and it refused a new one"),
            false => {
                format!("it registered, but refused a connection from job rank {rank} to {address}")
            }
        };
        let is_gone = self.member.update(|state| {
            if state.is_leaving() || state.has_ended(peer) {
                // Ranks flood `Died` before `Ended`. So `Ended` alone means that the peer said
                // goodbye to another rank. And a rank that is leaving blames nobody.
                state.mark_gone(peer, Gone::Left);
            } else if owes_goodbye {
                // The peer should have sent this rank a goodbye. Before the first liveness
                // connection is up, which is while the job starts, a refusal is the only evidence.
                let is_starting = is_neighbour && is_remote && liveness == Liveness::Missing;
                if has_proof {
                    state.declare_dead(peer, format!("its process has ended: {}", refusal(state)));
                    state.note_ended(peer);
                } else if is_starting || liveness == Liveness::FinMaybeFromProxy {
                    state.declare_dead(peer, refusal(state));
                }
            } else {
                // The peer may have left cleanly, and told only the ranks that it was connected to.
                if !has_proof {
                    state.ask_about(peer);
                }
                if refused_for >= FLOOD_DELAY && (has_proof || state.is_job_ending()) {
                    state.mark_gone(peer, Gone::Left);
                    if has_proof {
                        state.note_ended(peer);
                    }
                }
            }
            state.is_cut_off(peer)
        });
        if !is_gone && refused_for >= limit {
            self.give_up(format!(
                "it refused connections from job rank {rank} to {address} for {limit:?}"
            ));
        }
    }

    /// Moves frames until the peer is gone, or until the connection breaks or is replaced.
    async fn exchange(&mut self, connection: Connection) -> ControlFlow<(), Option<SecureStream>> {
        let rank = self.member.rank;
        let peer = self.peer;
        // When both ends connect at once, the lower rank keeps its own connection and drops the
        // other.
        let (mut stream, mut keeps_own) = match connection {
            Connection::Outgoing(stream) => (stream, rank < peer),
            Connection::Incoming(stream) => {
                self.silence = Duration::ZERO;
                (stream, false)
            }
        };
        let mut cursor = 0;
        let mut ack_due = true;
        // Frames may have arrived together with the one that opened the connection.
        let mut has_input = !stream.plaintext().is_empty();
        let drop_connection = |error: io::Error| {
            if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other) {
                oxccl_log::warn!(
                    rank as usize,
                    "dropped a control connection to rank {peer}, and will connect again: {error}"
                );
            }
            Continue(None)
        };
        while !self.member.state().is_cut_off(peer) {
            if std::mem::take(&mut has_input) {
                self.silence = Duration::ZERO;
                self.pause = Duration::ZERO;
                keeps_own = false;
                match self.handle_input(stream.plaintext()) {
                    Ok(had_messages) => ack_due |= had_messages,
                    Err(error) => return drop_connection(error),
                }
                continue;
            }
            self.withhold_proof_if_left_out();
            if self.opens_liveness_conn() {
                self.liveness_conns
                    .ensure(|| self.member.rank_table.endpoint(&self.member.secret, peer), rank);
            }
            if stream.is_flushed() {
                stream.queue(&self.next_frames(&mut cursor, std::mem::take(&mut ack_due)));
            }
            tokio::select! {
                transferred = stream.transfer() => match transferred {
                    Ok(has_plaintext) => has_input = has_plaintext,
                    Err(error) => return drop_connection(error),
                },
                signal = self.signals.recv() => match signal {
                    Some(Signal::Wake) => {}
                    Some(Signal::Accepted(_)) if keeps_own => keeps_own = false,
                    Some(Signal::Accepted(stream)) => return Continue(Some(stream)),
                    Some(Signal::LivenessConn(conn)) => self.liveness_conns.add(conn),
                    None => return Break(()),
                },
                _ = self.heartbeat.tick(), if self.is_neighbour || self.is_substitute() => {
                    ack_due = true;
                    self.liveness_conns.check();
                    if !self.is_neighbour {
                        stream.queue(&wire::encode(&Frame::Ping));
                    }
                    if let Some(limit) = self.count_silence() {
                        let how = format!("job rank {rank} heard nothing from it for {limit:?}");
                        self.give_up(how);
                    }
                }
            }
        }

        // The peer is gone. If it was declared dead but still runs, this frame tells it so.
        stream.queue(&wire::encode(&self.member.state().status_frame(peer)));
        timeout(LAST_FRAME_TIMEOUT, stream.flush()).await.ok();
        Break(())
    }

    fn next_frames(&self, cursor: &mut u64, with_ack: bool) -> Vec<u8> {
        let mut output = Vec::new();
        let state = self.member.state();
        if with_ack {
            output.extend(wire::encode(&state.status_frame(self.peer)));
        }
        while output.len() < wire::MAX_MESSAGE
            && let Some(frame) = state.next_frame(self.peer, cursor)
        {
            output.extend(wire::encode(&frame));
        }
        output
    }

    /// Handles the complete frames in `input`, and returns whether any needs an acknowledgement.
    fn handle_input(&self, input: &mut Vec<u8>) -> io::Result<bool> {
        let mut rest = &input[..];
        let mut had_messages = false;
        while let Some(frame) = wire::take(&mut rest)? {
            had_messages |= matches!(frame, Frame::Message(..) | Frame::Ping);
            self.member.update(|state| state.receive(self.peer, frame));
        }
        input.drain(..input.len() - rest.len());
        Ok(had_messages)
    }

    /// Adds one heartbeat of silence, and returns the peer timeout if that is about to run out. The
    /// last heartbeat's time is left for flooding the death.
    fn count_silence(&mut self) -> Option<Duration> {
        self.silence += self.heartbeat.period();
        self.member.peer_timeout.filter(|limit| self.silence + 2 * self.heartbeat.period() > *limit)
    }

    fn opens_liveness_conn(&self) -> bool {
        self.liveness_socket.is_none()
            && if self.is_neighbour { self.member.rank < self.peer } else { self.is_substitute() }
    }

    /// A peer that has yet to hear that it is left out must not get proof that this rank has ended.
    /// It would count this rank as non-voting, although this rank may have agreed to continue
    /// without it.
    fn withhold_proof_if_left_out(&mut self) {
        let has_unacked_left_out = self.member.state().has_unacked_left_out(self.peer);
        self.liveness_conns.withhold_proof(has_unacked_left_out);
    }

    /// Whether the peer would have sent this rank a goodbye, had it left cleanly.
    fn owes_goodbye(&self) -> bool {
        self.is_neighbour || self.member.state().has_connected(self.peer)
    }

    fn is_substitute(&self) -> bool {
        self.member.state().is_substitute(self.peer)
    }

    fn give_up(&self, how: String) {
        match self.owes_goodbye() || self.is_substitute() {
            true => self.member.update(|state| state.declare_dead(self.peer, how)),
            false => self.member.update(|state| state.mark_gone(self.peer, Gone::Died(how))),
        }
    }
}
