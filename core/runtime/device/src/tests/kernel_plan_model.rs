//! A model of devices that run kernel plans on `u32` sums, in any order that a kernel plan allows.

use std::collections::{BTreeMap, HashMap};

use oxccl_abi::{
    Call, DEVICE_TILE_BYTES, KernelOperand, KernelPlace, KernelPlan, KernelStep, Plan, StepOrder,
};
use oxccl_engine::CollArgs;
use oxccl_verify::DeviceLayout;

use crate::{
    buffer_config::{BufferConfig, PACKET_BYTES},
    fifo::{Fifo, FifoEnd, FifoKey, Route},
    flag::{DualAddress, PinnedWords},
    kernel_plan::{KernelCall, KernelSchedule, PlanContext},
    messages::{self, PlanMessages},
};

/// Each rank's device has this many blocks, each of which takes every so many tiles.
const BLOCKS: usize = 3;
const TILE: usize = DEVICE_TILE_BYTES / 4;
const SCRATCH: u64 = 1 << 36;

/// Where a rank's memory starts. All ranks share one address space.
pub(super) fn base(rank: usize) -> u64 {
    (rank as u64 + 1) << 40
}

/// A rank's call, with its buffers at these offsets. Its peers may read them if `is_registered`.
pub(super) fn lower(
    plan: &Plan,
    call: &Call<'_>,
    context: PlanContext,
    devices: &DeviceLayout,
    buffers: [u64; 2],
    is_registered: bool,
) -> KernelCall {
    let config = BufferConfig::new(devices, true);
    let PlanContext { rank, size, .. } = context;
    let fifo = |key: FifoKey| {
        // SAFETY: nothing uses these words.
        let words = unsafe { PinnedWords::new(DualAddress::default()) };
        let mut fifo = Fifo::new(key, Route::Mapped, &config, words, DualAddress::default());
        let (from, to) = if key.sends { (rank, key.peer) } else { (key.peer, rank) };
        // Both ends get one position, which no request has.
        let index = (1 + from * size + to) as u32;
        fifo.kernel_plan = Some(FifoEnd { index, address: 0, flags: None });
        (key, fifo)
    };
    let fifos: BTreeMap<_, _> = messages::fifo_keys(plan).map(fifo).collect();
    let messages =
        PlanMessages::new(plan, call, oxccl_select::CallDescription::of(call).signature(), &fifos);
    let schedule = KernelSchedule::new(plan, call, context, &messages, config.scratch_bytes);
    let [input, output] = buffers.map(|offset| (base(rank) + offset) as *mut u8);
    let args = CollArgs::new(call.with_counts(&[], &[]), input, output);
    let address_for = |_, address, _| is_registered.then_some(address);
    schedule.unwrap().lower(&args, None, base(rank) + SCRATCH, address_for)
}

/// One round of a step.
#[derive(Clone)]
struct Task {
    step: KernelStep,
    operands: Vec<KernelOperand>,
    offset: u64,
    len: usize,
}

/// Tasks that may run in any order, and whether all blocks must first have done all earlier tasks.
type Burst = (Vec<Task>, bool);

