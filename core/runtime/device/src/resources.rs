//! Everything that one rank of a communicator holds on a device, which work in flight may be using.

use std::{
    collections::BTreeMap,
    mem::offset_of,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use oxccl_abi::{
    BUFFERED_BYTES, DeviceBox, DeviceMemoryBox, DeviceQueueBox, DeviceStatus, RegionBox,
};
use oxccl_engine::CommError;
use oxccl_link::{DeviceRange, StableRange};
use oxccl_os::lock;
use rustix::mm::{MapFlags, ProtFlags};

use crate::{
    buffer_config::BufferConfig,
    call_table::CallTable,
    fifo::{Fifo, FifoKey, Route},
    fifo_table::{FifoTable, FlagPlace},
    flag::{DualAddress, Flag, PinnedWords, RAISED},
    guarded_queue,
    hold::{Hold, HoldSupport},
    registry::Registry,
    shutdown::LocalPeers,
    slot_flags::SLOT_FLAG_BYTES,
    with_context,
};

/// Zeroed, shared pages. If they were private, a write after a fork could move them from under the
/// device.
struct SharedPages(usize, usize);

impl SharedPages {
    fn new(size: usize) -> Result<Self, String> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let mapped =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::SHARED) };
        let start = mapped.map_err(|e| format!("cannot allocate {size} bytes to pin: {e}"))?;
        Ok(Self(start.expose_provenance(), size))
    }
}

impl Drop for SharedPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and it is no longer pinned.
        let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.0), self.1) };
    }
}

/// A device, and memory that it can address. Each field is dropped before what it depends on.
pub(crate) struct OwnedMemory {
    /// The pinned slots of the FIFOs to the proxy, which networks keep registered.
    stable_ranges: Vec<StableRange>,
    /// The memory of peers.
    pub(crate) mapped: Vec<DeviceMemoryBox>,
    dma_bufs: Vec<OwnedFd>,
    pub(crate) own: Vec<DeviceMemoryBox>,
    pages: Vec<SharedPages>,
    pub(crate) regions: Vec<RegionBox>,
    pub(crate) vendor: Arc<DeviceBox>,
    pub(crate) number: usize,
    pub(crate) used: DeviceMemoryUse,
}

/// The memory that one rank of a communicator holds for its calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemoryUse {
    /// Bytes that the rank has allocated on its device.
    pub device_bytes: usize,
    /// Bytes of host memory that the rank has pinned.
    pub pinned_bytes: usize,
}

/// The ways in which a network can take a device's memory (GPUDirect RDMA).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GdrCaps {
    /// By its address.
    pub pointer: bool,
    /// By a dma-buf.
    pub dma_buf: bool,
}

impl OwnedMemory {
    pub(crate) fn new(vendor: Arc<DeviceBox>, number: usize) -> Self {
        Self {
            stable_ranges: Vec::new(),
            mapped: Vec::new(),
            dma_bufs: Vec::new(),
            own: Vec::new(),
            pages: Vec::new(),
            regions: Vec::new(),
            vendor,
            number,
            used: DeviceMemoryUse::default(),
        }
    }

    /// The plugin and the device's number, for a call that need not hold the memory's lock.
    pub(crate) fn device(&self) -> (Arc<DeviceBox>, usize) {
        (self.vendor.clone(), self.number)
    }

    pub(crate) fn allocate(&mut self, size: usize) -> Result<DeviceMemoryBox, String> {
        let doing = format_args!("allocate {size} bytes, which NCCL_BUFFSIZE can reduce");
        with_context(doing, self.vendor.allocate(self.number, size))
            .inspect(|_| self.used.device_bytes += size)
    }

    /// Pins whole pages.
    ///
    /// # Safety
    /// They must be in one of `regions`, or otherwise last as long as `self`.
    pub(crate) unsafe fn pin(&mut self, host: usize, size: usize) -> Result<DualAddress, String> {
        let start = ptr::with_exposed_provenance_mut(host);
        // SAFETY: the caller keeps the pages for as long as `self`, which owns the pin.
        let pinned = unsafe { self.vendor.pin(self.number, start, size) };
        let pinned = with_context(format_args!("pin {size} bytes"), pinned)?;
        let address = DualAddress { host, device: pinned.address() };
        self.own.push(pinned);
        self.used.pinned_bytes += size;
        Ok(address)
    }

