//! Every collective, type and operator, held to a sequential reference. In each call every rank
//! picks for itself whether to call in place, and whether each buffer is shared or private.

mod model;

use std::{collections::BTreeSet, ops::Range};

pub use model::{Model, hash};
use oxccl::{Builtin, Communicator, F8E4M3, F8E5M2, Result, SharedBuffer, bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
}

use Kind::*;

/// Each collective, and whether it is the uneven form.
const COLLECTIVES: [(Kind, bool); 14] = [
    (AllReduce, false),
    (Reduce, false),
    (ReduceScatter, false),
    (ReduceScatter, true),
    (Broadcast, false),
    (AllGather, false),
    (AllGather, true),
    (Gather, false),
    (Gather, true),
    (Scatter, false),
    (Scatter, true),
    (AllToAll, false),
    (AllToAll, true),
    (SendRecv, false),
];

/// Bytes in a block: none, fewer elements than ranks, and each side of each way that links have.
const SIZES: [usize; 11] = [0, 8, 24, 104, 1000, 4096, 4104, 20_008, 70_000, 300_008, 1_200_000];

/// Which cases to run.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Of each `of` cases, the one at this position.
    pub part: usize,
    pub of: usize,
    /// Whether each runs at every size, or at one.
    pub every_size: bool,
    pub seed: usize,
}

/// Runs the cases as one rank, and returns the algorithms that served them.
pub fn run(world: &Communicator, share: Share) -> BTreeSet<String> {
    run_on(world, share)
}

/// As [`run`], through any other way of making the calls. Each caller compiles all cases again.
pub fn run_on(world: &impl Ranks, share: Share) -> BTreeSet<String> {
    let mut suite = Suite { world, share, counter: 0, algorithms: BTreeSet::new() };
    macro_rules! types {
        ($($t:ty)*) => {$(suite.cases::<$t>();)*};
    }
    types!(i8 u8 i16 u16 i32 u32 i64 u64 F8E4M3 F8E5M2 f16 bf16 f32 f64);
    world.barrier().unwrap();
    suite.algorithms
}

/// As [`run`], with the cases of one type.
pub fn run_as<T: Model>(world: &impl Ranks, share: Share) -> BTreeSet<String> {
    let mut suite = Suite { world, share, counter: 0, algorithms: BTreeSet::new() };
    suite.cases::<T>();
    world.barrier().unwrap();
    suite.algorithms
}

/// What makes a rank's calls, wherever it keeps the buffers meanwhile.
pub trait Ranks {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn barrier(&self) -> Result<()>;
    fn latest_algorithm(&self) -> Option<String>;
    /// The input is to be left as it was.
    fn call<T: Model>(&self, case: &Case<T>, input: &mut [T], output: &mut [T]) -> Result<()>;
    fn call_in_place<T: Model>(&self, case: &Case<T>, data: &mut [T]) -> Result<()>;
}

struct Suite<'a, R> {
    world: &'a R,
    share: Share,
    counter: usize,
    algorithms: BTreeSet<String>,
}

impl<R: Ranks> Suite<'_, R> {
    fn cases<T: Model>(&mut self) {
        let (size, Share { part, of, every_size, seed }) = (self.world.size(), self.share);
        for (kind, uneven) in COLLECTIVES {
            let reduces = matches!(kind, AllReduce | Reduce | ReduceScatter);
            for op in 0..if reduces { T::operators(0).len() } else { 1 } {
                self.counter += 1;
                if self.counter % of != part {
                    continue;
                }
                let pick = hash(self.counter, seed) % SIZES.len();
                for &bytes in if every_size { &SIZES[..] } else { &SIZES[pick..=pick] } {
                    // The reference takes time for each element of each rank, on each rank.
                    let most = if reduces { 1 << 20 } else { 1 << 22 } / (size * size);
                    let count = (bytes / size_of::<T>()).min(most + 1);
                    let seed = hash(self.counter + seed * 1000, bytes);
                    let ops = (0..size).map(|rank| T::operators(rank)[op]).collect();
                    Case::<T> { kind, uneven, count, root: seed % size, seed, ops }.run(self.world);
                    self.algorithms.extend(self.world.latest_algorithm());
                }
            }
        }
    }
}

