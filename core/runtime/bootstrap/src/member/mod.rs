//! A running rank: its state, and the task that accepts connections, starts a task for each peer,
//! and delivers events to handlers.

mod liveness_conn;
mod peer;

use std::{
    collections::HashMap,
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use oxccl_log::{MAX_CONCURRENT_QUERIES, QUERY_TIMEOUT};
use oxccl_os::{Process, lock};
use tokio::{
    sync::{
        Notify,
        mpsc::{UnboundedSender, unbounded_channel},
    },
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};

use self::{
    liveness_conn::LivenessConn,
    peer::{PeerTask, Signal},
};
use crate::{
    Answer, EarlyResponder, Event, EventHandler,
    acceptor::{Acceptor, Incoming},
    background, directory,
    fork::CloseOnFork,
    handshake::{Key, QUERY_CLIENT, SERVER, TABLE_READER},
    liveness_socket::{self, LivenessSocket},
    message::Frame,
    query::Query,
    rank_table::RankTable,
    state::State,
    wire,
};

/// How long a leaving rank waits for its goodbyes to be acknowledged.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a caller waits for the bootstrap thread, which an event handler may be delaying.
const BACKGROUND_WAIT: Duration = Duration::from_secs(1);

type SendFn = fn(&mut State, u64, u32, Vec<u8>);

/// The handles by which other processes on this host find the rank. They stay open until it has
/// left.
pub(crate) struct LocalHandles {
    pub(crate) liveness_socket: Option<LivenessSocket>,
    pub(crate) _directory: Option<CloseOnFork<File>>,
}

/// This rank as a member of its job: what its threads share with the bootstrap thread.
pub(crate) struct Member {
    pub(crate) rank: u32,
    pub(crate) secret: Key,
    pub(crate) rank_table: RankTable,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) early_responder: OnceLock<Arc<dyn EarlyResponder>>,
    process: Process,
    state: Mutex<State>,
    /// Wakes the task.
    changed: Notify,
    /// Wakes callers after each of the task's passes.
    progressed: Condvar,
    /// How many passes over the queued events the task has begun, and how many it has ended.
    passes_begun: AtomicU64,
    passes_ended: AtomicU64,
    running: AtomicBool,
}

impl Member {
    pub(crate) fn new(
        rank: u32,
        secret: Key,
        rank_table: RankTable,
        timeout: Option<Duration>,
    ) -> Member {
        Member {
            state: Mutex::new(State::new(rank, rank_table.size())),
            rank,
            secret,
            rank_table,
            peer_timeout: timeout,
            early_responder: OnceLock::new(),
            process: Process::current(),
            changed: Notify::new(),
            progressed: Condvar::new(),
            passes_begun: AtomicU64::new(0),
            passes_ended: AtomicU64::new(0),
            running: AtomicBool::new(false),
        }
    }

    pub(crate) fn start(
        self: &Arc<Self>,
        acceptor: Acceptor,
        early: Vec<Incoming>,
        handles: LocalHandles,
    ) {
        self.running.store(true, SeqCst);
        tokio::spawn(self.clone().serve(acceptor, early, handles));
    }

