//! The `nccl-net` plugin: runs an unmodified NCCL or RCCL network plugin as a [`Net`].
//!
//! Such a plugin is written for NCCL's proxy, and may rely on how that behaves. So a `Proxy` here
//! behaves the same: its service thread makes and closes connections, and its progress thread moves
//! their data. The runtime's threads never call the plugin. They pass buffers through each
//! connection's `Mailbox`. `docs/nccl-plugins.md` has the rules.

mod channel;
mod comm;
mod connection;
mod instance;
mod proxy;
mod service;
mod setup;

use std::sync::{Arc, Mutex};

use oxccl_nccl_abi::Logger;
use oxccl_nccl_loader::{ExportedTable, NcclKind};
use oxccl_sdk::{
    Connection, Error, Host, Listener, LogLevel, Net, NetDevice, NetPeer, NetProperties, Plugin,
    Result, lock,
};

use crate::{
    instance::{CommParameters, NcclHandle, PluginInstance},
    proxy::Proxy,
    setup::Setup,
};

/// The name of this plugin.
pub const NAME: &str = "nccl-net";

const NET: NcclKind = NcclKind::Net;

struct NcclNet {
    /// Started on first use, and again after it has stopped.
    proxy: Mutex<Option<Arc<Proxy>>>,
    plugin: Arc<PluginInstance>,
    name: String,
    devices: Vec<NetDevice>,
    message_limit: usize,
}

/// Starts the first plugin that loads, has the requested name, and has a device.
fn start(host: &Host) -> Result<Box<dyn Net>> {
    let logger = NET.logger(host);
    let comm = CommParameters::read(host);
    let mut reasons = Vec::new();
    let requested = host.setting("NET").filter(|requested| !requested.eq_ignore_ascii_case(NAME));
    for candidate in NET.candidates(host.setting(NET.setting()).as_deref()) {
        let (file, export) = match candidate.load(NET) {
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

/// Fails if the setting `NET_PLUGIN` names plugins and none of them loads.
fn check_named_plugins_load(host: &Host) -> Result<()> {
    let mut failures = Vec::new();
    let candidates = NET.candidates(host.setting(NET.setting()).as_deref());
    for candidate in candidates.iter().filter(|it| it.is_named) {
        match candidate.load(NET) {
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
        Ok(Self { proxy: Mutex::default(), plugin: Arc::new(plugin), name, devices, message_limit })
    }

    /// The proxy, and what it needs to make a connection on a device.
    fn setup(&self, index: usize, peer: Option<&NetPeer>) -> Result<(Arc<Proxy>, Setup)> {
        let device = index.try_into().ok().filter(|_| index < self.devices.len());
        let device = device.ok_or_else(|| Error::new(format!("it has no device {index}")))?;
        let mut current = lock(&self.proxy);
        if let Some(proxy) = current.as_ref().filter(|it| it.has_too_many_unclosed()) {
            proxy.stop();
        }
        let proxy = match current.as_ref().filter(|proxy| !proxy.has_stopped()) {
            Some(proxy) => proxy.clone(),
            None => current.insert(Arc::new(Proxy::start()?)).clone(),
        };
        let setup = Setup {
            plugin: self.plugin.clone(),
            service: proxy.service.clone(),
            progress: proxy.progress.clone(),
            device,
            message_limit: self.message_limit,
            group: peer.map(|peer| peer.group),
        };
        Ok((proxy, setup))
    }

    fn listen_on(&self, device: usize, peer: Option<&NetPeer>) -> Result<Box<dyn Listener>> {
        let (proxy, setup) = self.setup(device, peer)?;
        Ok(Box::new(setup.listen(proxy)?))
    }

    fn connect_on(
        &self,
        device: usize,
        address: &[u8],
        peer: Option<&NetPeer>,
    ) -> Result<Box<dyn Connection>> {
        let handle = address.try_into().map_err(|_| Error::new("the address is not a handle"))?;
        let (proxy, setup) = self.setup(device, peer)?;
        Ok(Box::new(setup.connect(proxy, NcclHandle(handle))))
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
        self.listen_on(device, None)
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        self.connect_on(device, address, None)
    }

    fn listen_for(&self, device: usize, peer: &NetPeer) -> Result<Box<dyn Listener>> {
        self.listen_on(device, Some(peer))
    }

    fn connect_to(
        &self,
        device: usize,
        address: &[u8],
        peer: &NetPeer,
    ) -> Result<Box<dyn Connection>> {
        self.connect_on(device, address, Some(peer))
    }

    // NCCL sets no time limit on a plugin.
    fn needs_patience(&self) -> bool {
        true
    }
}

/// The plugin, which `plugins/files` also builds as a shared object.
pub fn plugin() -> Plugin {
    // Earlier revisions called NCCL's plugins on other threads and in another order than NCCL does.
    Plugin::new(NAME).revision(3).net(start).check_settings(check_named_plugins_load)
}

// This copy is linked into programs, so it does not export its entry point.
oxccl_sdk::plugin!(plugin(), export_if = any());
