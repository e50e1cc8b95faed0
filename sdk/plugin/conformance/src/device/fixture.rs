//! One device, with the queue, stream and pinned memory that the runtime would create on it.

use std::{
    mem::offset_of,
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use oxccl_abi::{
    DeviceBox, DeviceFlag, DeviceMemoryBox, DeviceOp, DeviceQueueBox, DeviceStatus,
    DeviceStreamBox, Stamp,
};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::worker::{PollResult, TestContext, Watched, call, fail};

/// Bytes of pinned memory: the status, then flags, then free space from [`DATA`] on.
const PINNED: usize = 128 << 10;
const DATA: usize = 4096;

/// Zeroed pages of host memory.
struct HostPages(*mut u8);

impl HostPages {
    fn new() -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let pages =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), PINNED, access, MapFlags::SHARED) };
        Self(pages.unwrap_or_else(|e| fail(format!("cannot map pages to pin: {e}"))).cast())
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and it is no longer pinned.
        let _ = unsafe { mm::munmap(self.0.cast(), PINNED) };
    }
}

/// A word of pinned memory, by its offset.
#[derive(Clone, Copy)]
pub(super) struct PinnedWord(usize);

impl PinnedWord {
    pub(super) const ABORT: Self = Self(offset_of!(DeviceStatus, abort));
    pub(super) const STOPPED_AT: Self = Self(offset_of!(DeviceStatus, stopped_at));

    /// The value of flag `number`.
    pub(super) const fn flag(number: usize) -> Self {
        Self(64 + number * size_of::<DeviceFlag>())
    }

    /// The `turns` word of this flag.
    pub(super) const fn turns(self) -> Self {
        Self(self.0 + offset_of!(DeviceFlag, turns))
    }
}

/// A stamp that does not add the queue's counter.
pub(super) const fn plain(value: u64) -> Stamp {
    Stamp { value, counted: false }
}

/// The fields are in the order in which they must be dropped.
pub(super) struct DeviceFixture<'a> {
    pub(super) queue: Watched<DeviceQueueBox>,
    pub(super) stream: Watched<DeviceStreamBox>,
    allocations: Vec<Watched<DeviceMemoryBox>>,
    pinned: Watched<DeviceMemoryBox>,
    pages: HostPages,
    vendor: &'a DeviceBox,
    device: usize,
    context: &'a TestContext,
}

impl<'a> DeviceFixture<'a> {
    pub(super) fn new(
        context: &'a TestContext,
        vendor: &'a DeviceBox,
        device: usize,
        yields: bool,
    ) -> Self {
        let pages = HostPages::new();
        // SAFETY: the field order drops `pinned` before `pages`.
        let pinned = Watched::new(call("pin", || unsafe { vendor.pin(device, pages.0, PINNED) }));
        // SAFETY: the pages start with a zeroed status, and the field order drops the queue first.
        let queue = call("queue", || unsafe { vendor.queue(device, pinned.address(), yields) });
        let queue = Watched::new(queue);
        let stream = Watched::new(call("stream", || vendor.stream(device)));
        Self { queue, stream, allocations: Vec::new(), pinned, pages, vendor, device, context }
    }

    pub(super) fn another_stream(&self) -> Watched<DeviceStreamBox> {
        Watched::new(call("stream", || self.vendor.stream(self.device)))
    }

    /// Allocates device memory that holds `bytes`, and lives as long as the fixture.
    pub(super) fn upload(&mut self, bytes: &[u8]) -> u64 {
        let memory = call("allocate", || self.vendor.allocate(self.device, bytes.len()));
        let address = memory.address();
        self.allocations.push(Watched::new(memory));
        self.write(address, bytes);
        address
    }

    /// The memory of the latest upload.
    pub(super) fn latest(&self) -> &DeviceMemoryBox {
        self.allocations.last().expect("something was uploaded")
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) {
        let host = bytes.as_ptr().cast_mut();
        let size = bytes.len();
        // SAFETY: tests pass only the fixture's allocations, and the copy only reads `bytes`.
        call("write", || unsafe { self.stream.copy(address, host, size, false) });
    }

    pub(super) fn read(&self, address: u64, size: usize) -> Vec<u8> {
        read(&self.stream, address, size)
    }

    /// The host and device addresses of 64 KiB of pinned memory that tests may use freely.
    pub(super) fn pinned_data(&self) -> (u64, u64) {
        ((self.pages.0.addr() + DATA) as u64, self.address(PinnedWord(DATA)))
    }

    /// The device address of a word.
    pub(super) fn address(&self, word: PinnedWord) -> u64 {
        self.pinned.address() + word.0 as u64
    }

    fn word(&self, word: PinnedWord) -> &AtomicU64 {
        // SAFETY: every word is aligned and inside the pages, and the host uses it only atomically.
        unsafe { AtomicU64::from_ptr(self.pages.0.add(word.0).cast()) }
    }

    pub(super) fn load(&self, word: PinnedWord) -> u64 {
        self.word(word).load(Ordering::Acquire)
    }

    pub(super) fn store(&self, word: PinnedWord, value: u64) {
        self.word(word).store(value, Ordering::Release);
    }

    /// Waits until a word is `value`.
    pub(super) fn await_word(&self, word: PinnedWord, value: u64, otherwise: &str) {
        self.context.poll_until(otherwise, || PollResult::done_if(self.load(word) == value));
    }

    pub(super) fn signal(&self, flag: PinnedWord, stamp: Stamp) -> DeviceOp<'static> {
        DeviceOp::Signal { flag: self.address(flag), stamp }
    }

    pub(super) fn wait(&self, flag: PinnedWord, expected: Stamp) -> DeviceOp<'static> {
        DeviceOp::Wait { flag: self.address(flag), expected }
    }

    pub(super) fn enqueue_on(&mut self, stream: usize, batch: &[DeviceOp<'_>]) {
        // SAFETY: tests pass only this device's streams, and memory that outlives the work.
        call("enqueue", || unsafe { self.queue.enqueue(stream, batch.into()) });
    }

    pub(super) fn enqueue(&mut self, batch: &[DeviceOp<'_>]) {
        self.enqueue_on(self.stream.handle(), batch);
    }

    /// Waits for all that was queued.
    pub(super) fn finish(&mut self) {
        call("synchronize", || self.queue.synchronize());
    }

    pub(super) fn run(&mut self, batch: &[DeviceOp<'_>]) {
        self.enqueue(batch);
        self.finish();
    }
}

/// Reads `size` bytes at `address`, after the work on `stream`.
pub(super) fn read(stream: &DeviceStreamBox, address: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    // SAFETY: tests pass only a fixture's allocations, and `bytes` has `size` bytes.
    call("read", || unsafe { stream.copy(address, bytes.as_mut_ptr(), size, true) });
    bytes
}
