//! Calls across the plugin boundary, into the same plugin linked in and loaded from a file.

use std::{
    env,
    hint::black_box,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use criterion::Criterion;
use oxccl_abi::{AlgorithmBox, Call, Collective, DataType, Facts, Host, HostArc, LogLevel};
use oxccl_loader::Loaded;

#[derive(Clone)]
struct NoSettings;

impl Host for NoSettings {
    fn setting(&self, _: RStr<'_>) -> ROption<RString> {
        ROption::RNone
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

fn start(loaded: &Loaded) -> Vec<AlgorithmBox> {
    loaded.plugin.algorithms(HostArc::from_ptr(RArc::new(NoSettings), TD_Opaque)).unwrap().into()
}

/// The built-in algorithms.
pub(crate) fn linked_in() -> Vec<AlgorithmBox> {
    start(&Loaded::linked(&oxccl_algorithms::ENTRY).unwrap())
}

/// The same, from the file that the tests are given, or else from one that is built now.
fn loaded() -> Vec<AlgorithmBox> {
    let build = || {
        let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--release", "--package", "oxccl-plugin-files"]);
        cargo.args(["--example", "oxccl_algorithms", "--target-dir"]).arg(target);
        assert!(cargo.status().unwrap().success(), "cannot build the plugin");
        target.join("release/examples")
    };
    let directory = env::var_os("OXCCL_TEST_PLUGINS").map_or_else(build, PathBuf::from);
    start(&Loaded::open(&directory.join("liboxccl_algorithms.so")).unwrap())
}

pub(crate) fn run(criterion: &mut Criterion) {
    let call = Call::new(Collective::ALL_REDUCE, DataType::F32, 2);
    let hosts = [0; 2];
    let facts = Facts::new(&hosts, true);
    for (name, plugin) in [("linked in", linked_in as fn() -> _), ("loaded", loaded)] {
        // A filter may leave these out, and then nothing is built.
        let one_shot =
            LazyLock::new(|| plugin().into_iter().find(|it| it.name() == "oneshot").unwrap());
        let mut group = criterion.benchmark_group(format!("boundary/{name}"));
        group.bench_function("name", |b| {
            let algorithm = &*one_shot;
            b.iter(|| black_box(algorithm).name());
        });
        group.bench_function("cost", |b| {
            let algorithm = &*one_shot;
            b.iter(|| algorithm.cost(black_box(&call), &facts).unwrap().unwrap());
        });
        group.bench_function("plan", |b| {
            let algorithm = &*one_shot;
            b.iter(|| algorithm.plan(black_box(&call), &facts, 0).unwrap());
        });
    }
}
