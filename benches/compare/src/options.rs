//! What to compare.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{ValueEnum, value_parser};

/// Times oxccl beside the MPI libraries, on f32 (summed, where the collective reduces)
#[derive(clap::Parser)]
#[command(name = "compare", bin_name = "cargo xtask compare")]
pub(crate) struct Options {
    /// The collectives, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "all_reduce")]
    #[arg(value_parser = PossibleValuesParser::new(COLLECTIVES.iter().chain(&["all"])))]
    collective: Vec<String>,
    /// The sizes of the larger buffer, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "8,1K,64K,1M,16M")]
    #[arg(value_parser = oxccl_perf::parse_size)]
    sizes: Vec<usize>,
    /// The ranks of each job; they are pinned unless they outnumber the cores
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(2..=1024))]
    ranks: u16,
    /// What carries the data
    #[arg(long, default_value = "shm")]
    pub(crate) transport: Transport,
    /// The peers, separated by commas [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    pub(crate) peers: Vec<Peer>,
    /// The turns that each library takes at each size
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u16).range(1..))]
    pub(crate) rounds: u16,
    /// How long a turn should last, in milliseconds
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    pub(crate) turn_ms: u16,
    /// Drop a peer whose turn takes more seconds than this
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u16).range(1..))]
    pub(crate) timeout: u16,
    /// Fail if a peer is dropped
    #[arg(long)]
    pub(crate) strict: bool,
    /// Where `cargo xtask setup` installed the peers
    #[arg(long, hide = true, default_value = "target/peers")]
    pub(crate) peers_dir: PathBuf,
}

const COLLECTIVES: &[&str] =
    &["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "alltoall"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Transport {
    /// Whatever each library does best on one host
    Shm,
    /// TCP on loopback
    Tcp,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Peer {
    Openmpi,
    /// Open MPI with UCC's collectives
    Ucc,
    Mpich,
    Intel,
}

/// A row of the table: a collective at a size.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    pub(crate) collective: &'static str,
    /// The elements in a block.
    pub(crate) count: usize,
    /// The elements in the larger buffer.
    pub(crate) length: usize,
}

impl Options {
    pub(crate) fn ranks(&self) -> usize {
        self.ranks.into()
    }

    /// Each size is rounded down to whole blocks, but up to one element a block.
    pub(crate) fn cells(&self) -> Result<Vec<Cell>> {
        let in_range = |size| (1..=1 << 30).contains(size);
        ensure!(self.sizes.iter().all(in_range), "sizes must be from 1 byte to 1G");
        let is_chosen = |name: &str| self.collective.iter().any(|it| it == name || it == "all");
        let mut cells = Vec::new();
        for &collective in COLLECTIVES.iter().filter(|name| is_chosen(name)) {
            let blocks = match collective {
                "all_gather" | "reduce_scatter" | "alltoall" => self.ranks(),
                _ => 1,
            };
            for size in &self.sizes {
                let count = (size / size_of::<f32>() / blocks).max(1);
                cells.push(Cell { collective, count, length: count * blocks });
            }
        }
        Ok(cells)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.length * size_of::<f32>();
        let units = [(1 << 20, "MiB"), (1 << 10, "KiB")];
        let (size, unit) =
            units.into_iter().find(|&(size, _)| bytes.is_multiple_of(size)).unwrap_or((1, "B"));
        write!(f, "{} {} {unit}", self.collective, bytes / size)
    }
}
