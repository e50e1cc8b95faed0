//! The figures that oxccl is held to, and how each is measured.

mod abstraction;
mod costs;
mod leads;

use anyhow::Result;

use crate::{
    contest::Arena,
    libraries::{Library, Oxccl, Program, Transport},
    options::Row,
    report::Section,
};

impl Row {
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
