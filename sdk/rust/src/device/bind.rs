//! Creates a communicator whose ranks may be on devices.

use oxccl_device::{AllGather, DeviceExecutor, HoldHandle, Release};
use oxccl_os::lock;
use oxccl_progress::progress_thread;
use oxccl_select::with_fallback_warnings;
use serde::{Serialize, de::DeserializeOwned};

use super::{Device, DeviceCommunicator};
use crate::{Communicator, Error, ErrorKind, Result};

impl Communicator {
    /// Creates another communicator with the same ranks, in which this rank works on `device`. This
    /// is a collective call: every other rank calls this or [`Self::on_host`], each on its own
    /// thread.
    ///
    /// Ranks may share a device, and their devices may be from different vendors. The call
    /// allocates device memory, and may wait for work on the device.
    pub fn on_device(&self, device: &Device) -> Result<DeviceCommunicator> {
        let (ranks, executor) = self.bind(Some(device))?;
        let executor = executor.expect("a rank with a device gets an executor");
        let mut device_holds = lock(&self.shared.device_holds);
        device_holds.retain(|hold| !hold.is_gone());
        device_holds.push(executor.hold_handle());
        Ok(DeviceCommunicator { ranks, executor, device: device.clone() })
    }

    /// Releases any streams that failed calls of the device communicators are holding.
    pub(crate) fn release_streams(&self) {
        let device_holds = lock(&self.shared.device_holds);
        device_holds.iter().filter_map(HoldHandle::release).for_each(Release::end_in_background);
    }

    /// The counterpart of [`Self::on_device`] for a rank that works in host memory.
    ///
    /// The result supports the collectives that devices support, with built-in operators, and sends
    /// and receives. Messages to and from a peer on a device match in order, and a mismatch fails
    /// the communicator. The result cannot be split, so split this communicator first.
    pub fn on_host(&self) -> Result<Self> {
        Ok(self.bind(None)?.0)
    }

    fn bind(&self, device: Option<&Device>) -> Result<(Self, Option<DeviceExecutor>)> {
        // A rank whose device fails to start still takes part, so that every rank gets the error.
        let (transports, device_args) = match device
            .map(|device| self.shared.context.start_for_device(&device.0, &self.shared.list))
            .transpose()
        {
            Ok(found) => (found.as_ref().map(|found| found.0.clone()), Ok(found.map(|f| f.1))),
            Err(error) => (None, Err(error.to_string())),
        };
        // A device has its own adapters and memory, which shared links cannot use.
        let ranks = self.duplicate_with_private_links()?;
        let engine = &ranks.shared.engine;
        let mut comm = engine.lock().engine.comm_info().clone();
        comm.transports = transports.unwrap_or(comm.transports);
        let binding = oxccl_device::bind(
            &HostAllGather(self),
            comm,
            device_args,
            self.shared.context.settings.buffer_bytes,
        )?;
        let executor = binding.start(&mut engine.lock().engine, progress_thread::waker(engine));
        // No rank may send on the new communicator until every rank's engine is ready.
        with_fallback_warnings(false, || self.barrier())?;
        Ok((ranks, executor))
    }
}

/// A wrapper that keeps the [`AllGather`] trait out of the public API.
struct HostAllGather<'a>(&'a Communicator);

impl AllGather for HostAllGather<'_> {
    type Error = Error;

    fn all_gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let exchange = || self.0.broadcast_value(self.0.gather_values(own, 0)?.as_ref(), 0);
        with_fallback_warnings(false, exchange)
    }

    fn blame(&self, rank: usize, why: &str) -> Error {
        let text =
            format!("rank {rank} on {} cannot use its device: {why}", self.0.host_name(rank));
        Error::new(ErrorKind::Device, text).with_rank(rank)
    }
}
