//! A user's operator over plain data of many sizes.

use bytemuck::Pod;
use oxccl_reduce::{Source, reduce_with};

use crate::harness::Random;
use crate::reference::pairwise;

/// Reduces misaligned buffers into a separate one, then in place on each source.
fn check<T: Pod>(counts: &[usize], combine: impl Fn(T, T) -> T) {
    let mut random = Random(7);
    for sources in (1..=9).chain([17]) {
        for &count in counts {
            let len = count * size_of::<T>();
            // One spare byte at each end, and one more buffer than there are sources.
            let inputs: Vec<Vec<u8>> = (0..=sources)
                .map(|_| (0..len + 2).map(|_| random.below(256) as u8).collect())
                .collect();
            let element = |input: &[u8], i| {
                bytemuck::pod_read_unaligned(&input[1 + i * size_of::<T>()..][..size_of::<T>()])
            };
            let totals: Vec<T> = (0..count)
                .map(|i| {
                    pairwise(
                        inputs[..sources].iter().map(|input| element(input, i)).collect(),
                        &combine,
                    )
                })
                .collect();
            for target in 0..=sources {
                let mut buffers = inputs.clone();
                let mut expected = inputs.clone();
                expected[target][1..=len].copy_from_slice(bytemuck::cast_slice(&totals));
                let ptrs: Vec<_> =
                    buffers.iter_mut().map(|buffer| buffer.as_mut_ptr().wrapping_add(1)).collect();
                let list: Vec<_> =
                    ptrs[..sources].iter().map(|&ptr| Source { ptr, wide: false }).collect();
                // SAFETY: the buffers are disjoint, and each holds `count` elements after its first
                // byte.
                unsafe { reduce_with(ptrs[target], &list, count, &combine) };
                assert!(
                    buffers == expected,
                    "{sources} sources of {count} elements, into buffer {target}"
                );
            }
        }
    }
}

/// Neither commutative nor associative, so that any other order shows.
fn mix<const N: usize>(a: [u8; N], b: [u8; N]) -> [u8; N] {
    std::array::from_fn(|i| a[i].wrapping_mul(3).wrapping_add(b[(i + 1) % N].rotate_left(1)))
}

#[test]
fn small_elements() {
    let counts: Vec<usize> = (0..=65).chain([256, 513, 4100]).collect();
    check(&counts, mix::<1>);
    check(&counts, mix::<3>);
    check(&counts, |a: u64, b| a.wrapping_mul(3) ^ b.rotate_left(1));
}

#[test]
fn elements_larger_than_a_block_or_a_tile() {
    check(&[0, 1, 16, 41], mix::<100>);
    check(&[0, 1, 3], mix::<4096>);
}

#[test]
fn elements_of_no_size() {
    let sources = [Source { ptr: std::ptr::dangling(), wide: false }; 3];
    // SAFETY: any pointer is valid for no bytes.
    unsafe {
        reduce_with(std::ptr::dangling_mut(), &sources, 5, &|(), ()| {
            panic!("there is nothing to combine")
        })
    };
}
