//! Imports point one way. Tests and benchmarks may reach further than the code that ships.

mod cycles;
mod workspace;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use workspace::{Crate, compiled_for, crates_in, root, tokens};

const RUNTIME: &str = "core/runtime";

fn minimal_core() -> impl Iterator<Item = &'static Crate> {
    crates_in("core").into_iter().filter(|found| !found.directory.starts_with(RUNTIME))
}

fn is_in(directory: &Path, any: &[&str]) -> bool {
    any.iter().any(|parent| directory.starts_with(parent))
}

#[track_caller]
fn assert_imports_only(Crate { directory, imports, .. }: &Crate, allowed: &[&str]) {
    for (import, _) in imports {
        assert!(
            is_in(import, allowed),
            "{directory:?} imports {import:?}, and may import only {allowed:?}"
        );
    }
}

#[test]
fn the_minimal_core_has_under_3000_lines_and_imports_only_itself() {
    let sources = minimal_core().flat_map(Crate::sources);
    let lines: usize = sources.map(|(_, text)| text.lines().count()).sum();
    assert!(lines < 3000, "it has {lines} lines");
    for found in minimal_core() {
        assert_imports_only(found, &["core"]);
        assert!(found.imports.iter().all(|it| !it.0.starts_with(RUNTIME)), "{:?}", found.directory);
    }
}

#[test]
fn the_runtime_imports_no_plugin_and_no_front_end() {
    crates_in(RUNTIME).into_iter().for_each(|found| assert_imports_only(found, &["core"]));
}

