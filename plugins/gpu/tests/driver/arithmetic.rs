//! The kernels give the bits that the host does, and touch nothing else.

use oxccl_abi::{
    DEVICE_SOURCES, DataType, DeviceMemoryBox, DeviceOp, DeviceOperand, KernelState, ReduceOp,
};
use oxccl_reduce::{Kernel, Source, Target};

use crate::kernel_plans::OneStep;
use crate::test_queue::{Random, TestQueue};

fn types() -> impl Iterator<Item = DataType> {
    DataType::ALL.iter().copied().filter(|data_type| data_type.size().is_some())
}

fn operators(data_type: DataType) -> impl Iterator<Item = ReduceOp> {
    ReduceOp::ALL.iter().copied().filter(move |&op| Kernel::new(data_type, op).is_ok())
}

/// The bits of a float's mantissa, or none for an integer.
fn mantissa(data_type: DataType) -> Option<u32> {
    Some(match data_type {
        DataType::F8E5M2 => 2,
        DataType::F8E4M3 => 3,
        DataType::BF16 => 7,
        DataType::F16 => 10,
        DataType::F32 => 23,
        DataType::F64 => 52,
        _ => return None,
    })
}

fn sign(data_type: DataType) -> u64 {
    1 << (8 * data_type.size().unwrap() - 1)
}

/// Zeros, denormals, ones, the largest values, infinities and NaNs, and each one's neighbours.
fn edges(data_type: DataType) -> Vec<u64> {
    let sign = sign(data_type);
    let unit = 1 << mantissa(data_type).unwrap_or(2);
    let around = [0, unit, sign / 2 - unit, sign / 2, sign - unit, sign - unit / 2];
    let magnitudes =
        around.into_iter().flat_map(|bits| [bits.wrapping_sub(1) % sign, bits, bits + 1]);
    magnitudes.flat_map(|bits| [bits, bits | sign]).collect()
}

/// Floats are mostly near one, where sums round and their order shows.
fn elements(data_type: DataType, count: usize, random: &mut Random) -> Vec<u64> {
    let edges = edges(data_type);
    let sign = sign(data_type);
    let mut element = || {
        let bits = (random.below(1 << 32) << 32 | random.below(1 << 32)) as u64;
        match (random.below(256), mantissa(data_type)) {
            (0, _) => edges[random.below(edges.len())],
            (1, _) | (_, None) => bits | 1,
            (_, Some(mantissa)) => {
                bits & sign | (sign / 2 - (3 << mantissa) + bits % (4 << mantissa))
            }
        }
    };
    (0..count).map(|_| element()).collect()
}

/// Buffers with gaps between them, on the host and on the device.
struct TestBuffers {
    queue: TestQueue,
    memory: DeviceMemoryBox,
    state: DeviceMemoryBox,
    bytes: Vec<u8>,
    data_type: DataType,
}

impl TestBuffers {
    fn new() -> Self {
        let queue = TestQueue::new();
        let memory = queue.devices.allocate(0, 8 << 20).unwrap();
        let state = queue.upload(&[0; size_of::<KernelState>()]);
        Self { queue, memory, state, bytes: Vec::new(), data_type: DataType::U8 }
    }

    fn reset(&mut self, data_type: DataType) {
        self.bytes = Vec::new();
        self.data_type = data_type;
    }

    fn stored(&self, wide: bool) -> DataType {
        if wide { DataType::F32 } else { self.data_type }
    }

    /// Adds a buffer that starts `shift` bytes into a word.
    fn add(&mut self, elements: &[u64], wide: bool, shift: usize) -> DeviceOperand {
        let start = self.bytes.len().next_multiple_of(16) + shift;
        let size = self.stored(wide).size().unwrap();
        self.bytes.resize(start, 0x5a);
        elements.iter().for_each(|bits| self.bytes.extend_from_slice(&bits.to_le_bytes()[..size]));
        self.bytes.extend([0x5a; 32]);
        DeviceOperand { address: self.memory.address() + start as u64, wide }
    }

    fn random(
        &mut self,
        count: usize,
        wide: bool,
        shift: usize,
        random: &mut Random,
    ) -> DeviceOperand {
        self.add(&elements(self.stored(wide), count, random), wide, shift)
    }