    /// New pinned memory: a page of words, and then `size` bytes.
    pub(crate) fn new_pinned(&mut self, size: usize) -> Result<(PinnedWords, DualAddress), String> {
        let page = rustix::param::page_size();
        let pages = SharedPages::new(page + size.next_multiple_of(page))?;
        // SAFETY: the pages are kept below.
        let address = unsafe { self.pin(pages.0, pages.1) }?;
        self.pages.push(pages);
        // SAFETY: the words are used only by those who share `self`, which keeps the page.
        Ok((unsafe { PinnedWords::new(address) }, address.add(page)))
    }

    /// Allocates device memory that a network with `gdr` can take, if that is possible.
    fn for_network(&mut self, size: usize, gdr: GdrCaps) -> Result<Option<DeviceRange>, String> {
        let memory = self.allocate(size)?;
        let exported = gdr.dma_buf.then(|| with_context("make a dma-buf", memory.dma_buf()));
        let log = |why: &_| oxccl_log::info!(INIT | NET, None, "{why}");
        let dma_buf = exported.and_then(|exported| exported.inspect_err(log).ok());
        // SAFETY: the plugin gave the descriptor away.
        let dma_buf = dma_buf.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) });
        let address = memory.address();
        let range =
            DeviceRange { address, size, dma_buf: dma_buf.as_ref().map(AsRawFd::as_raw_fd) };
        self.own.push(memory);
        self.dma_bufs.extend(dma_buf);
        Ok((gdr.pointer || range.dma_buf.is_some()).then_some(range))
    }

    /// A FIFO to the proxy, and any device memory that the links must be told of. If the network
    /// turns out not to take device memory after all, `gdr` is cleared. A queue that runs kernel
    /// plans has a `table`.
    fn new_proxied_fifo(
        &mut self,
        key: FifoKey,
        buffers: &BufferConfig,
        gdr: &mut GdrCaps,
        table: Option<&FifoTable>,
    ) -> Result<(Fifo, Option<DeviceRange>), String> {
        let bytes = buffers.fifo_bytes(key.class);
        let range = if *gdr == GdrCaps::default() { None } else { self.for_network(bytes, *gdr)? };
        let small_bytes = buffers.depth(key.class) * BUFFERED_BYTES;
        let flag_bytes = table.map_or(0, |_| SLOT_FLAG_BYTES);
        let pinned_bytes = if range.is_some() { small_bytes } else { bytes };
        let (flags, first) = self.new_pinned(flag_bytes + pinned_bytes)?;
        let pinned = first.add(flag_bytes);
        let start = ptr::with_exposed_provenance(pinned.host);
        // SAFETY: `self` keeps the pages, and drops the range before them.
        self.stable_ranges.push(unsafe { StableRange::new(start, pinned_bytes) });
        let fifo = match range {
            Some(DeviceRange { address, .. }) => {
                let slots = DualAddress::on_device(address);
                Fifo::new(key, Route::Network, buffers, flags, slots).with_small_slots(pinned)
            }
            None => {
                *gdr = GdrCaps::default();
                Fifo::new(key, Route::Proxied, buffers, flags, pinned)
            }
        };
        let Some(table) = table else {
            Fifo::open(flags);
            return Ok((fifo, range));
        };
        // SAFETY: the flags are used only by those who share `self`, which keeps the pages.
        let place = FlagPlace::Pinned(unsafe { PinnedWords::new(first) });
        Ok((table.add(fifo, place)?, range))
    }

    /// The table for the kernel plans of a rank with so many `peers`.
    pub(crate) fn new_fifo_table(&mut self, peers: usize) -> Result<FifoTable, String> {
        let state = self.allocate(FifoTable::bytes(peers))?;
        let address = state.address();
        self.own.push(state);
        let stream = with_context("make a stream", self.vendor.stream(self.number))?;
        let (stall, flags) = self.new_pinned(SLOT_FLAG_BYTES)?;
        // SAFETY: the flags are used only by those who share `self`, which keeps the pages.
        FifoTable::new(address, stream, unsafe { PinnedWords::new(flags) }, stall.flag(0))
    }
}

