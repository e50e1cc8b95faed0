//! Calls on a device, for [`DeviceCommunicator::enqueue`](super::DeviceCommunicator::enqueue) and
//! [`Group::add`](super::Group::add).
//!
//! Each function here describes what the [`Communicator`] method of the same name does, and does
//! nothing yet. As in NCCL, a call is in place if its two buffers are the same, or the smaller is
//! this rank's block of the larger. They may not overlap in any other way. A buffer that a rank
//! ignores may be empty, but has the call's type.

use oxccl_abi::{Collective, ReduceOp, Shape};
use oxccl_engine::{Job, Transfer};
use oxccl_streams::Work;

use super::{Reduction, Span};
#[cfg(doc)]
use crate::Communicator;
use crate::{
    Error, Operation, Result,
    op::{
        Sealed,
        prepare::{self, Arguments, Prepared, View, invalid},
    },
};

/// A call that has not been enqueued.
#[derive(Clone, Copy, Debug)]
#[must_use = "a call does nothing until it is enqueued"]
pub struct Call<'a>(Kind<'a>);

#[derive(Clone, Copy, Debug)]
enum Kind<'a> {
    Collective(Details<'a>),
    Transfer { data: Span<'a>, peer: usize, tag: u32, sends: bool },
}

#[derive(Clone, Copy, Debug)]
struct Details<'a> {
    collective: Collective,
    buffers: [Span<'a>; 2],
    reduction: Reduction,
    root: usize,
    counts: [&'a [usize]; 2],
}

impl<'a> Details<'a> {
    #[inline]
    fn of(collective: Collective, input: Span<'a>, output: Span<'a>) -> Self {
        let reduction = ReduceOp::SUM.into();
        Self { collective, buffers: [input, output], reduction, root: 0, counts: [&[], &[]] }
    }
}

macro_rules! collectives {
    ($($name:ident($($arg:ident: $ty:ty),*) = $collective:ident {$($field:ident: $value:expr),*};)*) => {$(
        #[doc = concat!("[`Communicator::", stringify!($name), "`], on a device.")]
        #[inline]
        pub fn $name<'a>(input: impl Into<Span<'a>>, output: impl Into<Span<'a>>, $($arg: $ty),*) -> Call<'a> {
            let plain = Details::of(Collective::$collective, input.into(), output.into());
            Call(Kind::Collective(Details { $($field: $value,)* ..plain }))
        }
    )*};
}

collectives! {
    all_reduce(op: impl Into<Reduction>) = ALL_REDUCE { reduction: op.into() };
    reduce(op: impl Into<Reduction>, root: usize) = REDUCE { reduction: op.into(), root: root };
    broadcast(root: usize) = BROADCAST { root: root };
    all_gather() = ALL_GATHER {};
    reduce_scatter(op: impl Into<Reduction>) = REDUCE_SCATTER { reduction: op.into() };
    gather(root: usize) = GATHER { root: root };
    scatter(root: usize) = SCATTER { root: root };
    all_to_all() = ALL_TO_ALL {};
    all_gather_v(counts: &'a [usize]) = ALL_GATHER_V { counts: [counts; 2] };
    reduce_scatter_v(counts: &'a [usize], op: impl Into<Reduction>) =
        REDUCE_SCATTER_V { reduction: op.into(), counts: [counts; 2] };
    gather_v(counts: &'a [usize], root: usize) = GATHER_V { root: root, counts: [counts; 2] };
    scatter_v(counts: &'a [usize], root: usize) = SCATTER_V { root: root, counts: [counts; 2] };
    all_to_all_v(input_counts: &'a [usize], output_counts: &'a [usize]) =
        ALL_TO_ALL_V { counts: [input_counts, output_counts] };
}

/// Holds the stream's later work until every rank's stream has come this far.
pub fn barrier() -> Call<'static> {
    // SAFETY: there are no elements.
    let nothing = unsafe { Span::from_raw(0, 0, oxccl_abi::DataType::U8) };
    Call(Kind::Collective(Details::of(Collective::BARRIER, nothing, nothing)))
}

/// Sends `data` to rank `to`. The stream may wait until that rank receives it.
///
/// Messages between two ranks match in order, whatever their tags. A receive that differs in tag,
/// type or length fails the communicator.
pub fn send<'a>(data: impl Into<Span<'a>>, to: usize, tag: u32) -> Call<'a> {
    Call(Kind::Transfer { data: data.into(), peer: to, tag, sends: true })
}

/// Fills `data` with the next message from rank `from`: see [`send`].
pub fn recv<'a>(data: impl Into<Span<'a>>, from: usize, tag: u32) -> Call<'a> {
    Call(Kind::Transfer { data: data.into(), peer: from, tag, sends: false })
}

#[inline(always)]
fn view(call: impl std::fmt::Display, span: Span<'_>) -> Result<View> {
    if span.element_size == 0 && span.owner.is_none() {
        let code = span.data_type.code();
        return Err(invalid(call, move || format!("type {code} is not one whose size is known")));
    } else if span.bytes().is_none() {
        return Err(invalid(call, move || format!("{span:?} pass the last address")));
    }
    Ok(View {
        address: std::ptr::with_exposed_provenance_mut(span.address as usize),
        len: span.len,
    })
}

/// The bytes that come before `rank`'s block in a buffer of a checked call.
#[inline(always)]
fn own_offset(call: &oxccl_abi::Call<'_>, shape: Shape, counts: &[usize], rank: usize) -> u64 {
    let elements = match shape {
        Shape::BlockPerRank if call.collective.is_uneven() => counts[..rank].iter().sum(),
        Shape::BlockPerRank => rank * call.count,
        Shape::OneBlock | Shape::Unused => 0,
    };
    (elements * call.element_size) as u64
}

/// The buffers that a call reads or writes.
type Touched<'a> = [Option<Span<'a>>; 2];