#[test]
fn only_start_up_names_a_transport_and_nothing_in_core_an_algorithm() {
    const TRANSPORTS: &str = "socket tcp ib verbs infiniband cuda nvidia rocm hip dummy";
    const ALGORITHMS: &str = "binomial bruck circulant doubling oneshot twoshot";
    // Ranks rendezvous over TCP, whatever carries their data, and read settings and files that name
    // devices.
    let start_up = ["bootstrap", "ip", "launchers", "settings", "topology"];
    // These words have other meanings too, so they count as names only in quotes.
    const QUOTED: [&str; 5] =
        [r#""direct""#, r#""pairwise""#, r#""ring""#, r#"== "shm""#, r#"== "p2p""#];
    for found in crates_in("core") {
        let may_name_transports = start_up.iter().any(|name| found.directory.ends_with(name));
        let transports = TRANSPORTS.split(' ').filter(|_| !may_name_transports);
        let names = Vec::from_iter(transports.chain(ALGORITHMS.split(' ')));
        for (path, text) in found.sources() {
            // NCCL named the settings that pick an interface after its TCP transport.
            let text = text.to_lowercase().replace("settings.socket_", "");
            let mut words = tokens(&text).into_iter().flat_map(|token| token.split('_'));
            let word = words.find(|word| names.contains(word));
            let phrase = QUOTED.into_iter().find(|phrase| text.contains(phrase));
            assert_eq!(word.or(phrase), None, "in {:?}, {path:?}", found.directory);
        }
    }
}

#[test]
fn only_one_file_of_oxccl_names_its_linked_in_plugins() {
    let oxccl = crates_in("sdk/rust")[0];
    let plugins =
        oxccl.imports.iter().filter(|import| is_in(&import.0, &["plugins", "transports"]));
    let name = |import: &(PathBuf, bool)| {
        format!("oxccl_{}", import.0.file_name().unwrap().display()).replace('-', "_")
    };
    let names = Vec::from_iter(plugins.map(name));
    let has_name =
        |text: &str| tokens(text).iter().any(|token| names.iter().any(|name| name == token));
    let files = oxccl.sources().into_iter().filter(|(_, text)| has_name(text)).map(|file| file.0);
    assert_eq!(Vec::from_iter(files), [Path::new("linked_in.rs")]);
}

#[test]
fn plugins_see_only_the_sdk() {
    const GPU: [&str; 3] = ["plugins/cuda", "plugins/rocm", "plugins/gpu"];
    const NCCL: [&str; 3] = ["plugins/nccl-net", "plugins/nccl-profiler", "plugins/nccl-tuner"];
    let directories = ["transports", "plugins", "examples/plugins", "xtask/fixtures/strict-net"];
    for plugin in directories.into_iter().flat_map(crates_in) {
        let allowed: &[&str] = match &plugin.directory {
            directory if directory.starts_with("plugins/files") => {
                &["sdk/plugin", "transports", "plugins"]
            }
            // The two GPU plugins share code, which itself sees only the SDK.
            directory if is_in(directory, &GPU) => &["sdk/plugin", GPU[2]],
            // So do the adapters for NCCL's plugins.
            directory if is_in(directory, &NCCL) => &["sdk/plugin", "plugins/nccl-loader"],
            _ => &["sdk/plugin"],
        };
        assert_imports_only(plugin, allowed);
        let is_private = |(_, text): &(PathBuf, String)| tokens(text).contains(&"__private");
        assert!(!plugin.sources().iter().any(is_private), "{:?}", plugin.directory);
    }
}

#[test]
fn example_programs_import_only_oxccl() {
    let programs = crates_in("examples")
        .into_iter()
        .filter(|it| !it.directory.starts_with("examples/plugins"));
    programs.for_each(|found| assert_imports_only(found, &["sdk/rust"]));
}

#[test]
fn a_plugin_compiles_no_simulator_and_its_tests_only_the_loader_the_checker_and_the_kernels() {
    let of_runtime = |with_features| {
        let compiled = compiled_for("sdk/plugin".as_ref(), with_features).into_iter();
        Vec::from_iter(
            compiled.filter_map(|directory| Some(directory.strip_prefix(RUNTIME).ok()?.to_owned())),
        )
    };
    assert_eq!(of_runtime(false), [Path::new("ip")]);
    assert_eq!(of_runtime(true), ["ip", "loader", "reduce", "verify"].map(Path::new));
}

#[test]
fn a_users_program_compiles_no_conformance_kit_command_or_benchmark() {
    for library in ["sdk/rust", "sdk/c", "sdk/python"] {
        let unwanted = ["sdk/plugin/conformance", "sdk/cli", "benches", "xtask"];
        let compiled = compiled_for(library.as_ref(), false);
        assert_eq!(
            compiled.iter().find(|directory| is_in(directory, &unwanted)),
            None,
            "for {library}"
        );
    }
}

#[test]
fn a_crate_with_no_unsafe_code_forbids_it() {
    for found in crates_in("") {
        let sources = found.sources();
        let is_safe = sources.iter().all(|(_, text)| !tokens(text).contains(&"unsafe"));
        let roots = sources.iter().filter(|(path, _)| is_in(path, &["lib.rs", "main.rs"]));
        for (path, text) in roots.filter(|_| is_safe) {
            assert!(text.contains("#![forbid(unsafe_code)]"), "{:?}, {path:?}", found.directory);
        }
    }
}

#[test]
fn the_diagram_of_the_layers_has_every_crate_that_ships() {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let diagram = page.split("```").nth(1).unwrap();
    let drawn = BTreeSet::from_iter(
        boxes(diagram).into_iter().map(|(directory, name)| Path::new(directory).join(name)),
    );
    drawn
        .iter()
        .for_each(|directory| assert!(root().join(directory).is_dir(), "{directory:?} is drawn"));
    for found in ["core", "sdk", "transports", "plugins", "benches"].into_iter().flat_map(crates_in)
    {
        assert!(
            drawn.iter().any(|it| found.directory.starts_with(it)),
            "{:?} is not drawn",
            found.directory
        );
    }
}

/// Each directory in the diagram, as its parent and its name. A box's first column has the
/// parent, its second the names, and its third a description.
fn boxes(lines: &str) -> Vec<(&str, &str)> {
    let mut parent = "";
    let mut found = Vec::new();
    for columns in lines.lines().map(|line| Vec::from_iter(line.split('|').map(str::trim))) {
        let ["", directory, names, _, ""] = columns[..] else { continue };
        parent = if directory.is_empty() { parent } else { directory };
        found.extend(names.split_whitespace().map(|name| (parent, name)));
    }
    found
}

#[test]
fn only_the_crates_that_users_name_and_those_that_they_need_may_be_published() {
    let public = crates_in("").into_iter().filter(|found| found.is_public);
    let named = ["sdk/plugin", "sdk/rust", "sdk/cli"].into_iter();
    assert_eq!(
        BTreeSet::from_iter(public.map(|found| found.directory.clone())),
        BTreeSet::from_iter(named.flat_map(|directory| compiled_for(directory.as_ref(), true)))
    );
}
