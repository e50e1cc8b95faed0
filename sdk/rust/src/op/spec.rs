//! The types behind [`Operation`], which hold a call's arguments until it is prepared.

use std::{marker::PhantomData, mem, ptr::NonNull};

use bytemuck::Pod;
use oxccl_abi::{Call, Collective};
use oxccl_engine::{Combine, Submission, Transfer};
use oxccl_link::RawBuf;

use super::{
    Operation,
    prepare::{self, Arguments, View},
};
use crate::{Operator, Result, element::data_type, operator::NoOperator};

pub(super) mod sealed {
    pub trait Sealed {
        /// Checks the call for one of `size` ranks. What it returns points into `self`, and into
        /// what `self` borrows, so `self` must be neither moved nor used while that is.
        fn prepare(&mut self, rank: usize, size: usize) -> crate::Result<super::Submission>;
    }
}

/// The buffers of a collective.
pub(super) trait Buffers<T> {
    type Given;

    /// The input, and the output unless the call is in place.
    fn views(&mut self) -> (View, Option<View>);

    fn give_back(self) -> Self::Given;
}

pub(super) struct Apart<I, O>(pub(super) I, pub(super) O);

pub(super) struct InPlace<D>(pub(super) D);

#[inline]
fn shared<T>(slice: &[T]) -> View {
    View { address: slice.as_ptr().cast_mut().cast(), len: slice.len() }
}

#[inline]
fn exclusive<T>(slice: &mut [T]) -> View {
    View { len: slice.len(), address: slice.as_mut_ptr().cast() }
}

impl<T, I: AsRef<[T]>, O: AsMut<[T]>> Buffers<T> for Apart<I, O> {
    type Given = (I, O);

    #[inline]
    fn views(&mut self) -> (View, Option<View>) {
        (shared(self.0.as_ref()), Some(exclusive(self.1.as_mut())))
    }

    fn give_back(self) -> (I, O) {
        (self.0, self.1)
    }
}

impl<T, D: AsMut<[T]>> Buffers<T> for InPlace<D> {
    type Given = D;

    #[inline]
    fn views(&mut self) -> (View, Option<View>) {
        (exclusive(self.0.as_mut()), None)
    }

    fn give_back(self) -> D {
        self.0
    }
}

impl Buffers<u8> for () {
    type Given = ();

    fn views(&mut self) -> (View, Option<View>) {
        (shared::<u8>(&[]), Some(exclusive::<u8>(&mut [])))
    }

    fn give_back(self) {}
}

type NoCounts = [usize; 0];

/// A collective on elements of type `T`.
pub(super) struct Spec<T, B, R = NoOperator, C = NoCounts, D = NoCounts> {
    collective: Collective,
    buffers: B,
    root: usize,
    operator: R,
    /// The counts, and the output's where they differ.
    counts: (C, Option<D>),
    element: PhantomData<fn(T)>,
}

impl<T, B> Spec<T, B> {
    #[inline]
    pub(super) fn of(collective: Collective, buffers: B) -> Self {
        let element = PhantomData;
        Self { collective, buffers, root: 0, operator: NoOperator, counts: ([], None), element }
    }

    #[inline]
    pub(super) fn by<R>(self, operator: R) -> Spec<T, B, R> {
        let Self { collective, buffers, root, counts, element, .. } = self;
        Spec { collective, buffers, root, operator, counts, element }
    }
}

impl<T, B, R> Spec<T, B, R> {
    #[inline]
    pub(super) fn at(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub(super) fn counted<C>(self, counts: C) -> Spec<T, B, R, C> {
        self.counted_apart(counts, None)
    }

    pub(super) fn counted_apart<C, D>(self, input: C, output: Option<D>) -> Spec<T, B, R, C, D> {
        let Self { collective, buffers, root, operator, element, .. } = self;
        Spec { collective, buffers, root, operator, counts: (input, output), element }
    }
}

impl<T, B, R, C, D> sealed::Sealed for Spec<T, B, R, C, D>
where
    T: Pod,
    B: Buffers<T>,
    R: Operator<T>,
    C: AsRef<[usize]>,
    D: AsRef<[usize]>,
{
    #[inline]
    fn prepare(&mut self, rank: usize, size: usize) -> Result<Submission> {
        let Self { collective, buffers, root, operator, counts: (counts, output_counts), .. } =
            self;
        let mut call = Call::new(*collective, data_type::<T>(), 0);
        (call.op, call.root, call.element_size) = (operator.op(), *root, size_of::<T>());
        let mut factor = [0; 8];
        if let Some(value) = operator.factor() {
            factor[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        }
        let erase = |closure: &dyn Combine| {
            // SAFETY: only the lifetime changes, and a pointer promises nothing.
            unsafe {
                mem::transmute::<NonNull<dyn Combine + '_>, NonNull<dyn Combine>>(closure.into())
            }
        };
        let counts = counts.as_ref();
        let output_counts = output_counts.as_ref().map_or(counts, AsRef::as_ref);
        let (input, output) = buffers.views();
        let arguments =
            Arguments { call, input, output, counts: [counts, output_counts], rank, size };
        arguments.prepare(factor, operator.closure().map(erase))
    }
}

impl<T, B: Buffers<T>, R, C, D> Operation for Spec<T, B, R, C, D>
where
    Self: sealed::Sealed,
{
    type Buffers = B::Given;

    fn into_buffers(self) -> B::Given {
        self.buffers.give_back()
    }
}

/// Declares a send or a receive.
macro_rules! transfer {
    ($name:ident, $bound:ident :: $slice:ident, $view:ident, $sends:literal) => {
        pub(crate) struct $name<T, D> {
            data: D,
            peer: usize,
            tag: u64,
            element: PhantomData<fn(T)>,
        }

        impl<T: Pod, D: $bound<[T]>> $name<T, D> {
            pub(crate) fn new(data: D, peer: usize, tag: u64) -> Self {
                Self { data, peer, tag, element: PhantomData }
            }
        }

        impl<T: Pod, D: $bound<[T]>> sealed::Sealed for $name<T, D> {
            fn prepare(&mut self, _rank: usize, size: usize) -> Result<Submission> {
                let (View { address, len }, element_size) =
                    ($view(self.data.$slice()), size_of::<T>());
                let (peer, tag, data_type) = (self.peer, self.tag, data_type::<T>());
                let buffer = RawBuf::new(address, len * element_size);
                let transfer =
                    Transfer { sends: $sends, peer, tag, data_type, element_size, buffer };
                prepare::transfer(transfer, size)
            }
        }

        impl<T: Pod, D: $bound<[T]>> Operation for $name<T, D> {
            type Buffers = D;

            fn into_buffers(self) -> D {
                self.data
            }
        }
    };
}

transfer!(Send, AsRef::as_ref, shared, true);
transfer!(Receive, AsMut::as_mut, exclusive, false);
