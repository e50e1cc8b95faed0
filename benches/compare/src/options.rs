//! What to compare.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, ValueEnum, builder::PossibleValuesParser, value_parser};

use crate::{
    cell::{BenchCase, COLLECTIVES},
    libraries::{JobTransport, Library, Mpi, MpiKind, Oxccl, RankProgram},
};

/// Times oxccl beside its peers, and prints each figure beside its target
#[derive(clap::Parser)]
#[command(name = "compare", bin_name = "cargo xtask compare")]
#[command(group = ArgGroup::new("custom").multiple(true).conflicts_with_all(["rows", "chart"]))]
pub(crate) struct CompareOptions {
    /// The rows to measure [default: all but models]
    rows: Vec<Row>,
    /// The MPI libraries, separated by commas [default: all that are installed]
    #[arg(long, value_delimiter = ',')]
    peers: Vec<MpiKind>,
    /// Leave the MPI libraries out
    #[arg(long, conflicts_with_all = ["peers", "chart"])]
    no_peers: bool,
    /// Also time this other build of oxccl-compare-rank; may be repeated
    #[arg(long, value_name = "PROGRAM")]
    build: Vec<PathBuf>,
    /// Also time oxccl with these variables, separated by spaces; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_settings)]
    setting: Vec<ExtraSettings>,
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
    /// Draw the rows all-reduce, shared, tcp and crowded in this SVG file
    #[arg(long, value_name = "FILE")]
    pub(crate) chart: Option<PathBuf>,
    /// Where `cargo xtask setup` installed the peers
    #[arg(long, hide = true, default_value = "target/peers")]
    peers_dir: PathBuf,
    /// A Python that has PyTorch and oxccl
    #[arg(long, hide = true, default_value = "python3")]
    pub(crate) python: PathBuf,
    /// Only print the names of the rows that would be measured
    #[arg(long, hide = true)]
    pub(crate) list: bool,
    #[command(flatten, next_help_heading = "A table of your own, instead of the rows")]
    pub(crate) custom: CustomTable,
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct CustomTable {
    /// The collectives, on f32, separated by commas [default: all_reduce]
    #[arg(long, group = "custom", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(COLLECTIVES.iter().chain(&["all"])))]
    collective: Vec<String>,
    /// The sizes of the larger buffer, separated by commas [default: 8,1K,64K,1M,16M]
    #[arg(long, group = "custom", value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// The number of ranks in each job; they are pinned, and spread evenly if they outnumber the
    /// cores [default: 2]
    #[arg(long, group = "custom", value_parser = value_parser!(u16).range(2..=1024))]
    ranks: Option<u16>,
    /// The transport [default: shm]
    #[arg(long, group = "custom")]
    transport: Option<JobTransport>,
    /// Start the buffers at neither a page nor a cache line
    #[arg(long, group = "custom")]
    unaligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Row {
    /// All-reduce between 2 ranks over shared memory
    AllReduce,
    /// All-reduce between 2 ranks on oxccl's shared buffers
    Shared,
    /// The other collectives between 2 ranks over shared memory
    Collectives,
    /// All six collectives at sizes between the usual ones, with odd counts and unaligned buffers
    Between,
    /// All-reduce of bf16 between 2 ranks over shared memory
    Bf16,
    /// All-to-all between 2 ranks, with new counts in every call
    Changing,
    /// All-reduce between 2 ranks over loopback TCP
    Tcp,
    /// Latency and bandwidth of sends between 2 ranks, over shared memory and loopback TCP
    P2p,
    /// All-reduce among 8 ranks on 2 cores
    Crowded,
    /// All-reduce among 4 hosts on links of 1 Gbit/s
    Hosts,
    /// Two hosts on encrypted, capped and long links
    Networks,
    /// What reproducible sums cost on one host
    Reproducible,
    /// The processor time of an idle communicator
    Idle,
    /// One integer summed at a root through five API styles, against MPI_Reduce
    Abstraction,
    /// An MPI program on 2 ranks, with and without oxccl's interposer
    Interposer,
    /// PyTorch on 2 ranks, beside Gloo
    Torch,
    /// Generation and training of a public language model, beside Gloo; runs only if named
    Models,
}

impl Row {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("no row is hidden").get_name().into()
    }

    pub(crate) fn title(self) -> String {
        let value = self.to_possible_value().expect("no row is hidden");
        value.get_help().expect("every row is documented").to_string()
    }
}

pub(crate) const SIZES: &[usize] = &[8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];

#[derive(Clone)]
struct ExtraSettings(Vec<(String, String)>);

fn parse_settings(text: &str) -> Result<ExtraSettings> {
    let parse = |pair: &str| {
        let (name, value) = pair.split_once('=').filter(|(name, _)| !name.is_empty())?;
        Some((name.to_owned(), value.to_owned()))
    };
    let pairs: Option<Vec<_>> = text.split_whitespace().map(parse).collect();
    let pairs = pairs.filter(|pairs| !pairs.is_empty());
    pairs.map(ExtraSettings).context("expected a variable and its value, such as OXCCL_ALGO=ring")
}

fn parse_size(text: &str) -> Result<usize> {
    let size = oxccl_perf::parse_size(text).map_err(anyhow::Error::msg)?;
    ensure!((1..=1 << 30).contains(&size), "sizes must be from 1 byte to 1G");
    Ok(size)
}

impl CompareOptions {
    /// The rows to measure, which is none if a custom table was requested.
    pub(crate) fn rows(&self) -> Vec<Row> {
        let CustomTable { collective, sizes, ranks, transport, unaligned } = &self.custom;
        let is_custom = !collective.is_empty()
            || !sizes.is_empty()
            || ranks.is_some()
            || transport.is_some()
            || *unaligned;
        let is_default = |row: &Row| self.rows.is_empty() && *row != Row::Models;
        let is_chosen = |row: &Row| !is_custom && (is_default(row) || self.rows.contains(row));
        Row::value_variants().iter().copied().filter(is_chosen).collect()
    }

