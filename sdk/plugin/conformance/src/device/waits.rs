//! The rules for a `Device`'s flags, and for the order of its work.

use std::thread;

use abi_stable::std_types::RArc;
use oxccl_abi::{DEVICE_SLOTS, DeviceOp, DeviceTransfer, HOLD_RELEASE, Keepsake, Stamp};

use super::{
    fixture::{self, DeviceFixture, PinnedWord, plain},
    vendor, with_fixture,
};
use crate::{
    pattern,
    worker::{PollResult, SHORT_WAIT, TestContext, Watched, call, ensure},
};

/// The flag that a test's work waits for, and the flag that the work then raises.
const GATE: PinnedWord = PinnedWord::flag(0);
const DONE: PinnedWord = PinnedWord::flag(1);

const fn counted(value: u64) -> Stamp {
    Stamp { value, counted: true }
}

/// Runs `test` on a queue that spins, and on one that yields.
fn on_both_queues(context: &TestContext, test: impl Fn(&mut DeviceFixture<'_>)) {
    let (vendor, count) = vendor(context);
    for yields in [false, true] {
        test(&mut DeviceFixture::new(context, &vendor, count - 1, yields));
    }
}

/// Waits until the queue reaches its wait for the gate, and fails if it has gone past.
fn ensure_blocked(fixture: &DeviceFixture<'_>, turns: u64, otherwise: &str) {
    fixture.await_word(GATE.turns(), turns, "a waiting flag's turns did not become odd");
    thread::sleep(SHORT_WAIT / 4);
    ensure!(fixture.load(DONE) == 0, "{otherwise}");
}

pub(super) fn flags(context: &TestContext) {
    on_both_queues(context, |fixture| {
        let other = fixture.another_stream();
        let memory = fixture.upload(&[5]);
        let rounds = [(plain(0), 99, 42), (plain(8), 8, 82), (counted(3), 123, 122)];
        for (round, (expected, raised, signalled)) in (0..).zip(rounds) {
            let wait = fixture.wait(GATE, expected);
            let signal = fixture.signal(DONE, counted(2));
            fixture.enqueue(&[DeviceOp::Advance { by: 40 }, wait, signal]);
            ensure_blocked(
                fixture,
                2 * round + 1,
                "work went past a wait whose flag was not raised",
            );
            ensure!(fixture::read(&other, memory, 1) == [5], "another stream misread meanwhile");
            fixture.store(GATE, raised);
            fixture.finish();
            let gate = fixture.load(GATE);
            let turns = fixture.load(GATE.turns());
            let done = fixture.load(DONE);
            ensure!(gate == 0, "a wait left its flag at {gate}");
            ensure!(turns == 2 * round + 2, "after {} waits the turns are {turns}", round + 1);
            ensure!(done == signalled, "a signal of the counter plus 2 is {done}, not {signalled}");
            fixture.store(DONE, 0);
        }
    });
}

pub(super) fn stop(context: &TestContext) {
    for is_abort in [true, false] {
        let cause = if is_abort { "an abort" } else { "a wrong stamp" };
        on_both_queues(context, |fixture| {
            let source = fixture.upload(&[1]);
            let target = fixture.upload(&[0]);
            let rest =
                [DeviceOp::Copy { target, source, bytes: 1 }, fixture.signal(DONE, plain(1))];
            fixture.enqueue(&[fixture.wait(GATE, plain(7)), rest[0], rest[1]]);
            ensure_blocked(fixture, 1, "work went past a wait whose flag was not raised");
            fixture.store(PinnedWord::ABORT, is_abort.into());
            let stamp = if is_abort { 7 } else { 6 };
            context.poll_until(&format!("{cause} did not stop the queue"), || {
                fixture.store(GATE, stamp);
                PollResult::done_if(
                    fixture.load(PinnedWord::STOPPED_AT) != 0 || fixture.load(DONE) != 0,
                )
            });
            fixture.run(&rest);
            ensure!(
                fixture.load(DONE) == 0 && fixture.read(target, 1) == [0],
                "work ran after {cause}"
            );
            let is_placed = fixture.load(PinnedWord::STOPPED_AT) == fixture.address(GATE);
            ensure!(is_placed, "after {cause}, `stopped_at` is not the flag's address");
            ensure!(fixture.load(GATE) == stamp, "the wait that stopped changed its flag's value");
        });
    }
}

/// Does not test a trap, because some drivers end the process for one.
pub(super) fn hold(context: &TestContext) {
    const HOLD: PinnedWord = PinnedWord::flag(2);
    on_both_queues(context, |fixture| {
        let flag = fixture.address(HOLD);
        // SAFETY: the flag is in the fixture's pinned memory, and the queue has had no batch.
        if !call("hold_when_stopped", || unsafe { fixture.queue.hold_when_stopped(flag) }) {
            return;
        }
        fixture.store(GATE, 6);
        // Test the batch that sees the wrong stamp, and then a batch enqueued after the stop.
        for batch in [fixture.wait(GATE, plain(7)), DeviceOp::Advance { by: 0 }] {
            fixture.enqueue(&[batch]);
            fixture.await_word(HOLD.turns(), 1, "a stopped queue did not wait at its hold flag");
            let stream = &*fixture.stream;
            thread::scope(|scope| {
                let waiter = scope.spawn(|| stream.synchronize());
                thread::sleep(SHORT_WAIT / 4);
                ensure!(!waiter.is_finished(), "a stopped queue let its stream go on");
                fixture.store(HOLD, HOLD_RELEASE);
                context.poll_until("a release did not end the hold", || {
                    PollResult::done_if(waiter.is_finished())
                });
            });
            ensure!(fixture.load(HOLD) == HOLD_RELEASE, "a hold changed its flag's value");
            fixture.store(HOLD, 0);
            fixture.store(HOLD.turns(), 0);
        }
    });
}

pub(super) fn order(context: &TestContext) {
    with_fixture(context, |fixture| {
        let second = fixture.another_stream();
        fixture.enqueue(&[fixture.wait(GATE, plain(0))]);
        fixture.enqueue_on(second.handle(), &[fixture.signal(DONE, plain(1))]);
        fixture.enqueue_on(0, &[fixture.signal(DONE, plain(2))]);
        ensure_blocked(fixture, 1, "a batch overtook one on another stream");
        fixture.store(GATE, 1);
        drop(second);
        fixture.finish();
        ensure!(fixture.load(DONE) == 2, "`synchronize` returned before the last batch had run");
    });
}

pub(super) fn exchange(context: &TestContext) {
    const SLOT: usize = 1024;
    // The first message fills the slots several times. Each starts at the slot where the previous
    // one ended.
    const MESSAGES: [(usize, u8); 3] = [(20 * SLOT + 5, 3), (0, 0), (SLOT, 1)];
    on_both_queues(context, |fixture| {
        let full = PinnedWord::flag(0);
        let free = PinnedWord::flag(DEVICE_SLOTS);
        (0..DEVICE_SLOTS).for_each(|slot| fixture.store(PinnedWord::flag(DEVICE_SLOTS + slot), 1));
        let slots = fixture.pinned_data().1;
        let full = fixture.address(full);
        let free = fixture.address(free);
        // List the receives first, so that a device that runs transfers in order deadlocks.
        let mut transfers = Vec::new();
        for sends in [false, true] {
            for (stamp, (bytes, first)) in (1..).zip(MESSAGES) {
                let contents =
                    if sends { pattern::make(bytes + 1, bytes) } else { vec![0; bytes + 1] };
                let buffer = fixture.upload(&contents);
                let bytes = bytes as u64;
                let slot_bytes = SLOT as u32;
                transfers.push(DeviceTransfer {
                    buffer,
                    bytes,
                    slots,
                    full,
                    free,
                    stamp,
                    slot_bytes,
                    first,
                    sends,
                });
            }
        }
        fixture.run(&[DeviceOp::Exchange { transfers: transfers[..].into() }]);
        ensure!(fixture.load(PinnedWord::STOPPED_AT) == 0, "the queue stopped");
        for (receive, (bytes, _)) in transfers.iter().zip(MESSAGES) {
            let expected = [pattern::make(bytes, bytes), vec![0]].concat();
            ensure!(
                fixture.read(receive.buffer, bytes + 1) == expected,
                "{bytes} bytes arrived wrong"
            );
        }
        for slot in 0..DEVICE_SLOTS {
            let flags =
                [slot, DEVICE_SLOTS + slot].map(|flag| fixture.load(PinnedWord::flag(flag)));
            ensure!(flags == [0, 1], "slot {slot} ends with `full` and `free` at {flags:?}");
        }
    });
}

pub(super) fn graph(context: &TestContext) {
    on_both_queues(context, |fixture| {
        let stream = fixture.stream.handle();
        let count = RArc::new(0);
        let retain = |fixture: &mut DeviceFixture<'_>| {
            // SAFETY: the stream belongs to the fixture's device.
            call("retain", || unsafe { fixture.queue.retain(stream, Keepsake(count.clone())) })
        };
        ensure!(!retain(fixture), "`retain` saw a capture where there was none");
        call("begin_capture", || fixture.stream.begin_capture());
        ensure!(retain(fixture), "`retain` did not see a capture");
        fixture.enqueue(&[DeviceOp::Advance { by: 1 }, fixture.wait(GATE, counted(0))]);
        fixture.enqueue(&[fixture.signal(DONE, counted(10))]);
        let mut graph = Watched::new(call("end_capture", || fixture.stream.end_capture()));
        call("synchronize", || fixture.stream.synchronize());
        ensure!(fixture.load(GATE.turns()) == 0, "captured work ran before it was launched");
        for launch in 1..=3 {
            fixture.store(GATE, launch);
            // SAFETY: the fixture owns the stream and all memory that the work uses.
            call("launch", || unsafe { graph.launch(stream) });
            call("synchronize", || fixture.stream.synchronize());
            let done = fixture.load(DONE);
            let expected = launch + 10;
            ensure!(done == expected, "launch {launch} signalled {done}, and not {expected}");
        }
        ensure!(RArc::strong_count(&count) > 1, "a graph that can still run dropped its keepsake");
    });
}
