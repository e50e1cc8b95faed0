//! Starts a rank's networks, and chooses the adapters that it uses.

use std::{cell::Cell, cmp::Reverse, net::IpAddr};

use abi_stable::rtry;
use oxccl_abi::{LinkCost, NetBox, NetDevice, NetProperties, Outcome, PluginBox, PluginKind};
use oxccl_link::{AlignedBuf, Network, Rails};
use oxccl_select::NominalBandwidth;
use oxccl_settings::Settings;
use oxccl_topology::{PciDevice, RankLocation, Topology};

use super::{PluginRegistry, host, settings_after_networks};
use crate::{Error, ErrorKind, Result};

/// A network that has started, and may be used.
pub(crate) struct StartedNet {
    /// The plugin's name and, after a slash, the network's own name if it has one.
    pub(crate) name: String,
    pub(crate) devices: Vec<PciDevice>,
    net: NetBox,
    properties: NetProperties,
}

/// A host's layout and its networks.
pub(crate) struct NetworkList {
    pub(crate) topology: Topology,
    /// Best first.
    pub(crate) networks: Vec<StartedNet>,
    /// The name of each other network's plugin, and a sentence on why it is not used.
    pub(crate) unused: Vec<(String, String)>,
    /// Why the job must not start: the settings require one of those networks.
    refusal: Option<String>,
}

const NAMES_ANOTHER: &str = "OXCCL_NET or NCCL_NET names another";

/// Whether the user asked for the network `name`, or for none.
fn allows(settings: &Settings, name: &str) -> bool {
    settings.net.as_ref().is_none_or(|asked| asked.eq_ignore_ascii_case(name))
}

/// What a host's `ranks` can send if each has as many of its `adapters` as `rails` lists, unless
/// those report no speed.
pub(super) fn nominal_bandwidth(
    adapters: &[PciDevice],
    rails: &[usize],
    properties: &NetProperties,
    ranks: usize,
) -> Option<NominalBandwidth> {
    /// Bytes of payload a second for each claimed megabit.
    const PAYLOAD: f64 = 0.95 * 1e6 / 8.0;
    let speed = Some(adapters[*rails.first()?].speed).filter(|&speed| speed > 0)?;
    let alike = adapters.iter().filter(|adapter| adapter.speed == speed).count();
    let sent_by = |ranks: usize| {
        let bytes = speed as f64 * alike.min(ranks * rails.len()) as f64 * PAYLOAD;
        // A network that needs no registration copies, at the pace of the ranks' cores.
        let copied = ranks as f64 * LinkCost::NETWORK.bandwidth;
        if properties.needs_registration { bytes } else { bytes.min(copied) }
    };
    Some(NominalBandwidth { host: sent_by(ranks), rank: sent_by(1) })
}

impl NetworkList {
    /// Starts the networks of a rank that the others reach at `address`.
    pub(crate) fn start(
        registry: &mut PluginRegistry,
        settings: &Settings,
        address: IpAddr,
    ) -> Result<Self> {
        let is_another = Cell::new(false);
        let open = |plugin: &PluginBox, host| -> Outcome<_> {
            let net = rtry!(plugin.net(host));
            let own = rtry!(net.name()).into_option().map(String::from);
            let names: Vec<_> = [plugin.name().into()].into_iter().chain(own).collect();
            if !names.iter().any(|name| allows(settings, name)) {
                is_another.set(true);
                return Outcome::RErr(NAMES_ANOTHER.into());
            }
            let adapters = rtry!(net.devices());
            if adapters.is_empty() {
                return Outcome::RErr("it has no devices".into());
            }
            let name = names.join("/");
            let properties = rtry!(net.properties());
            Outcome::ROk((StartedNet { name, devices: Vec::new(), net, properties }, adapters))
        };
        let mut networks = Vec::new();
        let mut unused = Vec::new();
        let mut refusal = None;
        let plugins = registry.names(PluginKind::NET);
        // Where no plugin has the name that was asked for, a network may, once it has started.
        let is_known = plugins.iter().any(|name| allows(settings, name));
        for name in plugins {
            is_another.set(is_known && !allows(settings, &name));
            let network = match is_another.get() {
                true => Err(format!("{name} is skipped: {NAMES_ANOTHER}")),
                false => registry.start_named((PluginKind::NET, open), Some(address), &name),
            };
            match network {
                Ok((network, _)) if network.properties.priority < 0 && settings.net.is_none() => {
                    let why = format!("{name} is skipped: it is used only if OXCCL_NET names it");
                    unused.push((name, why));
                }
                Ok(network) => networks.push(network),
                Err(why) => {
                    // Only a network that was wanted, and failed, can stop the job.
                    if !is_another.get()
                        && let Some(plugin) = registry.find(PluginKind::NET, &name)
                    {
                        let checked =
                            plugin.check_settings(host(&name, &registry.values, Some(address)));
                        refusal = refusal.or(checked.into_result().err().map(String::from));
                    }
                    unused.push((name, why));
                }
            }
        }

        // A network may have named the topology file as it started.
        let topo_file = settings_after_networks(&registry.values).topo_file;
        let topology = Topology::load(topo_file.as_deref()).map_err(Error::startup)?;
        let locate = |d: &NetDevice| topology.locate(&d.name, &d.pci_path, d.speed);
        let mut networks = Vec::from_iter(networks.into_iter().map(|(network, adapters)| {
            StartedNet { devices: adapters.iter().map(locate).collect(), ..network }
        }));
        networks.sort_by_key(|network| Reverse(network.properties.priority));
        Ok(Self { topology, networks, unused, refusal })
    }

