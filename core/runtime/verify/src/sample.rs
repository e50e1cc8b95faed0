//! Sample calls on which to [`check`](crate::check) an algorithm.

use oxccl_abi::{Call, Collective, DataType, ReduceOp};

/// Each combination of type and operator that can change a plan. Collectives that do not reduce use
/// only the first.
const ARITHMETIC: [(DataType, ReduceOp); 6] = [
    (DataType::F32, ReduceOp::SUM),
    (DataType::F32, ReduceOp::ORDERED),
    (DataType::I64, ReduceOp::SCALED_SUM),
    (DataType::BF16, ReduceOp::SUM),
    (DataType::F16, ReduceOp::AVERAGE),
    (DataType::F8E4M3, ReduceOp::SCALED_SUM),
];

/// One call, as made by every rank of a job.
#[derive(Clone, Debug)]
pub struct SampleCall {
    call: Call<'static>,
    size: usize,
    in_place: u8,
    /// For an uneven collective, the elements that each rank has for each other rank. Some counts
    /// are zero, and the matrix is symmetric, as an in-place all-to-all requires.
    counts: Vec<Vec<usize>>,
}

impl SampleCall {
    /// Every collective with every type and operator that can change a plan, on `count` elements.
    pub fn kinds(count: usize) -> impl Iterator<Item = Call<'static>> {
        Collective::ALL.iter().flat_map(move |&collective| {
            let count = if collective == Collective::BARRIER { 0 } else { count };
            let arithmetic = &ARITHMETIC[..if collective.reduces() { ARITHMETIC.len() } else { 1 }];
            // A scan has no average.
            let is_defined = move |op| op != ReduceOp::AVERAGE || !collective.is_scan();
            arithmetic.iter().filter(move |it| is_defined(it.1)).map(move |&(data_type, op)| {
                let mut call = Call::new(collective, data_type, count);
                call.op = op;
                call
            })
        })
    }

    /// The host of `rank` in a test placement where hosts have different numbers of ranks, and a
    /// host's ranks are not all consecutive.
    pub fn irregular_host(rank: u32) -> u32 {
        if rank % 7 == 4 { 0 } else { (rank + 1) * 2 / 5 }
    }

    /// `call` among `size` ranks. Bit `r % 8` of `in_place` says whether rank `r` calls in place.
    /// Uneven counts are generated from the call's count.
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
            let shared = &self.counts[0][..];
            let own = &self.counts[rank][..];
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

/// Builds `rank`'s out-of-place call from the `shared` part of a call whose counts all ranks know.
pub fn call_of_rank<'a>(shared: &Call<'a>, rank: usize) -> Call<'a> {
    let own_count = shared.input_counts().get(rank).or(shared.output_counts().get(rank));
    let mut call = *shared;
    call.count = own_count.map_or(shared.count, |&count| count);
    call
}
