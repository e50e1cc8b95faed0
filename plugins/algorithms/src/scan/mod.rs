//! The algorithms for scan and exscan. All of them combine the ranks in rank order, so all support
//! an ordered operator.
//!
//! A *prefix* is the reduction that a rank must output. Every prefix is written by `finish`, even
//! the prefix of a single input, so that its NaNs are canonical whichever algorithm runs.

mod chain;
mod doubling;
mod one_shot;

use oxccl_sdk::{Builder, Collective};

pub(crate) use self::{chain::ScanChain, doubling::ScanDoubling, one_shot::ScanOneShot};

/// Whether a rank's prefix includes its own input.
fn is_inclusive(plan: &Builder<'_>) -> bool {
    plan.call().collective == Collective::SCAN
}

/// Writes the output of rank 0, which receives no part of its prefix.
fn finish_first_rank(plan: &mut Builder<'_>) {
    if is_inclusive(plan) {
        plan.finish([plan.input().into()], plan.output());
    }
}
