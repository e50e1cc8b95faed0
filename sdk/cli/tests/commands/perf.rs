//! `oxccl perf`, as real jobs on this host.

use std::fs;
use std::process::Command;

use oxccl::inspect::{DataType, Query};
use oxccl_perf::Collective;
use serde_json::{Value, json};

use crate::common::{OXCCL, expect_status, oxccl};

fn rows(table: &str) -> Vec<Vec<&str>> {
    let lines = table.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_whitespace().collect()).collect()
}

/// Runs a job that must pass, and returns the five columns that name each row.
#[track_caller]
fn passing_rows(command: &mut Command) -> Vec<String> {
    let (table, _) = expect_status(command, 0);
    assert!(table.contains("\n# Out of bounds values : 0 OK\n"), "{table}");
    let name = |row: Vec<&str>| {
        assert_eq!((row.len(), row[8], row[12]), (13, "0", "0"), "{table}");
        row[..5].join(" ")
    };
    rows(&table).into_iter().map(name).collect()
}

#[test]
fn the_table_has_the_layout_of_nccl_tests() {
    let (table, _) = expect_status(&mut oxccl("perf all_reduce --np 2 -b 8 -e 1K -f 8"), 0);
    let titles = "\
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)        
           8             2     float     sum      -1  ";
    assert!(table.contains(titles), "{table}");
    assert!(table.contains("minBytes 8 maxBytes 1024 step: 8(factor) warmup iters: 1 iters: 20"));
    assert_eq!(table.matches("#  Rank ").count(), 2);
    assert!(table.lines().filter(|line| !line.starts_with('#')).all(|line| line.len() == 118));
    assert_eq!(rows(&table).iter().map(|row| row[0]).collect::<Vec<_>>(), ["8", "64", "512"]);
    let average = table.split("\n# Avg bus bandwidth    : ").nth(1).unwrap();
    assert!(average.lines().next().unwrap().trim().parse::<f64>().unwrap() > 0.0);
}

#[test]
fn a_sweep_goes_from_8_bytes_to_16_mebibytes_and_names_what_carried_it() {
    let (table, _) =
        expect_status(&mut oxccl("perf all_reduce --np 2 --sweep -d double -n 1 -w 0 -c 0"), 0);
    let sizes = rows(&table).into_iter().map(|row| row[0].parse::<usize>().unwrap());
    assert!(sizes.eq((3..=24).map(|power| 1 << power)), "{table}");
    assert!(
        table.contains("#wrong  algorithm\n") && table.contains("\n# Transport            : shm\n")
    );
    for row in [&rows(&table)[0], &rows(&table)[21]] {
        let mut query = Query::new(oxccl::inspect::Collective::ALL_REDUCE, 2);
        query.bytes = row[0].parse().unwrap();
        query.data_type = DataType::F64;
        assert_eq!(row[13..], [oxccl::Config::new().inspect(&query).unwrap().algorithm]);
    }
}

#[test]
fn flags_and_settings_steer_a_sweep_and_the_json_says_what_ran() {
    let directory = tempfile::tempdir().unwrap();
    let sweep = |name: &str, flags: &str| {
        let mut command = oxccl(&format!("perf {name} --np 2 --sweep {flags} -J {name}"));
        command.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
        let (table, _) = expect_status(command.env("NCCL_ALGO", "ring").current_dir(&directory), 0);
        assert!(table.contains("\n# Transport            : socket\n"), "{table}");
        let report: Value =
            serde_json::from_slice(&fs::read(directory.path().join(name)).unwrap()).unwrap();
        assert_eq!(report["transports"], json!(["socket"]));
        let row = |row: &Value| json!([row["size"], row["algorithm"], row["actual_iterations"]]);
        Vec::from_iter(report["results"].as_array().unwrap().iter().map(row))
    };
    assert_eq!(
        sweep("all_reduce", "-b 64 -e 128 -n 3"),
        [json!([64, "ring", 3]), json!([128, "ring", 3])]
    );
    assert_eq!(sweep("sendrecv", "-e 40 -i 32 -n 1"), [json!([8, null, 1]), json!([40, null, 1])]);
    assert!(sweep("reduce", "-e 8")[0][2].as_u64().unwrap() >= 20);
}

