//! oxccl's rank in the comparison: `oxccl-compare-rank SOCKET CAPACITY private|shared`.
//!
//! `rank.c` and `work.c` are the same program in C; change them together. `src/job.rs` describes
//! the requests that they serve.

use std::io::{BufRead, BufReader, Write};
use std::ops::{DerefMut, Range};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use oxccl::{Communicator, Group, SharedBuffer, Sum, bf16, op};
use oxccl_benches::styles::CallStyle;

/// From this many bytes up, the input is rewritten before every call.
const REWRITE_FROM: usize = 32 * 1024;
const PAGE: usize = 4096;

/// How many floats into a page the input and the output start, in unaligned work.
const SHIFTS: [usize; 2] = [5, 11];

#[derive(Clone, Copy, PartialEq)]
enum Work {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// An all-reduce in which each float's four bytes are two bf16 values.
    AllReduceBf16,
    /// An uneven all-to-all whose counts are new in every call.
    Changing,
    /// One integer, summed at a root.
    Integer(CallStyle),
    /// Rank 0 sends a message, and rank 1 sends it back.
    PingPong,
    /// Rank 0 sends many messages at once, and rank 1 sends the first element back.
    Window,
}

use Work::*;

struct RankBench<'a> {
    world: &'a Communicator,
    work: Work,
    /// The elements in a block or message.
    count: usize,
    input: &'a mut [f32],
    output: &'a mut [f32],
    /// The number of the latest call with changing counts, and what it sent and received.
    shape: &'a mut u32,
    counts: [Vec<usize>; 2],
}

/// A whole number under 1024, so that sums are exact.
fn value(rank: usize, index: usize, call: usize) -> f32 {
    let position = (index as u32).wrapping_add((rank * 7919 + call) as u32);
    (position.wrapping_mul(2_654_435_761) >> 22) as i32 as f32
}

/// The sum over `ranks` of two small whole numbers, as two bf16 values in the bytes of one float.
/// It is exact for up to 32 ranks.
fn bf16_sum(ranks: Range<usize>, index: usize, call: usize) -> f32 {
    let numbers = ranks.map(|rank| value(rank, index, call) as i32);
    let (low, high) = numbers.fold((0, 0), |(low, high), it| (low + it % 8, high + it / 128));
    f32::from_bits((low as f32).to_bits() >> 16 | (high as f32).to_bits())
}

impl RankBench<'_> {
    /// What `from` sends `to` in the latest call with changing counts: from half of `count` to all.
    fn changing_count(&self, from: usize, to: usize) -> usize {
        let seed = self.shape.wrapping_mul(7919).wrapping_add((from * 1031 + to) as u32);
        let mixed = seed.wrapping_mul(2_654_435_761);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(2_654_435_761);
        self.count - ((mixed as usize * (self.count / 2 + 1)) >> 32)
    }

    fn call_with_new_counts(&mut self) -> oxccl::Result<()> {
        *self.shape = self.shape.wrapping_add(1);
        let rank = self.world.rank();
        for peer in 0..self.world.size() {
            self.counts[0][peer] = self.changing_count(rank, peer);
            self.counts[1][peer] = self.changing_count(peer, rank);
        }
        let [sent, received] = &self.counts;
        let input = &self.input[..sent.iter().sum()];
        self.world.all_to_all_v(input, &mut self.output[..received.iter().sum()], sent, received)
    }

    /// An element of the output after that call. Those after the last block are -1.
    fn expected_of_changing(&self, mut index: usize, root: usize) -> f32 {
        for (peer, &count) in self.counts[1].iter().enumerate() {
            if index < count {
                let before = (0..self.world.rank()).map(|to| self.changing_count(peer, to));
                return value(peer, before.sum::<usize>() + index, root);
            }
            index -= count;
        }
        -1.0
    }

    fn fill(&mut self, call: usize) {
        let rank = self.world.rank();
        for (index, element) in self.input.iter_mut().enumerate() {
            *element = match self.work {
                AllReduceBf16 => bf16_sum(rank..rank + 1, index, call),
                _ => value(rank, index, call),
            };
        }
    }

    fn call(&mut self, root: usize) -> oxccl::Result<()> {
        let world = self.world;
        let input = &mut *self.input;
        let output = &mut *self.output;
        match self.work {
            AllReduce => world.all_reduce(input, output, Sum),
            Broadcast => world.broadcast_in_place(input, root),
            Reduce => world.reduce(input, output, Sum, root),
            AllGather => world.all_gather(input, output),
            ReduceScatter => world.reduce_scatter(input, output, Sum),
            AllToAll => world.all_to_all(input, output),
            AllReduceBf16 => {
                world.all_reduce(cast_slice::<_, bf16>(input), cast_slice_mut(output), Sum)
            }
            Changing => self.call_with_new_counts(),
            Integer(style) => {
                output[0] = style.reduce(world, input[0] as i64, root)?.unwrap_or(-1) as f32;
                Ok(())
            }
            PingPong if world.rank() == 0 => {
                world.send(input, 1, 0)?;
                world.recv(output, 1, 0)
            }
            PingPong => {
                world.recv(output, 0, 0)?;
                world.send(output, 0, 0)
            }
            Window if world.rank() == 0 => {
                let mut group = Group::new();
                input.chunks(self.count).for_each(|data| group.add(world, op::send(data, 1, 0)));
                group.run()?;
                world.recv(output, 1, 0)
            }
            Window => {
                let mut group = Group::new();
                for data in output.chunks_mut(self.count) {
                    group.add(world, op::recv(data, 0, 0));
                }
                group.run()?;
                world.send(&output[..1], 0, 0)
            }
        }
    }

    fn expected(&self, index: usize, root: usize) -> f32 {
        let own = self.world.rank() * self.count;
        let count = self.count;
        let sum = |index| (0..self.world.size()).map(|rank| value(rank, index, root)).sum();
        match self.work {
            AllReduce | Reduce | Integer(_) => sum(index),
            AllReduceBf16 => bf16_sum(0..self.world.size(), index, root),
            Changing => self.expected_of_changing(index, root),
            Broadcast => value(root, index, root),
            AllGather => value(index / count, index % count, root),
            ReduceScatter => sum(own + index),
            AllToAll => value(index / count, own + index % count, root),
            PingPong | Window => value(0, index, root),
        }
    }

    /// Counts wrong elements, in a call with the first rank as root and in one with the last.
    fn check(&mut self) -> oxccl::Result<u128> {
        let mut wrong = 0;
        for root in [0, self.world.size() - 1] {
            self.fill(root);
            self.output.fill(-1.0);
            self.call(root)?;
            if !matches!(self.work, Reduce | Integer(_)) || self.world.rank() == root {
                let result = if self.work == Broadcast { &self.input } else { &self.output };
                for (index, &element) in result.iter().enumerate() {
                    wrong += u128::from(element != self.expected(index, root));
                }
            }
        }
        Ok(wrong)
    }

    /// Makes `calls` calls. Returns the calls in a batch, then the nanoseconds that this rank spent
    /// in each batch.
    fn time(&mut self, calls: usize) -> oxccl::Result<Vec<u128>> {
        let ranks = self.world.size();
        let rewrite = size_of_val(self.input).max(size_of_val(self.output)) >= REWRITE_FROM;
        let batch = if rewrite { 1 } else { calls };
        let mut answer = vec![batch as u128];
        let mut root = 0;
        for first in (0..calls).step_by(batch) {
            // A rank that is done must not take a core, or the memory bus, from one that is timed.
            self.world.barrier()?;
            self.input.fill((1 + first % 16) as f32);
            self.world.barrier()?;
            let start = Instant::now();
            for _ in 0..batch {
                self.call(root)?;
                root = if root + 1 == ranks { 0 } else { root + 1 };
            }
            let spent = start.elapsed();
            answer.push(spent.as_nanos());
        }
        Ok(answer)
    }
}

