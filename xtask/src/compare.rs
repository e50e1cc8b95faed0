//! Builds and calls the comparison with the MPI libraries and Gloo.

use std::{ffi::OsStr, fs, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    peers, python,
    requirements::{Requirement, install_missing},
    suite::{RunPolicy, Suite},
    workspace::{self, Workspace, has_program},
};

/// The public model of the `models` row.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const NFT: Requirement = Requirement::debian("nftables", |_| has_program("nft"));

pub(crate) const SUITE: Suite = Suite {
    name: "compare",
    about: "the results of a brief `cargo xtask compare`; needs the peers, namespaces, tc and nft",
    requirements: &[
        Requirement::debian("iproute2", |_| has_program("tc")),
        Requirement::debian("util-linux", |_| has_program("unshare")),
        NFT,
        Requirement::debian("g++", |_| has_program("c++")),
        python::TORCH,
    ],
    when: RunPolicy::Changed(&[
        "benches/compare",
        "benches/hosts.sh",
        "sdk/cli/launch",
        "benches/perf",
        "benches/suite/src",
        "xtask/src/compare.rs",
        "xtask/src/peers.rs",
    ]),
    run: check,
};

pub(crate) const MODELS: Suite = Suite {
    name: "models",
    about: "the results of one round of `cargo xtask compare models`",
    requirements: SUITE.requirements,
    when: RunPolicy::Always,
    run: |workspace| run(workspace, &["models", "--rounds", "1", "--strict"]),
};

pub(crate) fn run(workspace: &Workspace, options: &[impl AsRef<OsStr>]) -> Result<()> {
    workspace.build_releases()?;
    let compare = |own: &[&OsStr]| {
        let mut command = Command::new(workspace.target.join("release/oxccl-compare"));
        command.args(own).arg("--peers-dir").arg(workspace.peers()).args(options);
        command
    };
    // The wheel takes a while to build. Bad options list nothing, and are reported below.
    let rows = compare(&["--list".as_ref()]).output()?.stdout;
    let has_row = |name: &str| String::from_utf8_lossy(&rows).lines().any(|row| row == name);
    if has_row("networks") {
        install_missing(workspace, [&NFT])?;
    }
    if !(has_row("torch") || has_row("models")) {
        return workspace::run(&mut compare(&[]));
    }
    let python = python::with_torch(workspace)?;
    if has_row("models") {
        fetch_model(&python)?;
    }
    workspace::run(compare(&["--python".as_ref(), python.as_ref()]).env("COMPARE_MODEL", MODEL))
}

/// Installs Transformers and downloads the model, since the comparison runs with no network.
fn fetch_model(python: &Path) -> Result<()> {
    let install = ["-m", "pip", "install", "--quiet", "transformers", "accelerate"];
    workspace::run(Command::new(python).args(install))?;
    let download = "import sys, huggingface_hub as hub; \
                    hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.safetensors'])";
    workspace::run(Command::new(python).args(["-c", download, MODEL]))
}

/// Checks that every library starts and computes correct results, in every row and in a custom
/// table. Also checks that a library on the wrong transport is detected. The times are printed, but
/// not compared with their targets.
fn check(workspace: &Workspace) -> Result<()> {
    peers::install(workspace)?;
    let brief = ["--rounds", "1", "--turn-ms", "1", "--timeout", "120", "--strict"];
    let directory = tempfile::tempdir()?;
    let chart = directory.path().join("speed.svg");
    run(workspace, &[&brief[..], &["--chart", &chart.to_string_lossy()]].concat())?;
    ensure!(fs::read_to_string(chart)?.contains("8 ranks on 2 cores"), "the chart lacks a row");

    let build = workspace.target.join("release/oxccl-compare-rank");
    let variants = ["--build", &build.to_string_lossy(), "--setting", "OXCCL_CHECKSUM=1"];
    let custom = ["--collective", "all", "--sizes", "8,64K", "--transport", "tcp"];
    run(workspace, &[&brief[..], &variants, &custom].concat())?;

    let mut wrong_transport = Command::new(workspace.target.join("release/oxccl-compare"));
    wrong_transport.args(brief).args(["--no-peers", "--sizes", "16M", "--transport", "tcp"]);
    let output_text = wrong_transport.args(["--setting", "OXCCL_SHM_DISABLE=0"]).output()?.stderr;
    let output_text = String::from_utf8_lossy(&output_text);
    ensure!(
        output_text.contains("did not go over TCP"),
        "shared memory passed for TCP: {output_text}"
    );
    Ok(())
}
