//! A list of device operations that owns the lists inside them.

use oxccl_abi::{DataType, DeviceOp, DeviceOperand, DeviceTransfer, ReduceOp, Stamp};

use crate::flag::Flag;

/// A [`DeviceOp::Reduce`].
#[derive(Clone, Debug)]
pub(crate) struct ReduceArgs {
    pub(crate) target: DeviceOperand,
    pub(crate) sources: Vec<DeviceOperand>,
    pub(crate) count: usize,
    pub(crate) data_type: DataType,
    pub(crate) op: ReduceOp,
    pub(crate) divisor: u32,
}

enum BatchItem {
    Plain(DeviceOp<'static>),
    Reduce(ReduceArgs),
    Exchange(Vec<DeviceTransfer>),
}

#[derive(Default)]
pub(crate) struct Batch(Vec<BatchItem>);

/// A flag value that is the same in every call.
pub(crate) const fn fixed(value: u64) -> Stamp {
    Stamp { value, counted: false }
}

/// A flag value to which the device adds the number of the call.
pub(crate) const fn counted(value: u64) -> Stamp {
    Stamp { value, counted: true }
}

/// What a wait expects when any value will do.
pub(crate) const ANY: Stamp = fixed(0);

impl Batch {
    pub(crate) fn push(&mut self, op: DeviceOp<'static>) {
        self.0.push(BatchItem::Plain(op));
    }

    pub(crate) fn wait(&mut self, flag: Flag, expected: Stamp) {
        self.push(DeviceOp::Wait { flag: flag.device(), expected });
    }

    pub(crate) fn signal(&mut self, flag: Flag, stamp: Stamp) {
        self.push(DeviceOp::Signal { flag: flag.device(), stamp });
    }

    pub(crate) fn copy(&mut self, target: u64, source: u64, bytes: usize) {
        if bytes > 0 && target != source {
            self.push(DeviceOp::Copy { target, source, bytes });
        }
    }

    pub(crate) fn reduce(&mut self, reduction: ReduceArgs) {
        self.0.push(BatchItem::Reduce(reduction));
    }

    pub(crate) fn exchange(&mut self, transfers: Vec<DeviceTransfer>) {
        self.0.push(BatchItem::Exchange(transfers));
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    pub(crate) fn ops(&self) -> Vec<DeviceOp<'_>> {
        self.0.iter().map(BatchItem::op).collect()
    }
}

impl BatchItem {
    fn op(&self) -> DeviceOp<'_> {
        match *self {
            Self::Plain(op) => op,
            Self::Reduce(ReduceArgs { target, ref sources, count, data_type, op, divisor }) => {
                let sources = sources[..].into();
                DeviceOp::Reduce { target, sources, count, data_type, op, divisor }
            }
            Self::Exchange(ref transfers) => DeviceOp::Exchange { transfers: transfers[..].into() },
        }
    }
}
