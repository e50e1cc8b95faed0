use oxccl_link::{ClassCounts, MAX_CONTROL_MSG, MAX_QUEUED_MSGS};
use proptest::prelude::*;

use super::*;
use crate::{letter::Switch, seeded};

fn deliver(mailbox: &Mailbox, from: usize, letter: &Letter) {
    assert_eq!(mailbox.deliver(OobEvent::Message { from, bytes: encode(letter) }), None);
}

#[test]
fn a_letter_that_is_repeated_while_nobody_reads_takes_bounded_room() {
    let mailbox = Mailbox::default();
    for count in 0..=10_000 {
        deliver(&mailbox, 1, &Letter::Closing(ClassCounts { sent: [count; 2], received: [0; 2] }));
    }
    let events = mailbox.queue.take();
    assert!(events.len() <= MAX_QUEUED_MSGS);
    assert!(
        matches!(events.back(), Some(Event::Message(1, Letter::Closing(t))) if t.sent[0] == 10_000)
    );
}

#[test]
fn a_rank_that_floods_is_reported_and_crowds_nobody_out() {
    let (mailbox, probe) = (Mailbox::default(), Letter::Switch(Switch::Refuse));
    (0..10_000).for_each(|_| deliver(&mailbox, 1, &probe));
    deliver(&mailbox, 2, &probe);
    let events = Vec::from(mailbox.queue.take());
    let [.., Event::Malformed(1), Event::Message(2, _)] = events[..] else { panic!("{events:?}") };
    assert_eq!(events.len(), MAX_QUEUED_MSGS + 2);
}

#[test]
fn a_letter_past_the_limit_is_not_read() {
    for (len, is_read) in [(MAX_CONTROL_MSG, true), (MAX_CONTROL_MSG + 1, false)] {
        let (mailbox, mut bytes) =
            (Mailbox::default(), encode(&Letter::Ask { call: 1, parent: None }));
        bytes.resize(len, 0);
        assert_eq!(mailbox.deliver(OobEvent::Message { from: 0, bytes }).is_some(), is_read);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_letter_is_refused_or_reads_back(
        kind in 0..14_u8,
        // Small bytes are the tags and lengths of what follows.
        rest in prop::collection::vec(prop_oneof![8 => 0..3_u8, 1 => any::<u8>()], 0..100),
    ) {
        fuzz_letter(&[&[kind][..], &rest].concat());
    }
}
