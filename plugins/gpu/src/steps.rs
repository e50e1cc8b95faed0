//! Encodes an operation as a step: a run of words in a [`Batch`].

use std::ops::Range;

use oxccl_gpu_kernels::layout::{self as code, Batch, Element};
use oxccl_sdk::{
    DEVICE_SLOTS, DEVICE_TRANSFERS, DataType, DeviceFlag, DeviceOp, DeviceOperand, DeviceTransfer,
    Error, HOLD_RELEASE, HOLD_TRAP, Result, Stamp,
};

use crate::arithmetic::{ElementType, operator, trait_if};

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
fn header(action: u8, op: u8, [traits, element]: [u8; 2], items: usize, words: usize) -> u64 {
    let low = u64::from(u32::from_le_bytes([action, op, traits, element]));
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
    traits: u8,
    element: Element,
    element_bytes: u64,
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
            element: Element::Int8,
            element_bytes: 1,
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
                    traits: trait_if(copied, code::COPIED),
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
        let element_type = ElementType::of(data_type)?;
        self.operands().try_for_each(|operand| element_type.check_width(operand.wide))?;
        self.element = element_type.element;
        self.element_bytes = element_type.bytes;
        self.traits |= element_type.traits;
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
        let size = self.count.saturating_mul(if wide { 4 } else { self.element_bytes });
        address..address.saturating_add(size)
    }

    /// The bytes of one narrow operand.
    pub(crate) fn bytes(&self) -> u64 {
        self.count.saturating_mul(self.element_bytes)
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
        let details = [self.traits, self.element as u8];
        let header = header(self.action, self.op, details, self.sources().len(), self.words());
        append(batch, [header, mark(self.target), self.bytes(), self.argument]);
        append(batch, self.sources().iter().copied().map(mark));
    }
}

/// Words in the step that advances the counter.
pub(crate) const ADVANCE_WORDS: usize = 2;

pub(crate) fn write_advance(batch: &mut Batch, by: u64) {
    append(batch, [header(code::ADVANCE, 0, [0; 2], 0, ADVANCE_WORDS), by]);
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
    append(batch, [header(action, 0, [0; 2], ops.len(), flag_words(ops))]);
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
    append(batch, [header(code::EXCHANGE, 0, [0; 2], transfers.len(), exchange_words(transfers))]);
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
