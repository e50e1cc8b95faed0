//! All that one rank of a communicator holds on a device, which work in flight may be using.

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
use oxccl_link::DeviceRange;
use oxccl_os::lock;
use rustix::mm::{MapFlags, ProtFlags};

use crate::{
    asked,
    flag::{Address, Flag, RAISED, Words},
    guarded_queue,
    hold::{Hold, HoldSupport},
    ledger::Ledger,
    pipe::{Pipe, Route, Way},
    stage::Neighbours,
    terms::Terms,
};

/// Zeroed pages. Were they private, a write after a fork could move them from under the device.
struct Pages(usize, usize);

impl Pages {
    fn new(size: usize) -> Result<Self, String> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let mapped =
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::SHARED) };
        let start = mapped.map_err(|e| format!("cannot allocate {size} bytes to pin: {e}"))?;
        Ok(Self(start.expose_provenance(), size))
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and it is no longer pinned.
        let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.0), self.1) };
    }
}

/// A device, and memory that it can address. Each field is dropped before what it depends on.
pub(crate) struct Holdings {
    /// The memory of peers.
    pub(crate) mapped: Vec<DeviceMemoryBox>,
    dma_bufs: Vec<OwnedFd>,
    pub(crate) own: Vec<DeviceMemoryBox>,
    pages: Vec<Pages>,
    pub(crate) regions: Vec<RegionBox>,
    pub(crate) vendor: Arc<DeviceBox>,
    pub(crate) number: usize,
}

/// The ways in which a network takes a device's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Takes {
    /// By its address.
    pub pointer: bool,
    /// By a dma-buf.
    pub dma_buf: bool,
}

impl Holdings {
    pub(crate) fn new(vendor: Arc<DeviceBox>, number: usize) -> Self {
        let (mapped, dma_bufs, own, pages, regions) = Default::default();
        Self { mapped, dma_bufs, own, pages, regions, vendor, number }
    }

    pub(crate) fn allocate(&self, size: usize) -> Result<DeviceMemoryBox, String> {
        let doing = format_args!("allocate {size} bytes, which NCCL_BUFFSIZE can lessen");
        asked(doing, self.vendor.allocate(self.number, size))
    }

    /// Pins whole pages.
    ///
    /// # Safety
    /// They must be in one of the regions, or otherwise last as long as the holdings.
    pub(crate) unsafe fn pin(&mut self, host: usize, size: usize) -> Result<Address, String> {
        let start = ptr::with_exposed_provenance_mut(host);
        // SAFETY: the caller's promise.
        let pinned = unsafe { self.vendor.pin(self.number, start, size) };
        let pinned = asked(format_args!("pin {size} bytes"), pinned)?;
        let address = Address { host, device: pinned.address() };
        self.own.push(pinned);
        Ok(address)
    }

    /// New pinned memory: a page of words, and then `size` bytes.
    pub(crate) fn pinned(&mut self, size: usize) -> Result<(Words, Address), String> {
        let page = rustix::param::page_size();
        let pages = Pages::new(page + size.next_multiple_of(page))?;
        // SAFETY: the pages are kept below.
        let address = unsafe { self.pin(pages.0, pages.1) }?;
        self.pages.push(pages);
        // SAFETY: words are used only by those who share the holdings.
        Ok((unsafe { Words::new(address) }, address.add(page)))
    }

    /// Device memory that a network `takes`, if it can be had.
    fn for_network(&mut self, size: usize, takes: Takes) -> Result<Option<DeviceRange>, String> {
        let memory = self.allocate(size)?;
        let exported = takes.dma_buf.then(|| asked("make a dma-buf", memory.dma_buf()));
        let log = |why: &_| oxccl_log::info!(INIT | NET, None, "{why}");
        let dma_buf = exported.and_then(|exported| exported.inspect_err(log).ok());
        // SAFETY: the plugin gave the descriptor away.
        let dma_buf = dma_buf.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) });
        let address = memory.address();
        let range =
            DeviceRange { address, size, dma_buf: dma_buf.as_ref().map(AsRawFd::as_raw_fd) };
        self.own.push(memory);
        self.dma_bufs.extend(dma_buf);
        Ok((takes.pointer || range.dma_buf.is_some()).then_some(range))
    }

    /// A pipe to the proxy, and any device memory that the links must be told of. If the network
    /// turns out not to take it after all, `takes` is cleared.
    pub(crate) fn proxied(
        &mut self,
        way: Way,
        terms: &Terms,
        takes: &mut Takes,
    ) -> Result<(Pipe, Option<DeviceRange>), String> {
        let bytes = terms.pipe_bytes(way.lane);
        let range =
            if *takes == Takes::default() { None } else { self.for_network(bytes, *takes)? };
        let small_bytes = terms.depth(way.lane) * BUFFERED_BYTES;
        let (flags, pinned) = self.pinned(if range.is_some() { small_bytes } else { bytes })?;
        Pipe::open(flags);
        let Some(DeviceRange { address, .. }) = range else {
            *takes = Takes::default();
            return Ok((Pipe::new(way, Route::Proxied, terms, flags, pinned), None));
        };
        let pipe = Pipe::new(way, Route::Network, terms, flags, Address::on_device(address));
        Ok((pipe.with_small_slots(pinned), range))
    }
}

