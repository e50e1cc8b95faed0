//! Checks that a plugin's file keeps the rules of its traits. `docs/plugins.md` lists them.

use std::{
    io,
    net::Ipv4Addr,
    path::{self, Path},
};

use oxccl::{Config, Error, ErrorKind, Result};
use oxccl_conformance::{Check, Options, Report, Verdict};
use oxccl_loader::Loaded;

/// The plugin that runs `file`, and the settings with which it does.
fn load(config: Config, file: &Path) -> std::result::Result<(Config, Loaded), String> {
    let (own, path) = (Loaded::open(file), path::absolute(file).map_err(|e| e.to_string())?);
    let is_meant = own.is_err() || oxccl_nccl_net::is_named_for_nccl(&path);
    let (config, loaded) = match is_meant && oxccl_nccl_net::is_plugin(&path) {
        true => {
            let config = config.set("NET_PLUGIN", path).set("NET", oxccl_nccl_net::NAME);
            (config, Loaded::linked(&oxccl_nccl_net::ENTRY))
        }
        false => (config, own),
    };
    Ok((config, loaded.map_err(|why| why.to_string())?))
}

/// Checks the plugin in `file` with these settings, and shows `each` verdict as it comes.
///
/// One of NCCL's own network plugins is checked as oxccl runs it. A file that has both
/// interfaces counts as NCCL's if it is named as NCCL's plugins are.
///
/// Each rule runs in new processes, which are this program started again with the same
/// arguments. So the program must come straight to this call, which there does not return.
pub(crate) fn check_plugin(
    config: &Config,
    file: &Path,
    options: Options,
    each: impl FnMut(&Verdict),
) -> Result<Report> {
    config.0.settings()?;
    let (config, file) = (config.clone(), file.to_owned());
    let load = move || {
        let (config, loaded) = load(config.clone(), &file)?;
        // This starts the log.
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
