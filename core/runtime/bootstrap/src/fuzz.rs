//! Gives arbitrary bytes to each parser, and the parsed values to the code that acts on them.
//! Nothing may panic, and each function says what else must hold.

use std::net::Ipv4Addr;
use std::sync::Arc;

use crate::join_table::{JoinTable, ServerRequest};
use crate::message::Frame;
use crate::query::Query;
use crate::rank_table::{self, JoinResult};
use crate::state::State;
use crate::{Directory, JobId, exchange, handshake, wire};

/// The frames that a rank's peers send, while it takes part in an agreement. Whatever they say, the
/// rank acknowledges just the messages that came in order, numbers its own without gaps, and never
/// takes back a peer that it has cut off.
pub fn fuzz_frames(mut bytes: &[u8]) {
    let mut state = State::new(2, 5);
    state.enter_agreement(0, Arc::from([3, 0, 2, 4]), &[], true, true);
    let mut taken = [0; 5];
    for from in [3, 0, 1, 4].into_iter().cycle() {
        let Ok(Some(frame)) = wire::take(&mut bytes) else { return };
        let was_cut_off = [0, 1, 3, 4].map(|peer| (peer, state.is_cut_off(peer)));
        let taken = &mut taken[from as usize];
        let is_next = matches!(frame, Frame::Message(number, _) if number == *taken);
        *taken += u64::from(is_next && !state.is_cut_off(from));
        state.receive(from, frame);
        if let Frame::Ack(count) = state.status_frame(from) {
            assert_eq!(count, *taken);
        }
        assert!(was_cut_off.iter().all(|&(peer, was)| !was || state.is_cut_off(peer)));
        let mut cursor = 0;
        let mut last = None;
        while let Some(Frame::Message(number, _)) = state.next_frame(from, &mut cursor) {
            assert!(last.replace(number).is_none_or(|last| number == last + 1));
        }
    }
}

/// The join requests that a rendezvous server gets.
pub fn fuzz_join_requests(mut bytes: &[u8]) {
    let mut register = JoinTable::default();
    while let Ok(Some(business)) = wire::take::<ServerRequest>(&mut bytes) {
        match business {
            Ok(joiner) if joiner.is_valid() => register.add(joiner, Ipv4Addr::LOCALHOST.into()),
            Ok(_) => {}
            Err(error) => register.fail(error),
        }
    }
    use_join_result(register.result([0; _], 0, ""));
}

/// The join result that a rank gets, and the rank table in a rank's directory file.
pub fn fuzz_join_result(bytes: &[u8]) {
    wire::decode(bytes).into_iter().for_each(use_join_result);
    Directory::parse(&[&handshake::preamble(), bytes].concat());
}

/// A job's id, a one-shot query, and the messages of [`crate::Job::exchange`].
pub fn fuzz_id_and_messages(bytes: &[u8]) {
    let mut id = [0; 128];
    id.iter_mut().zip(handshake::preamble().iter().chain(bytes)).for_each(|(to, from)| *to = *from);
    if let Ok(id) = JobId::from_bytes(&id).map(|id| id.to_bytes()) {
        assert_eq!(JobId::from_bytes(&id).map(|again| again.to_bytes()), Ok(id));
    }
    drop((wire::decode::<Query>(bytes), wire::decode::<exchange::ExchangeMsg>(bytes)));
}

fn use_join_result(join_result: JoinResult) {
    match join_result {
        Ok(rank_table) => {
            for rank in 0..rank_table.size() {
                rank_table.endpoint(&[0; _], rank);
                rank_table::children(rank, rank_table.size()).count();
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
    use crate::agreement::MsgKind;
    use crate::join_table::JoinRequest;
    use crate::message::Message;
    use crate::{Error, RankInfo};

    /// Copies of `whole` with a few bytes changed, and perhaps truncated.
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

    fn joiner(rank: u32) -> JoinRequest {
        let address = Ipv4Addr::LOCALHOST.into();
        JoinRequest {
            rank,
            size: 2,
            info: RankInfo {
                host_name: "ash".into(),
                address,
                other_addresses: vec![address],
                peer_info: vec![1],
                namespace: None,
            },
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
        let channel = 0;
        let text = || "why".to_owned();
        let messages = [
            Message::Agreement { channel, message: (0, MsgKind::Prepare) },
            Message::Direct { channel, bytes: vec![1] },
            Message::Announcement { channel, from: 1, number: 1, bytes: vec![1] },
            Message::Agreement { channel, message: (0, MsgKind::Accept) },
            Message::Closed { channel },
            Message::LeftOut { channel, rank: 4, why: text() },
            Message::Died { rank: 0, how: text() },
            Message::Goodbye,
            Message::ProofRequest { rank: 1 },
            Message::Ended { rank: 0 },
        ];
        let numbered = (0..).zip(messages).map(|(turn, message)| Frame::Message(turn / 4, message));
        let others = [Frame::Ack(1), Frame::Ping, Frame::DeclaredDead(text())];
        numbered.chain(others).flat_map(|frame| wire::encode(&frame)).collect()
    }

    fn join_result() -> Vec<u8> {
        let mut register = JoinTable::default();
        (0..2).for_each(|rank| register.add(joiner(rank), Ipv4Addr::LOCALHOST.into()));
        wire::body(&register.result([0; _], 0, ""))
    }

    fn id() -> Vec<u8> {
        wire::body(&(
            vec![std::net::IpAddr::from(Ipv4Addr::LOCALHOST)],
            1_u16,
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
        fn damaged_join_requests(bytes in damaged([0, 1].map(|r| wire::encode(&ServerRequest::Ok(joiner(r)))).concat())) {
            fuzz_join_requests(&bytes);
        }

        #[test]
        fn damaged_join_results(bytes in damaged(join_result())) {
            fuzz_join_result(&bytes);
            fuzz_join_result(&[&[0; 32], bytes.get(1..).unwrap_or_default()].concat());
        }

        #[test]
        fn damaged_ids(bytes in damaged(id())) {
            fuzz_id_and_messages(&bytes);
        }

        #[test]
        fn a_length_over_the_limit_is_refused_before_its_frame_comes(
            length in wire::MAX_FRAME as u32 + 1..,
        ) {
            prop_assert!(wire::take::<Frame>(&mut &length.to_le_bytes()[..]).is_err());
        }
    }

    #[test]
    fn a_rank_table_with_too_few_listeners_is_refused() {
        let lopsided = ([0_u8; 32], None::<Duration>, vec![joiner(0).info], Vec::<()>::new());
        assert!(wire::decode::<JoinResult>(&wire::body(&Ok::<_, Error>(lopsided))).is_err());
    }
}
