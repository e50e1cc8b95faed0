//! Every type, operator and instruction set against the reference.

use oxccl_abi::{DataType, ReduceOp};
use oxccl_reduce::{Isa, Kernel};

use crate::harness::{GuardedBytes, KernelCall, Random, data_types, kernels, scale};
use crate::reference;

const SOURCES: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 17];

/// Just over two tiles.
fn long(data_type: DataType) -> usize {
    4096 / reference::stored(data_type, data_type.is_narrow_float()).size().unwrap() + 7
}

#[test]
fn short_lengths() {
    let mut random = Random(1);
    for (data_type, op) in kernels() {
        for sources in SOURCES {
            (0..=65).for_each(|count| {
                KernelCall::new(data_type, op, sources).check_random(count, &mut random)
            });
        }
    }
}

#[test]
fn lengths_around_a_tile() {
    let mut random = Random(2);
    for (data_type, op) in kernels() {
        let tile = (long(data_type) - 7) / 2;
        for count in [tile - 1, tile, tile + 1, long(data_type)] {
            for sources in [1, 2, 3, 8] {
                KernelCall::new(data_type, op, sources).check_random(count, &mut random);
            }
        }
    }
}

#[test]
fn in_place_on_each_source_and_on_several() {
    let mut random = Random(3);
    for (data_type, op) in kernels() {
        for sources in SOURCES {
            let each = (0..sources).map(|source| vec![source]);
            for in_place in each.chain([vec![0, sources - 1], (0..sources).collect()]) {
                let count = if op == ReduceOp::SUM && sources <= 5 { long(data_type) } else { 79 };
                KernelCall { in_place, ..KernelCall::new(data_type, op, sources) }
                    .check_random(count, &mut random);
            }
        }
    }
}

#[test]
fn two_targets_get_the_same_bits_as_one() {
    let mut random = Random(7);
    for (data_type, op) in kernels() {
        for (count, isa) in (0..=131).flat_map(|count| Isa::available().map(move |it| (count, it)))
        {
            let inputs =
                [(); 2].map(|()| Vec::from_iter((0..count).map(|_| random.element(data_type))));
            let expected = KernelCall::new(data_type, op, 2).run(isa, &inputs, 0);
            let mut buffers =
                [0, 1, 0, 1].map(|it| GuardedBytes::new(data_type, &inputs[it], random.below(64)));
            // Each target is the opposite source's buffer, or has a buffer of its own.
            let targets = [[1, 2], [0, 3]].map(|choices| choices[random.below(2)]);
            let pointers = buffers.each_mut().map(GuardedBytes::ptr);
            let kernel = Kernel::with_isa(isa, data_type, op).unwrap();
            // SAFETY: each buffer holds `count` elements, and the targets differ.
            unsafe {
                kernel.reduce_twice(
                    targets.map(|it| pointers[it]),
                    [pointers[0], pointers[1]],
                    count,
                )
            };
            for (index, buffer) in buffers.iter().enumerate() {
                let expected =
                    if targets.contains(&index) { &expected } else { &inputs[index % 2] };
                assert_eq!(buffer.elements(), *expected, "{isa}, {data_type}, {op}, {targets:?}");
            }
        }
    }
}

#[test]
fn every_mix_of_wide_and_narrow() {
    let mut random = Random(4);
    for (data_type, op) in kernels().filter(|(data_type, _)| data_type.is_narrow_float()) {
        for sources in 1..=4 {
            for mix in 0..4 << sources {
                let mut call = KernelCall {
                    wide_target: mix & 1 != 0,
                    divisor: (mix & 2 != 0).then_some(3),
                    wide_sources: (0..sources).map(|source| mix >> 2 >> source & 1 != 0).collect(),
                    ..KernelCall::new(data_type, op, sources)
                };
                call.check_random(63, &mut random);
                call.in_place
                    .extend(call.wide_sources.iter().rposition(|&wide| wide == call.wide_target));
                call.check_random(
                    if op == ReduceOp::SUM { long(data_type) } else { 31 },
                    &mut random,
                );
            }
        }
    }
}

#[test]
fn divisors() {
    let mut random = Random(5);
    for (data_type, op) in kernels() {
        for divisor in [1, 2, 3, 7, 128, 255, 300, 65_537, (1 << 24) + 1, 1 << 31, u32::MAX] {
            for sources in [1, 2, 5] {
                let count = if op == ReduceOp::AVERAGE { long(data_type) } else { 21 };
                let in_place = Vec::from_iter((divisor % 2 == 1).then_some(sources - 1));
                KernelCall {
                    divisor: Some(divisor),
                    in_place,
                    ..KernelCall::new(data_type, op, sources)
                }
                .check_random(count, &mut random);
            }
        }
    }
}

#[test]
fn every_pair_of_bytes() {
    let inputs = [(0..1 << 16).map(|i| i >> 8).collect(), (0..1 << 16).map(|i| i & 0xff).collect()];
    for (data_type, op) in kernels().filter(|(data_type, _)| data_type.size() == Some(1)) {
        KernelCall::new(data_type, op, 2).check(&inputs, 0);
    }
}

#[test]
fn scaling_is_a_rounded_product() {
    let mut random = Random(6);
    for data_type in data_types() {
        for count in (0..=65).chain([127, 1000]) {
            let input: Vec<u64> = (0..count).map(|_| random.element(data_type)).collect();
            let factor = random.element(data_type);
            let product = |&x| {
                reference::reduce(
                    data_type,
                    ReduceOp::PRODUCT,
                    &[(x, false), (factor, false)],
                    false,
                    None,
                )
            };
            let expected: Vec<u64> = input.iter().map(product).collect();
            for isa in Isa::available() {
                for in_place in [false, true] {
                    assert_eq!(
                        scale(isa, data_type, &input, factor, in_place),
                        expected,
                        "{isa}, {data_type}"
                    );
                }
            }
        }
    }
}
