//! What a rank would find on this host, for `oxccl info`.

use oxccl_abi::{HostArc, PluginBox, PluginKind};
use oxccl_settings::{SettingReport, Settings};
use oxccl_topology::{DeviceKind, Distance, PciDevice, RankLocation};
use serde::Serialize;

use crate::{
    Error, Gpu, RankConfig, Result,
    plugins::{NetworkList, PluginRegistry},
};

/// The plugins, devices and settings of this host.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HostInfo {
    /// Each component of each plugin that was found, and then what could not be loaded.
    pub plugins: Vec<PluginInfo>,
    /// The topology file that was read.
    pub topology_file: Option<String>,
    /// The calling thread's cores, the GPUs that plugins drive or the topology file lists, and the
    /// adapters.
    pub devices: Vec<DeviceInfo>,
    /// The distance from each device to each other one.
    pub distances: Vec<Vec<Option<Distance>>>,
    /// The settings.
    pub settings: Vec<SettingReport>,
    /// The mistakes in the settings that would stop start-up.
    pub errors: Vec<String>,
}

/// One component of a plugin, or a file or directory that could not be loaded.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PluginInfo {
    /// The plugin's name, if it loaded.
    pub name: Option<String>,
    /// `net`, `shm`, `p2p`, `device`, `algorithm`, `tuner` or `profiler`, if it loaded.
    pub kind: Option<String>,
    /// The plugin's path, or `linked in`.
    pub origin: String,
    /// Why a rank would not use the component.
    pub unused: Option<String>,
}

/// A set of cores, a GPU or a network adapter.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The device's name, or else its bus id.
    pub name: String,
    /// `cpu`, `gpu` or `nic`.
    pub kind: &'static str,
    /// The network that offers the adapter. An adapter with none is known only from the topology
    /// file.
    pub network: Option<String>,
    /// Its PCI address.
    pub bus_id: Option<String>,
    /// Its NUMA node, if it is known to be on just one.
    pub numa_node: Option<u32>,
    /// An adapter's megabits a second.
    pub speed: Option<u64>,
    /// The adapters that a rank here gets, starting with the one that small messages take.
    pub rails: Vec<String>,
}

/// The plugins, devices and settings that a rank of a job across hosts would find here.
pub fn info(config: &RankConfig) -> Result<HostInfo> {
    let values = &config.values;
    let settings = &config.lenient_settings();
    let mut registry = PluginRegistry::search(config, settings);
    let address = oxccl_bootstrap::public_address().map_err(Error::from_bootstrap)?;
    let nets = NetworkList::start(&mut registry, settings, address)?;
    let vendors = registry.names(PluginKind::DEVICE);
    let gpus = vendors.iter().flat_map(|name| registry.start_devices(name)).flatten();
    let locate = |Gpu { vendor, number, properties, .. }| {
        nets.topology.locate(
            &format!("{vendor}:{number} {}", properties.name),
            &properties.pci_path,
            0,
        )
    };
    let gpus = gpus.map(locate).collect();
    let (positions, devices): (Vec<_>, _) =
        devices(&nets, gpus).into_iter().map(|(device, info)| (device.position, info)).unzip();
    let row = |from: usize| {
        let cell = |to: usize| (from != to).then(|| positions[from].distance(&positions[to]));
        (0..positions.len()).map(cell).collect()
    };
    Ok(HostInfo {
        plugins: plugins(&mut registry, settings, &nets),
        topology_file: nets.topology.file().map(|file| file.display().to_string()),
        devices,
        distances: (0..positions.len()).map(row).collect(),
        settings: values.report(),
        errors: values.errors().iter().map(ToString::to_string).collect(),
    })
}

