//! Signals, waits, the counter and stopping, with waits that spin and waits that yield.

use oxccl_abi::{DeviceOp, Stamp};

use crate::test_queue::{TestQueue, wait_briefly, wait_until};

fn queues() -> impl Iterator<Item = TestQueue> {
    [false, true].into_iter().map(|yields| TestQueue::on(0, yields))
}

#[test]
fn a_wait_holds_later_work_until_its_flag_is_raised_and_then_lowers_it() {
    for mut queue in queues() {
        for round in 0..3 {
            queue.raise(3, 0);
            queue.enqueue(&[
                queue.signal(0, 5 + round),
                queue.wait(1, 7),
                queue.wait(2, 0),
                queue.signal(3, 9),
            ]);
            wait_until(|| [queue.turns(1), queue.turns(2)] == [2 * round + 1; 2]);
            queue.raise(2, 42);
            wait_briefly();
            assert_eq!((queue.value(0), queue.value(3)), (5 + round, 0));
            queue.raise(1, 7);
            queue.finish();
            assert_eq!([1, 2, 3].map(|flag| queue.value(flag)), [0, 0, 9]);
            assert_eq!(
                (queue.turns(1), queue.turns(2), queue.stopped_at()),
                (2 * round + 2, 2 * round + 2, 0)
            );
        }
    }
}

#[test]
fn stamps_count_from_the_queues_counter_and_wrap() {
    for mut queue in queues() {
        let flag = queue.flag(0);
        let counted = |value| Stamp { value, counted: true };
        queue.run(&[
            DeviceOp::Advance { by: u64::MAX },
            DeviceOp::Signal { flag, stamp: counted(4) },
        ]);
        assert_eq!(queue.value(0), 3);
        queue.run(&[DeviceOp::Advance { by: 2 }, DeviceOp::Wait { flag, expected: counted(2) }]);
        assert_eq!((queue.value(0), queue.stopped_at()), (0, 0));
    }
}

#[test]
fn hundreds_of_flags_and_two_signals_of_one_flag_keep_their_order() {
    let mut queue = TestQueue::new();
    let signals = (0..300).map(|flag| queue.signal(flag, 1 + flag as u64));
    let waits = (0..300).map(|flag| queue.wait(flag, 1 + flag as u64));
    let ops = Vec::from_iter(signals.chain(waits).chain([queue.signal(0, 1), queue.signal(0, 2)]));
    queue.run(&ops);
    assert_eq!((queue.value(0), queue.stopped_at()), (2, 0));
    assert!((1..300).all(|flag| (queue.value(flag), queue.turns(flag)) == (0, 2)));
}

/// Queues a wait for flag 0, lets `stop` end it, and checks that nothing more is done.
fn assert_stops(mut queue: TestQueue, stop: fn(&TestQueue), left: u64) {
    const SIZE: usize = 100_000;
    let source = queue.upload(&[1; SIZE]);
    let target = queue.upload(&[0; SIZE]);
    let copy = |bytes| DeviceOp::Copy { target: target.address(), source: source.address(), bytes };
    let later = [copy(1), queue.signal(1, 1), copy(SIZE), queue.wait(2, 0), queue.signal(3, 1)];
    queue.enqueue(&[&[queue.wait(0, 7)], &later[..]].concat());
    queue.enqueue(&later);
    wait_until(|| queue.turns(0) == 1);
    stop(&queue);
    queue.finish();
    assert_eq!((queue.stopped_at(), queue.value(0)), (queue.flag(0), left));
    assert_eq!((queue.value(1), queue.value(3), queue.turns(2)), (0, 0, 0));
    assert_eq!(queue.read(target.address(), SIZE), [0; SIZE]);
}

#[test]
fn a_wrong_stamp_stops_the_queue_and_is_left() {
    queues().for_each(|queue| assert_stops(queue, |queue| queue.raise(0, 8), 8));
}

#[test]
fn an_abort_stops_the_queue_whether_or_not_the_flag_is_raised() {
    assert_stops(TestQueue::new(), TestQueue::abort, 0);
    let abort_and_raise = |queue: &TestQueue| {
        queue.abort();
        queue.raise(0, 7);
    };
    queues().for_each(|queue| assert_stops(queue, abort_and_raise, 7));
}
