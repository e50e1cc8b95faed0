//! Encodes a kernel plan as a kernel's parameter, and chooses how many blocks run it.

use std::mem::offset_of;

use oxccl_gpu_kernels::layout as code;
use oxccl_sdk::{
    Action, DEVICE_FIFO_DEPTH, DEVICE_SLICES, DEVICE_TILE_BYTES, DeviceFifo, DeviceSlotFlags,
    Error, KERNEL_OPERANDS, KERNEL_STEPS, KernelOperand, KernelPlace, KernelPlan, KernelStep,
    Result, StepOrder,
};

use crate::{
    arithmetic::{ElementType, operator, trait_if},
    steps::WORD,
};

const _: () = {
    assert!(code::KERNEL_STEPS == KERNEL_STEPS && code::KERNEL_OPERANDS == KERNEL_OPERANDS);
    assert!(WORD << code::TILE_BITS == DEVICE_TILE_BYTES as u64);
    assert!(code::SLICES as usize == DEVICE_SLICES);
    assert!(code::FIFO_BYTES as usize == size_of::<DeviceFifo>());
    assert!(code::SLOT_FLAG_BYTES as usize == size_of::<DeviceSlotFlags>());
    assert!(code::SLICE_FLAGS_AT as usize == offset_of!(DeviceSlotFlags, slices));
    // The workspace has a 4-byte counter for each slot.
    assert!(offset_of!(DeviceFifo, workspace) + 4 * DEVICE_FIFO_DEPTH <= size_of::<DeviceFifo>());
};

/// A kernel plan, ready to launch.
pub(crate) struct PlanLaunch {
    pub(crate) blocks: u32,
    pub(crate) parameter: code::KernelPlan,
}

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(format!("a kernel plan is invalid: {rule}"))) }
}

impl PlanLaunch {
    /// Encodes `kernel_plan` for a queue with this `status` and `hold` flag, in at most
    /// `max_blocks`.
    pub(crate) fn new(
        plan: &KernelPlan<'_>,
        status: u64,
        hold: u64,
        max_blocks: u32,
    ) -> Result<Self> {
        let KernelPlan { steps, operands, chunk_bytes, is_exchange, .. } = *plan;
        let element_type = ElementType::of(plan.data_type)?;
        let used: usize =
            steps.iter().map(|it| usize::from(it.sources) + usize::from(it.targets)).sum();
        require(steps.len() <= KERNEL_STEPS, "it has too many steps")?;
        require(operands.len() <= KERNEL_OPERANDS, "it has too many operands")?;
        require(used == operands.len(), "its steps do not use exactly its operands")?;
        require(chunk_bytes > 0, "its chunk is empty")?;
        operands.iter().try_for_each(|operand| element_type.check_width(operand.wide))?;

        let mut parameter = code::KernelPlan {
            state: plan.state,
            fifos: plan.fifos,
            status,
            hold,
            times: if is_exchange { [0, 1] } else { plan.times },
            chunk_bytes,
            factor: u64::from_le_bytes(plan.factor),
            factor_address: plan.factor_address,
            advance: plan.advance,
            started: [plan.started.address, plan.started.value],
            ended: [plan.ended.address, plan.ended.value],
            divisor: plan.divisor,
            step_count: steps.len() as u16,
            operand_count: operands.len() as u16,
            op: operator(plan.op, plan.data_type)?,
            traits: element_type.traits | trait_if(is_exchange, code::IS_EXCHANGE),
            element: element_type.element as u8,
            element_bytes: element_type.bytes as u8,
            steps: [Default::default(); _],
            operands: [Default::default(); _],
        };
        let mut first = 0;
        for (index, step) in steps.iter().enumerate() {
            parameter.steps[index] = encode_step(plan, index, first)?;
            let end = first + usize::from(step.sources) + usize::from(step.targets);
            for at in first..end {
                let is_target = at >= first + usize::from(step.sources);
                let encoded = encode_operand(&operands, at, index, is_target)?;
                let is_in_place = is_target && is_message(&operands[at]) && encoded.address != 0;
                parameter.traits |= trait_if(is_in_place, code::SENDS_IN_PLACE);
                parameter.operands[at] = encoded;
            }
            if is_exchange {
                parameter.steps[index].lag =
                    previous_transfer(&parameter, &operands, index, first..end);
            }
            first = end;
        }

        // The blocks are a power of two, and no more than the largest round has use for.
        let max_blocks = 1_u32 << max_blocks.min(code::SLICES).ilog2();
        let largest = steps.iter().map(|step| step.bytes.min(chunk_bytes)).max().unwrap_or(0);
        let tiles = largest.div_ceil(DEVICE_TILE_BYTES as u64).clamp(1, max_blocks.into()) as u32;
        Ok(Self { blocks: tiles.next_power_of_two(), parameter })
    }
}

