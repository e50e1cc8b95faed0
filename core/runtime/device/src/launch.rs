//! Puts calls on their streams.

use std::{ops::Range, sync::Arc};

use oxccl_abi::DeviceOp;
use oxccl_os::lock;

use crate::{
    batch::{ANY, Batch, counted, fixed},
    call_table::CallRecord,
    deferred_free,
    flag::CALL_INCREMENT,
    resources::DeviceResources,
    with_context,
};

/// The operations that the busiest rank of a group enqueues before the next rank has its turn. A
/// driver queues only so many launches and then waits for the device, which may be waiting for that
/// next rank.
const OPS_PER_TURN: usize = 128;

/// Which of its `len` operations a rank enqueues in one of several `turns`. Ranks keep pace with
/// each other, but each is one turn ahead: another rank may need all of a short batch before it can
/// start on a long one.
pub(crate) fn turn_range(len: usize, turn: usize, turns: usize) -> Range<usize> {
    let before =
        |turn: usize| if turn == 0 { 0 } else { len.min(len * turn / turns + OPS_PER_TURN) };
    before(turn)..before(turn + 1)
}

/// Calls of one rank that are ready to be enqueued.
pub struct PreparedLaunch<'a> {
    pub(crate) resources: &'a DeviceResources,
    /// Gets the rank's engine polled.
    pub(crate) wake: &'a (dyn Fn() + Send + Sync),
    /// The first stream gets the work, and the others are ordered around it.
    pub(crate) streams: Vec<usize>,
    /// What their graph holds, if they are being captured.
    pub(crate) keepsake: Option<Arc<u8>>,
    pub(crate) calls: Vec<(Arc<CallRecord>, Batch)>,
}

impl PreparedLaunch<'_> {
    /// Whether the calls go into a graph.
    pub fn is_captured(&self) -> bool {
        self.keepsake.is_some()
    }

    /// Adds the calls to the call table, and adds the operations by which the device reports them.
    fn record_calls(&mut self) -> Batch {
        let resources = self.resources;
        let mut whole = Batch::default();
        let status = resources.status;
        let mut tables = lock(&resources.tables);
        for (record, batch) in self.calls.drain(..) {
            let number = counted(tables.call_table.insert(record.clone(), self.keepsake.as_ref()));
            if record.description.is_some() {
                whole.push(DeviceOp::Advance { by: CALL_INCREMENT });
                whole.signal(status.current, number);
            }
            if !record.proxy_work.is_empty() {
                whole.wait(status.proxy_ready, ANY);
                whole.signal(status.proxy_request, number);
            }
            whole.append(batch);
        }
        if self.keepsake.is_none() {
            whole.signal(status.done, fixed(tables.call_table.eager_count()));
        }
        whole
    }
}

/// Enqueues the prepared calls of different ranks of one communicator, without waiting for any
/// device. After an error, which comes with the position of its rank in `launches`, the
/// communicator must be aborted.
///
/// # Safety
/// The streams and buffers of the calls must stay valid until the work is done, and in a graph
/// for as long as it is launched. All threads must give the ranks in the same order.
pub unsafe fn launch(mut launches: Vec<PreparedLaunch<'_>>) -> Result<(), (usize, String)> {
    let _no_frees = deferred_free::block_frees();

    let mut queues: Vec<_> =
        launches.iter().map(|prepare| lock(&prepare.resources.queue)).collect();
    // A release waits for the queue under this lock. A call that came after the release would be
    // held again.
    if let Some(index) = launches.iter().position(|prepare| prepare.resources.is_aborted()) {
        return Err((index, "the communicator has ended".into()));
    }
    let batches: Vec<Batch> = launches.iter_mut().map(PreparedLaunch::record_calls).collect();
    launches.iter().for_each(|prepare| (prepare.wake)());
    let batches: Vec<Vec<DeviceOp<'_>>> = batches.iter().map(Batch::ops).collect();

    let mut enqueue = |index: usize, stream: usize, ops: &[DeviceOp<'_>]| {
        // SAFETY: the caller keeps the streams and buffers valid. The other addresses belong to the
        // resources, which are not freed while the call table has the calls.
        let outcome = unsafe { queues[index].enqueue(stream, ops.into()) };
        with_context("enqueue a call", outcome).map_err(|why| (index, why))
    };
    let longest = batches.iter().map(Vec::len).max().unwrap_or(0);
    let slices = if launches.len() > 1 { longest.div_ceil(OPS_PER_TURN) } else { 1 };
    // A queue runs its batches in order, so a batch that does nothing still orders its stream.
    let nothing = [DeviceOp::Advance { by: 0 }];
    for slice in 0..slices {
        for (index, (prepare, ops)) in launches.iter().zip(&batches).enumerate() {
            let Some((&main, others)) = prepare.streams.split_first() else { continue };
            let [before, after] =
                [0, slices - 1].map(|end| if slice == end { others } else { &[] });
            before.iter().try_for_each(|&stream| enqueue(index, stream, &nothing))?;
            let ops = &ops[turn_range(ops.len(), slice, slices)];
            if !ops.is_empty() {
                enqueue(index, main, ops)?;
            }
            after.iter().try_for_each(|&stream| enqueue(index, stream, &nothing))?;
        }
    }
    Ok(())
}
