//! The jobs and calls on which an algorithm is tested.

use std::fmt;

use oxccl_abi::{Call, Collective, DataType, Facts, ReduceOp};
use oxccl_verify::{DeviceLayout, SampleCall};

/// A call, and the job that makes it.
#[derive(Clone)]
pub(super) struct TestCase {
    pub(super) sample: SampleCall,
    hosts: Vec<u32>,
    chunk_bytes: usize,
    pub(super) devices: Option<DeviceLayout>,
}

impl TestCase {
    pub(super) fn facts(&self) -> Facts<'_> {
        let mut facts = Facts::new(&self.hosts, true);
        facts.chunk_bytes = self.chunk_bytes;
        self.devices.as_ref().map_or(facts, |devices| devices.with_device_costs(facts))
    }

    /// The same call, with the ranks that `is_on_device` selects on devices. A slot holds one
    /// chunk.
    fn on_devices(&self, is_on_device: fn(usize) -> bool) -> Self {
        let on_device = (0..self.hosts.len()).map(is_on_device).collect();
        let devices = DeviceLayout::new(&self.hosts, on_device, self.chunk_bytes);
        let chunk_bytes = devices.chunk_bytes(&self.sample.calls()[0]);
        Self { chunk_bytes, devices: Some(devices), ..self.clone() }
    }
}

impl fmt::Display for TestCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hosts, chunk_bytes, .. } = self;
        let calls = self.sample.calls();
        let counts = Vec::from_iter(calls.iter().map(|call| call.count));
        let Call { collective, data_type, op, root, count, .. } = calls[0];
        match collective.is_uneven() {
            true => write!(f, "{collective} of {} {data_type}", listed(&counts))?,
            false => write!(f, "{collective} of {count} {data_type}")?,
        }
        if collective.reduces() {
            write!(f, " by {op}")?;
        }
        if collective.is_rooted() {
            write!(f, " with root {root}")?;
        }
        let in_place = Vec::from_iter((0..calls.len()).filter(|&rank| calls[rank].in_place));
        write!(f, ", {} ranks on hosts {}, ", hosts.len(), listed(hosts))?;
        write!(f, "in place on {}, ", listed(&in_place))?;
        write!(f, "chunks of {chunk_bytes} bytes")?;
        let Some(devices) = &self.devices else { return Ok(()) };
        let ranks = Vec::from_iter((0..hosts.len()).filter(|&rank| devices.on_device()[rank]));
        let slots = devices.slots();
        let slot_bytes = devices.slot_bytes();
        write!(f, ", ranks {ranks:?} on devices, FIFOs of {slots} slots of {slot_bytes} bytes")
    }
}

/// A list with an entry for each rank, or its start if there are many ranks.
fn listed(items: &[impl fmt::Debug]) -> String {
    match items.split_at_checked(20) {
        Some((start, [_, ..])) => format!("{start:?} and so on"),
        _ => format!("{items:?}"),
    }
}

/// The host of each rank.
const PLACEMENTS: [fn(u32) -> u32; 4] =
    [|_| 0, |rank| rank / 2, |rank| rank, SampleCall::irregular_host];

/// Which ranks are on devices, in jobs that mix devices and host memory.
const MIXES: [fn(usize) -> bool; 3] = [|rank| rank % 2 == 0, |rank| rank > 0, |rank| rank == 1];

/// What a shape's count means, for a collective whose buffer does not have a block for each rank.
#[derive(Clone, Copy, PartialEq)]
enum CountMeaning {
    Whole,
    /// A rank's share of the buffer, since algorithms often divide the buffer among the ranks.
    Share,
}

/// Every kind of call that can change a plan, for each of the `shapes`.
fn cases(
    shapes: Vec<(usize, usize, usize)>,
    meaning: CountMeaning,
) -> impl Iterator<Item = TestCase> {
    cases_of(SampleCall::kinds, shapes, meaning)
}

/// The `kinds` of call for each of the `shapes`, which are (ranks, elements, chunk bytes). Each call
/// is repeated for each placement, with a different root and different ranks in place.
fn cases_of<K: Iterator<Item = Call<'static>>>(
    kinds: impl Fn(usize) -> K,
    shapes: Vec<(usize, usize, usize)>,
    meaning: CountMeaning,
) -> impl Iterator<Item = TestCase> {
    const UNCUT: [Collective; 5] = [
        Collective::ALL_REDUCE,
        Collective::REDUCE,
        Collective::BROADCAST,
        Collective::SCAN,
        Collective::EXSCAN,
    ];
    shapes.into_iter().enumerate().flat_map(move |(shape, (size, count, chunk_bytes))| {
        kinds(count).flat_map(move |mut call| {
            if meaning == CountMeaning::Share && UNCUT.contains(&call.collective) {
                call.count *= size;
            }
            PLACEMENTS.iter().zip(shape..).map(move |(host_of, turn)| {
                if call.collective.is_rooted() {
                    call.root = [0, size - 1, size / 2, 1 % size][turn % 4];
                }
                let sample = SampleCall::new(call, size, [0, 0xff, 0b0110_0101][turn % 3]);
                let hosts = (0..size as u32).map(host_of).collect();
                TestCase { sample, hosts, chunk_bytes, devices: None }
            })
        })
    })
}

