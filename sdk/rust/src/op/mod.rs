//! Calls as values, for [`Communicator::start`] and [`Group::add`](crate::Group::add).
//!
//! Each function builds a description of the [`Communicator`] method with the same name, and starts
//! nothing. A buffer may be borrowed or owned: any type that gives a slice will do.

pub(crate) mod prepare;
mod spec;

use bytemuck::Pod;
use oxccl_abi::Collective;

use self::spec::{CollectiveOp, InPlace, OutOfPlace};
use crate::{Communicator, Error, Operator, Result};

pub(crate) use self::spec::{Receive, Send, sealed::Sealed};

/// A call that has not started, with its buffers.
pub trait Operation: Sealed {
    /// What [`Request::wait`](crate::Request::wait) returns: `(input, output)`, or the only buffer
    /// of a call that has one buffer.
    type Buffers;

    /// Drops the call, and returns its buffers.
    fn into_buffers(self) -> Self::Buffers;
}

impl Communicator {
    /// Runs a call from [`op`](self), and returns when the call has completed.
    #[inline(always)]
    pub fn run(&self, operation: impl Operation) -> Result<()> {
        self.run_with_progress(operation, || false)
    }

    /// Like [`Self::run`], for a caller that must progress other work while it waits, such as
    /// another library's messages or an interpreter's signal handlers.
    ///
    /// Unless the call ends within a few microseconds, this thread calls `progress` between its
    /// polls, and at least every 10 ms. The wait never sleeps while `progress` returns true.
    /// `progress` may use any communicator, and may abort this one.
    ///
    /// ```
    /// let world = oxccl::init()?;
    /// # fn poll_other_library() {}
    /// world.run_with_progress(oxccl::op::barrier(), || {
    ///     poll_other_library();
    ///     true
    /// })?;
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    #[inline(always)]
    pub fn run_with_progress(
        &self,
        mut operation: impl Operation,
        mut progress: impl FnMut() -> bool,
    ) -> Result<()> {
        let call = operation.prepare(self.rank(), self.size())?;
        // SAFETY: `operation` stays on the stack, unmoved and unused, until the call has completed.
        unsafe { self.shared.engine.run(&call, &mut progress) }.map_err(Error::from_call)
    }

    /// Returns once every rank has entered the barrier.
    pub fn barrier(&self) -> Result<()> {
        self.run(barrier())
    }
}

/// Declares each collective twice: as a value, and as a blocking method.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])* fn $name:ident($($arg:ident: $ty:ty),*) = $collective:ident $(.$step:ident $values:tt)*;
        $(#[$doc_in_place:meta])* fn $in_place:ident($($own_arg:ident: $own_ty:ty),*) =
            $own_collective:ident $(.$own_step:ident $own_values:tt)*;
    )*) => {
        $(
            #[doc = concat!("[`Communicator::", stringify!($name), "`], as a value.")]
            #[inline]
            pub fn $name<T: Pod, I: AsRef<[T]>, O: AsMut<[T]>>(input: I, output: O, $($arg: $ty),*)
                -> impl Operation<Buffers = (I, O)>
            {
                CollectiveOp::new(Collective::$collective, OutOfPlace(input, output))$(.$step $values)*
            }

            #[doc = concat!("[`Communicator::", stringify!($in_place), "`], as a value.")]
            #[inline]
            pub fn $in_place<T: Pod, D: AsMut<[T]>>(data: D, $($own_arg: $own_ty),*)
                -> impl Operation<Buffers = D>
            {
                CollectiveOp::new(Collective::$own_collective, InPlace(data))$(.$own_step $own_values)*
            }
        )*

        /// Collectives. All ranks must make the same calls in the same order. Each rank decides for
        /// itself whether to call in place.
        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Pod>(&self, input: &[T], output: &mut [T], $($arg: $ty),*) -> Result<()> {
                self.run($name(input, output, $($arg),*))
            }

            $(#[$doc_in_place])*
            #[inline]
            pub fn $in_place<T: Pod>(&self, data: &mut [T], $($own_arg: $own_ty),*) -> Result<()> {
                self.run($in_place(data, $($own_arg),*))
            }
        )*}
    };
}

