//! Order within a batch, between streams, and in graphs.

use abi_stable::std_types::RArc;
use oxccl_abi::{DeviceOp, Keepsake, Stamp};

use crate::plugin::by_vendor;
use crate::test_queue::{Random, TestQueue, wait_briefly, wait_until};

#[test]
fn each_copy_of_a_batch_sees_those_before_it() {
    const BUFFER: usize = 80_000;
    let mut queue = TestQueue::new();
    let random = &mut Random(5);
    let mut wanted = random.bytes(6 * BUFFER);
    let memory = queue.upload(&wanted);
    let copy = |_| {
        let bytes = [100, BUFFER / 2 + 7][random.below(2)];
        let source = random.below(6);
        let target = (source + 1 + random.below(5)) % 6;
        let [source, target] =
            [source, target].map(|at| at * BUFFER + random.below(BUFFER - bytes));
        wanted.copy_within(source..source + bytes, target);
        let [source, target] = [source, target].map(|at| memory.address() + at as u64);
        DeviceOp::Copy { target, source, bytes }
    };
    queue.run(&Vec::from_iter((0..300).map(copy)));
    assert!(queue.read(memory.address(), wanted.len()) == wanted);
}

#[test]
fn a_batch_runs_after_the_one_before_whatever_their_streams() {
    let mut queue = TestQueue::new();
    let other = queue.devices.stream(0).unwrap();
    queue.try_enqueue(other.handle(), &[queue.wait(0, 1)]).unwrap();
    // HIP would wait for the stream's work before it destroyed it.
    let _kept = by_vendor(None, Some(other));
    queue.enqueue(&[queue.signal(1, 1)]);
    queue.try_enqueue(0, &[queue.signal(2, 1)]).unwrap();
    wait_briefly();
    let early = (queue.value(1), queue.value(2));
    queue.raise(0, 1);
    queue.finish();
    assert_eq!([early, (queue.value(1), queue.value(2))], [(0, 0), (1, 1)]);
}

#[test]
fn a_graph_replays_its_batches_and_holds_its_keepsake() {
    for yields in [false, true] {
        let mut queue = TestQueue::on(0, yields);
        let keepsake = RArc::new(0);
        let stream = queue.stream.handle();
        // SAFETY: the stream is the test queue's.
        let retain = |queue: &mut TestQueue| unsafe {
            queue.queue.retain(stream, Keepsake(keepsake.clone()))
        };
        assert!(!retain(&mut queue).unwrap());
        assert_eq!(RArc::strong_count(&keepsake), 1);

        queue.stream.begin_capture().unwrap();
        assert!(retain(&mut queue).unwrap());
        queue.enqueue(&[DeviceOp::Advance { by: 10 }, queue.wait(0, 0)]);
        // Neither may invalidate the capture.
        drop((queue.devices.allocate(0, 1).unwrap(), TestQueue::new()));
        queue.enqueue(&[DeviceOp::Signal {
            flag: queue.flag(1),
            stamp: Stamp { value: 1, counted: true },
        }]);
        let mut graph = queue.stream.end_capture().unwrap();
        assert_eq!(queue.turns(0), 0);

        for launch in 1..=3 {
            // SAFETY: the stream and the flags are the test queue's.
            unsafe { graph.launch(stream) }.unwrap();
            wait_until(|| queue.turns(0) == 2 * launch - 1);
            queue.raise(0, 1);
            queue.stream.synchronize().unwrap();
            assert_eq!((queue.value(1), RArc::strong_count(&keepsake)), (10 * launch + 1, 2));
        }
        drop(graph);
        wait_until(|| RArc::strong_count(&keepsake) == by_vendor(1, 2));
    }
}

/// HIP's graphs cannot hold events, so there the launch must be on the same stream.
#[test]
fn a_graphs_launch_takes_its_turn_among_batches() {
    let mut queue = TestQueue::new();
    let other = queue.devices.stream(0).unwrap();
    queue.stream.begin_capture().unwrap();
    queue.enqueue(&[queue.signal(1, 1), queue.wait(2, 1)]);
    let mut graph = queue.stream.end_capture().unwrap();

    queue.enqueue(&[queue.wait(0, 1)]);
    // SAFETY: the streams and the flags outlast the work.
    unsafe { graph.launch(by_vendor(&other, &queue.stream).handle()) }.unwrap();
    queue.enqueue(&[queue.signal(3, 1)]);
    for (gate, behind) in [(0, 1), (2, 3)] {
        wait_until(|| queue.turns(gate) == 1);
        wait_briefly();
        assert_eq!(queue.value(behind), 0);
        queue.raise(gate, 1);
    }
    queue.finish();
    assert_eq!((queue.value(1), queue.value(3)), (1, 1));
}