#[test]
fn each_collective_rounds_and_labels_its_rows() {
    for (collective, row) in [
        ("all_reduce", "1000 250 float sum -1"),
        ("all_gather", "960 80 float none -1"),
        ("reduce_scatter", "960 80 float sum -1"),
        ("broadcast", "1000 250 float none 2"),
        ("reduce", "1000 250 float sum 2"),
        ("alltoall", "960 80 float none -1"),
        ("gather", "960 80 float none 2"),
        ("scatter", "960 80 float none 2"),
        ("sendrecv", "1000 250 float sum -1"),
        ("scan", "1000 250 float sum -1"),
        ("exscan", "1000 250 float sum -1"),
    ] {
        let words = format!("perf {collective} --np 3 -b 1003 -e 1003 -r 2 -n 2");
        assert_eq!(passing_rows(&mut oxccl(&words)), [row]);
    }
}

#[test]
fn a_scan_passes_with_every_type_and_every_operator_but_the_average() {
    let rows = |collective| {
        passing_rows(&mut oxccl(&format!(
            "perf {collective} --np 5 -b 4K -e 4K -n 1 -o all -d all"
        )))
    };
    let mut expected = rows("all_reduce");
    expected.retain(|row| !row.contains("avg"));
    assert_eq!([rows("scan"), rows("exscan")], [expected.clone(), expected]);
}

#[test]
fn every_collective_passes_from_no_bytes_up_on_shared_buffers_over_tcp_and_alone() {
    for collective in Collective::NAMES {
        let perf = |flags| oxccl(&format!("perf {collective} -b 0 -e 256K -f 64 -n 2 {flags}"));
        let mut tcp = perf("--np 2");
        tcp.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
        for mut command in [perf("--np 2 --shared"), tcp, perf("")] {
            assert_eq!(passing_rows(&mut command).len(), 5, "{command:?}");
        }
    }
}

#[test]
fn all_takes_every_type_operator_and_root() {
    let rows = passing_rows(&mut oxccl("perf reduce --np 3 -b 2K -e 2K -n 1 -d all -o all -r all"));
    assert_eq!(rows.len(), (8 * 9 + 6 * 6) * 3);
    assert_eq!(rows[..2], ["2048 2048 int8 sum 0", "2048 2048 int8 sum 1"]);
    assert_eq!(rows.last().unwrap(), "2048 2048 f8e5m2 mulsum 2");
}

#[test]
fn results_stay_exact_on_more_ranks_than_narrow_types_can_count() {
    let words = "perf all_reduce --np 9 -b 1K -e 1K -n 1 -w 0 -d f8e5m2 -o all";
    assert_eq!(passing_rows(&mut oxccl(words)).len(), 6);
}

#[test]
fn it_is_one_rank_of_a_launchers_job_and_takes_the_long_flags() {
    let flags = "perf broadcast --minbytes 1k --maxbytes=2k --stepbytes 512 --stepfactor 1 --iters 2 \
                 --warmup_iters 0 --check 2 --op max --datatype half --root 1";
    let rows = passing_rows(oxccl("run --np 2 --").arg(OXCCL).args(flags.split_whitespace()));
    assert_eq!(rows, ["1024 512 half none 1", "1536 768 half none 1", "2048 1024 half none 1"]);
}

#[test]
fn unchecked_results_are_marked() {
    let (table, _) = expect_status(&mut oxccl("perf all_reduce -b 8 -e 8 -c 0"), 0);
    assert_eq!([rows(&table)[0][8], rows(&table)[0][12]], ["N/A", "N/A"]);
}

#[test]
fn wrong_values_fail_the_run() {
    // Both sizes make 16 elements, so the calls match; but each size has data of its own.
    let script = r#"size=$((64 + RANK)); exec "$0" perf all_gather -b $size -e $size"#;
    let (table, err) = expect_status(oxccl("run --np 2 sh -c").args([script, OXCCL]), 1);
    assert_eq!([rows(&table)[0][8], rows(&table)[0][12]], ["16", "16"]);
    assert!(table.contains("\n# Out of bounds values : 4 FAILED\n"), "{table}");
    assert!(err.contains("32 elements came out wrong"), "{err}");
}

