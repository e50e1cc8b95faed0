//! The bits that are promised, from a sequential reference: in reproducible mode, and for narrow
//! floats in any mode.

use oxccl::{Average, Communicator, Number, Operator, ScaledSum, Sum, bf16, f16};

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
pub fn assert_pairwise(world: &Communicator, sizes: &[usize]) {
    let column = |i| (0..world.size()).map(|rank| value(rank, i)).collect::<Vec<_>>();
    let shows_order = |i| pairwise(&column(i)) != column(i).iter().rev().sum::<f32>();
    assert!((0..PERIOD).any(shows_order), "these values would pass in any order");
    for &bytes in sizes {
        assert_type(world, bytes, |x| x);
        assert_type(world, bytes, bf16::from_f32);
    }
}

/// Reduces `count` elements a rank by each collective, where `input` gives each rank's, and
/// `expected` each result. It returns the all-reduce's algorithm.
fn assert_reduces<T: Number + Into<f32>>(
    world: &Communicator,
    (count, op): (usize, impl Operator<T> + Copy),
    input: impl Fn(usize, usize) -> T,
    expected: impl Fn(usize) -> T,
) -> String {
    let (rank, size) = (world.rank(), world.size());
    let input = Vec::from_iter((0..count * size).map(|index| input(rank, index)));
    let assert_same = |what: &str, got: &[T], start: usize| {
        for (index, &got) in (start..).zip(got) {
            let (got, expected): (f32, f32) = (got.into(), expected(index).into());
            assert_eq!(
                got,
                expected,
                "element {index} of {what} by {:?}",
                world.latest_algorithm()
            );
        }
    };
    let mut output = input.clone();
    world.reduce_scatter(&input, &mut output[..count], op).unwrap();
    assert_same("reduce_scatter", &output[..count], rank * count);
    world.reduce(&input, &mut output, op, 1).unwrap();
    assert_same("reduce", if rank == 1 { &output } else { &[] }, 0);
    world.all_reduce(&input, &mut output, op).unwrap();
    assert_same("all_reduce", &output, 0);
    world.latest_algorithm().unwrap()
}

/// Asserts that sums, averages and scaled sums of narrow floats, `count` for each of an even number
/// of ranks, are exact but for one rounding. It returns the algorithm of an all-reduce.
pub fn assert_rounded_once(world: &Communicator, count: usize) -> String {
    let size = world.size();
    // Whole numbers that bf16 holds, and whose sums f32 holds in any order.
    let whole = |rank, index| (value(rank, index % PERIOD).to_bits() >> 8 & 0xff) as f32;
    let sum = |index| (0..size).map(|rank| whole(rank, index)).sum::<f32>();
    let narrow = |rank, index| bf16::from_f32(whole(rank, index));
    assert_reduces(world, (count, Sum), narrow, |index| bf16::from_f32(sum(index)));
    assert_reduces(world, (count, Average), narrow, |i| bf16::from_f32(sum(i) / size as f32));
    let doubled = ScaledSum(bf16::from_f32(2.0));
    assert_reduces(world, (count, doubled), narrow, |index| bf16::from_f32(2.0 * sum(index)));

    // Half of the ranks together overflow f16, whichever their number.
    let large = if size < 44 { 40_000.0 } else { 3000.0 };
    let signed = |rank, _| f16::from_f32(if rank < size / 2 { large } else { -large });
    assert_reduces(world, (count, Sum), signed, |_| f16::ZERO);
    let total = bf16::from_f32(1.0625 * size as f32);
    assert_reduces(world, (count, Sum), |_, _| bf16::from_f32(1.0625), |_| total)
}
