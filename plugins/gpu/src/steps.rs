//! Encodes an operation as a step: a run of words in a [`Batch`].

use std::ops::Range;

use oxccl_gpu_kernels::layout::{self as code, Batch, Kernel};
use oxccl_sdk::{
    DEVICE_SLOTS, DEVICE_TRANSFERS, DataType, DeviceFlag, DeviceOp, DeviceOperand, DeviceTransfer,
    Error, HOLD_RELEASE, HOLD_TRAP, ReduceOp, Result, Stamp,
};

const MAX_SOURCES: usize = 1 << code::DEPTH;
/// Words of a data step before its sources.
const DATA_WORDS: usize = 4;
/// Bytes that a thread loads at once.
pub(crate) const WORD: u64 = 16;

const _: () = {
    assert!(code::SLOTS as usize == DEVICE_SLOTS && size_of::<DeviceFlag>() == 16);
    assert!(DEVICE_TRANSFERS * DEVICE_SLOTS <= code::THREADS as usize);
    assert!(DEVICE_TRANSFERS * code::TRANSFER_WORDS < code::BATCH_WORDS);
    assert!(code::HOLD_RELEASE == HOLD_RELEASE && code::HOLD_TRAP == HOLD_TRAP);
    assert!(DATA_WORDS + MAX_SOURCES <= code::BATCH_WORDS);
};

/// The first word of a step, which `source/batch.cuh` decodes.
fn header(action: u8, op: u8, traits: u16, items: usize, words: usize) -> u64 {
    let low = u64::from(action) | u64::from(op) << 8 | u64::from(traits) << 16;
    low | (items as u64) << 32 | (words as u64) << 48
}

fn append(batch: &mut Batch, words: impl IntoIterator<Item = u64>) {
    for word in words {
        batch.words[batch.length as usize] = word;
        batch.length += 1;
    }
}

/// A copy, a reduction or a scaling.
pub(crate) struct DataStep<'a> {
    action: u8,
    op: u8,
    traits: u16,
    /// `None` for a copy, which any kernel can do.
    pub(crate) kernel: Option<Kernel>,
    element: u64,
    count: u64,
    argument: u64,
    target: DeviceOperand,
    sources: Sources<'a>,
}

enum Sources<'a> {
    One([DeviceOperand; 1]),
    Many(&'a [DeviceOperand]),
}

impl<'a> DataStep<'a> {
    /// The step for `op`, if `op` is a copy, a reduction or a scaling.
    pub(crate) fn of(op: &'a DeviceOp<'_>) -> Result<Option<Self>> {
        let narrow = |address| DeviceOperand { address, wide: false };
        let unary = |action, target, source, count, argument| Self {
            action,
            op: code::SUM,
            traits: 0,
            kernel: None,
            element: 1,
            count: count as u64,
            argument,
            target: narrow(target),
            sources: Sources::One([narrow(source)]),
        };
        Ok(Some(match *op {
            DeviceOp::Copy { target, source, bytes } => unary(code::COPY, target, source, bytes, 0),
            DeviceOp::Scale { target, source, count, data_type, factor } => {
                unary(code::SCALE, target, source, count, u64::from_le_bytes(factor))
                    .typed(data_type)?
            }
            DeviceOp::Reduce { target, ref sources, count, data_type, op, divisor } => {
                if !(1..=MAX_SOURCES).contains(&sources.len()) {
                    return Err(Error::new(format!(
                        "a GPU reduces 1 to {MAX_SOURCES} sources in one step, not {}",
                        sources.len()
                    )));
                }
                let copied = matches!(**sources, [only] if !only.wide) && divisor == 0;
                let reduction = Self {
                    op: operator(op, data_type)?,
                    traits: if copied { code::COPIED } else { 0 },
                    target,
                    sources: Sources::Many(sources),
                    ..unary(code::REDUCE, 0, 0, count, divisor.into())
                };
                reduction.typed(data_type)?
            }
            _ => return Ok(None),
        }))
    }

    fn typed(mut self, data_type: DataType) -> Result<Self> {
        let (Some(kernel), Some(size)) = (kernel(data_type), data_type.size()) else {
            return Err(Error::new(format!("a GPU cannot compute with elements of {data_type}")));
        };
        if !data_type.is_narrow_float() && self.operands().any(|operand| operand.wide) {
            return Err(Error::new(format!("{data_type} has no wide form")));
        }
        self.kernel = Some(kernel);
        self.element = size as u64;
        if matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64) {
            self.traits |= code::SIGNED;
        }
        let shift = self.target.address % WORD;
        let alike = |operand: DeviceOperand| !operand.wide && operand.address % WORD == shift;
        if shift.is_multiple_of(self.element) && self.operands().all(alike) {
            self.traits |= code::UNIFORM;
        }
        Ok(self)
    }

    fn sources(&self) -> &[DeviceOperand] {
        match &self.sources {
            Sources::One(source) => source,
            Sources::Many(sources) => sources,
        }
    }

    fn operands(&self) -> impl Iterator<Item = DeviceOperand> {
        self.sources().iter().copied().chain([self.target])
    }

    fn range(&self, DeviceOperand { address, wide }: DeviceOperand) -> Range<u64> {
        let size = self.count.saturating_mul(if wide { 4 } else { self.element });
        address..address.saturating_add(size)
    }

    /// The bytes of one narrow operand.
    pub(crate) fn bytes(&self) -> u64 {
        self.count.saturating_mul(self.element)
    }

    /// Whether this step writes what `other` reads or writes.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let written = self.range(self.target);
        let mut ranges = other.operands().map(|operand| other.range(operand));
        ranges.any(|range| range.start < written.end && written.start < range.end)
    }

    pub(crate) fn words(&self) -> usize {
        DATA_WORDS + self.sources().len()
    }

    pub(crate) fn write(&self, batch: &mut Batch) {
        let mark =
            |operand: DeviceOperand| operand.address | if operand.wide { code::WIDE } else { 0 };
        let header = header(self.action, self.op, self.traits, self.sources().len(), self.words());
        append(batch, [header, mark(self.target), self.count, self.argument]);
        append(batch, self.sources().iter().copied().map(mark));
    }
}

