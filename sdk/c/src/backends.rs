//! The Rust communicators behind one `ncclComm_t`: one for host memory and, on a rank that has a
//! GPU, one for that GPU.

use oxccl::{
    Communicator, Error, Sum,
    device::{Device, DeviceCommunicator, StreamRef},
};

use crate::{
    gpus::{UnsupportedGpu, host_can_read},
    result::{ApiError, Result},
};

pub(crate) struct Backends {
    pub(crate) on_gpu: Option<DeviceCommunicator>,
    /// On a rank without a GPU, the counterpart of the other ranks' `on_gpu`.
    host_peer_of_gpus: Option<Communicator>,
    all_have_gpus: bool,
    pub(crate) unsupported_gpu: Option<&'static UnsupportedGpu>,
    pub(crate) world: Communicator,
}

/// The communicator that runs a call.
#[derive(Clone, Copy)]
pub(crate) enum Backend<'a> {
    Host(&'a Communicator),
    Gpu(&'a DeviceCommunicator),
}

impl Backends {
    /// This is a collective call.
    pub(crate) fn new(world: Communicator, gpu: Option<&Device>) -> Result<Self> {
        let mut gpus = [u64::from(gpu.is_some())];
        world.all_reduce_in_place(&mut gpus, Sum)?;
        Ok(Self {
            on_gpu: gpu.map(|gpu| world.on_device(gpu)).transpose()?,
            host_peer_of_gpus: (gpu.is_none() && gpus != [0])
                .then(|| world.on_host())
                .transpose()?,
            all_have_gpus: gpus == [world.size() as u64],
            unsupported_gpu: UnsupportedGpu::find(),
            world,
        })
    }

    pub(crate) fn gpu(&self) -> Option<&Device> {
        self.on_gpu.as_ref().map(DeviceCommunicator::device)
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
        if !self.all_have_gpus {
            let rule = "some ranks have no GPU, so those that have one must give buffers on it";
            return Err(ApiError::usage(rule));
        }
        Ok(false)
    }

    /// The communicator for a call that [`Self::classify`] has classified.
    #[inline]
    pub(crate) fn backend(&self, is_on_gpu: bool) -> Backend<'_> {
        match &self.on_gpu {
            Some(on_gpu) if is_on_gpu => Backend::Gpu(on_gpu),
            _ => Backend::Host(self.host_peer_of_gpus.as_ref().unwrap_or(&self.world)),
        }
    }

    /// Before a host call, waits for the work on `stream`, which may be writing the buffers: some
    /// GPUs can access pageable memory. Fails during a capture, since a graph could not replay a
    /// host call.
    #[inline]
    pub(crate) fn wait_for(&self, stream: StreamRef<'_>) -> Result<()> {
        match (&self.on_gpu, self.unsupported_gpu) {
            (None, None) => Ok(()),
            (Some(on_gpu), _) => Ok(on_gpu.synchronize_stream(stream)?),
            // `classify` has rejected any stream except the default stream.
            (None, Some(gpus)) => gpus.wait_for_default_stream(),
        }
    }

    fn on_host(&self) -> impl Iterator<Item = &Communicator> {
        self.host_peer_of_gpus.iter().chain([&self.world])
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        let on_gpu = self.on_gpu.as_ref().and_then(DeviceCommunicator::failure);
        on_gpu.or_else(|| self.on_host().find_map(Communicator::failure))
    }

    pub(crate) fn abort(&self) {
        self.on_gpu.iter().for_each(DeviceCommunicator::abort);
        self.on_host().for_each(Communicator::abort);
    }

    /// Waits for the calls that are on streams.
    pub(crate) fn synchronize(&self) -> Result<()> {
        Ok(self.on_gpu.as_ref().map_or(Ok(()), DeviceCommunicator::synchronize)?)
    }
}
