//! The performance targets, and how each is measured.

mod abstraction;
mod costs;
mod interposer;
mod networks;
mod p2p;
mod pytorch;
mod speedups;

use anyhow::Result;

use crate::{
    libraries::{Floor, JobTransport, Library, Oxccl, RankProgram},
    options::Row,
    report::Section,
    runner::Runner,
};

impl Row {
    pub(crate) fn measure(self, runner: &Runner) -> Result<Section> {
        match self {
            Self::AllReduce => speedups::ALL_REDUCE.measure(runner),
            Self::Shared => speedups::SHARED.measure(runner),
            Self::Collectives => speedups::OTHERS.measure(runner),
            Self::Between => speedups::BETWEEN.measure(runner),
            Self::Bf16 => speedups::BF16.measure(runner),
            Self::Changing => speedups::changing(runner),
            Self::Tcp => speedups::TCP.measure(runner),
            Self::P2p => p2p::measure(runner),
            Self::Crowded => speedups::CROWDED.measure(runner),
            Self::Hosts => speedups::hosts(runner),
            Self::Networks => networks::measure(runner),
            Self::Reproducible => costs::reproducible(runner),
            Self::Idle => costs::idle(runner),
            Self::Abstraction => abstraction::measure(runner),
            Self::Interposer => interposer::measure(runner),
            Self::Torch => pytorch::calls(runner),
            Self::Models => pytorch::models(runner),
        }
    }
}

/// The table that the options describe, which has no target.
pub(crate) fn custom(runner: &Runner) -> Result<Section> {
    let custom = &runner.options.custom;
    let mut libraries = [runner.options.peers()?, both_apis(runner, false)].concat();
    if custom.transport() == JobTransport::Shm {
        libraries.push(Library::Oxccl(Oxccl { shared_buffers: true, ..Oxccl::default() }));
    }
    let job_shape = (custom.ranks(), custom.transport());
    libraries.extend(Floor::of(job_shape, &custom.cells(), false).map(Library::Floor));
    let results = runner.compare(libraries, job_shape, custom.cells())?;
    Ok(Section::of(&results))
}

/// oxccl through Rust and through C, and the variants that the options ask for.
fn both_apis(runner: &Runner, shared_buffers: bool) -> Vec<Library> {
    let rust = Oxccl { shared_buffers, ..Oxccl::default() };
    let c = Oxccl { program: RankProgram::C, ..rust.clone() };
    let variants = runner.options.variants(&rust);
    [rust, c].into_iter().chain(variants).map(Library::Oxccl).collect()
}
