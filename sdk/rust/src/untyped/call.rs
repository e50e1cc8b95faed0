//! An untyped call, and the run-time checks of its types and buffers.

use oxccl_abi::{Collective, ReduceOp, Shape};
use oxccl_engine::{CollArgs, Submission, Transfer, has_in_place_layout};
use oxccl_link::RawBuf;

use super::{Reduction, Span};
use crate::{
    Error, Operation, Result,
    op::{
        Sealed,
        prepare::{self, Arguments, BufferView, invalid},
    },
};

/// A call that has not started, in host memory or on a device.
#[derive(Clone, Copy, Debug)]
#[must_use = "a call does nothing until it is run or enqueued"]
pub struct Call<'a>(CallKind<'a>);

#[derive(Clone, Copy, Debug)]
enum CallKind<'a> {
    Collective(CollectiveDetails<'a>),
    Transfer { data: Span<'a>, peer: usize, tag: u32, sends: bool },
}

#[derive(Clone, Copy, Debug)]
struct CollectiveDetails<'a> {
    collective: Collective,
    buffers: [Span<'a>; 2],
    reduction: Reduction,
    root: usize,
    counts: [&'a [usize]; 2],
}

#[inline(always)]
fn view(call: impl std::fmt::Display, span: Span<'_>) -> Result<BufferView> {
    if span.element_size == 0 && span.owner.is_none() {
        let code = span.data_type.code();
        return Err(invalid(call, move || format!("type {code} is not one whose size is known")));
    } else if span.bytes().is_none() {
        return Err(invalid(call, move || {
            format!("{span:?} extend past the end of the address space")
        }));
    }
    Ok(BufferView {
        address: std::ptr::with_exposed_provenance_mut(span.address as usize),
        len: span.len,
    })
}

/// The buffers that a call reads or writes.
type AccessedSpans<'a> = [Option<Span<'a>>; 2];

struct OnHost<'a>(Call<'a>);

