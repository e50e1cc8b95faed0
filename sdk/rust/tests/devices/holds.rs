//! A failed call never looks finished: it holds its stream until the program lets go.

use std::{
    os::unix::process::ExitStatusExt,
    process::Output,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use oxccl::{
    Communicator, Config,
    ErrorKind::*,
    Sum,
    device::{Device, DeviceCommunicator, Stream, op},
};

use crate::{
    common,
    device_rank::{DeviceRank, config, device, each_route, vendor},
    support::assert_fails,
};

/// Far longer than a stream that is not held takes to pass a call.
const A_WHILE: Duration = Duration::from_millis(300);

/// Work behind a failed call on its stream, as an optimiser's step would be.
struct LaterWork {
    /// A rank alone on the same device, whose call copies a word.
    alone: DeviceCommunicator,
    buffer: oxccl::device::Buffer<u32>,
}

impl LaterWork {
    fn new(device: &Device) -> Self {
        let alone = config().threads(1).unwrap()[0].on_device(device).unwrap();
        Self { alone, buffer: device.allocate(2).unwrap() }
    }

    fn enqueue(&self, device_rank: &DeviceRank) {
        self.try_enqueue(&device_rank.stream).unwrap();
    }

    fn try_enqueue(&self, stream: &Stream) -> oxccl::Result<()> {
        let copy = op::all_reduce(self.buffer.slice(..1), self.buffer.slice(1..), Sum);
        self.alone.enqueue(stream, copy)
    }

    /// Asserts that the work meets a device error. On a busy machine the trap may come first.
    fn assert_trapped(&self, stream: &Stream) {
        let outcome = self.try_enqueue(stream).and_then(|()| self.alone.synchronize());
        assert_fails(outcome, Device, &["launch failure"]);
    }

    /// Asserts that the work has not run after a while, and that it does after `release`.
    fn assert_held_until(&self, release: impl FnOnce()) {
        let has_run = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| has_run.store(self.alone.synchronize().is_ok(), SeqCst));
            thread::sleep(A_WHILE);
            let ran_too_soon = has_run.load(SeqCst);
            release();
            assert!(!ran_too_soon, "the stream went on after a failed call");
        });
        assert!(has_run.into_inner());
    }
}

/// Runs `rank` in each of `size` processes, and returns how they ended.
fn outputs(size: usize, rank: impl FnOnce()) -> Vec<Output> {
    if common::is_rank() {
        rank();
        return Vec::new();
    }
    common::outputs(common::ranks(size, |_| Vec::new()))
}

#[track_caller]
fn assert_says(output: &Output, words: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(words.iter().all(|word| said.contains(word)), "{words:?} are not all in: {said}");
}

/// Has rank 0's call fail, in a graph or not, because rank 1 makes another or else aborts.
fn fail(world: &Communicator, device_rank: &DeviceRank, differs: bool, in_graph: bool) {
    let data = device_rank.put(&[7_u32; 8]);
    let data = data.part(world.rank()..8);
    let call = || device_rank.group([op::all_reduce(data, data, Sum)]);
    match (world.rank(), in_graph) {
        (0, true) => device_rank.stream.capture(call).unwrap().launch(&device_rank.stream).unwrap(),
        (0, false) => call().unwrap(),
        _ => {}
    }
    world.barrier().unwrap();
    if world.rank() == 1 {
        if differs {
            call().unwrap();
            assert_fails(device_rank.ranks.synchronize(), Mismatch, &["count 7"]);
        }
        device_rank.ranks.abort();
    }
}

/// Tries each kind of failure with each way to release the stream.
fn holds_until_released(config: &Config, device: impl Fn(usize) -> Device) {
    let world = config.init().unwrap();
    let device = device(world.rank());
    let later = LaterWork::new(&device);
    for (turn, in_graph) in [false, false, true, true].into_iter().enumerate() {
        let device_rank = DeviceRank::on(&world, &device);
        let differs = turn % 2 == 0;
        // Allocate it first, because allocating may wait for the held stream.
        let spare = device.allocate::<u8>(1).unwrap();
        fail(&world, &device_rank, differs, in_graph);
        if world.rank() == 0 {
            later.enqueue(&device_rank);
            let kind = if differs { Mismatch } else { Aborted };
            assert_fails(device_rank.stream.synchronize(), kind, &["rank 1"]);
            assert_fails(device_rank.ranks.synchronize(), kind, &["rank 1"]);
            assert_eq!(device_rank.ranks.failure().unwrap().kind(), kind);
            // Freeing memory does not wait for the held stream.
            drop(spare);
        }
        let DeviceRank { ranks, .. } = device_rank;
        match (world.rank(), turn) {
            (0, 0) => later.assert_held_until(|| ranks.abort()),
            (0, 1) => later.assert_held_until(|| drop(world.shrink(&[]).unwrap())),
            (0, _) => later.assert_held_until(|| drop(ranks)),
            (_, 1) => drop(world.shrink(&[]).unwrap()),
            _ => {}
        }
        world.barrier().unwrap();
    }
}

