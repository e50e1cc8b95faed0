//! Mail, notices and orderly leaving.

use std::sync::{Arc, Mutex, mpsc};

use oxccl_bootstrap::{Channel, EarlyResponder, Event, Inbox};

use crate::common::*;

// In a job of 12, rank 0's neighbours are 1, 2, 4, 8, 10 and 11.
const SIZE: u32 = 12;
const FAR: u32 = 5;

#[test]
fn all_pairs_exchange_mail_in_order_while_dialling_each_other() {
    let others = |rank| (0..SIZE).filter(move |peer| *peer != rank);
    let jobs = job_of(SIZE);
    each((0..).zip(Line::on_all(&jobs, 1)), |(rank, line)| {
        for number in 0..20 {
            others(rank).for_each(|peer| line.channel.send(peer, vec![number]));
        }
        let mut expected = [0; SIZE as usize];
        for _ in 0..20 * (SIZE - 1) {
            let Event::Mail { from, bytes } = line.next() else { panic!("not mail") };
            assert_eq!(bytes, [expected[from as usize]]);
            expected[from as usize] += 1;
        }
        line
    });
}

#[test]
fn an_inbox_answers_and_bad_mail_is_dropped() {
    let lines = Line::on_all(&job_of(2), 1);
    lines[0].send(0, "to itself");
    lines[0].send(2, "to nobody");
    lines[0].channel.send(1, vec![7; 65537]);
    lines[0].channel.send(1, vec![7; 65536]);
    lines[0].send(1, "ping");
    assert_eq!(lines[1].next(), Event::Mail { from: 0, bytes: vec![7; 65536] });
    assert_eq!(lines[0].next(), mail(1, "pong"));
}

#[test]
fn a_channel_holds_events_until_it_is_opened_and_bounces_mail_once_it_is_dropped() {
    let jobs = job_of(2);
    let (world, other) = (Line::open(&jobs[0], 0), Line::open(&jobs[0], 1));
    drop(jobs[1].reserve(1));
    world.send(1, "early");
    world.channel.announce("bad".into());
    other.send(1, "lost");
    assert_eq!(other.next(), closed(1));
    let late = Line::open(&jobs[1], 0);
    assert_eq!([late.next(), late.next()], [mail(0, "early"), notice(0, "bad")]);
    world.assert_quiet();
}

#[test]
fn mail_for_a_channel_that_is_not_open_yet_gets_an_early_reply_and_is_held_too() {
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
    let line = Line::open(&jobs[0], 12);
    line.channel.send_once(FAR, "once".into());
    assert_eq!(line.next(), mail(FAR, "12 is not open; 11 is closed: true"));
    line.send(FAR, "kept");
    assert_eq!(line.next(), mail(FAR, "12 is not open; 11 is closed: true"));
    assert_eq!(Line::open(far, 12).next(), mail(0, "kept"));
}

#[test]
fn a_notice_crosses_ranks_that_lack_the_channel_and_only_the_first_counts() {
    let jobs = job_of(SIZE);
    let (near, far) = (Line::open(&jobs[0], 9), Line::open(&jobs[FAR as usize], 9));
    let bystanders = Line::on_all(&jobs, 1);
    near.channel.announce("first".into());
    assert_eq!(far.next(), notice(0, "first"));
    near.channel.announce("second".into());
    far.channel.announce("third".into());
    near.send(FAR, "ping");
    assert_eq!([far.next(), near.next()], [mail(0, "ping"), mail(FAR, "pong")]);
    bystanders.iter().for_each(Line::assert_quiet);
}

#[test]
fn closed_comes_after_the_mail_and_the_notice() {
    let jobs = job_of(SIZE);
    for (id, peer) in [(1, 1), (2, FAR)] {
        let (line, other) = (Line::open(&jobs[0], id), Line::open(&jobs[peer as usize], id));
        line.channel.announce("why".into());
        line.send(peer, "last words");
        drop(line);
        let events = [other.next(), other.next(), other.next()];
        assert_eq!(events, [notice(0, "why"), mail(0, "last words"), closed(0)]);
        other.send(0, "anyone?");
        assert_eq!(other.next(), closed(0));
    }
}

#[test]
fn leaving_flushes_mail_and_says_goodbye_on_every_channel() {
    let mut jobs = job_of(SIZE);
    let [near, far] = [1, FAR].map(|rank| Line::open(&jobs[rank as usize], 1));
    let unrelated = Line::open(&jobs[FAR as usize], 2);
    let leaver = Line::open(&jobs.remove(0), 1);
    (0..100).for_each(|_| leaver.channel.send(FAR, vec![1; 60_000]));
    drop(leaver);
    (0..100).for_each(|_| assert!(far.next() == Event::Mail { from: 0, bytes: vec![1; 60_000] }));
    [near, far, unrelated].iter().for_each(|line| assert_eq!(line.next(), closed(0)));
    assert_eq!(Line::open(&jobs[0], 3).events.try_recv(), Ok(closed(0)));
}

#[test]
fn two_ranks_talk_on_after_all_their_neighbours_left() {
    let mut jobs = job_of(SIZE);
    jobs.retain(|job| [0, FAR].contains(&job.rank()));
    let lines = Line::on_all(&jobs, 1);
    lines[0].send(FAR, "ping");
    lines[0].send(3, "left before we ever spoke");
    let mut awaited = vec![mail(FAR, "pong"), closed(3)];
    while !awaited.is_empty() {
        let event = lines[0].next();
        assert!(awaited.contains(&event) || [1, 2, 4, 8, 10, 11].map(closed).contains(&event));
        awaited.retain(|other| *other != event);
    }
}

#[test]
fn ranks_that_leave_at_once_are_never_taken_for_dead() {
    for _ in 0..10 {
        let port = Port::new();
        let mut lines = each(0..SIZE, |rank| {
            let job = port.join(seat(rank, SIZE)).unwrap();
            (rank == 0).then(|| Line::open(&job, 0))
        });
        let line = lines.remove(0).unwrap();
        let events = Vec::from_iter((0..6).map(|_| line.next()));
        assert!([1, 2, 4, 8, 10, 11].map(closed).iter().all(|e| events.contains(e)), "{events:?}");
        line.assert_quiet();
    }
}

#[test]
fn dropping_a_channel_releases_its_inbox() {
    let inbox = Arc::new(Forward(mpsc::channel().0));
    let jobs = job_of(1);
    let channel = jobs[0].open(0, inbox.clone());
    channel.announce("to nobody".into());
    drop(channel);
    assert_eq!(Arc::strong_count(&inbox), 1);
}

#[test]
fn an_inbox_may_announce_and_drop_the_last_handle() {
    struct Quitter(Mutex<Option<Channel>>);
    impl Inbox for Quitter {
        fn deliver(&self, _: Event) -> Option<Vec<u8>> {
            self.0.lock().unwrap().take()?.announce("quitting".into());
            None
        }
    }
    let mut jobs = job_of(2);
    let quitter = Arc::new(Quitter(Mutex::new(None)));
    let channel = jobs.remove(1).open(1, quitter.clone());
    *quitter.0.lock().unwrap() = Some(channel);
    let line = Line::open(&jobs[0], 1);
    line.send(1, "go");
    assert_eq!([line.next(), line.next()], [notice(1, "quitting"), closed(1)]);
}
