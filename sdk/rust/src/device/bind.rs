//! Makes a communicator whose ranks may be on devices.

use oxccl_device::{AllGather, DeviceExecutor, HoldHandle, Release};
use oxccl_os::lock;
use oxccl_progress::progress_thread;
use serde::{Serialize, de::DeserializeOwned};

use super::{Device, DeviceCommunicator};
use crate::{Communicator, Error, ErrorKind, Result};

impl Communicator {
    /// Makes another communicator of the same ranks, in which this one works on `device`. This is
    /// a collective: every other rank calls this or [`Self::on_host`], on a thread of its own.
    ///
    /// Ranks may share a device, and may be of different vendors. It allocates, and may wait for
    /// work on the device.
    pub fn on_device(&self, device: &Device) -> Result<DeviceCommunicator> {
        let (ranks, streams) = self.bind(Some(device))?;
        let streams = streams.expect("a rank with a device gets streams");
        let mut bound = lock(&self.shared.bound);
        bound.retain(|hold| !hold.is_gone());
        bound.push(streams.hold_handle());
        Ok(DeviceCommunicator { ranks, streams, device: device.clone() })
    }

    /// Keeps the calls that were enqueued on its device communicators from holding their streams.
    pub(crate) fn release_streams(&self) {
        let bound = lock(&self.shared.bound);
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

    fn bind(&self, device: Option<&Device>) -> Result<(Self, Option<DeviceExecutor>)> {
        let (parts, seat) =
            match device.map(|device| self.shared.member.start_for_device(&device.0)).transpose() {
                Ok(found) => (found.as_ref().map(|found| found.0.clone()), Ok(found.map(|f| f.1))),
                Err(error) => (None, Err(error.to_string())),
            };
        // A device has adapters and memory of its own, which shared links cannot use.
        let ranks = self.duplicate_with_private_links()?;
        let driver = &ranks.shared.driver;
        let mut setup = driver.lock().engine.comm_info().clone();
        setup.transports = parts.unwrap_or(setup.transports);
        let binding = oxccl_device::bind(
            &Ranks(self),
            setup,
            seat,
            self.shared.member.settings.buffer_bytes,
        )?;
        let streams = binding.start(&mut driver.lock().engine, progress_thread::waker(driver));
        // No rank may write to it before all have readied their engines.
        self.barrier()?;
        Ok((ranks, streams))
    }
}

/// Keeps the trait off the public type.
struct Ranks<'a>(&'a Communicator);

impl AllGather for Ranks<'_> {
    type Error = Error;

    fn all_gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        self.0.broadcast_value(self.0.gather_values(own, 0)?.as_ref(), 0)
    }

    fn blame(&self, rank: usize, why: &str) -> Error {
        let text =
            format!("rank {rank} on {} cannot use its device: {why}", self.0.host_name(rank));
        Error::new(ErrorKind::Device, text).with_rank(rank)
    }
}
