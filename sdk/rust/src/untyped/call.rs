//! An untyped call, and the checks that its types and buffers need.

use oxccl_abi::{Collective, ReduceOp, Shape};
use oxccl_engine::{CollArgs, Submission, Transfer};
use oxccl_link::RawBuf;

use super::{Reduction, Span};
use crate::{
    Error, Operation, Result,
    op::{
        Sealed,
        prepare::{self, Arguments, View, invalid},
    },
};

/// A call that has not begun, in host memory or on a device.
#[derive(Clone, Copy, Debug)]
#[must_use = "a call does nothing until it is run or enqueued"]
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
    fn prepare(&mut self, rank: usize, size: usize) -> Result<Submission> {
        if self.0.late_factor().is_some() {
            return Err(Error::invalid("a call in host memory cannot have its factor on a device"));
        }
        Ok(self.0.prepare(rank, size)?.0)
    }
}

impl Operation for OnHost<'_> {
    type Buffers = ();

    fn into_buffers(self) {}
}

impl<'a> Call<'a> {
    /// What the [`Communicator`](crate::Communicator) method named for `collective` does. Unless
    /// the methods below say otherwise, it sums and its root is rank 0. Each of them does nothing
    /// to a call that has no use for it.
    ///
    /// As in NCCL, a call is in place if its two buffers are the same, or the smaller is this
    /// rank's block of the larger. They may not overlap in any other way. A buffer that a rank
    /// ignores may be empty, but has the call's type.
    #[inline]
    pub fn collective(
        collective: Collective,
        input: impl Into<Span<'a>>,
        output: impl Into<Span<'a>>,
    ) -> Self {
        Self(Kind::Collective(Details {
            collective,
            buffers: [input.into(), output.into()],
            reduction: ReduceOp::SUM.into(),
            root: 0,
            counts: [&[], &[]],
        }))
    }

    /// Sends `data` to rank `to`. On a device, [messages match in order](crate::device::op::send).
    #[inline]
    pub fn send(data: impl Into<Span<'a>>, to: usize, tag: u32) -> Self {
        Self(Kind::Transfer { data: data.into(), peer: to, tag, sends: true })
    }

    /// Fills `data` with a message from rank `from`.
    #[inline]
    pub fn recv(data: impl Into<Span<'a>>, from: usize, tag: u32) -> Self {
        Self(Kind::Transfer { data: data.into(), peer: from, tag, sends: false })
    }

    /// The operator of a collective that reduces.
    #[inline]
    pub fn reduction(self, reduction: impl Into<Reduction>) -> Self {
        self.change(Collective::reduces, |details| details.reduction = reduction.into())
    }

    /// The root of a collective that has one.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        self.change(Collective::is_rooted, |details| details.root = root)
    }

    /// The elements in each rank's block of an uneven collective, in both buffers.
    #[inline]
    pub fn counts(self, counts: &'a [usize]) -> Self {
        self.change(Collective::is_uneven, |details| details.counts = [counts; 2])
    }

    /// After [`Self::counts`], the elements that an uneven all-to-all receives from each rank.
    #[inline]
    pub fn output_counts(self, counts: &'a [usize]) -> Self {
        self.change(|it| it == Collective::ALL_TO_ALL_V, |details| details.counts[1] = counts)
    }

    #[inline(always)]
    fn change(
        mut self,
        applies: impl FnOnce(Collective) -> bool,
        change: impl FnOnce(&mut Details<'a>),
    ) -> Self {
        if let Kind::Collective(details) = &mut self.0
            && applies(details.collective)
        {
            change(details);
        }
        self
    }

    /// The call as an operation in host memory.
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
    pub(crate) fn late_factor(&self) -> Option<Span<'a>> {
        let Kind::Collective(Details { reduction, .. }) = &self.0 else { return None };
        let (data_type, address) = reduction.factor.filter(|_| reduction.is_late)?;
        // SAFETY: whoever made the reduction promised it.
        Some(unsafe { Span::from_raw(u64::from_ne_bytes(address), 1, data_type) })
    }

    /// Checks the call for one of `size` ranks, and gives the buffers that it touches too.
    #[inline(always)]
    pub(crate) fn prepare(&self, rank: usize, size: usize) -> Result<(Submission, Touched<'a>)> {
        let (work, touched) = match self.0 {
            Kind::Collective(details) => {
                let (job, touched) = details.prepare(rank, size)?;
                (Submission::Collective(job), touched)
            }
            Kind::Transfer { data, peer, tag, sends } => {
                let View { address, len } = view(if sends { "send" } else { "recv" }, data)?;
                let Span { data_type, element_size, .. } = data;
                let (tag, buffer) = (tag.into(), RawBuf::new(address, len * element_size));
                let transfer = Transfer { sends, peer, tag, data_type, element_size, buffer };
                prepare::transfer(transfer, size)?;
                (Submission::Transfer(transfer), [Some(data), None])
            }
        };
        let has_elements = |span: &Span<'_>| span.len > 0;
        Ok((work, [touched[0].filter(has_elements), touched[1].filter(has_elements)]))
    }
}

impl<'a> Details<'a> {
    /// It keeps to the rule of [`prepare`] for code that is inlined.
    #[inline(always)]
    fn prepare(self, rank: usize, size: usize) -> Result<(CollArgs, Touched<'a>)> {
        let Self { collective, buffers: [input, output], reduction, root, counts } = self;
        if !Collective::ALL.contains(&collective) {
            return Err(invalid(collective, || "there is no such collective".into()));
        }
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
        let Submission::Collective(mut job) = prepared else { unreachable!("it is a collective") };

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
