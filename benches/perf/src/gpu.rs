//! Runs the benchmark on a device. The host buffers then only stage inputs and results.

use oxccl::Builtin;
use oxccl::device::{Buffer, Device, DeviceCommunicator, Graph, Group, Span, Stream, op};
use oxccl::{Communicator, Config};

use crate::Collective::*;
use crate::element::TestElement;
use crate::options::Series;

/// A rank's device.
pub(crate) struct PerfDevice {
    pub(crate) ranks: DeviceCommunicator,
    stream: Stream,
}

/// The device of this rank. The ranks on a host take the host's devices round-robin.
pub fn device_of(world: &Communicator, vendor: &str) -> oxccl::Result<Device> {
    let mut devices = Config::new().devices(vendor)?;
    let host = world.host_name(world.rank());
    let earlier = (0..world.rank()).filter(|&rank| world.host_name(rank) == host).count();
    Ok(devices.swap_remove(earlier % devices.len()))
}

impl PerfDevice {
    pub(crate) fn new(ranks: DeviceCommunicator) -> oxccl::Result<Self> {
        Ok(Self { stream: ranks.device().stream()?, ranks })
    }

    /// Waits for the calls so far.
    pub(crate) fn finish(&self) -> oxccl::Result<()> {
        self.stream.synchronize()?;
        self.ranks.failure().map_or(Ok(()), Err)
    }

    pub(crate) fn capture(
        &self,
        calls: impl FnOnce() -> oxccl::Result<()>,
    ) -> oxccl::Result<Graph> {
        self.stream.capture(calls)
    }

    pub(crate) fn launch(&self, graph: &mut Graph) -> oxccl::Result<()> {
        graph.launch(&self.stream)
    }

    pub(crate) fn write<T: TestElement>(&self, to: &Buffer<T>, from: &[T]) -> oxccl::Result<()> {
        self.stream.write(to, from)
    }

    pub(crate) fn read<T: TestElement>(&self, from: &Buffer<T>, to: &mut [T]) -> oxccl::Result<()> {
        self.stream.read(from, to)
    }

    /// Enqueues a call. An in-place send and receive goes through `spare`.
    pub(crate) fn call<T: TestElement>(
        &self,
        Series { collective, root, .. }: Series,
        operator: Builtin<T>,
        [input, output]: [Span<'_>; 2],
        spare: Option<Span<'_>>,
    ) -> oxccl::Result<()> {
        let rank = self.ranks.rank();
        let size = self.ranks.size();
        let pass = |input, to, output, from| {
            let mut group = Group::new();
            group.add(&self.ranks, &self.stream, op::send(input, to, 0));
            group.add(&self.ranks, &self.stream, op::recv(output, from, 0));
            group.enqueue()
        };
        let call = match collective {
            AllReduce => op::all_reduce(input, output, operator),
            AllGather => op::all_gather(input, output),
            ReduceScatter => op::reduce_scatter(input, output, operator),
            Broadcast => op::broadcast(input, output, root),
            Reduce => op::reduce(input, output, operator, root),
            AllToAll => op::all_to_all(input, output),
            Gather => op::gather(input, output, root),
            Scatter => op::scatter(input, output, root),
            Scan => op::scan(input, output, operator),
            Exscan => op::exscan(input, output, operator),
            SendRecv => {
                pass(input, (rank + 1) % size, spare.unwrap_or(output), (rank + size - 1) % size)?;
                return spare.map_or(Ok(()), |spare| pass(spare, rank, output, rank));
            }
        };
        self.ranks.enqueue(&self.stream, call)
    }
}