fn allocate(capacity: usize, shared: bool) -> Result<Box<dyn DerefMut<Target = [f32]>>> {
    let padded = capacity + 2 * PAGE / size_of::<f32>();
    Ok(if shared {
        Box::new(SharedBuffer::<f32>::zeroed(padded)?)
    } else {
        Box::new(vec![0.0; padded])
    })
}

/// The `length` elements that start `shift` elements into a page.
fn placed(buffer: &mut [f32], shift: usize, length: usize) -> &mut [f32] {
    let start = buffer.as_ptr().align_offset(PAGE) + shift;
    &mut buffer[start..][..length]
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let [_, socket, capacity, buffers] = &args[..] else {
        bail!("this program is started by oxccl-compare");
    };
    let world = oxccl::init()?;
    let mut input = allocate(capacity.parse()?, buffers == "shared")?;
    let mut output = allocate(capacity.parse()?, buffers == "shared")?;
    let mut controller = &UnixStream::connect(socket)?;
    controller.write_all(format!("{} {}\n", world.rank(), world.size()).as_bytes())?;

    let mut shape = 0;
    for request in BufReader::new(controller).lines() {
        let request = request?;
        let [name, count, calls] = request.split(' ').collect::<Vec<_>>()[..] else {
            bail!("malformed request {request:?}");
        };
        let (count, calls): (usize, usize) = (count.parse()?, calls.parse()?);
        let all = count * world.size();
        let (name, shifts) =
            name.strip_prefix("unaligned_").map_or((name, [0; 2]), |it| (it, SHIFTS));
        let (name, window) = match name.strip_prefix("window_") {
            Some(messages) => ("window", messages.parse()?),
            None => (name, 1),
        };
        let (work, inputs, outputs) = match name {
            "all_reduce" => (AllReduce, count, count),
            "broadcast" => (Broadcast, count, count),
            "reduce" => (Reduce, count, count),
            "all_gather" => (AllGather, count, all),
            "reduce_scatter" => (ReduceScatter, all, count),
            "alltoall" => (AllToAll, all, all),
            "all_reduce_bf16" => (AllReduceBf16, count, count),
            "alltoallv_changing" => (Changing, all, all),
            "ping_pong" => (PingPong, count, count),
            "window" if world.rank() == 0 => (Window, window * count, 1),
            "window" => (Window, 0, window * count),
            _ => match CallStyle::ALL.into_iter().find(|style| style.name() == name) {
                Some(style) => (Integer(style), 1, 1),
                None => bail!("unknown work {name}"),
            },
        };
        let input = placed(&mut input, shifts[0], inputs);
        let output = placed(&mut output, shifts[1], outputs);
        let counts = [vec![0; world.size()], vec![0; world.size()]];
        let mut bench =
            RankBench { world: &world, work, count, input, output, shape: &mut shape, counts };
        let answer = if calls == 0 {
            vec![bench.check()?]
        } else {
            // Other libraries have had the cores and their caches since the last turn.
            bench.time(calls / 4 + 1)?;
            bench.time(calls)?
        };
        // A library may still owe its peers data, and cannot send it while blocked.
        world.barrier()?;
        let answer: Vec<_> = answer.iter().map(u128::to_string).collect();
        controller.write_all((answer.join(" ") + "\n").as_bytes())?;
    }
    Ok(())
}