#[derive(Debug)]
pub struct Case<T> {
    pub kind: Kind,
    pub uneven: bool,
    count: usize,
    pub root: usize,
    seed: usize,
    pub ops: Vec<Builtin<T>>,
}

/// Elements between two guards, in shared or private memory.
struct Buffer<T>(Box<dyn AsMut<[T]>>);

impl<T: Model> Buffer<T> {
    fn filler() -> T {
        bytemuck::pod_read_unaligned(&[0x5a; 8][..size_of::<T>()])
    }

    fn new(elements: &[T], shared: bool) -> Self {
        let all = [&[Self::filler()], elements, &[Self::filler()]].concat();
        Self(if shared { Box::new(SharedBuffer::from_slice(&all).unwrap()) } else { Box::new(all) })
    }

    fn get(&mut self) -> &mut [T] {
        let [first, elements @ .., last] = (*self.0).as_mut() else { unreachable!() };
        assert_eq!([*first, *last], [Self::filler(); 2], "a call wrote outside its buffer");
        elements
    }
}

impl<T: Model> Case<T> {
    /// The sizes of the blocks of `rank`'s buffers. Uneven ones include zeros, and are symmetric
    /// in an all-to-all, as a rank that calls in place needs.
    pub fn counts(&self, rank: usize) -> Vec<usize> {
        let own = if self.kind == AllToAll { rank } else { 0 };
        let uneven = |r: usize| self.count * (hash(self.seed + r + own, r * own) % 4) / 2;
        (0..self.ops.len()).map(|r| if self.uneven { uneven(r) } else { self.count }).collect()
    }

    /// Block `block` of a buffer of `rank`'s that has one for each rank.
    pub fn block(&self, rank: usize, block: usize) -> Range<usize> {
        let counts = self.counts(rank);
        let start = counts[..block].iter().sum();
        start..start + counts[block]
    }

    fn elements(&self, rank: usize, range: Range<usize>) -> Vec<T> {
        range.map(|index| T::sample(self.ops[0], rank, index + self.seed % 1000)).collect()
    }

    fn reduced(&self, range: Range<usize>) -> Vec<T> {
        let inputs: Vec<_> = (0..self.ops.len()).map(|r| self.elements(r, range.clone())).collect();
        let column =
            |i: usize| self.ops.iter().zip(&inputs).map(move |(op, input)| (*op, input[i]));
        (0..range.len()).map(|i| T::fold(column(i))).collect()
    }

    /// `rank`'s input, and what its output must become.
    fn reference(&self, rank: usize) -> (Vec<T>, Vec<T>) {
        let (ranks, is_root, own) = (0..self.ops.len(), rank == self.root, self.block(rank, rank));
        let input = match self.kind {
            Scatter | Broadcast if !is_root => 0,
            ReduceScatter | Scatter | AllToAll => self.counts(rank).iter().sum(),
            _ => own.len(),
        };
        let output = match self.kind {
            Reduce | Gather if !is_root => Vec::new(),
            AllReduce | Reduce => self.reduced(0..self.count),
            ReduceScatter => self.reduced(own),
            Broadcast => self.elements(self.root, 0..self.count),
            AllGather | Gather => {
                ranks.flat_map(|r| self.elements(r, 0..self.block(r, r).len())).collect()
            }
            Scatter => self.elements(self.root, own),
            AllToAll => ranks.flat_map(|r| self.elements(r, self.block(r, rank))).collect(),
            SendRecv => self.elements((rank + self.root) % ranks.end, 0..self.count),
        };
        (self.elements(rank, 0..input), output)
    }

