use oxccl_link::{ClassCounts, MAX_CONTROL_MSG, MAX_QUEUED_MSGS};
use proptest::prelude::*;

use super::*;
use crate::{messages::SwitchMsg, seeded};

fn deliver(control: &ControlEndpoint, from: usize, message: &EngineMsg) {
    assert_eq!(control.deliver(OobEvent::Message { from, bytes: encode(message) }), None);
}

#[test]
fn a_message_that_is_repeated_while_nobody_reads_takes_bounded_room() {
    let control = ControlEndpoint::default();
    for count in 0..=10_000 {
        deliver(
            &control,
            1,
            &EngineMsg::Closing(ClassCounts { sent: [count; 2], received: [0; 2] }),
        );
    }
    let events = control.queue.take();
    assert!(events.len() <= MAX_QUEUED_MSGS);
    assert!(
        matches!(events.back(), Some(QueuedEvent::Message(1, EngineMsg::Closing(t))) if t.sent[0] == 10_000)
    );
}

#[test]
fn a_rank_that_floods_is_reported_and_crowds_nobody_out() {
    let control = ControlEndpoint::default();
    let probe = EngineMsg::SwitchMsg(SwitchMsg::Refuse);
    (0..10_000).for_each(|_| deliver(&control, 1, &probe));
    deliver(&control, 2, &probe);
    let events = Vec::from(control.queue.take());
    let [.., QueuedEvent::Malformed(1), QueuedEvent::Message(2, _)] = events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(events.len(), MAX_QUEUED_MSGS + 2);
}

#[test]
fn a_message_past_the_limit_is_not_read() {
    for (len, is_read) in [(MAX_CONTROL_MSG, true), (MAX_CONTROL_MSG + 1, false)] {
        let control = ControlEndpoint::default();
        let mut bytes = encode(&EngineMsg::StatusRequest { call: 1, parent: None });
        bytes.resize(len, 0);
        assert_eq!(control.deliver(OobEvent::Message { from: 0, bytes }).is_some(), is_read);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_message_is_refused_or_reads_back(
        kind in 0..14_u8,
        // Small bytes are the tags and lengths of what follows.
        rest in prop::collection::vec(prop_oneof![8 => 0..3_u8, 1 => any::<u8>()], 0..100),
    ) {
        fuzz_control_message(&[&[kind][..], &rest].concat());
    }
}
