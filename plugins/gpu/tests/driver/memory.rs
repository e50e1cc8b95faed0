//! Devices, and memory within a process and between two.

use std::collections::BTreeSet;
use std::env;
use std::process::Command;

use oxccl_abi::{DeviceOp, Handle};

use crate::plugin;
use crate::test_queue::{TestQueue, assert_passed, child_command};

#[test]
fn devices_are_told_apart_and_so_is_their_memory() {
    let queue = TestQueue::new();
    let host = [0u8; 8];
    let found = queue.devices.devices().unwrap();
    assert_eq!(BTreeSet::from_iter(found.iter().map(|device| device.uuid)).len(), found.len());
    for (number, device) in found.iter().enumerate() {
        assert!(!device.name.is_empty() && device.pci_path.starts_with("/sys/"), "{device:?}");
        let memory = queue.devices.allocate(number, 1000).unwrap();
        assert_eq!(memory.address() % 256, 0);
        assert_eq!(queue.devices.recognise(memory.address() + 999).unwrap(), Some(number).into());
        assert_eq!(queue.devices.current().unwrap(), 0);
    }
    for address in [0, host.as_ptr() as u64, queue.flag(0)] {
        assert!(queue.devices.recognise(address).unwrap().is_none());
    }
    assert!(queue.devices.locate(0, host.as_ptr() as u64).unwrap().is_none());
    assert_eq!(queue.devices.locate(0, queue.flag(0)).unwrap(), Some(queue.flag(0)).into());
    let error = queue.devices.allocate(found.len(), 1).err().unwrap();
    assert!(error.starts_with(&format!("there is no GPU {}", found.len())), "{error}");
}

#[test]
fn running_out_of_memory_is_an_error_that_the_device_outlives() {
    let queue = TestQueue::new();
    let error = queue.devices.allocate(0, 1 << 45).err().unwrap();
    let driver = plugin::by_vendor("CUDA", "HIP");
    assert_eq!(
        error,
        format!("{driver} cannot allocate 35184372088832 bytes on GPU 0: out of memory (error 2)")
    );
    let memory = queue.upload(b"still here");
    assert_eq!(queue.read(memory.address(), 10), b"still here");
}

pub(crate) const SHARED: &[u8] = b"from another process";

const HANDLE: &str = "OXCCL_TEST_HANDLE";

/// A command that runs the calling test again, where [`parents_handle`] returns `handle`.
pub(crate) fn child_with_handle(handle: &Handle) -> Command {
    let mut command = child_command();
    command.env(HANDLE, handle.0.map(|byte| byte.to_string()).join(","));
    command
}

pub(crate) fn parents_handle() -> Option<Handle> {
    let bytes = env::var(HANDLE).ok()?.split(',').map(|byte| byte.parse().unwrap()).collect();
    Some(Handle(Vec::try_into(bytes).unwrap()))
}

/// In a parent, exports memory of GPU 0 to a child with these `variables`. In the child, calls
/// `test` with its handle.
pub(crate) fn with_parents_memory(variables: &[(&str, &str)], test: impl FnOnce(&Handle)) {
    if let Some(handle) = parents_handle() {
        return test(&handle);
    }
    let queue = TestQueue::new();
    let memory = queue.upload(SHARED);
    let handle = memory.export().unwrap();
    assert!(queue.devices.map(0, &handle).is_err(), "a process cannot map its own memory");
    assert_passed(&child_with_handle(&handle).envs(variables.iter().copied()).output().unwrap());
}

/// What a kernel of `queue` finds at `source`.
pub(crate) fn fetch(queue: &mut TestQueue, source: u64) -> Vec<u8> {
    let own = queue.upload(&[0; SHARED.len()]);
    queue.run(&[DeviceOp::Copy { target: own.address(), source, bytes: SHARED.len() }]);
    queue.read(own.address(), SHARED.len())
}

#[test]
fn another_process_maps_an_allocation_and_its_kernels_read_it() {
    with_parents_memory(&[], |handle| {
        let mut queue = TestQueue::new();
        let first = queue.devices.map(0, handle).unwrap();
        let second = queue.devices.map(0, handle).unwrap();
        drop(first);
        assert_eq!(fetch(&mut queue, second.address()), SHARED);
    });
}

#[test]
fn a_programs_buffer_is_exported_whole_and_mapped_during_a_capture() {
    const SIZE: usize = 4 << 20;
    const OFFSET: u64 = 1000;
    let mut queue = TestQueue::new();
    plugin::make_current(0);
    if let Some(handle) = parents_handle() {
        queue.stream.begin_capture().unwrap();
        let mapping = queue.devices.map(0, &handle).unwrap();
        queue.stream.end_capture().unwrap();
        return assert_eq!(fetch(&mut queue, mapping.address() + OFFSET), SHARED);
    }
    let mut base = 0u64;
    assert_eq!(
        plugin::call("cuMemAlloc_v2", "hipMalloc", &[plugin::out(&mut base), SIZE as u64]),
        0
    );
    queue.write(base + OFFSET, SHARED);
    queue.stream.begin_capture().unwrap();
    let exported = queue.devices.export_buffer(0, base + OFFSET).unwrap().unwrap();
    queue.stream.end_capture().unwrap();
    assert_eq!((exported.base, exported.size), (base, SIZE as u64));
    assert_passed(&child_with_handle(&exported.handle).output().unwrap());
}

#[test]
fn each_allocation_has_its_own_id_and_host_memory_is_not_exported() {
    let queue = TestQueue::new();
    let export = |address| queue.devices.export_buffer(0, address).unwrap().into_option();
    // Each is freed before the next, which may get the same address.
    let ids = [(); 3].map(|()| {
        let memory = queue.upload(&[0; 1000]);
        let [first, last] = [0, 999].map(|at| export(memory.address() + at).unwrap());
        assert_eq!((first.id, first.base), (last.id, last.base));
        first.id
    });
    assert_eq!(BTreeSet::from(ids).len(), 3);
    let pageable = [0u8; 8];
    assert_eq!([0, pageable.as_ptr() as u64, queue.flag(0)].map(export), [None; 3]);
}
