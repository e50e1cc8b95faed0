//! `oxccl plan`.

use std::num::NonZeroUsize;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use oxccl::Config;
use oxccl::inspect::{Collective, DataType, Format, Query, ReduceOp};
use oxccl_perf::parse_size;

use crate::{fail, positive, print::print};

const COLLECTIVES: &[(&str, Collective)] = &[
    ("all_reduce", Collective::ALL_REDUCE),
    ("all_gather", Collective::ALL_GATHER),
    ("reduce_scatter", Collective::REDUCE_SCATTER),
    ("broadcast", Collective::BROADCAST),
    ("reduce", Collective::REDUCE),
    ("alltoall", Collective::ALL_TO_ALL),
    ("gather", Collective::GATHER),
    ("scatter", Collective::SCATTER),
    ("barrier", Collective::BARRIER),
    ("scan", Collective::SCAN),
    ("exscan", Collective::EXSCAN),
];

const TYPES: &[(&str, DataType)] = &[
    ("int8", DataType::I8),
    ("uint8", DataType::U8),
    ("int16", DataType::I16),
    ("uint16", DataType::U16),
    ("int32", DataType::I32),
    ("uint32", DataType::U32),
    ("int64", DataType::I64),
    ("uint64", DataType::U64),
    ("half", DataType::F16),
    ("float", DataType::F32),
    ("double", DataType::F64),
    ("bfloat16", DataType::BF16),
    ("f8e4m3", DataType::F8E4M3),
    ("f8e5m2", DataType::F8E5M2),
];

const OPERATORS: &[(&str, ReduceOp)] = &[
    ("sum", ReduceOp::SUM),
    ("prod", ReduceOp::PRODUCT),
    ("max", ReduceOp::MAX),
    ("min", ReduceOp::MIN),
    ("avg", ReduceOp::AVERAGE),
    ("mulsum", ReduceOp::SCALED_SUM),
    ("and", ReduceOp::BIT_AND),
    ("or", ReduceOp::BIT_OR),
    ("xor", ReduceOp::BIT_XOR),
];

const FORMATS: &[(&str, Format)] =
    &[("text", Format::Text), ("json", Format::Json), ("dot", Format::Dot), ("svg", Format::Svg)];

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// The collective to show
    #[arg(value_parser = one_of(COLLECTIVES))]
    collective: Collective,
    /// The number of ranks
    #[arg(long, value_name = "N", value_parser = positive)]
    ranks: NonZeroUsize,
    /// The number of hosts, which ranks fill in order
    #[arg(long, value_name = "H", default_value = "1", value_parser = positive)]
    hosts: NonZeroUsize,
    /// The number of shared caches or NUMA nodes on each host, which its ranks fill in order
    #[arg(long, value_name = "D", default_value = "1", value_parser = positive)]
    domains: NonZeroUsize,
    /// Force an algorithm, as OXCCL_ALGO does
    #[arg(long, value_name = "A")]
    algo: Option<String>,
    /// The root, if the collective takes one
    #[arg(long, value_name = "R", default_value = "0")]
    root: usize,
    /// The size of the larger buffer; K, M and G are powers of 1024
    #[arg(long, value_name = "SIZE", default_value = "1M", value_parser = parse_size)]
    bytes: usize,
    /// The type of the elements
    #[arg(long = "type", value_name = "TYPE", default_value = "float", value_parser = one_of(TYPES))]
    data_type: DataType,
    /// The operator, if the collective takes one
    #[arg(long, default_value = "sum", value_parser = one_of(OPERATORS))]
    op: ReduceOp,
    /// Show this rank alone, in full
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// What to print
    #[arg(long, default_value = "text", value_parser = one_of(FORMATS))]
    format: Format,
}

impl Args {
    pub(crate) fn execute(self) -> u8 {
        let Self {
            collective,
            ranks,
            hosts,
            domains,
            algo,
            root,
            bytes,
            data_type,
            op,
            rank,
            format,
        } = self;
        let mut query = Query::new(collective, ranks.get());
        query.hosts = hosts.get();
        query.domains = domains.get();
        query.root = root;
        query.rank = rank;
        query.bytes = bytes;
        query.data_type = data_type;
        query.op = op;
        let config = algo.into_iter().fold(Config::new(), |config, algo| config.set("ALGO", algo));
        match config.inspect(&query) {
            Ok(report) => print(|out| out.write_all(report.render(format).as_bytes())),
            Err(error) => fail(&error),
        }
    }
}

fn one_of<T: Copy + Send + Sync>(
    table: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let find = |name: String| table.iter().find(|entry| entry.0 == name).map(|entry| entry.1);
    PossibleValuesParser::new(table.iter().map(|entry| entry.0))
        .try_map(move |name| find(name).ok_or("not one of the names"))
}