fn plugins(
    registry: &mut PluginRegistry,
    settings: &Settings,
    nets: &NetworkList,
) -> Vec<PluginInfo> {
    let mut plugins = Vec::new();
    for kind in [
        PluginKind::NET,
        PluginKind::SHM,
        PluginKind::P2P,
        PluginKind::DEVICE,
        PluginKind::ALGORITHM,
        PluginKind::TUNER,
        PluginKind::PROFILER,
    ] {
        let start = |plugin: &PluginBox, host: HostArc| match kind {
            PluginKind::SHM => plugin.shm(host).map(drop),
            PluginKind::P2P => plugin.p2p(host).map(drop),
            PluginKind::DEVICE => plugin.device(host).map(drop),
            PluginKind::TUNER => plugin.tuner(host).map(drop),
            PluginKind::PROFILER => plugin.profiler(host).map(drop),
            _ => plugin.algorithms(host).map(drop),
        };
        let origins = registry.found.providing(kind).map(|loaded| loaded.origin.to_string());
        let origins: Vec<String> = origins.collect();
        let mut is_served = false;
        for (name, origin) in registry.names(kind).into_iter().zip(origins) {
            let skipped = |why: &str| Some(format!("{name} is skipped: {why}"));
            let unused = match kind {
                PluginKind::NET => nets.unused.iter().find(|u| u.0 == name).map(|u| u.1.clone()),
                PluginKind::SHM if settings.shm_disable => skipped("SHM_DISABLE is set"),
                PluginKind::P2P if settings.p2p_disable => skipped("P2P_DISABLE is set"),
                PluginKind::SHM | PluginKind::P2P if is_served => skipped("an earlier one is used"),
                _ => registry.start_named((kind, start), None, &name).err(),
            };
            is_served |= unused.is_none();
            plugins.push(PluginInfo {
                name: Some(name),
                kind: Some(kind.to_string()),
                origin,
                unused,
            });
        }
    }
    plugins.extend(registry.found.rejected().iter().map(|rejection| PluginInfo {
        name: None,
        kind: None,
        origin: rejection.origin.to_string(),
        unused: Some(rejection.reason.clone()),
    }));
    plugins
}

fn devices(nets: &NetworkList, mut gpus: Vec<PciDevice>) -> Vec<(PciDevice, DeviceInfo)> {
    let describe = |device: PciDevice,
                    kind,
                    network: Option<&String>,
                    nics: &[PciDevice],
                    first_rail: usize| {
        let mut rails = device.position.rails(nics);
        let first = first_rail.checked_rem(rails.len()).unwrap_or(0);
        rails.rotate_left(first);
        let info = DeviceInfo {
            name: device.name.clone(),
            kind,
            network: network.cloned(),
            bus_id: device.bus_id.clone(),
            numa_node: device.position.numa_node,
            speed: Some(device.speed).filter(|&speed| speed > 0),
            rails: rails.into_iter().map(|rail| nics[rail].name.clone()).collect(),
        };
        (device, info)
    };
    let is_among = |nic: &PciDevice, others: &[PciDevice]| {
        others.iter().any(|o| o.name == nic.name || o.bus_id.is_some() && o.bus_id == nic.bus_id)
    };
    let NetworkList { topology, networks, .. } = nets;
    let best = networks.first().map_or(&[][..], |network| &network.devices);
    let listed = topology.listed(DeviceKind::Nic);
    // If the best network uses none of the file's adapters, show the file's GPUs with the file's
    // adapters.
    let is_foreign = !listed.is_empty() && !listed.iter().any(|nic| is_among(nic, best));
    let for_gpus = if is_foreign { &listed } else { best };

    let position = topology.position_of(&RankLocation::here());
    let cores = PciDevice { name: "cores".into(), bus_id: None, speed: 0, position };
    let mut all = vec![describe(cores, "cpu", None, best, 0)];
    let mut undriven = topology.listed(DeviceKind::Gpu);
    undriven.retain(|gpu| !is_among(gpu, &gpus));
    gpus.append(&mut undriven);
    let gpus = gpus.into_iter().enumerate();
    all.extend(gpus.map(|(index, gpu)| describe(gpu, "gpu", None, for_gpus, index)));
    for network in networks {
        let offered = network.devices.iter().cloned();
        all.extend(offered.map(|nic| describe(nic, "nic", Some(&network.name), &[], 0)));
    }
    let others = listed.iter().filter(|nic| !networks.iter().any(|n| is_among(nic, &n.devices)));
    all.extend(others.map(|nic| describe(nic.clone(), "nic", None, &[], 0)));
    all
}
