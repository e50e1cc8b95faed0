//! The rules for a `Device` whose queues run kernel plans. One queue plays both ends of a FIFO.

use std::{mem::offset_of, thread};

use oxccl_abi::{
    Action, DataType, DeviceFifo, DeviceOp, DeviceOperand, DeviceSlotFlags, HOLD_RELEASE,
    KernelOperand, KernelPlace, KernelPlan, KernelReport, KernelState, KernelStep, ReduceOp,
    StepOrder,
};

use super::{
    fixture::{self, DeviceFixture, PinnedWord},
    with_fixture,
};
use crate::{
    pattern,
    worker::{PollResult, SHORT_WAIT, TestContext, call, ensure},
};

const HOLD: PinnedWord = PinnedWord::flag(0);
const STARTED: PinnedWord = PinnedWord::flag(1);
const ENDED: PinnedWord = PinnedWord::flag(2);
/// The stall flag of each end.
const STALLS: [PinnedWord; 2] = [PinnedWord::flag(3), PinnedWord::flag(4)];

/// The positions of the two ends in the table of FIFOs.
const SENDER: usize = 0;
const RECEIVER: usize = 1;

const DEPTH: usize = 3;
/// More tiles than there are slices.
const SLOT_BYTES: usize = 72 << 10;
const SMALL_BYTES: usize = 6 << 10;

/// Runs `test` on a queue that holds its streams, if that runs kernel plans.
pub(super) fn with_kernel_plans(context: &TestContext, test: impl FnOnce(&mut DeviceFixture<'_>)) {
    with_fixture(context, |fixture| {
        if !fixture.queue.runs_kernel_plans() {
            return context
                .note("it runs no kernel plans, so its calls will be batches".to_owned());
        }
        let flag = fixture.address(HOLD);
        // SAFETY: the flag is in the fixture's pinned memory, and the queue has had no batch.
        let holds = call("hold_when_stopped", || unsafe { fixture.queue.hold_when_stopped(flag) });
        ensure!(holds, "it runs kernel plans, but cannot hold a stream");
        test(fixture);
    });
}

/// A collective of one time with no steps, whose state is at `state`.
fn empty(state: u64) -> KernelPlan<'static> {
    KernelPlan {
        state,
        fifos: 0,
        steps: [][..].into(),
        operands: [][..].into(),
        times: [0, 1],
        chunk_bytes: SLOT_BYTES as u64,
        is_exchange: false,
        data_type: DataType::U8,
        op: ReduceOp::SUM,
        divisor: 0,
        factor: [0; 8],
        factor_address: 0,
        advance: 0,
        started: KernelReport::default(),
        ended: KernelReport::default(),
    }
}

fn buffer(address: u64) -> KernelOperand {
    KernelOperand { address, fifo: 0, salt: 0, place: KernelPlace::Buffer, wide: false }
}

fn message(end: usize, address: u64) -> KernelOperand {
    KernelOperand { fifo: end as u32, salt: 2, place: KernelPlace::Fifo, ..buffer(address) }
}

fn copy(bytes: usize, stamp: u64) -> KernelStep {
    let (action, order) = (Action::COPY, StepOrder::AfterSlice);
    KernelStep { bytes: bytes as u64, stamp, lag: 0, sources: 1, targets: 1, action, order }
}

fn enqueue(fixture: &mut DeviceFixture<'_>, plan: KernelPlan<'_>) {
    let stream = fixture.stream.handle();
    // SAFETY: tests pass only this device's streams, and memory that outlives the work.
    call("run", || unsafe { fixture.queue.run(stream, [plan][..].into()) });
}

pub(super) fn new_state(fixture: &mut DeviceFixture<'_>) -> u64 {
    fixture.upload(&[0; size_of::<KernelState>()])
}

/// Runs a reduction or a scaling as a kernel plan, and waits for it.
pub(super) fn run_op(fixture: &mut DeviceFixture<'_>, state: u64, op: DeviceOp<'_>) {
    let operand = |it: &DeviceOperand| KernelOperand { wide: it.wide, ..buffer(it.address) };
    let (action, operands, count, plan) = match op {
        DeviceOp::Reduce { target, sources, count, data_type, op, divisor } => {
            let operands = sources.iter().chain([&target]).map(operand).collect();
            (Action::FINISH, operands, count, KernelPlan { data_type, op, divisor, ..empty(state) })
        }
        DeviceOp::Scale { target, source, count, data_type, factor } => {
            let plan = KernelPlan { data_type, factor, ..empty(state) };
            (Action::SCALE, vec![buffer(source), buffer(target)], count, plan)
        }
        _ => unreachable!("only arithmetic is compared"),
    };
    let bytes = count * plan.data_type.size().expect("the host has a kernel for the type");
    let steps = [KernelStep { action, sources: operands.len() as u8 - 1, ..copy(bytes, 0) }];
    let plan = KernelPlan { steps: steps[..].into(), operands: operands[..].into(), ..plan };
    enqueue(fixture, plan);
    fixture.finish();
}

