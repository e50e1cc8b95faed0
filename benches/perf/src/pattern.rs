//! The data of a checked call, as a function of rank and position.

use oxccl::Builtin;

use crate::Operator;
use crate::element::{TestElement, ValueGenerator};

type Wide<T> = <<T as TestElement>::Generator as ValueGenerator>::Wide;

/// Every rank's input to one call. Any rank can work out any part of it.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    seed: u64,
    ranks: usize,
}

impl Pattern {
    pub(crate) fn new(seed: u64, ranks: usize) -> Self {
        Self { seed: mix(seed), ranks }
    }

    /// An element to be moved: any bits at all.
    pub(crate) fn moved<T: TestElement>(self, rank: usize, position: usize) -> T {
        let bytes = self.random(rank, position).to_ne_bytes();
        bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
    }

    /// An element to be reduced.
    pub(crate) fn operand<T: TestElement>(
        self,
        operator: Operator,
        rank: usize,
        position: usize,
    ) -> T {
        let first = self.first_contributor(position);
        let place = if rank >= first { rank - first } else { rank + self.ranks - first };
        T::narrow(if place < T::GENERATOR.contributors(operator) {
            T::GENERATOR.draw(operator, place, self.random(rank, position))
        } else {
            T::GENERATOR.neutral(operator)
        })
    }

    /// The reduction of every rank's [`Self::operand`].
    pub(crate) fn reduced<T: TestElement>(self, operator: Operator, position: usize) -> T {
        self.prefix(operator, self.ranks, position)
    }

    /// The reduction of the [`Self::operand`] of the first `ranks` ranks.
    pub(crate) fn prefix<T: TestElement>(
        self,
        operator: Operator,
        ranks: usize,
        position: usize,
    ) -> T {
        let generator = T::GENERATOR;
        let first = self.first_contributor(position);
        let contributors =
            (first..self.ranks).chain(0..first).take(generator.contributors(operator));
        let mut result = generator.neutral(operator);
        for (place, rank) in contributors.enumerate().filter(|&(_, rank)| rank < ranks) {
            let mut value = generator.draw(operator, place, self.random(rank, position));
            if operator == Operator::ScaledSum {
                value = value * factor::<T>(rank);
            }
            result = generator.combine(operator, result, value);
        }
        if operator == Operator::Average {
            result = generator.average(result, ranks);
        }
        T::narrow(result)
    }

    fn first_contributor(self, position: usize) -> usize {
        ((u128::from(self.random(self.ranks, position)) * self.ranks as u128) >> 64) as usize
    }

    fn random(self, rank: usize, position: usize) -> u64 {
        mix(self.seed.wrapping_add(((rank as u64) << 40) ^ position as u64))
    }
}

/// The operator that `rank` passes to the library.
pub(crate) fn builtin<T: TestElement>(operator: Operator, rank: usize) -> Builtin<T> {
    match operator {
        Operator::Sum => Builtin::Sum,
        Operator::Product => Builtin::Product,
        Operator::Max => Builtin::Max,
        Operator::Min => Builtin::Min,
        Operator::Average => Builtin::Average,
        Operator::ScaledSum => Builtin::ScaledSum(T::narrow(factor::<T>(rank))),
        Operator::And => Builtin::BitAnd,
        Operator::Or => Builtin::BitOr,
        Operator::Xor => Builtin::BitXor,
    }
}

/// What `rank` scales its input by in a scaled sum.
fn factor<T: TestElement>(rank: usize) -> Wide<T> {
    [2, 1][rank % 2].into()
}

/// The finaliser of SplitMix64.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use oxccl::{F8E4M3, F8E5M2, bf16, f16};

    use super::*;
    use crate::DataType;
    use crate::element::{Floats, with_type};

    /// Reduces in three orders, rounding to `T` after every step.
    fn assert_exact<T: TestElement<Generator = Floats>>(widen: fn(T) -> f64) {
        use Operator::*;
        for operator in [Sum, Product, Max, Min, Average, ScaledSum] {
            let step = |a, b| widen(T::narrow(T::GENERATOR.combine(operator, a, b)));
            for (ranks, position) in [1, 2, 3, 9, 300].into_iter().cycle().zip(0..1000) {
                let pattern = Pattern::new(7, ranks);
                let scale = |rank| if operator == ScaledSum { factor::<T>(rank) } else { 1.0 };
                let operand = |rank| widen(pattern.operand(operator, rank, position)) * scale(rank);
                let by_rank: Vec<_> = (0..ranks).map(operand).collect();
                let mut rising = by_rank.clone();
                rising.sort_by(f64::total_cmp);
                let falling = rising.iter().rev().copied().collect();
                for order in [by_rank, rising, falling] {
                    let total = order.into_iter().reduce(step).unwrap();
                    let divisor = if operator == Average { ranks as f64 } else { 1.0 };
                    let result = widen(T::narrow(total / divisor));
                    let expected = widen(pattern.reduced(operator, position));
                    assert_eq!(result.to_bits(), expected.to_bits(), "{operator}, {ranks} ranks");
                }
            }
        }
    }

    #[test]
    fn float_results_do_not_depend_on_the_order_of_reduction() {
        assert_exact::<F8E5M2>(|value| value.to_f32().into());
        assert_exact::<F8E4M3>(|value| value.to_f32().into());
        assert_exact::<bf16>(|value| value.to_f32().into());
        assert_exact::<f16>(|value| value.to_f32().into());
        assert_exact::<f32>(f64::from);
        assert_exact::<f64>(f64::from);
    }

    #[test]
    fn every_operand_and_result_varies_with_position_on_many_ranks() {
        fn varies<T: TestElement>(value: impl Fn(usize) -> T) -> bool {
            let bits = (0..500).map(|position| bytemuck::bytes_of(&value(position)).to_vec());
            bits.collect::<HashSet<_>>().len() > 2
        }
        let pattern = Pattern::new(1, 20);
        for &data_type in DataType::ALL {
            for &operator in Operator::ALL.iter().filter(|operator| operator.takes(data_type)) {
                let all_vary = with_type!(data_type, T => {
                    varies(|at| pattern.reduced::<T>(operator, at))
                        && (0..20).all(|rank| varies(|at| pattern.operand::<T>(operator, rank, at)))
                });
                assert!(all_vary, "{operator} of {data_type}");
            }
        }
    }
}
