//! The protocol, over a simulated fabric.

mod fabric;

use std::{cell::RefCell, collections::VecDeque, rc::Rc};

use oxccl_sdk::{MemoryKind, NET_QUEUE, NetBuffer};
use proptest::{collection::vec, prelude::*};

use self::fabric::{SimAdapter, SimFabric};
use super::*;
use crate::queues::{Access, MemoryRange, QpLimits};

const LIMITS: QpLimits = QpLimits { qps: 1, depth: 64, inline: 220, largest: 1 << 30 };

/// A channel and its posted buffers, each with the bytes that it should end up holding.
struct TestEnd {
    channel: RdmaChannel<SimAdapter>,
    sends: VecDeque<(Vec<u8>, u64)>,
    receives: VecDeque<(Vec<u8>, NetBuffer, Vec<u8>)>,
}

fn message(number: usize, size: usize) -> Vec<u8> {
    let mut bytes =
        Vec::from_iter((0..251).map(|index| (index + number) as u8)).repeat(size / 251 + 1);
    bytes.truncate(size);
    bytes
}

impl TestEnd {
    fn register(&mut self, bytes: &mut [u8], kind: MemoryKind) -> NetBuffer {
        let buffer = NetBuffer { address: bytes.as_mut_ptr(), size: bytes.len(), kind, key: 0 };
        NetBuffer { key: self.channel.registrations.insert(MemoryRange::of(buffer)), ..buffer }
    }

    fn send(&mut self, mut bytes: Vec<u8>, kind: MemoryKind) -> Result<()> {
        let buffer = self.register(&mut bytes, kind);
        self.sends.push_back((bytes, buffer.key));
        // SAFETY: the bytes are kept until the send completes.
        unsafe { self.channel.post_send(buffer) }
    }

    fn receive(&mut self, expected: Vec<u8>, room: usize, kind: MemoryKind) {
        let mut bytes = vec![0; room];
        let buffer = self.register(&mut bytes, kind);
        self.receives.push_back((bytes, buffer, expected));
        // SAFETY: the bytes are kept until the receive completes.
        unsafe { self.channel.post_receive(buffer) }.unwrap();
    }

    /// Overwrites a send buffer as soon as its send completes.
    fn poll_send(&mut self) -> Result<()> {
        if self.channel.poll_send()? {
            let (mut bytes, key) = self.sends.pop_front().unwrap();
            bytes.fill(0xee);
            self.channel.registrations.remove(key)?;
        }
        Ok(())
    }

    fn poll_receive(&mut self) -> Result<()> {
        if let Some(size) = self.channel.poll_receive()? {
            let (bytes, buffer, expected) = self.receives.pop_front().unwrap();
            assert!(bytes[..size] == expected && bytes[size..].iter().all(|&byte| byte == 0));
            self.channel.registrations.remove(buffer.key)?;
        }
        Ok(())
    }
}

struct Pair {
    fabric: Rc<RefCell<SimFabric>>,
    ends: [TestEnd; 2],
}

impl Pair {
    fn new(limits: QpLimits) -> Self {
        let fabric = SimFabric::new(limits);
        let mut ends = [0, 1].map(|side| TestEnd {
            channel: RdmaChannel::new(SimAdapter(fabric.clone(), side)).unwrap(),
            sends: VecDeque::new(),
            receives: VecDeque::new(),
        });
        ends[0].channel.greet().unwrap();
        assert!(ends.iter_mut().all(|end| !end.channel.is_open().unwrap()));
        fabric.borrow_mut().settle();
        assert!(ends.iter_mut().all(|end| end.channel.is_open().unwrap()));
        Self { fabric, ends }
    }

    fn turn(&mut self) -> Result<()> {
        self.fabric.borrow_mut().settle();
        self.ends.iter_mut().try_for_each(|end| end.poll_send().and_then(|()| end.poll_receive()))
    }

    fn is_idle(&self) -> bool {
        self.ends.iter().all(|end| end.sends.is_empty() && end.receives.is_empty())
    }

    fn finish(&mut self) -> Result<()> {
        (0..100).try_for_each(|_| self.turn())?;
        assert!(self.is_idle());
        Ok(())
    }

    fn transfer(&mut self, size: usize, room: usize) -> Result<()> {
        self.ends[0].send(message(0, size), MemoryKind::HOST)?;
        self.ends[1].receive(message(0, size), room, MemoryKind::HOST);
        self.finish()
    }
}

/// A message's size, the spare room in its receive, and the kind of memory at either end.
type TestMessage = (usize, usize, [MemoryKind; 2]);

fn messages() -> impl Strategy<Value = Vec<TestMessage>> {
    let size = prop_oneof![4 => 0..300usize, 2 => SMALL - 2..SMALL + 3, 1 => SMALL..70_000];
    let kind = prop_oneof![4 => Just(MemoryKind::HOST), 1 => Just(MemoryKind::DEVICE)];
    vec((size, prop_oneof![Just(0), Just(SMALL)], [kind.clone(), kind]), 0..120)
}

