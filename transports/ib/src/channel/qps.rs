//! Tracks the depth of each queue pair's send queue, although most work requests are unsignalled.

use oxccl_sdk::Result;

use crate::queues::{Opcode, QpLimits, Queues, Sge, WorkRequest};

/// At least this many work requests per queue depth are signalled.
const SIGNALS_IN_DEPTH: u64 = 4;

/// Identifies a work request on a queue pair. When it is done, so are all earlier requests there.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkId {
    qp: usize,
    count: u64,
}

/// What a completion is for, encoded in the work request's id.
#[derive(Clone, Copy, Debug)]
pub(super) enum CompletionId {
    WorkRequest(WorkId),
    Slot(usize),
    /// The receive for the immediate data that ends a stripe, on a queue pair other than the first.
    Stripe {
        qp: usize,
    },
}

impl From<CompletionId> for u64 {
    fn from(id: CompletionId) -> Self {
        match id {
            CompletionId::WorkRequest(WorkId { qp, count }) => count << 10 | (qp as u64) << 2,
            CompletionId::Slot(slot) => (slot as u64) << 2 | 1,
            CompletionId::Stripe { qp } => (qp as u64) << 2 | 2,
        }
    }
}

impl From<u64> for CompletionId {
    fn from(id: u64) -> Self {
        let index = usize::from((id >> 2) as u8);
        match id & 3 {
            0 => Self::WorkRequest(WorkId { qp: index, count: id >> 10 }),
            1 => Self::Slot(index),
            _ => Self::Stripe { qp: index },
        }
    }
}

#[derive(Clone, Copy, Default)]
struct QpCounts {
    posted: u64,
    signalled: u64,
    done: u64,
}

pub(super) struct QpSet<Q> {
    pub(super) queues: Q,
    pub(super) limits: QpLimits,
    counts: Vec<QpCounts>,
}

impl<Q: Queues> QpSet<Q> {
    pub(super) fn new(queues: Q) -> Self {
        let limits = queues.limits();
        Self { queues, limits, counts: vec![QpCounts::default(); limits.qps] }
    }

    /// The queue pair that is connected to this adapter itself, created on first use.
    pub(super) fn loopback(&mut self) -> Result<usize> {
        if self.counts.len() == self.limits.qps {
            self.queues.add_loopback()?;
            self.counts.push(QpCounts::default());
        }
        Ok(self.limits.qps)
    }

    pub(super) fn has_room(&self, qp: usize) -> bool {
        self.counts[qp].posted - self.counts[qp].done < self.limits.depth
    }

    /// Posts a work request on a queue pair that has room. Its id is guaranteed to become done only
    /// if it is `awaited`.
    ///
    /// # Safety
    /// As for [`Queues::post`].
    pub(super) unsafe fn post(
        &mut self,
        qp: usize,
        opcode: Opcode,
        local: Sge,
        awaited: bool,
    ) -> Result<WorkId> {
        let counts = &mut self.counts[qp];
        counts.posted += 1;
        let work_id = WorkId { qp, count: counts.posted };
        let signals =
            awaited || counts.posted - counts.signalled >= self.limits.depth / SIGNALS_IN_DEPTH;
        if signals {
            counts.signalled = counts.posted;
        }
        let work =
            WorkRequest { id: CompletionId::WorkRequest(work_id).into(), opcode, local, signals };
        // SAFETY: the caller guarantees what `Queues::post` requires.
        unsafe { self.queues.post(qp, work) }.map(|()| work_id)
    }

    pub(super) fn complete(&mut self, work_id: WorkId) {
        self.counts[work_id.qp].done = work_id.count;
    }

    pub(super) fn is_done(&self, work_id: WorkId) -> bool {
        self.counts[work_id.qp].done >= work_id.count
    }
}