collectives! {
    /// Gives every rank the reduction of all inputs. Every rank gets the same bits.
    fn all_reduce(op: impl Operator<T>) = ALL_REDUCE.with_operator(op);
    /// Replaces `data` with the reduction of all ranks' `data`.
    fn all_reduce_in_place(op: impl Operator<T>) = ALL_REDUCE.with_operator(op);

    /// Gives `root` the reduction of all inputs. Other ranks' outputs are ignored.
    fn reduce(op: impl Operator<T>, root: usize) = REDUCE.with_operator(op).with_root(root);
    /// Replaces `root`'s `data` with the reduction of all ranks' `data`.
    fn reduce_in_place(op: impl Operator<T>, root: usize) =
        REDUCE.with_operator(op).with_root(root);

    /// Gives every rank `root`'s input. Other ranks' inputs are ignored.
    fn broadcast(root: usize) = BROADCAST.with_root(root);
    /// Replaces `data` with `root`'s `data`.
    fn broadcast_in_place(root: usize) = BROADCAST.with_root(root);

    /// Gives every rank all inputs, concatenated in rank order.
    fn all_gather() = ALL_GATHER;
    /// `data` has a block for each rank. Fills each other rank's block from that rank's `data`.
    fn all_gather_in_place() = ALL_GATHER;

    /// `input` has a block for each rank. Rank `r` gets the reduction of all ranks' block `r`.
    fn reduce_scatter(op: impl Operator<T>) = REDUCE_SCATTER.with_operator(op);
    /// `data` has a block for each rank. Rank `r` gets the reduction of all ranks' block `r`, in
    /// its own block `r`.
    fn reduce_scatter_in_place(op: impl Operator<T>) = REDUCE_SCATTER.with_operator(op);

    /// Gives rank `r` the reduction of the inputs of ranks `0..=r`. The operator may be any but
    /// [`Average`](crate::Average).
    ///
    /// ```
    /// let world = oxccl::init()?;
    /// let mut ranks_so_far = [0];
    /// world.scan(&[1], &mut ranks_so_far, oxccl::Sum)?;
    /// assert_eq!(ranks_so_far, [world.rank() as u32 + 1]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    fn scan(op: impl Operator<T>) = SCAN.with_operator(op);
    /// Replaces rank `r`'s `data` with the reduction of the `data` of ranks `0..=r`.
    fn scan_in_place(op: impl Operator<T>) = SCAN.with_operator(op);

    /// Gives rank `r` the reduction of the inputs of ranks `0..r`. Rank 0's output is ignored. The
    /// operator may be any but [`Average`](crate::Average).
    fn exscan(op: impl Operator<T>) = EXSCAN.with_operator(op);
    /// Replaces rank `r`'s `data` with the reduction of the `data` of ranks `0..r`. Rank 0's `data`
    /// is left unchanged.
    fn exscan_in_place(op: impl Operator<T>) = EXSCAN.with_operator(op);

    /// Gives `root` all inputs, concatenated in rank order. Other ranks' outputs are ignored.
    fn gather(root: usize) = GATHER.with_root(root);
    /// `data` has a block for each rank. Fills block `r` on `root` from rank `r`'s block `r`.
    fn gather_in_place(root: usize) = GATHER.with_root(root);

    /// Gives each rank its block of `root`'s input. Other ranks' inputs are ignored.
    fn scatter(root: usize) = SCATTER.with_root(root);
    /// `data` has a block for each rank. Fills rank `r`'s block `r` from `root`'s block `r`.
    fn scatter_in_place(root: usize) = SCATTER.with_root(root);

    /// Both buffers have a block for each rank. Block `s` of the output is this rank's block of
    /// rank `s`'s input.
    fn all_to_all() = ALL_TO_ALL;
    /// `data` has a block for each rank. Swaps block `s` with rank `s`'s block for this rank.
    fn all_to_all_in_place() = ALL_TO_ALL;

    /// Like [`Self::all_gather`], where rank `r`'s block has `counts[r]` elements.
    fn all_gather_v(counts: impl AsRef<[usize]>) = ALL_GATHER_V.with_counts(counts);
    /// Like [`Self::all_gather_in_place`], where rank `r`'s block has `counts[r]` elements.
    fn all_gather_v_in_place(counts: impl AsRef<[usize]>) = ALL_GATHER_V.with_counts(counts);

    /// Like [`Self::reduce_scatter`], where rank `r`'s block has `counts[r]` elements.
    fn reduce_scatter_v(counts: impl AsRef<[usize]>, op: impl Operator<T>) =
        REDUCE_SCATTER_V.with_operator(op).with_counts(counts);
    /// Like [`Self::reduce_scatter_in_place`], where rank `r`'s block has `counts[r]` elements.
    fn reduce_scatter_v_in_place(counts: impl AsRef<[usize]>, op: impl Operator<T>) =
        REDUCE_SCATTER_V.with_operator(op).with_counts(counts);

    /// Like [`Self::gather`], where rank `r`'s block has `counts[r]` elements. Only `root`'s
    /// counts are read.
    fn gather_v(counts: impl AsRef<[usize]>, root: usize) =
        GATHER_V.with_root(root).with_counts(counts);
    /// Like [`Self::gather_in_place`], where rank `r`'s block has `counts[r]` elements.
    fn gather_v_in_place(counts: impl AsRef<[usize]>, root: usize) =
        GATHER_V.with_root(root).with_counts(counts);

    /// Like [`Self::scatter`], where rank `r`'s block has `counts[r]` elements. Only `root`'s
    /// counts are read.
    fn scatter_v(counts: impl AsRef<[usize]>, root: usize) =
        SCATTER_V.with_root(root).with_counts(counts);
    /// Like [`Self::scatter_in_place`], where rank `r`'s block has `counts[r]` elements.
    fn scatter_v_in_place(counts: impl AsRef<[usize]>, root: usize) =
        SCATTER_V.with_root(root).with_counts(counts);

    /// Like [`Self::all_to_all`], sending `input_counts[r]` elements to rank `r` and receiving
    /// `output_counts[r]` from it.
    fn all_to_all_v(input_counts: impl AsRef<[usize]>, output_counts: impl AsRef<[usize]>) =
        ALL_TO_ALL_V.with_separate_counts(input_counts, Some(output_counts));
    /// Like [`Self::all_to_all_in_place`], swapping `counts[r]` elements with rank `r`.
    fn all_to_all_v_in_place(counts: impl AsRef<[usize]>) = ALL_TO_ALL_V.with_counts(counts);
}

/// [`Communicator::barrier`], as a value.
pub fn barrier() -> impl Operation<Buffers = ()> {
    CollectiveOp::<u8, _>::new(Collective::BARRIER, ())
}

/// [`Communicator::send`], as a value.
pub fn send<T: Pod, D: AsRef<[T]>>(data: D, to: usize, tag: u32) -> impl Operation<Buffers = D> {
    Send::new(data, to, tag.into())
}

/// [`Communicator::recv`], as a value.
pub fn recv<T: Pod, D: AsMut<[T]>>(data: D, from: usize, tag: u32) -> impl Operation<Buffers = D> {
    Receive::new(data, from, tag.into())
}
