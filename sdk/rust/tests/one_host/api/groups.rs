//! Calls that progress together.

use oxccl::{ErrorKind::InvalidArgument, Group, Sum, op};

use crate::support::{
    LARGE, TRANSPORTS, assert_fails, assert_usable, on_each_transport, pattern, summed,
};

#[test]
fn sends_and_receives_make_an_all_to_all() {
    on_each_transport(4, |world| {
        for len in [0, 3, 200_000] {
            let mut outputs = vec![vec![0_u32; len]; 4];
            let mut group = Group::new();
            for to in 0..4 {
                group.add(&world, op::send(pattern(world.rank() * 4 + to, len), to, 0));
            }
            for (from, output) in outputs.iter_mut().enumerate() {
                group.add(&world, op::recv(output, from, 0));
            }
            group.run().unwrap();
            assert!((0..4).all(|from| outputs[from] == pattern(from * 4 + world.rank(), len)));
        }
    });
}

#[test]
fn ranks_add_communicators_in_different_orders() {
    on_each_transport(3, |world| {
        let other = world.duplicate().unwrap();
        let mut data = [0, 10].map(|seed| pattern(seed + world.rank(), LARGE));
        let mut calls: Vec<_> = [&world, &other].into_iter().zip(&mut data).collect();
        calls.rotate_left(world.rank() % 2);
        let mut group = Group::new();
        for (communicator, data) in calls {
            group.add(communicator, op::all_reduce_in_place(data, Sum));
        }
        group.run().unwrap();
        assert!(data == [summed(0..3, LARGE), summed(10..13, LARGE)]);
    });
}

#[test]
fn one_thread_drives_every_rank() {
    for transport in TRANSPORTS {
        let ranks = transport.config(false).threads(4).unwrap();
        for len in [1, 300_000] {
            let mut data = [0, 1, 2, 3].map(|r| [pattern(r, len), pattern(r, len), vec![0; len]]);
            let mut group = Group::new();
            for (world, [sum, copy, passed]) in ranks.iter().zip(&mut data) {
                let me = world.rank();
                group.add(world, op::all_reduce_in_place(sum, Sum));
                group.add(world, op::send(pattern(me, len), (me + 1) % 4, 0));
                group.add(world, op::broadcast_in_place(copy, 2));
                group.add(world, op::recv(passed, (me + 3) % 4, 0));
                group.add(world, op::barrier());
            }
            group.run().unwrap();
            for (rank, data) in data.iter().enumerate() {
                let expected = [summed(0..4, len), pattern(2, len), pattern((rank + 3) % 4, len)];
                assert!(*data == expected, "rank {rank} over {transport:?}");
            }
        }
    }
}

#[test]
fn one_bad_call_keeps_all_from_starting() {
    on_each_transport(2, |world| {
        if world.rank() == 0 {
            let mut group = Group::new();
            group.add(&world, op::send([1], 1, 0));
            group.add(&world, op::barrier());
            group.add(&world, op::broadcast_in_place([0], 2));
            assert_fails(group.run(), InvalidArgument, &["broadcast: the root is 2"]);
            Group::new().run().unwrap();
            world.send(&[2], 1, 0).unwrap();
        } else {
            let mut first = [0];
            world.recv(&mut first, 0, 0).unwrap();
            assert_eq!(first, [2]);
        }
        assert_usable(&world);
    });
}