/// A FIFO in device memory, with a table of its two ends.
struct Loopback {
    state: u64,
    fifos: u64,
    ends: [DeviceFifo; 2],
}

impl Loopback {
    /// A FIFO that has already passed `count` messages.
    fn new(fixture: &mut DeviceFixture<'_>, count: u64) -> Self {
        let mut free = [0_u64; DEPTH];
        (count.saturating_sub(DEPTH as u64)..count).for_each(|n| free[n as usize % DEPTH] = n + 1);
        let fifo = DeviceFifo {
            slots: fixture.upload(&vec![0; DEPTH * SLOT_BYTES]),
            small_slots: fixture.upload(&[0; DEPTH * 2 * SMALL_BYTES]),
            flags: fixture.upload(&[0; DEPTH * size_of::<DeviceSlotFlags>()]),
            free: fixture.upload(free.map(u64::to_ne_bytes).as_flattened()),
            stall: 0,
            depth: DEPTH as u32,
            slot_bytes: SLOT_BYTES as u32,
            small_bytes: SMALL_BYTES as u32,
            has_packets: 1,
            count,
            workspace: [0; _],
        };
        let ends = STALLS.map(|stall| DeviceFifo { stall: fixture.address(stall), ..fifo });
        // SAFETY: a `DeviceFifo` is plain numbers, with no padding.
        let bytes = unsafe { std::slice::from_raw_parts(ends.as_ptr().cast(), size_of_val(&ends)) };
        Self { state: new_state(fixture), fifos: fixture.upload(bytes), ends }
    }

    fn address(&self, end: usize) -> u64 {
        self.fifos + (end * size_of::<DeviceFifo>()) as u64
    }

    fn plan<'a>(&self, steps: &'a [KernelStep], operands: &'a [KernelOperand]) -> KernelPlan<'a> {
        let rounds = steps.iter().map(|step| step.bytes.div_ceil(SLOT_BYTES as u64));
        let times = [0, rounds.max().unwrap_or(0).max(1)];
        let (steps, operands) = (steps.into(), operands.into());
        KernelPlan { fifos: self.fifos, steps, operands, times, ..empty(self.state) }
    }
}

fn word(fixture: &DeviceFixture<'_>, address: u64) -> u64 {
    let bytes = fixture::read(&fixture.another_stream(), address, size_of::<u64>());
    u64::from_ne_bytes(bytes.try_into().expect("a word was read"))
}

pub(super) fn fifo(context: &TestContext) {
    const SIZES: [usize; 7] =
        [0, 1, 4099, SMALL_BYTES, SMALL_BYTES + 1, SLOT_BYTES, 2 * DEPTH * SLOT_BYTES + 5];
    with_kernel_plans(context, |fixture| {
        // The packets' flags wrap during the test.
        let mut count = (1 << 31) - 20;
        let fifo = Loopback::new(fixture, count);
        let modes = [(false, false), (false, true), (true, false), (true, true)];
        let cases = modes.into_iter().flat_map(|mode| SIZES.map(|bytes| (mode, bytes)));
        for (calls, ((is_exchange, is_in_place), bytes)) in (1..).zip(cases) {
            let skew = bytes % 3;
            let sent = pattern::make(bytes, calls as usize);
            let source = fixture.upload(&[&[0; 3][..skew], &sent, &[0]].concat()) + skew as u64;
            let target = fixture.upload(&vec![7; bytes + 1]);
            let send = [buffer(source), message(SENDER, if is_in_place { source } else { 0 })];
            let receive = [message(RECEIVER, 0), buffer(target)];
            // An exchange lists the receive first, so that running its steps in order deadlocks.
            let operands = if is_exchange { [receive, send] } else { [send, receive] };
            let report = |flag| KernelReport { address: fixture.address(flag), value: calls };
            let (started, ended) = (report(STARTED), report(ENDED));
            let steps = [copy(bytes, 99); 2];
            let plan = fifo.plan(&steps, operands.as_flattened());
            enqueue(fixture, KernelPlan { is_exchange, advance: 100, started, ended, ..plan });
            fixture.finish();

            let what =
                format!("{bytes} bytes, with exchange {is_exchange}, in place {is_in_place}");
            ensure!(
                fixture.read(target, bytes + 1) == [&sent[..], &[7]].concat(),
                "{what} arrived wrong"
            );
            let reports = [STARTED, ENDED].map(|flag| fixture.load(flag));
            ensure!(reports == [101 * calls, calls], "call {calls} reported {reports:?}");
            count +=
                if is_exchange { bytes / SLOT_BYTES + 1 } else { plan.times[1] as usize } as u64;
            for end in [SENDER, RECEIVER] {
                let found = word(fixture, fifo.address(end) + offset_of!(DeviceFifo, count) as u64);
                ensure!(found == count, "after {what}, a FIFO's count is {found}, not {count}");
            }
        }
        old_packets_are_cleared(fixture);
    });
}

