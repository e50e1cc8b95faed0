//! The Rust communicators behind one `ncclComm_t`: one for host memory and, on a rank that has a
//! GPU, one for that GPU.

use std::{
    ffi::c_int,
    sync::{Arc, Mutex},
};

use oxccl::{
    Communicator, Error, Sum,
    device::{Device, DeviceCommunicator, StreamRef},
};
use oxccl_os::lock;

use crate::{
    binding::Binding,
    gpus::{UnsupportedGpu, host_can_read},
    result::{ApiError, Result},
};

pub(crate) struct Backends {
    /// Present if any rank has a GPU, except while the communicator is suspended. Declared before
    /// `world`, so that it is dropped first.
    binding: Mutex<Option<Binding>>,
    gpu: Option<Device>,
    /// The number of ranks that have a GPU.
    gpu_count: usize,
    pub(crate) unsupported_gpu: Option<&'static UnsupportedGpu>,
    pub(crate) world: Communicator,
}

/// The communicator that runs a call.
pub(crate) enum Backend<'a> {
    World(&'a Communicator),
    HostPeer(Arc<Communicator>),
    Gpu(Arc<DeviceCommunicator>),
}

impl Backends {
    /// This is a collective call.
    pub(crate) fn new(world: Communicator, gpu: Option<Device>) -> Result<Self> {
        let mut gpu_count = [u64::from(gpu.is_some())];
        world.all_reduce_in_place(&mut gpu_count, Sum)?;
        let backends = Self {
            binding: Mutex::default(),
            gpu,
            gpu_count: gpu_count[0] as usize,
            unsupported_gpu: UnsupportedGpu::find(),
            world,
        };
        backends.bind().map(|()| backends)
    }

    /// Allocates what GPU calls need, unless the ranks have it. This is a collective call.
    pub(crate) fn bind(&self) -> Result<()> {
        if self.gpu_count > 0 && self.binding().is_none() {
            let binding = Binding::new(&self.world, self.gpu())?;
            *lock(&self.binding) = Some(binding);
        }
        Ok(())
    }

    /// Undoes [`Self::bind`]. Every rank must call this, or none.
    pub(crate) fn unbind(&self) {
        // Dropping waits for the peers, so it happens outside the lock.
        let _binding = lock(&self.binding).take();
    }

    fn binding(&self) -> Option<Binding> {
        lock(&self.binding).clone()
    }

    pub(crate) fn on_gpu(&self) -> Option<Arc<DeviceCommunicator>> {
        match self.binding()? {
            Binding::Gpu(on_gpu) => Some(on_gpu),
            Binding::HostPeer(_) => None,
        }
    }

    #[inline]
    pub(crate) fn gpu(&self) -> Option<&Device> {
        self.gpu.as_ref()
    }

    /// Whether every call is in host memory, and no stream can be using its buffers.
    #[inline]
    pub(crate) fn is_host_only(&self) -> bool {
        self.gpu_count == 0 && self.unsupported_gpu.is_none()
    }

    /// The number of the rank's GPU, or -1 if it has none.
    pub(crate) fn gpu_number(&self) -> c_int {
        self.gpu().map_or(-1, |gpu| gpu.number() as c_int)
    }

    /// Whether a call on the buffers at `addresses` runs on the GPU. If it does, the addresses are
    /// replaced by their GPU addresses.
    #[inline]
    pub(crate) fn classify(&self, addresses: &mut [Option<u64>; 2], stream: usize) -> Result<bool> {
        match (self.gpu(), self.unsupported_gpu) {
            (None, None) => Ok(false),
            (None, Some(gpus)) => {
                gpus.check(addresses.iter().flatten().copied(), stream).map(|()| false)
            }
            (Some(gpu), _) => self.classify_with_gpu(gpu, addresses, stream),
        }
    }

    fn classify_with_gpu(
        &self,
        gpu: &Device,
        addresses: &mut [Option<u64>; 2],
        stream: usize,
    ) -> Result<bool> {
        let mut on_gpu = *addresses;
        let mut pageable = None;
        let mut has_reachable = false;
        for address in on_gpu.iter_mut().flatten() {
            match gpu.address_of(*address)? {
                Some(found) => (*address, has_reachable) = (found, true),
                // A graph's allocation has no owner until the graph runs. The default stream cannot
                // be captured, so it never has such a buffer.
                None if stream != 0 && !host_can_read(*address) => has_reachable = true,
                None => pageable = Some(*address),
            }
        }
        let Some(pageable) = pageable else {
            *addresses = on_gpu;
            return Ok(true);
        };
        // Pageable memory cannot be mixed even with pinned memory, although the host can read both:
        // a rank that is not the root sees only the pinned buffer, and would use its GPU.
        if has_reachable {
            let text = format!("{pageable:#x} is not memory of {gpu}, and the other buffer is");
            return Err(ApiError::argument(text + " its own, managed or pinned memory"));
        }
        if self.gpu_count < self.world.size() {
            let rule = "some ranks have no GPU, so those that have one must give buffers on it";
            return Err(ApiError::usage(rule));
        }
        Ok(false)
    }

    /// The communicator for a call that [`Self::classify`] has classified.
    #[inline]
    pub(crate) fn backend(&self, is_on_gpu: bool) -> Result<Backend<'_>> {
        if self.gpu_count == 0 {
            return Ok(Backend::World(&self.world));
        }
        Ok(match self.binding().ok_or_else(suspended)? {
            Binding::Gpu(on_gpu) if is_on_gpu => Backend::Gpu(on_gpu),
            Binding::Gpu(_) => Backend::World(&self.world),
            Binding::HostPeer(on_host) => Backend::HostPeer(on_host),
        })
    }

    /// Before a host call, waits for the work on `stream`, which may be writing the buffers: some
    /// GPUs can access pageable memory. Fails during a capture, since a graph could not replay a
    /// host call.
    #[inline]
    pub(crate) fn wait_for(&self, stream: StreamRef<'_>) -> Result<()> {
        match (self.gpu(), self.unsupported_gpu) {
            (None, None) => Ok(()),
            (Some(_), _) => Ok(self.on_gpu().ok_or_else(suspended)?.synchronize_stream(stream)?),
            // `classify` has rejected any stream except the default stream.
            (None, Some(gpus)) => gpus.wait_for_default_stream(),
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.binding().and_then(|binding| binding.failure()).or_else(|| self.world.failure())
    }

    pub(crate) fn abort(&self) {
        self.binding().inspect(Binding::abort);
        self.world.abort();
    }

    /// Waits for the calls that are on streams.
    pub(crate) fn synchronize(&self) -> Result<()> {
        Ok(self.on_gpu().map_or(Ok(()), |on_gpu| on_gpu.synchronize())?)
    }
}

pub(crate) fn suspended() -> ApiError {
    ApiError::usage("comm is suspended: call ncclCommResume on every rank first")
}
