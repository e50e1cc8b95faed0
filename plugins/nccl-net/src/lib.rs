//! The `nccl-net` plugin: runs an unmodified NCCL or RCCL network plugin as a [`Net`].
//!
//! `search` finds the library, `PluginInstance` initialises it, and `NcclNetConnection` wraps its
//! connections. `docs/nccl-plugins.md` has the rules.

mod channel;
mod comm;
mod connect_pool;
mod connection;
mod instance;
mod log;
mod search;
mod setup;

use std::sync::Arc;

use oxccl_nccl_abi::Logger;
use oxccl_sdk::{
    Connection, Error, Host, Listener, LogLevel, Net, NetDevice, NetProperties, Plugin, Result,
};

use crate::{
    connect_pool::PendingResult,
    connection::NcclNetConnection,
    instance::{CommParameters, NcclHandle, PluginInstance},
    search::ExportedTable,
    setup::PluginDevice,
};

pub use crate::search::{is_named_for_nccl, is_plugin};

/// The name of this plugin.
pub const NAME: &str = "nccl-net";

struct NcclNet {
    plugin: Arc<PluginInstance>,
    name: String,
    devices: Vec<NetDevice>,
    message_limit: usize,
}

/// Starts the first plugin that loads, has the requested name, and has a device.
fn start(host: &Host) -> Result<Box<dyn Net>> {
    let logger = log::logger(host);
    let comm = CommParameters::read(host);
    let mut reasons = Vec::new();
    let requested = host.setting("NET").filter(|requested| !requested.eq_ignore_ascii_case(NAME));
    for candidate in search::candidates(host.setting("NET_PLUGIN").as_deref()) {
        let (file, export) = match candidate.load() {
            Ok(loaded) => loaded,
            Err(why) => {
                if candidate.is_named {
                    host.log(LogLevel::WARN, &format!("cannot load {why}"));
                }
                reasons.push(why.to_string());
                continue;
            }
        };
        match NcclNet::start(export, logger, comm, requested.as_deref()) {
            Ok(net) => {
                reasons.iter().for_each(|why| host.log(LogLevel::INFO, &format!("skipped {why}")));
                let name = &net.name;
                let version = export.version;
                host.log(LogLevel::INFO, &format!("{file} has network {name} (v{version})"));
                return Ok(Box::new(net));
            }
            Err(why) => reasons.push(format!("{file}: {why}")),
        }
    }
    Err(Error::new(match reasons.is_empty() {
        true => "OXCCL_NET_PLUGIN or NCCL_NET_PLUGIN names no plugin".into(),
        false => reasons.join(", and "),
    }))
}

impl NcclNet {
    fn start(
        export: ExportedTable,
        logger: Logger,
        comm: CommParameters,
        requested: Option<&str>,
    ) -> Result<Self> {
        let plugin = PluginInstance::start(export, logger, comm)?;
        let name = plugin.name();
        if requested.is_some_and(|requested| !requested.eq_ignore_ascii_case(&name)) {
            return Err(Error::new(format!("its network is {name:?}")));
        }
        let (devices, message_limit) = plugin.devices()?;
        if devices.is_empty() {
            return Err(Error::new("it has no devices"));
        }
        Ok(Self { plugin: Arc::new(plugin), name, devices, message_limit })
    }

    fn device(&self, index: usize) -> Result<PluginDevice> {
        let device = index.try_into().ok().filter(|_| index < self.devices.len());
        let device = device.ok_or_else(|| Error::new(format!("it has no device {index}")))?;
        Ok(PluginDevice { plugin: self.plugin.clone(), device, message_limit: self.message_limit })
    }
}

impl Net for NcclNet {
    fn name(&self) -> Option<String> {
        Some(self.name.clone())
    }

    fn properties(&self) -> NetProperties {
        NetProperties { priority: 100, one_way: true, needs_registration: true }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.devices.clone())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        Ok(Box::new(self.device(device)?.listen()?))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let handle = address.try_into().map_err(|_| Error::new("the address is not a handle"))?;
        Ok(Box::new(NcclNetConnection::Connecting(PendingResult::spawn_task(
            self.device(device)?.connect(NcclHandle(handle)),
        )?)))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    // Revision 0 had no `check_settings`, and revision 1 passed no traffic class or id.
    Plugin::new(NAME).revision(2).net(start).check_settings(search::check_named_plugins_load)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
