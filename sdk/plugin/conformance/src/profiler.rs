//! The rules for a `Profiler`.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

use oxccl_abi::{
    CallInfo, Collective, CommProfilerBox, DataType, Event, EventMask, PluginBox, ProfilerBox,
    Protocol, ReduceOp, StepKind, TransferInfo,
};

use crate::{
    communicator::TestCommunicator,
    leaks,
    rule::Rule,
    worker::{TestContext, Watched, attempt, call, ensure, fail, watched},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single("profiler.start", start, "it starts, and opens for any communicator").basic(),
    Rule::single("profiler.events", events, "it takes its events in any order that can occur"),
    Rule::single("profiler.threads", threads, "communicators run at once, and change threads"),
    Rule::single("profiler.blocking", blocking, "no event waits"),
    Rule::single("profiler.leaks", leaks, "a dropped communicator leaves nothing behind"),
];

static TRANSFERS: [TransferInfo; 2] = [
    TransferInfo { sends: true, data_type: DataType::U8, peer: 0, tag: 0, bytes: 0 },
    TransferInfo { sends: false, data_type: DataType::BF16, peer: 0, tag: 7, bytes: 1 << 33 },
];

/// The events of a communicator's round `turn`, in which everything that may overlap does.
fn round(turn: u64) -> [Event<'static>; 23] {
    let collective = Collective::ALL[turn as usize % Collective::ALL.len()];
    let count = [0, 1, 1 << 20][turn as usize % 3];
    let call = CallInfo {
        collective,
        data_type: DataType::F32,
        op: ReduceOp::SUM,
        protocol: Protocol::SIMPLE,
        root: 0,
        count,
        bytes: count * size_of::<f32>(),
        algorithm: ["ring", "third-party"][turn as usize % 2].into(),
    };
    let number = turn + 1;
    let [send, receive] = [1, 2].map(|offset| 2 * turn + offset);
    let [eager, group, captured] = [1, 2, 3].map(|offset| 3 * turn + offset);
    let step = |step, round, kind, peers: &'static [usize]| Event::StepBegan {
        step,
        round,
        kind,
        count,
        peers: peers.into(),
    };
    let enqueued = |id, is_captured, call: Option<_>, transfers: &'static [_]| {
        Event::DeviceEnqueued { id, is_captured, call: call.into(), transfers: transfers.into() }
    };
    [
        Event::TransferBegan { id: send, transfer: TRANSFERS[0] },
        Event::CallBegan { number, call },
        step(1, 0, StepKind::SEND, &[0]),
        step(0, 0, StepKind::COPY, &[]),
        Event::TransferBegan { id: receive, transfer: TRANSFERS[1] },
        step(1, 1, StepKind::SEND, &[0]),
        Event::StepEnded { step: 0, round: 0 },
        Event::TransferEnded { id: receive },
        Event::StepEnded { step: 1, round: 0 },
        step(2, 0, StepKind::REDUCE, &[0]),
        Event::StepEnded { step: 2, round: 0 },
        Event::StepEnded { step: 1, round: 1 },
        Event::CallEnded { number },
        Event::TransferEnded { id: send },
        enqueued(eager, false, Some(call), &[]),
        enqueued(group, false, None, &TRANSFERS),
        Event::DeviceBegan { id: eager },
        enqueued(captured, true, Some(call), &[]),
        Event::DeviceEnded { id: eager },
        Event::DeviceBegan { id: group },
        Event::DeviceEnded { id: group },
        Event::DeviceReplayed { id: captured },
        Event::DeviceReplayed { id: captured },
    ]
}

/// A profiler that has been opened for one rank of a communicator.
struct Opened {
    profiler: Watched<CommProfilerBox>,
    mask: EventMask,
    time: u64,
}

impl Opened {
    fn new(profiler: &ProfilerBox, communicator: &TestCommunicator, rank: usize) -> Self {
        let profiler = Watched::new(call("open", || profiler.open(&communicator.info(rank))));
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Self { mask: watched("mask", || profiler.mask()), profiler, time }
    }

    /// Gives it those of `events` that it wants.
    fn give(&mut self, events: &[Event<'_>]) {
        for (index, event) in events.iter().enumerate() {
            // Consecutive events often have the same time.
            self.time += 1000 * (index as u64 % 2);
            if event.mask().intersects(self.mask) {
                let result = attempt("on_event", || self.profiler.on_event(self.time, event));
                result.unwrap_or_else(|why| fail(format!("{why}, on {event:?}")));
            }
        }
    }
}

fn whole_job() -> TestCommunicator {
    TestCommunicator::all().next().expect("there are several")
}

fn start(context: &TestContext) {
    let profiler = context.start(PluginBox::profiler);
    let open = |communicator| Opened::new(&profiler, &communicator, 0);
    let opened = Vec::from_iter(TestCommunicator::all().map(open));
    let kinds = [
        (EventMask::CALLS, "calls"),
        (EventMask::STEPS, "steps"),
        (EventMask::TRANSFERS, "transfers"),
        (EventMask::DEVICE, "device work"),
    ];
    let wanted = kinds.iter().filter(|kind| opened.iter().any(|it| it.mask.intersects(kind.0)));
    match Vec::from_iter(wanted.map(|kind| kind.1)).join(", ") {
        names if names.is_empty() => context.note("it wants no events"),
        names => context.note(names),
    }
}

fn events(context: &TestContext) {
    let profiler = context.start(PluginBox::profiler);
    for communicator in TestCommunicator::all() {
        let mut opened = Opened::new(&profiler, &communicator, communicator.size() - 1);
        (0..3 * Collective::ALL.len() as u64).for_each(|turn| opened.give(&round(turn)));
    }
    // A communicator may fail, or be dropped, after any event.
    let events = round(0);
    for (cut, fails) in (0..events.len()).flat_map(|cut| [(cut, true), (cut, false)]) {
        let mut opened = Opened::new(&profiler, &whole_job(), 0);
        opened.give(&events[..cut]);
        if fails {
            opened.give(&[Event::Failed { text: "rank 1 exited".into() }]);
        }
    }
}

fn threads(context: &TestContext) {
    let profiler = &*context.start(PluginBox::profiler);
    let run_rank = |rank| {
        let mut opened = Opened::new(profiler, &whole_job(), rank);
        (0..100).for_each(|turn| opened.give(&round(turn)));
        opened.give(&round(100)[..4]);
        opened
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|rank| scope.spawn(move || run_rank(rank)));
        for thread in threads {
            thread.join().expect("tests do not panic").give(&round(100)[4..]);
        }
    });
}

fn blocking(context: &TestContext) {
    let profiler = context.start(PluginBox::profiler);
    let mut opened = Opened::new(&profiler, &whole_job(), 0);
    // Only the fastest of many tries counts, so a busy machine does not cause a failure.
    let mut fastest = round(0).map(|_| Duration::MAX);
    for turn in 0..50 {
        for (event, fastest) in round(turn).into_iter().zip(&mut fastest) {
            let start = Instant::now();
            opened.give(&[event]);
            *fastest = start.elapsed().min(*fastest);
        }
    }
    for (event, took) in round(0).into_iter().zip(fastest) {
        ensure!(took < Duration::from_millis(1), "it always takes {took:.1?} or more on {event:?}");
    }
}

fn leaks(context: &TestContext) {
    let profiler = context.start(PluginBox::profiler);
    leaks::ensure_no_leak(context, || {
        let mut opened = Opened::new(&profiler, &whole_job(), 0);
        (0..10).for_each(|turn| opened.give(&round(turn)));
    });
}