    /// Does `op` on the host, and on the device as a batch and as a kernel plan. Compares every
    /// byte.
    #[track_caller]
    fn check(&mut self, op: DeviceOp<'_>) {
        let base = self.memory.address();
        let before = self.bytes.clone();
        let host = self.bytes.as_mut_ptr();
        let at = |address: u64| host.wrapping_add((address - base) as usize);
        // SAFETY: `add` made each buffer, and a target is a source or overlaps none.
        unsafe {
            match op {
                DeviceOp::Copy { target, source, bytes } => at(target).copy_from(at(source), bytes),
                DeviceOp::Scale { target, source, count, data_type, factor } => {
                    let kernel = Kernel::new(data_type, ReduceOp::SCALED_SUM).unwrap();
                    kernel.scale(at(target), at(source), count, factor);
                }
                DeviceOp::Reduce { target, sources, count, data_type, op, divisor } => {
                    let source =
                        |from: &DeviceOperand| Source { ptr: at(from.address), wide: from.wide };
                    let target = Target { ptr: at(target.address), wide: target.wide };
                    let sources = Vec::from_iter(sources.iter().map(source));
                    let divisor = (divisor > 0).then_some(divisor);
                    Kernel::new(data_type, op).unwrap().reduce(target, &sources, count, divisor);
                }
                _ => unreachable!("only data is compared"),
            }
        }
        self.queue.write(base, &before);
        self.queue.run(&[op]);
        self.compare("a batch", op);
        if let Some(plan) = OneStep::of(op) {
            self.queue.write(base, &before);
            plan.run(&mut self.queue, self.state.address()).unwrap();
            self.compare("a kernel plan", op);
        }
    }

    #[track_caller]
    fn compare(&self, form: &str, op: DeviceOp<'_>) {
        let base = self.memory.address();
        let found = self.queue.read(base, self.bytes.len());
        if found != self.bytes {
            let at = found.iter().zip(&self.bytes).position(|(a, b)| a != b).unwrap();
            let found = &found[at..][..8];
            let wanted = &self.bytes[at..][..8];
            panic!("{op:x?} as {form}: {found:02x?} for {wanted:02x?} at {:x}", base + at as u64);
        }
    }

    #[track_caller]
    fn reduce(
        &mut self,
        target: DeviceOperand,
        sources: &[DeviceOperand],
        count: usize,
        op: ReduceOp,
        divisor: u32,
    ) {
        let sources = sources.into();
        let data_type = self.data_type;
        self.check(DeviceOp::Reduce { target, sources, count, data_type, op, divisor });
    }
}

#[test]
fn every_pair_of_edge_values_combines_divides_and_scales_alike() {
    let mut buffers = TestBuffers::new();
    for data_type in types() {
        // Bytes have few enough values to try them all.
        let values =
            if data_type.size() == Some(1) { (0..256).collect() } else { edges(data_type) };
        let left: Vec<_> = values.iter().flat_map(|&value| vec![value; values.len()]).collect();
        let right = values.repeat(values.len());
        let count = left.len();
        buffers.reset(data_type);
        let [target, a, b] = [&left, &left, &right].map(|elements| buffers.add(elements, false, 0));
        operators(data_type).for_each(|op| buffers.reduce(target, &[a, b], count, op, 0));
        for divisor in [1, 3, 7, 256, 65_537, (1 << 24) + 1, u32::MAX] {
            buffers.reduce(target, &[a, b], count, ReduceOp::AVERAGE, divisor);
        }
        for factor in edges(data_type).into_iter().map(u64::to_le_bytes) {
            let target = target.address;
            let source = b.address;
            let count = values.len();
            buffers.check(DeviceOp::Scale { target, source, count, data_type, factor });
        }
    }
}

#[test]
fn every_narrow_float_is_copied_widened_and_rounded_alike() {
    let mut buffers = TestBuffers::new();
    for data_type in types().filter(|data_type| data_type.is_narrow_float()) {
        buffers.reset(data_type);
        let all = Vec::from_iter(0..1 << 16);
        let [source, narrow, wide] = [false, false, true].map(|wide| buffers.add(&all, wide, 0));
        for (target, divisor) in [(narrow, 0), (narrow, 1), (wide, 0), (wide, 3)] {
            buffers.reduce(target, &[source], all.len(), ReduceOp::SUM, divisor);
        }
        // With every upper half, these are ties, and the neighbours of ties, in each format.
        for lower in [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff] {
            buffers.reset(data_type);
            let source =
                buffers.add(&Vec::from_iter(all.iter().map(|upper| upper << 16 | lower)), true, 0);
            let target = buffers.add(&all, false, 0);
            buffers.reduce(target, &[source], all.len(), ReduceOp::SUM, 0);
        }
    }
}

