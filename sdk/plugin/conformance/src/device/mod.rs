//! The rules for a `Device`. They run on whatever devices the plugin finds, real or mock.

mod arithmetic;
mod fixture;
mod kernel_plans;
mod waits;

use std::{collections::HashSet, thread};

use oxccl_abi::{DeviceBox, DeviceOp, Handle, PluginBox};

use self::fixture::DeviceFixture;
use crate::{
    leaks, pattern,
    rule::Rule,
    worker::{TestContext, Watched, attempt, call, ensure, fail},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::paired("device.start", start, "it starts, and processes agree on its devices").basic(),
    Rule::single("device.memory", memory, "memory is aligned, recognised and holds data").basic(),
    Rule::single("device.exhaustion", exhaustion, "running out of memory is an error that says so"),
    Rule::single("device.copy", copy, "copies move just their bytes, in order"),
    Rule::single("device.reduce", arithmetic::reduce, "reductions give the host's bits"),
    Rule::single("device.scale", arithmetic::scale, "scaling gives the host's bits"),
    Rule::single("device.flags", waits::flags, "a wait holds its stream until its flag is raised"),
    Rule::single("device.stop", waits::stop, "an abort or a wrong stamp stops the queue"),
    Rule::single(
        "device.hold",
        waits::hold,
        "a stopped queue holds its stream, if it says it does",
    ),
    Rule::single("device.order", waits::order, "batches keep their order across streams"),
    Rule::single("device.exchange", waits::exchange, "transfers do not hold each other up"),
    Rule::single("device.graph", waits::graph, "captured work runs at each launch, and only then"),
    Rule::single(
        "device.kernel-plan",
        arithmetic::kernel_plans,
        "kernel plans give the host's bits, if it runs any",
    ),
    Rule::single("device.fifo", kernel_plans::fifo, "kernel plans pass messages through FIFOs"),
    Rule::single(
        "device.fifo-stop",
        kernel_plans::stop,
        "a kernel plan that fails stops and holds its stream",
    ),
    Rule::paired("device.share", share, "what another process or device maps is the allocation"),
    Rule::single("device.threads", threads, "any thread may call, and keeps its current device"),
    Rule::single("device.leaks", leaks, "what is dropped leaves nothing behind"),
];

/// Starts the plugin's devices, and counts them.
fn vendor(context: &TestContext) -> (Watched<DeviceBox>, usize) {
    let vendor = context.start(PluginBox::device);
    let count = call("devices", || vendor.devices()).len();
    ensure!(count > 0, "it started with no devices");
    (vendor, count)
}

/// Runs `test` on the last device, which is the least likely to work by accident.
fn with_fixture(context: &TestContext, test: impl FnOnce(&mut DeviceFixture<'_>)) {
    let (vendor, count) = vendor(context);
    test(&mut DeviceFixture::new(context, &vendor, count - 1, false));
}

fn start(context: &TestContext) {
    let (vendor, count) = vendor(context);
    let devices = call("devices", || vendor.devices());
    let uuids = Vec::from_iter(devices.iter().map(|device| device.uuid));
    ensure!(devices.iter().all(|device| !device.name.is_empty()), "a device has no name");
    ensure!(HashSet::<_>::from_iter(&uuids).len() == count, "two devices have one uuid");
    ensure!(context.exchange_with_peer(&uuids) == uuids, "two processes see different uuids");
    let current = call("current", || vendor.current());
    ensure!(current < count, "the current device is {current}, of {count}");
    if context.side == 0 {
        context.note(Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", "));
    }
}

fn memory(context: &TestContext) {
    let (vendor, count) = vendor(context);
    let holder = |address| call("recognise", || vendor.recognise(address)).into_option();
    for device in 0..count {
        let mut fixture = DeviceFixture::new(context, &vendor, device, false);
        let uploads = [1, 70_001, context.options.largest].map(|size| {
            let bytes = pattern::make(size, size + device);
            (fixture.upload(&bytes), bytes)
        });
        for (address, bytes) in uploads {
            let size = bytes.len();
            ensure!(address % 256 == 0, "an allocation starts at {address:#x}");
            for found in [address, address + size as u64 - 1].map(holder) {
                ensure!(found == Some(device), "memory of device {device} is put on {found:?}");
            }
            ensure!(fixture.read(address, size) == bytes, "{size} bytes did not read as written");
        }
        for address in [fixture.pinned_data().0, (&raw const device).addr() as u64] {
            ensure!(holder(address).is_none(), "host memory is taken for a device's");
        }
    }
}

