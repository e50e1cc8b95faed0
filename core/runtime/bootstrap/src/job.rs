//! A rank's handles on a started job and on its control channels.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Decision, EarlyResponder, EventHandler, Gone, LeftOut, RankInfo,
    agreement::{Agreement, EXCLUDED_WAIT, QUORUM_WAIT},
    error,
    member::Member,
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

/// Leaves the job when dropped. The rank's tasks hold the member but never this.
struct LeaveOnDrop(Arc<Member>);

/// One communicator's out-of-band channel to the other ranks. It keeps the [`Job`] alive.
///
/// When it is dropped, every rank that it exchanged messages with gets
/// [`Gone::Left`](crate::Gone::Left). That comes after all earlier messages, and after any
/// announcement that this rank made or received on the channel.
#[derive(Debug)]
pub struct ControlChannel {
    job: Job,
    /// The id of the first channel in its series.
    series: u64,
    id: u64,
}

impl Job {
    pub(crate) fn new(member: Arc<Member>) -> Job {
        Job(Arc::new(LeaveOnDrop(member)))
    }

    pub(crate) fn member(&self) -> &Member {
        &self.0.0
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.member().rank
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.member().rank_table.ranks
    }

    /// Where this rank listens, unless it is the only rank.
    /// [`Directory::fetch`](crate::Directory::fetch) connects there.
    pub fn listen_address(&self) -> Option<SocketAddr> {
        let member = self.member();
        (member.rank_table.size() > 1)
            .then(|| member.rank_table.endpoint(&member.secret, member.rank).address())
    }

    /// A key that all ranks of this run share. It differs by `context`, and between two runs with
    /// one job key.
    pub fn derive_key(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(
            context,
            [self.member().secret, self.member().rank_table.nonce].as_flattened(),
        )
    }

    /// The longest of the round trips between a rank and the rendezvous server, the same on all
    /// ranks.
    pub fn longest_round_trip(&self) -> Duration {
        self.member().rank_table.longest_round_trip
    }

    /// A number that identifies this run, the same on all its ranks. It is not secret.
    pub fn hash(&self) -> u64 {
        let key = self.derive_key("oxccl membership: public hash of a job");
        u64::from_le_bytes(std::array::from_fn(|index| key[index]))
    }

    /// Waits up to a second for peers to receive all messages and announcements that are queued.
    pub fn flush(&self) {
        if !self.member().is_inherited() {
            self.member().flush();
        }
    }

    /// Starts delivering channel `id`'s events to `handler`. Events that are already known, such as
    /// deaths, are delivered before this returns. An id can be used once in a job.
    ///
    /// Messages that arrive before a channel is opened are held for it, but only for a while once
    /// all their senders have dropped the channel. Messages that arrive after it is dropped are
    /// answered with [`Gone::Left`](crate::Gone::Left).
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
        self.member().state().reserve(id);
        ControlChannel { job: self.clone(), series, id }
    }

    /// Whether this rank has dropped channel `id`. It forgets all but the last 256 series.
    pub fn has_closed(&self, id: u64) -> bool {
        self.member().state().has_closed(id)
    }

    /// A function that says whether a rank is known to have died. It does not keep the job alive.
    pub fn death_check(&self) -> impl Fn(u32) -> bool + Send + Sync + use<> {
        let member = Arc::downgrade(&self.0.0);
        move |rank| {
            let member = member.upgrade().filter(|member| !member.is_inherited());
            member.is_some_and(|it| matches!(it.state().gone_reason(rank), Some(Gone::Died(_))))
        }
    }

    /// Makes `responder` reply to messages for channels that are not open yet. Only the first
    /// responder is kept.
    pub fn respond_early(&self, responder: Arc<dyn EarlyResponder>) {
        self.member().early_responder.get_or_init(|| responder);
    }
}

impl ControlChannel {
    /// The channel's id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Does for a reserved channel what [`Job::open`] does.
    pub fn open(&self, handler: Arc<dyn EventHandler>) {
        self.job.member().open(self.id, handler);
    }

    /// Queues up to 64 KiB for another rank, to arrive once and in order. Never blocks. A message
    /// that is longer, or is not for another rank, is logged and dropped.
    pub fn send(&self, to: u32, bytes: Vec<u8>) {
        self.job.member().send(State::send, self.id, to, bytes);
    }

    /// As [`Self::send`], but keeps no connection, so it suits a query to every rank. The message
    /// may overtake others, and is lost if the rank does not receive it within a second.
    pub fn send_once(&self, to: u32, bytes: Vec<u8>) {
        self.job.member().send(State::send_once, self.id, to, bytes);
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
    ///
    /// `joined` is for `grow`, and gives [`Decision::all_joined`].
    pub fn agree(
        &self,
        ranks: &Arc<[u32]>,
        excluded: &[u32],
        joined: bool,
        needs_quorum: bool,
        timeout: Option<Duration>,
    ) -> Result<Decision, LeftOut> {
        let member = self.job.member();
        let id = self.id;
        let mut warning = Some(oxccl_log::warn_after(timeout));
        let quorum_wait = timeout.map_or(QUORUM_WAIT, |timeout| timeout.min(QUORUM_WAIT));
        member.update(|state| {
            state.enter_agreement(id, ranks.clone(), excluded, joined, needs_quorum)
        });
        loop {
            // The bootstrap thread handles the messages. This thread applies the timeouts.
            let start = Instant::now();
            member.wait(TICK, |state| {
                state.agreement(id).is_none_or(|agreement| !agreement.is_running())
            });
            let step = |agreement: &mut Agreement| {
                let wait = agreement.add_elapsed(start.elapsed().min(TICK));
                agreement.mark_excluded_non_voting_after(quorum_wait.min(EXCLUDED_WAIT));
                agreement.give_up_after(quorum_wait);
                (agreement.take_outcome(), wait)
            };
            let (outcome, wait) = member
                .update(|state| state.with_agreement(id, step))
                .expect("a channel has an agreement");
            if let Some(outcome) = outcome {
                return outcome;
            }

            // Warn about the ranks that are late, and leave them out at the timeout.
            let Some((waited, late)) = wait.filter(|(_, late)| !late.is_empty()) else { continue };
            if let Some(after) = warning.take_if(|after| waited >= *after) {
                let rank = member.rank as usize;
                let late = error::list(&late);
                oxccl_log::warn!(
                    rank,
                    "job rank {rank} has waited {after:?} for {late} of the job to call `shrink` \
                     or `grow`"
                );
            }
            if let Some(timeout) = timeout.filter(|timeout| waited >= *timeout) {
                let why = format!(
                    "job rank {} had waited {timeout:?} for it in `shrink` or `grow`. If it is \
                     only slow, raise the communicator's timeout",
                    member.rank
                );
                member.update(|state| state.leave_out(id, &late, &why));
            }
        }
    }

    /// Floods an announcement, truncated to 64 KiB, to every other rank that has this channel open.
    /// Never blocks. A rank accepts only the first announcement that it sees on a channel,
    /// including its own.
    pub fn announce(&self, mut bytes: Vec<u8>) {
        bytes.truncate(wire::MAX_MESSAGE);
        self.job.member().update(|state| state.announce(self.id, bytes));
    }
}

impl Drop for ControlChannel {
    fn drop(&mut self) {
        if !self.job.member().is_inherited() {
            drop(self.job.member().update(|state| state.close(self.series, self.id)));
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
