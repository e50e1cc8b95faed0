//! Finds plugins by NCCL's rules.

use std::{ffi::c_void, mem, path::Path};

use libloading::os::unix::Library;
use oxccl_nccl_abi::{VERSIONS, open_library};
use oxccl_sdk::{Error, Host, Result};

const PREFIXES: [&str; 2] = ["libnccl-net", "librccl-net"];

/// A library's table, in the latest version that it exports.
#[derive(Clone, Copy)]
pub(crate) struct ExportedTable {
    pub(crate) table: *const c_void,
    pub(crate) version: u8,
}

/// A plugin to look for.
pub(crate) struct Candidate {
    /// The names to try with the dynamic loader. The first that loads is the plugin.
    files: Vec<String>,
    /// Whether the user named the plugin, and so should be warned if it does not load.
    pub(crate) is_named: bool,
}

/// The plugins that the setting `NET_PLUGIN` asks for, in order.
pub(crate) fn candidates(setting: Option<&str>) -> Vec<Candidate> {
    let usual = |prefix| Candidate { files: vec![format!("{prefix}.so")], is_named: false };
    let named = |name: &str| {
        let is_file = name.contains('/') || name.starts_with("lib") && name.ends_with(".so");
        let longer = PREFIXES.iter().filter(|_| !is_file).map(|p| format!("{p}-{name}.so"));
        Candidate { files: [name.into()].into_iter().chain(longer).collect(), is_named: true }
    };
    match setting {
        None => PREFIXES.map(usual).into(),
        Some(none) if none.eq_ignore_ascii_case("none") => Vec::new(),
        Some(list) => list.split(',').filter(|name| !name.is_empty()).map(named).collect(),
    }
}

impl Candidate {
    /// Loads the plugin permanently. Returns the name that loaded, and the table.
    pub(crate) fn load(&self) -> Result<(&str, ExportedTable)> {
        let mut failures = Vec::new();
        for file in &self.files {
            let is_program = file.eq_ignore_ascii_case("STATIC_PLUGIN");
            match if is_program { Ok(Library::this()) } else { open_library(file.as_ref()) } {
                Ok(library) => {
                    let (first, last) = VERSIONS.into_inner();
                    let lacks = || format!("{file}: it lacks ncclNetPlugin_v{first} to v{last}");
                    return Ok((file, export(library).ok_or_else(|| Error::new(lacks()))?));
                }
                Err(why) => failures.push(format!("{file}: {why}")),
            }
        }
        Err(Error::new(failures.join(", and ")))
    }
}

/// Fails if the setting `NET_PLUGIN` names plugins and none of them loads.
pub(crate) fn check_named_plugins_load(host: &Host) -> Result<()> {
    let mut failures = Vec::new();
    for candidate in
        candidates(host.setting("NET_PLUGIN").as_deref()).iter().filter(|it| it.is_named)
    {
        match candidate.load() {
            Ok(_) => return Ok(()),
            Err(why) => failures.push(why.to_string()),
        }
    }
    if failures.is_empty() {
        return Ok(());
    }
    Err(Error::new(format!(
        "cannot load what OXCCL_NET_PLUGIN or NCCL_NET_PLUGIN names: {}. Set it to `none` to do \
         without",
        failures.join(", and ")
    )))
}

/// Whether a file exports an NCCL table. This loads the file.
pub fn is_plugin(file: &Path) -> bool {
    open_library(file).ok().and_then(export).is_some()
}

/// Whether a file's name is of the kind that NCCL or RCCL looks for.
pub fn is_named_for_nccl(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

fn export(library: Library) -> Option<ExportedTable> {
    let export = VERSIONS.rev().find_map(|version| {
        let name = format!("ncclNetPlugin_v{version}");
        // SAFETY: the symbol is data, and only its address is taken.
        let table = *unsafe { library.get::<*const c_void>(name.as_bytes()) }.ok()?;
        (!table.is_null()).then_some(ExportedTable { table, version })
    });
    // Never unload: the plugin's threads and state outlive any communicator.
    mem::forget(library);
    export
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(setting: Option<&str>) -> Vec<String> {
        candidates(setting).iter().map(|candidate| candidate.files.join(" ")).collect()
    }

    #[test]
    fn names_are_tried_as_nccl_tries_them() {
        assert_eq!(files(None), ["libnccl-net.so", "librccl-net.so"]);
        assert_eq!(files(Some("NoNe")), [""; 0]);
        let expected = ["ofi libnccl-net-ofi.so librccl-net-ofi.so", "libmine.so", "./a/b"];
        assert_eq!(files(Some("ofi,,libmine.so,./a/b")), expected);
    }
}
