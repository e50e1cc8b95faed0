//! The figures that oxccl is held to, and how each is measured.

mod abstraction;
mod costs;
mod leads;

use anyhow::Result;
use clap::ValueEnum;

use crate::contest::Arena;
use crate::libraries::{Library, Oxccl, Program, Transport};
use crate::report::Section;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Row {
    /// All-reduce between 2 ranks over shared memory
    AllReduce,
    /// All-reduce between 2 ranks on oxccl's shared buffers
    Shared,
    /// The other collectives between 2 ranks over shared memory
    Collectives,
    /// All-reduce between 2 ranks over loopback TCP
    Tcp,
    /// All-reduce among 8 ranks on 2 cores
    Crowded,
    /// All-reduce among 4 hosts on links of 1 Gbit/s
    Hosts,
    /// What reproducible sums cost on one host
    Reproducible,
    /// The processor time of an idle communicator
    Idle,
    /// One integer summed at a root in five ways, beside MPI_Reduce
    Abstraction,
    /// PyTorch on 2 ranks, beside Gloo
    Torch,
}

impl Row {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("no row is hidden").get_name().into()
    }

    pub(crate) fn title(self) -> String {
        let value = self.to_possible_value().expect("no row is hidden");
        value.get_help().expect("every row is documented").to_string()
    }

    pub(crate) fn measure(self, arena: &Arena) -> Result<Section> {
        match self {
            Self::AllReduce => leads::ALL_REDUCE.measure(arena),
            Self::Shared => leads::SHARED.measure(arena),
            Self::Collectives => leads::OTHERS.measure(arena),
            Self::Tcp => leads::TCP.measure(arena),
            Self::Crowded => leads::CROWDED.measure(arena),
            Self::Hosts => leads::hosts(arena),
            Self::Reproducible => costs::reproducible(arena),
            Self::Idle => costs::idle(arena),
            Self::Abstraction => abstraction::measure(arena),
            Self::Torch => leads::torch(arena),
        }
    }
}

/// The table that the options describe, which has no target.
pub(crate) fn custom(arena: &Arena) -> Result<Section> {
    let custom = &arena.options.custom;
    let mut libraries = [arena.options.peers()?, both_apis(arena, false)].concat();
    if custom.transport() == Transport::Shm {
        libraries.push(Library::Oxccl(Oxccl { shared_buffers: true, ..Oxccl::default() }));
    }
    let results = arena.race(libraries, (custom.ranks(), custom.transport()), custom.cells())?;
    Ok(Section::of(&results))
}

/// oxccl through Rust and through C, and the variants that the options ask for.
fn both_apis(arena: &Arena, shared_buffers: bool) -> Vec<Library> {
    let rust = Oxccl { shared_buffers, ..Oxccl::default() };
    let (c, variants) =
        (Oxccl { program: Program::C, ..rust.clone() }, arena.options.variants(&rust));
    [rust, c].into_iter().chain(variants).map(Library::Oxccl).collect()
}
