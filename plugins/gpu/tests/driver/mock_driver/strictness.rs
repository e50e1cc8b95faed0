//! The mock drivers refuse, fault and block where the vendors say that their drivers do. Otherwise
//! the other tests would prove little.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::{mem, thread};

use oxccl_abi::DeviceOp;

use crate::memory::{child_with_handle, parents_handle};
use crate::plugin::{self, by_vendor, call, out};
use crate::test_queue::{TestQueue, child, in_own_process, is_child, wait_briefly, wait_until};

fn allocate() -> u32 {
    call("cuMemAlloc_v2", "hipMalloc", &[out(&mut 0u64), 1])
}

/// A test queue, on a thread that has chosen its GPU.
fn on_current_gpu() -> TestQueue {
    let queue = TestQueue::new();
    plugin::make_current(0);
    queue
}

#[test]
fn cuda_needs_a_context_and_the_plugin_leaves_none_behind() {
    let _rig = TestQueue::new();
    assert_eq!(allocate(), by_vendor(201, 0));
    let names = ["cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"];
    assert_eq!(call(names[0], names[1], &[out(&mut 0u32)]), by_vendor(201, 0));
}

#[test]
fn cuda_needs_a_context_to_say_where_kernels_find_memory() {
    in_own_process(&[("OXCCL_TEST_DEVICE", "cuda")], || {
        let memory = TestQueue::new().upload(&[0]);
        let ask = |mut query: u32| {
            let mut found = 0u64;
            let mut answer = out(&mut found);
            let words = [1, out(&mut query), out(&mut answer), memory.address()];
            call("cuPointerGetAttributes", "", &words)
        };
        // The memory's type, and its device pointer.
        assert_eq!([2, 3].map(ask), [0, 201]);
        plugin::make_current(0);
        assert_eq!([2, 3].map(ask), [0, 0]);
    });
}

#[test]
fn cuda_refuses_work_on_a_stream_of_another_context() {
    in_own_process(&[("OXCCL_TEST_DEVICE", "cuda")], || {
        let mut queue = TestQueue::new();
        let mut stream = 0usize;
        assert_eq!(call("cuCtxCreate_v2", "", &[out(&mut 0u64), 0, 0]), 0);
        assert_eq!(call("cuStreamCreate", "", &[out(&mut stream), 1]), 0);
        let error = queue.try_enqueue(stream, &[queue.signal(0, 1)]).unwrap_err();
        assert!(error.contains("launch a kernel") && error.ends_with("(error 400)"), "{error}");
    });
}

#[test]
fn an_inner_pointer_is_not_exported_and_no_page_is_pinned_twice() {
    let queue = on_current_gpu();
    let mut bytes = [0u8; 64];
    let memory = queue.upload(&[0; 1024]);
    let host = out(&mut bytes);
    let export = |address| call("cuIpcGetMemHandle", "hipIpcGetMemHandle", &[host, address]);
    assert_eq!([export(memory.address()), export(memory.address() + 256)], [0, 1]);
    let register = |start, size| call("cuMemHostRegister_v2", "hipHostRegister", &[start, size, 3]);
    let unregister = |start| call("cuMemHostUnregister", "hipHostUnregister", &[start]);
    assert_eq!([register(host, 64), register(host + 8, 8)], [0, 712]);
    assert_eq!([unregister(host + 8), unregister(host), unregister(host)], [713, 0, 713]);
}

#[test]
fn an_allocation_or_a_synchronisation_invalidates_a_capture() {
    let mut queue = on_current_gpu();
    let synchronize = |queue: &TestQueue| {
        call("cuStreamSynchronize", "hipStreamSynchronize", &[queue.stream.handle() as u64])
    };
    for invalidate in [|_: &TestQueue| allocate(), synchronize] {
        queue.stream.begin_capture().unwrap();
        assert_eq!(invalidate(&queue), 900);
        let error = queue.try_enqueue(queue.stream.handle(), &[queue.signal(0, 1)]).unwrap_err();
        assert_eq!(
            error,
            "an earlier error has invalidated this stream's capture; end the capture"
        );
        assert!(queue.stream.end_capture().err().unwrap().ends_with("(error 901)"));
    }
}

