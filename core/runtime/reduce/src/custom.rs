//! Reductions with a user's operator.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::format::Plain;
use crate::operand::{Source, Target};
use crate::tree::Pairwise;
use crate::{loops, routines};

/// Combines `count` elements of every source with a user's operator, in the pairwise order of
/// [`Kernel::reduce`](crate::Kernel::reduce). `combine` gets the earlier source on its left. One
/// source is copied.
///
/// # Safety
/// `target` is valid for writing `count` elements of type `T`, and each source for reading as many,
/// at any alignment. Each source is exactly the target's range or disjoint from it. None is wide.
///
/// # Panics
/// If there is no source.
pub unsafe fn reduce_with<T: Pod>(
    target: *mut u8,
    sources: &[Source],
    count: usize,
    combine: &impl Fn(T, T) -> T,
) {
    assert!(!sources.is_empty(), "a reduction needs at least one source");
    if count == 0 || size_of::<T>() == 0 {
        return;
    }
    let custom = Custom { combine, element: PhantomData };
    let target = Target { ptr: target, wide: false };
    // SAFETY: the caller guarantees valid buffers, and each span lies inside them.
    unsafe {
        match *sources {
            [only] => routines::copy::<T>(target.ptr, only.ptr, count),
            [a, b] => custom.pair(target, a, b, count),
            _ => custom
                .spans(count)
                .for_each(|span| custom.fold(custom.part(target, span), sources, span)),
        }
    }
}

struct Custom<T, F> {
    combine: F,
    element: PhantomData<T>,
}

impl<T: Pod, F: Fn(T, T) -> T> Pairwise for Custom<T, F> {
    type Largest = T;

    fn size(&self, _wide: bool) -> usize {
        size_of::<T>()
    }

    unsafe fn pair(&self, target: Target, a: Source, b: Source, count: usize) {
        // SAFETY: the caller guarantees valid buffers, and every CPU runs plain formats.
        unsafe {
            loops::binary::<Plain<T>, Plain<T>, Plain<T>>(
                target.ptr,
                a.ptr,
                b.ptr,
                count,
                &self.combine,
            )
        }
    }
}
