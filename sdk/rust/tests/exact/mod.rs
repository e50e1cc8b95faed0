//! The bits that reproducible mode promises, from a sequential reference.

use oxccl::{Communicator, Number, Sum, bf16};

/// Messages repeat this many values, so that each lands at many places in them.
const PERIOD: usize = 251;

/// Values of such different sizes that almost any other order of adding gives other bits.
fn value(rank: usize, index: usize) -> f32 {
    let random = ((rank * PERIOD + index + 1) as u32)
        .wrapping_mul(2_654_435_761)
        .rotate_left(13)
        .wrapping_mul(40_503);
    f32::from_bits(random & 0x87ff_ffff | 0x3800_0000)
}

fn pairwise(values: &[f32]) -> f32 {
    match values {
        [only] => *only,
        _ => {
            let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
            pairwise(left) + pairwise(right)
        }
    }
}

fn assert_type<T: Number + Into<f32>>(world: &Communicator, bytes: usize, round: fn(f32) -> T) {
    let (rank, size, count) = (world.rank(), world.size(), bytes / size_of::<T>());
    let column = |i| (0..size).map(|rank| round(value(rank, i)).into()).collect::<Vec<f32>>();
    let repeated = |element: &dyn Fn(usize) -> T| {
        (0..PERIOD).map(element).collect::<Vec<T>>().repeat(count / PERIOD + 1)
    };
    let (input, expected) =
        (repeated(&|i| round(value(rank, i))), repeated(&|i| round(pairwise(&column(i)))));
    let assert_same = |what: &str, got: &[T], start: usize| {
        let [got, expected] =
            [got, &expected[start..][..got.len()]].map(bytemuck::cast_slice::<T, u8>);
        assert!(got == expected, "{what} of {bytes} bytes by {:?}", world.latest_algorithm());
    };

    let mut output = input[..count].to_vec();
    world.all_reduce_in_place(&mut output, Sum).unwrap();
    assert_same("all_reduce", &output, 0);
    output.fill(T::zeroed());
    world.reduce(&input[..count], &mut output, Sum, size - 2).unwrap();
    assert_same("reduce", if rank == size - 2 { &output } else { &[] }, 0);
    let block = count / size;
    output.fill(T::zeroed());
    world.reduce_scatter(&input[..block * size], &mut output[..block], Sum).unwrap();
    assert_same("reduce_scatter", &output[..block], rank * block);
}

/// Sums f32 and bf16 in messages of each of the `sizes`, by each collective that reduces.
pub(crate) fn assert_pairwise(world: &Communicator, sizes: &[usize]) {
    let column = |i| (0..world.size()).map(|rank| value(rank, i)).collect::<Vec<_>>();
    let shows_order = |i| pairwise(&column(i)) != column(i).iter().rev().sum::<f32>();
    assert!((0..PERIOD).any(shows_order), "these values would pass in any order");
    for &bytes in sizes {
        assert_type(world, bytes, |x| x);
        assert_type(world, bytes, bf16::from_f32);
    }
}
