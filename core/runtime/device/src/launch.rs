//! Puts calls on their streams.

use std::{ops::Range, sync::Arc};

use oxccl_abi::DeviceOp;
use oxccl_os::lock;

use crate::{
    asked,
    batch::{ANY, Batch, counted, fixed},
    estate::Estate,
    flag::CALL,
    graveyard,
    ledger::Record,
};

/// The operations that the busiest rank of a group enqueues before the next has its turn. A driver
/// holds only so many launches, and then waits for the device, which may be waiting for that rank.
const SLICE: usize = 128;

/// Which of its `len` operations a rank enqueues in one of several `turns`. Ranks keep pace, but
/// each a slice ahead: another may need all of a short batch before it can start on a long one.
pub(crate) fn share(len: usize, turn: usize, turns: usize) -> Range<usize> {
    let before = |turn: usize| if turn == 0 { 0 } else { len.min(len * turn / turns + SLICE) };
    before(turn)..before(turn + 1)
}

/// Calls of one rank that are ready to be enqueued.
pub struct Draft<'a> {
    pub(crate) estate: &'a Estate,
    /// Has the rank's engine polled.
    pub(crate) wake: &'a (dyn Fn() + Send + Sync),
    /// The first gets the work, and the others are ordered around it.
    pub(crate) on: Vec<usize>,
    /// What their graph holds, if they are being captured.
    pub(crate) keepsake: Option<Arc<u8>>,
    pub(crate) calls: Vec<(Arc<Record>, Batch)>,
}

impl Draft<'_> {
    /// Whether the calls go into a graph.
    pub fn is_captured(&self) -> bool {
        self.keepsake.is_some()
    }

    /// Enters the calls in the ledger, and adds the operations by which the device reports them.
    fn enter(&mut self) -> Batch {
        let estate = self.estate;
        let (mut whole, dials) = (Batch::default(), estate.dials);
        let mut books = lock(&estate.books);
        for (record, batch) in self.calls.drain(..) {
            let number = counted(books.ledger.enter(record.clone(), self.keepsake.as_ref()));
            if record.identity.is_some() {
                whole.push(DeviceOp::Advance { by: CALL });
                whole.signal(dials.current, number);
            }
            if !record.errands.is_empty() {
                whole.wait(dials.heard, ANY);
                whole.signal(dials.bell, number);
            }
            whole.append(batch);
        }
        if self.keepsake.is_none() {
            whole.signal(dials.done, fixed(books.ledger.entered()));
        }
        whole
    }
}

/// Enqueues the drafts of different ranks of one communicator, without waiting for any device.
/// After an error, which comes with the position of its draft, the communicator must be aborted.
///
/// # Safety
/// The streams and buffers of the calls must stay valid until the work is done, and in a graph for
/// as long as it is launched. Drafts must be in an order that all threads keep to.
pub unsafe fn launch(mut drafts: Vec<Draft<'_>>) -> Result<(), (usize, String)> {
    let _quiet = graveyard::forbid();

    let mut queues: Vec<_> = drafts.iter().map(|draft| lock(&draft.estate.queue)).collect();
    // A release waits for the queue under this lock. A call that came after it would be held anew.
    if let Some(index) = drafts.iter().position(|draft| draft.estate.is_aborted()) {
        return Err((index, "the communicator has ended".into()));
    }
    let batches: Vec<Batch> = drafts.iter_mut().map(Draft::enter).collect();
    drafts.iter().for_each(|draft| (draft.wake)());
    let batches: Vec<Vec<DeviceOp<'_>>> = batches.iter().map(Batch::ops).collect();

    let mut enqueue = |index: usize, stream: usize, ops: &[DeviceOp<'_>]| {
        // SAFETY: the caller's promise. The other addresses are the estate's, which is not freed
        // while the ledger has the calls.
        let outcome = unsafe { queues[index].enqueue(stream, ops.into()) };
        asked("enqueue a call", outcome).map_err(|why| (index, why))
    };
    let longest = batches.iter().map(Vec::len).max().unwrap_or(0);
    let slices = if drafts.len() > 1 { longest.div_ceil(SLICE) } else { 1 };
    // A queue runs its batches in order, so one that does nothing orders its stream too.
    let nothing = [DeviceOp::Advance { by: 0 }];
    for slice in 0..slices {
        for (index, (draft, ops)) in drafts.iter().zip(&batches).enumerate() {
            let Some((&main, others)) = draft.on.split_first() else { continue };
            let [before, after] =
                [0, slices - 1].map(|end| if slice == end { others } else { &[] });
            before.iter().try_for_each(|&stream| enqueue(index, stream, &nothing))?;
            let ops = &ops[share(ops.len(), slice, slices)];
            if !ops.is_empty() {
                enqueue(index, main, ops)?;
            }
            after.iter().try_for_each(|&stream| enqueue(index, stream, &nothing))?;
        }
    }
    Ok(())
}
