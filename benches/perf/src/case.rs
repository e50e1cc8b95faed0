//! One collective at one size on this rank's buffers: filling, calling and checking.

use std::ops::Range;

use bytemuck::{bytes_of, bytes_of_mut};
use oxccl::device::Buffer;
use oxccl::{Builtin, Communicator};

use crate::Collective::*;
use crate::element::TestElement;
use crate::gpu::PerfDevice;
use crate::memory::PerfBuffers;
use crate::options::Series;
use crate::pattern::{self, Pattern};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    OutOfPlace,
    InPlace,
}

pub(crate) struct PerfCase<'a, T: TestElement> {
    world: &'a Communicator,
    series: Series,
    operator: Builtin<T>,
    placement: Placement,
    /// The elements in a block.
    count: usize,
    /// The input; in place, the one buffer of the call.
    first: &'a mut [T],
    /// The output; in place, a spare.
    second: &'a mut [T],
    /// Where the input and the output lie in their buffers.
    input: Range<usize>,
    output: Range<usize>,
    /// The device on which calls run, with device copies of `first` and `second`.
    gpu: Option<(&'a PerfDevice, [Buffer<T>; 2])>,
}

impl<'a, T: TestElement> PerfCase<'a, T> {
    pub(crate) fn new(
        world: &'a Communicator,
        memory: &'a mut PerfBuffers,
        series: Series,
        count: usize,
        placement: Placement,
    ) -> Self {
        let (inputs, outputs) = series.collective.blocks(world.size());
        let in_place = placement == Placement::InPlace;
        let larger = inputs.max(outputs);
        let range = |blocks: usize| {
            let start = if in_place && blocks < larger { world.rank() * count } else { 0 };
            start..start + blocks * count
        };
        let [first, second] =
            memory.split(if in_place { larger } else { inputs } * count, outputs * count);
        let operator = pattern::builtin(series.operator, world.rank());
        let input = range(inputs);
        let output = range(outputs);
        Self { world, series, operator, placement, count, first, second, input, output, gpu: None }
    }

    /// Makes the calls on a device instead.
    pub(crate) fn move_to(&mut self, gpu: &'a PerfDevice) -> oxccl::Result<()> {
        let allocate = |like: &[T]| gpu.ranks.device().allocate(like.len());
        self.gpu = Some((gpu, [allocate(self.first)?, allocate(self.second)?]));
        Ok(())
    }

    /// Waits for the calls so far, and brings their results to the host.
    pub(crate) fn fetch(&mut self) -> oxccl::Result<()> {
        let Some((gpu, [first, second])) = &self.gpu else { return Ok(()) };
        gpu.finish()?;
        gpu.read(first, self.first)?;
        gpu.read(second, self.second)
    }

    /// Writes this rank's input, and fills the rest of its output with wrong values.
    pub(crate) fn fill(&mut self, pattern: Pattern) -> oxccl::Result<()> {
        for index in 0..self.received_len() {
            let mut wrong = self.expected(pattern, index);
            bytes_of_mut(&mut wrong).iter_mut().for_each(|byte| *byte = !*byte);
            self.output_mut()[index] = wrong;
        }
        let Series { collective, operator, .. } = self.series;
        let rank = self.world.rank();
        for (index, element) in self.first[self.input.clone()].iter_mut().enumerate() {
            *element = match collective.reduces() {
                true => pattern.operand(operator, rank, index),
                false => pattern.moved(rank, index),
            };
        }
        let Some((gpu, [first, second])) = &self.gpu else { return Ok(()) };
        gpu.write(first, self.first)?;
        gpu.write(second, self.second)
    }

    /// How many elements of this rank's output are not, bit for bit, what `pattern` should give.
    pub(crate) fn count_wrong(&self, pattern: Pattern) -> u64 {
        let output = match self.placement {
            Placement::OutOfPlace => &*self.second,
            Placement::InPlace => &self.first[self.output.clone()],
        };
        let is_wrong =
            |&index: &usize| bytes_of(&self.expected(pattern, index)) != bytes_of(&output[index]);
        (0..self.received_len()).filter(is_wrong).count() as u64
    }

