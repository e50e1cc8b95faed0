//! A wrong argument is a clear error, and costs the communicator nothing.

use oxccl::{
    Builtin, Communicator, Custom,
    ErrorKind::InvalidArgument,
    Result, SharedBuffer, Sum,
    device::{DataType, Span, op},
};

use crate::{
    common::{config, threads},
    support::{assert_fails, assert_usable},
};

/// Has rank 1 of 3 alone make the `mistakes`, before all make a call that is right.
fn on_one_rank(mistakes: impl Fn(&Communicator) + Sync) {
    threads(&config(), 3, |world| {
        if world.rank() == 1 {
            mistakes(&world);
            assert_eq!(world.failure(), None);
        }
        assert_usable(&world);
    });
}

#[track_caller]
fn refused(outcome: Result<()>, text: &str) {
    assert_fails(outcome, InvalidArgument, &[text]);
}

fn zeros(len: usize) -> Vec<i32> {
    vec![0; len]
}

#[test]
fn buffers_of_unequal_length() {
    on_one_rank(|world| {
        let input = &zeros(4);
        let output = &mut zeros(5);
        let text = |call| format!("{call}: the input has 4 elements, but the output has 5");
        refused(world.all_reduce(input, output, Sum), &text("all_reduce"));
        refused(world.reduce(input, output, Sum, 1), &text("reduce"));
        refused(world.broadcast(input, output, 1), &text("broadcast"));
    });
}

#[test]
fn blocks_of_the_wrong_length() {
    on_one_rank(|world| {
        let text = "gather: the input has 4 elements, but the output has 9 elements, 3 of them";
        refused(world.all_gather(&zeros(4), &mut zeros(9)), text);
        refused(world.gather(&zeros(4), &mut zeros(9), 1), text);
        let text = "scatter: the input has 9 elements, 3 of them this rank's, but the output has 4";
        refused(world.reduce_scatter(&zeros(9), &mut zeros(4), Sum), text);
        refused(world.scatter(&zeros(9), &mut zeros(4), 1), text);
        refused(world.all_to_all(&zeros(9), &mut zeros(6)), "but the output has 6 elements");
    });
}

#[test]
fn buffers_that_do_not_divide_among_the_ranks() {
    on_one_rank(|world| {
        let data = &mut zeros(7);
        let text = "has 7 elements, which do not divide among 3 ranks";
        refused(world.all_gather(&zeros(2), data), text);
        refused(world.all_to_all(&zeros(7), data), text);
        refused(world.all_gather_in_place(data), text);
        refused(world.reduce_scatter_in_place(data, Sum), text);
        refused(world.gather_in_place(data, 0), text);
        refused(world.scatter_in_place(data, 0), text);
        refused(world.all_to_all_in_place(data), text);
    });
}

#[test]
fn counts_that_do_not_fit() {
    let cases: [(&[usize], &str); 4] = [
        (&[4, 2], "has 2 counts, and needs one for each of 3 ranks"),
        (&[1, 2, 3, 0], "has 4 counts, and needs one for each of 3 ranks"),
        (&[1, 2, 4], "has 6 elements, but its counts sum to 7"),
        (&[usize::MAX, 2, 5], "has 6 elements, but its counts sum to 18446744073709551622"),
    ];
    on_one_rank(|world| {
        let own = &mut zeros(2);
        let all = &mut zeros(6);
        for (counts, text) in cases {
            refused(world.all_gather_v(own, all, counts), text);
            refused(world.gather_v(own, all, counts, 1), text);
            refused(world.scatter_v(all, own, counts, 1), text);
            refused(world.reduce_scatter_v(all, own, counts, Sum), text);
            refused(world.all_to_all_v(&zeros(6), all, counts, [2; 3]), text);
            refused(world.all_to_all_v(&zeros(6), all, [2; 3], counts), text);
            refused(world.all_gather_v_in_place(all, counts), text);
            refused(world.gather_v_in_place(all, counts, 1), text);
            refused(world.scatter_v_in_place(all, counts, 1), text);
            refused(world.reduce_scatter_v_in_place(all, counts, Sum), text);
            refused(world.all_to_all_v_in_place(all, counts), text);
        }
        let text = "the input has 2 elements, but the output has 6 elements, 1 of them this rank's";
        refused(world.all_gather_v(own, all, [2, 1, 3]), text);
        refused(world.all_to_all_v(&zeros(6), all, [2; 3], [2, 1, 3]), "1 of them this rank's");
    });
}