fn kernel(data_type: DataType) -> Option<Kernel> {
    Some(match data_type {
        DataType::I8 | DataType::U8 => Kernel::Int8,
        DataType::I16 | DataType::U16 => Kernel::Int16,
        DataType::I32 | DataType::U32 => Kernel::Int32,
        DataType::I64 | DataType::U64 => Kernel::Int64,
        DataType::F16 => Kernel::F16,
        DataType::BF16 => Kernel::Bf16,
        DataType::F32 => Kernel::F32,
        DataType::F64 => Kernel::F64,
        DataType::F8E4M3 => Kernel::E4m3,
        DataType::F8E5M2 => Kernel::E5m2,
        _ => return None,
    })
}

fn operator(op: ReduceOp, data_type: DataType) -> Result<u8> {
    let float = data_type.is_narrow_float() || matches!(data_type, DataType::F32 | DataType::F64);
    Ok(match op {
        ReduceOp::SUM | ReduceOp::AVERAGE | ReduceOp::SCALED_SUM => code::SUM,
        ReduceOp::PRODUCT => code::PRODUCT,
        ReduceOp::MAX => code::MAX,
        ReduceOp::MIN => code::MIN,
        ReduceOp::BIT_AND if !float => code::AND,
        ReduceOp::BIT_OR if !float => code::OR,
        ReduceOp::BIT_XOR if !float => code::XOR,
        _ => return Err(Error::new(format!("a GPU cannot apply \"{op}\" to {data_type}"))),
    })
}

/// Words in the step that advances the counter.
pub(crate) const ADVANCE_WORDS: usize = 2;

pub(crate) fn write_advance(batch: &mut Batch, by: u64) {
    append(batch, [header(code::ADVANCE, 0, 0, 0, ADVANCE_WORDS), by]);
}

/// The action, flag and stamp of a signal or a wait.
pub(crate) fn flag(op: &DeviceOp<'_>) -> Option<(u8, u64, Stamp)> {
    match *op {
        DeviceOp::Signal { flag, stamp } => Some((code::SIGNAL, flag, stamp)),
        DeviceOp::Wait { flag, expected } => Some((code::WAIT, flag, expected)),
        _ => None,
    }
}

pub(crate) fn flag_words(ops: &[DeviceOp<'_>]) -> usize {
    1 + 2 * ops.len()
}

/// Writes one step for the flags of `ops`, which are all signals or all waits.
pub(crate) fn write_flags(batch: &mut Batch, action: u8, ops: &[DeviceOp<'_>]) {
    append(batch, [header(action, 0, 0, ops.len(), flag_words(ops))]);
    for (_, flag, Stamp { value, counted }) in ops.iter().filter_map(flag) {
        append(batch, [flag | if counted { code::COUNTED } else { 0 }, value]);
    }
}

pub(crate) fn exchange_words(transfers: &[DeviceTransfer]) -> usize {
    1 + code::TRANSFER_WORDS * transfers.len()
}

/// Writes an exchange. Transfers that wait on the same flags are made adjacent, in their order.
pub(crate) fn write_exchange(batch: &mut Batch, transfers: &[DeviceTransfer]) {
    let flags = |t: &DeviceTransfer| if t.sends { (t.free, t.full) } else { (t.full, t.free) };
    let mut order: [usize; DEVICE_TRANSFERS] = std::array::from_fn(|index| index);
    let order = &mut order[..transfers.len()];
    order.sort_unstable_by_key(|&index| (flags(&transfers[index]).0, index));
    append(batch, [header(code::EXCHANGE, 0, 0, transfers.len(), exchange_words(transfers))]);
    for t in order.iter().map(|&index| &transfers[index]) {
        let (wait_flags, signal_flags) = flags(t);
        let first = usize::from(t.first) % DEVICE_SLOTS;
        let details = u64::from(t.slot_bytes) | (first as u64) << 32 | u64::from(t.sends) << 40;
        append(batch, [t.buffer, t.bytes, t.slots, wait_flags, signal_flags, t.stamp, details]);
    }
}

/// Refuses an operation that no kernel can do.
pub(crate) fn validate(op: &DeviceOp<'_>) -> Result<()> {
    let aligned = |flag: u64| match flag % size_of::<DeviceFlag>() as u64 {
        0 => Ok(()),
        _ => Err(Error::new(format!("the flag at {flag:#x} is not aligned to 16 bytes"))),
    };
    match op {
        DeviceOp::Signal { flag, .. } | DeviceOp::Wait { flag, .. } => aligned(*flag),
        DeviceOp::Exchange { transfers } if transfers.len() > DEVICE_TRANSFERS => {
            let count = transfers.len();
            Err(Error::new(format!(
                "an exchange has at most {DEVICE_TRANSFERS} transfers, not {count}"
            )))
        }
        DeviceOp::Exchange { transfers } => transfers.iter().try_for_each(|transfer| {
            if transfer.slot_bytes == 0 {
                return Err(Error::new("a transfer's slots are empty"));
            }
            aligned(transfer.full).and(aligned(transfer.free))
        }),
        _ => DataStep::of(op).map(drop),
    }
}