    /// Whether this is a copy in a forked child, which must not act for the rank.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_one();
        result
    }

    /// Blocks until `done` holds, `limit` passes or the task ends; never on the bootstrap thread.
    pub(crate) fn wait(&self, limit: Duration, done: impl Fn(&State) -> bool) {
        if !background::is_current() {
            let waiting = |state: &mut State| self.running.load(SeqCst) && !done(state);
            drop(self.progressed.wait_timeout_while(self.state(), limit, waiting));
        }
    }

    pub(crate) fn open(&self, channel: u64, handler: Arc<dyn EventHandler>) {
        let (displaced, backlog, begun) = self.update(|state| {
            let displaced = state.open(channel, handler);
            let backlog = state.events.back().is_some_and(|(id, _)| *id == channel);
            (displaced, backlog, self.passes_begun.load(SeqCst))
        });
        if displaced.is_some() {
            oxccl_log::warn!(
                None,
                "control channel {channel} was already open; the new handler replaces the old \
                 one"
            );
        }
        if backlog {
            self.wait(BACKGROUND_WAIT, |_| self.passes_ended.load(SeqCst) > begun);
        }
    }

    /// Queues a message with `send`, if its length and destination are valid.
    pub(crate) fn send(&self, send: SendFn, channel: u64, to: u32, bytes: Vec<u8>) {
        if to == self.rank || to >= self.rank_table.size() || bytes.len() > wire::MAX_MESSAGE {
            let length = bytes.len();
            oxccl_log::warn!(None, "dropped {length} bytes for rank {to}: too long, or not a peer");
        } else {
            self.update(|state| send(state, channel, to, bytes));
        }
    }

    /// Waits briefly for peers to receive all that was sent to them.
    pub(crate) fn flush(&self) {
        self.wait(BACKGROUND_WAIT, State::is_flushed);
    }

    pub(crate) fn leave(&self) {
        self.update(State::leave);
        self.wait(GOODBYE_TIMEOUT + BACKGROUND_WAIT, |_| false);
    }

    /// The rank's main task. It runs until the rank has left the job, and then closes every socket.
    async fn serve(
        self: Arc<Self>,
        mut acceptor: Acceptor,
        early: Vec<Incoming>,
        handles: LocalHandles,
    ) {
        let mut peers =
            PeerTasks { member: self.clone(), signals: HashMap::new(), tasks: JoinSet::new() };
        let mut queries = JoinSet::new();
        for incoming in early {
            peers.answer(incoming).await;
        }
        let mut goodbye_deadline = None;
        loop {
            // Do the work that `State` has queued: events, peers to wake, and one-shot queries.
            self.deliver();
            let dirty_peers = std::mem::take(&mut self.state().dirty_peers);
            dirty_peers.into_iter().for_each(|peer| peers.signal(peer, Signal::Wake));
            while queries.len() < MAX_CONCURRENT_QUERIES
                && let Some(query) = { self.state().pending_queries.pop_front() }
            {
                queries.spawn(self.clone().run_query(query));
            }
            self.wake_callers();
            if self.state().has_left() {
                break;
            }
            if self.state().is_leaving() {
                goodbye_deadline.get_or_insert_with(|| Instant::now() + GOODBYE_TIMEOUT);
            }

            // Sleep until the state changes, a connection arrives, or a task ends.
            tokio::select! {
                () = self.changed.notified() => tokio::task::yield_now().await,
                incoming = acceptor.next() => peers.answer(incoming).await,
                client = liveness_socket::accept(handles.liveness_socket.as_ref()) => {
                    let member = self.clone();
                    let encode = move || directory::encode(&member.secret, &member.rank_table);
                    peers.tasks.spawn(directory::serve(client, encode));
                }
                Some(_) = queries.join_next() => {}
                Some(_) = peers.tasks.join_next() => {}
                () = sleep_until(goodbye_deadline.unwrap_or_else(Instant::now)),
                    if goodbye_deadline.is_some() => break,
            }
        }
        acceptor.close().await;
        // With its signal channel closed, each peer's task closes its sockets and ends.
        peers.signals.clear();
        timeout(BACKGROUND_WAIT, async { while peers.tasks.join_next().await.is_some() {} })
            .await
            .ok();
        peers.tasks.shutdown().await;
        queries.shutdown().await;
        drop(handles);
        self.running.store(false, SeqCst);
        self.wake_callers();
    }

    async fn run_query(self: Arc<Self>, (to, query): (u32, Query)) {
        let channel = query.channel;
        let endpoint = self.rank_table.endpoint(&self.secret, to);
        if let Answer::Replied(Some(bytes)) = query.ask(endpoint, QUERY_TIMEOUT).await {
            self.state().deliver(channel, Event::Message { from: to, bytes });
        }
    }

    fn deliver(&self) {
        self.passes_begun.fetch_add(1, SeqCst);
        let early_messages = std::mem::take(&mut self.state().early_messages);
        for (channel, sender, bytes) in early_messages {
            if let Some(reply) = self.respond_early(channel, &bytes) {
                self.send(State::send, channel, sender, reply);
            }
        }
        let events = std::mem::take(&mut self.state().events);
        for (channel, event) in events {
            let sender = if let Event::Message { from, .. } = event { Some(from) } else { None };
            if let Some((reply, sender)) = self.run_handler(channel, event).zip(sender) {
                self.send(State::send, channel, sender, reply);
            }
        }
        self.passes_ended.fetch_add(1, SeqCst);
    }

    /// The reply to a message for a channel that is not open yet, if there is a reply.
    fn respond_early(&self, channel: u64, bytes: &[u8]) -> Option<Vec<u8>> {
        self.early_responder.get()?.respond(channel, bytes, &|id| self.state().has_closed(id))
    }

    /// Runs a channel's handler with no lock held, since the handler may call back.
    fn run_handler(&self, channel: u64, event: Event) -> Option<Vec<u8>> {
        let handler = self.state().handler(channel)?;
        catch_unwind(AssertUnwindSafe(move || handler.deliver(event))).unwrap_or_else(|_| {
            oxccl_log::warn!(None, "the handler of control channel {channel} panicked");
            None
        })
    }

    fn wake_callers(&self) {
        // The lock keeps this notification from falling between a caller's test and its sleep.
        let _state = self.state();
        self.progressed.notify_all();
    }
}