#[test]
fn a_failed_call_says_why_and_holds_its_stream_until_abort_shrink_or_drop() {
    let outputs = outputs(2, || {
        for config in each_route() {
            holds_until_released(&config, |rank| device(&vendor(), rank));
        }
        // Processes that share a device wait in the driver.
        holds_until_released(&config(), |_| device(&vendor(), 0));
    });
    common::assert_all_passed(&outputs);
    let words = ["a call on the GPU of rank 0 failed", "count 7", "aborted the", "stream is held"];
    outputs.first().inspect(|output| assert_says(output, &words));
}

#[test]
fn a_program_that_has_asked_for_the_failure_keeps_its_device() {
    common::processes(2, || {
        let world = config().set("FAILURE_GRACE", "2s").init().unwrap();
        let device_rank = DeviceRank::new(&world);
        let later = LaterWork::new(&device(&vendor(), world.rank()));
        fail(&world, &device_rank, false, false);
        if world.rank() == 0 {
            later.enqueue(&device_rank);
            while device_rank.ranks.failure().is_none() {
                thread::sleep(Duration::from_millis(1));
            }
            thread::sleep(Duration::from_millis(2500));
            later.assert_held_until(|| device_rank.ranks.abort());
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_shrink_that_waits_for_longer_than_the_grace_period_keeps_the_device() {
    common::processes(2, || {
        let world = config().set("FAILURE_GRACE", "2s").init().unwrap();
        let device_rank = DeviceRank::new(&world);
        let later = LaterWork::new(&device(&vendor(), world.rank()));
        fail(&world, &device_rank, false, false);
        match world.rank() {
            0 => later.enqueue(&device_rank),
            _ => thread::sleep(Duration::from_secs(3)),
        }
        world.shrink(&[]).unwrap().barrier().unwrap();
        later.alone.synchronize().unwrap();
    });
}

#[test]
fn a_graph_that_is_launched_just_after_an_abort_does_not_look_finished() {
    common::processes(2, || {
        let world = config().init().unwrap();
        for _ in 0..10 {
            let device_rank = DeviceRank::new(&world);
            let mut graph =
                device_rank.stream.capture(|| device_rank.group([op::barrier()])).unwrap();
            world.barrier().unwrap();
            device_rank.ranks.abort();
            let outcome =
                graph.launch(&device_rank.stream).and_then(|()| device_rank.stream.synchronize());
            assert_fails(outcome, Aborted, &["aborted"]);
        }
    });
}

/// A trap breaks the device for the process, and on a real AMD GPU ends the process.
mod mock_driver {
    use super::*;

    /// Rank 0's call fails, and it waits for the work behind the call without asking why.
    fn never_asks(device: impl Fn(usize) -> Device, in_graph: bool) {
        let world = config().set("FAILURE_GRACE", "200ms").init().unwrap();
        let device = device(world.rank());
        let device_rank = DeviceRank::on(&world, &device);
        let later = LaterWork::new(&device);
        fail(&world, &device_rank, true, in_graph);
        if world.rank() == 0 {
            later.assert_trapped(&device_rank.stream);
        }
        drop(world.barrier());
    }

    #[test]
    fn a_program_that_never_asks_gets_a_device_error() {
        let outputs = outputs(2, || {
            never_asks(|rank| device("cuda", rank), false);
            never_asks(|_| device("cuda", 2), true);
            never_asks(|rank| device("rocm", rank), true);
        });
        common::assert_all_passed(&outputs);
        let words = ["OXCCL_FAILURE_GRACE", "stopping its GPU", "count 7"];
        outputs.first().inspect(|output| assert_says(output, &words));
    }

    #[test]
    fn a_graph_whose_communicator_is_gone_gets_a_device_error() {
        let outputs = outputs(2, || {
            let world = config().set("FAILURE_GRACE", "200ms").init().unwrap();
            // Each turn breaks its devices. In the second the processes share one.
            let turns =
                [("cuda", world.rank(), false), ("cuda", 2, true), ("rocm", world.rank(), false)];
            for (vendor, number, aborts) in turns {
                let device = device(vendor, number);
                let device_rank = DeviceRank::on(&world, &device);
                let later = LaterWork::new(&device);
                let barrier = || device_rank.group([op::barrier()]);
                let mut graph = device_rank.stream.capture(barrier).unwrap();
                graph.launch(&device_rank.stream).unwrap();
                device_rank.finish().unwrap();
                world.barrier().unwrap();
                let DeviceRank { ranks, stream, .. } = device_rank;
                if aborts {
                    ranks.abort();
                }
                drop(ranks);
                graph.launch(&stream).unwrap();
                later.assert_trapped(&stream);
            }
        });
        for output in outputs {
            common::assert_passed(&output);
            assert_says(&output, &["launched a graph whose communicator has ended", "destroyed"]);
        }
    }

    /// A device of the template, whose queues neither hold nor trap.
    fn emulated(rank: usize) -> Device {
        let directory = common::directory_of("liboxccl_example_device.so");
        config().set("PLUGIN_PATH", directory).devices("emulator").unwrap().swap_remove(rank)
    }

    #[test]
    fn streams_are_held_for_a_plugin_that_cannot_hold_them() {
        common::processes(2, || holds_until_released(&config(), emulated));
    }

    #[test]
    fn the_process_ends_where_its_plugin_cannot_stop_the_device() {
        if let [first, _] = &outputs(2, || never_asks(emulated, false))[..] {
            assert_eq!(first.status.signal(), Some(libc::SIGABRT));
            assert_says(first, &["ending its process", "count 7"]);
        }
    }
}
