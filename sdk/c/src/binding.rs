//! The communicator that carries a job's GPU calls. It owns all the GPU memory of an `ncclComm_t`,
//! so suspending drops it and resuming creates another.

use std::sync::{Arc, Mutex, Weak};

use oxccl::{
    Communicator, Error,
    device::{Device, DeviceCommunicator},
};
use oxccl_os::lock;

use crate::result::Result;

/// Every device communicator that this library has created.
static IN_PROCESS: Mutex<Vec<Weak<DeviceCommunicator>>> = Mutex::new(Vec::new());

/// A call holds a clone, so that no lock keeps another thread from aborting it.
#[derive(Clone)]
pub(crate) enum Binding {
    Gpu(Arc<DeviceCommunicator>),
    /// On a rank without a GPU, the counterpart of the other ranks' `Gpu`.
    HostPeer(Arc<Communicator>),
}

impl Binding {
    /// This is a collective call.
    pub(crate) fn new(world: &Communicator, gpu: Option<&Device>) -> Result<Self> {
        let Some(gpu) = gpu else { return Ok(Self::HostPeer(Arc::new(world.on_host()?))) };
        let on_gpu = Arc::new(world.on_device(gpu)?);
        let mut in_process = lock(&IN_PROCESS);
        in_process.retain(|other| other.strong_count() > 0);
        in_process.push(Arc::downgrade(&on_gpu));
        Ok(Self::Gpu(on_gpu))
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        match self {
            Self::Gpu(on_gpu) => on_gpu.failure(),
            Self::HostPeer(on_host) => on_host.failure(),
        }
    }

    pub(crate) fn abort(&self) {
        match self {
            Self::Gpu(on_gpu) => on_gpu.abort(),
            Self::HostPeer(on_host) => on_host.abort(),
        }
    }
}

/// Whether a graph that still exists has captured a call of any communicator of this process.
///
/// Such a graph holds the addresses of its own communicator's memory. It also keeps the runtime
/// from freeing any other communicator's, because a driver's free waits for running kernels.
pub(crate) fn any_is_captured() -> bool {
    let in_process = lock(&IN_PROCESS).clone();
    in_process.iter().filter_map(Weak::upgrade).any(|on_gpu| on_gpu.is_captured())
}
