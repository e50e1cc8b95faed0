//! A rank's handle on a set of ranks.

mod children;
mod recovery;

use std::{
    fmt,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use oxccl_abi::Collective;
use oxccl_bootstrap::ControlChannel;
use oxccl_context::{CommArgs, InitialLinks, RankContext, RankList};
use oxccl_device::HoldHandle;
use oxccl_engine::WORLD;
use oxccl_link::Exhausted;
use oxccl_os::Limit;
use oxccl_progress::SharedEngine;
use oxccl_select::{Choice, Planner};

use crate::{
    Error, LinkReport, PluginReport,
    communicator::{children::Children, recovery::Council},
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
    pub(crate) driver: Arc<SharedEngine>,
    /// It holds the channel, which must be closed before `_streams` is dropped.
    pub(crate) council: Council,
    _streams: Streams,
    pub(crate) member: Arc<RankContext>,
    pub(crate) id: u64,
    pub(crate) list: Arc<RankList>,
    /// The device communicators that were made from it.
    pub(crate) bound: Mutex<Vec<HoldHandle>>,
    pub(crate) children: Children,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if thread::panicking() {
            self.driver.abort("panicked");
        }
        self.driver.destroy();
    }
}

/// Frees what the shared links keep for a communicator, when it is dropped.
struct Streams {
    member: Arc<RankContext>,
    communicator: u64,
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.member.shared_links.links().inspect(|links| links.forget(self.communicator));
    }
}

impl Communicator {
    /// The communicator of all ranks of a job. It has private links from the start, so that a
    /// program with one communicator makes no shared links.
    pub(crate) fn world(member: RankContext) -> Self {
        let recipe = CommArgs {
            list: member.all_ranks.clone(),
            parent: None,
            timeout: member.settings.timeout,
            initial_links: InitialLinks::Private,
        };
        let channel = member.job.reserve(WORLD);
        Self::new(Arc::new(member), channel, recipe)
    }

    pub(crate) fn new(member: Arc<RankContext>, channel: ControlChannel, recipe: CommArgs) -> Self {
        let (id, channel) = (channel.id(), Arc::new(channel));
        let driver = member.open_engine(channel.clone(), &recipe);
        let rank = driver.lock().engine.comm_info().rank;
        let size = recipe.list.ranks.len();
        let shared = Shared {
            driver,
            council: Council::new(channel),
            _streams: Streams { member: member.clone(), communicator: id },
            member,
            id,
            list: recipe.list,
            bound: Mutex::default(),
            children: Children::default(),
        };
        Self { shared: Arc::new(shared), rank, size }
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
        &self.shared.member.job.ranks()[self.shared.list.ranks[rank] as usize].host_name
    }

    /// How long a call may go without progress before it fails the communicator, if there is a
    /// limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.shared.driver.lock().engine.comm_info().timeout
    }

    /// Replaces `OXCCL_TIMEOUT` for this rank's calls on this communicator, those under way
    /// included. Communicators that are made from it later start with the same timeout.
    ///
    /// With none or zero, as with `OXCCL_TIMEOUT=0`, a call waits for ever and only warns.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let mut state = self.shared.driver.lock();
        state.engine.set_timeout(timeout.filter(|timeout| !timeout.is_zero()));
        self.shared.driver.unlock(state);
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
        let death = || self.shared.driver.lock().engine.death(Instant::now());
        self.ending().or_else(|| death().map(Error::from_failure))
    }

    /// The failure that every call now ends in, if there is one.
    pub(crate) fn ending(&self) -> Option<Error> {
        self.shared.driver.lock().engine.report_failure().map(Error::from_failure)
    }

    /// Fails the communicator on every rank, since this one has met a `limit` and its peers would
    /// wait for it. `action` ends the sentence "rank so-and-so cannot ...".
    #[doc(hidden)]
    #[cold]
    pub fn exhaust(&self, action: &str, limit: Limit) -> Error {
        let engine = &mut self.shared.driver.lock().engine;
        engine.fail_exhausted(&Exhausted { action: action.into(), limit });
        Error::from_failure(engine.report_failure().expect("the engine has just failed"))
    }

    /// What plans its collectives, for `oxccl tune`.
    #[doc(hidden)]
    pub fn planner(&self) -> Planner {
        self.shared.driver.lock().engine.planner().clone()
    }

    /// Has one collective run as `oxccl tune` chooses, or with none as the planner does.
    #[doc(hidden)]
    pub fn impose(&self, choice: Option<(Collective, Choice)>) {
        self.shared.driver.lock().engine.force_choice(choice);
    }

    /// How this rank is linked to each peer that it has talked to, and what it has sent.
    pub fn links(&self) -> Vec<LinkReport> {
        self.shared.driver.lock().engine.links()
    }

    /// The plugins that this rank has started.
    pub fn plugins(&self) -> &[PluginReport] {
        &self.shared.member.plugins
    }

    /// The name of the algorithm that ran, or is running, the latest collective.
    pub fn latest_algorithm(&self) -> Option<String> {
        self.shared.driver.lock().engine.latest_algorithm().map(Into::into)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
