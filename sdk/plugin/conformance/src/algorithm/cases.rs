//! The jobs and calls that an algorithm is asked about.

use std::fmt;

use oxccl_abi::{Call, Facts};
use oxccl_plan::Sample;

/// A call, and the job that makes it.
pub(super) struct Case {
    pub(super) sample: Sample,
    hosts: Vec<u32>,
    chunk_bytes: usize,
}

impl Case {
    pub(super) fn facts(&self) -> Facts<'_> {
        let mut facts = Facts::new(&self.hosts, true);
        facts.chunk_bytes = self.chunk_bytes;
        facts
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { hosts, chunk_bytes, .. }, calls) = (self, self.sample.calls());
        let counts = Vec::from_iter(calls.iter().map(|call| call.count));
        let Call { collective, data_type, op, root, count, .. } = calls[0];
        match collective.is_uneven() {
            true => write!(f, "{collective} of {counts:?} {data_type}")?,
            false => write!(f, "{collective} of {count} {data_type}")?,
        }
        if collective.reduces() {
            write!(f, " by {op}")?;
        }
        if collective.is_rooted() {
            write!(f, " with root {root}")?;
        }
        let in_place = Vec::from_iter((0..calls.len()).filter(|&rank| calls[rank].in_place));
        write!(f, ", ranks on hosts {hosts:?}, in place on {in_place:?}, ")?;
        write!(f, "chunks of {chunk_bytes} bytes")
    }
}

/// The host of each rank.
const PLACEMENTS: [fn(u32) -> u32; 4] = [|_| 0, |rank| rank / 2, |rank| rank, Sample::ragged_host];

/// Every kind of call for each of the `shapes`, which are ranks, elements and bytes in a chunk.
/// Each comes once for each placement, with another root and other ranks in place.
fn cases(shapes: Vec<(usize, usize, usize)>) -> impl Iterator<Item = Case> {
    shapes.into_iter().enumerate().flat_map(|(shape, (size, count, chunk_bytes))| {
        Sample::kinds(count).flat_map(move |mut call| {
            PLACEMENTS.iter().zip(shape..).map(move |(host_of, turn)| {
                if call.collective.is_rooted() {
                    call.root = [0, size - 1, size / 2, 1 % size][turn % 4];
                }
                let sample = Sample::new(call, size, [0, 0xff, 0b0110_0101][turn % 3]);
                Case { sample, hosts: (0..size as u32).map(host_of).collect(), chunk_bytes }
            })
        })
    })
}

/// Cases that the checker can prove: many sizes of job, and then messages that are empty, that a
/// link buffers, that it does not, that take many rounds, and that have several MiB.
pub(super) fn provable() -> impl Iterator<Item = Case> {
    let jobs = (1..=9).chain([12, 16, 17]).map(|size| (size, 3, 64 << 10));
    let messages = [(0, 16 << 10), (5000, 64 << 10), (40_001, 16 << 10)];
    let sized = |size| messages.map(|(count, chunk_bytes)| (size, count, chunk_bytes));
    let large = [(2, 1 << 21, 1 << 20), (3, 3_000_001, 2 << 20)];
    cases(jobs.chain([2, 3, 4, 7].into_iter().flat_map(sized)).chain(large).collect())
}

/// Cases that are too large to prove.
pub(super) fn vast() -> impl Iterator<Item = Case> {
    cases(vec![(2, 1 << 36, 1 << 20), (7, 1 << 22, 64 << 10), (128, 1 << 26, 16 << 10)])
}
