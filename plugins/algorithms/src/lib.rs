//! oxccl's collective algorithms, one to a file. Each file starts with its cost for n ranks and
//! B bytes in all, where α is a link's latency and β its time for a byte.

#![forbid(unsafe_code)]

mod binomial;
mod bruck;
mod circulant;
mod cost;
mod direct;
mod doubling;
mod forest;
mod halving;
mod hierarchical;
mod one_shot;
mod pairwise;
mod partials;
mod ranks;
mod ring;
#[cfg(test)]
mod tests;
mod tree;
mod two_shot;

use oxccl_sdk::{Algorithm, Plugin};

/// Every algorithm. Of two with the same cost, the earlier runs.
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
    ]
}

/// Raise this when a plan's result is corrected. Revision 0 rounded narrow floats at each hop.
const REVISION: u32 = 1;

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("algorithms").revision(REVISION).algorithms(|_| Ok(all()))
}

// Programs link this copy in, so it exports no entry.
oxccl_sdk::plugin!(plugin(), export_if = any());
