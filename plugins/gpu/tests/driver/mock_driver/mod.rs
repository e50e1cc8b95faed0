//! What only a mock driver can show: machines of other shapes, and counts of launches.

mod strictness;

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use abi_stable::std_types::RArc;
use oxccl_abi::{DataType, DeviceOp, DeviceOperand, Keepsake, ReduceOp};

use crate::memory::{SHARED, fetch, with_parents_memory};
use crate::plugin::{self, by_vendor, call, out};
use crate::test_queue::{TestQueue, assert_passed, child, in_own_process, is_child, wait_until};

#[test]
fn a_driver_that_does_not_start_leaves_the_plugin_unavailable_with_the_reason() {
    const WANTED: &str = "OXCCL_TEST_REASON";
    if is_child() {
        let error = plugin::start().err().unwrap();
        let wanted = std::env::var(WANTED).unwrap();
        return assert!(error.ends_with(&wanted), "{error}");
    }
    let no_gpu = "cannot start: it finds no GPU (error 100)";
    assert_passed(&child(&[("OXCCL_TEST_GPUS", "0"), (WANTED, no_gpu)]));
    // No enum of the bindings has this code.
    let unknown = "cannot start: unknown error (error 4242)";
    assert_passed(&child(&[("OXCCL_TEST_DRIVER_ERROR", "4242"), (WANTED, unknown)]));
}

#[test]
fn without_the_mock_driver_the_plugin_starts_or_says_what_is_missing() {
    in_own_process(&[("LD_LIBRARY_PATH", "")], || match plugin::start().into_result() {
        Ok(devices) => {
            assert!(devices.devices().unwrap().iter().all(|gpu| gpu.name != "mock GPU"))
        }
        Err(error) => {
            let missing = by_vendor("there is no NVIDIA driver", "there is no ROCm 6 or 7");
            assert!(error.starts_with(missing) || error.contains("cannot start"), "{error}");
        }
    });
}

/// The plugin finds every function that it wants before it starts the driver.
#[test]
fn the_hip_that_the_plugin_was_built_with_has_all_its_functions() {
    let directory = std::env::var("HIP_PATH").expect("HIP_PATH names the toolkit") + "/lib";
    in_own_process(&[("LD_LIBRARY_PATH", &directory), ("OXCCL_TEST_DEVICE", "rocm")], || {
        let error = plugin::start().into_result().err();
        assert!(error.iter().all(|error| error.starts_with("HIP cannot start")), "{error:?}");
    });
}

/// They have three architectures, of which one takes only PTX.
#[test]
fn every_gpu_loads_kernels_and_reads_a_peer_once_it_has_reached_it() {
    let owner = TestQueue::new();
    let memory = owner.upload(SHARED);
    for device in 1..4 {
        let mut queue = TestQueue::on(device, false);
        (0..2).for_each(|_| queue.devices.reach(device, 0).unwrap());
        assert_eq!(fetch(&mut queue, memory.address()), SHARED);
    }
    if plugin::name() == "rocm" {
        // SAFETY: that is its type.
        let last_error =
            unsafe { plugin::function::<extern "C" fn() -> u32>("", "hipGetLastError") };
        assert_eq!(last_error(), 0, "the program must not see the plugin's errors");
    }
}

#[test]
fn several_gpus_map_one_allocation_of_another_process() {
    with_parents_memory(&[], |handle| {
        let mut queues = [1, 2].map(|device| TestQueue::on(device, false));
        let mappings = [1, 2].map(|device| queues[0].devices.map(device, handle).unwrap());
        for (queue, mapping) in queues.iter_mut().zip(&mappings) {
            assert_eq!(fetch(queue, mapping.address()), SHARED);
        }
    });
}

#[test]
fn without_peer_access_only_the_same_gpu_maps() {
    with_parents_memory(&[("OXCCL_TEST_PEER_ACCESS", "0")], |handle| {
        let devices = plugin::start().unwrap();
        assert_eq!(devices.map(1, handle).err().unwrap(), "GPU 1 has no peer access to GPU 0");
        assert_eq!(devices.reach(2, 3).err().unwrap(), "GPU 2 has no peer access to GPU 3");
        assert!(devices.map(0, handle).is_ok());
    });
}

#[test]
fn freed_memory_can_be_allocated_again() {
    in_own_process(&[("OXCCL_TEST_GPU_MEMORY", "1000")], || {
        let devices = plugin::start().unwrap();
        let first = devices.allocate(0, 600).unwrap();
        assert!(devices.allocate(0, 600).err().unwrap().contains("out of memory"));
        drop(first);
        assert!(devices.allocate(0, 600).is_ok());
    });
}

#[test]
fn a_dma_buf_has_the_allocations_bytes() {
    let queue = TestQueue::new();
    let memory = queue.upload(&[7; 1 << 16]);
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(memory.dma_buf().unwrap()) };
    let mut last = [0];
    file.read_exact_at(&mut last, (1 << 16) - 1).unwrap();
    assert_eq!(last, [7]);
    assert!(queue.upload(b"not a page").dma_buf().err().unwrap().contains("cannot make a dma-buf"));
}

