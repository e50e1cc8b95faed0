//! The rules for a `Device`'s flags, and for the order of its work.

use std::thread;

use abi_stable::std_types::RArc;
use oxccl_abi::{DEVICE_SLOTS, DeviceOp, DeviceTransfer, HOLD_RELEASE, Keepsake, Stamp};

use super::{
    on_rig,
    rig::{self, Rig, Word, plain},
    vendor,
};
use crate::{
    pattern,
    probe::{A_WHILE, Held, Look, Probe, call, demand},
};

/// What a test's work waits for, and what it then raises.
const GATE: Word = Word::flag(0);
const DONE: Word = Word::flag(1);

const fn counted(value: u64) -> Stamp {
    Stamp { value, counted: true }
}

/// Runs `test` on a queue that spins, and on one that yields.
fn on_both_queues(probe: &Probe, test: impl Fn(&mut Rig<'_>)) {
    let (vendor, count) = vendor(probe);
    for yields in [false, true] {
        test(&mut Rig::new(probe, &vendor, count - 1, yields));
    }
}

/// Waits until the queue is at its wait for the gate, and fails if it has gone on.
fn demand_held(rig: &Rig<'_>, turns: u64, otherwise: &str) {
    rig.await_word(GATE.turns(), turns, "a waiting flag's turns did not become odd");
    thread::sleep(A_WHILE / 4);
    demand!(rig.load(DONE) == 0, "{otherwise}");
}

pub(super) fn flags(probe: &Probe) {
    on_both_queues(probe, |rig| {
        let (other, memory) = (rig.another_stream(), rig.upload(&[5]));
        let rounds = [(plain(0), 99, 42), (plain(8), 8, 82), (counted(3), 123, 122)];
        for (round, (expected, raised, signalled)) in (0..).zip(rounds) {
            let (wait, signal) = (rig.wait(GATE, expected), rig.signal(DONE, counted(2)));
            rig.enqueue(&[DeviceOp::Advance { by: 40 }, wait, signal]);
            demand_held(rig, 2 * round + 1, "work went past a wait whose flag was not raised");
            demand!(rig::read(&other, memory, 1) == [5], "another stream misread meanwhile");
            rig.store(GATE, raised);
            rig.finish();
            let (gate, turns, done) = (rig.load(GATE), rig.load(GATE.turns()), rig.load(DONE));
            demand!(gate == 0, "a wait left its flag at {gate}");
            demand!(turns == 2 * round + 2, "after {} waits the turns are {turns}", round + 1);
            demand!(done == signalled, "a signal of the counter plus 2 is {done}, not {signalled}");
            rig.store(DONE, 0);
        }
    });
}

pub(super) fn stop(probe: &Probe) {
    for is_abort in [true, false] {
        let cause = if is_abort { "an abort" } else { "a wrong stamp" };
        on_both_queues(probe, |rig| {
            let (source, target) = (rig.upload(&[1]), rig.upload(&[0]));
            let rest = [DeviceOp::Copy { target, source, bytes: 1 }, rig.signal(DONE, plain(1))];
            rig.enqueue(&[rig.wait(GATE, plain(7)), rest[0], rest[1]]);
            demand_held(rig, 1, "work went past a wait whose flag was not raised");
            rig.store(Word::ABORT, is_abort.into());
            let stamp = if is_abort { 7 } else { 6 };
            probe.until(&format!("{cause} did not stop the queue"), || {
                rig.store(GATE, stamp);
                Look::done_if(rig.load(Word::STOPPED_AT) != 0 || rig.load(DONE) != 0)
            });
            rig.run(&rest);
            demand!(rig.load(DONE) == 0 && rig.read(target, 1) == [0], "work ran after {cause}");
            let is_placed = rig.load(Word::STOPPED_AT) == rig.address(GATE);
            demand!(is_placed, "after {cause}, `stopped_at` is not the flag's address");
            demand!(rig.load(GATE) == stamp, "the wait that stopped changed its flag's value");
        });
    }
}

/// A trap is not tried, since some drivers end the process for it.
pub(super) fn hold(probe: &Probe) {
    const HOLD: Word = Word::flag(2);
    on_both_queues(probe, |rig| {
        let flag = rig.address(HOLD);
        // SAFETY: the flag is in the rig's pinned memory, and the queue is new.
        if !call("hold_when_stopped", || unsafe { rig.queue.hold_when_stopped(flag) }) {
            return;
        }
        rig.store(GATE, 6);
        // First the batch that meets the wrong stamp, and then one that comes after the stop.
        for batch in [rig.wait(GATE, plain(7)), DeviceOp::Advance { by: 0 }] {
            rig.enqueue(&[batch]);
            rig.await_word(HOLD.turns(), 1, "a stopped queue did not wait at its hold flag");
            let stream = &*rig.stream;
            thread::scope(|scope| {
                let waiter = scope.spawn(|| stream.synchronize());
                thread::sleep(A_WHILE / 4);
                demand!(!waiter.is_finished(), "a stopped queue let its stream go on");
                rig.store(HOLD, HOLD_RELEASE);
                probe.until("a release did not end the hold", || {
                    Look::done_if(waiter.is_finished())
                });
            });
            demand!(rig.load(HOLD) == HOLD_RELEASE, "a hold changed its flag's value");
            rig.store(HOLD, 0);
            rig.store(HOLD.turns(), 0);
        }
    });
}

pub(super) fn order(probe: &Probe) {
    on_rig(probe, |rig| {
        let second = rig.another_stream();
        rig.enqueue(&[rig.wait(GATE, plain(0))]);
        rig.enqueue_on(second.handle(), &[rig.signal(DONE, plain(1))]);
        rig.enqueue_on(0, &[rig.signal(DONE, plain(2))]);
        demand_held(rig, 1, "a batch overtook one on another stream");
        rig.store(GATE, 1);
        drop(second);
        rig.finish();
        demand!(rig.load(DONE) == 2, "`synchronize` returned before the last batch had run");
    });
}

pub(super) fn exchange(probe: &Probe) {
    const SLOT: usize = 1024;
    // The first fills the slots several times, and each starts where the one before it ended.
    const MESSAGES: [(usize, u8); 3] = [(20 * SLOT + 5, 3), (0, 0), (SLOT, 1)];
    on_both_queues(probe, |rig| {
        let (full, free) = (Word::flag(0), Word::flag(DEVICE_SLOTS));
        (0..DEVICE_SLOTS).for_each(|slot| rig.store(Word::flag(DEVICE_SLOTS + slot), 1));
        let (slots, full, free) = (rig.pinned_data().1, rig.address(full), rig.address(free));
        // The receives come first, so they would wait for ever for sends that were behind them.
        let mut transfers = Vec::new();
        for sends in [false, true] {
            for (stamp, (bytes, first)) in (1..).zip(MESSAGES) {
                let contents =
                    if sends { pattern::make(bytes + 1, bytes) } else { vec![0; bytes + 1] };
                let (buffer, bytes, slot_bytes) =
                    (rig.upload(&contents), bytes as u64, SLOT as u32);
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
        rig.run(&[DeviceOp::Exchange { transfers: transfers[..].into() }]);
        demand!(rig.load(Word::STOPPED_AT) == 0, "the queue stopped");
        for (receive, (bytes, _)) in transfers.iter().zip(MESSAGES) {
            let right = [pattern::make(bytes, bytes), vec![0]].concat();
            demand!(rig.read(receive.buffer, bytes + 1) == right, "{bytes} bytes arrived wrong");
        }
        for slot in 0..DEVICE_SLOTS {
            let flags = [slot, DEVICE_SLOTS + slot].map(|flag| rig.load(Word::flag(flag)));
            demand!(flags == [0, 1], "slot {slot} ends with `full` and `free` at {flags:?}");
        }
    });
}

pub(super) fn graph(probe: &Probe) {
    on_both_queues(probe, |rig| {
        let (stream, count) = (rig.stream.handle(), RArc::new(0));
        let retain = |rig: &mut Rig<'_>| {
            // SAFETY: the stream is the rig's own.
            call("retain", || unsafe { rig.queue.retain(stream, Keepsake(count.clone())) })
        };
        demand!(!retain(rig), "`retain` saw a capture where there was none");
        call("begin_capture", || rig.stream.begin_capture());
        demand!(retain(rig), "`retain` did not see a capture");
        rig.enqueue(&[DeviceOp::Advance { by: 1 }, rig.wait(GATE, counted(0))]);
        rig.enqueue(&[rig.signal(DONE, counted(10))]);
        let mut graph = Held::new(call("end_capture", || rig.stream.end_capture()));
        call("synchronize", || rig.stream.synchronize());
        demand!(rig.load(GATE.turns()) == 0, "captured work ran before it was launched");
        for launch in 1..=3 {
            rig.store(GATE, launch);
            // SAFETY: the stream, and all that the work uses, are the rig's own.
            call("launch", || unsafe { graph.launch(stream) });
            call("synchronize", || rig.stream.synchronize());
            let (done, right) = (rig.load(DONE), launch + 10);
            demand!(done == right, "launch {launch} signalled {done}, and not {right}");
        }
        demand!(RArc::strong_count(&count) > 1, "a graph that can still run let its keepsake go");
    });
}
