//! `oxccl info`.

use std::fs;

use serde_json::{Value, json};

use crate::common::{expect_status, oxccl};

const ONE_SWITCH: &str = r#"<system version="1">
  <cpu numaid="0">
    <pci busid="eeee:00:01.0" class="0x060400">
      <pci busid="e001:00:00.0" class="0x030200"/>
      <pci busid="e002:00:00.0" class="0x030200"/>
      <pci busid="e003:00:00.0"><nic><net name="near0"/><net name="near1"/></nic></pci>
    </pci>
  </cpu>
  <cpu numaid="1"><nic><net name="far&#10;0"/></nic></cpu>
</system>"#;

fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item[key] == value).unwrap()
}

#[test]
fn each_gpu_gets_an_adapter_under_its_switch() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, ONE_SWITCH).unwrap();
    let run = |words| expect_status(oxccl(words).env("NCCL_TOPO_FILE", file.path()), 0).0;
    let info: Value = serde_json::from_str(&run("info --json")).unwrap();
    assert_eq!(info["devices"][1]["rails"], json!(["near0", "near1"]));
    assert_eq!(info["devices"][2]["rails"], json!(["near1", "near0"]));
    let from_gpu = info["distances"][1].as_array().unwrap();
    assert_eq!(json!(from_gpu[1..3]), json!([null, "PIX"]));
    assert_eq!(json!(from_gpu[from_gpu.len() - 3..]), json!(["PIX", "PIX", "SYS"]));

    let text = run("info");
    assert!(text.lines().any(|line| line.starts_with("GPU1") && line.ends_with("near1 near0")));
    assert!(text.contains(r"far\n0"), "{text}");
}

#[test]
fn it_says_why_a_plugin_is_not_used() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("liboxccl_broken.so");
    fs::write(&file, "no library").unwrap();
    let mut command = oxccl("info --json");
    command.env("OXCCL_PLUGIN_PATH", directory.path());
    command.envs([("NCCL_SOCKET_IFNAME", "absent0"), ("OXCCL_SHM_DISABLE", "1")]);
    let info: Value = serde_json::from_str(&expect_status(&mut command, 0).0).unwrap();
    let why = |key, value| find(&info["plugins"], key, value)["unused"].as_str();
    assert!(why("name", "socket").unwrap().contains("absent0"));
    assert!(why("name", "shm").unwrap().contains("SHM_DISABLE"));
    assert!(why("origin", file.to_str().unwrap()).is_some());
    assert_eq!(why("name", "algorithms"), None);
}

#[test]
fn settings_have_their_source_and_the_key_is_hidden() {
    let mut command = oxccl("info");
    command.envs([("NCCL_P2P_DISABLE", "1"), ("OXCCL_JOB_KEY", "swordfish and a marlin")]);
    let text = expect_status(&mut command, 0).0;
    let line = text.lines().find(|line| line.starts_with("P2P_DISABLE")).unwrap();
    assert!(line.contains(" 1 ") && line.contains("NCCL_P2P_DISABLE"), "{line}");
    assert!(!text.contains("swordfish"), "{text}");
}

#[test]
fn a_bad_setting_stops_other_commands_and_is_shown_among_the_rest() {
    let expected = r#"OXCCL_CHECKSUM="always" in the environment is invalid"#;
    let (text, error) = expect_status(oxccl("info").env("OXCCL_CHECKSUM", "always"), 1);
    let line = text.lines().find(|line| line.starts_with("CHECKSUM")).unwrap();
    assert!(line.contains("is invalid") && error.contains(expected), "{line}\n{error}");
    for words in ["perf all_reduce", "plan all_reduce --ranks 2"] {
        let (_, error) = expect_status(oxccl(words).env("OXCCL_CHECKSUM", "always"), 1);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_error_spells_out_control_characters() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("\x1b[2J\nforged");
    fs::write(&file, "OXCCL_TIMEOUT=soon").unwrap();
    let (_, error) = expect_status(oxccl("perf all_reduce").env("OXCCL_CONF_FILE", file), 1);
    assert!(error.contains(r"\u{1b}[2J\nforged:1 is invalid"), "{error:?}");
}

#[test]
fn a_file_that_is_endless_or_too_large_is_refused() {
    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len((1 << 20) + 1).unwrap();
    let large = large.path().to_str().unwrap();
    for (path, cause) in [("/dev/zero", "not a regular file"), (large, "larger than 1 MiB")] {
        let (_, error) = expect_status(oxccl("info").env("NCCL_TOPO_FILE", path), 1);
        assert!(error.contains(path) && error.contains(cause), "{error}");
    }
}
