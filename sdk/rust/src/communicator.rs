//! A rank's handle on a set of ranks.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Instant,
};

use oxccl_membership::Channel;
use oxccl_streams::HoldHandle;

use crate::{
    Error, LinkReport, Operation, PluginReport, Result,
    drive::Driver,
    member::{Member, WORLD, child_id},
    op,
    recovery::Council,
};

/// One rank's part in a set of ranks that make collective calls together.
///
/// It may be shared among threads, so long as collectives are made in the same order on every
/// rank. Dropping it waits until peers have what this rank sent them; dropping it in a panic
/// aborts it.
pub struct Communicator {
    pub(crate) shared: Arc<Shared>,
    rank: usize,
    size: usize,
}

/// What a communicator shares with its requests.
pub(crate) struct Shared {
    pub(crate) driver: Arc<Driver>,
    pub(crate) council: Council,
    pub(crate) member: Arc<Member>,
    pub(crate) id: u64,
    /// Each rank's rank in the job.
    pub(crate) ranks: Arc<[u32]>,
    /// The device communicators that were made from it.
    pub(crate) bound: Mutex<Vec<HoldHandle>>,
    splits: AtomicU64,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if thread::panicking() {
            self.driver.abort("panicked");
        }
        self.driver.destroy(self.member.settings.timeout);
    }
}

impl Communicator {
    /// The communicator of all ranks of a job.
    pub(crate) fn world(member: Member) -> Self {
        let (rank, ranks) =
            (member.job.rank() as usize, (0..member.job.members().len() as u32).collect());
        let channel = member.job.reserve(WORLD);
        Self::new(Arc::new(member), channel, ranks, rank)
    }

    pub(crate) fn new(
        member: Arc<Member>,
        channel: Channel,
        ranks: Arc<[u32]>,
        rank: usize,
    ) -> Self {
        let (id, channel) = (channel.id(), Arc::new(channel));
        let (driver, size) = (member.open(channel.clone(), &ranks, rank), ranks.len());
        let council = Council::new(channel);
        Self {
            shared: Arc::new(Shared {
                driver,
                council,
                member,
                id,
                ranks,
                bound: Mutex::default(),
                splits: AtomicU64::new(0),
            }),
            rank,
            size,
        }
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The name of the host that `rank` runs on.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn host_name(&self, rank: usize) -> &str {
        &self.shared.member.job.members()[self.shared.ranks[rank] as usize].host_name
    }

    /// Makes a call from [`op`], and returns when it is over.
    #[inline(always)]
    pub fn run(&self, operation: impl Operation) -> Result<()> {
        self.run_watched(operation, &mut || {})
    }

    /// As [`Self::run`], for an interpreter that must handle signals. While the call waits, it
    /// calls `meanwhile` often, and that may abort the communicator.
    #[doc(hidden)]
    #[inline(always)]
    pub fn run_watched(
        &self,
        mut operation: impl Operation,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<()> {
        let call = operation.prepare(self.rank, self.size)?;
        // SAFETY: the operation stays here, untouched, until the call is over.
        unsafe { self.shared.driver.run(&call, meanwhile) }
    }

    /// Returns once every rank has entered.
    pub fn barrier(&self) -> Result<()> {
        self.run(op::barrier())
    }

    /// Makes a communicator for each `color` that some rank gives, with its ranks in order of
    /// `key`, and then of their rank here. A rank that gives none gets none. This is a collective.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        #[repr(C)]
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        struct Wish {
            color: i64,
            key: i64,
        }
        let shared = &*self.shared;
        let mine = Wish { color: color.map_or(-1, i64::from), key };
        let mut wishes = vec![mine; self.size];
        self.all_gather_in_place(&mut wishes)?;
        let number = shared.splits.fetch_add(1, Ordering::Relaxed);

        let mut chosen: Vec<usize> =
            (0..self.size).filter(|&r| wishes[r].color == mine.color).collect();
        chosen.sort_by_key(|&rank| wishes[rank].key);
        let place = chosen.iter().position(|&rank| rank == self.rank);
        let child = color.zip(place).map(|(color, rank)| {
            let channel = shared.member.job.reserve(child_id([shared.id, number, color.into()]));
            let ranks = chosen.iter().map(|&rank| shared.ranks[rank]).collect();
            Self::new(shared.member.clone(), channel, ranks, rank)
        });
        // No rank may write to the new communicator before all have opened it.
        self.barrier()?;
        Ok(child)
    }

    /// Makes another communicator of the same ranks, whose calls and failures are its own. This is
    /// a collective.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(self.split(Some(0), 0)?.expect("a rank that gives a color gets a communicator"))
    }

    /// Makes every call fail, now and later, on this rank and soon on the others. It waits for no
    /// peer, and any thread may call it.
    pub fn abort(&self) {
        self.shared.driver.abort("aborted the communicator");
    }

    /// Why the communicator can no longer be used, if it cannot. It waits for no call, and any
    /// thread may ask while calls go on in the background.
    ///
    /// Half a second after a rank has died, or has exited without dropping the communicator, this
    /// says so even if no call has failed. Calls that need nothing of that rank may still succeed.
    pub fn failure(&self) -> Option<Error> {
        let death = || self.shared.driver.take().engine.death(Instant::now());
        self.ending().or_else(|| death().map(Error::from_failure))
    }

    /// The failure that every call now ends in, if there is one.
    pub(crate) fn ending(&self) -> Option<Error> {
        self.shared.driver.take().engine.failure().cloned().map(Error::from_failure)
    }

    /// How this rank is linked to each peer that it has talked to, and what it has sent.
    pub fn links(&self) -> Vec<LinkReport> {
        self.shared.driver.take().engine.links()
    }

    /// The plugins that this rank has started.
    pub fn plugins(&self) -> &[PluginReport] {
        &self.shared.member.plugins
    }

    /// The name of the algorithm that ran, or is running, the latest collective.
    pub fn latest_algorithm(&self) -> Option<String> {
        self.shared.driver.take().engine.latest_algorithm().map(Into::into)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
