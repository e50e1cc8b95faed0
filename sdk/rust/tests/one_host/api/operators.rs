//! Users' own operators and elements.

use std::{array, fmt::Debug};

use oxccl::{Communicator, Custom, Operator, Pod};

use crate::{
    common::{ALGORITHMS, TestTransport, threads},
    support::{TRANSPORTS, on_each_transport},
};

/// Checks every reducing collective, at every root, against a fold in rank order.
fn check<T: Pod + PartialEq + Debug>(
    world: &Communicator,
    block: usize,
    element: impl Fn(usize, usize) -> T,
    combine: fn(T, T) -> T,
    op: impl Operator<T> + Copy,
) {
    let me = world.rank();
    let size = world.size();
    let len = block * world.size();
    let input: Vec<T> = (0..len).map(|i| element(me, i)).collect();
    let fold = |i| (0..size).map(|rank| element(rank, i)).reduce(combine).unwrap();
    let expected: Vec<T> = (0..len).map(fold).collect();
    let place = || format!("rank {me} of {size}, {block} a block, {:?}", world.latest_algorithm());

    let mut data = input.clone();
    world.all_reduce_in_place(&mut data, op).unwrap();
    assert!(data == expected, "all_reduce: {}", place());
    let mut own = vec![T::zeroed(); block];
    world.reduce_scatter(&input, &mut own, op).unwrap();
    assert!(own == expected[me * block..][..block], "reduce_scatter: {}", place());
    for root in 0..size {
        let mut output = vec![T::zeroed(); len];
        world.reduce(&input, &mut output, op, root).unwrap();
        assert!(me != root || output == expected, "reduce: {}", place());
    }

    let prefix = |ranks: usize| {
        let fold = |i| (0..ranks).map(|rank| element(rank, i)).reduce(combine).unwrap();
        (0..len).map(fold).collect::<Vec<T>>()
    };
    world.scan(&input, &mut data, op).unwrap();
    assert!(data == prefix(me + 1), "scan: {}", place());
    // Rank 0 keeps its input, which is the prefix of one rank.
    data.copy_from_slice(&input);
    world.exscan_in_place(&mut data, op).unwrap();
    assert!(data == prefix(me.max(1)), "exscan: {}", place());
}

type Matrix = [u32; 4];

fn product(a: Matrix, b: Matrix) -> Matrix {
    let term = |i: usize, k: usize| a[i / 2 * 2 + k].wrapping_mul(b[k * 2 + i % 2]);
    array::from_fn(|i| term(i, 0).wrapping_add(term(i, 1)))
}

fn matrix(rank: usize, i: usize) -> Matrix {
    [rank + 1, i + 2, rank * rank + 3, 1].map(|entry| entry as u32)
}

fn add<const N: usize>(a: [u8; N], b: [u8; N]) -> [u8; N] {
    array::from_fn(|i| a[i].wrapping_add(b[i]))
}

fn bytes<const N: usize>(rank: usize, i: usize) -> [u8; N] {
    array::from_fn(|at| (rank * 31 + i * 7 + at + at / 256) as u8)
}

#[test]
fn an_ordered_operator_keeps_rank_order_under_every_algorithm() {
    assert_ne!(product(matrix(0, 0), matrix(1, 0)), product(matrix(1, 0), matrix(0, 0)));
    for algorithm in ALGORITHMS {
        for (size, transport) in
            [(2, TestTransport::Both), (5, TestTransport::Socket), (6, TestTransport::Shm)]
        {
            threads(&transport.config(false).set("ALGO", algorithm), size, |world| {
                for block in [1, 3000] {
                    check(&world, block, matrix, product, Custom::ordered(product));
                }
            });
        }
    }
}

#[test]
fn a_commutative_operator_on_odd_sized_elements_under_every_algorithm() {
    for algorithm in ALGORITHMS {
        for (size, transport) in [(3, TestTransport::Both), (4, TestTransport::Socket)] {
            threads(&transport.config(false).set("ALGO", algorithm), size, |world| {
                for block in [1, 12_001] {
                    check(&world, block, bytes::<7>, add, Custom::commutative(add));
                }
            });
        }
    }
}

#[test]
fn elements_of_up_to_four_kibibytes_are_reduced() {
    on_each_transport(3, |world| {
        for block in [1, 70] {
            check(&world, block, bytes::<4096>, add, Custom::commutative(add));
            check(&world, block, bytes::<4093>, add, Custom::ordered(add));
        }
    });
}

#[test]
fn a_chunk_may_be_set_smaller_than_an_element_or_larger_than_any_buffer() {
    for chunk in ["1", "4097", "1000000000000"] {
        for transport in TRANSPORTS {
            threads(&transport.config(false).set("CHUNK_BYTES", chunk), 3, |world| {
                check(&world, 40, bytes::<4096>, add, Custom::commutative(add));
                check(&world, 300, matrix, product, Custom::ordered(product));
            });
        }
    }
}

#[test]
fn a_struct_is_reduced_whatever_its_alignment() {
    #[repr(C, align(128))]
    #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    struct Aligned([u8; 128]);

    on_each_transport(3, |world| {
        let combine = |a: Aligned, b: Aligned| Aligned(add(a.0, b.0));
        for block in [1, 2000] {
            check(&world, block, |r, i| Aligned(bytes(r, i)), combine, Custom::ordered(combine));
        }
    });
}
