//! `oxccl plugin new`, which copies an example plugin as the start of a new crate.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::ValueEnum;
use oxccl::{Error, ErrorKind, Result};

const MAX_NAME_LENGTH: usize = 64;

/// The crates that a plugin is built on, without `oxccl-`. The new crate cannot share their names.
const SDK_CRATES: [&str; 10] =
    ["abi", "conformance", "ip", "loader", "nccl-abi", "os", "plan", "reduce", "sdk", "verify"];

/// A file with one of these names would take the place of oxccl's own plugin.
const OWN_PLUGINS: [&str; 10] = [
    "algorithms",
    "cuda",
    "ib",
    "nccl-net",
    "nccl-profiler",
    "nccl-tuner",
    "p2p",
    "rocm",
    "shm",
    "socket",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What the plugin provides
    kind: PluginKind,
    /// What users will select it by: a letter, then letters, digits, '-' or '_'
    name: String,
    /// The directory to write the crate to, which must be new or empty [default: NAME]
    #[arg(long, value_name = "PATH")]
    dir: Option<PathBuf>,
    /// Take oxccl-sdk from this git repository, and not from crates.io
    #[arg(long, value_name = "URL")]
    git: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PluginKind {
    Net,
    Algorithm,
    Device,
    Tuner,
    Profiler,
}

/// The names and texts of an example's source files. Each directory of `templates` is a link to an
/// example's `src`, which `cargo package` follows.
macro_rules! sources {
    ($kind:literal: $($file:literal),*) => {
        &[$(($file, include_str!(concat!("../templates/", $kind, "/", $file)))),*]
    };
}

impl PluginKind {
    fn sources(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Net => sources!("net": "lib.rs"),
            Self::Algorithm => sources!("algorithm": "lib.rs"),
            Self::Device => sources!("device": "lib.rs", "operations.rs", "queue.rs", "stream.rs"),
            Self::Tuner => sources!("tuner": "lib.rs"),
            Self::Profiler => sources!("profiler": "lib.rs"),
        }
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let why = if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(is_plain)
    {
        format!("{name:?} cannot be a name: give a letter, then letters, digits, '-' or '_'")
    } else if name.len() > MAX_NAME_LENGTH {
        format!("a name has at most {MAX_NAME_LENGTH} characters, and this has {}", name.len())
    } else if [SDK_CRATES, OWN_PLUGINS]
        .concat()
        .contains(&name.to_ascii_lowercase().replace('_', "-").as_str())
    {
        format!("oxccl-{name} is a crate of oxccl's own")
    } else {
        return Ok(());
    };
    Err(Error::invalid(why))
}

impl Args {
    pub(crate) fn write(&self) -> Result<()> {
        let name = &self.name;
        check_name(name)?;
        let dir = self.dir.as_deref().unwrap_or(Path::new(name));
        let is_free = fs::read_dir(dir).map_or(!dir.exists(), |mut files| files.next().is_none());
        if !is_free {
            let why = format!("{} is in the way: give a new or empty directory", dir.display());
            return Err(Error::invalid(why));
        }

        let rename = |line: &str| match line.starts_with("const NAME: &str") {
            true => format!("const NAME: &str = \"{name}\";\n"),
            false => format!("{line}\n"),
        };
        let sources = self.kind.sources().iter();
        let sources =
            sources.map(|(file, text)| (format!("src/{file}"), text.lines().map(rename).collect()));
        let others =
            [("Cargo.toml".into(), self.manifest()), (".gitignore".into(), "/target\n".into())];
        let write = |(file, text): (String, String)| fs::write(dir.join(file), text);
        fs::create_dir_all(dir.join("src"))
            .and_then(|()| sources.chain(others).try_for_each(write))
            .map_err(|why| {
                Error::new(ErrorKind::Startup, format!("cannot write {}: {why}", dir.display()))
            })?;

        // Ignore a write error: the crate is there.
        let _ = writeln!(
            io::stdout(),
            "Wrote {}. In that directory:\n  cargo build --release\n  \
             oxccl plugin check target/release/liboxccl_{}.so",
            dir.display(),
            name.replace('-', "_")
        );
        Ok(())
    }

    fn manifest(&self) -> String {
        let name = &self.name;
        let mut sdk = format!("version = \"{}\"", env!("CARGO_PKG_VERSION"));
        if let Some(url) = &self.git {
            // A string in JSON is one in TOML too.
            sdk += &format!(", git = {}", serde_json::Value::from(url.as_str()));
        }
        let (features, others) = match self.kind {
            PluginKind::Net => ("", "rustix = { version = \"1\", features = [\"net\"] }\n"),
            PluginKind::Device => (", features = [\"kernels\"]", ""),
            _ => ("", ""),
        };
        format!(
            r#"[package]
name = "oxccl-{name}"
description = "A plugin for oxccl"
version = "0.1.0"
edition = "2024"

[lib]
crate-type = ["cdylib", "rlib"]

[dependencies]
oxccl-sdk = {{ {sdk}{features} }}
{others}
[dev-dependencies]
oxccl-sdk = {{ {sdk}, features = ["check"] }}

# It belongs to no other workspace.
[workspace]
"#
        )
    }
}
