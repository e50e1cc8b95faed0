//! Compares a device's arithmetic with the host's kernels, bit for bit.

use oxccl_abi::{DataType, DeviceOp, DeviceOperand, ReduceOp};
use oxccl_reduce::{Kernel, Source, Target};

use super::{fixture::DeviceFixture, kernel_plans, with_fixture};
use crate::{
    pattern,
    worker::{TestContext, fail},
};

/// Elements in an operand: several vectors, and a partial vector at the end.
const COUNT: usize = 301;

/// Bytes from one operand to the next. This leaves a gap, which must not be written.
const STRIDE: usize = 2560;

/// The most sources, and a target.
const OPERANDS: usize = 10;

/// The layout of a reduction's operands.
#[derive(Clone, Copy, Debug)]
struct OperandLayout {
    sources: usize,
    /// Bytes by which every operand is misaligned.
    skew: usize,
    /// Whether the target is the first source.
    in_place: bool,
    /// Bit i says whether operand i is wide, if the type has a wide form. The target is the last.
    wide: u32,
}

const LAYOUTS: [OperandLayout; 5] = [
    OperandLayout { sources: 1, skew: 0, in_place: false, wide: 0b01 },
    OperandLayout { sources: 2, skew: 0, in_place: true, wide: 0 },
    OperandLayout { sources: 3, skew: 1, in_place: false, wide: 0b1010 },
    OperandLayout { sources: 5, skew: 0, in_place: false, wide: 0 },
    OperandLayout { sources: 9, skew: 0, in_place: false, wide: 0b1 },
];

/// Fills an operand with elements of `width` bytes. The elements cycle through three kinds: similar
/// magnitudes, which reveal the order of a sum; any magnitude; and the edge cases of floats.
fn fill(operand: &mut [u8], width: usize, seed: usize) {
    let operand = &mut operand[..COUNT * width];
    pattern::fill(operand, seed);
    for (index, element) in operand.chunks_mut(width).enumerate() {
        let top = width - 1;
        let random = element[0];
        match index % 3 {
            0 => element[top] = (element[top] & 0x80) | (0x3f + random % 2),
            1 => {}
            _ => {
                // Zeros, denormals, the largest numbers and NaNs, of either sign.
                let (low, high) =
                    [(0, 0), (1, 0), (0xff, 0x7e), (0xff, 0x7f)][usize::from(random % 4)];
                element.fill(low);
                element[top] = high | (random & 0x80);
            }
        }
    }
}

/// Where operations run.
#[derive(Clone, Copy)]
struct Runner {
    /// The device memory of their operands.
    base: u64,
    /// The address of a `KernelState`, if they run as kernel plans.
    state: Option<u64>,
}

impl Runner {
    fn new(fixture: &mut DeviceFixture<'_>, state: Option<u64>) -> Self {
        Self { base: fixture.upload(&[0; STRIDE * OPERANDS]), state }
    }
}

/// Runs `op` on a device copy of `before`, and fails unless the result equals `after`.
fn compare(
    fixture: &mut DeviceFixture<'_>,
    Runner { base, state }: Runner,
    [before, after]: [&[u8]; 2],
    op: DeviceOp<'_>,
    what: &str,
) {
    fixture.write(base, before);
    match state {
        Some(state) => kernel_plans::run_op(fixture, state, op),
        None => fixture.run(&[op]),
    }
    let found = fixture.read(base, after.len());
    if found != after {
        let at = found.iter().zip(after).take_while(|(a, b)| a == b).count();
        let operand = at / STRIDE;
        let byte = at % STRIDE;
        let found = found[at];
        let expected = after[at];
        fail(format!(
            "in {what}, byte {byte} of operand {operand} is {found:#x}, not {expected:#x}"
        ));
    }
}

fn kernels(op: ReduceOp) -> impl Iterator<Item = (DataType, usize, Kernel)> {
    DataType::ALL.iter().filter_map(move |&t| Some((t, t.size()?, Kernel::new(t, op).ok()?)))
}

pub(super) fn reduce(context: &TestContext) {
    with_fixture(context, |fixture| reduce_all(fixture, None));
}

pub(super) fn scale(context: &TestContext) {
    with_fixture(context, |fixture| scale_all(fixture, None));
}

pub(super) fn kernel_plans(context: &TestContext) {
    kernel_plans::with_kernel_plans(context, |fixture| {
        let state = Some(kernel_plans::new_state(fixture));
        reduce_all(fixture, state);
        scale_all(fixture, state);
    });
}

fn reduce_all(fixture: &mut DeviceFixture<'_>, state: Option<u64>) {
    let runner = Runner::new(fixture, state);
    for &op in ReduceOp::ALL {
        for (data_type, size, kernel) in kernels(op) {
            for shape in LAYOUTS {
                reduce_once(fixture, runner, (data_type, size, kernel), op, shape);
            }
        }
    }
}

fn reduce_once(
    fixture: &mut DeviceFixture<'_>,
    runner: Runner,
    (data_type, size, kernel): (DataType, usize, Kernel),
    op: ReduceOp,
    shape: OperandLayout,
) {
    let place = |index: usize| {
        (index * STRIDE + shape.skew, data_type.is_narrow_float() && shape.wide >> index & 1 == 1)
    };
    let sources = 0..shape.sources;
    let target = if shape.in_place { 0 } else { shape.sources };
    let mut before = vec![0x5a; STRIDE * (shape.sources + 1)];
    for (at, wide) in sources.clone().map(place) {
        fill(&mut before[at..], if wide { size_of::<f32>() } else { size }, at);
    }
    let divisor = (op == ReduceOp::AVERAGE).then_some(shape.sources as u32 + 2);

    let mut after = before.clone();
    let host = after.as_mut_ptr();
    let source = |(at, wide)| Source { ptr: host.wrapping_add(at), wide };
    let on_host = Vec::from_iter(sources.clone().map(place).map(source));
    let (at, wide) = place(target);
    // SAFETY: the operands are in separate strides of `after`, except for a target that equals a
    // source.
    unsafe { kernel.reduce(Target { ptr: host.add(at), wide }, &on_host, COUNT, divisor) };

    let operand =
        |(at, wide): (usize, bool)| DeviceOperand { address: runner.base + at as u64, wide };
    let on_device = Vec::from_iter(sources.map(place).map(operand));
    let target = operand(place(target));
    let sources = on_device[..].into();
    let divisor = divisor.unwrap_or(0);
    let work = DeviceOp::Reduce { target, sources, count: COUNT, data_type, op, divisor };
    compare(
        fixture,
        runner,
        [&before, &after],
        work,
        &format!("the {op} of {data_type} with {shape:?}"),
    );
}

fn scale_all(fixture: &mut DeviceFixture<'_>, state: Option<u64>) {
    let runner = Runner::new(fixture, state);
    for (data_type, size, kernel) in kernels(ReduceOp::SCALED_SUM) {
        for (source, target) in [(0, STRIDE), (1, 1)] {
            let mut before = vec![0x5a; STRIDE * 2];
            fill(&mut before[source..], size, source);
            let mut factor = [0; 8];
            factor[..size].fill(0x41);
            let mut after = before.clone();
            let host = after.as_mut_ptr();
            // SAFETY: the two ranges are inside `after`, and are either the same or in separate
            // strides.
            unsafe { kernel.scale(host.add(target), host.add(source), COUNT, factor) };
            let source = runner.base + source as u64;
            let target = runner.base + target as u64;
            let work = DeviceOp::Scale { target, source, count: COUNT, data_type, factor };
            compare(fixture, runner, [&before, &after], work, &format!("a scaling of {data_type}"));
        }
    }
}
