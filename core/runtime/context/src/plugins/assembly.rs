//! Puts a rank's plugins together, as the parts of its engines.

use std::net::IpAddr;

use oxccl_abi::{P2pBox, PluginBox, PluginKind, ShmBox};
use oxccl_link::{Named, Transports};
use oxccl_log::warn;
use oxccl_settings::Settings;
use oxccl_topology::Place;

use super::{ALLOCATIONS, Catalogue, PluginReport, Survey};
use crate::{Config, Result};

/// A rank's plugins before it has met its job, when all but the networks can start.
pub(crate) struct Assembly {
    pub(crate) catalogue: Catalogue,
    shm: Option<Named<ShmBox>>,
    p2p: Option<Named<P2pBox>>,
}

impl Assembly {
    pub(crate) fn start(config: &Config, settings: &Settings) -> Self {
        let mut catalogue = Catalogue::search(config, settings);
        for rejection in catalogue.found.rejected() {
            warn(&format!("passed over {rejection}"));
        }
        let shm = catalogue
            .start((PluginKind::SHM, PluginBox::shm), None, |_| !settings.shm_disable, 1)
            .0
            .pop();
        let p2p = if settings.p2p_disable { None } else { catalogue.start_p2p() };

        Self { catalogue, shm, p2p }
    }

    pub(crate) fn shares_memory(&self) -> bool {
        self.shm.is_some() || self.p2p.is_some()
    }

    /// Starts the networks, now that the rank knows its `address`, and its `index` among
    /// its host's `ranks`. It also gives the bytes a second that the host's adapters claim to
    /// carry.
    pub(crate) fn finish(
        mut self,
        settings: &Settings,
        address: IpAddr,
        place: &Place,
        (index, ranks): (usize, usize),
    ) -> Result<(Transports, Vec<PluginReport>, f64)> {
        let survey = Survey::take(&mut self.catalogue, settings, address)?;
        let bandwidth = survey.bandwidth(place, ranks);
        let nets = survey.parts(settings, place, index)?;
        let Self { shm, p2p, catalogue } = self;
        let (allocations, checksum) = (&ALLOCATIONS, settings.checksum);
        Ok((
            Transports { shm, p2p, nets, allocations, checksum, warn },
            catalogue.started,
            bandwidth,
        ))
    }
}
