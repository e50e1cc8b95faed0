//! Where plugins are found, and what bad ones do.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use oxccl::{ErrorKind, Sum};
use tempfile::TempDir;

use crate::{
    common::{TestTransport, assert_passed, config, is_rank, plugin_directory, ranks, threads},
    support::{assert_fails, assert_usable},
};

/// A directory on the file system of the test program, which can then be linked into it.
fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn install(directory: &Path, plugins: &[&str]) {
    fs::create_dir_all(directory).unwrap();
    for file in plugins.iter().map(|name| format!("liboxccl_{name}.so")) {
        std::os::unix::fs::symlink(plugin_directory().join(&file), directory.join(file)).unwrap();
    }
}

#[test]
fn the_path_comes_first_then_the_installed_directory_then_what_is_linked_in() {
    if is_rank() {
        let root = PathBuf::from(env::var_os("ROOT").unwrap()).canonicalize().unwrap();
        threads(&config(), 2, |world| {
            let directory = |name: &str| {
                let plugin = world.plugins().iter().find(|plugin| plugin.name == name).unwrap();
                plugin.file.as_ref().map(|file| file.parent().unwrap().canonicalize().unwrap())
            };
            let expected =
                ["first", "second", "lib/oxccl"].map(|directory| Some(root.join(directory)));
            assert_eq!(["shm", "p2p", "socket"].map(directory), expected);
            assert_eq!(directory("algorithms"), None);
            assert_usable(&world);
        });
        return;
    }
    let root = scratch();
    let at = |path| root.path().join(path);
    install(&at("first"), &["shm"]);
    install(&at("second"), &["shm", "p2p"]);
    install(&at("lib/oxccl"), &["shm", "p2p", "socket"]);
    fs::create_dir(at("bin")).unwrap();
    fs::hard_link(env::current_exe().unwrap(), at("bin/program")).unwrap();
    let rank = ranks(1, |_| Vec::new()).remove(0);
    let mut installed = Command::new(at("bin/program"));
    installed.args(rank.get_args()).envs(rank.get_envs().filter_map(|(k, v)| Some((k, v?))));
    installed.env("OXCCL_PLUGIN_PATH", env::join_paths([at("first"), at("second")]).unwrap());
    assert_passed(&installed.env("ROOT", root.path()).output().unwrap());
}

#[test]
fn a_file_that_is_no_plugin_costs_one_line_of_warning() {
    if is_rank() {
        threads(&config(), 3, |world| assert_usable(&world));
        return;
    }
    let directory = scratch();
    let at = |path| directory.path().join(path);
    fs::write(at("liboxccl_junk.so"), "not a library\n".repeat(20)).unwrap();
    fs::write(at("liboxccl_shm.so"), "").unwrap();
    fs::write(at("notes.txt"), "not even named like one").unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    std::os::unix::fs::symlink(library, at("liboxccl_other.so")).unwrap();

    let mut rank = ranks(1, |_| Vec::new()).remove(0);
    let output = rank.env("OXCCL_PLUGIN_PATH", directory.path()).output().unwrap();
    assert_passed(&output);
    let text = String::from_utf8(output.stderr).unwrap();
    let named = ["liboxccl_junk.so", "liboxccl_other.so: it is no oxccl plugin", "liboxccl_shm.so"];
    assert_eq!(text.lines().count(), named.len(), "{text}");
    for (line, file) in text.lines().zip(named) {
        assert!(line.starts_with("oxccl: warning: ") && line.contains(file), "{text}");
    }
}

#[test]
fn a_plugin_that_was_cut_short_is_skipped() {
    if is_rank() {
        return assert_usable(&config().init().unwrap());
    }
    let directory = scratch();
    let file = "liboxccl_shm.so";
    let whole = fs::read(plugin_directory().join(file)).unwrap();
    fs::write(directory.path().join(file), &whole[..20_000]).unwrap();
    let mut rank = ranks(1, |_| Vec::new()).remove(0);
    let output = rank.env("OXCCL_PLUGIN_PATH", directory.path()).output().unwrap();
    assert_passed(&output);
    assert!(String::from_utf8(output.stderr).unwrap().contains(file));
}

#[test]
fn a_network_that_is_asked_for_must_be_there_and_start() {
    let missing = config().set("NET", "pigeon").threads(2);
    assert_fails(missing, ErrorKind::Plugin, &["pigeon", "socket", "OXCCL_PLUGIN_PATH"]);
    let config = TestTransport::Strict.config(false).set("STRICT_FAULT", "unavailable");
    let words = ["strict is unavailable", "it was told not to start"];
    assert_fails(config.set("NET", "strict").threads(2), ErrorKind::Plugin, &words);
}

#[test]
fn a_network_that_is_unavailable_falls_back_to_the_next() {
    threads(&TestTransport::Strict.config(false).set("STRICT_FAULT", "unavailable"), 2, |world| {
        assert_usable(&world);
        assert_eq!(world.links()[0].plugin, "socket");
    });
}

#[test]
fn a_network_that_panics_or_refuses_is_named() {
    for (fault, text) in [("panic", "plugin strict panicked"), ("refuse", "told to refuse")] {
        let config = TestTransport::Strict.config(false).set("NET", "strict");
        threads(&config.set("STRICT_FAULT", fault), 2, |world| {
            let outcome = world.all_reduce_in_place(&mut [1], Sum);
            assert_fails(outcome, ErrorKind::Transport, &["rank 0", "rank 1", "strict", text]);
        });
    }
}

#[test]
fn a_job_without_algorithms_does_not_start() {
    let outcome = config().set("BUILTIN_DISABLE", "1").set("PLUGIN_PATH", "").threads(1);
    assert_fails(outcome, ErrorKind::Plugin, &["no plugin has algorithms", "OXCCL_PLUGIN_PATH"]);
}
