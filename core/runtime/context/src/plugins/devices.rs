//! Starts a plugin's devices, and chooses the adapters that a rank on one of them uses.

use std::sync::Arc;

use oxccl_abi::{DeviceBox, DeviceProperties, MemoryKind, Outcome, PluginBox, PluginKind};
use oxccl_device::{DeviceArgs, GdrCaps, IsDead};
use oxccl_link::{Network, Transports};
use oxccl_settings::Settings;
use oxccl_topology::{PciPosition, Topology};

use super::{PluginRegistry, networks::nominal_bandwidth};
use crate::{Error, ErrorKind, Result};

/// One device of a started plugin.
#[derive(Clone)]
pub struct Gpu {
    /// The plugin's name.
    pub vendor: Arc<str>,
    /// The plugin.
    pub plugin: Arc<DeviceBox>,
    /// The device's number, as the vendor's library counts.
    pub number: usize,
    /// The properties that the plugin reports.
    pub properties: Arc<DeviceProperties>,
}

impl PluginRegistry {
    /// The devices of the plugin called `vendor`. There is at least one.
    pub fn start_devices(&mut self, vendor: &str) -> Result<Vec<Gpu>> {
        let failed = |why| Error::new(ErrorKind::Plugin, why);
        if self.find(PluginKind::DEVICE, vendor).is_none() {
            let names = self.names(PluginKind::DEVICE);
            let rejected = self.found.rejected().iter();
            let rejected: String = rejected.map(|one| format!("; skipped {one}")).collect();
            return Err(failed(format!(
                "there is no device plugin {vendor:?}; found {names:?}{rejected}. Add its \
                 directory to OXCCL_PLUGIN_PATH"
            )));
        }
        let start = |plugin: &PluginBox, host| {
            plugin.device(host).and_then(|started| match started.devices() {
                Outcome::ROk(all) if all.is_empty() => Outcome::RErr("it has no devices".into()),
                all => all.map(|all| (Arc::new(started), all)),
            })
        };
        let (plugin, all) =
            self.start_named((PluginKind::DEVICE, start), None, vendor).map_err(failed)?;
        let gpu = |(number, properties)| Gpu {
            vendor: vendor.into(),
            plugin: plugin.clone(),
            number,
            properties: Arc::new(properties),
        };
        Ok(all.into_iter().enumerate().map(gpu).collect())
    }
}

/// The arguments with which a rank binds to `gpu`. The rank's `transports` get the adapters that
/// are nearest to that GPU.
pub(crate) fn device_args(
    gpu: &Gpu,
    transports: &mut Transports,
    settings: &Settings,
    is_dead: IsDead,
) -> Result<DeviceArgs> {
    let topology = Topology::load(settings.topo_file.as_deref()).map_err(Error::startup)?;
    let position = topology.locate("", &gpu.properties.pci_path, 0).position;
    let nets = transports.nets.iter_mut();
    let chosen: Vec<_> =
        nets.map(|net| choose_rails(net, &topology, &position, settings)).collect::<Result<_>>()?;
    let (gdr, bandwidth) = chosen.first().copied().unwrap_or_default();
    // Checksums and encryption run on the host, so their data must pass through host memory.
    let is_ip = transports.nets.first().is_some_and(|net| net.net.is_ip());
    let needs_host = settings.checksum || settings.encrypt.unwrap_or(is_ip);
    Ok(DeviceArgs {
        name: gpu.vendor.to_string(),
        vendor: gpu.plugin.clone(),
        number: gpu.number,
        uuid: gpu.properties.uuid,
        gdr: if needs_host { GdrCaps::default() } else { gdr },
        bandwidth,
        failure_grace: settings.failure_grace,
        yields: settings.device_yields,
        registers_graphs: settings.graph_register,
        is_dead,
    })
}

/// Gives a network the rails for a device at `position`, and returns the GPUDirect support that
/// they all have, and the bytes a second that they claim to carry.
fn choose_rails(
    net: &mut Network,
    topology: &Topology,
    position: &PciPosition,
    settings: &Settings,
) -> Result<(GdrCaps, Option<u64>)> {
    let failed = |why| Error::new(ErrorKind::Plugin, format!("network {}: {why}", net.name));
    let offered = net.net.devices().into_result().map_err(failed)?;
    let located: Vec<_> =
        offered.iter().map(|nic| topology.locate(&nic.name, &nic.pci_path, nic.speed)).collect();
    let rails = position.rails(&located);
    let Some(&first) = rails.first() else { return Err(failed("it has no devices".into())) };
    let distance = position.distance(&located[first].position);
    let is_near = (distance as u8) < settings.gdr_level && net.properties.needs_registration;
    let all_take = |kind| is_near && rails.iter().all(|&rail| offered[rail].memory.contains(&kind));
    let gdr =
        GdrCaps { pointer: all_take(MemoryKind::DEVICE), dma_buf: all_take(MemoryKind::DMA_BUF) };
    let names: Vec<_> = rails.iter().map(|&rail| &located[rail].name).collect();
    oxccl_log::info!(
        INIT | NET | GRAPH,
        None,
        "network {} uses {names:?} for the device, at distance {distance}: {gdr:?}",
        net.name
    );
    let bandwidth = nominal_bandwidth(&located, &rails, &net.properties, 1);
    net.rails.nearest = rails;
    Ok((gdr, bandwidth.map(|bandwidth| bandwidth.rank as u64)))
}