/// The words by which a queue and the host follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Dials {
    pub(crate) abort: Words,
    pub(crate) stopped_at: Words,
    /// The counter and the number of the latest collective that began.
    pub(crate) current: Flag,
    /// How many eager calls have ended.
    pub(crate) done: Flag,
    /// As `current`, for a call that the proxy must not miss. It raises `heard` for the next.
    pub(crate) bell: Flag,
    pub(crate) heard: Flag,
    /// What a guarded queue waits for before it ends a batch.
    guard_ready: Flag,
}

/// What the callers add to, and the watcher reads.
#[derive(Default)]
pub(crate) struct Books {
    pub(crate) ledger: Ledger,
    pub(crate) pipes: BTreeMap<Way, Pipe>,
    /// Device memory that the links have yet to be told of.
    pub(crate) ranges: Vec<DeviceRange>,
}

/// No lock here is held across a call that can wait, but for `queue` and `holdings`, which the
/// watcher never takes.
pub(crate) struct Estate {
    pub(crate) queue: Mutex<DeviceQueueBox>,
    pub(crate) holdings: Mutex<Holdings>,
    pub(crate) books: Mutex<Books>,
    pub(crate) dials: Dials,
    pub(crate) hold: Hold,
    pub(crate) neighbours: Neighbours,
    /// Whether the communicator is being dropped, and whether the watcher has no more to do then.
    pub(crate) is_leaving: AtomicBool,
    pub(crate) is_settled: AtomicBool,
    /// Whether it had failed by then.
    pub(crate) has_failed: AtomicBool,
}

impl Estate {
    /// Has a queue, and as yet no neighbours or pipes. A held stream gets `grace`.
    pub(crate) fn new(
        mut holdings: Holdings,
        yields: bool,
        rank: usize,
        grace: Option<Duration>,
    ) -> Result<Self, String> {
        let (status, _) = holdings.pinned(0)?;
        // A cache line each, as both sides write.
        let line = |number: usize| status.add(128 * number);
        let [current, done, bell, heard, held, guard_ready] =
            [1, 2, 3, 4, 5, 6].map(|number| line(number).flag(0));
        let guard_status = line(7);
        heard.raise(RAISED);
        guard_ready.raise(RAISED);
        let abort = status.add(offset_of!(DeviceStatus, abort));
        let stopped_at = status.add(offset_of!(DeviceStatus, stopped_at));

        let new_queue = |status: Words| {
            // SAFETY: the status is pinned and zeroed, and is dropped after the queue.
            let queue = unsafe { holdings.vendor.queue(holdings.number, status.device(), yields) };
            asked("load the kernels", queue)
        };
        let mut queue = new_queue(status)?;
        // SAFETY: the flag is beside the status, and the queue has had no batch.
        let holds = asked("set up a queue", unsafe { queue.hold_when_stopped(held.device()) })?;
        let support = HoldSupport { traps: holds, waits_for_graphs: queue.waits_for_graphs() };
        if !holds {
            queue = guarded_queue::new(queue, new_queue(guard_status)?, held, guard_ready);
        }
        Ok(Self {
            queue: Mutex::new(queue),
            holdings: Mutex::new(holdings),
            books: Mutex::default(),
            dials: Dials { abort, stopped_at, current, done, bell, heard, guard_ready },
            hold: Hold::new(held, support, rank, grace),
            neighbours: Neighbours::new(),
            is_leaving: AtomicBool::new(false),
            is_settled: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        })
    }

    /// Waits in the driver for the queue's batches, however long a stream is held.
    pub(crate) fn synchronize(&self) -> Result<(), String> {
        asked("wait for the device", lock(&self.queue).synchronize())
    }

    /// Raises every flag that an aborted queue may wait for, so that it wakes and stops. That must
    /// be repeated, because a wait that began before the abort may yet lower one.
    pub(crate) fn end_waits(&self) {
        let books = lock(&self.books);
        let own = [self.dials.heard, self.dials.guard_ready];
        let gates = books.pipes.values().flat_map(Pipe::gates).chain(own);
        gates.filter(|flag| flag.value() == 0).for_each(|flag| flag.raise(u64::MAX));
    }

    /// Whether the queue has stopped in a call, or has been aborted before the end of one.
    pub(crate) fn has_cut_calls_short(&self) -> bool {
        // The stop is read last, since a queue that stops is no longer running.
        self.is_aborted() && self.is_running() || self.dials.stopped_at.load() != 0
    }

    /// The failure for which a stream is held, if one is.
    pub(crate) fn hold_cause(&self) -> Option<CommError> {
        self.hold.cause(self.has_cut_calls_short())
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.dials.abort.load() != 0
    }

    /// Whether a call that was not captured may still be waiting, or come to wait.
    pub(crate) fn is_running(&self) -> bool {
        !self.is_settled.load(Ordering::Acquire)
            && self.dials.done.value() != lock(&self.books).ledger.entered()
            && self.dials.stopped_at.load() == 0
    }

    /// Whether a graph may yet launch one of its calls.
    pub(crate) fn is_in_graphs(&self) -> bool {
        lock(&self.books).ledger.is_in_graphs()
    }
}
