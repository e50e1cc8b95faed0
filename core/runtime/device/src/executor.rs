//! [`DeviceExecutor`], which plans and lowers a rank's calls before they are enqueued.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::Ordering::{self, Acquire},
    },
    thread,
    time::{Duration, Instant},
};

use oxccl_abi::{Call, DeviceOp, Keepsake};
use oxccl_engine::{CollArgs, Submission};
use oxccl_link::{CommInfo, LinkClass};
use oxccl_os::lock;
use oxccl_select::{CallDescription, PlanCache, Planner};

use crate::{
    BufferOwner, BufferRegistration, HoldHandle, PreparedLaunch, Release, Route,
    buffer_config::BufferConfig,
    call_table::TableEntry,
    deferred_free,
    exchange::{self, Exchange},
    fifo::{Fifo, FifoKey},
    flag::stamp_of,
    kernel_plan::PlanContext,
    launch::LoweredCall,
    mapping_thread::MappingThread,
    messages,
    registration::BufferLookup,
    resources::{DeviceMemoryUse, DeviceResources, GdrCaps},
    schedule::{DeviceSchedule, ScheduleForm, too_much_scratch},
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
    planning: Mutex<PlanningState>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl DeviceExecutor {
    pub(crate) fn new(
        (comm, planner): (CommInfo, Planner),
        buffers: BufferConfig,
        resources: Arc<DeviceResources>,
        ExecutorArgs { scratch, gdr, registers_graphs }: ExecutorArgs,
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
    /// Unless `owner` keeps the allocation, it must last until the result has been dropped.
    pub unsafe fn register(
        &self,
        address: u64,
        owner: Option<BufferOwner>,
    ) -> Result<Option<BufferRegistration>, String> {
        BufferRegistration::new(self.resources(), address, owner)
    }

    /// The name of the algorithm of the latest collective that was enqueued.
    pub fn latest_algorithm(&self) -> Option<String> {
        lock(&self.planning).schedules.current().map(|schedule| schedule.algorithm.clone())
    }

    /// The FIFOs with these keys. Those that are new are made as proxied FIFOs.
    fn fifos(
        &self,
        gdr: &mut [GdrCaps],
        fifo_keys: impl Iterator<Item = FifoKey>,
    ) -> Result<BTreeMap<FifoKey, Fifo>, EnqueueError> {
        let resources = self.resources();
        let mut fifos = BTreeMap::new();
        for key in fifo_keys {
            let known = lock(&resources.tables).fifos.get(&key).copied();
            let make = || {
                let is_first = key.sends && self.route(key.peer).is_none();
                let made = resources.add_proxied_fifo(key, &self.buffers, &mut gdr[key.peer]);
                let fifo = made.map_err(EnqueueError::Device)?;
                if is_first {
                    self.log(key.peer, fifo.route);
                }
                Ok(fifo)
            };
            fifos.insert(key, known.map_or_else(make, Ok)?);
        }
        Ok(fifos)
    }

    /// Plans a call, and makes the FIFOs that it needs.
    fn schedule(
        &self,
        gdr: &mut [GdrCaps],
        call: &Call<'_>,
    ) -> Result<DeviceSchedule, EnqueueError> {
        let unplanned = |why| {
            EnqueueError::Unplanned(format!("cannot run {}: {why}", CallDescription::of(call)))
        };
        let (choice, plan) = self.planner.plan(call, None).map_err(unplanned)?;
        let fifos = self.fifos(gdr, messages::fifo_keys(&plan))?;
        let algorithm = self.planner.chooser.name(&choice).into();
        let context = PlanContext {
            rank: self.planner.rank,
            size: self.planner.hosts.len(),
            is_built_in: !self.planner.chooser.third_party.contains(&choice.algorithm),
        };
        DeviceSchedule::new(plan, call, context, algorithm, &self.buffers, &fifos)
            .map_err(EnqueueError::Unplanned)
    }

    /// Prepares a group's calls, each with its stream and the address of any factor that is on the
    /// device. The collectives go in order, and then all sends and receives at once. The first use
    /// of a peer through the proxy allocates. `owner_at` takes the first address of an allocation.
    ///
    /// # Safety
    /// The streams must be of this rank's device, and the counts of the calls still valid.
    pub unsafe fn prepare(
        &self,
        calls: &[(usize, Submission, Option<u64>)],
        owner_at: &dyn Fn(u64) -> Option<BufferOwner>,
    ) -> Result<PreparedLaunch<'_>, EnqueueError> {
        let mut streams: Vec<usize> = calls.iter().map(|call| call.0).collect();
        streams.sort_unstable();
        streams.dedup();

        // Find out whether the streams are being captured into a graph.
        let resources = self.resources();
        let keepsake = Arc::new(0);
        let retain = |&stream| {
            // SAFETY: the caller guarantees that the stream is of this rank's device.
            let held =
                unsafe { lock(&resources.queue).retain(stream, Keepsake(keepsake.clone().into())) };
            with_context("look at a stream", held).map_err(EnqueueError::Device)
        };
        let captured = streams.iter().map(retain).collect::<Result<Vec<bool>, _>>()?;
        if captured.contains(&true) && captured.contains(&false) {
            let rule = "either all of a rank's streams in a group must be capturing, or none";
            return Err(EnqueueError::Invalid(rule.into()));
        }

        // Lower each collective, and then the sends and receives as one exchange.
        let PlanningState { schedules, gdr } = &mut *lock(&self.planning);
        let rank = self.planner.rank;
        let registers = self.registers_graphs && captured.contains(&true);
        let new_lookup = || BufferLookup::new(resources, registers.then_some(owner_at));
        let mut lowered = Vec::new();
        let mut own = Vec::new();
        let mut others = Vec::new();
        for (_, submission, factor) in calls {
            match submission {
                Submission::Collective(args) => {
                    let schedule = schedules
                        .select(&args.call, args.label, || self.schedule(gdr, &args.call))?;
                    lowered.push(self.lower_collective(schedule, args, *factor, new_lookup())?);
                }
                Submission::Transfer(transfer) if transfer.peer == rank => own.push(*transfer),
                Submission::Transfer(transfer) => others.push(*transfer),
            }
        }
        if !(own.is_empty() && others.is_empty()) {
            let copies = exchange::to_itself(&own).map_err(EnqueueError::Invalid)?;
            let fifos = self.fifos(gdr, others.iter().map(exchange::fifo_key))?;
            let position = (rank, self.planner.hosts.len());
            let exchange =
                Exchange::new(copies, &others, position, self.buffers.piece_bytes, &fifos);
            lowered.push(self.lower_exchange(&exchange, new_lookup()));
        }
        if !lock(&resources.tables).call_table.has_room(lowered.len()) {
            return Err(EnqueueError::Invalid("too many calls are enqueued or in graphs".into()));
        }
        let keepsake = captured.contains(&true).then_some(keepsake);
        Ok(PreparedLaunch { resources, wake: &self.wake, streams, keepsake, calls: lowered })
    }

    fn lower_collective(
        &self,
        schedule: &DeviceSchedule,
        args: &CollArgs,
        factor: Option<u64>,
        mut lookup: BufferLookup<'_>,
    ) -> Result<(TableEntry, LoweredCall), EnqueueError> {
        let call = match &schedule.form {
            ScheduleForm::KernelPlan(kernel_plan) => LoweredCall::KernelPlan(kernel_plan.lower(
                args,
                factor,
                self.scratch,
                |peer, address, bytes| lookup.address_for(peer, address, bytes),
            )),
            ScheduleForm::Batch(batch) => batch
                .lower(args, factor, self.scratch, self.buffers.scratch_bytes)
                .map(LoweredCall::Batch)
                .ok_or_else(|| EnqueueError::Unplanned(too_much_scratch(&schedule.algorithm)))?,
        };
        Ok((TableEntry { record: schedule.record.clone(), buffers: lookup.uses }, call))
    }

    fn lower_exchange(
        &self,
        exchange: &Exchange,
        mut lookup: BufferLookup<'_>,
    ) -> (TableEntry, LoweredCall) {
        let call =
            match self.buffers.runs_kernel_plans {
                true => LoweredCall::KernelPlan(exchange.to_kernel_plan(|peer, address, bytes| {
                    lookup.address_for(peer, address, bytes)
                })),
                false => LoweredCall::Batch(exchange.to_batch()),
            };
        (TableEntry { record: Arc::new(exchange.record()), buffers: lookup.uses }, call)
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