/// The pinned words through which a device queue and the host follow each other.
#[derive(Clone, Copy)]
pub(crate) struct StatusWords {
    pub(crate) abort: PinnedWords,
    pub(crate) stopped_at: PinnedWords,
    /// The counter and the number of the latest collective that began.
    pub(crate) current: Flag,
    /// How many eager calls have ended.
    pub(crate) done: Flag,
    /// As `current`, for a batch that the proxy must not miss. The proxy raises `proxy_ready` for
    /// the next.
    pub(crate) proxy_request: Flag,
    pub(crate) proxy_ready: Flag,
    /// What a guarded queue waits for before it ends a batch.
    guard_ready: Flag,
}

/// What callers add to, and the proxy reads.
#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) call_table: CallTable,
    pub(crate) fifos: BTreeMap<FifoKey, Fifo>,
    /// Device memory that the links have yet to be told of.
    pub(crate) ranges: Vec<DeviceRange>,
    /// While the communicator is being dropped, the kernel plans' FIFOs in which a local peer has
    /// yet to read a message.
    pub(crate) unread: Vec<FifoKey>,
}

/// Says whether a rank of the communicator is known to have died.
pub type IsDead = Arc<dyn Fn(usize) -> bool + Send + Sync>;

/// No lock here is held across a call that can block, except `queue` and `memory`, which the proxy
/// never takes.
pub(crate) struct DeviceResources {
    pub(crate) queue: Mutex<DeviceQueueBox>,
    /// Present if the queue runs kernel plans.
    pub(crate) fifo_table: Option<FifoTable>,
    pub(crate) memory: Mutex<OwnedMemory>,
    pub(crate) registry: Registry,
    pub(crate) has_mapping_thread: AtomicBool,
    pub(crate) tables: Mutex<Tables>,
    pub(crate) status: StatusWords,
    pub(crate) hold: Hold,
    pub(crate) local_peers: LocalPeers,
    /// Whether the communicator is being dropped. `is_drained` says that the proxy then has no more
    /// to do.
    pub(crate) is_leaving: AtomicBool,
    pub(crate) is_drained: AtomicBool,
    /// Whether a rank is known to have died, and so maps nothing.
    pub(crate) is_dead: IsDead,
}

impl DeviceResources {
    /// Creates a queue, with no peers or FIFOs yet. A held stream gets `grace`.
    pub(crate) fn new(
        mut memory: OwnedMemory,
        yields: bool,
        rank: usize,
        grace: Option<Duration>,
        is_dead: IsDead,
    ) -> Result<Self, String> {
        let (words, _) = memory.new_pinned(0)?;
        // Each flag has its own cache line, since both sides write them.
        let line = |number: usize| words.add(128 * number);
        let [current, done, proxy_request, proxy_ready, held, guard_ready] =
            [1, 2, 3, 4, 5, 6].map(|number| line(number).flag(0));
        let guard_status = line(7);
        proxy_ready.raise(RAISED);
        guard_ready.raise(RAISED);
        let abort = words.add(offset_of!(DeviceStatus, abort));
        let stopped_at = words.add(offset_of!(DeviceStatus, stopped_at));

        let new_queue = |words: PinnedWords| {
            // SAFETY: the status is pinned and zeroed, and is dropped after the queue.
            let queue = unsafe { memory.vendor.queue(memory.number, words.device(), yields) };
            with_context("load the kernels", queue)
        };
        let mut queue = new_queue(words)?;
        // SAFETY: the flag is beside the status, and the queue has had no batch.
        let can_hold =
            with_context("set up a queue", unsafe { queue.hold_when_stopped(held.device()) })?;
        let support = HoldSupport { traps: can_hold, waits_for_graphs: queue.waits_for_graphs() };
        if !can_hold {
            queue = guarded_queue::new(queue, new_queue(guard_status)?, held, guard_ready);
        }
        Ok(Self {
            queue: Mutex::new(queue),
            fifo_table: None,
            memory: Mutex::new(memory),
            registry: Registry::new(LocalPeers::new(), None),
            has_mapping_thread: AtomicBool::new(false),
            tables: Mutex::default(),
            status: StatusWords {
                abort,
                stopped_at,
                current,
                done,
                proxy_request,
                proxy_ready,
                guard_ready,
            },
            hold: Hold::new(held, support, rank, grace),
            local_peers: LocalPeers::new(),
            is_leaving: AtomicBool::new(false),
            is_drained: AtomicBool::new(false),
            is_dead,
        })
    }

