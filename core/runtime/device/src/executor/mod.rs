//! [`DeviceExecutor`], which is one rank's handle on its device, from binding until it is dropped.

mod prepare;

use std::{
    sync::{
        Arc, Mutex,
        atomic::Ordering::{self, Acquire},
    },
    thread,
    time::{Duration, Instant},
};

use oxccl_abi::{DeviceOp, Keepsake};
use oxccl_link::{CommInfo, LinkClass};
use oxccl_os::lock;
use oxccl_select::{PlanCache, Planner};

use crate::{
    BufferRegistration, HoldHandle, Release, Route,
    buffer_config::BufferConfig,
    deferred_free,
    fifo::FifoKey,
    flag::stamp_of,
    mapping_thread::MappingThread,
    resources::{DeviceMemoryUse, DeviceResources, GdrCaps},
    schedule::DeviceSchedule,
    shutdown::ShutdownStage,
    wait_unless, with_context,
};

/// How long dropping waits for other processes to unmap this one's memory, so as to free it now.
const FREE_TIMEOUT: Duration = Duration::from_millis(100);

/// Why calls were not enqueued. The communicator is unchanged.
#[derive(Debug)]
pub enum EnqueueError {
    /// The calls break a rule.
    Invalid(String),
    /// No plan could be made.
    Unplanned(String),
    /// The device could not do something.
    Device(String),
}

/// What binding has settled for a rank's executor.
pub(crate) struct ExecutorArgs {
    pub(crate) scratch: u64,
    /// The GPUDirect support of the network toward each peer.
    pub(crate) gdr: Vec<GdrCaps>,
    pub(crate) registers_graphs: bool,
}

struct PlanningState {
    schedules: PlanCache<DeviceSchedule>,
    gdr: Vec<GdrCaps>,
}