    pub(crate) fn call(&mut self) -> oxccl::Result<()> {
        let Self { world, operator, series: Series { collective, root, .. }, .. } = *self;
        if let Some((gpu, [first, second])) = &self.gpu {
            let input = first.slice(self.input.clone());
            let (output, spare) = match self.placement {
                Placement::OutOfPlace => (second.into(), None),
                Placement::InPlace => (first.slice(self.output.clone()), Some(second.into())),
            };
            return gpu.call(self.series, operator, [input, output], spare);
        }
        let data = &mut *self.first;
        let output = &mut *self.second;
        let rank = world.rank();
        let ranks = world.size();
        let send_to_next = |input: &[T], output: &mut [T]| {
            world.send_recv(input, (rank + 1) % ranks, output, (rank + ranks - 1) % ranks, 0)
        };
        match self.placement {
            Placement::OutOfPlace => match collective {
                AllReduce => world.all_reduce(data, output, operator),
                AllGather => world.all_gather(data, output),
                ReduceScatter => world.reduce_scatter(data, output, operator),
                Broadcast => world.broadcast(data, output, root),
                Reduce => world.reduce(data, output, operator, root),
                AllToAll => world.all_to_all(data, output),
                Gather => world.gather(data, output, root),
                Scatter => world.scatter(data, output, root),
                Scan => world.scan(data, output, operator),
                Exscan => world.exscan(data, output, operator),
                SendRecv => send_to_next(data, output),
            },
            Placement::InPlace => match collective {
                AllReduce => world.all_reduce_in_place(data, operator),
                AllGather => world.all_gather_in_place(data),
                ReduceScatter => world.reduce_scatter_in_place(data, operator),
                Broadcast => world.broadcast_in_place(data, root),
                Reduce => world.reduce_in_place(data, operator, root),
                AllToAll => world.all_to_all_in_place(data),
                Gather => world.gather_in_place(data, root),
                Scatter => world.scatter_in_place(data, root),
                Scan => world.scan_in_place(data, operator),
                Exscan => world.exscan_in_place(data, operator),
                SendRecv => send_to_next(data, output).map(|()| data.copy_from_slice(output)),
            },
        }
    }

    /// How many elements of output this rank receives.
    fn received_len(&self) -> usize {
        match self.series.collective {
            Reduce | Gather if self.world.rank() != self.series.root => 0,
            Exscan if self.world.rank() == 0 => 0,
            _ => self.output.len(),
        }
    }

    fn output_mut(&mut self) -> &mut [T] {
        match self.placement {
            Placement::OutOfPlace => self.second,
            Placement::InPlace => &mut self.first[self.output.clone()],
        }
    }

    fn expected(&self, pattern: Pattern, index: usize) -> T {
        let Series { collective, operator, root, .. } = self.series;
        let rank = self.world.rank();
        let ranks = self.world.size();
        let count = self.count;
        match collective {
            AllReduce | Reduce => pattern.reduced(operator, index),
            ReduceScatter => pattern.reduced(operator, rank * count + index),
            Scan => pattern.prefix(operator, rank + 1, index),
            Exscan => pattern.prefix(operator, rank, index),
            Broadcast => pattern.moved(root, index),
            Scatter => pattern.moved(root, rank * count + index),
            AllGather | Gather => pattern.moved(index / count, index % count),
            AllToAll => pattern.moved(index / count, rank * count + index % count),
            SendRecv => pattern.moved((rank + ranks - 1) % ranks, index),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::element::with_type;
    use crate::{Collective, DataType, Operator};

    const COUNT: usize = 48;

    fn plant_errors<T: TestElement>(world: &Communicator, series: Series, placement: Placement) {
        let mut memory = PerfBuffers::new(COUNT * world.size() * size_of::<T>(), false).unwrap();
        let mut case = PerfCase::<T>::new(world, &mut memory, series, COUNT, placement);
        let pattern = Pattern::new(5, world.size());
        let context = format!("{series:?}, {placement:?}, rank {}", world.rank());
        case.fill(pattern).unwrap();
        if placement == Placement::OutOfPlace {
            assert_eq!(case.count_wrong(pattern), case.received_len() as u64, "no call: {context}");
        }
        case.call().unwrap();
        assert_eq!(case.count_wrong(pattern), 0, "{context}");
        if let Some(last) = case.received_len().checked_sub(1) {
            bytes_of_mut(&mut case.output_mut()[last])[0] ^= 1;
            assert_eq!(case.count_wrong(pattern), 1, "one bit flipped: {context}");
        }
    }

    #[test]
    fn the_check_passes_right_results_and_catches_a_planted_element() {
        let each_rank = |world: Communicator| {
            for (&collective, &data_type) in Collective::ALL
                .iter()
                .flat_map(|collective| DataType::ALL.iter().map(move |it| (collective, it)))
            {
                let series = Series { collective, data_type, operator: Operator::Sum, root: 1 };
                for placement in [Placement::OutOfPlace, Placement::InPlace] {
                    with_type!(data_type, T => plant_errors::<T>(&world, series, placement));
                }
            }
        };
        thread::scope(|scope| {
            for world in oxccl::Config::new().threads(3).unwrap() {
                scope.spawn(move || each_rank(world));
            }
        });
    }
}