#[test]
fn a_root_or_peer_that_is_no_rank() {
    on_one_rank(|world| {
        let own = &mut zeros(1);
        let all = &mut zeros(3);
        for rank in [3, 1 << 32, usize::MAX] {
            let text = &format!("the root is {rank}, but the communicator has ranks 0 to 2");
            refused(world.reduce_in_place(own, Sum, rank), text);
            refused(world.broadcast_in_place(own, rank), text);
            refused(world.gather(own, all, rank), text);
            refused(world.scatter(all, own, rank), text);
            refused(world.gather_v(own, all, [1; 3], rank), text);
            refused(world.scatter_v(all, own, [1; 3], rank), text);
            refused(world.broadcast_value(Some(&1), rank).map(drop), text);
            refused(world.gather_values(&1, rank).map(drop), text);
            refused(world.reduce_values(&1, i32::max, rank).map(drop), text);
            let text = |call| format!("{call}: the peer is {rank}, but the communicator has ranks");
            refused(world.send(own, rank, 0), &text("send"));
            refused(world.recv(own, rank, 0), &text("recv"));
            refused(world.send_recv(own, rank, all, 0, 0), &text("send"));
            refused(world.send_recv(own, 0, all, rank, 0), &text("recv"));
        }
        refused(world.broadcast_value::<u8>(None, 1).map(drop), "the root gave no value");
    });
}

#[test]
fn a_bitwise_operator_on_floats() {
    on_one_rank(|world| {
        for op in [Builtin::BitAnd, Builtin::BitOr, Builtin::BitXor] {
            let outcome = world.all_reduce_in_place(&mut [1.0_f32], op);
            assert_fails(outcome, InvalidArgument, &["all_reduce", "f32"]);
        }
    });
}

#[test]
fn elements_of_no_size_or_too_large() {
    on_one_rank(|world| {
        refused(world.broadcast_in_place(&mut [(); 4], 0), "an element has 0 bytes");
        refused(world.send(&[(); 4], 0, 0), "an element has 0 bytes");
        let text = "an element has 65536 bytes, and must have 1 to 65535";
        refused(world.broadcast_in_place(&mut [[0_u8; 65536]], 0), text);
        refused(world.recv(&mut [[0_u8; 65536]], 0, 0), text);
        refused(
            world.all_reduce_in_place(&mut [[0_u8; 4097]], Custom::ordered(|a, _| a)),
            "an element has 4097 bytes, and must have 1 to 4096",
        );
    });
}

#[test]
fn a_shared_buffer_that_cannot_exist() {
    refused(SharedBuffer::<u64>::zeroed(usize::MAX / 4).map(drop), "is too large");
    assert!(SharedBuffer::<u64>::zeroed(0).unwrap().is_empty());
}

#[test]
fn raw_buffers_may_overlap_only_at_the_ranks_own_block() {
    threads(&config(), 3, |world| {
        let rank = world.rank();
        let counts = [1, 3, 2];
        // Gathers blocks that start at `starts`, taking this rank's from `from`.
        let gather = |starts: [usize; 4], from: usize| {
            let mut data = [0_u32; 6];
            data[starts[rank]..starts[rank + 1]].fill(rank as u32 + 1);
            let address = data.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: both spans lie in `data`, which outlasts the call.
            unsafe {
                let len = starts[rank + 1] - starts[rank];
                let input = Span::from_raw(address + 4 * from as u64, len, DataType::U32);
                let output = Span::from_raw(address, data.len(), DataType::U32);
                let call = match starts[1] {
                    2 => op::all_gather(input, output),
                    _ => op::all_gather_v(input, output, &counts),
                };
                world.run(call.on_host()).map(|()| data)
            }
        };
        let even = [0, 2, 4, 6];
        let uneven = [0, 1, 4, 6];
        for (starts, gathered) in [(even, [1, 1, 2, 2, 3, 3]), (uneven, [1, 2, 2, 2, 3, 3])] {
            refused(gather(starts, 3).map(drop), "overlaps");
            assert_eq!(gather(starts, starts[rank]).unwrap(), gathered);
        }
    });
}