    /// Waits in the driver for the queue's batches, however long a stream is held.
    pub(crate) fn synchronize(&self) -> Result<(), String> {
        with_context("wait for the device", lock(&self.queue).synchronize())
    }

    /// Makes a FIFO to the proxy. This pins memory and may allocate, so it may wait for the device.
    pub(crate) fn add_proxied_fifo(
        &self,
        key: FifoKey,
        buffers: &BufferConfig,
        gdr: &mut GdrCaps,
    ) -> Result<Fifo, String> {
        let table = self.fifo_table.as_ref();
        let (fifo, range) = lock(&self.memory).new_proxied_fifo(key, buffers, gdr, table)?;
        let mut tables = lock(&self.tables);
        tables.ranges.extend(range);
        tables.fifos.insert(key, fifo);
        Ok(fifo)
    }

    /// Tells the proxy which of the kernel plans' messages the local peers have yet to read. The
    /// proxy cannot see that for itself, because the counts are in device memory.
    pub(crate) fn find_unread_fifos(&self) {
        let Some(table) = &self.fifo_table else { return };
        let mut fifos = Vec::from_iter(lock(&self.tables).fifos.values().copied());
        fifos.retain(|fifo| {
            // The peers get nothing more from a device that cannot be read.
            let has_unread = |end| table.has_unread(end, fifo.depth).unwrap_or(false);
            fifo.key.sends && !fifo.is_proxied() && fifo.kernel_plan.is_some_and(has_unread)
        });
        lock(&self.tables).unread = fifos.iter().map(|fifo| fifo.key).collect();
    }

    /// Ends the use of registered buffers by the calls that have run, or whose graphs are gone.
    pub(crate) fn release_finished_buffers(&self) {
        let done = self.status.done.value();
        lock(&self.tables).call_table.release_buffers(done);
    }

    /// Keeps the graphs of a communicator that has ended from running any more of its calls.
    pub(crate) fn stop_graphs(&self) {
        if let Some(table) =
            self.fifo_table.as_ref().filter(|_| self.is_aborted() && self.is_in_graphs())
        {
            // A device that cannot be written to runs nothing either.
            drop(table.stop());
        }
    }

    /// Raises every flag that an aborted queue may wait for, so that it wakes and stops. This must
    /// be repeated, because a wait that began before the abort may still lower a flag.
    pub(crate) fn end_waits(&self) {
        let tables = lock(&self.tables);
        let own = [self.status.proxy_ready, self.status.guard_ready];
        let wait_flags = tables.fifos.values().flat_map(Fifo::wait_flags).chain(own);
        wait_flags.filter(|flag| flag.value() == 0).for_each(|flag| flag.raise(u64::MAX));
    }

    /// Whether the queue has stopped in a call, or has been aborted before the end of one.
    pub(crate) fn has_interrupted_calls(&self) -> bool {
        // Read the stop last, since a queue that stops is no longer running.
        self.is_aborted() && self.is_running() || self.status.stopped_at.op() != 0
    }

    /// The failure for which a stream is held, if one is.
    pub(crate) fn hold_cause(&self) -> Option<CommError> {
        self.hold.cause(self.has_interrupted_calls())
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.status.abort.op() != 0
    }

    /// Whether a call that was not captured may still be waiting, or come to wait.
    pub(crate) fn is_running(&self) -> bool {
        !self.is_drained.load(Ordering::Acquire)
            && self.status.done.value() != lock(&self.tables).call_table.eager_count()
            && self.status.stopped_at.op() == 0
    }

    /// Whether a graph may still launch one of this communicator's calls.
    pub(crate) fn is_in_graphs(&self) -> bool {
        lock(&self.tables).call_table.is_in_graphs()
    }
}
