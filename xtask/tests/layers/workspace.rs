//! The workspace's crates, as cargo describes them.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::Value;

pub(crate) struct Crate {
    /// From the root, like every directory here.
    pub(crate) directory: PathBuf,
    /// The workspace's crates that its code imports, each with whether a feature must ask for that.
    pub(crate) imports: Vec<(PathBuf, bool)>,
    pub(crate) is_public: bool,
}

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

static CRATES: LazyLock<Vec<Crate>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--no-deps", "--offline"]).current_dir(root());
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let inside =
        |path: &Value| Some(Path::new(path.as_str()?).strip_prefix(root()).unwrap().into());
    let describe = |package: &Value| {
        let manifest: PathBuf = inside(&package["manifest_path"]).unwrap();
        let shipped =
            package["dependencies"].as_array().unwrap().iter().filter(|it| it["kind"] != "dev");
        Crate {
            directory: manifest.parent().unwrap().into(),
            imports: shipped
                .filter_map(|it| Some((inside(&it["path"])?, it["optional"] == true)))
                .collect(),
            is_public: package["publish"].is_null(),
        }
    };
    metadata["packages"].as_array().unwrap().iter().map(describe).collect()
});

/// The crates in `directory`, of which there must be some.
pub(crate) fn crates_in(directory: &str) -> Vec<&'static Crate> {
    let crates =
        Vec::from_iter(CRATES.iter().filter(|found| found.directory.starts_with(directory)));
    assert!(!crates.is_empty(), "there is no crate in {directory}");
    crates
}

/// The directories of all the workspace's crates that are compiled for the crate in `directory`.
/// The crates behind features count only `with_features`.
pub(crate) fn compiled_for(directory: &Path, with_features: bool) -> BTreeSet<PathBuf> {
    let own = CRATES.iter().find(|found| found.directory == directory).unwrap();
    let imports = own.imports.iter().filter(|import| with_features || !import.1);
    imports
        .flat_map(|import| compiled_for(&import.0, with_features))
        .chain([directory.into()])
        .collect()
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

impl Crate {
    /// Each Rust file under `src`, by its path from there, with its tests left out.
    pub(crate) fn sources(&self) -> Vec<(PathBuf, String)> {
        let src = root().join(&self.directory).join("src");
        let read = |file: PathBuf| {
            let path = file.strip_prefix(&src).unwrap().to_owned();
            let is_test = path.iter().any(|part| part == "tests" || part == "tests.rs");
            let text =
                (path.extension()? == "rs" && !is_test).then(|| fs::read_to_string(file))?.unwrap();
            Some((path, text.split("\n#[cfg(test)]\nmod tests {").next()?.to_owned()))
        };
        files(&src).into_iter().filter_map(read).collect()
    }
}

/// The words and punctuation of some source, without its comments.
pub(crate) fn tokens(source: &str) -> Vec<&str> {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with("//")) {
            let word = rest.find(|character| !is_word(character)).unwrap_or(rest.len());
            let len = if rest.starts_with("::") { 2 } else { word.max(first.len_utf8()) };
            tokens.push(&rest[..len]);
            rest = rest[len..].trim_start();
        }
    }
    tokens
}