    /// The MPI libraries that take part.
    pub(crate) fn peers(&self) -> Result<Vec<Library>> {
        Ok(self.peers_among(MpiKind::value_variants())?.into_iter().map(Library::Mpi).collect())
    }

    /// Those of `kinds` that take part.
    pub(crate) fn peers_among(&self, kinds: &[MpiKind]) -> Result<Vec<Mpi>> {
        const HINT: &str = "run `cargo xtask setup`";
        let chosen: Vec<_> = kinds.iter().filter(|peer| self.is_chosen(peer)).collect();
        let mut libraries = Vec::new();
        for peer in &chosen {
            match peer.find(&self.peers_dir) {
                Some(mpi) => libraries.push(mpi),
                None if self.peers.is_empty() => {}
                None => bail!("{} is not installed; {HINT}", peer.name()),
            }
        }
        ensure!(chosen.is_empty() || !libraries.is_empty(), "no MPI library is installed; {HINT}");
        Ok(libraries)
    }

    /// The MPI libraries for this architecture that do not take part, each with the reason.
    pub(crate) fn peers_left_out(&self) -> Vec<String> {
        self.left_out_among(MpiKind::value_variants())
    }

    /// Like [`Self::peers_left_out`], for a row that needs only `kinds`.
    pub(crate) fn left_out_among(&self, kinds: &[MpiKind]) -> Vec<String> {
        let note = |peer: &MpiKind| match self.is_chosen(peer) {
            false => Some(format!("{} (not chosen)", peer.name())),
            true if peer.find(&self.peers_dir).is_some() => None,
            true => Some(format!("{} (not installed)", peer.name())),
        };
        kinds.iter().filter(|peer| peer.exists_here()).filter_map(note).collect()
    }

    fn is_chosen(&self, peer: &MpiKind) -> bool {
        !self.no_peers && (self.peers.is_empty() || self.peers.contains(peer))
    }

    /// The variants of `plain` that `--build` and `--setting` request.
    pub(crate) fn variants(&self, plain: &Oxccl) -> Vec<Oxccl> {
        let build = |(path, number): (&PathBuf, usize)| Oxccl {
            program: RankProgram::Build(path.clone(), number),
            ..plain.clone()
        };
        let set =
            |settings: &ExtraSettings| Oxccl { settings: settings.0.clone(), ..plain.clone() };
        self.build.iter().zip(1..).map(build).chain(self.setting.iter().map(set)).collect()
    }
}

impl CustomTable {
    pub(crate) fn ranks(&self) -> usize {
        self.ranks.unwrap_or(2).into()
    }

    pub(crate) fn transport(&self) -> JobTransport {
        self.transport.unwrap_or(JobTransport::Shm)
    }

    pub(crate) fn cells(&self) -> Vec<BenchCase> {
        let is_chosen = |name: &&str| self.collective.iter().any(|it| it == name || it == "all");
        let chosen: Vec<_> = COLLECTIVES.iter().copied().filter(is_chosen).collect();
        let collectives = if chosen.is_empty() { &COLLECTIVES[..1] } else { &chosen };
        let sizes = if self.sizes.is_empty() { SIZES } else { &self.sizes };
        let cells = BenchCase::grid(collectives, sizes, self.ranks()).into_iter();
        cells.map(|cell| if self.unaligned { cell.unaligned() } else { cell }).collect()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn rows(args: &[&str]) -> Option<Vec<Row>> {
        Some(CompareOptions::try_parse_from([&["compare"], args].concat()).ok()?.rows())
    }

    #[test]
    fn a_run_is_of_the_usual_rows_of_those_named_or_of_a_custom_table() {
        let usual = rows(&["--rounds", "3"]).unwrap();
        assert_eq!([usual, rows(&["models"]).unwrap()].concat(), Row::value_variants());
        assert_eq!(rows(&["tcp", "shared", "tcp"]).unwrap(), [Row::Shared, Row::Tcp]);
        assert_eq!(rows(&["--ranks", "2", "--sizes", "8"]).unwrap(), []);
    }

    #[test]
    fn a_peer_is_left_out_if_it_is_not_chosen_or_not_installed() {
        let directory = tempfile::tempdir().unwrap();
        let left_out = |peers: &str| {
            let args = ["compare", "--peers-dir", directory.path().to_str().unwrap(), peers];
            CompareOptions::parse_from(args).peers_left_out()
        };
        let intel = cfg!(target_arch = "x86_64")
            .then_some(["Intel MPI (not installed)", "oneCCL (not chosen)"]);
        let programs = directory.path().join("openmpi/bin");
        std::fs::create_dir_all(&programs).unwrap();
        for name in ["mpicc", "mpiexec"] {
            std::fs::write(programs.join(name), "").unwrap();
        }
        let expected: Vec<_> =
            ["MPICH (not chosen)"].into_iter().chain(intel.into_iter().flatten()).collect();
        assert_eq!(left_out("--peers=openmpi,ucx,ucc,intel"), expected);
        assert_eq!(left_out("--no-peers")[0], "Open MPI (not chosen)");
    }

    #[test]
    fn what_makes_no_sense_is_refused() {
        let bad: [&[&str]; 5] = [
            &["tcp", "--sizes", "8"],
            &["--sizes", "0"],
            &["--sizes", "2G"],
            &["--setting", "ring"],
            &["--setting", " "],
        ];
        bad.iter().for_each(|args| assert_eq!(rows(args), None, "{args:?}"));
    }
}
