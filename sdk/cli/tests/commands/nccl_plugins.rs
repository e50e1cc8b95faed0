//! `oxccl plugin check`, on plugins of NCCL's interface.

use std::{os::unix::fs::symlink, path::Path};

use oxccl_harness::{common::plugin_directory, nccl::CPlugin};

use crate::common::{expect_status, oxccl};

/// Asserts that `file` is run by `nccl-net`, and keeps every rule.
fn assert_conforms(file: &Path) {
    let mut check = oxccl("plugin check --largest 1M --connections 8 --patience 60");
    let (report, _) = expect_status(check.arg(file), 0);
    assert!(report.lines().all(|verdict| verdict.starts_with("ok ")), "{report}");
    assert!(report.contains("nccl-net (net)"), "{report}");
}

#[test]
fn a_mock_plugin_conforms() {
    assert_conforms(&CPlugin::new("mock_net.c", "libany.so", 12, &["DEVICES=2"]).file);
}

#[test]
fn an_old_plugin_that_blocks_and_gives_no_sizes_conforms() {
    assert_conforms(&CPlugin::mock(6, &["BLOCKS", "SIZELESS"]).file);
}

#[test]
fn the_dummy_conforms_under_one_of_nccls_names() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("libnccl-net-dummy.so");
    symlink(plugin_directory().join("external/liboxccl_dummy_net.so"), &file).unwrap();
    assert_conforms(&file);
}
