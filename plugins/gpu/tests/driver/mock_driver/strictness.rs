//! The mock drivers refuse, fault and block where the vendors say that their drivers do. Otherwise
//! the other tests would prove little.

use std::os::unix::process::ExitStatusExt;
use std::thread;

use oxccl_abi::DeviceOp;

use crate::plugin::{self, by_vendor};
use crate::rig::{Rig, alone, child, is_child, linger, until};

/// Calls a function of the driver's whose parameters are all words.
fn call(cuda: &str, hip: &str, words: &[u64]) -> u32 {
    let word = |at: usize| words.get(at).copied().unwrap_or(0);
    // SAFETY: each test passes what the function takes, and it ignores the other registers.
    unsafe {
        plugin::function::<extern "C" fn(u64, u64, u64) -> u32>(cuda, hip)(
            word(0),
            word(1),
            word(2),
        )
    }
}

fn out<T>(value: &mut T) -> u64 {
    (value as *mut T).expose_provenance() as u64
}

fn allocate() -> u32 {
    call("cuMemAlloc_v2", "hipMalloc", &[out(&mut 0u64), 1])
}

/// A rig, on a thread that has chosen its GPU.
fn entered() -> Rig {
    let (rig, mut context) = (Rig::new(), 0u64);
    if plugin::name() == "cuda" {
        assert_eq!(call("cuDevicePrimaryCtxRetain", "", &[out(&mut context), 0]), 0);
    }
    assert_eq!(call("cuCtxSetCurrent", "hipSetDevice", &[context]), 0);
    rig
}

#[test]
fn cuda_needs_a_context_and_the_plugin_leaves_none_behind() {
    let _rig = Rig::new();
    assert_eq!(allocate(), by_vendor(201, 0));
}

#[test]
fn an_inner_pointer_is_not_exported_and_no_page_is_pinned_twice() {
    let (rig, mut bytes) = (entered(), [0u8; 64]);
    let (memory, host) = (rig.upload(&[0; 1024]), out(&mut bytes));
    let export = |address| call("cuIpcGetMemHandle", "hipIpcGetMemHandle", &[host, address]);
    assert_eq!([export(memory.address()), export(memory.address() + 256)], [0, 1]);
    let register = |start, size| call("cuMemHostRegister_v2", "hipHostRegister", &[start, size, 3]);
    let unregister = |start| call("cuMemHostUnregister", "hipHostUnregister", &[start]);
    assert_eq!([register(host, 64), register(host + 8, 8)], [0, 712]);
    assert_eq!([unregister(host + 8), unregister(host), unregister(host)], [713, 0, 713]);
}

#[test]
fn an_allocation_or_a_synchronisation_spoils_a_capture() {
    let mut rig = entered();
    let synchronize = |rig: &Rig| {
        call("cuStreamSynchronize", "hipStreamSynchronize", &[rig.stream.handle() as u64])
    };
    for spoil in [|_: &Rig| allocate(), synchronize] {
        rig.stream.begin_capture().unwrap();
        assert_eq!(spoil(&rig), 900);
        let error = rig.try_enqueue(rig.stream.handle(), &[rig.signal(0, 1)]).unwrap_err();
        assert_eq!(error, "an earlier error has spoilt this stream's capture; end it");
        assert!(rig.stream.end_capture().err().unwrap().ends_with("(error 901)"));
    }
}

#[test]
fn freeing_blocks_while_a_kernel_waits() {
    let mut rig = Rig::new();
    let memory = rig.upload(&[0]);
    rig.enqueue(&[rig.wait(0, 1)]);
    until(|| rig.turns(0) == 1);
    let freeing = thread::spawn(move || drop(memory));
    linger();
    assert!(!freeing.is_finished());
    rig.raise(0, 1);
    freeing.join().unwrap();
}

#[test]
fn only_hip_waits_for_a_streams_work_to_destroy_it() {
    alone(&[], || {
        let mut rig = Rig::new();
        let stream = rig.devices.stream(0).unwrap();
        rig.try_enqueue(stream.handle(), &[rig.wait(0, 1)]).unwrap();
        let destroying = thread::spawn(move || drop(stream));
        linger();
        until(|| destroying.is_finished() == by_vendor(true, false));
        rig.raise(0, 1);
        destroying.join().unwrap();
    });
}

#[test]
fn the_host_faults_on_a_device_pointer() {
    if !is_child() {
        return assert_eq!(child(&[]).status.signal(), Some(11));
    }
    let limit = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::setrlimit(rustix::process::Resource::Core, limit).unwrap();
    let memory = Rig::new().upload(&[0]);
    // SAFETY: this process is there to be killed by the read.
    unsafe { (memory.address() as *const u8).read_volatile() };
}

#[test]
fn a_kernel_faults_on_memory_that_is_unpinned_a_peers_past_an_end_or_misaligned() {
    alone(&[], || {
        let mut rigs = [0, 1, 2, 3].map(|device| Rig::on(device, false));
        let (own, host) = (rigs.each_ref().map(|rig| rig.upload(&[0; 64])), [0u8; 64]);
        let copy =
            |on: usize, source| DeviceOp::Copy { target: own[on].address(), source, bytes: 64 };
        let faults = [
            copy(0, host.as_ptr() as u64),
            copy(1, own[0].address()),
            copy(2, own[2].address() + 1),
        ];
        for (rig, fault) in rigs.iter_mut().zip(faults) {
            // The fault may come before the call has returned.
            let _ = rig.try_enqueue(rig.stream.handle(), &[fault]);
            assert!(rig.stream.synchronize().err().unwrap().ends_with("(error 700)"));
        }
        // No operation is misaligned, but a status can be.
        let rig = &mut rigs[3];
        // SAFETY: the status is in the rig's pages.
        rig.queue = unsafe { rig.devices.queue(3, rig.flag(1) + 4, false) }.unwrap();
        let _ = rig.try_enqueue(rig.stream.handle(), &[rig.wait(0, 0)]);
        assert!(rig.stream.synchronize().err().unwrap().ends_with("(error 716)"));
    });
}
