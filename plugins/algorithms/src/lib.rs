//! oxccl's built-in collective algorithms, one per file. Each implements [`Algorithm`]: it
//! estimates its cost for a call, and writes one rank's steps with a `Builder`.
//!
//! Each file starts with its cost for n ranks and B bytes in total. α is a link's latency, β is its
//! time per byte, and C is the chunk size of a pipeline. A *hop* is one message on the longest
//! chain of dependent messages. A *wide* partial result is one kept in f32 for a narrower float
//! type.

#![forbid(unsafe_code)]

mod binomial;
mod bruck;
mod circulant;
mod cost;
mod direct;
mod double_tree;
mod doubling;
mod halving;
mod hierarchical;
mod one_shot;
mod pairwise;
mod partials;
mod rail_rings;
mod ranks;
mod ring;
mod scan;
#[cfg(test)]
mod tests;
mod tree;
mod two_shot;

use oxccl_sdk::{Algorithm, Plugin};

/// Every algorithm. If two have the same cost, the earlier one runs.
fn all() -> Vec<Box<dyn Algorithm>> {
    vec![
        Box::new(direct::Direct),
        Box::new(one_shot::OneShot),
        Box::new(two_shot::TwoShot),
        Box::new(pairwise::Pairwise),
        Box::new(binomial::Binomial),
        Box::new(doubling::Doubling),
        Box::new(circulant::Circulant),
        Box::new(bruck::Bruck),
        Box::new(ring::Ring),
        Box::new(halving::Halving),
        Box::new(tree::Tree),
        Box::new(hierarchical::Hierarchical),
        Box::new(scan::ScanOneShot),
        Box::new(scan::ScanDoubling),
        Box::new(scan::ScanChain),
    ]
}

/// Increase this when a plan's result is corrected. Revision 0 rounded narrow floats at each hop.
const REVISION: u32 = 1;

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("algorithms").revision(REVISION).algorithms(|_| Ok(all()))
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