/// One rank of a communicator, on its device. Call [`Self::finish`] before closing its engine, and
/// drop the executor after that.
pub struct DeviceExecutor {
    id: u64,
    /// The communicator's number in its job.
    communicator: u64,
    planner: Planner,
    buffers: BufferConfig,
    /// Present until it is dropped.
    resources: Option<Arc<DeviceResources>>,
    mapping_thread: Option<MappingThread>,
    scratch: u64,
    registers_graphs: bool,
    /// Whether a profiler follows the device.
    is_profiled: bool,
    planning: Mutex<PlanningState>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl DeviceExecutor {
    pub(crate) fn new(
        (comm, planner): (CommInfo, Planner),
        buffers: BufferConfig,
        resources: Arc<DeviceResources>,
        ExecutorArgs { scratch, gdr, registers_graphs }: ExecutorArgs,
        is_profiled: bool,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let planning = Mutex::new(PlanningState { gdr, schedules: PlanCache::default() });
        let id = stamp_of(&[comm.id, bytemuck::pod_read_unaligned(&comm.key[..size_of::<u64>()])]);
        let streams = Self {
            id,
            communicator: comm.id,
            planner,
            buffers,
            mapping_thread: MappingThread::start(&resources),
            resources: Some(resources),
            scratch,
            registers_graphs,
            is_profiled,
            planning,
            wake,
        };
        for peer in 0..streams.planner.hosts.len() {
            streams.route(peer).inspect(|&route| streams.log(peer, route));
        }
        streams
    }

    fn resources(&self) -> &Arc<DeviceResources> {
        self.resources.as_ref().expect("only `drop` takes the resources")
    }

    fn log(&self, peer: usize, route: Route) {
        let id = self.communicator;
        let rank = self.planner.rank;
        oxccl_log::info!(
            INIT | P2P | NET,
            rank,
            "comm {id:#x} device {rank} -> {peer} via {route}"
        );
    }

    /// A number for the communicator, the same on all its ranks, and different in another job.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Leaks everything that the executor holds, as a forked child must. It can then only be
    /// dropped.
    pub fn disown(&mut self) {
        std::mem::forget((self.resources.take(), self.mapping_thread.take()));
    }

    /// Whether the engine has failed, or the device has stopped, which will soon fail it.
    pub fn has_stopped(&self) -> bool {
        self.resources().is_aborted() || self.resources().status.stopped_at.op() != 0
    }

    /// How messages go to `peer`, once that is settled.
    pub fn route(&self, peer: usize) -> Option<Route> {
        let fifos = &lock(&self.resources().tables).fifos;
        LinkClass::ALL
            .iter()
            .find_map(|&class| Some(fifos.get(&FifoKey { peer, class, sends: true })?.route))
    }

    /// The memory that the rank holds for its calls.
    pub fn memory(&self) -> DeviceMemoryUse {
        lock(&self.resources().memory).used
    }

    /// Whether a graph may still launch one of the rank's calls.
    pub fn is_captured(&self) -> bool {
        self.resources().is_in_graphs()
    }

    /// Lets the rank's peers read in place what it sends from the allocation that contains
    /// `address`. Returns `None` if none of them could.
    ///
    /// # Safety
    /// The allocation must be a [`DeviceAllocation`](crate::DeviceAllocation), or outlast the
    /// result.
    pub unsafe fn register(&self, address: u64) -> Result<Option<BufferRegistration>, String> {
        BufferRegistration::new(self.resources(), address)
    }

    /// The name of the algorithm of the latest collective that was enqueued.
    pub fn latest_algorithm(&self) -> Option<String> {
        lock(&self.planning).schedules.current().map(|schedule| schedule.algorithm.clone())
    }

    /// Waits for every call that was not captured, or until the rank [has
    /// stopped](Self::has_stopped).
    pub fn synchronize(&self) -> Result<(), String> {
        let resources = self.resources().clone();
        // A device that stops is no longer running, so read the stop last. In the other order, a
        // device that stopped between the reads would look idle, and the wait would block on its
        // held stream.
        if !(resources.is_running() || resources.is_in_graphs() || self.has_stopped()) {
            return resources.synchronize();
        }
        let waited =
            wait_unless(move || resources.synchronize(), || self.has_stopped().then_some(()));
        waited.unwrap_or(Ok(()))
    }

    /// As [`Self::synchronize`], and also for the work that is on `stream`, which must not be
    /// capturing.
    ///
    /// # Safety
    /// The stream must be of this rank's device.
    pub unsafe fn synchronize_stream(&self, stream: usize) -> Result<(), EnqueueError> {
        {
            let _no_frees = deferred_free::block_frees();
            let mut queue = lock(&self.resources().queue);
            // SAFETY: the caller promises that the stream is the device's.
            let is_captured = unsafe { queue.retain(stream, Keepsake(Arc::new(0).into())) };
            if with_context("look at a stream", is_captured).map_err(EnqueueError::Device)? {
                let rule = "a graph cannot capture a call on pageable host memory; use the \
                            device's own memory, or managed or pinned memory";
                return Err(EnqueueError::Invalid(rule.into()));
            }
            // A batch that does nothing ends after the stream's work, and the queue can be waited
            // for.
            let marker = [DeviceOp::Advance { by: 0 }];
            // SAFETY: the caller guarantees that the stream is the device's, and the batch has no
            // address.
            let enqueued = unsafe { queue.enqueue(stream, marker[..].into()) };
            with_context("wait for a stream", enqueued).map_err(EnqueueError::Device)?;
        }
        self.synchronize().map_err(EnqueueError::Device)
    }

    /// A handle on whether its streams are held.
    pub fn hold_handle(&self) -> HoldHandle {
        HoldHandle(Arc::downgrade(self.resources()))
    }

    /// Lets the streams continue past the calls that have been enqueued, if those fail or have
    /// failed.
    pub fn release(&self) -> Release {
        Release::begin(self.resources().clone())
    }

    /// Notes that the program knows of the failure, so that a held stream gets no deadline.
    pub fn acknowledge_failure(&self) {
        self.resources().hold.acknowledge();
    }

    /// Whether the program has acknowledged the failure, or has released its calls.
    pub fn is_failure_known(&self) -> bool {
        self.resources().hold.is_failure_known()
    }

    /// Whether a failure has ended some call before its output was complete.
    pub fn has_interrupted_calls(&self) -> bool {
        self.resources().has_interrupted_calls()
    }

    /// Whether the device passes the calls that have been enqueued within `limit`.
    pub fn passes_calls_within(&self, limit: Duration) -> bool {
        let resources = self.resources().clone();
        let start = Instant::now();
        let is_overdue = || (start.elapsed() > limit).then_some(());
        matches!(wait_unless(move || resources.synchronize(), is_overdue), Ok(Ok(())))
    }

    /// Waits until this rank's calls are over and its peers have what it sent, or the engine fails,
    /// as it does at its deadline. A call that fails does not hold its stream.
    pub fn finish(&self) {
        let resources = self.resources();
        let succeeded = self.release().wait().is_ok();
        resources.hold.close();
        resources.local_peers.values().for_each(|peer| peer.announce(ShutdownStage::Leaving));
        let start = Instant::now();
        while succeeded && !resources.is_drained.load(Acquire) && !resources.is_aborted() {
            resources.find_unread_fifos();
            if !resources.is_leaving.swap(true, Ordering::Release) {
                (self.wake)();
            }
            thread::sleep((start.elapsed() / 8).min(FREE_TIMEOUT / 10));
        }
        resources.is_drained.store(true, Ordering::Release);
    }
}

impl Drop for DeviceExecutor {
    fn drop(&mut self) {
        let Some(resources) = self.resources.take() else { return };
        resources.stop_graphs();
        resources.registry.close();
        resources.registry.await_unmapping();
        self.mapping_thread = None;
        deferred_free::defer(resources);
        let start = Instant::now();
        while deferred_free::collect() && start.elapsed() < FREE_TIMEOUT {
            thread::sleep(FREE_TIMEOUT / 50);
        }
    }
}