struct OnHost<'a>(Call<'a>);

impl Sealed for OnHost<'_> {
    #[inline(always)]
    fn prepare(&mut self, rank: usize, size: usize) -> Result<Prepared> {
        if self.0.late_factor().is_some() {
            return Err(Error::invalid("a call in host memory cannot have its factor on a device"));
        }
        Ok(Prepared(self.0.prepare(rank, size)?.0))
    }
}

impl Operation for OnHost<'_> {
    type Buffers = ();

    fn into_buffers(self) {}
}

impl<'a> Call<'a> {
    /// The same call in host memory, for a program that learns its types only as it runs.
    ///
    /// # Safety
    /// Its spans must be [raw](Span::from_raw), and host memory. Until the call is over they must
    /// stay allocated, nothing else may write them, and nothing else may read its output.
    #[inline]
    pub unsafe fn on_host(self) -> impl Operation<Buffers = ()> + Send + 'a {
        OnHost(self)
    }

    /// The factor, if the device reads it as the call runs.
    #[inline(always)]
    pub(super) fn late_factor(&self) -> Option<Span<'a>> {
        let Kind::Collective(Details { reduction, .. }) = &self.0 else { return None };
        let (data_type, address) = reduction.factor.filter(|_| reduction.is_late)?;
        // SAFETY: whoever made the reduction promised it.
        Some(unsafe { Span::from_raw(u64::from_ne_bytes(address), 1, data_type) })
    }

    /// Checks the call for one of `size` ranks, and gives the buffers that it touches too.
    #[inline(always)]
    pub(super) fn prepare(&self, rank: usize, size: usize) -> Result<(Work, Touched<'a>)> {
        let (work, touched) = match self.0 {
            Kind::Collective(details) => {
                let (job, touched) = details.prepare(rank, size)?;
                (Work::Collective(job), touched)
            }
            Kind::Transfer { data, peer, tag, sends } => {
                let View { address, len } = view(if sends { "send" } else { "recv" }, data)?;
                let Span { data_type, element_size, .. } = data;
                let (tag, bytes) = (tag.into(), len * element_size);
                let transfer =
                    Transfer { sends, peer, tag, data_type, element_size, address, bytes };
                prepare::transfer(transfer, size)?;
                (Work::Transfer(transfer), [Some(data), None])
            }
        };
        let has_elements = |span: &Span<'_>| span.len > 0;
        Ok((work, [touched[0].filter(has_elements), touched[1].filter(has_elements)]))
    }
}

impl<'a> Details<'a> {
    /// It keeps to the rule of [`prepare`] for code that is inlined.
    #[inline(always)]
    fn prepare(self, rank: usize, size: usize) -> Result<(Job, Touched<'a>)> {
        let Self { collective, buffers: [input, output], reduction, root, counts } = self;
        let (data_type, Reduction { op, factor, .. }) = (input.data_type, reduction);
        let (from, to) = (view(collective, input)?, view(collective, output)?);
        if (data_type, input.element_size) != (output.data_type, output.element_size) {
            let problem = move || format!("the input has {input:?}, but the output has {output:?}");
            return Err(invalid(collective, problem));
        }
        if collective.reduces() {
            prepare::check_kernel(collective, data_type, op)?;
            if factor.map(|factor| factor.0) != (op == ReduceOp::SCALED_SUM).then_some(data_type) {
                let problem = move || format!("a scaled sum needs a factor of type {data_type}");
                return Err(invalid(collective, problem));
            }
        }
        let mut call = oxccl_abi::Call::new(collective, data_type, 0);
        (call.op, call.root, call.element_size) = (op, root, input.element_size);
        let arguments = Arguments { call, input: from, output: Some(to), counts, rank, size };
        let prepared = arguments.prepare(factor.map_or([0; 8], |factor| factor.1), None)?;
        let Work::Collective(mut job) = prepared.0 else { unreachable!("it is a collective") };

        let shapes = [call.input_shape(rank), call.output_shape(rank)];
        let (reads, writes) = (shapes[0] != Shape::Unused, shapes[1] != Shape::Unused);
        if let (true, true, Some(a), Some(b)) = (reads, writes, input.bytes(), output.bytes())
            && a.start.max(b.start) < a.end.min(b.end)
        {
            let own_input = a.start + own_offset(&job.call, shapes[0], counts[0], rank);
            let own_output = b.start + own_offset(&job.call, shapes[1], counts[1], rank);
            let is_alike = collective.even() != Collective::ALL_TO_ALL || counts[0] == counts[1];
            if !is_alike || own_input != own_output {
                return Err(invalid(collective, move || {
                    let spans = format!("the input, {input:?}, overlaps the output, {output:?}");
                    format!("{spans}, and not as in a call in place")
                }));
            }
            job.call.in_place = true;
        }
        Ok((job, [reads.then_some(input), writes.then_some(output)]))
    }
}
