//! One rank at work: its state, and the task that answers calls, runs links and feeds inboxes.

mod lifeline;
mod link;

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

use oxccl_log::{ASKED_AT_ONCE, TIME_TO_ANSWER};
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
    lifeline::Lifeline,
    link::{Link, Signal},
};
use crate::{
    Answer, EarlyResponder, Event, Inbox, background,
    door::{Call, Door},
    fork::Private,
    handshake::{ENQUIRER, Key, MEETING, VISITOR},
    marker::Marker,
    message::Frame,
    roster::Roster,
    state::State,
    visit::Query,
    wire,
};

/// How long a leaving rank waits for its goodbyes to be acknowledged.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long a caller waits for the background thread, which an inbox may be holding up.
const HAND_OVER: Duration = Duration::from_secs(1);

type Way = fn(&mut State, u64, u32, Vec<u8>);

/// What other processes on this host find the rank by. They stay open until it has left.
pub(crate) struct LocalHandles {
    pub(crate) _marker: Option<Marker>,
    pub(crate) _directory: Option<Private<File>>,
}

pub(crate) struct Node {
    pub(crate) rank: u32,
    pub(crate) secret: Key,
    pub(crate) roster: Roster,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) early_responder: OnceLock<Arc<dyn EarlyResponder>>,
    process: Process,
    state: Mutex<State>,
    /// Wakes the task.
    changed: Notify,
    /// Wakes callers after each of the task's rounds.
    progressed: Condvar,
    /// How many rounds the task has begun, and how many it has ended.
    rounds: [AtomicU64; 2],
    running: AtomicBool,
}

impl Node {
    pub(crate) fn new(rank: u32, secret: Key, roster: Roster, timeout: Option<Duration>) -> Node {
        Node {
            state: Mutex::new(State::new(rank, roster.size())),
            rank,
            secret,
            roster,
            peer_timeout: timeout,
            early_responder: OnceLock::new(),
            process: Process::current(),
            changed: Notify::new(),
            progressed: Condvar::new(),
            rounds: Default::default(),
            running: AtomicBool::new(false),
        }
    }

