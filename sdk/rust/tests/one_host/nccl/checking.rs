//! The conformance kit, on plugins of NCCL's interface.

use std::{env, os::unix::fs::symlink, path::Path, time::Duration};

use oxccl::unstable::{CheckOptions, Finding, check_plugin};

use super::{Built, dummy};
use crate::common::{assert_passed, config, is_rank, ranks};

/// Asserts that `file` is run by `nccl-net`, and keeps every rule. The kit starts the calling test
/// again for each rule, so that happens in a process which is told of the file.
fn assert_conforms<T>(build: impl FnOnce() -> T, file: impl FnOnce(&T) -> &Path) {
    if !is_rank() {
        let (built, mut rank) = (build(), ranks(1, |_| Vec::new()).remove(0));
        return assert_passed(&rank.env("FILE", file(&built)).output().unwrap());
    }
    let mut options = CheckOptions::default();
    (options.largest, options.connections) = (1 << 20, 8);
    options.patience = Duration::from_secs(60);
    let file = env::var_os("FILE").unwrap();
    let report = check_plugin(&config(), file.as_ref(), options, |_| {}).unwrap();
    assert!(report.verdicts.iter().all(|v| matches!(v.finding, Finding::Kept(_))), "{report}");
    assert!(report.to_string().contains("nccl-net (net)"), "{report}");
}

#[test]
fn a_fussy_plugin_conforms() {
    assert_conforms(|| Built::new("fussy.c", "libany.so", 12, &["DEVICES=2"]), |built| &built.file);
}

#[test]
fn an_old_plugin_that_blocks_and_gives_no_sizes_conforms() {
    assert_conforms(|| Built::fussy(6, &["BLOCKS", "SIZELESS"]), |built| &built.file);
}

#[test]
fn the_dummy_conforms_under_one_of_nccls_names() {
    let link = || {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("libnccl-net-dummy.so");
        symlink(dummy(), &file).unwrap();
        (folder, file)
    };
    assert_conforms(link, |(_, file)| file);
}