#[test]
fn the_json_report_has_the_results_and_no_secrets_and_keeps_earlier_ones() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("report.json");
    fs::write(&path, "earlier").unwrap();
    let mut command = oxccl("perf all_gather --np 2 -b 1K -e 2K -f 2 -J");
    command.arg(&path).envs([("OXCCL_P2P_DISABLE", "1"), ("SOME_PASSWORD", "x")]);
    expect_status(&mut command, 0);
    assert_eq!(fs::read_to_string(&path).unwrap(), "earlier");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);

    let text = fs::read_to_string(directory.path().join("report.json.0")).unwrap();
    assert!(text.contains("OXCCL_P2P_DISABLE=1"), "{text}");
    assert!(!text.contains("OXCCL_JOB_KEY") && !text.contains("SOME_PASSWORD"), "{text}");
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["args"][2], "all_gather");
    assert_eq!(report["config"]["step_factor"], 2);
    assert_eq!(report["config"]["devices"][1]["rank"], 1);
    assert_eq!(report["out_of_bounds"], json!({"count": 0, "okay": "true"}));
    let row = &report["results"][1];
    assert_eq!(
        [&row["size"], &row["count"], &row["root"]],
        [&json!(2048), &json!(256), &json!("    -1")]
    );
    let [time, algbw, busbw, wrong] =
        ["time", "alg_bw", "bus_bw", "nwrong"].map(|key| row["in_place"][key].as_f64().unwrap());
    assert!((algbw * time / 2.048 - 1.0).abs() < 1e-9 && (algbw / busbw - 2.0).abs() < 1e-9);
    assert_eq!(wrong, 0.0);
}

#[test]
fn an_unwritable_report_fails_before_the_run() {
    let directory = tempfile::tempdir().unwrap();
    for path in [directory.path().join("missing/report.json"), directory.path().to_owned()] {
        let mut launched = oxccl("run --np 2 --");
        launched.args([OXCCL, "perf", "reduce", "-J"]);
        for mut command in [oxccl("perf reduce --np 2 -J"), launched] {
            let (table, err) = expect_status(command.arg(&path), 1);
            assert_eq!(table, "");
            assert_eq!(err.matches("cannot write the JSON report").count(), 1, "{err}");
        }
    }
}

#[test]
fn a_chart_is_drawn_or_refused_before_the_run() {
    let directory = tempfile::tempdir().unwrap();
    let run = |path: &str, status| {
        let mut command = oxccl(&format!("perf reduce --np 2 -b 0 -e 1K -f 4 -n 1 --plot {path}"));
        expect_status(command.current_dir(&directory), status)
    };
    run("chart.png", 0);
    assert!(fs::read(directory.path().join("chart.png")).unwrap().starts_with(b"\x89PNG"));
    let (table, err) = run("absent/chart.png", 1);
    assert!(table.is_empty() && err.contains("cannot write the chart"), "{err}");
}

#[test]
fn bad_flags_are_explained_once() {
    for (flags, explanation) in [
        ("allreduce", "possible values: all_reduce, "),
        ("reduce --np 0", "1 or more"),
        ("reduce --np 2 -b 8X", "such as 512"),
        ("reduce --np 2 -b -8", "such as 512"),
        ("reduce --np 2 -e 1M", "is more than -e"),
        ("reduce --np 2 -e 99999999G", "do not fit"),
        ("reduce --np 2 -b 8 -i 0", "never grow"),
        ("reduce --np 2 -f 0", "1 or more"),
        ("reduce --np 2 -n 0", "1 or more"),
        ("reduce --np 2 -w -1", "0 or more"),
        ("reduce --np 2 -o mean", "sum, prod"),
        ("reduce --np 2 -d f32", "half, float"),
        ("reduce --np 2 -o xor", "takes integers, not float"),
        ("reduce --np 2 -r 2", "whose last is 1"),
        ("reduce --np 2 --plot chart.svg", "must end in .png"),
        ("reduce -r 1", "whose last is 0"),
    ] {
        let (table, err) = expect_status(&mut oxccl(&format!("perf {flags}")), 2);
        assert_eq!((&*table, err.matches(explanation).count()), ("", 1), "{flags}: {err}");
    }
}

#[test]
fn only_the_collective_that_was_asked_for_warns_of_a_fallback() {
    let warnings = |words: &str| {
        let (_, err) = expect_status(oxccl(words).env("NCCL_ALGO", "doubling"), 0);
        Vec::from_iter(err.lines().filter(|line| line.contains("NCCL_ALGO")).map(String::from))
    };
    assert_eq!(warnings("perf all_reduce --np 2 -b 64 -e 128"), [""; 0]);
    assert_eq!(warnings("perf sendrecv --np 2 -b 64 -e 128"), [""; 0]);
    let found = warnings("perf alltoall --np 2 -b 64 -e 128");
    assert!(!found.is_empty() && found.iter().all(|it| it.contains("all_to_all")), "{found:?}");
}
