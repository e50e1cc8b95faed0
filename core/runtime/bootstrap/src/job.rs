//! A rank's handles on a started job and on its control channels.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Decision, EarlyResponder, EventHandler, LeftOut, RankInfo,
    agreement::{Agreement, LISTED_WAIT, QUORUM_WAIT},
    error,
    node::Node,
    state::State,
    wire,
};

/// The most waiting time that one poll counts, so that a rank that was stopped blames nobody.
const TICK: Duration = Duration::from_millis(50);

/// One rank's membership of a job.
///
/// When the last handle and [`ControlChannel`] are dropped, the rank leaves: it sends what is
/// queued and a goodbye, waits up to two seconds for them to arrive, and closes its sockets.
#[derive(Clone)]
pub struct Job(Arc<LeaveOnDrop>);

/// Leaves the job when dropped. The rank's tasks hold the node but never this.
struct LeaveOnDrop(Arc<Node>);

/// One communicator's out-of-band channel to the other ranks. It keeps the [`Job`] alive.
///
/// When it is dropped, every rank that it exchanged messages with gets
/// [`Gone::Closed`](crate::Gone::Closed). That comes after all earlier messages, and after any
/// announcement that this rank made or received on the channel.
#[derive(Debug)]
pub struct ControlChannel {
    job: Job,
    /// The id of the first channel in its series.
    series: u64,
    id: u64,
}

impl Job {
    pub(crate) fn new(node: Arc<Node>) -> Job {
        Job(Arc::new(LeaveOnDrop(node)))
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.0
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.node().rank
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.node().rank_table.ranks
    }

    /// Where this rank listens, unless it is the only rank.
    /// [`Directory::fetch`](crate::Directory::fetch) connects there.
    pub fn listen_address(&self) -> Option<SocketAddr> {
        let node = self.node();
        (node.rank_table.size() > 1).then(|| node.rank_table.endpoint(&node.secret, node.rank).1)
    }

    /// A key that all ranks of this run share. It differs by `context`, and between two runs with
    /// one job key.
    pub fn derive_key(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(
            context,
            [self.node().secret, self.node().rank_table.nonce].as_flattened(),
        )
    }

    /// Waits up to a second for peers to receive all messages and announcements that are queued.
    pub fn flush(&self) {
        if !self.node().is_inherited() {
            self.node().flush();
        }
    }

    /// Starts delivering channel `id`'s events to `handler`. Events that are already known, such as
    /// deaths, are delivered before this returns. An id can be used once in a job.
    ///
    /// Messages that arrive before a channel is opened are held for it, but only for a while once
    /// all their senders have dropped the channel. Messages that arrive after it is dropped are
    /// answered with [`Gone::Closed`](crate::Gone::Closed).
    pub fn open(&self, id: u64, handler: Arc<dyn EventHandler>) -> ControlChannel {
        let channel = self.reserve(id);
        channel.open(handler);
        channel
    }

    /// Holds channel `id`'s events until [`ControlChannel::open`].
    pub fn reserve(&self, id: u64) -> ControlChannel {
        self.reserve_nth(id, 0)
    }

    /// Reserves channel `series + number`. A rank reserves the channels of a series in rising
    /// order, so that it can remember any number of them as closed in constant space.
    pub fn reserve_nth(&self, series: u64, number: u64) -> ControlChannel {
        let id = series + number;
        self.node().state().reserve(id);
        ControlChannel { job: self.clone(), series, id }
    }

    /// Whether this rank has dropped channel `id`. It forgets all but the last 256 series.
    pub fn has_closed(&self, id: u64) -> bool {
        self.node().state().has_closed(id)
    }

    /// Makes `responder` reply to messages for channels that are not open yet. Only the first
    /// responder is kept.
    pub fn respond_early(&self, responder: Arc<dyn EarlyResponder>) {
        self.node().early_responder.get_or_init(|| responder);
    }
}

impl ControlChannel {
    /// The channel's id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Does for a reserved channel what [`Job::open`] does.
    pub fn open(&self, handler: Arc<dyn EventHandler>) {
        self.job.node().open(self.id, handler);
    }

    /// Queues up to 64 KiB for another rank, to arrive once and in order. Never blocks. A message
    /// that is longer, or is not for another rank, is logged and dropped.
    pub fn send(&self, to: u32, bytes: Vec<u8>) {
        self.job.node().send(State::send, self.id, to, bytes);
    }

    /// As [`Self::send`], but keeps no connection, so it suits a query to every rank. The message
    /// may overtake others, and is lost if the rank does not receive it within a second.
    pub fn send_once(&self, to: u32, bytes: Vec<u8>) {
        self.job.node().send(State::send_once, self.id, to, bytes);
    }

    /// Blocks until the survivors among `ranks` have agreed on who they are. All give the same
    /// `ranks`, which include themselves, and one thread of each rank calls at a time.
    ///
    /// They continue without a rank that is gone, has dropped the channel, is `excluded` by any of
    /// them, or keeps them waiting for `timeout`. Such a rank is left out of later agreements too.
    ///
    /// With `needs_quorum`, which all must give alike, the survivors must outnumber the ranks that
    /// may be alive but unreachable, not counting `excluded` ranks. Then at most one side of a
    /// partition continues.
    pub fn agree(
        &self,
        ranks: &Arc<[u32]>,
        excluded: &[u32],
        vote: bool,
        needs_quorum: bool,
        timeout: Option<Duration>,
    ) -> Result<Decision, LeftOut> {
        let node = self.job.node();
        let id = self.id;
        let mut warning = Some(oxccl_log::warn_after(timeout));
        let quorum_wait = timeout.map_or(QUORUM_WAIT, |timeout| timeout.min(QUORUM_WAIT));
        node.update(|state| state.enter_agreement(id, ranks.clone(), excluded, vote, needs_quorum));
        loop {
            // The bootstrap thread runs the protocol. This thread only supplies the clock.
            let start = Instant::now();
            node.wait(TICK, |state| {
                state.agreement(id).is_none_or(|agreement| !agreement.is_in_round())
            });
            let step = |agreement: &mut Agreement| {
                let wait = agreement.wait(start.elapsed().min(TICK));
                agreement.mark_listed_non_voting_after(quorum_wait.min(LISTED_WAIT));
                agreement.give_up_after(quorum_wait);
                (agreement.take_outcome(), wait)
            };
            let (outcome, wait) = node
                .update(|state| state.with_agreement(id, step))
                .expect("a channel has an agreement");
            if let Some(outcome) = outcome {
                return outcome;
            }

            // Warn about the ranks that are late, and exclude them at the timeout.
            let Some((waited, late)) = wait.filter(|(_, late)| !late.is_empty()) else { continue };
            if let Some(after) = warning.take_if(|after| waited >= *after) {
                let rank = node.rank as usize;
                let late = error::list(&late);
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

    /// Floods an announcement, truncated to 64 KiB, to every other rank that has this channel open.
    /// Never blocks. A rank accepts only the first announcement that it sees on a channel,
    /// including its own.
    pub fn announce(&self, mut bytes: Vec<u8>) {
        bytes.truncate(wire::MAX_MESSAGE);
        self.job.node().update(|state| state.announce(self.id, bytes));
    }
}

impl Drop for ControlChannel {
    fn drop(&mut self) {
        if !self.job.node().is_inherited() {
            drop(self.job.node().update(|state| state.close(self.series, self.id)));
        }
    }
}

impl Drop for LeaveOnDrop {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.leave();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Job");
        fields.field("rank", &self.rank()).field("size", &self.ranks().len()).finish()
    }
}
