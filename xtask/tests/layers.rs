//! Imports point one way. Tests and benchmarks may reach further than the code that ships.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

/// A crate, and those of this workspace that it imports, by their folders from the root.
struct Crate {
    folder: PathBuf,
    imports: Vec<PathBuf>,
    is_public: bool,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The workspace's crates in `folder`, of which there must be some.
fn crates_in(folder: &str) -> Vec<Crate> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).current_dir(root());
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let inside =
        |path: &Value| Some(Path::new(path.as_str()?).strip_prefix(root()).unwrap().into());
    let describe = |package: &Value| {
        let manifest: PathBuf = inside(&package["manifest_path"]).unwrap();
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        let imports =
            dependencies.filter(|d| d["kind"] != "dev").filter_map(|d| inside(&d["path"]));
        Crate {
            folder: manifest.parent().unwrap().into(),
            imports: imports.collect(),
            is_public: package["publish"].is_null(),
        }
    };
    let all = metadata["packages"].as_array().unwrap().iter().map(describe);
    let crates: Vec<Crate> = all.filter(|found| found.folder.starts_with(folder)).collect();
    assert!(!crates.is_empty(), "there is no crate in {folder}");
    crates
}

impl Crate {
    #[track_caller]
    fn assert_imports_only(&self, allowed: &[&str]) {
        let Self { folder, imports, .. } = self;
        for import in imports {
            let is_allowed = allowed.iter().any(|allowed| import.starts_with(allowed));
            assert!(is_allowed, "{folder:?} imports {import:?}, and may import only {allowed:?}");
        }
    }
}

#[track_caller]
fn assert_imports_only(folder: &str, allowed: &[&str]) {
    crates_in(folder).iter().for_each(|found| found.assert_imports_only(allowed));
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn core_imports_from_no_other_folder() {
    assert_imports_only("core", &["core"]);
}

#[test]
fn core_names_no_transport_vendor_or_algorithm() {
    // `shm` and `p2p` are also traits, `ring` a queue and `pairwise` an order of reduction, so
    // those count as names only in quotes.
    const NAMES: &str = "socket tcp ib verbs infiniband cuda nvidia rocm hip dummy binomial bruck \
                         circulant doubling oneshot twoshot";
    const QUOTED: [&str; 3] = [r#""direct""#, r#""pairwise""#, r#""ring""#];
    const COMPARED: [&str; 2] = [r#"== "shm""#, r#"== "p2p""#];
    for file in crates_in("core").iter().flat_map(|c| files(&root().join(&c.folder).join("src"))) {
        let text = fs::read_to_string(&file).unwrap().to_lowercase();
        let code = text.lines().enumerate().filter(|line| !line.1.trim_start().starts_with("//"));
        for (index, line) in code {
            let mut words = line.split(|c: char| !c.is_alphanumeric());
            let word = words.find(|word| NAMES.split_whitespace().any(|name| name == *word));
            let phrase = QUOTED.into_iter().chain(COMPARED).find(|phrase| line.contains(phrase));
            assert_eq!(word.or(phrase), None, "at {}:{}", file.display(), index + 1);
        }
    }
}

#[test]
fn plugins_see_only_the_sdk() {
    const GPU: [&str; 3] = ["plugins/cuda", "plugins/rocm", "plugins/gpu"];
    let folders = ["transports", "plugins", "examples/plugins", "xtask/fixtures/strict-net"];
    for plugin in folders.into_iter().flat_map(crates_in) {
        if plugin.folder.starts_with("plugins/files") {
            plugin.assert_imports_only(&["sdk/plugin", "transports", "plugins"]);
            continue;
        }
        // The two GPU plugins share code, which itself sees only the SDK.
        let shares = GPU.iter().any(|folder| plugin.folder.starts_with(folder));
        plugin.assert_imports_only(if shares { &["sdk/plugin", GPU[2]] } else { &["sdk/plugin"] });
    }
}

#[test]
fn the_sdk_and_the_host_crates_know_no_plugin_or_front_end() {
    assert_imports_only("sdk/plugin", &["core", "sdk/plugin/conformance"]);
    assert_imports_only("sdk/host", &["core", "sdk/host"]);
}

#[test]
fn front_ends_reach_the_runtime_only_through_oxccl() {
    let tools =
        ["benches/chart", "benches/hp2p", "sdk/cli/launch", "benches/perf", "benches/suite"];
    let folders = ["sdk/c", "sdk/cli", "sdk/python", "benches/compare", "examples"];
    let crates = folders.into_iter().chain(tools).flat_map(crates_in);
    for front_end in crates.filter(|found| !found.folder.starts_with("examples/plugins")) {
        front_end.assert_imports_only(&[&["sdk/rust"][..], &tools].concat());
    }
}

#[test]
fn the_top_level_folders_are_those_of_the_design() {
    let paths = fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().path());
    // Cargo marks the folders that it builds in.
    let sources = paths.filter(|path| path.is_dir() && !path.join("CACHEDIR.TAG").exists());
    let names = sources.map(|path| path.file_name().unwrap().to_string_lossy().into_owned());
    let found: BTreeSet<String> =
        names.filter(|name| !name.starts_with('.') && name != "target").collect();
    let expected = ["benches", "core", "docs", "examples", "plugins", "sdk", "transports", "xtask"];
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn only_the_crates_that_users_import_may_be_published() {
    let public = crates_in("").into_iter().filter(|found| found.is_public);
    let folders = BTreeSet::from_iter(public.map(|found| found.folder));
    assert_eq!(Vec::from_iter(folders), ["sdk/plugin", "sdk/rust"].map(PathBuf::from));
}
