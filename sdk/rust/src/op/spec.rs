//! The types behind [`Operation`], which hold a call's arguments until it is prepared.

use std::marker::PhantomData;

use bytemuck::Pod;
use oxccl_abi::{Call, Collective};
use oxccl_engine::{Submission, Transfer, erase_lifetime};
use oxccl_link::RawBuf;

use super::{
    Operation,
    prepare::{self, Arguments, BufferView},
};
use crate::{Operator, Result, element::data_type, operator::NoOperator};

pub(super) mod sealed {
    pub trait Sealed {
        /// Checks the call for `rank` of `size`. The result points into `self` and into what `self`
        /// borrows, so `self` must not be moved or used while the result is in use.
        fn prepare(&mut self, rank: usize, size: usize) -> crate::Result<super::Submission>;
    }
}

/// The buffers of a collective.
pub(super) trait Buffers<T> {
    type Returned;

    /// The input, and the output unless the call is in place.
    fn views(&mut self) -> (BufferView, Option<BufferView>);

    fn into_returned(self) -> Self::Returned;
}

pub(super) struct OutOfPlace<I, O>(pub(super) I, pub(super) O);

pub(super) struct InPlace<D>(pub(super) D);

#[inline]
fn shared<T>(slice: &[T]) -> BufferView {
    BufferView { address: slice.as_ptr().cast_mut().cast(), len: slice.len() }
}

#[inline]
fn exclusive<T>(slice: &mut [T]) -> BufferView {
    BufferView { len: slice.len(), address: slice.as_mut_ptr().cast() }
}

impl<T, I: AsRef<[T]>, O: AsMut<[T]>> Buffers<T> for OutOfPlace<I, O> {
    type Returned = (I, O);

    #[inline]
    fn views(&mut self) -> (BufferView, Option<BufferView>) {
        (shared(self.0.as_ref()), Some(exclusive(self.1.as_mut())))
    }

    fn into_returned(self) -> (I, O) {
        (self.0, self.1)
    }
}

impl<T, D: AsMut<[T]>> Buffers<T> for InPlace<D> {
    type Returned = D;

    #[inline]
    fn views(&mut self) -> (BufferView, Option<BufferView>) {
        (exclusive(self.0.as_mut()), None)
    }

    fn into_returned(self) -> D {
        self.0
    }
}

impl Buffers<u8> for () {
    type Returned = ();

    fn views(&mut self) -> (BufferView, Option<BufferView>) {
        (shared::<u8>(&[]), Some(exclusive::<u8>(&mut [])))
    }

    fn into_returned(self) {}
}

type NoCounts = [usize; 0];

/// A collective on elements of type `T`.
pub(super) struct CollectiveOp<T, B, R = NoOperator, C = NoCounts, D = NoCounts> {
    collective: Collective,
    buffers: B,
    root: usize,
    operator: R,
    /// The counts, and the output's counts if they differ.
    counts: (C, Option<D>),
    element: PhantomData<fn(T)>,
}

impl<T, B> CollectiveOp<T, B> {
    #[inline]
    pub(super) fn new(collective: Collective, buffers: B) -> Self {
        let element = PhantomData;
        Self { collective, buffers, root: 0, operator: NoOperator, counts: ([], None), element }
    }

    #[inline]
    pub(super) fn with_operator<R>(self, operator: R) -> CollectiveOp<T, B, R> {
        let Self { collective, buffers, root, counts, element, .. } = self;
        CollectiveOp { collective, buffers, root, operator, counts, element }
    }
}

impl<T, B, R> CollectiveOp<T, B, R> {
    #[inline]
    pub(super) fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub(super) fn with_counts<C>(self, counts: C) -> CollectiveOp<T, B, R, C> {
        self.with_separate_counts(counts, None)
    }

    pub(super) fn with_separate_counts<C, D>(
        self,
        input: C,
        output: Option<D>,
    ) -> CollectiveOp<T, B, R, C, D> {
        let Self { collective, buffers, root, operator, element, .. } = self;
        CollectiveOp { collective, buffers, root, operator, counts: (input, output), element }
    }
}

impl<T, B, R, C, D> sealed::Sealed for CollectiveOp<T, B, R, C, D>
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
        call.op = operator.op();
        call.root = *root;
        call.element_size = size_of::<T>();
        let mut factor = [0; 8];
        if let Some(value) = operator.factor() {
            factor[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        }
        let counts = counts.as_ref();
        let output_counts = output_counts.as_ref().map_or(counts, AsRef::as_ref);
        let (input, output) = buffers.views();
        let arguments =
            Arguments { call, input, output, counts: [counts, output_counts], rank, size };
        arguments.prepare(factor, operator.closure().map(erase_lifetime))
    }
}

impl<T, B: Buffers<T>, R, C, D> Operation for CollectiveOp<T, B, R, C, D>
where
    Self: sealed::Sealed,
{
    type Buffers = B::Returned;

    fn into_buffers(self) -> B::Returned {
        self.buffers.into_returned()
    }
}

/// Declares a send or a receive.
macro_rules! transfer {
    ($name:ident, $device_holds:ident :: $slice:ident, $view:ident, $sends:literal) => {
        pub(crate) struct $name<T, D> {
            data: D,
            peer: usize,
            tag: u64,
            element: PhantomData<fn(T)>,
        }

        impl<T: Pod, D: $device_holds<[T]>> $name<T, D> {
            pub(crate) fn new(data: D, peer: usize, tag: u64) -> Self {
                Self { data, peer, tag, element: PhantomData }
            }
        }

        impl<T: Pod, D: $device_holds<[T]>> sealed::Sealed for $name<T, D> {
            fn prepare(&mut self, _rank: usize, size: usize) -> Result<Submission> {
                let BufferView { address, len } = $view(self.data.$slice());
                let element_size = size_of::<T>();
                let peer = self.peer;
                let tag = self.tag;
                let data_type = data_type::<T>();
                let buffer = RawBuf::new(address, len * element_size);
                let transfer =
                    Transfer { sends: $sends, peer, tag, data_type, element_size, buffer };
                prepare::transfer(transfer, size)
            }
        }

        impl<T: Pod, D: $device_holds<[T]>> Operation for $name<T, D> {
            type Buffers = D;

            fn into_buffers(self) -> D {
                self.data
            }
        }
    };
}

transfer!(Send, AsRef::as_ref, shared, true);
transfer!(Receive, AsMut::as_mut, exclusive, false);