fn is_message(operand: &KernelOperand) -> bool {
    operand.place == KernelPlace::Fifo
}

fn same_fifo(a: &KernelOperand, b: &KernelOperand) -> bool {
    is_message(a) && is_message(b) && a.fifo == b.fifo
}

/// Encodes the step at `index`, whose operands start at `first`.
fn encode_step(plan: &KernelPlan<'_>, index: usize, first: usize) -> Result<code::KernelStep> {
    let KernelStep { bytes, stamp, lag, sources, targets, action, order } = plan.steps[index];
    let inputs = &plan.operands[first..][..sources.into()];
    let divides = action == Action::FINISH && plan.divisor != 0;
    let code = match action {
        Action::COPY => code::COPY,
        Action::REDUCE | Action::FINISH => code::REDUCE,
        Action::SCALE => code::SCALE,
        _ => return Err(Error::new(format!("a GPU cannot do the action \"{action}\""))),
    };
    require(sources > 0 && targets > 0, "a step has no source or no target")?;
    require(sources == 1 || code == code::REDUCE, "a copy or a scaling has several sources")?;
    let is_transfer = action == Action::COPY && targets == 1;
    require(is_transfer || !plan.is_exchange, "an exchange has a step that is not a plain copy")?;

    let is_copied = code == code::REDUCE && matches!(inputs, [only] if !only.wide) && !divides;
    let is_ordered = order != StepOrder::Together && !plan.is_exchange;
    let traits = trait_if(is_copied, code::COPIED)
        | trait_if(divides, code::DIVIDES)
        | trait_if(is_ordered, code::STARTS_BURST)
        | trait_if(is_ordered && order == StepOrder::AfterAll, code::AFTER_ALL);
    let first = first as u8;
    Ok(code::KernelStep { bytes, stamp, lag, first, sources, targets, code: code | traits })
}

/// Encodes the operand at `index`, which belongs to `step`.
fn encode_operand(
    operands: &[KernelOperand],
    index: usize,
    step: usize,
    is_target: bool,
) -> Result<code::KernelOperand> {
    let operand @ KernelOperand { address, fifo, salt, place, wide } = &operands[index];
    require(*fifo < 1 << 24, "a FIFO's position is too large")?;
    let traits = trait_if(is_message(operand), code::IS_MESSAGE)
        | trait_if(*place == KernelPlace::Buffer, code::IS_BUFFER)
        | trait_if(is_target, code::IS_TARGET)
        | trait_if(*wide, code::IS_WIDE);
    let first_use = operands[..index].iter().position(|other| same_fifo(other, operand));
    Ok(code::KernelOperand {
        address: *address,
        fifo_and_traits: fifo << 8 | u32::from(traits),
        salt: *salt,
        first_use: first_use.unwrap_or(index) as u8,
        step: step as u8,
    })
}

/// The latest earlier step that uses the FIFO of the step at `index`, or else that step. `own` are
/// its operands.
fn previous_transfer(
    encoded: &code::KernelPlan,
    operands: &[KernelOperand],
    index: usize,
    own: std::ops::Range<usize>,
) -> u32 {
    let is_shared = |other| operands[own.clone()].iter().any(|operand| same_fifo(operand, other));
    let previous = operands[..own.start].iter().rposition(is_shared);
    previous.map_or(index as u32, |at| encoded.operands[at].step.into())
}
