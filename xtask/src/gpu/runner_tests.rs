//! Tests how the bundle's script runs tests, with stages that need no driver.

use std::{fs, path::Path, process::Command};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../plugins/gpu/bundle");

/// Runs the script in `directory` with these `stages`. Returns its exit code and its summary.
fn run(directory: &Path, stages: &str, arguments: &[&str]) -> (i32, Vec<String>) {
    for name in ["run", "runner.sh"] {
        fs::copy(Path::new(SCRIPTS).join(name), directory.join(name)).unwrap();
    }
    fs::write(directory.join("stages.sh"), stages).unwrap();
    fs::create_dir_all(directory.join("plugins")).unwrap();
    fs::write(directory.join("plugins/liboxccl_cuda.so"), "").unwrap();
    let mut script = Command::new("bash");
    script.arg(directory.join("run")).arg("cuda").args(arguments);
    let status = script.env("OUT", directory.join("out")).output().unwrap().status;
    let summary = fs::read_to_string(directory.join("out/summary.txt")).unwrap_or_default();
    let words = |line: &str| Vec::from_iter(line.split_whitespace().take(3)).join(" ");
    (status.code().unwrap(), summary.lines().map(words).collect())
}

#[test]
fn the_limits_add_up_to_under_eight_minutes() {
    let listed = Command::new("bash").arg(format!("{SCRIPTS}/run")).arg("--list").output().unwrap();
    let listed = String::from_utf8(listed.stdout).unwrap();
    // A stage's last test gets one more second to die.
    let limit = |line: &str| line.split_once(' ').unwrap().1.parse::<u32>().unwrap() + 1;
    assert!((1..480).contains(&listed.lines().map(limit).sum::<u32>()), "{listed}");
}

#[test]
fn a_failure_or_a_hang_costs_only_its_own_test_and_leaves_a_log() {
    let stages = "stage_probe() {
        check fails 60 sh -c 'echo why; false'
        check hangs 1 sleep 600
        excuse='no GPU' check lacks 60 sh -c 'echo no GPU; sleep 600'
        check passes 60 true
    }
    stage_driver() { check_each 60 '' true; deadline=0; check late 60 true; }";
    let directory = tempfile::tempdir().unwrap();
    let (code, summary) = run(directory.path(), stages, &["--patience", "2", "driver", "probe"]);
    let probe = ["FAILED probe fails", "FAILED probe hangs", "skipped probe lacks"];
    let rest = ["passed probe passes", "FAILED driver true", "unrun driver late"];
    assert_eq!((code, summary), (1, [probe, rest].concat().into_iter().map(Into::into).collect()));
    let mut tar = Command::new("tar");
    tar.args(["-xzOf", "out/logs.tar.gz", "logs/probe-fails.log"]).current_dir(&directory);
    assert_eq!(tar.output().unwrap().stdout, b"why\n");
}

#[test]
fn stages_and_tests_can_be_chosen_and_a_wrong_choice_fails() {
    let stages = "stage_c() { check one 60 true; check two 60 false; }";
    let directory = tempfile::tempdir().unwrap();
    let run = |arguments| run(directory.path(), stages, arguments);
    assert_eq!(run(&["c", "--only", "^on"]), (0, vec!["passed c one".into()]));
    assert_eq!(run(&["c", "--only", "three"]), (1, vec![]));
    for wrong in [&["d"][..], &["c", "--patience", "0"], &["c", "--only"]] {
        assert_eq!(run(wrong).0, 2, "{wrong:?}");
    }
}
