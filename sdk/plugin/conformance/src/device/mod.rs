//! The rules for a `Device`. They run on whatever devices the plugin finds, real or not.

mod arithmetic;
mod rig;
mod waits;

use std::{collections::HashSet, thread};

use oxccl_abi::{DeviceBox, DeviceOp, Handle, PluginBox};

use self::rig::Rig;
use crate::{
    leaks, pattern,
    probe::{Held, Probe, attempt, call, demand, fail},
    rule::Rule,
};

pub(crate) const RULES: &[Rule] = &[
    Rule::paired("device.start", start, "it starts, and processes agree on its devices").basic(),
    Rule::alone("device.memory", memory, "memory is aligned, recognised and holds data").basic(),
    Rule::alone("device.exhaustion", exhaustion, "running out of memory is an error that says so"),
    Rule::alone("device.copy", copy, "copies move just their bytes, in order"),
    Rule::alone("device.reduce", arithmetic::reduce, "reductions give the host's bits"),
    Rule::alone("device.scale", arithmetic::scale, "scaling gives the host's bits"),
    Rule::alone("device.flags", waits::flags, "a wait holds its stream until its flag is raised"),
    Rule::alone("device.stop", waits::stop, "an abort or a wrong stamp stops the queue"),
    Rule::alone("device.hold", waits::hold, "a stopped queue holds its stream, if it says it does"),
    Rule::alone("device.order", waits::order, "batches keep their order across streams"),
    Rule::alone("device.exchange", waits::exchange, "transfers do not hold each other up"),
    Rule::alone("device.graph", waits::graph, "captured work runs at each launch, and only then"),
    Rule::paired("device.share", share, "what another process or device maps is the allocation"),
    Rule::alone("device.threads", threads, "any thread may call, and keeps its current device"),
    Rule::alone("device.leaks", leaks, "what is dropped leaves nothing behind"),
];

/// Starts the plugin's devices, and counts them.
fn vendor(probe: &Probe) -> (Held<DeviceBox>, usize) {
    let vendor = probe.start(PluginBox::device);
    let count = call("devices", || vendor.devices()).len();
    demand!(count > 0, "it started with no devices");
    (vendor, count)
}

/// Runs `test` on the last device, which is the least likely to be right by default.
fn on_rig(probe: &Probe, test: impl FnOnce(&mut Rig<'_>)) {
    let (vendor, count) = vendor(probe);
    test(&mut Rig::new(probe, &vendor, count - 1, false));
}

fn start(probe: &Probe) {
    let (vendor, count) = vendor(probe);
    let devices = call("devices", || vendor.devices());
    let uuids = Vec::from_iter(devices.iter().map(|device| device.uuid));
    demand!(devices.iter().all(|device| !device.name.is_empty()), "a device has no name");
    demand!(HashSet::<_>::from_iter(&uuids).len() == count, "two devices have one uuid");
    demand!(probe.swap(&uuids) == uuids, "two processes see different uuids");
    let current = call("current", || vendor.current());
    demand!(current < count, "the current device is {current}, of {count}");
    if probe.side == 0 {
        probe.note(Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", "));
    }
}

fn memory(probe: &Probe) {
    let (vendor, count) = vendor(probe);
    let holder = |address| call("recognise", || vendor.recognise(address)).into_option();
    for device in 0..count {
        let mut rig = Rig::new(probe, &vendor, device, false);
        let uploads = [1, 70_001, probe.options.largest].map(|size| {
            let bytes = pattern::make(size, size + device);
            (rig.upload(&bytes), bytes)
        });
        for (address, bytes) in uploads {
            let size = bytes.len();
            demand!(address % 256 == 0, "an allocation starts at {address:#x}");
            for found in [address, address + size as u64 - 1].map(holder) {
                demand!(found == Some(device), "memory of device {device} is put on {found:?}");
            }
            demand!(rig.read(address, size) == bytes, "{size} bytes did not read as written");
        }
        for address in [rig.pinned_data().0, (&raw const device).addr() as u64] {
            demand!(holder(address).is_none(), "host memory is taken for a device's");
        }
    }
}

fn exhaustion(probe: &Probe) {
    let (vendor, _) = vendor(probe);
    match attempt("allocate", || vendor.allocate(0, 1 << 60)).map(Held::new) {
        Ok(_) => fail("it allocated an exbibyte"),
        Err(why) => demand!(why.contains("out of memory"), "{why}, without \"out of memory\""),
    }
    drop(Held::new(call("allocate", || vendor.allocate(0, 1))));
}

