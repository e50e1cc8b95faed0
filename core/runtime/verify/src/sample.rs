//! Calls on which to [`check`](crate::check) an algorithm.

use oxccl_abi::{Call, Collective, DataType, ReduceOp};

/// Each arithmetic that changes a plan. Collectives that do not reduce take only the first.
const ARITHMETIC: [(DataType, ReduceOp); 6] = [
    (DataType::F32, ReduceOp::SUM),
    (DataType::F32, ReduceOp::ORDERED),
    (DataType::I64, ReduceOp::SCALED_SUM),
    (DataType::BF16, ReduceOp::SUM),
    (DataType::F16, ReduceOp::AVERAGE),
    (DataType::F8E4M3, ReduceOp::SCALED_SUM),
];

/// One call, as all ranks of a job make it.
#[derive(Clone, Debug)]
pub struct Sample {
    call: Call<'static>,
    size: usize,
    in_place: u8,
    /// The elements that each rank has for each other in an uneven collective. Some are zero, and
    /// they are symmetric, as all-to-all in place needs.
    counts: Vec<Vec<usize>>,
}

impl Sample {
    /// Each collective with each arithmetic that changes a plan, on `count` elements.
    pub fn kinds(count: usize) -> impl Iterator<Item = Call<'static>> {
        Collective::ALL.iter().flat_map(move |&collective| {
            let count = if collective == Collective::BARRIER { 0 } else { count };
            let arithmetic = &ARITHMETIC[..if collective.reduces() { ARITHMETIC.len() } else { 1 }];
            arithmetic.iter().map(move |&(data_type, op)| {
                let mut call = Call::new(collective, data_type, count);
                call.op = op;
                call
            })
        })
    }

    /// The host of `rank`, where hosts have uneven numbers of ranks that are not all neighbours.
    pub fn ragged_host(rank: u32) -> u32 {
        if rank % 7 == 4 { 0 } else { (rank + 1) * 2 / 5 }
    }

    /// `call` among `size` ranks. Bit r of `in_place`, modulo 8, says whether rank r calls in
    /// place. Uneven counts are made up around the call's own.
    pub fn new(call: Call<'static>, size: usize, in_place: u8) -> Self {
        let row = |a| (0..size).map(|b| call.count * ((a * b + a + b + 1) % 4) / 2).collect();
        let counts = (0..size).filter(|_| call.collective.is_uneven()).map(row).collect();
        Self { call, size, in_place, counts }
    }

    /// Each rank's call.
    pub fn calls(&self) -> Vec<Call<'_>> {
        let call_of = |rank: usize| {
            let mut call = self.call;
            call.in_place = self.in_place >> (rank % 8) & 1 == 1;
            if !call.collective.is_uneven() {
                return call;
            }
            let (shared, own) = (&self.counts[0][..], &self.counts[rank][..]);
            call.count = shared[rank];
            match call.collective {
                Collective::ALL_GATHER_V => call.with_counts(&[], shared),
                Collective::REDUCE_SCATTER_V => call.with_counts(shared, &[]),
                Collective::GATHER_V if rank == call.root => call.with_counts(&[], shared),
                Collective::SCATTER_V if rank == call.root => call.with_counts(shared, &[]),
                Collective::ALL_TO_ALL_V => call.with_counts(own, own),
                _ => call,
            }
        };
        (0..self.size).map(call_of).collect()
    }
}

/// `rank`'s call, out of place, from the `shared` part of a call whose counts all ranks know.
pub fn call_of_rank<'a>(shared: &Call<'a>, rank: usize) -> Call<'a> {
    let own_count = shared.input_counts().get(rank).or(shared.output_counts().get(rank));
    let mut call = *shared;
    call.count = own_count.map_or(shared.count, |&count| count);
    call
}
