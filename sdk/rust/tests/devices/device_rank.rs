//! A rank on a device, with a stream and memory.

use std::{cell::Cell, env, path::PathBuf};

use oxccl::{
    Communicator, Config, Pod, Result,
    device::{
        Buffer, Call, DataType, Device, DeviceCommunicator, DeviceRegistration, Group, Span,
        Stream, op,
    },
};

use crate::{
    common,
    suite::{CollectiveKind::*, Reference, SuiteCase, TestRank},
};

pub(crate) fn vendor() -> String {
    env::var("OXCCL_TEST_DEVICE").unwrap_or_else(|_| "cuda".into())
}

pub(crate) fn plugin_directory() -> PathBuf {
    env::var_os("OXCCL_TEST_PLUGINS").map_or_else(common::plugin_directory, Into::into)
}

pub(crate) fn config() -> Config {
    common::config().set("PLUGIN_PATH", plugin_directory()).set("NET", "socket")
}

/// Settings under which devices of one host take each route that needs no special network.
pub(crate) fn each_route() -> [Config; 3] {
    let staged = config().set("P2P_DISABLE", "1");
    [config(), staged.clone(), staged.set("SHM_DISABLE", "1")].map(small_fifos)
}

/// Slots of 64 KiB, so that modest calls go round them.
pub(crate) fn small_fifos(config: Config) -> Config {
    config.set("BUFFSIZE", "1")
}

/// The devices in turn.
pub(crate) fn device(vendor: &str, turn: usize) -> Device {
    let mut devices = config().devices(vendor).unwrap();
    devices.swap_remove(turn % devices.len())
}

/// Runs `rank` on threads, each on the next device, in a process that no other test shares: freeing
/// memory waits for every kernel of the process.
pub(crate) fn threads(
    configs: &[Config],
    size: usize,
    rank: impl Fn(&Communicator, &DeviceRank) + Sync,
) {
    common::processes(1, || {
        for config in configs {
            common::threads(config, size, |world| {
                let device_rank = DeviceRank::new(&world);
                rank(&world, &device_rank);
                device_rank.stream.synchronize().unwrap();
                world.barrier().unwrap();
            });
        }
    });
}

pub(crate) struct DeviceRank {
    pub(crate) ranks: DeviceCommunicator,
    pub(crate) stream: Stream,
    /// All that its calls use, so that nothing is freed while another rank's kernel waits.
    arena: Buffer<u8>,
    used: Cell<usize>,
    calls: Cell<usize>,
}

/// Elements in a device rank's arena.
#[derive(Clone, Copy)]
pub(crate) struct DeviceSlice<'a, T> {
    device_rank: &'a DeviceRank,
    start: usize,
    len: usize,
    element: std::marker::PhantomData<T>,
}

impl DeviceRank {
    pub(crate) fn new(world: &Communicator) -> Self {
        Self::on(world, &device(&vendor(), world.rank()))
    }

    pub(crate) fn on(world: &Communicator, device: &Device) -> Self {
        let stream = device.stream().unwrap();
        let arena = device.allocate(160 << 20).unwrap();
        let (used, calls) = Default::default();
        Self { ranks: world.on_device(device).unwrap(), stream, arena, used, calls }
    }

    /// Registers all that its calls use.
    pub(crate) fn register_arena(&self) -> DeviceRegistration {
        self.ranks.register(&self.arena).unwrap()
    }

