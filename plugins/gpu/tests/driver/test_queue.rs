//! A queue on a GPU, with pinned flags and a stream.

use std::process::{Command, Output};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{array, env, thread};

use oxccl_abi::{DeviceBox, DeviceMemoryBox, DeviceOp, DeviceQueueBox, DeviceStreamBox, Stamp};

use crate::plugin;

/// Whole pages of any size, as `DeviceFlag`s. The last is the queue's status.
#[repr(C, align(65536))]
struct Pages([[AtomicU64; 2]; FLAGS]);

const FLAGS: usize = 4096;
const STATUS: usize = FLAGS - 1;

pub(crate) struct TestQueue {
    pub(crate) queue: DeviceQueueBox,
    pub(crate) stream: DeviceStreamBox,
    pinned: DeviceMemoryBox,
    pages: Box<Pages>,
    pub(crate) devices: DeviceBox,
    device: usize,
}

impl TestQueue {
    pub(crate) fn new() -> Self {
        Self::on(0, false)
    }

    pub(crate) fn on(device: usize, yields: bool) -> Self {
        let devices = plugin::start().unwrap();
        let mut pages = Box::new(Pages(array::from_fn(|_| Default::default())));
        // SAFETY: the test queue drops the queue and then the pinning before the pages.
        let (queue, pinned) = unsafe {
            let pinned = devices.pin(device, (&raw mut *pages).cast(), size_of::<Pages>()).unwrap();
            (devices.queue(device, pinned.address() + 16 * STATUS as u64, yields).unwrap(), pinned)
        };
        Self { queue, stream: devices.stream(device).unwrap(), pinned, pages, devices, device }
    }

    /// The device's address of a flag.
    pub(crate) fn flag(&self, index: usize) -> u64 {
        self.pinned.address() + 16 * index as u64
    }

    pub(crate) fn value(&self, index: usize) -> u64 {
        self.pages.0[index][0].load(SeqCst)
    }

    pub(crate) fn turns(&self, index: usize) -> u64 {
        self.pages.0[index][1].load(SeqCst)
    }

    pub(crate) fn raise(&self, index: usize, value: u64) {
        self.pages.0[index][0].store(value, SeqCst);
    }

    pub(crate) fn abort(&self) {
        self.raise(STATUS, 1);
    }

    pub(crate) fn stopped_at(&self) -> u64 {
        self.turns(STATUS)
    }

    pub(crate) fn signal(&self, index: usize, value: u64) -> DeviceOp<'static> {
        DeviceOp::Signal { flag: self.flag(index), stamp: Stamp { value, counted: false } }
    }

    pub(crate) fn wait(&self, index: usize, value: u64) -> DeviceOp<'static> {
        DeviceOp::Wait { flag: self.flag(index), expected: Stamp { value, counted: false } }
    }

    pub(crate) fn upload(&self, bytes: &[u8]) -> DeviceMemoryBox {
        let memory = self.devices.allocate(self.device, bytes.len()).unwrap();
        self.write(memory.address(), bytes);
        memory
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) {
        // SAFETY: a copy to the device only reads the bytes.
        unsafe { self.stream.copy(address, bytes.as_ptr().cast_mut(), bytes.len(), false) }
            .unwrap();
    }

    pub(crate) fn read(&self, address: u64, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        // SAFETY: the bytes are that many.
        unsafe { self.stream.copy(address, bytes.as_mut_ptr(), size, true) }.unwrap();
        bytes
    }

    pub(crate) fn try_enqueue(
        &mut self,
        stream: usize,
        ops: &[DeviceOp<'_>],
    ) -> Result<(), String> {
        // SAFETY: each test keeps its memory until the work is done.
        unsafe { self.queue.enqueue(stream, ops.into()) }.into_result().map_err(Into::into)
    }

    pub(crate) fn enqueue(&mut self, ops: &[DeviceOp<'_>]) {
        self.try_enqueue(self.stream.handle(), ops).unwrap();
    }

    pub(crate) fn finish(&mut self) {
        self.queue.synchronize().unwrap();
    }

    pub(crate) fn run(&mut self, ops: &[DeviceOp<'_>]) {
        self.enqueue(ops);
        self.finish();
    }
}

impl Drop for TestQueue {
    /// Lets a test that has failed end, whatever its queue waits for.
    fn drop(&mut self) {
        self.abort();
        (0..STATUS).for_each(|index| self.raise(index, 1));
        let _ = self.queue.synchronize();
    }
}

#[track_caller]
pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Gives work that must not run the time to.
pub(crate) fn wait_briefly() {
    thread::sleep(Duration::from_millis(30));
}

/// A seeded linear congruential generator.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as usize % bound
    }

    pub(crate) fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.below(256) as u8).collect()
    }
}

const CHILD: &str = "OXCCL_TEST_CHILD";

pub(crate) fn is_child() -> bool {
    env::var_os(CHILD).is_some()
}

/// A command that runs the calling test again.
pub(crate) fn child_command() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD, "1");
    command
}

/// Runs the calling test again in a process with these `variables`.
pub(crate) fn child(variables: &[(&str, &str)]) -> Output {
    child_command().envs(variables.iter().copied()).output().unwrap()
}

#[track_caller]
pub(crate) fn assert_passed(output: &Output) {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
}

/// Runs `test` in a process of its own, with these `variables`.
#[track_caller]
pub(crate) fn in_own_process(variables: &[(&str, &str)], test: impl FnOnce()) {
    if is_child() { test() } else { assert_passed(&child(variables)) }
}
