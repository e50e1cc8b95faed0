//! oxccl's rank in the comparison: `oxccl-compare-rank SOCKET CAPACITY private|shared`.
//!
//! `rank.c` and `work.c` are the same program in C; change them together. `src/job.rs` describes
//! the requests that they serve.

use std::io::{BufRead, BufReader, Write};
use std::ops::DerefMut;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Result, bail};
use oxccl::{Communicator, Group, SharedBuffer, Sum, op};
use oxccl_benches::styles::CallStyle;

/// From this many bytes up, the input is rewritten before every call.
const REWRITE_FROM: usize = 32 * 1024;
const PAGE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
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
}

/// A whole number under 1024, so that sums are exact.
fn value(rank: usize, index: usize, call: usize) -> f32 {
    let position = (index as u32).wrapping_add((rank * 7919 + call) as u32);
    (position.wrapping_mul(2_654_435_761) >> 22) as i32 as f32
}

impl RankBench<'_> {
    fn fill(&mut self, call: usize) {
        let rank = self.world.rank();
        for (index, element) in self.input.iter_mut().enumerate() {
            *element = value(rank, index, call);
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
            self.fill(first);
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
    let padded = capacity + PAGE / size_of::<f32>();
    Ok(if shared {
        Box::new(SharedBuffer::<f32>::zeroed(padded)?)
    } else {
        Box::new(vec![0.0; padded])
    })
}

fn page_aligned(buffer: &mut [f32], length: usize) -> &mut [f32] {
    let start = buffer.as_ptr().align_offset(PAGE);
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

    for request in BufReader::new(controller).lines() {
        let request = request?;
        let [name, count, calls] = request.split(' ').collect::<Vec<_>>()[..] else {
            bail!("malformed request {request:?}");
        };
        let (count, calls): (usize, usize) = (count.parse()?, calls.parse()?);
        let all = count * world.size();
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
            "ping_pong" => (PingPong, count, count),
            "window" if world.rank() == 0 => (Window, window * count, 1),
            "window" => (Window, 0, window * count),
            _ => match CallStyle::ALL.into_iter().find(|style| style.name() == name) {
                Some(style) => (Integer(style), 1, 1),
                None => bail!("unknown work {name}"),
            },
        };
        let input = page_aligned(&mut input, inputs);
        let output = page_aligned(&mut output, outputs);
        let mut bench = RankBench { world: &world, work, count, input, output };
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
