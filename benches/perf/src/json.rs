//! The report of `-J`, in version 3 of nccl-tests' layout, where truth values are strings.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::results::{Measurement, RankProcessInfo, RunSummary, SizeResult};
use crate::{Error, PerfOptions};

pub(crate) struct JsonReport {
    file: File,
    path: PathBuf,
    start_time: String,
    results: Vec<Value>,
}

/// Checks that a report could be written, and leaves nothing behind.
pub(crate) fn check_writable(path: &Path) -> Result<(), Error> {
    // Skip pipes: the reader would take the closing of the test file for the end of the report.
    if is_stream(path) {
        return Ok(());
    }
    fs::remove_file(JsonReport::create(path)?.path).map_err(unwritable(path))
}

impl JsonReport {
    /// Creates `path`; if that is an earlier report, the first free one of `path.0`, `path.1`, ...
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let (file, path) = open(path).map_err(unwritable(path))?;
        Ok(Self { file, path, start_time: now(), results: Vec::new() })
    }

    pub(crate) fn add(&mut self, row: &SizeResult) {
        self.results.push(json!({
            "size": row.bytes,
            "count": row.count,
            "type": row.series.data_type.name(),
            "redop": row.operator_name(),
            "root": format!("{:6}", row.root()),
            "out_of_place": figures(&row.out_of_place),
            "in_place": figures(&row.in_place),
            "actual_iterations": row.iterations,
            "algorithm": row.algorithm,
            "experiment_name": "",
        }));
    }

    /// Writes the report, and says where on `out`.
    pub(crate) fn finish(
        mut self,
        out: &mut dyn Write,
        options: &PerfOptions,
        ranks: &[RankProcessInfo],
        summary: &RunSummary,
    ) -> Result<(), Error> {
        let report = json!({
            "version": 3,
            "start_time": self.start_time,
            "args": options.command_line,
            "env": settings(),
            "nccl_version": version_code(),
            "config": config(options, ranks),
            "results": self.results,
            "transports": summary.transports,
            "out_of_bounds": {
                "count": summary.wrong.outputs,
                "okay": (summary.wrong.outputs == 0).to_string(),
            },
            "average_bus_bandwidth": {
                "bandwidth": summary.average_bus_bandwidth(),
                "okay": "unchecked",
            },
            "errors": [],
            "end_time": now(),
        });
        self.file.write_all(format!("{report}\n").as_bytes()).map_err(unwritable(&self.path))?;
        Ok(writeln!(out, "# Wrote the JSON report to {}", self.path.display())?)
    }
}

fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

fn open(path: &Path) -> io::Result<(File, PathBuf)> {
    if is_stream(path) || path.is_dir() {
        return Ok((File::options().write(true).open(path)?, path.to_owned()));
    }
    let mut candidate = path.to_owned();
    let mut number = 0u64;
    loop {
        match File::create_new(&candidate) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                candidate = path.with_added_extension(number.to_string());
                number += 1;
            }
            created => return Ok((created?, candidate)),
        }
    }
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::Json { path: path.to_owned(), cause }
}

fn config(options: &PerfOptions, ranks: &[RankProcessInfo]) -> Value {
    let device = |(rank, process): (usize, &RankProcessInfo)| {
        json!({
            "rank": rank,
            "group": 0,
            "pid": process.pid,
            "hostname": process.host,
            "device": process.device.0,
            "device_hex": process.device.1,
            "device_info": process.device.2,
        })
    };
    let (step_key, step) = match options.step_factor.get() {
        1 => ("step_bytes", options.step_bytes),
        factor => ("step_factor", factor),
    };
    json!({
        "nthreads": 1,
        "ngpus": 1,
        "minimum_bytes": options.min_bytes,
        "maximum_bytes": options.max_bytes,
        step_key: step,
        "warmup_iters": options.warmup_iterations,
        "iterations": options.iterations,
        "aggregated_iterations": 1,
        "validation": options.checks,
        "graph": options.graph_launches,
        "blocking_collectives": options.device.is_none().to_string(),
        "per_iter_timing": "false",
        "per_iter_skip": 0,
        "parallel_init": "false",
        "devices": ranks.iter().enumerate().map(device).collect::<Value>(),
    })
}

fn figures(figures: &Measurement) -> Value {
    json!({
        "time": figures.microseconds,
        "alg_bw": figures.algorithm_bandwidth,
        "bus_bw": figures.bus_bandwidth,
        "nwrong": figures.wrong.map(|wrong| wrong.elements as f64),
    })
}

/// The variables that configure the library. Reports are often shared, so the job key and the rest
/// of the environment are left out.
fn settings() -> Vec<String> {
    let entries =
        env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    entries
        .filter(|entry| entry.starts_with("OXCCL_") || entry.starts_with("NCCL_"))
        .filter(|entry| !entry.starts_with("OXCCL_JOB_KEY="))
        .collect()
}

/// oxccl's version in NCCL's encoding, where 2.28.9 is 22809.
fn version_code() -> u32 {
    let parts = env!("CARGO_PKG_VERSION").split(['.', '-']).take(3);
    parts.fold(0, |code, part| code * 100 + part.parse().unwrap_or(0))
}

fn now() -> String {
    chrono::Local::now().format("%Y-%m-%d %H:%M:%S").to_string()
}
