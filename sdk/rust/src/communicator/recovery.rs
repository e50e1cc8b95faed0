//! Carrying on without ranks that are gone.

use std::sync::{Arc, Mutex, MutexGuard};

use oxccl_bootstrap::{ControlChannel, Decision, LeftOut};
use oxccl_context::{CommArgs, InitialLinks};
use oxccl_os::lock;

use crate::{Communicator, Error, ErrorKind, Result, communicator::children::Origin};

/// What a communicator's ranks agree over, even once it has failed.
pub(crate) struct Council {
    channel: Arc<ControlChannel>,
    /// How many agreements there have been. It is held during one.
    sittings: Mutex<u64>,
}

impl Council {
    pub(crate) fn new(channel: Arc<ControlChannel>) -> Self {
        Self { channel, sittings: Mutex::new(0) }
    }
}

impl Communicator {
    /// Makes a communicator of the ranks that carry on, in the order that they have here. Each of
    /// them calls this, whether or not this communicator has failed, and all get the same ranks.
    ///
    /// They leave out a rank that is dead or has dropped this communicator, that any of them lists
    /// in `excluded`, or that does not call within the [timeout](Self::timeout). They need nothing
    /// of it. If it does call this, now or later, it gets [`ErrorKind::LeftOut`]. A rank that dies
    /// during this call may still be in the result, which then fails and can be shrunk in turn.
    ///
    /// At most one side of a partition carries on. The survivors must outnumber the ranks that may
    /// be alive and out of reach, and a tie goes to the side with the lowest rank. Otherwise they
    /// get [`ErrorKind::LeftOut`] too. `OXCCL_QUORUM_DISABLE` waives this rule. Ranks in `excluded`
    /// do not count, so list only those that you know will not carry on by themselves.
    ///
    /// This communicator is left as it is: [abort](Self::abort) it first, if other ranks may be
    /// waiting in it.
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
        let mut sittings = self.sittings()?;
        // If this rank is left out, dropping the channel tells those that write to it.
        let channel = shared.member.job.reserve_nth(Origin::Shrink.series(shared.id), *sittings);
        // The agreement may wait for a late rank for longer than a stream can be held.
        self.release_streams();
        let Decision { ranks, .. } = self.agree(&mut sittings, &excluded, true)?;
        let rank = ranks.iter().position(|&rank| rank == shared.member.job.rank());
        let rank = rank.expect("an accord has the rank that it is given to");
        oxccl_log::info!(INIT, rank, "shrank from {} ranks to {}", self.size(), ranks.len());
        let recipe = CommArgs {
            list: shared.member.list(ranks.into()),
            parent: None,
            timeout: self.timeout(),
            initial_links: InitialLinks::Shared,
        };
        Ok(Self::new(shared.member.clone(), channel, recipe))
    }

    /// What `rank` of this communicator is in the job, whatever splits and shrinks lie between.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.shared.list.ranks[rank] as usize
    }

    pub(crate) fn sittings(&self) -> Result<MutexGuard<'_, u64>> {
        if let Some(error) = self.shared.driver.is_inherited().then(|| self.failure()).flatten() {
            return Err(error);
        }
        Ok(lock(&self.shared.council.sittings))
    }

    pub(crate) fn agree(
        &self,
        sittings: &mut u64,
        excluded: &[u32],
        assent: bool,
    ) -> Result<Decision> {
        let shared = &*self.shared;
        *sittings += 1;
        let (settings, channel) = (&shared.member.settings, &shared.council.channel);
        let needs_quorum = !settings.quorum_disable;
        let accord =
            channel.agree(&shared.list.ranks, excluded, assent, needs_quorum, self.timeout());
        accord.map_err(|why| self.left_out(why))
    }

    fn left_out(&self, why: LeftOut) -> Error {
        let (rank, host) = (self.rank(), self.host_name(self.rank()));
        let text = match why {
            LeftOut::Excluded(why) => {
                format!("the other ranks carry on without rank {rank} on {host}: {why}")
            }
            LeftOut::Outnumbered { present, unknown } => format!(
                "rank {rank} on {host} must not carry on: its side has only {present} of {} \
                 ranks, and {} may be alive and carrying on, out of its reach. End this rank, and \
                 restart the job if no other side runs. If something else ensures that only one \
                 side can run, set OXCCL_QUORUM_DISABLE=1 on every rank",
                self.size(),
                oxccl_log::ranks(unknown)
            ),
        };
        Error::new(ErrorKind::LeftOut, text).with_rank(rank)
    }
}
