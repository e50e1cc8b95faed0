//! Makes a communicator whose ranks may be on devices.

use std::sync::{Arc, PoisonError};

use oxccl_abi::MemoryKind;
use oxccl_engine::{NetPart, Parts};
use oxccl_settings::Settings;
use oxccl_streams::{Gather, HoldHandle, Release, Seat, Streams, Takes};
use oxccl_topology::{Position, Topology};
use serde::{Serialize, de::DeserializeOwned};

use super::{Device, DeviceCommunicator};
use crate::{Communicator, Error, ErrorKind, Result, drive::worker, member::Linking};

impl Communicator {
    /// Makes another communicator of the same ranks, in which this one works on `device`. This is
    /// a collective: every other rank calls this or [`Self::on_host`], on a thread of its own.
    ///
    /// Ranks may share a device, and may be of different vendors. It allocates, and may wait for
    /// work on the device.
    pub fn on_device(&self, device: &Device) -> Result<DeviceCommunicator> {
        let (ranks, streams) = self.bind(Some(device))?;
        let streams = streams.expect("a rank with a device gets streams");
        let mut bound = self.shared.bound.lock().unwrap_or_else(PoisonError::into_inner);
        bound.retain(|hold| !hold.is_gone());
        bound.push(streams.hold_handle());
        Ok(DeviceCommunicator { ranks, streams, device: device.clone() })
    }

    /// Keeps the calls that were enqueued on its device communicators from holding their streams.
    pub(crate) fn release_streams(&self) {
        let bound = self.shared.bound.lock().unwrap_or_else(PoisonError::into_inner);
        bound.iter().filter_map(HoldHandle::release).for_each(Release::end_in_background);
    }

    /// The part in [`Self::on_device`] of a rank that works in host memory.
    ///
    /// The result makes the collectives that devices make, with built-in operators, and sends and
    /// receives. With a peer on a device those match in order, and a mismatch fails it. To split
    /// it, split this communicator first.
    pub fn on_host(&self) -> Result<Self> {
        Ok(self.bind(None)?.0)
    }

    fn bind(&self, device: Option<&Device>) -> Result<(Self, Option<Streams>)> {
        let (parts, seat) = match device.map(|device| self.seat(device)).transpose() {
            Ok(found) => (found.as_ref().map(|found| found.0.clone()), Ok(found.map(|f| f.1))),
            Err(error) => (None, Err(error.to_string())),
        };
        // A device has adapters and memory of its own, which shared links cannot use.
        let ranks = self.duplicate_on(Linking::Private)?;
        let driver = &ranks.shared.driver;
        let mut setup = driver.take().engine.setup().clone();
        setup.parts = parts.unwrap_or(setup.parts);
        let binding = oxccl_streams::bind(
            &Ranks(self),
            setup,
            seat,
            self.shared.member.settings.buffer_bytes,
        )?;
        let streams = binding.start(&mut driver.take().engine, worker::waker(driver));
        // No rank may write to it before all have readied their engines.
        self.barrier()?;
        Ok((ranks, streams))
    }

    /// The plugins of a rank on `device`, with the adapters that are nearest to that.
    fn seat(&self, device: &Device) -> Result<(Arc<Parts>, Seat)> {
        let settings = &self.shared.member.settings;
        let topology = Topology::load(settings.topo_file.as_deref())
            .map_err(|error| Error::new(ErrorKind::Startup, error))?;
        let position = topology.locate("", device.pci_path(), 0).position;
        let mut parts = self.shared.member.start_parts()?;
        let nets = parts.nets.iter_mut();
        let takes: Vec<Takes> =
            nets.map(|net| aim(net, &topology, &position, settings)).collect::<Result<_>>()?;
        let seat = Seat {
            name: device.vendor().into(),
            vendor: device.plugin.clone(),
            number: device.number,
            uuid: device.properties.uuid,
            // A checksum is the host's to compute.
            takes: takes.first().copied().filter(|_| !settings.checksum).unwrap_or_default(),
            failure_grace: settings.failure_grace,
        };
        Ok((Arc::new(parts), seat))
    }
}

/// Gives a network the rails for a device at `position`, and says how they all take its memory.
fn aim(
    net: &mut NetPart,
    topology: &Topology,
    position: &Position,
    settings: &Settings,
) -> Result<Takes> {
    let failed = |why| Error::new(ErrorKind::Plugin, format!("network {}: {why}", net.name));
    let offered = net.net.devices().into_result().map_err(failed)?;
    let located: Vec<_> =
        offered.iter().map(|nic| topology.locate(&nic.name, &nic.pci_path, nic.speed)).collect();
    let rails = position.rails(&located);
    let Some(&first) = rails.first() else { return Err(failed("it has no devices".into())) };
    let distance = position.distance(&located[first].position);
    let is_near = (distance as u8) < settings.gdr_level && net.properties.needs_registration;
    let all_take = |kind| is_near && rails.iter().all(|&rail| offered[rail].memory.contains(&kind));
    let takes =
        Takes { pointer: all_take(MemoryKind::DEVICE), dma_buf: all_take(MemoryKind::DMA_BUF) };
    let names: Vec<_> = rails.iter().map(|&rail| &located[rail].name).collect();
    oxccl_log::info!(
        INIT | NET | GRAPH,
        None,
        "network {} uses {names:?} for the device, at distance {distance}: {takes:?}",
        net.name
    );
    net.rails = rails;
    Ok(takes)
}

/// Keeps the trait off the public type.
struct Ranks<'a>(&'a Communicator);

impl Gather for Ranks<'_> {
    type Error = Error;

    fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        self.0.broadcast_value(self.0.gather_values(own, 0)?.as_ref(), 0)
    }

    fn blame(&self, rank: usize, why: &str) -> Error {
        let text =
            format!("rank {rank} on {} cannot use its device: {why}", self.0.host_name(rank));
        Error::new(ErrorKind::Device, text).blaming(rank)
    }
}
