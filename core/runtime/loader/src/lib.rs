//! Finds, checks and loads plugins. [`Plugins::search`] yields a [`Loaded`] for each linked-in
//! plugin or `.so` file that passes the ABI check, and a [`Rejection`] for each that does not.

mod entry;
mod file;

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

pub use file::installed_directory;
use oxccl_abi::{Entry, PluginBox, PluginKind};

/// Where a plugin came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It is part of the program.
    LinkedIn,
    /// It was loaded from this file.
    File(PathBuf),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LinkedIn => f.write_str("linked in"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Why a plugin, or a directory of plugins, was skipped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {reason}")]
pub struct Rejection {
    /// The plugin or directory that was skipped.
    pub origin: Origin,
    /// Why, on one line.
    pub reason: String,
}

/// A plugin that has passed the ABI check. None of its components is started yet.
pub struct Loaded {
    /// Where it came from.
    pub origin: Origin,
    /// The plugin.
    pub plugin: PluginBox,
}

impl Loaded {
    /// Loads the plugin in a file, which runs its code.
    pub fn open(path: &Path) -> Result<Self, Rejection> {
        Self::new(file::open(path), Origin::File(path.into()))
    }

    /// Loads a plugin that is part of the program.
    pub fn linked(entry: &'static Entry) -> Result<Self, Rejection> {
        Self::new(Ok(entry), Origin::LinkedIn)
    }

    fn new(entry: Result<&'static Entry, String>, origin: Origin) -> Result<Self, Rejection> {
        match entry.and_then(entry::describe) {
            Ok(plugin) => Ok(Self { origin, plugin }),
            Err(reason) => Err(Rejection { origin, reason }),
        }
    }

    /// The name that selects the plugin in settings.
    pub fn name(&self) -> &str {
        self.plugin.name().as_str()
    }
}

/// The plugins that a search found.
#[derive(Default)]
pub struct Plugins {
    loaded: Vec<Loaded>,
    rejected: Vec<Rejection>,
}

impl Plugins {
    /// Loads each `liboxccl_*.so` in `directories`, in order of directory and file name, and then
    /// the `linked` plugins. If several have the same name, the first is used.
    ///
    /// Loading a file runs its code, so the directories must be as trusted as the program.
    pub fn search(directories: &[PathBuf], linked: &[&'static Entry]) -> Self {
        let mut plugins = Self::default();
        for directory in directories {
            match plugin_files(directory) {
                Ok(files) => files.iter().for_each(|path| plugins.add(Loaded::open(path))),
                Err(e) => {
                    let reason = format!("cannot list the directory: {e}");
                    plugins.add(Err(Rejection { origin: Origin::File(directory.clone()), reason }));
                }
            }
        }
        for outcome in linked.iter().map(|entry| Loaded::linked(entry)) {
            if let Ok(own) = &outcome {
                plugins.reject_older_than(own);
            }
            plugins.add(outcome);
        }
        plugins
    }

    /// The plugins that provide a component of this kind, in the order found.
    pub fn providing(&self, kind: PluginKind) -> impl Iterator<Item = &Loaded> {
        self.loaded.iter().filter(move |loaded| loaded.plugin.provides(kind))
    }

    /// The plugins and directories that were skipped, with the reasons.
    pub fn rejected(&self) -> &[Rejection] {
        &self.rejected
    }

    fn reject_older_than(&mut self, own: &Loaded) {
        let is_older = |known: &mut Loaded| {
            known.name() == own.name() && known.plugin.revision() < own.plugin.revision()
        };
        for Loaded { origin, .. } in self.loaded.extract_if(.., is_older) {
            let reason = "it is older than the linked-in copy; delete or rebuild it".into();
            self.rejected.push(Rejection { origin, reason });
        }
    }

    fn add(&mut self, outcome: Result<Loaded, Rejection>) {
        match outcome {
            Ok(new) if self.loaded.iter().any(|known| new.name() == known.name()) => {}
            Ok(new) => self.loaded.push(new),
            Err(rejection) => self.rejected.push(rejection),
        }
    }
}

fn plugin_files(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.as_encoded_bytes();
        if name.starts_with(b"liboxccl_") && name.ends_with(b".so") {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