fn old_packets_are_cleared(fixture: &mut DeviceFixture<'_>) {
    let fifo = Loopback::new(fixture, (1 << 30) - DEPTH as u64);
    let small_slots = fifo.ends[RECEIVER].small_slots;
    fixture.write(small_slots, &[0x7f; DEPTH * 2 * SMALL_BYTES]);
    let operands = [buffer(0), message(SENDER, 0), message(RECEIVER, 0), buffer(0)];
    (0..DEPTH).for_each(|_| enqueue(fixture, fifo.plan(&[copy(0, 1); 2], &operands)));
    fixture.finish();
    let left = fixture.read(small_slots, DEPTH * 2 * SMALL_BYTES);
    ensure!(left.iter().all(|&byte| byte == 0), "the receiver left old packets in its small slots");
}

/// Asserts that the stream is held, and then releases it.
fn ensure_held(context: &TestContext, fixture: &DeviceFixture<'_>, cause: &str) {
    fixture.await_word(
        HOLD.turns(),
        1,
        &format!("after {cause}, it did not wait at its hold flag"),
    );
    let stream = &*fixture.stream;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| stream.synchronize());
        thread::sleep(SHORT_WAIT / 4);
        ensure!(!waiter.is_finished(), "after {cause}, it let its stream go on");
        fixture.store(HOLD, HOLD_RELEASE);
        context.poll_until("a release did not end the hold", || {
            PollResult::done_if(waiter.is_finished())
        });
    });
    [HOLD, HOLD.turns()].into_iter().for_each(|word| fixture.store(word, 0));
}

pub(super) fn stop(context: &TestContext) {
    with_kernel_plans(context, |fixture| {
        let source = fixture.upload(&[1; SLOT_BYTES]);
        let target = fixture.upload(&[0; SLOT_BYTES]);
        let ensure_untouched = |fixture: &DeviceFixture<'_>, cause| {
            ensure!(fixture.read(target, SLOT_BYTES) == [0; SLOT_BYTES], "work ran after {cause}");
        };
        let send_in_place = [buffer(source), message(SENDER, source)];
        let receive = [message(RECEIVER, 0), buffer(target)];
        let both = [send_in_place, receive];

        // A wrong stamp stops the queue at its FIFO, and a later kernel plan does nothing.
        let fifo = Loopback::new(fixture, 0);
        enqueue(fixture, fifo.plan(&[copy(8, 1), copy(8, 3)], both.as_flattened()));
        ensure_held(context, fixture, "a wrong stamp");
        let stopped_at = fixture.load(PinnedWord::STOPPED_AT);
        ensure!(stopped_at == fifo.address(RECEIVER), "`stopped_at` is not the FIFO's address");
        enqueue(fixture, fifo.plan(&[copy(8, 0)], &[buffer(source), buffer(target)]));
        ensure_held(context, fixture, "an earlier stop");
        ensure_untouched(fixture, "a wrong stamp");

        // A receiver passes nothing on from a sender that has withdrawn its buffer.
        let withdrawn = |fifo: &Loopback| {
            fifo.ends[SENDER].flags + offset_of!(DeviceSlotFlags, withdrawn) as u64
        };
        let fifo = Loopback::new(fixture, 0);
        fixture.write(withdrawn(&fifo), &[1]);
        let scratch = buffer(fixture.upload(&[0; SLOT_BYTES]));
        let operands = [send_in_place, [receive[0], scratch], [scratch, buffer(target)]];
        enqueue(fixture, fifo.plan(&[copy(SLOT_BYTES, 1); 3], operands.as_flattened()));
        ensure_held(context, fixture, "a withdrawal");
        ensure_untouched(fixture, "a withdrawal");

        // A send in place waits for its reader, says so, and withdraws its buffer at an abort.
        let fifo = Loopback::new(fixture, 0);
        fixture.store(PinnedWord::STOPPED_AT, 0);
        enqueue(fixture, fifo.plan(&[copy(SLOT_BYTES, 1)], &send_in_place));
        fixture.await_word(STALLS[SENDER], 1, "a long wait for a reader was not reported");
        ensure!(word(fixture, withdrawn(&fifo)) == 0, "a waiting sender withdrew its buffer");
        fixture.store(PinnedWord::ABORT, 1);
        ensure_held(context, fixture, "an abort");
        ensure!(fixture.load(PinnedWord::STOPPED_AT) != 0, "an abort left `stopped_at` at 0");
        ensure!(word(fixture, withdrawn(&fifo)) != 0, "a sender that stopped did not withdraw");
    });
}
