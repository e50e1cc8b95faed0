//! Calls on a device, for [`DeviceCommunicator::enqueue`](super::DeviceCommunicator::enqueue) and
//! [`Group::add`](super::Group::add).
//!
//! Each function builds a description of the [`Communicator`] method with the same name, and starts
//! nothing. [`Call::collective`] has the rules for buffers.

#[cfg(doc)]
use crate::Communicator;
pub use crate::untyped::Call;
use crate::untyped::{Collective, Reduction, Span};

macro_rules! collectives {
    ($($name:ident($($arg:ident: $ty:ty),*) = $collective:ident $(.$method:ident($value:expr))*;)*) => {$(
        #[doc = concat!("[`Communicator::", stringify!($name), "`], on a device.")]
        #[inline]
        pub fn $name<'a>(input: impl Into<Span<'a>>, output: impl Into<Span<'a>>, $($arg: $ty),*) -> Call<'a> {
            Call::collective(Collective::$collective, input, output)$(.$method($value))*
        }
    )*};
}

collectives! {
    all_reduce(op: impl Into<Reduction>) = ALL_REDUCE.reduction(op);
    reduce(op: impl Into<Reduction>, root: usize) = REDUCE.reduction(op).root(root);
    broadcast(root: usize) = BROADCAST.root(root);
    all_gather() = ALL_GATHER;
    reduce_scatter(op: impl Into<Reduction>) = REDUCE_SCATTER.reduction(op);
    scan(op: impl Into<Reduction>) = SCAN.reduction(op);
    exscan(op: impl Into<Reduction>) = EXSCAN.reduction(op);
    gather(root: usize) = GATHER.root(root);
    scatter(root: usize) = SCATTER.root(root);
    all_to_all() = ALL_TO_ALL;
    all_gather_v(counts: &'a [usize]) = ALL_GATHER_V.counts(counts);
    reduce_scatter_v(counts: &'a [usize], op: impl Into<Reduction>) =
        REDUCE_SCATTER_V.counts(counts).reduction(op);
    gather_v(counts: &'a [usize], root: usize) = GATHER_V.counts(counts).root(root);
    scatter_v(counts: &'a [usize], root: usize) = SCATTER_V.counts(counts).root(root);
    all_to_all_v(input_counts: &'a [usize], output_counts: &'a [usize]) =
        ALL_TO_ALL_V.counts(input_counts).output_counts(output_counts);
}

/// Blocks the stream's later work until every rank's stream has reached this point.
pub fn barrier() -> Call<'static> {
    // SAFETY: an empty span refers to no memory.
    let nothing = unsafe { Span::from_raw(0, 0, oxccl_abi::DataType::U8) };
    Call::collective(Collective::BARRIER, nothing, nothing)
}

/// Sends `data` to rank `to`. The stream may wait until that rank receives it.
///
/// Messages between two ranks match in order, whatever their tags. A receive that differs in tag,
/// type or length fails the communicator.
pub fn send<'a>(data: impl Into<Span<'a>>, to: usize, tag: u32) -> Call<'a> {
    Call::send(data, to, tag)
}

/// Fills `data` with the next message from rank `from`: see [`send`].
pub fn recv<'a>(data: impl Into<Span<'a>>, from: usize, tag: u32) -> Call<'a> {
    Call::recv(data, from, tag)
}
