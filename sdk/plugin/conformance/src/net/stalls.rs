//! The rules for a `Net` whose peer is idle, slow or gone.

use std::{os::fd::BorrowedFd, thread, time::Duration};

use oxccl_abi::{NET_QUEUE, NetWake};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{flow::TrafficSpec, frame, link::TestNet, mixed, on_link, timed::ConnectionState};
use crate::worker::{
    PollResult, SHORT_WAIT, TestContext, Watched, attempt, call, ensure, ensure_nonblocking,
};

/// More bytes than any network and its buffers can hold.
const FLOOD: usize = 256 << 20;

pub(super) fn blocking(context: &TestContext) {
    let network = TestNet::start(context);
    let mut link = network.link();
    let flood = TrafficSpec::new(&[context.options.largest], 1, 1);
    if context.side == 1 {
        // This side makes no call until the other has made all of its own.
        let (_listener, address) = network.listen(0);
        context.send_to_peer(&address);
        context.barrier();
        link.begin(flood, false);
        link.begin(mixed(context, 1, 2), true);
    } else {
        let address: Vec<u8> = context.receive_from_peer();
        let mut unanswered =
            Watched::new(call("connect", || network.net.connect(0, address[..].into())));
        ensure_nonblocking("ready", || _ = call("ready", || unanswered.ready()));
        drop(unanswered);
        let (mut listener, _) = network.listen(0);
        ensure_nonblocking("accept", || {
            let unexpected = call("accept", || listener.accept());
            ensure!(unexpected.is_none(), "`accept` returned a connection that nobody made");
        });
        link.begin(mixed(context, 1, 2), false);
        ensure_nonblocking("poll_receive", || _ = link.step());
        link.begin(flood, true);
        ensure_nonblocking("poll_send", || _ = link.step());
        context.barrier();
    }
    link.finish();
    context.barrier();
}

pub(super) fn back_pressure(context: &TestContext) {
    on_link(context, |link| {
        let mut traffic = TrafficSpec::new(&[frame(context)], FLOOD / frame(context), 1);
        if context.side == 1 {
            traffic.count = context.receive_from_peer();
            link.begin(traffic, false);
        } else {
            link.begin(traffic, true);
            let is_all_sent = context.poll_within(SHORT_WAIT, || match link.step() {
                _ if link.flow(true).is_finished() => PollResult::Done,
                true => PollResult::Progressed,
                false => PollResult::Idle,
            });
            ensure!(!is_all_sent, "{} MiB of sends completed with no receive posted", FLOOD >> 20);
            let flow = link.flow(true);
            flow.traffic.count = flow.posted;
            context.send_to_peer(&flow.posted);
        }
        link.finish();
    });
}

pub(super) fn wake(context: &TestContext) {
    on_link(context, |link| {
        // Side 0 sleeps whenever it can, and side 1 starts late so that side 0 has to sleep.
        for (sends, size) in [(false, 8), (false, frame(context)), (true, frame(context))] {
            let count = if sends { NET_QUEUE } else { 1 };
            link.begin(TrafficSpec::new(&[size], count, size), sends == (context.side == 0));
            context.barrier();
            if context.side == 1 {
                thread::sleep(SHORT_WAIT / 4);
                link.finish();
                continue;
            }
            context.poll_until("no message completed", || {
                let poll = link.poll();
                if let PollResult::Idle = poll {
                    sleep(&mut link.connection(sends), sends, context.options.patience * 5 / 4);
                }
                poll
            });
        }
    });
}

/// Sleeps as the runtime would, until the sends or the receives can progress or a timer is due.
fn sleep(state: &mut ConnectionState, sends: bool, patience: Duration) {
    let timer = state.run_timers().filter(|&next| next < patience);
    let wake = call("wake", || state.connection.wake(sends)).into_option();
    let Some(NetWake { descriptor, writable }) = wake.filter(|_| !state.wants_poll) else { return };
    ensure!(descriptor >= 0, "its descriptor is {descriptor}");
    // SAFETY: the descriptor is only polled, and a closed descriptor just reports `NVAL`.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let mut polled =
        [PollFd::new(&borrowed, if writable { PollFlags::OUT } else { PollFlags::IN })];
    let woken = poll(&mut polled, Timespec::try_from(timer.unwrap_or(patience)).ok().as_ref());
    let awaited = if sends { "send" } else { "receive" };
    let is_woken = woken != Ok(0) || timer.is_some();
    ensure!(is_woken, "its descriptor showed nothing of a {awaited} for {patience:?}");
    let is_open = !polled[0].revents().contains(PollFlags::NVAL);
    ensure!(is_open, "its descriptor, {descriptor}, is not open");
}

pub(super) fn timers(context: &TestContext) {
    on_link(context, |link| {
        link.each_way(&mixed(context, 4, 1));
        context.barrier();
        let mut has_timers = false;
        for sends in [true, false] {
            let mut state = link.connection(sends);
            ensure_nonblocking("run_timers", || has_timers |= state.run_timers().is_some());
            context.poll_until("an idle connection asked to be polled at once", || {
                PollResult::done_if(state.run_timers() != Some(Duration::ZERO))
            });
        }
        if !has_timers {
            if context.side == 0 {
                context.note("it has none");
            }
            return;
        }
        // Its timers run meanwhile, and must leave the connection usable.
        thread::sleep(SHORT_WAIT);
        link.each_way(&mixed(context, 4, 2));
    });
}

pub(super) fn close(context: &TestContext) {
    let network = TestNet::start(context);
    let mut link = network.link();
    link.begin(mixed(context, 8, 1), context.side == 1);
    if context.side == 1 {
        context.barrier();
        // The peer has dropped its connection, so an error is acceptable.
        context.poll_within(SHORT_WAIT, || PollResult::done_if(link.try_step().is_err()));
        return context.barrier();
    }
    link.step();
    let mut flow = link.close().expect("nothing was sent for it");
    context.barrier();
    context.barrier();
    thread::sleep(SHORT_WAIT);
    ensure!(flow.is_blank(), "a message was written to a buffer after the drop");
}

pub(super) fn dead_peer(context: &TestContext) {
    let network = TestNet::start(context);
    let mut sender = network.link();
    let mut receiver = network.link();
    let (_listener, address) = network.listen(0);
    let address = context.exchange_with_peer(&address);
    context.kill_second();

    // The runtime detects a death by other means, so the plugin need not notice it.
    let mut noticed = Vec::new();
    receiver.begin(mixed(context, 1, 1), false);
    sender.begin(TrafficSpec::new(&[frame(context)], 4 * NET_QUEUE, 1), true);
    for (link, name) in [(&mut sender, "a send"), (&mut receiver, "a receive")] {
        let poll = || link.try_step().map_or(PollResult::Done, |_| PollResult::Idle);
        noticed.extend(context.poll_within(SHORT_WAIT, poll).then_some(name));
    }
    let connect_fails = || {
        let connection = attempt("connect", || network.net.connect(0, address[..].into()));
        let Ok(mut connection) = connection.map(Watched::new) else { return true };
        let mut is_refused = false;
        context.poll_within(SHORT_WAIT, || {
            let ready = attempt("ready", || connection.ready());
            is_refused = ready.is_err();
            PollResult::done_if(ready != Ok(false))
        });
        is_refused
    };
    noticed.extend(connect_fails().then_some("a new connection"));
    drop((sender, receiver, network.listen(0)));
    match noticed.join(", ") {
        names if names.is_empty() => context.note("no call noticed it soon"),
        names => context.note(format!("noticed by {names}")),
    }
}
