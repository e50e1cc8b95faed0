//! The few things that all other tests assume of a driver, and that its documents leave open. Run
//! these first on a new machine. Some also print what the driver itself answers.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{ptr, thread};

use oxccl_abi::{DeviceOp, Stamp};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::plugin::{self, call, out};
use crate::test_queue::{TestQueue, wait_briefly, wait_until};

/// Runs `test` on a thread that has never called the driver.
fn without_a_context(test: impl FnOnce() + Send) {
    thread::scope(|scope| drop(scope.spawn(test)));
}

#[test]
fn a_thread_without_a_context_uses_a_gpu_and_keeps_its_capture_mode() {
    let exchange = |mode: &mut u32| {
        let names = ["cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"];
        call(names[0], names[1], &[out(mode)])
    };
    let devices = plugin::start().unwrap();
    without_a_context(|| println!("the capture mode, with no context: {}", exchange(&mut 0)));
    without_a_context(|| {
        assert_ne!(devices.allocate(0, 1).unwrap().address(), 0);
        plugin::make_current(0);
        let mut mode = 0;
        assert_eq!((exchange(&mut mode), mode), (0, 0));
    });
}

#[test]
fn a_thread_without_a_context_tells_memory_apart() {
    let queue = TestQueue::new();
    let memory = queue.upload(&[0; 8]);
    let devices = &queue.devices;
    let pinned = queue.flag(0);
    if plugin::name() == "cuda" {
        without_a_context(|| {
            const DEVICE_POINTER: u32 = 3;
            let mut found = 0u64;
            let mut query = DEVICE_POINTER;
            let mut answer = out(&mut found);
            let words = [1, out(&mut query), out(&mut answer), memory.address()];
            let status = call("cuPointerGetAttributes", "", &words);
            println!("the device pointer, with no context: {status}");
        });
    }
    without_a_context(|| {
        assert_eq!(devices.recognise(memory.address()).unwrap(), Some(0).into());
        assert!(devices.recognise(pinned).unwrap().is_none());
        assert_eq!(devices.locate(0, pinned).unwrap(), Some(pinned).into());
    });
}

/// Ranks of one host share their flags in such a file.
#[test]
fn a_kernel_writes_to_a_pinned_memfd() {
    const SIZE: usize = 1 << 16;
    let file = memfd_create("flags", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, SIZE as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let mut queue = TestQueue::new();
    // SAFETY: the kernel picks the place, and the mapping is never removed.
    let (word, pinned) = unsafe {
        let pages = mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, &file, 0).unwrap();
        (AtomicU64::from_ptr(pages.cast()), queue.devices.pin(0, pages.cast(), SIZE).unwrap())
    };
    let stamp = Stamp { value: 42, counted: false };
    queue.run(&[DeviceOp::Signal { flag: pinned.address(), stamp }]);
    assert_eq!(word.load(SeqCst), 42);
}

/// Processes that share a GPU wait in this way.
#[test]
fn a_stream_waits_for_a_flag_that_the_host_raises() {
    let mut queue = TestQueue::on(0, true);
    queue.enqueue(&[queue.wait(0, 7), queue.signal(1, 1)]);
    wait_until(|| queue.turns(0) == 1);
    wait_briefly();
    assert_eq!(queue.value(1), 0);
    queue.raise(0, 7);
    wait_until(|| queue.value(1) == 1);
}