    /// A copy of `elements` on the device.
    pub(crate) fn put<T: Pod>(&self, elements: &[T]) -> DeviceSlice<'_, T> {
        let start = self.used.get();
        let len = elements.len();
        self.used.set((start + size_of_val(elements)).next_multiple_of(256));
        let data = DeviceSlice { device_rank: self, start, len, element: Default::default() };
        data.set(elements);
        data
    }

    #[track_caller]
    pub(crate) fn enqueue(&self, call: Call<'_>) {
        self.ranks.enqueue(&self.stream, call).unwrap();
    }

    pub(crate) fn group<'a>(&'a self, calls: impl IntoIterator<Item = Call<'a>>) -> Result<()> {
        let mut group = Group::new();
        calls.into_iter().for_each(|call| group.add(&self.ranks, &self.stream, call));
        group.enqueue()
    }

    /// Waits for the stream, and says whether its calls went well.
    pub(crate) fn finish(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.ranks.failure().map_or(Ok(()), Err)
    }

    /// Makes a case's call. Every third goes through a graph, at different turns on each rank.
    fn make<T: Reference>(
        &self,
        case: &SuiteCase<T>,
        [input, output]: [Span<'_>; 2],
    ) -> Result<()> {
        let rank = self.rank();
        let size = self.size();
        let root = case.root;
        let op = case.ops[rank];
        let counts = &case.counts(rank)[..];
        let calls = match (case.kind, case.uneven) {
            (AllReduce, _) => vec![op::all_reduce(input, output, op)],
            (Reduce, _) => vec![op::reduce(input, output, op, root)],
            (Scan, _) => vec![op::scan(input, output, op)],
            (Exscan, _) => vec![op::exscan(input, output, op)],
            (ReduceScatter, false) => vec![op::reduce_scatter(input, output, op)],
            (ReduceScatter, true) => vec![op::reduce_scatter_v(input, output, counts, op)],
            (Broadcast, _) => vec![op::broadcast(input, output, root)],
            (AllGather, false) => vec![op::all_gather(input, output)],
            (AllGather, true) => vec![op::all_gather_v(input, output, counts)],
            (Gather, false) => vec![op::gather(input, output, root)],
            (Gather, true) => vec![op::gather_v(input, output, counts, root)],
            (Scatter, false) => vec![op::scatter(input, output, root)],
            (Scatter, true) => vec![op::scatter_v(input, output, counts, root)],
            (AllToAll, false) => vec![op::all_to_all(input, output)],
            (AllToAll, true) => vec![op::all_to_all_v(input, output, counts, counts)],
            (SendRecv, _) => vec![
                op::send(input, (rank + size - root) % size, 7),
                op::recv(output, (rank + root) % size, 7),
            ],
        };
        if (self.calls.replace(self.calls.get() + 1) + rank).is_multiple_of(3) {
            self.stream.capture(|| self.group(calls))?.launch(&self.stream)?;
        } else {
            self.group(calls)?;
        }
        self.finish()
    }

    /// Runs `calls` on a copy of `elements` between two guards, and returns what it became. The
    /// first guard has one element or sixteen, so that the copy is aligned or not.
    fn guarded<T: Reference>(
        &self,
        elements: &[T],
        calls: impl FnOnce(DeviceSlice<'_, T>) -> Result<()>,
    ) -> Result<Vec<T>> {
        let len = [1, 16][(self.calls.get() / 2 + elements.len()) % 2];
        let guard = vec![bytemuck::pod_read_unaligned::<T>(&[0x33; 8][..size_of::<T>()]); len];
        let before = self.used.get();
        let all = self.put(&[&guard, elements, &guard].concat());
        calls(all.part(len..len + elements.len()))?;
        let mut after = all.get();
        self.used.set(before);
        let ends = [after.split_off(len + elements.len()), after.drain(..len).collect()];
        assert_eq!(ends, [guard.clone(), guard], "a call wrote outside its buffer");
        Ok(after)
    }
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    fn bytes(&self) -> Span<'a> {
        self.device_rank.arena.slice(self.start..self.start + self.len * size_of::<T>())
    }

    pub(crate) fn part(self, range: std::ops::Range<usize>) -> Self {
        assert!(range.end <= self.len);
        Self { start: self.start + range.start * size_of::<T>(), len: range.len(), ..self }
    }

    pub(crate) fn set(&self, elements: &[T]) {
        self.device_rank.stream.write(self.bytes(), elements).unwrap();
    }

    /// The elements, once the device rank's stream has done its work.
    pub(crate) fn get(&self) -> Vec<T> {
        let mut elements = vec![T::zeroed(); self.len];
        self.device_rank.stream.read(self.bytes(), &mut elements).unwrap();
        elements
    }
}

impl<'a, T> From<DeviceSlice<'a, T>> for Span<'a> {
    fn from(data: DeviceSlice<'a, T>) -> Self {
        let name = std::any::type_name::<T>().rsplit("::").next().unwrap();
        let data_type = DataType::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(name));
        let address = data.device_rank.arena.address() + data.start as u64;
        // SAFETY: a device rank waits for its calls before it frees its arena.
        unsafe { Span::from_raw(address, data.len, *data_type.unwrap()) }
    }
}

impl TestRank for DeviceRank {
    fn rank(&self) -> usize {
        self.ranks.rank()
    }

    fn size(&self) -> usize {
        self.ranks.size()
    }

    fn barrier(&self) -> Result<()> {
        self.enqueue(op::barrier());
        self.finish()
    }

    fn latest_algorithm(&self) -> Option<String> {
        self.ranks.latest_algorithm()
    }

    fn call<T: Reference>(
        &self,
        case: &SuiteCase<T>,
        input: &mut [T],
        output: &mut [T],
    ) -> Result<()> {
        let source = self.guarded(input, |source| {
            let make = |target: DeviceSlice<'_, T>| self.make(case, [source.into(), target.into()]);
            self.guarded(output, make).map(|target| output.copy_from_slice(&target))
        });
        source.map(|source| input.copy_from_slice(&source))
    }

    fn call_in_place<T: Reference>(&self, case: &SuiteCase<T>, data: &mut [T]) -> Result<()> {
        let whole = self.guarded(data, |whole| {
            let own = || whole.part(case.block(self.rank(), self.rank()));
            let buffers = match case.kind {
                ReduceScatter | Scatter => [whole, own()],
                AllGather | Gather => [own(), whole],
                _ => [whole; 2],
            };
            self.make(case, buffers.map(Into::into))
        });
        whole.map(|whole| data.copy_from_slice(&whole))
    }
}
