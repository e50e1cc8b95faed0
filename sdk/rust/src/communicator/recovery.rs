//! [`Communicator::shrink`]: continuing without the ranks that have failed.
//!
//! The survivors run the agreement protocol of `oxccl_bootstrap` over the control connections,
//! which keep working after the data links have failed. The decision lists the ranks of the new
//! communicator. `docs/internals/bootstrap.md` describes the protocol.

use std::sync::{Arc, Mutex, MutexGuard};

use oxccl_bootstrap::{ControlChannel, Decision, LeftOut};
use oxccl_context::InitialLinks;
use oxccl_os::lock;

use crate::{Communicator, Error, ErrorKind, Result, communicator::children::Origin};

/// The state for agreements among a communicator's ranks, which work even after it has failed.
pub(crate) struct AgreementState {
    channel: Arc<ControlChannel>,
    /// The number of agreements so far. The lock is held during an agreement.
    agreement_count: Mutex<u64>,
}

impl AgreementState {
    pub(crate) fn new(channel: Arc<ControlChannel>) -> Self {
        Self { channel, agreement_count: Mutex::new(0) }
    }
}

impl Communicator {
    /// Creates a communicator of the surviving ranks, in their current order. Every survivor calls
    /// this, whether or not this communicator has failed, and all get the same set of ranks.
    ///
    /// A rank is left out if it is dead, has dropped this communicator, is in any survivor's
    /// `excluded` list, or does not call within the [timeout](Self::timeout). The survivors need
    /// nothing from such a rank. If it does call `shrink`, now or later, it gets
    /// [`ErrorKind::LeftOut`]. A rank that dies during this call may still be in the new
    /// communicator, which then fails and can be shrunk again.
    ///
    /// After a network partition, at most one side continues. The survivors must outnumber the
    /// ranks that are unreachable and may be alive, and a tie goes to the side with the lowest
    /// rank. Otherwise the survivors get [`ErrorKind::LeftOut`] too. `OXCCL_QUORUM_DISABLE` turns
    /// this rule off. Ranks in `excluded` are not counted, so list only ranks that you know will
    /// not continue by themselves.
    ///
    /// This communicator is not changed. [Abort](Self::abort) it first if other ranks may be
    /// waiting in one of its calls.
    ///
    /// ```
    /// let mut ranks = oxccl::Config::new().threads(2)?;
    /// let world = ranks.pop().unwrap();
    /// drop(ranks);
    /// assert!(world.barrier().is_err());
    /// let world = world.shrink(&[])?;
    /// assert_eq!((world.rank(), world.size(), world.job_rank(0)), (0, 1, 1));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        let shared = &*self.shared;
        let excluded = self.job_ranks("shrink", excluded)?;
        let mut agreement_count = self.agreement_count()?;
        // Reserve the new communicator's control channel before the agreement. If this rank is left
        // out, dropping the channel tells the ranks that write to it.
        let channel =
            shared.context.job.reserve_nth(Origin::Shrink.series(shared.id), *agreement_count);
        // Release any held GPU streams: the agreement may wait for a late rank for longer than
        // `OXCCL_FAILURE_GRACE`.
        self.release_streams();

        // Agree on the survivors. This fails if this rank is left out or has no quorum.
        let joined = true; // Only `grow` has a new job to join.
        let Decision { ranks, .. } = self.agree(&mut agreement_count, &excluded, joined)?;
        let rank = ranks.iter().position(|&rank| rank == shared.context.job.rank());
        let rank = rank.expect("a decision includes every rank that receives it");
        oxccl_log::info!(INIT, rank, "shrank from {} ranks to {}", self.size(), ranks.len());

        // Build the new communicator. It starts on the rank's shared links.
        let list = shared.context.list(ranks.into());
        let args = self.inherited_args(list, None, InitialLinks::Shared);
        Ok(Self::new(shared.context.clone(), channel, args))
    }

    /// Translates `rank` of this communicator to its rank in the job, through any splits and
    /// shrinks.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.shared.list.ranks[rank] as usize
    }

    /// Locks the agreement counter. Fails in a forked child, which cannot use the communicator.
    pub(crate) fn agreement_count(&self) -> Result<MutexGuard<'_, u64>> {
        if let Some(error) = self.shared.engine.is_inherited().then(|| self.failure()).flatten() {
            return Err(error);
        }
        Ok(lock(&self.shared.agreement.agreement_count))
    }

    /// Runs one agreement among this communicator's ranks. `joined` is for `grow`, and says whether
    /// this rank has joined the new job.
    pub(crate) fn agree(
        &self,
        agreement_count: &mut u64,
        excluded: &[u32],
        joined: bool,
    ) -> Result<Decision> {
        let shared = &*self.shared;
        *agreement_count += 1;
        let settings = &shared.context.settings;
        let channel = &shared.agreement.channel;
        let needs_quorum = !settings.quorum_disable;
        let decision =
            channel.agree(&shared.list.ranks, excluded, joined, needs_quorum, self.timeout());
        decision.map_err(|why| self.left_out(why))
    }

    fn left_out(&self, why: LeftOut) -> Error {
        let rank = self.rank();
        let host = self.host_name(self.rank());
        let text = match why {
            LeftOut::ByOthers(why) => {
                format!("the other ranks continue without rank {rank} on {host}: {why}")
            }
            LeftOut::Outnumbered { present, maybe_alive } => format!(
                "rank {rank} on {host} must not continue: the network may be partitioned. Its side \
                 has only {present} of {} ranks, and {} may be alive and continuing, out of its \
                 reach. End this rank, and restart the job if no other side runs. If something \
                 else ensures that only one side can run, set OXCCL_QUORUM_DISABLE=1 on every rank",
                self.size(),
                oxccl_log::ranks(maybe_alive)
            ),
        };
        Error::new(ErrorKind::LeftOut, text).with_rank(rank)
    }
}
