//! Runs the conformance kit on a plugin file. `docs/plugins.md` lists the rules.

use std::{
    io,
    net::Ipv4Addr,
    path::{self, Path},
};

use oxccl::{Config, Error, ErrorKind, Result};
use oxccl_conformance::{Check, Options, Report, Verdict};
use oxccl_loader::Loaded;
use oxccl_nccl_loader::NcclKind;

/// Loads the plugin that runs `file`, and returns it with the settings that it needs.
fn load(config: Config, file: &Path) -> std::result::Result<(Config, Loaded), String> {
    let own = Loaded::open(file);
    let path = path::absolute(file).map_err(|e| e.to_string())?;
    let adapters = [
        (NcclKind::Net, &oxccl_nccl_net::ENTRY),
        (NcclKind::Tuner, &oxccl_nccl_tuner::ENTRY),
        (NcclKind::Profiler, &oxccl_nccl_profiler::ENTRY),
    ];
    let named = adapters.iter().filter(|(kind, _)| kind.has_name_of(&path));
    let mut likely = named.chain(adapters.iter().filter(|_| own.is_err()));
    let (config, loaded) = match likely.find(|(kind, _)| kind.is_exported_by(&path)) {
        Some((kind, entry)) => {
            let config = config.set(kind.setting(), &path).set("NET", oxccl_nccl_net::NAME);
            (config, Loaded::linked(entry))
        }
        None => (config, own),
    };
    Ok((config, loaded.map_err(|why| why.to_string())?))
}

/// Checks the plugin in `file` with these settings, and passes each verdict to `each`.
///
/// An NCCL plugin is checked through the adapter that oxccl runs it with. A file that has
/// both interfaces counts as an NCCL plugin if its name follows NCCL's convention.
///
/// Each rule runs in new processes, which are this program started again with the same arguments.
/// The program must therefore come straight to this call, which does not return in those processes.
pub(crate) fn check_plugin(
    config: &Config,
    file: &Path,
    options: Options,
    each: impl FnMut(&Verdict),
) -> Result<Report> {
    config.0.settings()?;
    let config = config.clone();
    let file = file.to_owned();
    let load = move || {
        let (config, loaded) = load(config.clone(), &file)?;
        // Reading the settings starts the log.
        config.0.lenient_settings();
        let host =
            oxccl_context::host(loaded.name(), &config.0.values, Some(Ipv4Addr::LOCALHOST.into()));
        Ok((loaded.plugin, host))
    };
    Check::hosted(load).options(options).run(each).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => Error::invalid(error),
        _ => Error::new(ErrorKind::Startup, format!("cannot run the check: {error}")),
    })
}