fn copy(probe: &Probe) {
    on_rig(probe, |rig| {
        let large = probe.options.largest.min(4 << 20);
        for (bytes, from, to) in [(0, 0, 0), (1, 3, 5), (4096, 0, 16), (4099, 1, 2), (large, 0, 8)]
        {
            let (input, mut right) = (pattern::make(from + bytes + 1, 1), vec![7; to + bytes + 64]);
            let (source, target) = (rig.upload(&input), rig.upload(&right));
            // Through pinned memory where that is large enough, so that the second needs the first.
            let via = if bytes <= 64 << 10 { rig.pinned_data().1 } else { rig.upload(&right) };
            rig.run(&[
                DeviceOp::Copy { target: via, source: source + from as u64, bytes },
                DeviceOp::Copy { target: target + to as u64, source: via, bytes },
            ]);
            right[to..][..bytes].copy_from_slice(&input[from..][..bytes]);
            let is_right = rig.read(target, right.len()) == right;
            demand!(is_right, "a copy of {bytes} bytes, from offset {from} to {to}, went wrong");
        }
    });
}

fn share(probe: &Probe) {
    const SIZE: usize = 70_001;
    let (vendor, count) = vendor(probe);
    let device = probe.side % count;
    let mut rig = Rig::new(probe, &vendor, device, true);
    let target = rig.upload(&[0; SIZE]);
    let demand_reads = |rig: &mut Rig<'_>, source, seed, whose| {
        rig.run(&[DeviceOp::Copy { target, source, bytes: SIZE }]);
        demand!(rig.read(target, SIZE) == pattern::make(SIZE, seed), "it misread {whose} memory");
    };
    let refused = |why| {
        if probe.side == 0 {
            probe.note(format!("the runtime will take another route, as {why}"));
        }
    };

    let own = rig.upload(&[0; SIZE]);
    let handle = attempt("export", || rig.latest().export()).map(|handle| handle.0.to_vec());
    let mapped = probe.swap(&handle).and_then(|bytes| {
        let handle = Handle(bytes.try_into().expect("handles are of one size"));
        attempt("map", || vendor.map(device, &handle)).map(Held::new)
    });
    // Written after the mapping, of which a copy would then not do.
    probe.meet();
    rig.write(own, &pattern::make(SIZE, probe.side));
    probe.meet();
    match mapped {
        Ok(mapped) => demand_reads(&mut rig, mapped.address(), 1 - probe.side, "another process's"),
        Err(why) => refused(why),
    }
    probe.meet();

    let peer = (device + 1) % count;
    if peer != device {
        let mut other = Rig::new(probe, &vendor, peer, true);
        let source = other.upload(&pattern::make(SIZE, 2));
        match (0..2).try_for_each(|_| attempt("reach", || vendor.reach(device, peer))) {
            Ok(()) => demand_reads(&mut rig, source, 2, "another device's"),
            Err(why) => refused(why),
        }
    }
}

/// Makes and drops one of everything.
fn round_trip(probe: &Probe, vendor: &DeviceBox, device: usize) {
    let (mut rig, bytes) = (Rig::new(probe, vendor, device, false), pattern::make(70_001, device));
    let (source, target) = (rig.upload(&bytes), rig.upload(&vec![0; bytes.len()]));
    rig.run(&[DeviceOp::Copy { target, source, bytes: bytes.len() }]);
    demand!(rig.read(target, bytes.len()) == bytes, "a copy went wrong");
}

fn threads(probe: &Probe) {
    let (vendor, count) = vendor(probe);
    let work = |device| {
        let before = call("current", || vendor.current());
        round_trip(probe, &vendor, device);
        let memory = Held::new(call("allocate", || vendor.allocate(device, 1)));
        let after = call("current", || vendor.current());
        demand!(before == after, "a thread's current device went from {before} to {after}");
        memory
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|index| scope.spawn(move || work(index % count)));
        // What they allocated is dropped on this thread.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    });
}

fn leaks(probe: &Probe) {
    let (vendor, _) = vendor(probe);
    leaks::demand_none(probe, || round_trip(probe, &vendor, 0));
}
