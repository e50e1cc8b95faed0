//! Puts calls on their streams.

use std::{ops::Range, sync::Arc};

use oxccl_abi::{DeviceOp, DeviceQueueBox, KernelPlan, KernelReport, Outcome};
use oxccl_os::lock;

use crate::{
    batch::{ANY, Batch, counted, fixed},
    call_table::TableEntry,
    deferred_free,
    flag::{CALL_INCREMENT, Flag},
    kernel_plan::{KernelCall, Reports},
    resources::DeviceResources,
    with_context,
};

/// The operations or kernel plans that the busiest rank of a group enqueues before the next rank
/// has its turn. A driver queues only so many launches and then waits for the device, which may be
/// waiting for that next rank.
const OPS_PER_TURN: usize = 128;

/// Which of its `len` operations a rank enqueues in one of several `turns`. Ranks keep pace with
/// each other, but each is one turn ahead: another rank may need all of a short batch before it can
/// start on a long one.
pub(crate) fn turn_range(len: usize, turn: usize, turns: usize) -> Range<usize> {
    let before =
        |turn: usize| if turn == 0 { 0 } else { len.min(len * turn / turns + OPS_PER_TURN) };
    before(turn)..before(turn + 1)
}

/// A call, in the form that its rank's queue runs.
#[allow(clippy::large_enum_variant, reason = "the large variant is the usual one")]
pub(crate) enum LoweredCall {
    KernelPlan(KernelCall),
    Batch(Batch),
}

/// All that a rank enqueues for a group.
enum Work<'a> {
    KernelPlans(Vec<KernelPlan<'a>>),
    Ops(Vec<DeviceOp<'a>>),
}

impl Work<'_> {
    fn len(&self) -> usize {
        match self {
            Self::KernelPlans(kernel_plans) => kernel_plans.len(),
            Self::Ops(ops) => ops.len(),
        }
    }

    /// Enqueues a part of the work. A queue runs its work in order, so even an empty part orders
    /// `stream` after the earlier work and before the later.
    ///
    /// # Safety
    /// As for [`launch`].
    unsafe fn enqueue(
        &self,
        queue: &mut DeviceQueueBox,
        stream: usize,
        part: Range<usize>,
    ) -> Outcome<()> {
        const NOTHING: &[DeviceOp<'static>] = &[DeviceOp::Advance { by: 0 }];
        // SAFETY: the caller keeps the streams and buffers valid. The other addresses belong to the
        // resources, which are not freed while the call table has the calls.
        unsafe {
            match self {
                Self::KernelPlans(kernel_plans) => queue.run(stream, kernel_plans[part].into()),
                Self::Ops(_) if part.is_empty() => queue.enqueue(stream, NOTHING.into()),
                Self::Ops(ops) => queue.enqueue(stream, ops[part].into()),
            }
        }
    }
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
    pub(crate) calls: Vec<(TableEntry, LoweredCall)>,
}

impl PreparedLaunch<'_> {
    /// Whether the calls go into a graph.
    pub fn is_captured(&self) -> bool {
        self.keepsake.is_some()
    }

    /// Adds the calls to the call table, and makes the device report them. The queue runs either
    /// the kernel plans or the batch, and the other is empty.
    fn record_calls(&mut self) -> (Vec<KernelCall>, Batch) {
        let status = self.resources.status;
        let mut kernel_plans = Vec::new();
        let mut whole = Batch::default();
        let call_table = &mut lock(&self.resources.tables).call_table;
        let is_eager = self.keepsake.is_none();
        for (entry, call) in self.calls.drain(..) {
            let is_collective = entry.record.description.is_some();
            let is_proxied = !entry.record.proxy_work.is_empty();
            let number = call_table.insert(entry, self.keepsake.as_ref());
            match call {
                LoweredCall::KernelPlan(mut kernel_plan) => {
                    let report = |is_due: bool, flag: Flag, value| KernelReport {
                        address: if is_due { flag.device() } else { 0 },
                        value,
                    };
                    let started = report(is_collective, status.current, number);
                    let ended = report(is_eager, status.done, call_table.eager_count());
                    kernel_plan.set_number(number, Reports { started, ended });
                    kernel_plans.push(kernel_plan);
                }
                LoweredCall::Batch(batch) => {
                    if is_collective {
                        whole.push(DeviceOp::Advance { by: CALL_INCREMENT });
                        whole.signal(status.current, counted(number));
                    }
                    if is_proxied {
                        whole.wait(status.proxy_ready, ANY);
                        whole.signal(status.proxy_request, counted(number));
                    }
                    whole.append(batch);
                }
            }
        }
        if is_eager && kernel_plans.is_empty() {
            whole.signal(status.done, fixed(call_table.eager_count()));
        }
        (kernel_plans, whole)
    }

    fn work<'a>(&self, (calls, batch): &'a (Vec<KernelCall>, Batch)) -> Work<'a> {
        let Some(table) = &self.resources.fifo_table else { return Work::Ops(batch.ops()) };
        let mut kernel_plans = Vec::new();
        calls.iter().for_each(|call| {
            call.add_kernel_plans([table.state, table.fifos()], &mut kernel_plans)
        });
        Work::KernelPlans(kernel_plans)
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
    let recorded: Vec<_> = launches.iter_mut().map(PreparedLaunch::record_calls).collect();
    launches.iter().for_each(|prepare| (prepare.wake)());
    let works: Vec<Work<'_>> =
        launches.iter().zip(&recorded).map(|(prepare, calls)| prepare.work(calls)).collect();

    let mut enqueue = |index: usize, stream: usize, part: Range<usize>| {
        // SAFETY: the caller keeps the streams and buffers valid.
        let outcome = unsafe { works[index].enqueue(&mut queues[index], stream, part) };
        with_context("enqueue a call", outcome).map_err(|why| (index, why))
    };
    let longest = works.iter().map(Work::len).max().unwrap_or(0);
    let turns = if launches.len() > 1 { longest.div_ceil(OPS_PER_TURN) } else { 1 };
    for turn in 0..turns {
        for (index, (prepare, work)) in launches.iter().zip(&works).enumerate() {
            let Some((&main, others)) = prepare.streams.split_first() else { continue };
            let [before, after] = [0, turns - 1].map(|end| if turn == end { others } else { &[] });
            before.iter().try_for_each(|&stream| enqueue(index, stream, 0..0))?;
            let part = turn_range(work.len(), turn, turns);
            if !part.is_empty() {
                enqueue(index, main, part)?;
            }
            after.iter().try_for_each(|&stream| enqueue(index, stream, 0..0))?;
        }
    }
    Ok(())
}
