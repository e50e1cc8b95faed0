//! Copies an example plugin out of the workspace, as the start of a new one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::workspace::Workspace;

#[derive(clap::Args)]
pub(crate) struct NewPluginArgs {
    /// What the plugin provides
    kind: PluginKind,
    /// What users will select it by: a letter, then letters, digits, '-' or '_'
    name: String,
    /// The directory to write the crate to, which must be new or empty
    #[arg(long, value_name = "PATH")]
    dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum PluginKind {
    Net,
    Algorithm,
    Device,
}

impl NewPluginArgs {
    pub(crate) fn write(&self, workspace: &Workspace) -> Result<()> {
        let Self { kind, name, dir } = self;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_plain),
            "{name:?} cannot be a name: give a letter, then letters, digits, '-' or '_'"
        );
        ensure!(name.len() <= 64, "a name has at most 64 characters, and this has {}", name.len());
        // The new crate cannot share a name with one that it is built on.
        let plain = name.to_ascii_lowercase().replace('_', "-");
        let has_crate = |directory: &str| {
            workspace.root.join(directory).join(&plain).join("Cargo.toml").exists()
        };
        let is_taken = matches!(plain.as_str(), "sdk" | "conformance" | "nccl-abi")
            || has_crate("core")
            || has_crate("core/runtime");
        ensure!(!is_taken, "oxccl-{name} is a crate of oxccl's own");
        let is_free = fs::read_dir(dir).map_or(!dir.exists(), |mut files| files.next().is_none());
        ensure!(is_free, "{} is in the way: give a new or empty directory", dir.display());

        let kind = kind.to_possible_value().context("every kind has a name")?;
        for (path, text) in files(&workspace.root, kind.get_name(), name)? {
            let path = dir.join(path);
            (path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, text)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        }
        println!("Wrote {}. In that directory:", dir.display());
        println!("  cargo build --release");
        println!("  oxccl plugin check target/release/liboxccl_{}.so", name.replace('-', "_"));
        Ok(())
    }
}

/// The new crate's files, by their paths in it.
fn files(root: &Path, kind: &str, name: &str) -> Result<Vec<(PathBuf, String)>> {
    let example = root.join("examples/plugins").join(kind);
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let sdk = root.join("sdk/plugin");
    // A string in JSON is one in TOML too.
    let sdk = serde_json::to_string(sdk.to_str().context("the workspace's path is not UTF-8")?)?;
    let manifest = read(&example.join("Cargo.toml"))?
        .replace(&format!("oxccl-example-{kind}"), &format!("oxccl-{name}"))
        .replace("[lints]\nworkspace = true", "# It belongs to no other workspace.\n[workspace]")
        .replace("\"../../../sdk/plugin\"", &sdk);
    let mut files = vec![
        ("Cargo.toml".into(), manifest),
        // Cargo keeps from this the versions that the plugin needs, which are the tested ones.
        ("Cargo.lock".into(), read(&root.join("Cargo.lock"))?),
        (".rustfmt.toml".into(), read(&root.join(".rustfmt.toml"))?),
        (".gitignore".into(), "/target\n".into()),
    ];
    let rename = |line: &str| match line.starts_with("const NAME: &str") {
        true => format!("const NAME: &str = \"{name}\";\n"),
        false => format!("{line}\n"),
    };
    for source in fs::read_dir(example.join("src"))? {
        let source = source?;
        let text = read(&source.path())?.lines().map(rename).collect();
        files.push((Path::new("src").join(source.file_name()), text));
    }
    Ok(files)
}