fn limits() -> impl Strategy<Value = QpLimits> {
    let choices = (1..4usize, prop_oneof![4..9u64, Just(64)], 0..2usize, SMALL..40_000);
    choices.prop_map(|(qps, depth, n, largest)| QpLimits { qps, depth, inline: 220 * n, largest })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    /// Each burst repeats one action, so that one end runs as far ahead of the other as it can.
    #[test]
    fn messages_cross_whole_and_in_order_whoever_runs_ahead(
        limits in limits(),
        messages in [messages(), messages()],
        bursts in vec((0..2usize, 0..8usize, 1..40usize), 0..300),
    ) {
        let mut pair = Pair::new(limits);
        let mut sent = [0; 2];
        let mut awaited = [0; 2];
        let all = messages.each_ref().map(Vec::len);
        let is_finished =
            |pair: &Pair, sent, awaited| pair.is_idle() && sent == all && awaited == [all[1], all[0]];
        let fair = (0..1000).flat_map(|_| (0..16).map(|act| (act % 2, act / 2, 2)));
        for (side, act, times) in bursts.into_iter().chain(fair) {
            let end = &mut pair.ends[side];
            for _ in 0..times {
                match (act, messages[side].get(sent[side]), messages[1 - side].get(awaited[side])) {
                    (0, Some(&(size, _, kinds)), _) if end.sends.len() < NET_QUEUE => {
                        end.send(message(sent[side], size), kinds[0]).unwrap();
                        sent[side] += 1;
                    }
                    (1, _, Some(&(size, spare, kinds))) if end.receives.len() < NET_QUEUE => {
                        end.receive(message(awaited[side], size), size + spare, kinds[1]);
                        awaited[side] += 1;
                    }
                    (2, ..) => end.poll_send().unwrap(),
                    (3, ..) => end.poll_receive().unwrap(),
                    (4.., ..) => drop(pair.fabric.borrow_mut().step(side, act - 4)),
                    _ => {}
                }
            }
            if is_finished(&pair, sent, awaited) {
                break;
            }
        }
        assert!(is_finished(&pair, sent, awaited), "the channel is stuck");
    }
}

#[test]
fn a_sender_stops_at_its_credits_and_seldom_signals() {
    let mut pair = Pair::new(LIMITS);
    for number in 0..NET_QUEUE {
        pair.ends[0].send(message(number, 8), MemoryKind::HOST).unwrap();
    }
    (0..100).try_for_each(|_| pair.turn()).unwrap();
    assert_eq!(pair.ends[0].sends.len(), NET_QUEUE - usize::from(SMALL_CREDITS));
    for number in 0..NET_QUEUE {
        pair.ends[1].receive(message(number, 8), 8, MemoryKind::HOST);
    }
    pair.finish().unwrap();
    let posted = &pair.fabric.borrow().sides[0].posted[1..];
    assert!(posted.iter().all(|work| matches!(work.opcode, Opcode::Send { inline: true, .. })));
    assert_eq!(posted.iter().filter(|work| work.signals).count(), 2);
}

#[test]
fn peers_may_write_only_large_receives_and_only_while_they_are_registered() {
    let mut pair = Pair::new(QpLimits { qps: 2, ..LIMITS });
    for size in [SMALL, 65_536] {
        pair.ends[0].send(message(0, size), MemoryKind::HOST).unwrap();
        pair.ends[1].receive(message(0, size), size, MemoryKind::HOST);
    }
    let pinned = |pair: &Pair| pair.fabric.borrow().sides.each_ref().map(|side| side.pinned());
    assert_eq!(pinned(&pair), [[Access::Local, Access::Source], [Access::Local, Access::Target]]);
    pair.finish().unwrap();
    assert_eq!(pinned(&pair), [[Access::Local]; 2]);
    assert!(pair.fabric.borrow().sides[0].qps.iter().all(|qp| qp.written == 32_768));
}

#[test]
fn a_message_larger_than_its_receive_is_an_error() {
    for (size, room) in [(9, 8), (20_000, 10_000)] {
        let error = Pair::new(LIMITS).transfer(size, room).unwrap_err().to_string();
        assert!(error.contains(&format!("{size} bytes is larger than its receive")), "{error}");
    }
}

#[test]
fn a_flush_of_device_memory_ends_after_a_read_of_it() {
    let mut pair = Pair::new(LIMITS);
    let mut bytes = [0; 8];
    let [host, device] =
        [MemoryKind::HOST, MemoryKind::DEVICE].map(|kind| pair.ends[1].register(&mut bytes, kind));
    let channel = &mut pair.ends[1].channel;
    assert_eq!(channel.flush(host), Ok(true));
    for reads in 1..=2 {
        assert_eq!([channel.flush(device), channel.flush(device)], [Ok(false), Ok(false)]);
        pair.fabric.borrow_mut().settle();
        assert_eq!(channel.flush(device), Ok(true));
        assert_eq!(pair.fabric.borrow().sides[1].posted.len(), reads);
    }
}

