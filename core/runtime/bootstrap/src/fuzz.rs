//! Gives arbitrary bytes to each parser, and what it makes of them to the code that acts on it.
//! Nothing may panic, and each function says what else must hold.

use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::message::Frame;
use crate::register::{Business, Register};
use crate::roster::{self, Verdict};
use crate::state::State;
use crate::visit::Query;
use crate::{Directory, JobId, handshake, least, wire};

/// The frames that a rank's peers send, while it takes part in an agreement. Whatever they say, the rank
/// acknowledges just the messages that came in order, numbers its own without gaps, and never takes
/// back a peer that it has cut off.
pub fn fuzz_frames(mut bytes: &[u8]) {
    let mut state = State::new(2, 5);
    state.enter_council(0, Arc::from([3, 0, 2, 4]), &[], true, true);
    let mut taken = [0; 5];
    for from in [3, 0, 1, 4].into_iter().cycle() {
        let Ok(Some(frame)) = wire::take(&mut bytes) else { return };
        let was_cut_off = [0, 1, 3, 4].map(|peer| (peer, state.is_cut_off(peer)));
        let taken = &mut taken[from as usize];
        let is_next = matches!(frame, Frame::Message(number, _) if number == *taken);
        *taken += u64::from(is_next && !state.is_cut_off(from));
        state.receive(from, frame);
        if let Frame::Ack(count) = state.standing(from) {
            assert_eq!(count, *taken);
        }
        assert!(was_cut_off.iter().all(|&(peer, was)| !was || state.is_cut_off(peer)));
        let (mut cursor, mut last) = (0, None);
        while let Some(Frame::Message(number, _)) = state.next_frame(from, &mut cursor) {
            assert!(last.replace(number).is_none_or(|last| number == last + 1));
        }
    }
}

/// The check-ins that a meeting point gets.
pub fn fuzz_check_ins(mut bytes: &[u8]) {
    let mut register = Register::default();
    while let Ok(Some(business)) = wire::take::<Business>(&mut bytes) {
        match business {
            Ok(guest) if guest.is_sound() => register.add(guest, Ipv4Addr::LOCALHOST.into()),
            Ok(_) => {}
            Err(error) => register.object(error),
        }
    }
    use_verdict(register.verdict([0; _], 0));
}

/// The verdict that a rank gets, and the roster in a rank's file.
pub fn fuzz_verdict(bytes: &[u8]) {
    wire::decode(bytes).into_iter().for_each(use_verdict);
    Directory::parse(&[&handshake::preamble(), bytes].concat());
}

/// A job's id, the letter of a visit, and those of the last step of start-up.
pub fn fuzz_id_and_letters(bytes: &[u8]) {
    let mut id = [0; 128];
    id.iter_mut().zip(handshake::preamble().iter().chain(bytes)).for_each(|(to, from)| *to = *from);
    if let Ok(id) = JobId::from_bytes(&id).map(|id| id.to_bytes()) {
        assert_eq!(JobId::from_bytes(&id).map(|again| again.to_bytes()), Ok(id));
    }
    drop((wire::decode::<Query>(bytes), wire::decode::<least::Letter>(bytes)));
}

fn use_verdict(verdict: Verdict) {
    match verdict {
        Ok(roster) => {
            for rank in 0..roster.size() {
                roster.door(&[0; _], rank);
                roster::children(rank, roster.size()).count();
            }
        }
        Err(error) => assert!(error.to_string().len() < 1 << 24),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::council::Step;
    use crate::message::Message;
    use crate::register::CheckIn;
    use crate::{Error, Member};

    /// What `whole` is with a few bytes changed, and perhaps cut short.
    fn damaged(whole: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![0..8_u8, any::<u8>()];
        let changes = prop::collection::vec((0..whole.len(), byte), 0..4);
        (changes, 0..4 * whole.len()).prop_map(move |(changes, length)| {
            let mut bytes = whole.clone();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(length);
            bytes
        })
    }

    fn guest(rank: u32) -> CheckIn {
        let address = Ipv4Addr::LOCALHOST.into();
        CheckIn {
            rank,
            size: 2,
            member: Member { host_name: "ash".into(), address, card: vec![1], namespace: None },
            ipv6: None,
            port: 1,
            token: [0; _],
            process: 1,
            agreed: [("A".into(), "b".into())].into(),
            time_left: Duration::MAX,
            peer_timeout: None,
        }
    }

    fn frames() -> Vec<u8> {
        let (channel, text) = (0, || "why".to_owned());
        let messages = [
            Message::Council { channel, letter: (0, Step::Summon) },
            Message::Mail { channel, bytes: vec![1] },
            Message::Notice { channel, from: 1, number: 1, bytes: vec![1] },
            Message::Council { channel, letter: (0, Step::Accept) },
            Message::Closed { channel },
            Message::LeftOut { channel, rank: 4, why: text() },
            Message::Died { rank: 0, how: text() },
            Message::Goodbye,
            Message::Refused { rank: 1 },
            Message::Ended { rank: 0 },
        ];
        let numbered = (0..).zip(messages).map(|(turn, message)| Frame::Message(turn / 4, message));
        let others = [Frame::Ack(1), Frame::Ping, Frame::Expelled(text())];
        numbered.chain(others).flat_map(|frame| wire::encode(&frame)).collect()
    }

    fn verdict() -> Vec<u8> {
        let mut register = Register::default();
        (0..2).for_each(|rank| register.add(guest(rank), Ipv4Addr::LOCALHOST.into()));
        wire::body(&register.verdict([0; _], 0))
    }

    fn id() -> Vec<u8> {
        wire::encode(&(
            std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 1)),
            false,
            [7_u8; 32],
            [7_u8; 8],
        ))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(1000))]

        #[test]
        fn damaged_frames(bytes in damaged(frames())) {
            fuzz_frames(&bytes);
        }

        #[test]
        fn damaged_check_ins(bytes in damaged([0, 1].map(|r| wire::encode(&Business::Ok(guest(r)))).concat())) {
            fuzz_check_ins(&bytes);
        }

        #[test]
        fn damaged_verdicts(bytes in damaged(verdict())) {
            fuzz_verdict(&bytes);
            fuzz_verdict(&[&[0; 32], bytes.get(1..).unwrap_or_default()].concat());
        }

        #[test]
        fn damaged_ids(bytes in damaged(id())) {
            fuzz_id_and_letters(&bytes);
        }

        #[test]
        fn a_length_over_the_limit_is_refused_before_its_frame_comes(
            length in wire::MAX_FRAME as u32 + 1..,
        ) {
            prop_assert!(wire::take::<Frame>(&mut &length.to_le_bytes()[..]).is_err());
        }
    }

    #[test]
    fn a_roster_with_too_few_doors_is_refused() {
        let lopsided = ([0_u8; 32], None::<Duration>, vec![guest(0).member], Vec::<()>::new());
        assert!(wire::decode::<Verdict>(&wire::body(&Ok::<_, Error>(lopsided))).is_err());
    }
}