fn exhaustion(context: &TestContext) {
    let (vendor, _) = vendor(context);
    match attempt("allocate", || vendor.allocate(0, 1 << 60)).map(Watched::new) {
        Ok(_) => fail("it allocated an exbibyte"),
        Err(why) => ensure!(why.contains("out of memory"), "{why}, without \"out of memory\""),
    }
    drop(Watched::new(call("allocate", || vendor.allocate(0, 1))));
}

fn copy(context: &TestContext) {
    with_fixture(context, |fixture| {
        let large = context.options.largest.min(4 << 20);
        for (bytes, from, to) in [(0, 0, 0), (1, 3, 5), (4096, 0, 16), (4099, 1, 2), (large, 0, 8)]
        {
            let input = pattern::make(from + bytes + 1, 1);
            let mut expected = vec![7; to + bytes + 64];
            let source = fixture.upload(&input);
            let target = fixture.upload(&expected);
            // Copy through pinned memory if it is large enough. The second copy depends on the
            // first.
            let via =
                if bytes <= 64 << 10 { fixture.pinned_data().1 } else { fixture.upload(&expected) };
            fixture.run(&[
                DeviceOp::Copy { target: via, source: source + from as u64, bytes },
                DeviceOp::Copy { target: target + to as u64, source: via, bytes },
            ]);
            expected[to..][..bytes].copy_from_slice(&input[from..][..bytes]);
            let is_right = fixture.read(target, expected.len()) == expected;
            ensure!(is_right, "a copy of {bytes} bytes, from offset {from} to {to}, went wrong");
        }
    });
}

fn share(context: &TestContext) {
    const SIZE: usize = 70_001;
    let (vendor, count) = vendor(context);
    let device = context.side % count;
    let mut fixture = DeviceFixture::new(context, &vendor, device, true);
    let target = fixture.upload(&[0; SIZE]);
    let ensure_reads = |fixture: &mut DeviceFixture<'_>, source, seed, whose| {
        fixture.run(&[DeviceOp::Copy { target, source, bytes: SIZE }]);
        ensure!(
            fixture.read(target, SIZE) == pattern::make(SIZE, seed),
            "it misread {whose} memory"
        );
    };
    let refused = |why| {
        if context.side == 0 {
            context.note(format!("the runtime will use another route, because {why}"));
        }
    };

    let own = fixture.upload(&[0; SIZE]);
    let handle = attempt("export", || fixture.latest().export()).map(|handle| handle.0.to_vec());
    let mapped = context.exchange_with_peer(&handle).and_then(|bytes| {
        let handle = Handle(bytes.try_into().expect("handles are of one size"));
        attempt("map", || vendor.map(device, &handle)).map(Watched::new)
    });
    // Write after mapping, so that a mapping that is only a copy fails.
    context.barrier();
    fixture.write(own, &pattern::make(SIZE, context.side));
    context.barrier();
    match mapped {
        Ok(mapped) => {
            ensure_reads(&mut fixture, mapped.address(), 1 - context.side, "another process's")
        }
        Err(why) => refused(why),
    }
    context.barrier();

    let peer = (device + 1) % count;
    if peer != device {
        let mut other = DeviceFixture::new(context, &vendor, peer, true);
        let source = other.upload(&pattern::make(SIZE, 2));
        match (0..2).try_for_each(|_| attempt("reach", || vendor.reach(device, peer))) {
            Ok(()) => ensure_reads(&mut fixture, source, 2, "another device's"),
            Err(why) => refused(why),
        }
    }
}

/// Creates and drops one object of each kind.
fn round_trip(context: &TestContext, vendor: &DeviceBox, device: usize) {
    let mut fixture = DeviceFixture::new(context, vendor, device, false);
    let bytes = pattern::make(70_001, device);
    let source = fixture.upload(&bytes);
    let target = fixture.upload(&vec![0; bytes.len()]);
    fixture.run(&[DeviceOp::Copy { target, source, bytes: bytes.len() }]);
    ensure!(fixture.read(target, bytes.len()) == bytes, "a copy went wrong");
}

fn threads(context: &TestContext) {
    let (vendor, count) = vendor(context);
    let work = |device| {
        let before = call("current", || vendor.current());
        round_trip(context, &vendor, device);
        let memory = Watched::new(call("allocate", || vendor.allocate(device, 1)));
        let after = call("current", || vendor.current());
        ensure!(before == after, "a thread's current device went from {before} to {after}");
        memory
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|index| scope.spawn(move || work(index % count)));
        // The threads' allocations are dropped on this thread.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    });
}

fn leaks(context: &TestContext) {
    let (vendor, _) = vendor(context);
    leaks::ensure_no_leak(context, || round_trip(context, &vendor, 0));
}