impl Sealed for OnHost<'_> {
    #[inline(always)]
    fn prepare(&mut self, rank: usize, size: usize) -> Result<Submission> {
        if self.0.device_factor().is_some() {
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
    /// The call that the [`Communicator`](crate::Communicator) method named after `collective`
    /// makes. By default the operator is the sum and the root is rank 0. The builder methods below
    /// change that, and have no effect on a call that they do not apply to.
    ///
    /// As in NCCL, a call is in place if its two buffers are the same, or if the smaller buffer is
    /// this rank's block of the larger. The buffers must not overlap in any other way. A buffer
    /// that a rank ignores may be empty, but must have the call's type.
    #[inline(always)]
    pub fn collective(
        collective: Collective,
        input: impl Into<Span<'a>>,
        output: impl Into<Span<'a>>,
    ) -> Self {
        Self(CallKind::Collective(CollectiveDetails {
            collective,
            buffers: [input.into(), output.into()],
            reduction: ReduceOp::SUM.into(),
            root: 0,
            counts: [&[], &[]],
        }))
    }

    /// Sends `data` to rank `to`. On a device, [messages match in order](crate::device::op::send).
    #[inline(always)]
    pub fn send(data: impl Into<Span<'a>>, to: usize, tag: u32) -> Self {
        Self(CallKind::Transfer { data: data.into(), peer: to, tag, sends: true })
    }

    /// Fills `data` with a message from rank `from`.
    #[inline(always)]
    pub fn recv(data: impl Into<Span<'a>>, from: usize, tag: u32) -> Self {
        Self(CallKind::Transfer { data: data.into(), peer: from, tag, sends: false })
    }

    /// Sets the operator of a collective that reduces.
    #[inline(always)]
    pub fn reduction(self, reduction: impl Into<Reduction>) -> Self {
        self.change(Collective::reduces, |details| details.reduction = reduction.into())
    }

    /// Sets the root of a rooted collective.
    #[inline(always)]
    pub fn root(self, root: usize) -> Self {
        self.change(Collective::is_rooted, |details| details.root = root)
    }

    /// Sets the number of elements in each rank's block of an uneven collective, for both buffers.
    #[inline(always)]
    pub fn counts(self, counts: &'a [usize]) -> Self {
        self.change(Collective::is_uneven, |details| details.counts = [counts; 2])
    }

    /// Sets the number of elements that an uneven all-to-all receives from each rank. Call it after
    /// [`Self::counts`].
    #[inline(always)]
    pub fn output_counts(self, counts: &'a [usize]) -> Self {
        self.change(|it| it == Collective::ALL_TO_ALL_V, |details| details.counts[1] = counts)
    }

    #[inline(always)]
    fn change(
        mut self,
        applies: impl FnOnce(Collective) -> bool,
        change: impl FnOnce(&mut CollectiveDetails<'a>),
    ) -> Self {
        if let CallKind::Collective(details) = &mut self.0
            && applies(details.collective)
        {
            change(details);
        }
        self
    }

    /// Converts the call to an operation in host memory.
    ///
    /// # Safety
    /// The spans must be [raw](Span::from_raw) spans of host memory. Until the call completes they
    /// must stay allocated, nothing else may write them, and nothing else may read the output.
    #[inline]
    pub unsafe fn on_host(self) -> impl Operation<Buffers = ()> + Send + 'a {
        OnHost(self)
    }

    /// The factor of a scaled sum, if the device reads the factor when the call runs.
    #[inline(always)]
    pub(crate) fn device_factor(&self) -> Option<Span<'a>> {
        let CallKind::Collective(CollectiveDetails { reduction, .. }) = &self.0 else {
            return None;
        };
        let (data_type, address) = reduction.factor.filter(|_| reduction.is_on_device)?;
        // SAFETY: the caller of `Reduction::scaled_sum_at` guaranteed this address.
        Some(unsafe { Span::from_raw(u64::from_ne_bytes(address), 1, data_type) })
    }

    /// Checks the call for `rank` of `size`. Also returns the buffers that the call accesses.
    #[inline(always)]
    pub(crate) fn prepare(
        &self,
        rank: usize,
        size: usize,
    ) -> Result<(Submission, AccessedSpans<'a>)> {
        let (submission, accessed) = match self.0 {
            CallKind::Collective(details) => {
                let (args, accessed) = details.prepare(rank, size)?;
                (Submission::Collective(args), accessed)
            }
            CallKind::Transfer { data, peer, tag, sends } => {
                let BufferView { address, len } = view(if sends { "send" } else { "recv" }, data)?;
                let Span { data_type, element_size, .. } = data;
                let tag = tag.into();
                let buffer = RawBuf::new(address, len * element_size);
                let transfer = Transfer { sends, peer, tag, data_type, element_size, buffer };
                prepare::transfer(transfer, size)?;
                (Submission::Transfer(transfer), [Some(data), None])
            }
        };
        let has_elements = |span: &Span<'_>| span.len > 0;
        Ok((submission, [accessed[0].filter(has_elements), accessed[1].filter(has_elements)]))
    }
}

impl<'a> CollectiveDetails<'a> {
    /// Follows the rule for inlined code in the [`prepare`] module.
    #[inline(always)]
    fn prepare(self, rank: usize, size: usize) -> Result<(CollArgs, AccessedSpans<'a>)> {
        let Self { collective, buffers: [input, output], reduction, root, counts } = self;
        if !Collective::ALL.contains(&collective) {
            return Err(invalid(collective, || "there is no such collective".into()));
        }
        let data_type = input.data_type;
        let Reduction { op, factor, .. } = reduction;
        let from = view(collective, input)?;
        let to = view(collective, output)?;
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
        call.op = op;
        call.root = root;
        call.element_size = input.element_size;
        let arguments = Arguments { call, input: from, output: Some(to), counts, rank, size };
        let prepared = arguments.prepare(factor.map_or([0; 8], |factor| factor.1), None)?;
        let Submission::Collective(mut args) = prepared else { unreachable!("it is a collective") };

        // Overlapping buffers are allowed only in the in-place layout.
        let shapes = [call.input_shape(rank), call.output_shape(rank)];
        let reads = shapes[0] != Shape::Unused;
        let writes = shapes[1] != Shape::Unused;
        if let (true, true, Some(a), Some(b)) = (reads, writes, input.bytes(), output.bytes())
            && a.start.max(b.start) < a.end.min(b.end)
        {
            if !has_in_place_layout(&args.call, rank, args.input, args.output) {
                return Err(invalid(collective, move || {
                    let spans = format!("the input, {input:?}, overlaps the output, {output:?}");
                    format!("{spans}, and not as in a call in place")
                }));
            }
            args.call.in_place = true;
        }
        Ok((args, [reads.then_some(input), writes.then_some(output)]))
    }
}
