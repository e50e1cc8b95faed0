//! Messages, announcements and clean exits.

use std::sync::{Arc, Mutex, mpsc};

use oxccl_bootstrap::{ControlChannel, EarlyResponder, Event, EventHandler};

use crate::common::*;

// In a job of 12, rank 0's neighbours are 1, 2, 4, 8, 10 and 11.
const SIZE: u32 = 12;
const FAR: u32 = 5;

#[test]
fn all_pairs_exchange_messages_in_order_while_connecting() {
    let others = |rank| (0..SIZE).filter(move |peer| *peer != rank);
    let jobs = job_of(SIZE);
    each((0..).zip(TestChannel::on_all(&jobs, 1)), |(rank, channel)| {
        for number in 0..20 {
            others(rank).for_each(|peer| channel.channel.send(peer, vec![number]));
        }
        let mut expected = [0; SIZE as usize];
        for _ in 0..20 * (SIZE - 1) {
            let Event::Message { from, bytes } = channel.next() else { panic!("not a message") };
            assert_eq!(bytes, [expected[from as usize]]);
            expected[from as usize] += 1;
        }
        channel
    });
}

#[test]
fn a_handler_answers_and_bad_messages_are_dropped() {
    let channels = TestChannel::on_all(&job_of(2), 1);
    channels[0].send(0, "to itself");
    channels[0].send(2, "to nobody");
    channels[0].channel.send(1, vec![7; 65537]);
    channels[0].channel.send(1, vec![7; 65536]);
    channels[0].send(1, "ping");
    assert_eq!(channels[1].next(), Event::Message { from: 0, bytes: vec![7; 65536] });
    assert_eq!(channels[0].next(), message(1, "pong"));
}

#[test]
fn a_channel_holds_events_until_it_is_opened_and_rejects_messages_once_it_is_dropped() {
    let jobs = job_of(2);
    let world = TestChannel::open(&jobs[0], 0);
    let other = TestChannel::open(&jobs[0], 1);
    drop(jobs[1].reserve(1));
    world.send(1, "early");
    world.channel.announce("bad".into());
    other.send(1, "lost");
    assert_eq!(other.next(), closed(1));
    let late = TestChannel::open(&jobs[1], 0);
    assert_eq!([late.next(), late.next()], [message(0, "early"), announcement(0, "bad")]);
    world.assert_quiet();
}

#[test]
fn a_message_for_an_unopened_channel_gets_an_early_reply_and_is_held_too() {
    struct NotYet;
    impl EarlyResponder for NotYet {
        fn respond(&self, id: u64, _: &[u8], closed: &dyn Fn(u64) -> bool) -> Option<Vec<u8>> {
            Some(format!("{id} is not open; 11 is closed: {}", closed(11)).into())
        }
    }
    let jobs = job_of(SIZE);
    let far = &jobs[FAR as usize];
    far.respond_early(Arc::new(NotYet));
    drop([0, 1].map(|number| far.reserve_nth(10, number)));
    let channel = TestChannel::open(&jobs[0], 12);
    channel.channel.send_once(FAR, "once".into());
    assert_eq!(channel.next(), message(FAR, "12 is not open; 11 is closed: true"));
    channel.send(FAR, "kept");
    assert_eq!(channel.next(), message(FAR, "12 is not open; 11 is closed: true"));
    assert_eq!(TestChannel::open(far, 12).next(), message(0, "kept"));
}

#[test]
fn an_announcement_crosses_ranks_that_lack_the_channel_and_only_the_first_counts() {
    let jobs = job_of(SIZE);
    let near = TestChannel::open(&jobs[0], 9);
    let far = TestChannel::open(&jobs[FAR as usize], 9);
    let bystanders = TestChannel::on_all(&jobs, 1);
    near.channel.announce("first".into());
    assert_eq!(far.next(), announcement(0, "first"));
    near.channel.announce("second".into());
    far.channel.announce("third".into());
    near.send(FAR, "ping");
    assert_eq!([far.next(), near.next()], [message(0, "ping"), message(FAR, "pong")]);
    bystanders.iter().for_each(TestChannel::assert_quiet);
}

