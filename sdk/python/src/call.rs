//! A call whose kind, type and operator are chosen at run time.

use oxccl::untyped::{self, Collective, DataType, ReduceOp, Reduction, Span};
use pyo3::prelude::*;

use crate::error::invalid;

/// The kinds of call that are not collectives. A collective's kind is its code.
const SEND: u8 = 254;
const RECV: u8 = 255;

pub(crate) fn kinds() -> impl Iterator<Item = (&'static str, u8)> {
    let collectives = Collective::ALL.iter().map(|kind| (kind.name(), kind.code()));
    collectives.chain([("send", SEND), ("recv", RECV)])
}

pub(crate) fn operators() -> impl Iterator<Item = (String, u8)> {
    let built_in = ReduceOp::ALL.iter().filter(|op| !op.is_custom());
    built_in.map(|op| (op.name().replace(' ', "_"), op.code()))
}

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Call {
    /// Points into `_counts`.
    call: untyped::Call<'static>,
    _counts: [Vec<usize>; 2],
    pub(crate) receives: bool,
}

#[pymethods]
impl Call {
    #[new]
    #[pyo3(signature = (
        kind, data_type = 1, input = 0, input_len = 0, output = 0, output_len = 0, op = 0, peer = 0,
        tag = 0, counts = None, output_counts = None, factor = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python names them")]
    fn new(
        py: Python<'_>,
        kind: u8,
        data_type: u8,
        input: u64,
        input_len: usize,
        output: u64,
        output_len: usize,
        op: u8,
        peer: i64,
        tag: i64,
        counts: Option<Vec<i64>>,
        output_counts: Option<Vec<i64>>,
        factor: Option<&[u8]>,
    ) -> PyResult<Self> {
        let non_negative = |what: &str, number: i64| {
            usize::try_from(number)
                .map_err(|_| invalid(py, format_args!("{what} is {number}, which is negative")))
        };
        let non_negative_counts = |counts: Option<Vec<i64>>| {
            counts
                .into_iter()
                .flatten()
                .map(|count| non_negative("a count", count))
                .collect::<PyResult<Vec<_>>>()
        };
        let peer = non_negative(if kind < SEND { "the root" } else { "the peer" }, peer)?;
        let tag = u32::try_from(tag).map_err(|_| {
            invalid(py, format_args!("the tag is {tag}, and must be 0 to {}", u32::MAX))
        })?;
        let data_type = DataType::from_code(data_type);
        let reduction = match factor {
            None => ReduceOp::from_code(op).into(),
            Some(factor) if Some(factor.len()) == data_type.size() => {
                let padded = std::array::from_fn(|index| factor.get(index).copied().unwrap_or(0));
                Reduction::scaled_sum(data_type, padded)
            }
            Some(_) => return Err(invalid(py, format_args!("the factor is not one {data_type}"))),
        };
        let span = |address: u64, len: usize| match (address, len) {
            (0, 1..) => Err(invalid(py, format_args!("a buffer of {len} elements has no memory"))),
            // SAFETY: the Python code that runs the call guarantees that the memory is valid.
            _ => Ok(unsafe { Span::from_raw(address, len, data_type) }),
        };
        let input = span(input, input_len)?;
        let output = span(output, output_len)?;
        let owned = [non_negative_counts(counts)?, non_negative_counts(output_counts)?];
        // SAFETY: the vectors' elements do not move or change while `self` lives, and `get` limits
        // the call's lifetime to that of `self`.
        let [counts, output_counts] =
            owned.each_ref().map(|counts| unsafe { &*std::ptr::from_ref(counts.as_slice()) });
        let call = match (kind, Collective::from_code(kind)) {
            (SEND, _) => untyped::Call::send(input, peer, tag),
            (RECV, _) => untyped::Call::recv(output, peer, tag),
            (_, collective) if Collective::ALL.contains(&collective) => {
                let call = untyped::Call::collective(collective, input, output);
                call.reduction(reduction).root(peer).counts(counts).output_counts(output_counts)
            }
            _ => return Err(invalid(py, format_args!("there is no call of kind {kind}"))),
        };
        Ok(Self { call, _counts: owned, receives: kind == RECV })
    }
}

impl Call {
    #[inline]
    pub(crate) fn get(&self) -> untyped::Call<'_> {
        self.call
    }

    /// # Safety
    /// `self` must outlive the result.
    pub(crate) unsafe fn with_static_lifetime(&self) -> untyped::Call<'static> {
        self.call
    }
}
