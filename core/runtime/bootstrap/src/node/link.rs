//! The task that keeps one connection to one peer, and decides when that peer is gone.

use std::{
    io,
    net::SocketAddr,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc::UnboundedReceiver,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, timeout},
};

use super::{
    Node,
    lifeline::{Evidence, Lifeline, Lifelines},
};
use crate::{
    Gone, background, handshake::Token, marker, message::Frame, net::Stream, roster, state::State,
    wire,
};

/// How long the higher rank of a pair waits for the lower to dial, when both want a connection.
const DEFERENCE: Duration = Duration::from_millis(50);
/// How long news of a death may take, before a rank that is not there is taken to have left.
const NEWS_DELAY: Duration = Duration::from_millis(250);
/// How long a peer may refuse connections, with no proof that it has ended, before it is given up.
const LONGEST_REFUSAL: Duration = Duration::from_secs(10);
/// How long the last frame to a peer that is gone may take.
const PARTING: Duration = Duration::from_millis(100);
const SLOWEST_BEAT: Duration = Duration::from_secs(2);
const FASTEST_BEAT: Duration = Duration::from_millis(5);

pub(crate) enum Signal {
    /// There is something to send, or the peer is gone.
    Look,
    /// The peer has dialled.
    Call(Stream),
    /// The peer has opened a lifeline.
    Lifeline(Lifeline),
}

enum Connection {
    Dialled(Stream),
    Answered(Stream),
}

pub(crate) struct Link {
    node: Arc<Node>,
    peer: u32,
    is_neighbour: bool,
    /// The token of the peer's marker, if this rank can see that. Otherwise lifelines serve.
    marker: Option<Token>,
    lifelines: Lifelines,
    signals: UnboundedReceiver<Signal>,
    beat: Interval,
    /// Counted in beats and not read off a clock, so time that this process spent stopped is not
    /// held against the peer.
    silence: Duration,
    /// The wait before the next dial.
    pause: Duration,
}

impl Link {
    pub(crate) fn new(node: Arc<Node>, peer: u32, signals: UnboundedReceiver<Signal>) -> Link {
        let period = node.roster.peer_timeout.map_or(SLOWEST_BEAT, |timeout| timeout / 16);
        let period = period.clamp(FASTEST_BEAT, SLOWEST_BEAT);
        let mut beat = interval_at(Instant::now() + period, period);
        beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let is_neighbour = roster::neighbours(node.rank, node.roster.size()).contains(&peer);
        let pause = if is_neighbour && node.rank > peer { DEFERENCE } else { Duration::ZERO };
        Link {
            marker: node.roster.marker(node.rank, peer),
            lifelines: Lifelines::default(),
            node,
            peer,
            is_neighbour,
            signals,
            beat,
            silence: Duration::ZERO,
            pause,
        }
    }

    pub(crate) async fn run(mut self) {
        let mut next = self.connect().await;
        while let Some(connection) = next {
            next = match self.exchange(connection).await {
                Continue(Some(replacement)) => Some(Connection::Answered(replacement)),
                Continue(None) => {
                    let least = if self.node.rank > self.peer { DEFERENCE } else { Duration::ZERO };
                    self.pause = background::back_off(self.pause).max(least);
                    self.connect().await
                }
                Break(()) => None,
            };
        }
        self.lifelines.close().await;
    }