#[test]
fn closed_comes_after_the_message_and_the_announcement() {
    let jobs = job_of(SIZE);
    for (id, peer) in [(1, 1), (2, FAR)] {
        let channel = TestChannel::open(&jobs[0], id);
        let other = TestChannel::open(&jobs[peer as usize], id);
        channel.channel.announce("why".into());
        channel.send(peer, "last words");
        drop(channel);
        let events = [other.next(), other.next(), other.next()];
        assert_eq!(events, [announcement(0, "why"), message(0, "last words"), closed(0)]);
        other.send(0, "anyone?");
        assert_eq!(other.next(), closed(0));
    }
}

#[test]
fn leaving_flushes_messages_and_closes_every_channel() {
    let mut jobs = job_of(SIZE);
    let [near, far] = [1, FAR].map(|rank| TestChannel::open(&jobs[rank as usize], 1));
    let unrelated = TestChannel::open(&jobs[FAR as usize], 2);
    let leaver = TestChannel::open(&jobs.remove(0), 1);
    (0..100).for_each(|_| leaver.channel.send(FAR, vec![1; 60_000]));
    drop(leaver);
    (0..100)
        .for_each(|_| assert!(far.next() == Event::Message { from: 0, bytes: vec![1; 60_000] }));
    [near, far, unrelated].iter().for_each(|channel| assert_eq!(channel.next(), closed(0)));
    assert_eq!(TestChannel::open(&jobs[0], 3).events.try_recv(), Ok(closed(0)));
}

#[test]
fn two_ranks_talk_on_after_all_their_neighbours_left() {
    let mut jobs = job_of(SIZE);
    jobs.retain(|job| [0, FAR].contains(&job.rank()));
    let channels = TestChannel::on_all(&jobs, 1);
    channels[0].send(FAR, "ping");
    channels[0].send(3, "left before we ever spoke");
    let mut awaited = vec![message(FAR, "pong"), closed(3)];
    while !awaited.is_empty() {
        let event = channels[0].next();
        assert!(awaited.contains(&event) || [1, 2, 4, 8, 10, 11].map(closed).contains(&event));
        awaited.retain(|other| *other != event);
    }
}

#[test]
fn ranks_that_leave_at_once_are_never_taken_for_dead() {
    for _ in 0..10 {
        let port = ReservedPort::new();
        let mut channels = each(0..SIZE, |rank| {
            let job = port.join(join_args(rank, SIZE)).unwrap();
            (rank == 0).then(|| TestChannel::open(&job, 0))
        });
        let channel = channels.remove(0).unwrap();
        let events = Vec::from_iter((0..6).map(|_| channel.next()));
        assert!([1, 2, 4, 8, 10, 11].map(closed).iter().all(|e| events.contains(e)), "{events:?}");
        channel.assert_quiet();
    }
}

#[test]
fn dropping_a_channel_releases_its_handler() {
    let handler = Arc::new(Forward(mpsc::channel().0));
    let jobs = job_of(1);
    let channel = jobs[0].open(0, handler.clone());
    channel.announce("to nobody".into());
    drop(channel);
    assert_eq!(Arc::strong_count(&handler), 1);
}

#[test]
fn a_handler_may_announce_and_drop_the_last_handle() {
    struct Quitter(Mutex<Option<ControlChannel>>);
    impl EventHandler for Quitter {
        fn deliver(&self, _: Event) -> Option<Vec<u8>> {
            self.0.lock().unwrap().take()?.announce("quitting".into());
            None
        }
    }
    let mut jobs = job_of(2);
    let quitter = Arc::new(Quitter(Mutex::new(None)));
    let channel = jobs.remove(1).open(1, quitter.clone());
    *quitter.0.lock().unwrap() = Some(channel);
    let channel = TestChannel::open(&jobs[0], 1);
    channel.send(1, "go");
    assert_eq!([channel.next(), channel.next()], [announcement(1, "quitting"), closed(1)]);
}
