//! Plans and lowers a rank's calls, before they are enqueued.

use std::{collections::BTreeMap, sync::Arc};

use oxccl_abi::{Call, Keepsake};
use oxccl_engine::{CollArgs, Submission, Transfer, call_info};
use oxccl_os::lock;
use oxccl_select::CallDescription;

use super::{DeviceExecutor, EnqueueError, PlanningState};
use crate::{
    PreparedLaunch,
    call_table::TableEntry,
    exchange::{self, Exchange},
    fifo::{Fifo, FifoKey},
    kernel_plan::PlanContext,
    launch::LoweredCall,
    messages,
    profiling::WorkInfo,
    registration::BufferLookup,
    resources::GdrCaps,
    schedule::{DeviceSchedule, ScheduleForm, too_much_scratch},
    with_context,
};

impl DeviceExecutor {
    /// The FIFOs with these keys. Those that are new are made as proxied FIFOs.
    fn fifos(
        &self,
        gdr: &mut [GdrCaps],
        fifo_keys: impl Iterator<Item = FifoKey>,
    ) -> Result<BTreeMap<FifoKey, Fifo>, EnqueueError> {
        let resources = self.resources();
        let mut fifos = BTreeMap::new();
        for key in fifo_keys {
            let known = lock(&resources.tables).fifos.get(&key).copied();
            let make = || {
                let is_first = key.sends && self.route(key.peer).is_none();
                let made = resources.add_proxied_fifo(key, &self.buffers, &mut gdr[key.peer]);
                let fifo = made.map_err(EnqueueError::Device)?;
                if is_first {
                    self.log(key.peer, fifo.route);
                }
                Ok(fifo)
            };
            fifos.insert(key, known.map_or_else(make, Ok)?);
        }
        Ok(fifos)
    }

    /// Plans a call, and makes the FIFOs that it needs.
    fn schedule(
        &self,
        gdr: &mut [GdrCaps],
        call: &Call<'_>,
    ) -> Result<DeviceSchedule, EnqueueError> {
        let unplanned = |why| {
            EnqueueError::Unplanned(format!("cannot run {}: {why}", CallDescription::of(call)))
        };
        let (choice, plan) = self.planner.plan(call, None).map_err(unplanned)?;
        let fifos = self.fifos(gdr, messages::fifo_keys(&plan))?;
        let algorithm = self.planner.chooser.name(&choice);
        let context = PlanContext {
            rank: self.planner.rank,
            size: self.planner.hosts.len(),
            is_built_in: !self.planner.chooser.third_party.contains(&choice.algorithm),
        };
        let description = self.planner.chooser.describe(call, &choice);
        let info = call_info(call, context.size, &choice, algorithm);
        DeviceSchedule::new(plan, (call, description), context, info, &self.buffers, &fifos)
            .map_err(EnqueueError::Unplanned)
    }

    /// Prepares a group's calls, each with its stream and the address of any factor that is on the
    /// device. The collectives go in order, and then all sends and receives at once. The first use
    /// of a peer through the proxy allocates.
    ///
    /// # Safety
    /// The streams must be of this rank's device, and the counts of the calls still valid.
    pub unsafe fn prepare(
        &self,
        calls: &[(usize, Submission, Option<u64>)],
    ) -> Result<PreparedLaunch<'_>, EnqueueError> {
        let mut streams: Vec<usize> = calls.iter().map(|call| call.0).collect();
        streams.sort_unstable();
        streams.dedup();

        // Find out whether the streams are being captured into a graph.
        let resources = self.resources();
        let keepsake = Arc::new(0);
        let retain = |&stream| {
            // SAFETY: the caller guarantees that the stream is of this rank's device.
            let held =
                unsafe { lock(&resources.queue).retain(stream, Keepsake(keepsake.clone().into())) };
            with_context("look at a stream", held).map_err(EnqueueError::Device)
        };
        let captured = streams.iter().map(retain).collect::<Result<Vec<bool>, _>>()?;
        if captured.contains(&true) && captured.contains(&false) {
            let rule = "either all of a rank's streams in a group must be capturing, or none";
            return Err(EnqueueError::Invalid(rule.into()));
        }

        // Lower each collective, and then the sends and receives as one exchange.
        let PlanningState { schedules, gdr } = &mut *lock(&self.planning);
        let rank = self.planner.rank;
        let registers = self.registers_graphs && captured.contains(&true);
        let new_lookup = || BufferLookup::new(resources, registers);
        let mut lowered = Vec::new();
        let mut own = Vec::new();
        let mut others = Vec::new();
        for (_, submission, factor) in calls {
            match submission {
                Submission::Collective(args) => {
                    let schedule = schedules
                        .select(&args.call, args.label, || self.schedule(gdr, &args.call))?;
                    lowered.push(self.lower_collective(schedule, args, *factor, new_lookup())?);
                }
                Submission::Transfer(transfer) if transfer.peer == rank => own.push(*transfer),
                Submission::Transfer(transfer) => others.push(*transfer),
            }
        }
        if !(own.is_empty() && others.is_empty()) {
            let copies = exchange::to_itself(&own).map_err(EnqueueError::Invalid)?;
            let fifos = self.fifos(gdr, others.iter().map(exchange::fifo_key))?;
            let position = (rank, self.planner.hosts.len());
            let exchange =
                Exchange::new(copies, &others, position, self.buffers.piece_bytes, &fifos);
            let (mut entry, call) = self.lower_exchange(&exchange, new_lookup());
            let infos = own.iter().chain(&others).map(Transfer::info);
            entry.info = self.is_profiled.then(|| Arc::new(WorkInfo::Transfers(infos.collect())));
            lowered.push((entry, call));
        }
        if !lock(&resources.tables).call_table.has_room(lowered.len()) {
            return Err(EnqueueError::Invalid("too many calls are enqueued or in graphs".into()));
        }
        let keepsake = captured.contains(&true).then_some(keepsake);
        Ok(PreparedLaunch { resources, wake: &self.wake, streams, keepsake, calls: lowered })
    }

    fn lower_collective(
        &self,
        schedule: &DeviceSchedule,
        args: &CollArgs,
        factor: Option<u64>,
        mut lookup: BufferLookup<'_>,
    ) -> Result<(TableEntry, LoweredCall), EnqueueError> {
        let call = match &schedule.form {
            ScheduleForm::KernelPlan(kernel_plan) => LoweredCall::KernelPlan(kernel_plan.lower(
                args,
                factor,
                self.scratch,
                |peer, address, bytes| lookup.address_for(peer, address, bytes),
            )),
            ScheduleForm::Batch(batch) => batch
                .lower(args, factor, self.scratch, self.buffers.scratch_bytes)
                .map(LoweredCall::Batch)
                .ok_or_else(|| EnqueueError::Unplanned(too_much_scratch(&schedule.algorithm)))?,
        };
        let info = self.is_profiled.then(|| schedule.info.clone());
        Ok((TableEntry { record: schedule.record.clone(), buffers: lookup.uses, info }, call))
    }

    fn lower_exchange(
        &self,
        exchange: &Exchange,
        mut lookup: BufferLookup<'_>,
    ) -> (TableEntry, LoweredCall) {
        let call =
            match self.buffers.runs_kernel_plans {
                true => LoweredCall::KernelPlan(exchange.to_kernel_plan(|peer, address, bytes| {
                    lookup.address_for(peer, address, bytes)
                })),
                false => LoweredCall::Batch(exchange.to_batch()),
            };
        (TableEntry { record: Arc::new(exchange.record()), buffers: lookup.uses, info: None }, call)
    }
}
