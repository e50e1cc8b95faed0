//! Starts a rank's networks, and chooses the adapters that it uses.

use std::{cmp::Reverse, net::IpAddr};

use abi_stable::rtry;
use oxccl_abi::{NetBox, NetDevice, NetProperties, Outcome, PluginBox, PluginKind};
use oxccl_engine::NetPart;
use oxccl_settings::Settings;
use oxccl_topology::{Device, Place, Topology};

use crate::{Error, ErrorKind, Result, plugins::Catalogue};

/// A network that may serve.
pub(crate) struct Network {
    pub(crate) name: String,
    pub(crate) devices: Vec<Device>,
    net: NetBox,
    properties: NetProperties,
}

/// A host's layout and its networks.
pub(crate) struct Survey {
    pub(crate) topology: Topology,
    /// Best first.
    pub(crate) networks: Vec<Network>,
    /// The name of each other network, and a sentence on why it does not serve.
    pub(crate) unused: Vec<(String, String)>,
}

impl Survey {
    /// Starts the networks of a rank that the others reach at `address`.
    pub(crate) fn take(
        catalogue: &mut Catalogue,
        settings: &Settings,
        address: IpAddr,
    ) -> Result<Self> {
        let topology = Topology::load(settings.topo_file.as_deref())
            .map_err(|error| Error::new(ErrorKind::Startup, error))?;
        let open = |plugin: &PluginBox, host| -> Outcome<_> {
            let net = rtry!(plugin.net(host));
            let locate = |d: &NetDevice| topology.locate(&d.name, &d.pci_path, d.speed);
            let devices: Vec<Device> = rtry!(net.devices()).iter().map(locate).collect();
            if devices.is_empty() {
                return Outcome::RErr("it has no devices".into());
            }
            let name = plugin.name().into();
            net.properties().map(|properties| Network { name, devices, net, properties })
        };
        let (mut networks, mut unused) = (Vec::new(), Vec::new());
        for name in catalogue.names(PluginKind::NET) {
            let network = match &settings.net {
                Some(asked) if !asked.eq_ignore_ascii_case(&name) => {
                    Err(format!("{name} is passed over: OXCCL_NET or NCCL_NET names another"))
                }
                _ => catalogue.start_named((PluginKind::NET, open), Some(address), &name),
            };
            match network {
                Ok(network) if network.properties.priority < 0 && settings.net.is_none() => {
                    let why =
                        format!("{name} is passed over: it serves only if OXCCL_NET names it");
                    unused.push((name, why));
                }
                Ok(network) => networks.push(network),
                Err(why) => unused.push((name, why)),
            }
        }
        networks.sort_by_key(|network| Reverse(network.properties.priority));
        Ok(Self { topology, networks, unused })
    }

    /// The networks of the rank at `place`, before which come `index` others on its host.
    pub(crate) fn parts(
        self,
        settings: &Settings,
        place: &Place,
        index: usize,
    ) -> Result<Vec<NetPart>> {
        // A job on one host needs no network, unless the user has asked for something of one.
        let asked = [&settings.net, &settings.socket_ifname, &settings.socket_family];
        if self.networks.is_empty() && !self.unused.is_empty() && asked.iter().any(|s| s.is_some())
        {
            let is_wanted =
                |name: &str| settings.net.as_ref().is_none_or(|n| n.eq_ignore_ascii_case(name));
            let whys: Vec<_> =
                self.unused.into_iter().filter(|u| is_wanted(&u.0)).map(|u| u.1).collect();
            return Err(Error::new(ErrorKind::Plugin, format!("network {}", whys.join("; "))));
        }
        let position = self.topology.position_of(place);
        let part = |Network { name, devices, net, properties }| {
            let rails = position.rails(&devices);
            let names: Vec<_> = rails.iter().map(|&rail| &devices[rail].name).collect();
            oxccl_log::info!(INIT | NET | GRAPH, None, "network {name} uses {names:?}");
            NetPart { name, net, properties, rails, turn: index }
        };
        Ok(self.networks.into_iter().map(part).collect())
    }
}
