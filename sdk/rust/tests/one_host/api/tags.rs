//! Sends and receives.

use oxccl::{ErrorKind::Mismatch, Group, SharedBuffer, Sum, op};

use crate::support::{LARGE, assert_fails, assert_usable, on_each_transport, pattern, summed};

const LENS: [usize; 8] = [1, 0, 300_000, 7, 1024, 1025, 20_000, 2];

#[test]
fn tags_are_received_in_any_order_whatever_their_sizes() {
    on_each_transport(2, |world| {
        let messages = LENS.into_iter().enumerate();
        if world.rank() == 0 {
            let start = |(tag, len)| world.start(op::send(pattern(tag, len), 1, tag as u32));
            for request in messages.map(start).collect::<Vec<_>>() {
                request.unwrap().wait().unwrap();
            }
            return;
        }
        for (tag, len) in messages.rev() {
            let mut data = vec![0_u32; len];
            world.recv(&mut data, 0, tag as u32).unwrap();
            assert!(data == pattern(tag, len), "tag {tag}");
        }
    });
}

#[test]
fn a_probe_names_the_senders_of_one_tag_until_their_messages_are_received() {
    on_each_transport(3, |world| {
        let lens = [0, 3, LARGE];
        if let rank @ 1.. = world.rank() {
            world.send(&pattern(rank, lens[rank]), 0, 7).unwrap();
            return world.barrier().unwrap();
        }
        while world.probe(7).unwrap() != [1, 2] {
            std::thread::yield_now();
        }
        assert!(world.probe(8).unwrap().is_empty());
        for (from, left) in [(2, &[1][..]), (1, &[])] {
            let mut data = vec![0_u32; lens[from]];
            world.recv(&mut data, from, 7).unwrap();
            assert!(data == pattern(from, lens[from]));
            assert_eq!(world.probe(7).unwrap(), left);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn messages_of_one_tag_keep_their_order() {
    on_each_transport(2, |world| {
        let mut messages: Vec<_> =
            (0..40).map(|i| pattern(i * world.rank(), LENS[i % 8])).collect();
        let mut group = Group::new();
        for message in &mut messages {
            match world.rank() {
                0 => group.add(&world, op::recv(message, 1, u32::MAX)),
                _ => group.add(&world, op::send(message, 0, u32::MAX)),
            }
        }
        group.run().unwrap();
        assert!(messages.iter().enumerate().all(|(i, data)| *data == pattern(i, LENS[i % 8])));
    });
}

#[test]
fn hundreds_are_outstanding_each_way_in_opposite_orders() {
    on_each_transport(2, |world| {
        let me = world.rank();
        let peer = 1 - world.rank();
        let len = |tag: usize| [3, 1000, 0, 9000, 40_000][tag % 5];
        let send = |tag| world.start(op::send(pattern(tag + me, len(tag)), peer, tag as u32));
        let sends: Vec<_> = (0..600).map(|tag| send(tag).unwrap()).collect();
        let receive = |tag| world.start(op::recv(vec![0_u32; len(tag)], peer, tag as u32));
        let receives: Vec<_> = (0..600).rev().map(|tag| (tag, receive(tag).unwrap())).collect();
        for (tag, request) in receives {
            assert!(request.wait().unwrap() == pattern(tag + peer, len(tag)), "tag {tag}");
        }
        for request in sends {
            request.wait().unwrap();
        }
    });
}

#[test]
fn the_last_of_hundreds_of_sends_is_received_first() {
    on_each_transport(2, |world| {
        if world.rank() == 0 {
            let send = |tag| world.start(op::send(pattern(tag, 1000), 1, tag as u32)).unwrap();
            for request in (0..700).map(send).collect::<Vec<_>>() {
                request.wait().unwrap();
            }
            return;
        }
        for tag in (0..700).rev() {
            let mut data = [0_u32; 1000];
            world.recv(&mut data, 0, tag as u32).unwrap();
            assert!(data[..] == pattern(tag, 1000), "tag {tag}");
        }
    });
}

#[test]
fn a_rank_sends_to_itself() {
    for size in [1, 2] {
        on_each_transport(size, |world| {
            let me = world.rank();
            for len in LENS {
                let mut output = vec![0; len];
                world.send_recv(&pattern(len, len), me, &mut output, me, 5).unwrap();
                assert!(output == pattern(len, len));
                let sending = world.start(op::send(pattern(me, len), me, 6)).unwrap();
                world.recv(&mut output, me, 6).unwrap();
                assert!(output == sending.wait().unwrap());
            }
        });
    }
}

#[test]
fn messages_pass_collectives_by() {
    on_each_transport(3, |world| {
        let me = world.rank();
        let next = (world.rank() + 1) % 3;
        let previous = (world.rank() + 2) % 3;
        for len in LENS {
            let message = SharedBuffer::from_slice(&pattern(me + 9, len)).unwrap();
            let sending = world.start(op::send(message, next, 0)).unwrap();
            let mut data = pattern(me, len);
            world.all_reduce_in_place(&mut data, Sum).unwrap();
            assert!(data == summed(0..3, len));
            world.recv(&mut data, previous, 0).unwrap();
            assert!(data == pattern(previous + 9, len));
            sending.wait().unwrap();
        }
    });
}

#[test]
fn a_message_of_another_length_is_dropped_and_the_next_arrives() {
    on_each_transport(2, |world| {
        for (sent, expected) in [(3, 4), (4, 3), (0, 1), (LARGE, 1), (1, LARGE), (LARGE, LARGE + 1)]
        {
            let [sent_text, expected_text] = [sent, expected].map(|n| format!("{} bytes", n * 4));
            let words = ["tag 8", "rank 0", "rank 1", &sent_text, &expected_text];
            if world.rank() == 0 {
                // A small message is gone before anything is known of its receive.
                let outcome = world.send(&pattern(1, sent), 1, 8);
                if sent == LARGE || outcome.is_err() {
                    assert_fails(outcome, Mismatch, &words);
                }
                world.send(&[77], 1, 8).unwrap();
            } else {
                let mut data = vec![0_u32; expected];
                let mut next = [0];
                assert_fails(world.recv(&mut data, 0, 8), Mismatch, &words);
                assert!(data.iter().all(|&element| element == 0));
                world.recv(&mut next, 0, 8).unwrap();
                assert_eq!(next, [77]);
            }
            assert_usable(&world);
        }
    });
}

#[test]
fn a_message_of_another_type_is_dropped() {
    on_each_transport(2, |world| {
        for from in [0, 1] {
            let sending = (world.rank() == from).then(|| world.start(op::send([1_u32], 1, 0)));
            if world.rank() == 1 {
                let mut data = [0.0_f32];
                assert_fails(world.recv(&mut data, from, 0), Mismatch, &["of u32", "of f32"]);
                assert_eq!(data[0].to_bits(), 0);
            }
            drop(sending);
            assert_usable(&world);
        }
    });
}