    fn run(&self, world: &impl Ranks) {
        let rank = world.rank();
        let choice = |bit: usize| hash(self.seed, rank) >> bit & 1 == 1;
        let (input, expected) = self.reference(rank);
        let check = |what: &str, got: &[T], expected: &[T]| {
            let differs = |(a, b): (&T, &T)| bytemuck::bytes_of(a) != bytemuck::bytes_of(b);
            if let Some(i) = got.iter().zip(expected).position(differs) {
                let (name, got, expected) = (std::any::type_name::<T>(), got[i], expected[i]);
                panic!("rank {rank}: {what} {i} is {got:?}, not {expected:?}, in {name} {self:?}");
            }
        };
        let fail = |error| panic!("rank {rank}: {error}, in {self:?}");

        if choice(0) && self.kind != SendRecv {
            let has_blocks = !matches!(self.kind, AllReduce | Reduce | Broadcast);
            let len = if has_blocks { self.counts(rank).iter().sum() } else { self.count };
            let start = |part: &[T]| {
                if part.len() == len || !has_blocks { 0 } else { self.block(rank, rank).start }
            };
            let mut whole = vec![Buffer::filler(); len];
            whole[start(&input)..][..input.len()].copy_from_slice(&input);
            let mut data = Buffer::new(&whole, choice(1));
            world.call_in_place(self, data.get()).unwrap_or_else(fail);
            whole[start(&expected)..][..expected.len()].copy_from_slice(&expected);
            check("element", data.get(), &whole);
        } else {
            let mut source = Buffer::new(&input, choice(1));
            let mut target = Buffer::new(&vec![Buffer::filler(); expected.len()], choice(2));
            world.call(self, source.get(), target.get()).unwrap_or_else(fail);
            check("output", target.get(), &expected);
            check("input", source.get(), &input);
        }
    }
}

impl Ranks for Communicator {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn size(&self) -> usize {
        self.size()
    }

    fn barrier(&self) -> Result<()> {
        self.barrier()
    }

    fn latest_algorithm(&self) -> Option<String> {
        self.latest_algorithm()
    }

    fn call<T: Model>(&self, case: &Case<T>, input: &mut [T], output: &mut [T]) -> Result<()> {
        let (rank, size, root) = (self.rank(), self.size(), case.root);
        let (op, counts) = (case.ops[rank], case.counts(rank));
        let roots_counts = if rank == root { &counts[..] } else { &[] };
        match (case.kind, case.uneven) {
            (AllReduce, _) => self.all_reduce(input, output, op),
            (Reduce, _) => self.reduce(input, output, op, root),
            (ReduceScatter, false) => self.reduce_scatter(input, output, op),
            (ReduceScatter, true) => self.reduce_scatter_v(input, output, counts, op),
            (Broadcast, _) => self.broadcast(input, output, root),
            (AllGather, false) => self.all_gather(input, output),
            (AllGather, true) => self.all_gather_v(input, output, counts),
            (Gather, false) => self.gather(input, output, root),
            (Gather, true) => self.gather_v(input, output, roots_counts, root),
            (Scatter, false) => self.scatter(input, output, root),
            (Scatter, true) => self.scatter_v(input, output, roots_counts, root),
            (AllToAll, false) => self.all_to_all(input, output),
            (AllToAll, true) => self.all_to_all_v(input, output, &counts, &counts),
            (SendRecv, _) => {
                self.send_recv(input, (rank + size - root) % size, output, (rank + root) % size, 7)
            }
        }
    }

    fn call_in_place<T: Model>(&self, case: &Case<T>, data: &mut [T]) -> Result<()> {
        let (op, counts, root) = (case.ops[self.rank()], case.counts(self.rank()), case.root);
        match (case.kind, case.uneven) {
            (AllReduce, _) => self.all_reduce_in_place(data, op),
            (Reduce, _) => self.reduce_in_place(data, op, root),
            (ReduceScatter, false) => self.reduce_scatter_in_place(data, op),
            (ReduceScatter, true) => self.reduce_scatter_v_in_place(data, counts, op),
            (Broadcast, _) => self.broadcast_in_place(data, root),
            (AllGather, false) => self.all_gather_in_place(data),
            (AllGather, true) => self.all_gather_v_in_place(data, counts),
            (Gather, false) => self.gather_in_place(data, root),
            (Gather, true) => self.gather_v_in_place(data, counts, root),
            (Scatter, false) => self.scatter_in_place(data, root),
            (Scatter, true) => self.scatter_v_in_place(data, counts, root),
            (AllToAll, false) => self.all_to_all_in_place(data),
            (AllToAll, true) => self.all_to_all_v_in_place(data, counts),
            (SendRecv, _) => unreachable!("it has no such form"),
        }
    }
}
