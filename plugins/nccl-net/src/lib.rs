//! Runs a network plugin that was built for NCCL or RCCL, unmodified, as a [`Net`].
//! `docs/nccl-plugins.md` has the rules.

mod channel;
mod comm;
mod connection;
mod crew;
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
    connection::Wire,
    crew::Promise,
    instance::{Handle, Instance},
    search::Export,
    setup::Port,
};

pub use crate::search::{is_named_for_nccl, is_plugin};

/// The name of this plugin.
pub const NAME: &str = "nccl-net";

struct Foreign {
    plugin: Arc<Instance>,
    name: String,
    devices: Vec<NetDevice>,
    message_limit: usize,
}

/// Starts the first plugin that loads, has the name that was asked for, and has a device.
fn start(host: &Host) -> Result<Box<dyn Net>> {
    let (logger, mut excuses) = (log::logger(host), Vec::new());
    let asked = host.setting("NET").filter(|asked| !asked.eq_ignore_ascii_case(NAME));
    for candidate in search::candidates(host.setting("NET_PLUGIN").as_deref()) {
        let (file, export) = match candidate.load() {
            Ok(loaded) => loaded,
            Err(why) => {
                if candidate.is_named {
                    host.log(LogLevel::WARN, &format!("cannot load {why}"));
                }
                excuses.push(why.to_string());
                continue;
            }
        };
        match Foreign::start(export, logger, asked.as_deref()) {
            Ok(net) => {
                excuses.iter().for_each(|why| host.log(LogLevel::INFO, &format!("skipped {why}")));
                let (name, version) = (&net.name, export.version);
                host.log(LogLevel::INFO, &format!("{file} has network {name} (v{version})"));
                return Ok(Box::new(net));
            }
            Err(why) => excuses.push(format!("{file}: {why}")),
        }
    }
    Err(Error::new(match excuses.is_empty() {
        true => "OXCCL_NET_PLUGIN or NCCL_NET_PLUGIN names no plugin".into(),
        false => excuses.join(", and "),
    }))
}

impl Foreign {
    fn start(export: Export, logger: Logger, asked: Option<&str>) -> Result<Self> {
        let plugin = Instance::start(export, logger)?;
        let name = plugin.name();
        if asked.is_some_and(|asked| !asked.eq_ignore_ascii_case(&name)) {
            return Err(Error::new(format!("its network is {name:?}")));
        }
        let (devices, message_limit) = plugin.devices()?;
        if devices.is_empty() {
            return Err(Error::new("it has no devices"));
        }
        Ok(Self { plugin: Arc::new(plugin), name, devices, message_limit })
    }

    fn port(&self, index: usize) -> Result<Port> {
        let device = index.try_into().ok().filter(|_| index < self.devices.len());
        let device = device.ok_or_else(|| Error::new(format!("it has no device {index}")))?;
        Ok(Port { plugin: self.plugin.clone(), device, message_limit: self.message_limit })
    }
}

impl Net for Foreign {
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
        Ok(Box::new(self.port(device)?.listen()?))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let handle = address.try_into().map_err(|_| Error::new("the address is not a handle"))?;
        Ok(Box::new(Wire::Dialling(Promise::of(self.port(device)?.dial(Handle(handle)))?)))
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    // Revision 0 cannot say that the settings demand it.
    Plugin::new(NAME).revision(1).net(start).check_settings(search::must_load)
}

// Programs link this copy in, so it exports no entry.
oxccl_sdk::plugin!(plugin(), export_if = any());
