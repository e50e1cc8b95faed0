//! Packs a batch's operations into as few kernel launches as will preserve their order. Calls use
//! batches only where processes share a GPU, since a kernel plan cannot give the GPU up as it
//! waits.
//!
//! A single block runs its steps in order, so flags and small data steps share a one-block launch,
//! and a wait occupies little of the GPU. A large data step gets a grid of blocks, none of which
//! waits. Only a large exchange has several blocks that wait.

use oxccl_gpu_kernels::layout::{self as code, BATCH_WORDS, Batch, MAX_FLAGS, THREADS};
use oxccl_sdk::{DEVICE_SLOTS, DeviceOp, DeviceTransfer, Result};

use crate::steps::{self, DataStep, WORD};

/// The most bytes that one block moves in about the time of two extra launches.
const SMALL_BYTES: u64 = 32 << 10;
/// Blocks per multiprocessor in a grid. Several waves reduce the idle time in the last wave.
const WAVES: u32 = 16;

/// What goes on a stream.
pub(crate) enum StreamWork<'a> {
    Launch {
        blocks: u32,
        batch: &'a Batch,
    },
    /// A wait by the driver until the flag is raised. Unlike a kernel, it gives up the GPU.
    DriverWait {
        flag: u64,
    },
}

pub(crate) struct Packer {
    pub(crate) queue: u64,
    pub(crate) status: u64,
    pub(crate) hold: u64,
    pub(crate) multiprocessors: u32,
    /// The most blocks of a launch that waits.
    pub(crate) waiting_blocks: u32,
    pub(crate) yields: bool,
}

/// The launch that is being filled.
struct LaunchBuilder<F> {
    batch: Batch,
    blocks: u32,
    submit: F,
}

impl Packer {
    /// Calls `submit` with the work that performs `ops`. If any operation is invalid, submits
    /// nothing.
    pub(crate) fn pack(
        &self,
        ops: &[DeviceOp<'_>],
        submit: impl FnMut(StreamWork<'_>) -> Result<()>,
    ) -> Result<()> {
        ops.iter().try_for_each(steps::validate)?;
        let Self { queue, status, hold, .. } = *self;
        let batch = Batch { queue, status, hold, length: 0, words: [0; BATCH_WORDS] };
        let mut launch = LaunchBuilder { batch, blocks: 1, submit };
        // `first` is the first operation in the current launch, while that launch has several
        // blocks.
        let mut at = 0;
        let mut first = 0;
        while let Some(op) = ops.get(at) {
            if let Some(data) = DataStep::of(op)? {
                // A data step can join a one-block launch, which runs in order, or a grid whose
                // steps it does not conflict with.
                let blocks = self.data_blocks(data.bytes());
                let joins = launch.blocks > 1 && independent(&data, &ops[first..at]);
                let blocks = if joins { blocks.max(launch.blocks) } else { blocks };
                let ordered = launch.blocks == 1 && blocks == 1;
                if launch.prepare(joins || ordered, data.words(), blocks)? {
                    first = at;
                }
                data.write(&mut launch.batch);
            } else if let Some((action, ..)) = steps::flag(op) {
                // Consecutive signals, or waits, become one step. On a shared GPU, mark the flags
                // and let the driver wait first, so that the kernel finds them raised.
                let flags = mergeable_flag_ops(&ops[at..], action);
                if self.yields && action == code::WAIT {
                    launch.flags(code::ANNOUNCE, flags)?;
                    launch.flush()?;
                    let mut waits = flags.iter().filter_map(steps::flag);
                    waits.try_for_each(|(_, flag, _)| {
                        (launch.submit)(StreamWork::DriverWait { flag })
                    })?;
                }
                launch.flags(action, flags)?;
                at += flags.len() - 1;
            } else if let DeviceOp::Advance { by } = *op {
                launch.prepare(launch.blocks == 1, steps::ADVANCE_WORDS, 1)?;
                steps::write_advance(&mut launch.batch, by);
            } else if let DeviceOp::Exchange { transfers } = op {
                launch.exchange(transfers, self.exchange_blocks(transfers))?;
            }
            at += 1;
        }
        launch.flush()
    }

    fn data_blocks(&self, bytes: u64) -> u32 {
        let most = u64::from(self.multiprocessors.max(1) * WAVES);
        if bytes <= SMALL_BYTES {
            1
        } else {
            bytes.div_ceil(WORD * u64::from(THREADS)).min(most) as u32
        }
    }

    fn exchange_blocks(&self, transfers: &[DeviceTransfer]) -> u32 {
        let bytes =
            transfers.iter().fold(0, |sum: u64, transfer| sum.saturating_add(transfer.bytes));
        let slots = (transfers.len() * DEVICE_SLOTS) as u32;
        if bytes <= SMALL_BYTES { 1 } else { self.waiting_blocks.min(slots) }
    }
}

/// Whether blocks may run `data` and the data steps of `others` in any order.
fn independent(data: &DataStep<'_>, others: &[DeviceOp<'_>]) -> bool {
    let mut others = others.iter().filter_map(|op| DataStep::of(op).ok().flatten());
    others.all(|other| !data.conflicts_with(&other) && !other.conflicts_with(data))
}

/// The longest prefix of `ops` that can be one step: all have `action`, and their flags differ.
fn mergeable_flag_ops<'a, 'b>(ops: &'a [DeviceOp<'b>], action: u8) -> &'a [DeviceOp<'b>] {
    let flag = |op| steps::flag(op).filter(|found| found.0 == action).map(|found| found.1);
    let fits = |&at: &usize| {
        let this = flag(&ops[at]);
        this.is_some() && ops[..at].iter().all(|op| flag(op) != this)
    };
    &ops[..(0..ops.len().min(MAX_FLAGS)).take_while(fits).count()]
}

impl<F: FnMut(StreamWork<'_>) -> Result<()>> LaunchBuilder<F> {
    /// Makes room for a step: in this launch if it `may_join` and fits, and otherwise in a new one.
    /// Returns whether the step is the first of its launch.
    fn prepare(&mut self, may_join: bool, words: usize, blocks: u32) -> Result<bool> {
        let fits = self.batch.length as usize + words <= BATCH_WORDS;
        if !(may_join && fits) {
            self.flush()?;
        }
        self.blocks = blocks;
        Ok(self.batch.length == 0)
    }

    fn flags(&mut self, action: u8, ops: &[DeviceOp<'_>]) -> Result<()> {
        self.prepare(self.blocks == 1, steps::flag_words(ops), 1)?;
        steps::write_flags(&mut self.batch, action, ops);
        Ok(())
    }

    fn exchange(&mut self, transfers: &[DeviceTransfer], blocks: u32) -> Result<()> {
        let ordered = self.blocks == 1 && blocks == 1;
        self.prepare(ordered, steps::exchange_words(transfers), blocks)?;
        steps::write_exchange(&mut self.batch, transfers);
        if blocks > 1 { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.batch.length > 0 {
            (self.submit)(StreamWork::Launch { blocks: self.blocks, batch: &self.batch })?;
        }
        self.batch.length = 0;
        self.blocks = 1;
        Ok(())
    }
}
