//! Puts a rank's plugins together, as the parts of its engines.

use std::net::IpAddr;

use oxccl_abi::{P2pBox, PluginBox, PluginKind, ShmBox};
use oxccl_engine::{Part, Parts};
use oxccl_settings::{Settings, Values};
use oxccl_topology::Place;

use super::{Catalogue, PluginReport};
use crate::{Result, buffer::ALLOCATIONS, error::warn, networks::Survey, planner::Planner};

/// A rank's plugins before it has met its job, when all but the networks can start.
pub(crate) struct Assembly {
    catalogue: Catalogue,
    shm: Option<Part<ShmBox>>,
    p2p: Option<Part<P2pBox>>,
    chooser: oxccl_plan::Chooser,
    /// What the ranks must have alike, by name, for them to compare.
    pub(crate) agreed: Vec<(String, String)>,
}

impl Assembly {
    pub(crate) fn start(values: &Values, settings: &Settings) -> Result<Self> {
        let mut catalogue = Catalogue::search(values, settings);
        for rejection in catalogue.found.rejected() {
            warn(&format!("passed over {rejection}"));
        }
        let shm = catalogue
            .start((PluginKind::SHM, PluginBox::shm), None, |_| !settings.shm_disable, 1)
            .0
            .pop();
        let p2p = if settings.p2p_disable { None } else { catalogue.start_p2p() };

        let Planner { chooser, mut agreed } = Planner::among(&mut catalogue, settings)?;
        agreed.push(("OXCCL_CHECKSUM".into(), u8::from(settings.checksum).to_string()));
        Ok(Self { catalogue, shm, p2p, chooser, agreed })
    }

    pub(crate) fn shares_memory(&self) -> bool {
        self.shm.is_some() || self.p2p.is_some()
    }

    /// Starts the networks, now that the rank knows its `address`, and its `index` among
    /// its host's `ranks`.
    pub(crate) fn finish(
        mut self,
        settings: &Settings,
        address: IpAddr,
        place: &Place,
        (index, ranks): (usize, usize),
    ) -> Result<(Parts, Vec<PluginReport>)> {
        let survey = Survey::take(&mut self.catalogue, settings, address)?;
        self.chooser.claimed_bandwidth = survey.bandwidth(place, ranks);
        let nets = survey.parts(settings, place, index)?;
        let Self { shm, p2p, chooser, catalogue, .. } = self;
        let (allocations, checksum) = (&ALLOCATIONS, settings.checksum);
        Ok((Parts { shm, p2p, nets, chooser, allocations, checksum, warn }, catalogue.started))
    }
}
