//! Finds plugins by NCCL's rules.

use std::{ffi::c_void, mem, path::Path};

use libloading::os::unix::Library;
use oxccl_nccl_abi::open_library;
use oxccl_sdk::{Error, Host, LogLevel, Result};

use crate::NcclKind;

/// A library's table, in the latest version that it exports.
#[derive(Clone, Copy)]
pub struct ExportedTable {
    /// The table's address. The library is never unloaded.
    pub table: *const c_void,
    /// The table's version.
    pub version: u8,
}

/// A plugin to look for.
pub struct Candidate {
    /// The names to try with the dynamic loader. The first that loads is the plugin.
    files: Vec<String>,
    /// Whether the user named the plugin, and so should be warned if it does not load.
    pub is_named: bool,
}

impl Candidate {
    /// Loads the plugin permanently. Returns the name that loaded, and its table of that `kind`.
    pub fn load(&self, kind: NcclKind) -> Result<(&str, ExportedTable)> {
        let mut failures = Vec::new();
        for file in &self.files {
            let is_program = file.eq_ignore_ascii_case("STATIC_PLUGIN");
            match if is_program { Ok(Library::this()) } else { open_library(file.as_ref()) } {
                Ok(library) => {
                    let (symbol, versions) = kind.symbol();
                    let (first, last) = versions.into_inner();
                    let lacks =
                        || Error::new(format!("{file}: it lacks {symbol}{first} to v{last}"));
                    return Ok((file, kind.table_in(library).ok_or_else(lacks)?));
                }
                Err(why) => failures.push(format!("{file}: {why}")),
            }
        }
        Err(Error::new(failures.join(", and ")))
    }
}

impl NcclKind {
    /// The plugins that a value of [`Self::setting`] asks for, in order.
    pub fn candidates(self, setting: Option<&str>) -> Vec<Candidate> {
        let prefixes = self.prefixes();
        let usual = |prefix| Candidate { files: vec![format!("{prefix}.so")], is_named: false };
        let named = |name: &str| {
            let is_file = name.contains('/') || name.starts_with("lib") && name.ends_with(".so");
            let longer = prefixes.iter().filter(|_| !is_file).map(|p| format!("{p}-{name}.so"));
            Candidate { files: [name.into()].into_iter().chain(longer).collect(), is_named: true }
        };
        match setting {
            None => prefixes.map(usual).into(),
            Some(none) if none.eq_ignore_ascii_case("none") => Vec::new(),
            Some(list) => list.split(',').filter(|name| !name.is_empty()).map(named).collect(),
        }
    }

    /// Loads the tuner or profiler that the settings ask for, or else the one in the network's
    /// library. As under NCCL, a job goes on without a plugin that does not load.
    pub fn load(self, host: &Host) -> Result<ExportedTable> {
        let own = self.candidates(host.setting(self.setting()).as_deref());
        if own.is_empty() {
            return Err(Error::new(format!("NCCL_{} names no plugin", self.setting())));
        }
        let mut of_network = Self::Net.candidates(host.setting(Self::Net.setting()).as_deref());
        of_network.iter_mut().for_each(|candidate| candidate.is_named = false);
        for candidate in own.iter().chain(&of_network) {
            match candidate.load(self) {
                Ok((file, export)) => {
                    let symbol = self.symbol().0;
                    host.log(LogLevel::INFO, &format!("{file} has {symbol}{}", export.version));
                    return Ok(export);
                }
                Err(why) if candidate.is_named => {
                    host.log(LogLevel::WARN, &format!("cannot load {why}"));
                }
                Err(_) => {}
            }
        }
        Err(Error::new(format!("no plugin was found; NCCL_{} names one", self.setting())))
    }

    /// Whether a file exports a table of this kind. This loads the file.
    pub fn is_exported_by(self, file: &Path) -> bool {
        open_library(file).ok().and_then(|library| self.table_in(library)).is_some()
    }

    /// Whether NCCL or RCCL looks for this kind under a name like the file's.
    pub fn has_name_of(self, file: &Path) -> bool {
        let name = file.file_name().unwrap_or_default().as_encoded_bytes();
        self.prefixes().iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }

    fn table_in(self, library: Library) -> Option<ExportedTable> {
        let (symbol, versions) = self.symbol();
        let export = versions.rev().find_map(|version| {
            let name = format!("{symbol}{version}");
            // SAFETY: the symbol is data, and only its address is taken.
            let table = *unsafe { library.get::<*const c_void>(name.as_bytes()) }.ok()?;
            (!table.is_null()).then_some(ExportedTable { table, version })
        });
        // Never unload: the plugin's threads and state outlive any communicator.
        mem::forget(library);
        export
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(kind: NcclKind, setting: Option<&str>) -> Vec<String> {
        kind.candidates(setting).iter().map(|candidate| candidate.files.join(" ")).collect()
    }

    #[test]
    fn names_are_tried_as_nccl_tries_them() {
        assert_eq!(files(NcclKind::Net, None), ["libnccl-net.so", "librccl-net.so"]);
        assert_eq!(files(NcclKind::Net, Some("NoNe")), [""; 0]);
        let expected = ["ofi libnccl-net-ofi.so librccl-net-ofi.so", "libmine.so", "./a/b"];
        assert_eq!(files(NcclKind::Net, Some("ofi,,libmine.so,./a/b")), expected);
        assert_eq!(files(NcclKind::Tuner, Some("a")), ["a libnccl-tuner-a.so librccl-tuner-a.so"]);
    }
}
