//! Seeded inputs, guarded buffers, and the comparison of a call with the reference.

use oxccl_abi::{DataType, ReduceOp};
use oxccl_reduce::{Isa, Kernel, Source, Target};

use crate::reference::{self, is_float, mask, stored};

/// A linear congruential generator, of which only the better half of the state is used.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as usize % bound
    }

    pub(crate) fn bits(&mut self) -> u64 {
        (0..4).fold(0, |bits, _| bits << 16 | self.below(1 << 16) as u64)
    }

    /// Mostly values whose sums and products stay telling, with edge cases and raw bits among them.
    pub(crate) fn element(&mut self, data_type: DataType) -> u64 {
        let all = mask(data_type);
        let sign = mask(data_type) / 2 + 1;
        match self.below(16) {
            0 => [0, 1, sign, sign + 1, sign - 1, sign - 2, all][self.below(7)],
            1 => self.bits() & all,
            2 if is_float(data_type) => reference::encode(
                data_type,
                [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY][self.below(4)],
            ),
            _ if is_float(data_type) => {
                reference::encode(data_type, self.bits() as i64 as f64 / 2f64.powi(61))
            }
            _ => (self.bits() | 1) & all,
        }
    }
}

const GUARD: [u8; 64] = [0xa5; 64];

/// Elements at a chosen misalignment, between bytes that must not change.
pub(crate) struct GuardedBytes {
    bytes: Vec<u8>,
    start: usize,
    size: usize,
}

impl GuardedBytes {
    pub(crate) fn new(data_type: DataType, elements: &[u64], offset: usize) -> Self {
        let size = data_type.size().unwrap();
        let mut bytes = GUARD[..offset].to_vec();
        elements.iter().for_each(|element| bytes.extend(&element.to_le_bytes()[..size]));
        bytes.extend(GUARD);
        Self { bytes, start: offset, size }
    }

    pub(crate) fn ptr(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.start)
    }

    pub(crate) fn elements(&self) -> Vec<u64> {
        let (before, rest) = self.bytes.split_at(self.start);
        let (elements, after) = rest.split_at(rest.len() - GUARD.len());
        assert!(
            GUARD.starts_with(before) && after == GUARD,
            "a byte outside the buffer was written"
        );
        let bits =
            |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        elements.chunks(self.size).map(bits).collect()
    }
}

/// One call of [`Kernel::reduce`].
#[derive(Clone, Debug)]
pub(crate) struct KernelCall {
    pub(crate) data_type: DataType,
    pub(crate) op: ReduceOp,
    /// For each source, whether it is wide.
    pub(crate) wide_sources: Vec<bool>,
    pub(crate) wide_target: bool,
    /// The sources that are the target's own buffer.
    pub(crate) in_place: Vec<usize>,
    pub(crate) divisor: Option<u32>,
}

impl KernelCall {
    pub(crate) fn new(data_type: DataType, op: ReduceOp, sources: usize) -> Self {
        Self {
            data_type,
            op,
            wide_sources: vec![false; sources],
            wide_target: false,
            in_place: vec![],
            divisor: None,
        }
    }

    /// Compares every instruction set with the reference, on `count` random elements.
    pub(crate) fn check_random(&self, count: usize, random: &mut Random) {
        let column =
            |&wide| (0..count).map(|_| random.element(stored(self.data_type, wide))).collect();
        let mut inputs: Vec<Vec<u64>> = self.wide_sources.iter().map(column).collect();
        for &source in &self.in_place {
            inputs[source] = inputs[self.in_place[0]].clone();
        }
        self.check(&inputs, random.below(64));
    }

    /// Compares every instruction set with the reference.
    pub(crate) fn check(&self, inputs: &[Vec<u64>], offset: usize) {
        let row = |i: usize| {
            inputs
                .iter()
                .zip(&self.wide_sources)
                .map(|(input, &wide)| (input[i], wide))
                .collect::<Vec<_>>()
        };
        let expected: Vec<u64> = (0..inputs[0].len())
            .map(|i| {
                reference::reduce(self.data_type, self.op, &row(i), self.wide_target, self.divisor)
            })
            .collect();
        for isa in Isa::available() {
            for (i, (got, expected)) in
                self.run(isa, inputs, offset).iter().zip(&expected).enumerate()
            {
                assert!(
                    got == expected,
                    "{isa}, {self:?}: element {i} of {:x?} is {got:x}, not {expected:x}",
                    row(i)
                );
            }
        }
    }

    /// The target's elements after the call, which must have changed no other buffer.
    pub(crate) fn run(&self, isa: Isa, inputs: &[Vec<u64>], offset: usize) -> Vec<u64> {
        let count = inputs[0].len();
        let initial =
            self.in_place.first().map_or(vec![0x5a; count], |&source| inputs[source].clone());
        let mut output =
            GuardedBytes::new(stored(self.data_type, self.wide_target), &initial, offset);
        let target = Target { ptr: output.ptr(), wide: self.wide_target };
        let mut buffers = vec![];
        let mut sources = vec![];
        for (i, (input, &wide)) in inputs.iter().zip(&self.wide_sources).enumerate() {
            buffers.push(GuardedBytes::new(
                stored(self.data_type, wide),
                input,
                offset * (i + 2) % 64,
            ));
            let aliased = self.in_place.contains(&i);
            assert!(input.len() == count && (!aliased || wide == target.wide));
            sources.push(Source { ptr: if aliased { target.ptr } else { buffers[i].ptr() }, wide });
        }
        let kernel = Kernel::with_isa(isa, self.data_type, self.op).unwrap();
        // SAFETY: each buffer holds `count` elements of its width, and is its own or the target's.
        unsafe { kernel.reduce(target, &sources, count, self.divisor) };
        assert!(
            buffers.iter().map(GuardedBytes::elements).eq(inputs.iter().cloned()),
            "{isa}, {self:?}: a source changed"
        );
        output.elements()
    }
}

/// The elements after [`Kernel::scale`].
pub(crate) fn scale(
    isa: Isa,
    data_type: DataType,
    input: &[u64],
    factor: u64,
    in_place: bool,
) -> Vec<u64> {
    let mut source = GuardedBytes::new(data_type, input, 3);
    let mut target = GuardedBytes::new(
        data_type,
        &if in_place { input.to_vec() } else { vec![0x5a; input.len()] },
        1,
    );
    let from = if in_place { target.ptr() } else { source.ptr() };
    let kernel = Kernel::with_isa(isa, data_type, ReduceOp::SCALED_SUM).unwrap();
    // SAFETY: both buffers hold `input.len()` elements. The factor's spare bytes are set, to show
    // that they are ignored.
    unsafe {
        kernel.scale(target.ptr(), from, input.len(), (factor | !mask(data_type)).to_le_bytes())
    };
    target.elements()
}

pub(crate) fn data_types() -> impl Iterator<Item = DataType> {
    DataType::ALL.iter().copied().filter(|data_type| data_type.size().is_some())
}

/// Every pair of a type and an operator that must have a kernel.
pub(crate) fn kernels() -> impl Iterator<Item = (DataType, ReduceOp)> {
    data_types().flat_map(|data_type| {
        let takes = move |op: &ReduceOp| match *op {
            ReduceOp::BIT_AND | ReduceOp::BIT_OR | ReduceOp::BIT_XOR => !is_float(data_type),
            op => !op.is_custom(),
        };
        ReduceOp::ALL.iter().copied().filter(takes).map(move |op| (data_type, op))
    })
}