    /// Dials until one end gets through. Returns nothing if the peer is gone.
    async fn connect(&mut self) -> Option<Connection> {
        let (rank, peer, mut pause) = (self.node.rank, self.peer, self.pause);
        let (identity, address) = self.node.roster.door(&self.node.secret, peer);
        let attempt = |pause: Duration| async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            identity.dial(address, rank).await
        };
        let mut dial = std::pin::pin!(attempt(pause));
        // The sum of the pauses after refusals. Like silence, it is not read off a clock.
        let mut refused_for = Duration::ZERO;
        while !self.node.state().is_cut_off(peer) {
            self.withhold_proof_while_excluding();
            tokio::select! {
                biased;
                signal = self.signals.recv() => match signal? {
                    Signal::Look => {}
                    Signal::Call(stream) => return Some(Connection::Answered(stream)),
                    Signal::Lifeline(lifeline) => self.lifelines.add(lifeline),
                },
                outcome = &mut dial => {
                    let failure = match outcome {
                        Ok(stream) => return Some(Connection::Dialled(stream)),
                        Err(failure) => failure,
                    };
                    oxccl_log::trace!(BOOTSTRAP, rank as usize, "dialling rank {peer}: {failure}");
                    pause = background::back_off(pause);
                    if failure.is_refusal() {
                        self.judge_refusal(address, refused_for);
                        refused_for += pause;
                    }
                    dial.set(attempt(pause));
                }
                _ = self.beat.tick() => if let Some(limit) = self.count_silence() {
                    self.give_up(format!("rank {rank} could not reach it at {address} for {limit:?}"));
                },
            }
        }
        None
    }

    /// Decides whether the peer is gone, now that it has refused connections for `refused_for`.
    ///
    /// Proof of its end is looked for only here. By now any connection to it has been read to the
    /// end, so this rank knows whatever the peer had agreed to.
    fn judge_refusal(&mut self, address: SocketAddr, refused_for: Duration) {
        let (rank, peer) = (self.node.rank, self.peer);
        let evidence = self.lifelines.check();
        let has_proof =
            evidence == Evidence::Closed || self.marker.as_ref().is_some_and(marker::is_released);
        let (is_watched, is_neighbour) = (self.is_watched(), self.is_neighbour);
        let is_remote = self.marker.is_none();
        let limit = self.node.peer_timeout.map_or(LONGEST_REFUSAL, |t| t.min(LONGEST_REFUSAL));
        let refusal = |state: &State| match state.has_met(peer) {
            true => format!("its connection to rank {rank} closed and it refused a new one"),
            false => {
                format!("it checked in, but refused a connection from rank {rank} to {address}")
            }
        };
        let is_concluded = self.node.update(|state| {
            if state.is_leaving() || state.has_ended(peer) {
                // News of a death would have come before another rank's proof.
                state.part(peer, Gone::Closed);
            } else if is_watched {
                // It owed this rank a goodbye. Before the first lifeline is up, which is while the
                // job starts, a refusal is all there is to go by.
                let is_starting = is_neighbour && is_remote && evidence == Evidence::Missing;
                if has_proof {
                    state.declare_dead(peer, format!("its process has ended: {}", refusal(state)));
                    state.note_ended(peer);
                } else if is_starting || evidence == Evidence::ClosedIndirectly {
                    state.declare_dead(peer, refusal(state));
                }
            } else {
                // It may have left in good order, which only its own peers were told.
                if !has_proof {
                    state.ask_about(peer);
                }
                if refused_for >= NEWS_DELAY && (has_proof || state.is_dispersing()) {
                    state.part(peer, Gone::Closed);
                    if has_proof {
                        state.note_ended(peer);
                    }
                }
            }
            state.is_cut_off(peer)
        });
        if !is_concluded && refused_for >= limit {
            self.give_up(format!(
                "it refused connections from rank {rank} to {address} for {limit:?}"
            ));
        }
    }

    /// Moves frames until the peer is gone, or until the connection breaks or is replaced.
    async fn exchange(&mut self, connection: Connection) -> ControlFlow<(), Option<Stream>> {
        let (rank, peer) = (self.node.rank, self.peer);
        // When both ends dial at once, the lower rank keeps its own call and drops the other.
        let (mut stream, mut insist) = match connection {
            Connection::Dialled(stream) => (stream, rank < peer),
            Connection::Answered(stream) => {
                self.silence = Duration::ZERO;
                (stream, false)
            }
        };
        let (mut reader, mut writer) = stream.split();
        let (mut input, mut output) = (Vec::new(), Vec::new());
        let (mut cursor, mut ack_due, mut writable) = (0, true, true);
        while !self.node.state().is_cut_off(peer) {
            self.withhold_proof_while_excluding();
            if self.dials_lifeline() {
                self.lifelines.ensure(|| self.node.roster.door(&self.node.secret, peer), rank);
            }
            if output.is_empty() {
                self.fill(&mut output, &mut cursor, std::mem::take(&mut ack_due));
            }
            input.reserve(1024);
            tokio::select! {
                read = reader.read_buf(&mut input) => {
                    if !matches!(read, Ok(1..)) {
                        return Continue(None);
                    }
                    (self.silence, self.pause, insist) = (Duration::ZERO, Duration::ZERO, false);
                    match self.digest(&mut input) {
                        Ok(had_messages) => ack_due |= had_messages,
                        Err(error) => {
                            oxccl_log::warn!(
                                rank as usize,
                                "dropped a garbled connection to rank {peer}: {error}"
                            );
                            return Continue(None);
                        }
                    }
                }
                written = writer.write(&output), if writable && !output.is_empty() => match written {
                    Ok(count) => drop(output.drain(..count)),
                    // Read on to the end: a goodbye may be waiting there.
                    Err(_) => writable = false,
                },
                signal = self.signals.recv() => match signal {
                    Some(Signal::Look) => {}
                    Some(Signal::Call(_)) if insist => insist = false,
                    Some(Signal::Call(stream)) => return Continue(Some(stream)),
                    Some(Signal::Lifeline(lifeline)) => self.lifelines.add(lifeline),
                    None => return Break(()),
                },
                _ = self.beat.tick(), if self.is_neighbour || self.is_adopted() => {
                    ack_due = true;
                    self.lifelines.check();
                    if !self.is_neighbour {
                        output.extend(wire::encode(&Frame::Ping));
                    }
                    if let Some(limit) = self.count_silence() {
                        self.give_up(format!("rank {rank} heard nothing from it for {limit:?}"));
                    }
                }
            }
        }
        output.extend(wire::encode(&self.node.state().standing(peer)));
        timeout(PARTING, writer.write_all(&output)).await.ok();
        Break(())
    }

    fn fill(&self, output: &mut Vec<u8>, cursor: &mut u64, with_ack: bool) {
        let state = self.node.state();
        if with_ack {
            output.extend(wire::encode(&state.standing(self.peer)));
        }
        while output.len() < wire::MAX_MAIL
            && let Some(frame) = state.next_frame(self.peer, cursor)
        {
            output.extend(wire::encode(&frame));
        }
    }

    /// Acts on the whole frames in `input`, and returns whether any wants an acknowledgement.
    fn digest(&self, input: &mut Vec<u8>) -> io::Result<bool> {
        let (mut rest, mut had_messages) = (&input[..], false);
        while let Some(frame) = wire::take(&mut rest)? {
            had_messages |= matches!(frame, Frame::Message(..) | Frame::Ping);
            self.node.update(|state| state.receive(self.peer, frame));
        }
        input.drain(..input.len() - rest.len());
        Ok(had_messages)
    }

    /// Adds a beat of silence, and returns the peer timeout if that is about to run out. The
    /// last beat is left for the news to spread.
    fn count_silence(&mut self) -> Option<Duration> {
        self.silence += self.beat.period();
        self.node.peer_timeout.filter(|limit| self.silence + 2 * self.beat.period() > *limit)
    }

    fn dials_lifeline(&self) -> bool {
        self.marker.is_none()
            && if self.is_neighbour { self.node.rank < self.peer } else { self.is_adopted() }
    }

    /// A peer that has yet to hear that it is left out must not get proof that this rank has ended:
    /// it would discount a rank that may have helped the others to carry on without it.
    fn withhold_proof_while_excluding(&mut self) {
        let is_excluding = self.node.state().is_excluding(self.peer);
        self.lifelines.withhold_proof(is_excluding);
    }

    /// Whether the peer would have said goodbye to this rank, had it left in good order.
    fn is_watched(&self) -> bool {
        self.is_neighbour || self.node.state().has_met(self.peer)
    }

    fn is_adopted(&self) -> bool {
        self.node.state().has_adopted(self.peer)
    }

    fn give_up(&self, how: String) {
        match self.is_watched() || self.is_adopted() {
            true => self.node.update(|state| state.declare_dead(self.peer, how)),
            false => self.node.update(|state| state.part(self.peer, Gone::Died(how))),
        }
    }
}