#[test]
fn allocating_pinning_and_freeing_block_while_a_kernel_waits() {
    in_own_process(&[], || {
        let mut queue = TestQueue::new();
        let memory = queue.upload(&[0]);
        queue.enqueue(&[queue.wait(0, 1)]);
        wait_until(|| queue.turns(0) == 1);
        // Each result is leaked, so that only the call itself can block.
        let allocate = || mem::forget(plugin::start().unwrap().allocate(0, 1).unwrap());
        let pin = || {
            let byte = Box::leak(Box::new(0));
            // SAFETY: the byte is leaked.
            mem::forget(unsafe { plugin::start().unwrap().pin(0, byte, 1) }.unwrap());
        };
        let blocked =
            [thread::spawn(allocate), thread::spawn(pin), thread::spawn(move || drop(memory))];
        wait_briefly();
        assert_eq!(blocked.each_ref().map(|thread| thread.is_finished()), [false; 3]);
        queue.raise(0, 1);
        blocked.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// The test's child owns the memory, and its own child maps it until its input ends.
#[test]
fn freeing_memory_that_another_process_maps_aborts() {
    if let Some(handle) = parents_handle() {
        let _mapping = plugin::start().unwrap().map(0, &handle).unwrap();
        eprintln!("mapped");
        return drop(io::read_to_string(io::stdin()));
    }
    if !is_child() {
        let output = child(&[]);
        let text = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(6), "{text}");
        return assert!(text.contains("were freed while another process maps them"), "{text}");
    }
    forbid_core_dumps();
    let memory = TestQueue::new().upload(&[0]);
    let mut command = child_with_handle(&memory.export().unwrap());
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut importer = command.spawn().unwrap();
    let mut lines = BufReader::new(importer.stderr.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "mapped");
    drop(memory);
    importer.wait().unwrap();
}

fn forbid_core_dumps() {
    let limit = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, limit).unwrap();
}

#[test]
fn only_hip_waits_for_a_streams_work_to_destroy_it() {
    in_own_process(&[], || {
        let mut queue = TestQueue::new();
        let stream = queue.devices.stream(0).unwrap();
        queue.try_enqueue(stream.handle(), &[queue.wait(0, 1)]).unwrap();
        let destroying = thread::spawn(move || drop(stream));
        wait_briefly();
        wait_until(|| destroying.is_finished() == by_vendor(true, false));
        queue.raise(0, 1);
        destroying.join().unwrap();
    });
}

#[test]
fn the_host_faults_on_a_device_pointer() {
    if !is_child() {
        return assert_eq!(child(&[]).status.signal(), Some(11));
    }
    forbid_core_dumps();
    let memory = TestQueue::new().upload(&[0]);
    // SAFETY: this process is there to be killed by the read.
    unsafe { (memory.address() as *const u8).read_volatile() };
}

#[test]
fn a_kernel_faults_on_memory_that_is_unpinned_a_peers_past_an_end_or_misaligned() {
    in_own_process(&[], || {
        let mut queues = [0, 1, 2, 3].map(|device| TestQueue::on(device, false));
        let own = queues.each_ref().map(|queue| queue.upload(&[0; 64]));
        let host = [0u8; 64];
        let copy =
            |on: usize, source| DeviceOp::Copy { target: own[on].address(), source, bytes: 64 };
        let faults = [
            copy(0, host.as_ptr() as u64),
            copy(1, own[0].address()),
            copy(2, own[2].address() + 1),
        ];
        for (queue, fault) in queues.iter_mut().zip(faults) {
            // The fault may come before the call has returned.
            let _ = queue.try_enqueue(queue.stream.handle(), &[fault]);
            assert!(queue.stream.synchronize().err().unwrap().ends_with("(error 700)"));
        }
        // No operation is misaligned, but a status can be.
        let queue = &mut queues[3];
        // SAFETY: the status is in the test queue's pages.
        queue.queue = unsafe { queue.devices.queue(3, queue.flag(1) + 4, false) }.unwrap();
        let _ = queue.try_enqueue(queue.stream.handle(), &[queue.wait(0, 0)]);
        assert!(queue.stream.synchronize().err().unwrap().ends_with("(error 716)"));
    });
}