fn bursts(kernel_plans: &[KernelPlan<'_>]) -> Vec<Burst> {
    let mut bursts: Vec<Burst> = Vec::new();
    for kernel_plan in kernel_plans {
        for time in kernel_plan.times[0]..kernel_plan.times[1] {
            let mut operands = kernel_plan.operands.iter().copied();
            for (index, &step) in kernel_plan.steps.iter().enumerate() {
                if index == 0 || step.order != StepOrder::Together {
                    let is_launch = index == 0 && time == kernel_plan.times[0];
                    bursts.push((Vec::new(), is_launch || step.order == StepOrder::AfterAll));
                }
                let count = usize::from(step.sources + step.targets);
                let operands = operands.by_ref().take(count).collect();
                let offset =
                    time.checked_sub(step.lag.into()).map(|it| it * kernel_plan.chunk_bytes);
                if let Some(offset) = offset.filter(|&offset| offset == 0 || offset < step.bytes) {
                    let len = (step.bytes - offset).min(kernel_plan.chunk_bytes) as usize / 4;
                    bursts.last_mut().unwrap().0.push(Task { step, operands, offset, len });
                }
            }
        }
    }
    bursts
}

/// One block's part of a message: its stamp, and its elements or else where they are.
type Part = (u64, Result<Vec<u32>, u64>);

#[derive(Default)]
pub(super) struct Model {
    /// Tiles of memory, by their addresses.
    memory: HashMap<u64, Box<[u32; TILE]>>,
    /// For each FIFO and block, the parts that have been sent, and how many have been read.
    fifos: HashMap<u32, [(Vec<Part>, usize); BLOCKS]>,
    pub(super) parts_read_in_place: usize,
}

impl Model {
    pub(super) fn element(&mut self, address: u64) -> &mut u32 {
        let tile = address / DEVICE_TILE_BYTES as u64;
        &mut self.memory.entry(tile).or_insert_with(|| Box::new([0xdead; _]))
            [address as usize / 4 % TILE]
    }

    fn is_ready(&mut self, task: &Task, block: usize, depth: usize) -> bool {
        let messages =
            task.operands.iter().enumerate().filter(|it| it.1.place == KernelPlace::Fifo);
        messages.into_iter().all(|(index, operand)| {
            let fifo = self.fifos.entry(operand.fifo).or_default();
            let (sent, read) = (fifo[block].0.len(), fifo[block].1);
            let is_source = index < task.step.sources.into();
            if is_source { read < sent } else { fifo.iter().all(|any| sent < any.1 + depth) }
        })
    }

    fn run_task(&mut self, task: &Task, block: usize) {
        let own =
            Vec::from_iter((0..task.len as u64).filter(|at| *at as usize / TILE % BLOCKS == block));
        let start = |operand: &KernelOperand| {
            operand.address + if operand.place == KernelPlace::Scratch { 0 } else { task.offset }
        };
        let stamp = |operand: &KernelOperand| task.step.stamp + u64::from(operand.salt);
        let (sources, targets) = task.operands.split_at(task.step.sources.into());
        let mut sums = vec![0_u32; own.len()];
        for source in sources {
            let mut data = Err(start(source));
            if source.place == KernelPlace::Fifo {
                let (parts, read) = &mut self.fifos.get_mut(&source.fifo).unwrap()[block];
                let (found, part) = std::mem::replace(&mut parts[*read], (0, Err(0)));
                *read += 1;
                assert_eq!(found, stamp(source), "a message came to the wrong step");
                self.parts_read_in_place += usize::from(part.is_err());
                data = part;
            }
            let load = |start| own.iter().map(|at| *self.element(start + 4 * at)).collect();
            let data: Vec<u32> = data.unwrap_or_else(load);
            sums.iter_mut().zip(data).for_each(|(sum, it)| *sum = sum.wrapping_add(it));
        }
        for target in targets {
            if target.place != KernelPlace::Fifo {
                own.iter()
                    .zip(&sums)
                    .for_each(|(at, sum)| *self.element(start(target) + 4 * at) = *sum);
                continue;
            }
            let is_in_place = target.address != 0 && 4 * task.len > PACKET_BYTES;
            let part = if is_in_place { Err(start(target)) } else { Ok(sums.clone()) };
            self.fifos.get_mut(&target.fifo).unwrap()[block].0.push((stamp(target), part));
        }
    }

    /// Runs the ranks' calls, and returns whether all ended. A block that is picked runs for as
    /// long as it can, so blocks and ranks get as far apart as the kernel plans let them.
    pub(super) fn run(
        &mut self,
        calls: &[KernelCall],
        depth: usize,
        random: &mut fastrand::Rng,
    ) -> bool {
        let blocks_of = |call: &KernelCall| {
            let mut kernel_plans = Vec::new();
            call.add_kernel_plans([0; 2], &mut kernel_plans);
            let mut bursts = bursts(&kernel_plans);
            bursts.retain(|burst| burst.1 || !burst.0.is_empty());
            bursts.reverse();
            [(); BLOCKS].map(|()| bursts.clone())
        };
        // For each rank and block, the bursts that are left, with the next one last.
        let mut ranks: Vec<[Vec<Burst>; BLOCKS]> = calls.iter().map(blocks_of).collect();
        let mut order = Vec::from_iter(0..ranks.len() * BLOCKS);
        loop {
            let mut has_moved = false;
            random.shuffle(&mut order);
            for (rank, block) in order.iter().map(|at| (at / BLOCKS, at % BLOCKS)) {
                while let Some(left) = Some(ranks[rank][block].len()).filter(|&left| left > 0) {
                    let is_first = ranks[rank].iter().any(|other| other.len() > left);
                    let (tasks, needs_all) = &mut ranks[rank][block][left - 1];
                    random.shuffle(tasks);
                    if *needs_all && is_first {
                        break;
                    } else if tasks.is_empty() {
                        ranks[rank][block].pop();
                    } else if let Some(at) =
                        tasks.iter().position(|it| self.is_ready(it, block, depth))
                    {
                        self.run_task(&tasks.swap_remove(at), block);
                    } else {
                        break;
                    }
                    has_moved = true;
                }
            }
            if !has_moved {
                return ranks.iter().flatten().all(Vec::is_empty);
            }
        }
    }
}
