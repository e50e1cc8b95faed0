//! What a rank holds once the job has met.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Accord, EarlyResponder, Inbox, LeftOut, Member,
    council::{Council, LISTED_WAIT, QUORUM_WAIT},
    error,
    node::Node,
    state::State,
    wire,
};

/// The most of a wait that counts at a time, so that a rank that was stopped blames nobody.
const TICK: Duration = Duration::from_millis(50);

/// A handle on one rank's place in a job.
///
/// When the last handle and [`Channel`] are dropped the rank leaves: it sends what is queued and
/// a goodbye, waits up to two seconds for them to arrive, and closes its sockets.
#[derive(Clone)]
pub struct Job(Arc<Presence>);

/// Leaves the job when dropped. The rank's tasks hold the node but never this.
struct Presence(Arc<Node>);

/// One communicator's line to the other ranks. It keeps the [`Job`] alive.
///
/// When it is dropped, every rank that it exchanged mail with gets
/// [`Gone::Closed`](crate::Gone::Closed), after all earlier mail and after any notice that this rank
/// announced or was given on the channel.
#[derive(Debug)]
pub struct Channel {
    job: Job,
    /// The id of the first channel in its series.
    series: u64,
    id: u64,
}

impl Job {
    pub(crate) fn new(node: Arc<Node>) -> Job {
        Job(Arc::new(Presence(node)))
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.0
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.node().rank
    }

    /// All ranks, in order.
    pub fn members(&self) -> &[Member] {
        &self.node().roster.members
    }

    /// Where this rank listens, unless it is alone: see [`Directory::fetch`](crate::Directory::fetch).
    pub fn door(&self) -> Option<SocketAddr> {
        let node = self.node();
        (node.roster.size() > 1).then(|| node.roster.door(&node.secret, node.rank).1)
    }

    /// A key that all ranks of this run share. It differs by `context`, and between two runs with
    /// one job key.
    pub fn derive_key(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(context, [self.node().secret, self.node().roster.nonce].as_flattened())
    }

    /// Waits, a second at most, until peers have all the mail and notices that this rank has queued.
    pub fn flush(&self) {
        if !self.node().is_inherited() {
            self.node().flush();
        }
    }

    /// Starts delivering channel `id`'s events to `inbox`. Those already known, such as deaths,
    /// are delivered before this returns. An id serves once in a job.
    ///
    /// Mail that comes before a channel is opened is held for it, though not for good once all who
    /// wrote to it have dropped it. Mail that comes after it is dropped is answered with
    /// [`Gone::Closed`](crate::Gone::Closed).
    pub fn open(&self, id: u64, inbox: Arc<dyn Inbox>) -> Channel {
        let channel = self.reserve(id);
        channel.open(inbox);
        channel
    }

    /// Holds channel `id`'s events until [`Channel::open`].
    pub fn reserve(&self, id: u64) -> Channel {
        self.reserve_nth(id, 0)
    }

    /// Reserves channel `series + number`. A rank reserves the channels of a series in rising
    /// order, so that it can remember any number of them as closed in constant space.
    pub fn reserve_nth(&self, series: u64, number: u64) -> Channel {
        let id = series + number;
        self.node().state().reserve(id);
        Channel { job: self.clone(), series, id }
    }

    /// Whether this rank has dropped channel `id`. It forgets all but the last 256 series.
    pub fn has_closed(&self, id: u64) -> bool {
        self.node().state().has_closed(id)
    }

    /// Has `responder` reply to mail for channels that are not open yet. The first one given stays.
    pub fn respond_early(&self, responder: Arc<dyn EarlyResponder>) {
        self.node().early_responder.get_or_init(|| responder);
    }
}

impl Channel {
    /// Its id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Does for a reserved channel what [`Job::open`] does.
    pub fn open(&self, inbox: Arc<dyn Inbox>) {
        self.job.node().open(self.id, inbox);
    }

    /// Queues up to 64 KiB for another rank, to arrive once and in order. Never blocks. Mail that
    /// is longer, or not for another rank, is logged as an error and dropped.
    pub fn send(&self, to: u32, bytes: Vec<u8>) {
        self.job.node().send(State::send, self.id, to, bytes);
    }

    /// As [`Self::send`], for a question to any number of ranks: it keeps no connection for it. It
    /// may overtake other mail, and is lost if the rank does not take it within a second.
    pub fn send_once(&self, to: u32, bytes: Vec<u8>) {
        self.job.node().send(State::send_once, self.id, to, bytes);
    }

    /// Blocks until those of `ranks` that carry on have agreed who they are. All give the same
    /// `ranks`, which include themselves, and one thread of each calls at a time.
    ///
    /// They carry on without a rank that is gone or has dropped the channel, that any of them has
    /// `excluded`, or that keeps them waiting for `timeout`. It is out of later agreements too.
    ///
    /// With `needs_quorum`, which all give alike, they must outnumber the ranks that may be alive
    /// and out of reach, and that none of them has `excluded`. Then at most one side of a partition
    /// carries on.
    pub fn agree(
        &self,
        ranks: &Arc<[u32]>,
        excluded: &[u32],
        assent: bool,
        needs_quorum: bool,
        timeout: Option<Duration>,
    ) -> Result<Accord, LeftOut> {
        let (node, id) = (self.job.node(), self.id);
        let mut warning = Some(oxccl_log::warn_after(timeout));
        let quorum_wait = timeout.map_or(QUORUM_WAIT, |timeout| timeout.min(QUORUM_WAIT));
        node.update(|state| state.enter_council(id, ranks.clone(), excluded, assent, needs_quorum));
        loop {
            let start = Instant::now();
            node.wait(TICK, |state| state.council(id).is_none_or(|council| !council.is_sitting()));
            let step = |council: &mut Council| {
                let wait = council.wait(start.elapsed().min(TICK));
                council.discount_listed_after(quorum_wait.min(LISTED_WAIT));
                council.give_up_after(quorum_wait);
                (council.take_outcome(), wait)
            };
            let (outcome, wait) =
                node.update(|state| state.in_council(id, step)).expect("a channel has a council");
            if let Some(outcome) = outcome {
                return outcome;
            }
            let Some((waited, late)) = wait.filter(|(_, late)| !late.is_empty()) else { continue };
            if let Some(after) = warning.take_if(|after| waited >= *after) {
                let (rank, late) = (node.rank as usize, error::list(&late));
                oxccl_log::warn!(
                    rank,
                    "rank {rank} has waited {after:?} for {late} of the job to shrink or grow"
                );
            }
            if let Some(timeout) = timeout.filter(|timeout| waited >= *timeout) {
                let why = format!("rank {} of the job had waited {timeout:?} for it", node.rank);
                node.update(|state| state.leave_out(id, &late, &why));
            }
        }
    }

    /// Floods a notice, cut to 64 KiB, to every other rank that has this channel open. Never
    /// blocks. A rank heeds only the first notice that it sees for a channel, its own included.
    pub fn announce(&self, mut bytes: Vec<u8>) {
        bytes.truncate(wire::MAX_MAIL);
        self.job.node().update(|state| state.announce(self.id, bytes));
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.job.node().is_inherited() {
            drop(self.job.node().update(|state| state.close(self.series, self.id)));
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.leave();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Job");
        fields.field("rank", &self.rank()).field("size", &self.members().len()).finish()
    }
}