#[test]
fn pools_managed_memory_and_other_gpus_memory_are_not_exported() {
    in_own_process(&[("OXCCL_TEST_DEVICE", "cuda")], || {
        let queue = TestQueue::new();
        plugin::make_current(0);
        let mut pooled = 0u64;
        let mut managed = 0u64;
        assert_eq!(call("cuMemAllocAsync", "", &[out(&mut pooled), 64, 0]), 0);
        assert_eq!(call("cuMemAllocManaged", "", &[out(&mut managed), 64, 1]), 0);
        let others = queue.devices.allocate(1, 64).unwrap();
        for address in [pooled, managed, others.address()] {
            assert!(queue.devices.export_buffer(0, address).unwrap().is_none());
        }
        assert!(queue.devices.export_buffer(1, others.address()).unwrap().is_some());
    });
}

#[test]
fn without_ipc_no_buffer_is_exported_and_the_program_sees_no_error() {
    in_own_process(&[("OXCCL_TEST_IPC", "0"), ("OXCCL_TEST_DEVICE", "rocm")], || {
        let queue = TestQueue::new();
        let memory = queue.upload(&[0]);
        assert!(queue.devices.export_buffer(0, memory.address()).unwrap().is_none());
        assert_eq!(call("", "hipGetLastError", &[]), 0);
    });
}

#[test]
fn hip_allocates_uncached_memory() {
    in_own_process(&[("OXCCL_TEST_DEVICE", "rocm")], || {
        let memory = TestQueue::new().upload(&[0]);
        let mut attributes = [0u32; 8];
        assert_eq!(
            call("", "hipPointerGetAttributes", &[out(&mut attributes), memory.address()]),
            0
        );
        let [.., allocation_flags] = attributes;
        assert_eq!(allocation_flags, 3);
    });
}

/// Only GPU 1 is older than sm_90.
#[test]
fn kernels_run_in_the_remote_domain_from_sm_90() {
    const NAME: &str = "oxccl_test_remote_launches";
    let remote = [0, 1, 2].map(|device| {
        let mut queue = TestQueue::on(device, false);
        let before = call(NAME, NAME, &[]);
        queue.run(&[queue.signal(0, 1)]);
        call(NAME, NAME, &[]) - before
    });
    assert_eq!(remote, by_vendor([1, 0, 1], [0; 3]));
}

#[test]
fn without_stream_waits_a_queue_spins_and_still_follows_its_graphs() {
    in_own_process(&[("OXCCL_TEST_STREAM_WAITS", "0"), ("OXCCL_TEST_DEVICE", "cuda")], || {
        let mut queue = TestQueue::on(0, true);
        let keepsake = RArc::new(0);
        queue.stream.begin_capture().unwrap();
        // SAFETY: the stream is the test queue's.
        unsafe { queue.queue.retain(queue.stream.handle(), Keepsake(keepsake.clone())) }.unwrap();
        queue.enqueue(&[queue.wait(0, 1), queue.signal(1, 1)]);
        let mut graph = queue.stream.end_capture().unwrap();
        // SAFETY: the stream and the flags are the test queue's.
        unsafe { graph.launch(queue.stream.handle()) }.unwrap();
        wait_until(|| queue.turns(0) == 1);
        queue.raise(0, 1);
        queue.finish();
        assert!(queue.queue.waits_for_graphs() && queue.value(1) == 1);
        drop(graph);
        wait_until(|| RArc::strong_count(&keepsake) == 1);
    });
}

fn launches(queue: &mut TestQueue, ops: &[DeviceOp<'_>]) -> u64 {
    const NAME: &str = "oxccl_test_launches";
    // SAFETY: that is its type.
    let count = unsafe { plugin::function::<extern "C" fn() -> u64>(NAME, NAME) };
    let before = count();
    queue.run(ops);
    count() - before
}

#[test]
fn a_small_all_reduce_among_eight_is_one_launch_and_large_copies_share_one() {
    const LARGE: usize = 1 << 16;
    let mut queue = TestQueue::new();
    let memory = queue.upload(&[0; 8 * LARGE]);
    let buffer = |index: usize| memory.address() + (index * LARGE) as u64;
    let copy = |target, source, bytes| DeviceOp::Copy {
        target: buffer(target),
        source: buffer(source),
        bytes,
    };
    let sources =
        Vec::from_iter((0..8).map(|at| DeviceOperand { address: buffer(at), wide: false }));
    let target = sources[0];
    let sources = sources[..].into();
    let data_type = DataType::BF16;
    let reduce =
        DeviceOp::Reduce { target, sources, count: 4096, data_type, op: ReduceOp::SUM, divisor: 0 };
    let meet = Vec::from_iter(
        (1..8).map(|peer| queue.signal(peer, 1)).chain((1..8).map(|peer| queue.wait(peer, 1))),
    );
    let stage = Vec::from_iter((1..8).map(|peer| copy(peer, 0, 8192)));
    let advance = [DeviceOp::Advance { by: 1 }];
    assert_eq!(
        launches(&mut queue, &[&advance[..], &meet, &stage, &meet, &[reduce], &meet].concat()),
        1
    );

    assert_eq!(launches(&mut queue, &[copy(1, 0, LARGE), copy(2, 0, LARGE), copy(3, 4, 1)]), 1);
    assert_eq!(launches(&mut queue, &[copy(1, 0, LARGE), copy(2, 1, LARGE)]), 2);
    assert_eq!(launches(&mut queue, &[&meet[..], &[copy(1, 0, LARGE)], &meet].concat()), 3);
    assert_eq!(launches(&mut queue, &[]), 0);
}
