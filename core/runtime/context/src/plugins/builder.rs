//! Starts a rank's transport plugins, in two steps: before and after the rank has joined its job.

use std::{net::IpAddr, sync::Arc};

use oxccl_abi::{P2pBox, PluginBox, PluginKind, ShmBox};
use oxccl_link::{Cpus, Named, NetOptions, Transports};
use oxccl_log::warn;
use oxccl_select::NominalBandwidth;
use oxccl_settings::Settings;
use oxccl_topology::RankLocation;

use super::{ALLOCATIONS, NetworkList, PluginRegistry, PluginReport};
use crate::{RankConfig, Result};

/// A rank's plugins before it has joined its job, when all but the networks can start.
pub(crate) struct TransportsBuilder {
    pub(crate) registry: PluginRegistry,
    shm: Option<Named<ShmBox>>,
    p2p: Option<Named<P2pBox>>,
}

impl TransportsBuilder {
    pub(crate) fn start(config: &RankConfig, settings: &Settings) -> Self {
        let mut registry = PluginRegistry::search(config, settings);
        for rejection in registry.found.rejected() {
            warn(&format!("skipped {rejection}"));
        }
        let shm = registry
            .start((PluginKind::SHM, PluginBox::shm), None, |_| !settings.shm_disable, 1)
            .0
            .pop();
        let p2p = if settings.p2p_disable { None } else { registry.start_p2p() };

        Self { registry, shm, p2p }
    }

    pub(crate) fn shares_memory(&self) -> bool {
        self.shm.is_some() || self.p2p.is_some()
    }

    /// Starts the networks, now that the rank knows its `address`, and its `index` among its host's
    /// `ranks`. It also returns what the host's adapters claim to carry.
    pub(crate) fn finish(
        mut self,
        settings: &Settings,
        address: IpAddr,
        place: &RankLocation,
        (index, ranks): (usize, usize),
    ) -> Result<(Transports, Vec<PluginReport>, NominalBandwidth)> {
        let networks = NetworkList::start(&mut self.registry, settings, address)?;
        let bandwidth = networks.bandwidth(place, ranks);
        let nets = networks.into_networks(settings, place, index)?;
        let Self { shm, p2p, registry } = self;
        let allocations = &ALLOCATIONS;
        let factors = [settings.flows_per_thread, settings.flow_threads];
        let flows = factors.into_iter().flatten().reduce(|a, b| a * b);
        let net_options = NetOptions {
            encrypt: settings.encrypt,
            flows,
            traffic_class: settings.traffic_class,
            ..Default::default()
        };
        let checksum = settings.checksum;
        Ok((
            Transports {
                shm,
                p2p,
                nets,
                net_options,
                cpus: Cpus::default(),
                wide_links: Arc::default(),
                allocations,
                checksum,
                warn,
            },
            registry.started,
            bandwidth,
        ))
    }
}