    /// The error for having no network. A job on one host needs none, unless the user has asked for
    /// a particular network or interface.
    fn missing_network_error(&self, settings: &Settings) -> Option<String> {
        let reasons = |wanted: &dyn Fn(&str) -> bool| {
            let unused = self.unused.iter().filter(|(name, _)| wanted(name));
            unused.map(|(_, why)| why.as_str()).collect::<Vec<_>>().join("; ")
        };
        let asked = [&settings.net, &settings.socket_ifname, &settings.socket_family];
        match (reasons(&|name| allows(settings, name)), &settings.net) {
            (none, Some(net)) if none.is_empty() => Some(format!(
                "there is no network {net:?}, which OXCCL_NET or NCCL_NET asks for. Add its \
                 directory to OXCCL_PLUGIN_PATH, or its file to NCCL_NET_PLUGIN ({})",
                reasons(&|_| true)
            )),
            (reasons, _) if reasons.is_empty() || asked.iter().all(|s| s.is_none()) => None,
            (reasons, _) => Some(format!("network {reasons}")),
        }
    }

    /// What this host's `ranks` can send to other hosts. It goes by what the rails of the rank at
    /// `place` claim, assuming that each of the others has as many.
    pub(crate) fn bandwidth(&self, place: &RankLocation, ranks: usize) -> NominalBandwidth {
        let of_best = |StartedNet { devices, properties, .. }: &StartedNet| {
            let rails = self.topology.position_of(place).rails(devices);
            nominal_bandwidth(devices, &rails, properties, ranks)
        };
        self.networks.first().and_then(of_best).unwrap_or(NominalBandwidth::TYPICAL)
    }

    /// The networks of the rank at `place`, which is the `index`th rank on its host.
    pub(crate) fn into_networks(
        self,
        settings: &Settings,
        place: &RankLocation,
        index: usize,
    ) -> Result<Vec<Network>> {
        let missing_network_error =
            self.missing_network_error(settings).filter(|_| self.networks.is_empty());
        if let Some(why) = self.refusal.or(missing_network_error) {
            return Err(Error::new(ErrorKind::Plugin, why));
        }
        let position = self.topology.position_of(place);
        let component = |StartedNet { name, devices, net, properties }| {
            if properties.needs_registration {
                AlignedBuf::expect_registration();
            }
            let rails = position.rails(&devices);
            let names: Vec<_> = rails.iter().map(|&rail| &devices[rail].name).collect();
            oxccl_log::info!(INIT | NET | GRAPH, None, "network {name} uses {names:?}");
            let speeds = devices.iter().map(|device| device.speed).collect();
            let rails =
                Rails { nearest: rails, first: index, speeds, may_cross: settings.cross_nic };
            let (warned, has_lost_completion) = Default::default();
            Network { name, net, properties, rails, warned, has_lost_completion }
        };
        Ok(self.networks.into_iter().map(component).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_the_bandwidth_of_its_own_rails_and_a_host_that_of_all_its_ranks() {
        let bandwidth = |speed, rails: &[usize], needs_registration, ranks| {
            let position = Default::default();
            let adapter = PciDevice { name: String::new(), bus_id: None, speed, position };
            let properties = NetProperties { priority: 0, one_way: false, needs_registration };
            let found = nominal_bandwidth(&vec![adapter; 8], rails, &properties, ranks);
            found.map(|found| [found.host, found.rank])
        };
        assert_eq!(bandwidth(400_000, &[3], true, 8), Some([380e9, 47.5e9]));
        assert_eq!(bandwidth(400_000, &[3], true, 2), Some([95e9, 47.5e9]));
        assert_eq!(bandwidth(400_000, &[0, 1, 2, 3], true, 8), Some([380e9, 190e9]));
        assert_eq!(bandwidth(400_000, &[3], false, 8), Some([20e9, 2.5e9]));
        assert_eq!(bandwidth(0, &[3], true, 8), None);
    }
}
