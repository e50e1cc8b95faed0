//! The [`Communicator`] type.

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
    communicator::{children::ChildCounters, recovery::AgreementState},
};

/// One rank's handle on a set of ranks that make collective calls together.
///
/// A communicator may be shared among threads, provided that every rank makes its collective calls
/// in the same order. Dropping it waits until the peers have received what this rank sent. Dropping
/// it during a panic aborts it.
pub struct Communicator {
    pub(crate) shared: Arc<CommShared>,
    rank: usize,
    size: usize,
}

/// The state that a communicator shares with its requests.
pub(crate) struct CommShared {
    pub(crate) engine: Arc<SharedEngine>,
    /// Holds the control channel, which must close before `_substreams` is dropped.
    pub(crate) agreement: AgreementState,
    _substreams: SubstreamGuard,
    pub(crate) context: Arc<RankContext>,
    pub(crate) id: u64,
    pub(crate) list: Arc<RankList>,
    /// Handles to the device communicators that were created from this communicator.
    pub(crate) device_holds: Mutex<Vec<HoldHandle>>,
    pub(crate) children: ChildCounters,
}

impl Drop for CommShared {
    fn drop(&mut self) {
        if thread::panicking() {
            self.engine.abort("panicked");
        }
        self.engine.destroy();
    }
}

/// When dropped, frees the state that the shared links keep for a communicator.
struct SubstreamGuard {
    context: Arc<RankContext>,
    communicator: u64,
}

impl Drop for SubstreamGuard {
    fn drop(&mut self) {
        self.context.shared_links.links().inspect(|links| links.forget(self.communicator));
    }
}

impl Communicator {
    /// The communicator of all ranks of a job. It has private links from the start, so a program
    /// with one communicator never creates shared links.
    pub(crate) fn world(context: RankContext) -> Self {
        let args = CommArgs {
            list: context.all_ranks.clone(),
            parent: None,
            timeout: context.settings.timeout,
            timeout_is_overridden: false,
            initial_links: InitialLinks::Private,
        };
        let channel = context.job.reserve(WORLD);
        Self::new(Arc::new(context), channel, args)
    }

    pub(crate) fn new(context: Arc<RankContext>, channel: ControlChannel, args: CommArgs) -> Self {
        let id = channel.id();
        let channel = Arc::new(channel);
        let engine = context.open_engine(channel.clone(), &args);
        let rank = engine.lock().engine.comm_info().rank;
        let size = args.list.ranks.len();
        let shared = CommShared {
            engine,
            agreement: AgreementState::new(channel),
            _substreams: SubstreamGuard { context: context.clone(), communicator: id },
            context,
            id,
            list: args.list,
            device_holds: Mutex::default(),
            children: ChildCounters::default(),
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
        &self.shared.context.job.ranks()[self.shared.list.ranks[rank] as usize].host_name
    }

    /// How long a call may go without progress before it fails the communicator, or `None` if there
    /// is no limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.shared.engine.lock().engine.comm_info().timeout
    }

    /// The arguments for a communicator that inherits this one's timeout.
    fn inherited_args(
        &self,
        list: Arc<RankList>,
        parent: Option<u64>,
        initial_links: InitialLinks,
    ) -> CommArgs {
        let state = self.shared.engine.lock();
        let comm = state.engine.comm_info();
        let (timeout, timeout_is_overridden) = (comm.timeout, comm.timeout_is_overridden);
        CommArgs { list, parent, timeout, timeout_is_overridden, initial_links }
    }

    /// Overrides `OXCCL_TIMEOUT` for this rank's calls on this communicator, including calls in
    /// progress. Communicators that are later created from this one inherit the timeout.
    ///
    /// With `None` or zero, as with `OXCCL_TIMEOUT=0`, a call waits for ever and only prints
    /// warnings.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        let mut state = self.shared.engine.lock();
        state.engine.set_timeout(timeout.filter(|timeout| !timeout.is_zero()));
        self.shared.engine.unlock(state);
    }

    /// Makes all current and future calls fail, at once on this rank and soon on the other ranks.
    /// It waits for no peer, and any thread may call it.
    pub fn abort(&self) {
        self.shared.engine.abort("aborted the communicator");
    }

    /// Returns the error that makes the communicator unusable, if there is one. It never waits for
    /// a call, so any thread may ask while calls run in the background.
    ///
    /// It reports a rank that died, or exited without dropping the communicator, after half a
    /// second, even if no call has failed. Calls that do not involve that rank may still succeed.
    pub fn failure(&self) -> Option<Error> {
        let death = || self.shared.engine.lock().engine.death(Instant::now());
        self.current_failure().or_else(|| death().map(Error::from_failure))
    }

    /// The error that every call now returns, if the communicator has failed.
    pub(crate) fn current_failure(&self) -> Option<Error> {
        self.shared.engine.lock().engine.report_failure().map(Error::from_failure)
    }

    /// Fails the communicator on every rank, because this rank has reached a resource `limit` and
    /// its peers would otherwise wait for it. `action` completes the sentence "rank N cannot ...".
    #[doc(hidden)]
    #[cold]
    pub fn fail_exhausted(&self, action: &str, limit: Limit) -> Error {
        let engine = &mut self.shared.engine.lock().engine;
        engine.fail_exhausted(&Exhausted { action: action.into(), limit });
        Error::from_failure(engine.report_failure().expect("the engine has just failed"))
    }

    /// The communicator's engine, for oxccl's own front ends that check their calls themselves.
    #[doc(hidden)]
    #[inline]
    pub fn engine(&self) -> &Arc<SharedEngine> {
        &self.shared.engine
    }

    /// A number that identifies the communicator, the same on all its ranks. It is not secret.
    #[doc(hidden)]
    pub fn hash(&self) -> u64 {
        self.shared.context.job.hash().wrapping_add(self.shared.id)
    }

    /// The communicator's planner, for oxccl's own front ends.
    #[doc(hidden)]
    pub fn planner(&self) -> Planner {
        self.shared.engine.lock().engine.planner().clone()
    }

    /// Forces how one collective runs, for `oxccl tune`. `None` restores the planner's choice.
    #[doc(hidden)]
    pub fn force_choice(&self, choice: Option<(Collective, Choice)>) {
        self.shared.engine.lock().engine.force_choice(choice);
    }

    /// Describes the link to each peer that this rank has exchanged data with, and the traffic
    /// sent.
    pub fn links(&self) -> Vec<LinkReport> {
        self.shared.engine.lock().engine.links()
    }

    /// The plugins that this rank has started.
    pub fn plugins(&self) -> &[PluginReport] {
        &self.shared.context.plugins
    }

    /// The name of the algorithm that ran, or is running, the latest collective.
    pub fn latest_algorithm(&self) -> Option<String> {
        self.shared.engine.lock().engine.latest_algorithm().map(Into::into)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank).field("size", &self.size).finish()
    }
}