    pub(crate) fn start(self: &Arc<Self>, door: Door, early: Vec<Call>, handles: LocalHandles) {
        self.running.store(true, SeqCst);
        tokio::spawn(self.clone().serve(door, early, handles));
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

    /// Blocks until `done` holds, `limit` passes or the task ends; never on the background thread.
    pub(crate) fn wait(&self, limit: Duration, done: impl Fn(&State) -> bool) {
        if !background::is_current() {
            let waiting = |state: &mut State| self.running.load(SeqCst) && !done(state);
            drop(self.progressed.wait_timeout_while(self.state(), limit, waiting));
        }
    }

    pub(crate) fn open(&self, channel: u64, inbox: Arc<dyn Inbox>) {
        let (displaced, backlog, begun) = self.update(|state| {
            let displaced = state.open(channel, inbox);
            let backlog = state.events.back().is_some_and(|(id, _)| *id == channel);
            (displaced, backlog, self.rounds[0].load(SeqCst))
        });
        if displaced.is_some() {
            oxccl_log::warn!(None, "channel {channel} was open; the new inbox takes over");
        }
        if backlog {
            self.wait(HAND_OVER, |_| self.rounds[1].load(SeqCst) > begun);
        }
    }

    /// Posts mail by `way`, if it is fit to post.
    pub(crate) fn send(&self, way: Way, channel: u64, to: u32, bytes: Vec<u8>) {
        if to == self.rank || to >= self.roster.size() || bytes.len() > wire::MAX_MAIL {
            let length = bytes.len();
            oxccl_log::warn!(None, "dropped {length} bytes for rank {to}: too long, or not a peer");
        } else {
            self.update(|state| way(state, channel, to, bytes));
        }
    }

    /// Waits a moment at most, until peers have all that was sent to them.
    pub(crate) fn flush(&self) {
        self.wait(HAND_OVER, State::is_flushed);
    }

    pub(crate) fn leave(&self) {
        self.update(State::leave);
        self.wait(FAREWELL + HAND_OVER, |_| false);
    }

    async fn serve(self: Arc<Self>, mut door: Door, early: Vec<Call>, handles: LocalHandles) {
        let mut links =
            Links { node: self.clone(), signals: HashMap::new(), tasks: JoinSet::new() };
        let mut visits = JoinSet::new();
        for call in early {
            links.answer(call).await;
        }
        let mut last_moment = None;
        loop {
            self.deliver();
            let stirred = std::mem::take(&mut self.state().stirred);
            stirred.into_iter().for_each(|peer| links.signal(peer, Signal::Look));
            while visits.len() < ASKED_AT_ONCE
                && let Some(errand) = { self.state().errands.pop_front() }
            {
                visits.spawn(self.clone().visit(errand));
            }
            self.wake_callers();
            if self.state().has_left() {
                break;
            }
            if self.state().is_leaving() {
                last_moment.get_or_insert_with(|| Instant::now() + FAREWELL);
            }
            tokio::select! {
                () = self.changed.notified() => tokio::task::yield_now().await,
                call = door.next() => links.answer(call).await,
                Some(_) = visits.join_next() => {}
                Some(_) = links.tasks.join_next() => {}
                () = sleep_until(last_moment.unwrap_or_else(Instant::now)),
                    if last_moment.is_some() => break,
            }
        }
        door.close().await;
        // With its signals closed, each link closes its sockets and ends.
        links.signals.clear();
        timeout(HAND_OVER, async { while links.tasks.join_next().await.is_some() {} }).await.ok();
        links.tasks.shutdown().await;
        visits.shutdown().await;
        drop(handles);
        self.running.store(false, SeqCst);
        self.wake_callers();
    }

    async fn visit(self: Arc<Self>, (to, query): (u32, Query)) {
        let (channel, door) = (query.channel, self.roster.door(&self.secret, to));
        if let Answer::Given(Some(bytes)) = query.put(door, TIME_TO_ANSWER).await {
            self.state().post(channel, Event::Mail { from: to, bytes });
        }
    }

    fn deliver(&self) {
        self.rounds[0].fetch_add(1, SeqCst);
        let early_mail = std::mem::take(&mut self.state().early_mail);
        for (channel, sender, bytes) in early_mail {
            if let Some(reply) = self.respond_early(channel, &bytes) {
                self.send(State::send, channel, sender, reply);
            }
        }
        let events = std::mem::take(&mut self.state().events);
        for (channel, event) in events {
            let sender = if let Event::Mail { from, .. } = event { Some(from) } else { None };
            if let Some((reply, sender)) = self.hand_over(channel, event).zip(sender) {
                self.send(State::send, channel, sender, reply);
            }
        }
        self.rounds[1].fetch_add(1, SeqCst);
    }

    /// The reply to mail for a channel that is not open yet, if the mail has one.
    fn respond_early(&self, channel: u64, bytes: &[u8]) -> Option<Vec<u8>> {
        self.early_responder.get()?.respond(channel, bytes, &|id| self.state().has_closed(id))
    }

    /// Runs an inbox with no lock held, since it may call back.
    fn hand_over(&self, channel: u64, event: Event) -> Option<Vec<u8>> {
        let inbox = self.state().inbox(channel)?;
        catch_unwind(AssertUnwindSafe(move || inbox.deliver(event))).unwrap_or_else(|_| {
            oxccl_log::warn!(None, "the inbox of channel {channel} panicked");
            None
        })
    }

    fn wake_callers(&self) {
        // The lock keeps this from falling between a caller's test and its sleep.
        let _state = self.state();
        self.progressed.notify_all();
    }
}

struct Links {
    node: Arc<Node>,
    signals: HashMap<u32, UnboundedSender<Signal>>,
    tasks: JoinSet<()>,
}

impl Links {
    fn signal(&mut self, peer: u32, signal: Signal) {
        let link = self.signals.entry(peer).or_insert_with(|| {
            let (sender, receiver) = unbounded_channel();
            self.tasks.spawn(Link::new(self.node.clone(), peer, receiver).run());
            sender
        });
        link.send(signal).ok();
    }

    async fn answer(&mut self, call: Call) {
        if call.from == MEETING {
            // The roster again, from a rank that stands in for this one's parent. A rank that
            // leaves may not have passed it on.
            if !self.node.state().is_leaving() {
                call.confirm().await;
            }
        } else if call.from == ENQUIRER {
            self.tasks.spawn(call.reply(&self.node.roster));
        } else if call.from == VISITOR {
            let Ok(Query { from, channel, bytes }) = wire::decode(&call.opening) else { return };
            let is_open = self.node.state().inbox(channel).is_some();
            let reply = match is_open {
                true => self.node.hand_over(channel, Event::Mail { from, bytes }),
                false => self.node.respond_early(channel, &bytes),
            };
            self.tasks.spawn(call.reply(&reply));
        } else if call.from < self.node.roster.size() && call.from != self.node.rank {
            let mut state = self.node.state();
            if state.is_cut_off(call.from) {
                call.stream.try_write(&wire::encode(&state.standing(call.from))).ok();
            } else {
                state.meet(call.from);
                drop(state);
                let signal = match wire::decode(&call.opening) {
                    Ok(Frame::Lifeline(caller)) => {
                        Signal::Lifeline(Lifeline::accept(call.stream, caller))
                    }
                    _ => Signal::Call(call.stream),
                };
                self.signal(call.from, signal);
            }
        }
    }
}