/// Cases that are small enough for the checker: many job sizes, then messages that are empty,
/// buffered by a link, not buffered, many rounds long, and several MiB.
pub(super) fn provable() -> impl Iterator<Item = TestCase> {
    let messages = [(0, 16 << 10), (5000, 64 << 10), (40_001, 16 << 10)];
    let sized = |size| messages.map(|(count, chunk_bytes)| (size, count, chunk_bytes));
    let large = [(2, 1 << 21, 1 << 20), (3, 3_000_001, 2 << 20)];
    let shapes = small_calls().chain([2, 3, 4, 7].into_iter().flat_map(sized)).chain(large);
    cases(shapes.collect(), CountMeaning::Whole)
}

fn small_calls() -> impl Iterator<Item = (usize, usize, usize)> {
    (1..=9).chain([12, 16, 17]).map(|size| (size, 3, 64 << 10))
}

/// Every reduction that rounds, of every narrow float. An algorithm may treat one type, or one size
/// of call, differently from the others.
pub(super) fn narrow_floats() -> impl Iterator<Item = TestCase> {
    const ROUNDING: [ReduceOp; 4] =
        [ReduceOp::SUM, ReduceOp::PRODUCT, ReduceOp::AVERAGE, ReduceOp::SCALED_SUM];
    let kinds = |count| {
        let reductions = Collective::ALL.iter().filter(|collective| collective.reduces());
        let calls = reductions.flat_map(move |&collective| {
            let narrow = DataType::ALL.iter().filter(|data_type| data_type.is_narrow_float());
            narrow.map(move |&data_type| Call::new(collective, data_type, count))
        });
        let with_op = |mut call: Call<'static>, op| {
            call.op = op;
            call
        };
        let calls = calls.flat_map(move |call| ROUNDING.map(|op| with_op(call, op)));
        calls.filter(|call| call.op != ReduceOp::AVERAGE || !call.collective.is_scan())
    };
    let shapes = vec![(4, 3, 64 << 10), (7, 3, 64 << 10), (4, 1 << 18, 1 << 20)];
    cases_of(kinds, shapes, CountMeaning::Share)
}

/// The cases of one collective among `size` ranks, as one list for each placement. The cases of a
/// list differ only in their type and operator.
pub(super) fn among(size: usize, collective: Collective) -> Vec<Vec<TestCase>> {
    let kinds = |count| SampleCall::kinds(count).filter(move |it| it.collective == collective);
    let mut by_placement = vec![Vec::new(); PLACEMENTS.len()];
    let all = cases_of(kinds, vec![(size, 2, 1 << 20)], CountMeaning::Share);
    all.enumerate().for_each(|(index, case)| by_placement[index % PLACEMENTS.len()].push(case));
    by_placement
}

/// Cases on devices. Each runs once with all ranks on devices, and once with some on the host.
pub(super) fn on_devices() -> impl Iterator<Item = TestCase> {
    let small_slot = 64 << 10;
    let large_slot = 16 << 20;
    let elements = |bytes: usize| bytes / size_of::<f32>();
    let mut shapes = Vec::from_iter(small_calls());
    // Calls of up to one slot, which devices run even if the plan is not a pipeline.
    for size in [2, 3, 8] {
        shapes.extend([0, 600, 5000, 40_001].map(|count| (size, count, large_slot)));
        shapes.extend([small_slot, large_slot].map(|slot| (size, elements(slot) / size, slot)));
    }
    // More rounds than a FIFO has slots.
    let overfull = elements((DeviceLayout::MAX_SLOTS + 4) * small_slot) + 1;
    shapes.extend([2, 3, 4, 7, 8].map(|size| (size, overfull, small_slot)));
    // Slots so large that a pipeline's rounds are merged.
    shapes.extend([2, 3].map(|size| (size, elements(large_slot) + 1, large_slot)));

    let mixed = cases(shapes, CountMeaning::Share).zip(MIXES.into_iter().cycle());
    mixed.flat_map(|(case, mix)| [case.on_devices(|_| true), case.on_devices(mix)])
}

/// Cases that are too large for the checker.
pub(super) fn very_large() -> impl Iterator<Item = TestCase> {
    let shapes = vec![(2, 1 << 36, 1 << 20), (7, 1 << 22, 64 << 10), (128, 1 << 26, 16 << 10)];
    cases(shapes, CountMeaning::Whole)
}