#[test]
fn any_number_of_sources_is_combined_pairwise() {
    let mut buffers = TestBuffers::new();
    let random = &mut Random(1);
    for data_type in [DataType::F32, DataType::F64, DataType::BF16, DataType::I8] {
        for shift in [0, 8] {
            buffers.reset(data_type);
            let sources =
                Vec::from_iter((0..DEVICE_SOURCES).map(|_| buffers.random(40, false, 0, random)));
            let target = buffers.random(40, false, shift, random);
            for used in (1..=33).chain([63, 64, 65, 127, 129, 255, DEVICE_SOURCES]) {
                buffers.reduce(target, &sources[..used], 40, ReduceOp::SUM, 0);
            }
        }
    }
}

#[test]
fn operands_may_have_any_alignment_length_and_width() {
    let mut buffers = TestBuffers::new();
    let random = &mut Random(2);
    for data_type in types() {
        for (op, round) in operators(data_type).flat_map(|op| (0..12).map(move |round| (op, round)))
        {
            buffers.reset(data_type);
            let count = [random.below(4), random.below(70), random.below(700)][round % 3];
            let shared = (round % 2 == 0).then(|| random.below(4) * 4);
            let operand = |_| {
                let wide = round >= 6 && data_type.is_narrow_float() && random.below(2) == 0;
                buffers.random(count, wide, shared.unwrap_or_else(|| random.below(16)), random)
            };
            let operands = Vec::from_iter((0..2 + round % 7).map(operand));
            // Unless it is the first, the target is also a source.
            let target = operands[random.below(2) * random.below(operands.len())];
            let divisor = if op == ReduceOp::AVERAGE { operands.len() as u32 } else { 0 };
            buffers.reduce(target, &operands[1..], count, op, divisor);
        }
    }
}

#[test]
fn a_grid_covers_a_large_buffer() {
    let mut buffers = TestBuffers::new();
    let random = &mut Random(3);
    let count = 150_001;
    for shifts in [[8, 8, 8], [0, 8, 3]] {
        buffers.reset(DataType::F64);
        let [target, a, b] = shifts.map(|shift| buffers.random(count, false, shift, random));
        buffers.reduce(target, &[target, a, b], count, ReduceOp::SUM, 3);
        buffers.check(DeviceOp::Copy {
            target: target.address,
            source: b.address,
            bytes: 8 * count,
        });
    }
}

/// The mock driver, and compute-sanitizer, fault on a byte past the end of an allocation.
#[test]
fn a_copy_between_any_alignments_stays_inside_its_buffers() {
    let mut queue = TestQueue::new();
    let random = &mut Random(4);
    for size in [16, 17, 31, 32, 47, 100] {
        let bytes = random.bytes(size);
        let source = queue.upload(&bytes);
        let target = queue.upload(&bytes);
        let mut wanted = bytes.clone();
        for (from, to) in (0..256).map(|pair| (pair / 16, pair % 16)) {
            let length = size - from.max(to);
            let source = source.address() + from as u64;
            let at = target.address() + to as u64;
            queue.run(&[DeviceOp::Copy { target: at, source, bytes: length }]);
            wanted[to..][..length].copy_from_slice(&bytes[from..][..length]);
            assert_eq!(queue.read(target.address(), size), wanted, "from {from} to {to}");
        }
    }
}

#[test]
fn a_batch_with_an_impossible_operation_is_refused_whole() {
    let mut queue = TestQueue::new();
    let narrow = DeviceOperand { address: 16, wide: false };
    let wide = DeviceOperand { address: 16, wide: true };
    for (sources, data_type, op, why) in [
        (
            &[][..],
            DataType::F32,
            ReduceOp::SUM,
            "a GPU reduces 1 to 256 sources in one step, not 0",
        ),
        (
            &[narrow; DEVICE_SOURCES + 1],
            DataType::F32,
            ReduceOp::SUM,
            "a GPU reduces 1 to 256 sources in one step, not 257",
        ),
        (&[narrow], DataType::F16, ReduceOp::BIT_OR, "a GPU cannot apply \"or\" to f16"),
        (
            &[narrow],
            DataType::U8,
            ReduceOp::ORDERED,
            "a GPU cannot apply \"an ordered closure\" to u8",
        ),
        (
            &[narrow],
            DataType::OPAQUE,
            ReduceOp::SUM,
            "a GPU cannot compute with elements of plain data",
        ),
        (&[wide], DataType::I16, ReduceOp::SUM, "i16 has no wide form"),
    ] {
        let reduce = DeviceOp::Reduce {
            target: narrow,
            sources: sources.into(),
            count: 1,
            data_type,
            op,
            divisor: 0,
        };
        assert_eq!(
            queue.try_enqueue(queue.stream.handle(), &[queue.signal(0, 1), reduce]).unwrap_err(),
            why
        );
    }
    queue.finish();
    assert_eq!(queue.value(0), 0);
}
