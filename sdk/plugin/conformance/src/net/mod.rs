//! The rules for a `Net`.

mod address;
mod flow;
mod link;
mod speed;
mod stalls;
mod timed;

use std::thread;

use oxccl_abi::{MemoryKind, NET_QUEUE};

use self::{
    flow::TrafficSpec,
    link::{TestLink, TestNet},
};
use crate::{
    leaks,
    rule::Rule,
    worker::{PollResult, TestContext, call, ensure},
};

pub(crate) const RULES: &[Rule] = &[
    Rule::single("net.start", start, "it starts, with named adapters for host memory").basic(),
    Rule::paired("net.connect", connect, "every adapter connects and carries messages").basic(),
    Rule::paired("net.address", address::check, "it binds and announces the rank's own address"),
    Rule::paired("net.order", order, "messages arrive whole and in order"),
    Rule::paired("net.empty", empty, "an empty message is a message"),
    Rule::paired("net.huge", huge, "a huge message arrives"),
    Rule::paired("net.long-run", long_run, "a connection outlasts a 16-bit counter"),
    Rule::paired("net.duplex", duplex, "both sides can send at once"),
    Rule::paired("net.many", many, "many connections work, each on its own"),
    Rule::paired("net.threads", threads, "threads share the network and pass connections on"),
    Rule::paired("net.blocking", stalls::blocking, "no call waits for the peer"),
    Rule::paired("net.back-pressure", stalls::back_pressure, "sends wait for a slow receiver"),
    Rule::paired("net.wake", stalls::wake, "a rank that sleeps is woken when it should poll"),
    Rule::paired("net.timers", stalls::timers, "an idle connection's timers let a rank sleep"),
    Rule::paired("net.close", stalls::close, "a dropped connection touches no buffer"),
    Rule::paired("net.dead-peer", stalls::dead_peer, "a peer's death does no harm"),
    Rule::paired("net.leaks", leaks, "a dropped connection leaves nothing behind"),
    Rule::paired("net.speed", speed::measure, "it carries a steady load"),
];

/// Messages of the sizes at which transports often change protocol.
fn mixed(context: &TestContext, count: usize, seed: usize) -> TrafficSpec {
    let sizes = [1, 4096, 33, 70_001, 8, 4129, 128, 2, 16_384, 1000, 96];
    TrafficSpec::new(&sizes.map(|size| context.options.largest.min(size)), count, seed)
}

/// Bytes in the largest message that the runtime itself sends.
fn frame(context: &TestContext) -> usize {
    context.options.largest.min(256 << 10)
}

fn start(context: &TestContext) {
    let network = TestNet::start(context);
    let devices = call("devices", || network.net.devices());
    ensure!(!devices.is_empty(), "it has no adapters");
    for (index, device) in devices.iter().enumerate() {
        ensure!(!device.name.is_empty(), "adapter {index} has no name");
        let takes_host = device.memory.contains(&MemoryKind::HOST);
        ensure!(takes_host, "{} does not take host memory", device.name);
    }
    context.note(Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", "));
}

/// Runs `test` on a link, which neither side drops until both have finished.
fn on_link(context: &TestContext, test: impl FnOnce(&mut TestLink<'_>)) {
    let network = TestNet::start(context);
    let mut link = network.link();
    test(&mut link);
    context.barrier();
}

fn connect(context: &TestContext) {
    let network = TestNet::start(context);
    for device in 0..call("devices", || network.net.devices()).len() {
        let mut link = network.join(network.arrange(device));
        link.each_way(&TrafficSpec::new(&[100], 1, device));
        context.barrier();
    }
}

fn order(context: &TestContext) {
    on_link(context, |link| link.each_way(&mixed(context, 6 * NET_QUEUE, 1)));
}

fn empty(context: &TestContext) {
    on_link(context, |link| {
        link.each_way(&TrafficSpec::new(&[0], 1, 1));
        link.each_way(&TrafficSpec::new(&[0, 0, 5, 0, 300], 2 * NET_QUEUE, 2));
    });
}

fn huge(context: &TestContext) {
    on_link(context, |link| link.each_way(&TrafficSpec::new(&[context.options.largest], 1, 1)));
}

fn long_run(context: &TestContext) {
    // Keep the queue full well past 2^16 messages, so that a window of numbers spans the wrap.
    let traffic = TrafficSpec::new(&[8, 24, 5], (1 << 16) + 4096, 1);
    on_link(context, |link| link.each_way(&traffic));
}

fn duplex(context: &TestContext) {
    on_link(context, |link| {
        let from = |side: usize| TrafficSpec::new(&[frame(context), 40], NET_QUEUE + 2, side * 100);
        link.begin(from(context.side), true);
        link.begin(from(1 - context.side), false);
        link.finish();
    });
}

fn many(context: &TestContext) {
    let network = TestNet::start(context);
    let each = 1 + usize::from(network.properties.one_way);
    let arranged: Vec<_> =
        (0..context.options.connections / each).map(|_| network.arrange(0)).collect();
    let mut links: Vec<_> = arranged.into_iter().map(|ends| network.join(ends)).collect();
    for (index, link) in links.iter_mut().enumerate() {
        link.begin(mixed(context, 4, index * 4), context.side == 1);
    }
    // Receive in reverse order: an unread connection must not block the others.
    if context.side == 0 {
        links.iter_mut().rev().for_each(TestLink::finish);
    }
    let poll = || links.iter_mut().map(TestLink::poll).fold(PollResult::Done, PollResult::and);
    context.poll_until("no message completed", poll);
    context.barrier();
}

fn threads(context: &TestContext) {
    let network = &TestNet::start(context);
    let arranged: Vec<_> = (0..4).map(|_| network.arrange(0)).collect();
    let mut links: Vec<TestLink<'_>> = thread::scope(|scope| {
        let work = |(index, ends)| {
            scope.spawn(move || {
                let mut link = network.join(ends);
                link.each_way(&mixed(context, NET_QUEUE, index * 100));
                link
            })
        };
        let threads: Vec<_> = arranged.into_iter().enumerate().map(work).collect();
        threads.into_iter().map(|thread| thread.join().expect("tests do not panic")).collect()
    });
    links.iter_mut().for_each(|link| link.each_way(&mixed(context, 4, 1000)));
    context.barrier();
}

fn leaks(context: &TestContext) {
    let network = TestNet::start(context);
    leaks::ensure_no_leak(context, || {
        drop(network.listen(0));
        let mut link = network.link();
        link.each_way(&TrafficSpec::new(&[3000], 4, 1));
        // Leave a receive and its registration outstanding when the connection is dropped.
        link.begin(TrafficSpec::new(&[3000], 4, 1), false);
        link.step();
        context.barrier();
    });
}