struct PeerTasks {
    member: Arc<Member>,
    signals: HashMap<u32, UnboundedSender<Signal>>,
    tasks: JoinSet<()>,
}

impl PeerTasks {
    fn signal(&mut self, peer: u32, signal: Signal) {
        let link = self.signals.entry(peer).or_insert_with(|| {
            let (sender, receiver) = unbounded_channel();
            self.tasks.spawn(PeerTask::new(self.member.clone(), peer, receiver).run());
            sender
        });
        link.send(signal).ok();
    }

    async fn answer(&mut self, mut incoming: Incoming) {
        if incoming.from == SERVER {
            // This is the rank table again, from a rank that replaces this rank's parent in the
            // tree. A rank that is leaving may not have forwarded the table, so it does not
            // confirm.
            if !self.member.state().is_leaving() {
                incoming.confirm().await;
            }
        } else if incoming.from == TABLE_READER {
            self.tasks.spawn(incoming.reply(&self.member.rank_table));
        } else if incoming.from == QUERY_CLIENT {
            let Ok(Query { from, channel, bytes }) = wire::decode(&incoming.first_frame) else {
                return;
            };
            let is_open = self.member.state().handler(channel).is_some();
            let reply = match is_open {
                true => self.member.run_handler(channel, Event::Message { from, bytes }),
                false => self.member.respond_early(channel, &bytes),
            };
            self.tasks.spawn(incoming.reply(&reply));
        } else if incoming.from < self.member.rank_table.size() && incoming.from != self.member.rank
        {
            let mut state = self.member.state();
            if state.is_cut_off(incoming.from) {
                incoming.stream.try_send_last(&state.status_frame(incoming.from));
            } else {
                state.mark_connected(incoming.from);
                drop(state);
                if let Ok(source) = incoming.stream.socket().peer_addr() {
                    let Member { rank_table, secret, .. } = &*self.member;
                    rank_table.endpoint(secret, incoming.from).note_source(source);
                }
                let signal = match wire::decode(&incoming.first_frame) {
                    Ok(Frame::LivenessConn(caller)) => {
                        Signal::LivenessConn(LivenessConn::accept(incoming.stream, caller))
                    }
                    _ => Signal::Accepted(incoming.stream),
                };
                self.signal(incoming.from, signal);
            }
        }
    }
}