#[test]
fn what_was_sent_before_closing_is_received_before_the_error() {
    let mut pair = Pair::new(LIMITS);
    pair.ends[0].send(message(0, 8), MemoryKind::HOST).unwrap();
    pair.ends[0].channel.close(Duration::ZERO).unwrap();
    pair.fabric.borrow_mut().settle();
    let end = &mut pair.ends[1];
    (0..2).for_each(|_| end.receive(message(0, 8), 8, MemoryKind::HOST));
    assert_eq!(end.poll_receive(), Ok(()));
    assert_eq!(end.poll_receive(), Err(Error::new("the peer closed the connection")));
    assert_eq!(end.receives.len(), 1);
}

#[test]
fn a_silent_peer_gets_one_probe_and_its_failure_is_reported_before_flushed_work() {
    let mut pair = Pair::new(LIMITS);
    let channel = &mut pair.ends[1].channel;
    let start = Instant::now();
    for (halves, probes) in [(0, 0), (1, 0), (2, 1), (9, 1)] {
        channel.probe_if_silent(start + PROBE_AFTER * halves / 2).unwrap();
        assert_eq!(pair.fabric.borrow().sides[1].posted.len(), probes);
    }
    for status in [advice::FLUSHED, 12, advice::FLUSHED] {
        pair.fabric.borrow_mut().sides[1].complete(0, status);
    }
    assert_eq!(channel.progress(), Err(advice::completion(12, 0)));
}

#[test]
fn memory_that_cannot_be_pinned_travels_in_fragments_among_other_messages() {
    let [host, device] = [MemoryKind::HOST, MemoryKind::DEVICE];
    // Only odd sizes are refused, so fragments come before and after RDMA writes.
    let sizes = [100_001, 50_000, SMALL + 1, 7, 3 * SMALL - 1, 0, 90_000, 20_001];
    for (refusing, kinds) in [
        ([true, false], [host, host]),
        ([false, true], [host, host]),
        ([true, true], [host, host]),
        ([true, false], [host, device]),
        ([false, true], [device, host]),
    ] {
        for qps in [1, 3] {
            let mut pair = Pair::new(QpLimits { qps, ..LIMITS });
            for side in (0..2).filter(|&side| refusing[side]) {
                pair.fabric.borrow_mut().sides[side].refuses = Some(|size| size % 2 == 1);
            }
            for (number, size) in sizes.into_iter().enumerate() {
                pair.ends[0].send(message(number, size), kinds[0]).unwrap();
                pair.ends[1].receive(message(number, size), size + 100, kinds[1]);
            }
            pair.finish().unwrap();
            let sides = &pair.fabric.borrow().sides;
            assert_eq!(sides[0].qps.iter().map(|qp| qp.written).sum::<usize>(), 140_000);
            assert!(sides.iter().all(|side| side.pinned() == [Access::Local]));
        }
    }
}

#[test]
fn a_registration_that_was_refused_is_not_tried_again_for_each_message() {
    let mut pair = Pair::new(LIMITS);
    pair.fabric.borrow_mut().sides[0].refuses = Some(|_| true);
    let mut bytes = vec![0; 50_000];
    let buffer = pair.ends[0].register(&mut bytes, MemoryKind::HOST);
    // SAFETY: the bytes are kept until the channel is dropped.
    (0..5).for_each(|_| unsafe { pair.ends[0].channel.post_send(buffer) }.unwrap());
    assert_eq!(pair.fabric.borrow().sides[0].refusals, 1);
    drop(pair);
}

#[test]
fn fragments_do_not_overrun_a_receive() {
    let mut pair = Pair::new(LIMITS);
    pair.fabric.borrow_mut().sides[0].refuses = Some(|_| true);
    let error = pair.transfer(20_000, 19_999).unwrap_err();
    assert!(error.to_string().contains("20000 bytes is larger than its receive"), "{error}");
}

#[test]
fn an_asynchronous_event_ends_a_wait_and_explains_a_failed_completion() {
    let mut pair = Pair::new(LIMITS);
    pair.fabric.borrow_mut().sides[0].event = Some("the port went down");
    let channel = &mut pair.ends[0].channel;
    channel.events_read_at -= READ_EVENTS_EVERY;
    let error = (0..POLLS_PER_CLOCK_READ).try_for_each(|_| channel.progress()).unwrap_err();
    assert_eq!(error.to_string(), "the port went down");

    pair.fabric.borrow_mut().sides[0].complete(0, advice::FLUSHED);
    let error = channel.progress().unwrap_err().to_string();
    assert!(error.starts_with("the port went down. It led to completion status 5"), "{error}");
}
