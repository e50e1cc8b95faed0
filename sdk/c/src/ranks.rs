//! A formed communicator, which takes host memory and, on a rank that has a GPU, that GPU's.

use oxccl::{
    Communicator, Error, Sum,
    device::{Device, DeviceCommunicator, StreamRef},
};

use crate::{
    gpus::{Unserved, host_can_read},
    result::{Fault, Result},
};

pub(crate) struct Ranks {
    pub(crate) on_gpu: Option<DeviceCommunicator>,
    /// Stands in for that on a rank with no GPU, if others have one.
    beside_gpus: Option<Communicator>,
    all_have_gpus: bool,
    pub(crate) unserved: Option<&'static Unserved>,
    pub(crate) world: Communicator,
}

/// What serves a call.
#[derive(Clone, Copy)]
pub(crate) enum Side<'a> {
    Host(&'a Communicator),
    Gpu(&'a DeviceCommunicator),
}

impl Ranks {
    /// This is a collective.
    pub(crate) fn new(world: Communicator, gpu: Option<&Device>) -> Result<Self> {
        let mut gpus = [u64::from(gpu.is_some())];
        world.all_reduce_in_place(&mut gpus, Sum)?;
        Ok(Self {
            on_gpu: gpu.map(|gpu| world.on_device(gpu)).transpose()?,
            beside_gpus: (gpu.is_none() && gpus != [0]).then(|| world.on_host()).transpose()?,
            all_have_gpus: gpus == [world.size() as u64],
            unserved: Unserved::find(),
            world,
        })
    }

    pub(crate) fn gpu(&self) -> Option<&Device> {
        self.on_gpu.as_ref().map(DeviceCommunicator::device)
    }

    /// Whether a call on the buffers at `addresses` is the GPU's. If so, they become its addresses.
    #[inline]
    pub(crate) fn place(&self, addresses: &mut [Option<u64>; 2], stream: usize) -> Result<bool> {
        match (self.gpu(), self.unserved) {
            (None, None) => Ok(false),
            (None, Some(gpus)) => {
                gpus.check(addresses.iter().flatten().copied(), stream).map(|()| false)
            }
            (Some(gpu), _) => self.place_beside(gpu, addresses, stream),
        }
    }

    fn place_beside(
        &self,
        gpu: &Device,
        addresses: &mut [Option<u64>; 2],
        stream: usize,
    ) -> Result<bool> {
        let (mut on_gpu, mut pageable, mut has_reachable) = (*addresses, None, false);
        for address in on_gpu.iter_mut().flatten() {
            match gpu.address_of(*address)? {
                Some(found) => (*address, has_reachable) = (found, true),
                // A graph's allocation has no owner until the graph runs. The default stream
                // cannot be captured.
                None if stream != 0 && !host_can_read(*address) => has_reachable = true,
                None => pageable = Some(*address),
            }
        }
        let Some(pageable) = pageable else {
            *addresses = on_gpu;
            return Ok(true);
        };
        // Even beside pinned memory, which the host could take: a rank that is not the root sees
        // only that buffer, and gives the call to its GPU.
        if has_reachable {
            let text = format!("{pageable:#x} is not memory of {gpu}, and the other buffer is");
            return Err(Fault::argument(text + " its own, managed or pinned"));
        }
        if !self.all_have_gpus {
            let rule = "some ranks have no GPU, so those that have one must give buffers on it";
            return Err(Fault::usage(rule));
        }
        Ok(false)
    }

    /// What serves a call that was [placed](Self::place).
    #[inline]
    pub(crate) fn side(&self, is_on_gpu: bool) -> Side<'_> {
        match &self.on_gpu {
            Some(on_gpu) if is_on_gpu => Side::Gpu(on_gpu),
            _ => Side::Host(self.beside_gpus.as_ref().unwrap_or(&self.world)),
        }
    }

    /// Waits for the work on `stream`, which may be writing the buffers of a call on the host: some
    /// GPUs take pageable memory. It fails in a capture, which could not replay such a call.
    #[inline]
    pub(crate) fn wait_for(&self, stream: StreamRef<'_>) -> Result<()> {
        match (&self.on_gpu, self.unserved) {
            (None, None) => Ok(()),
            (Some(on_gpu), _) => Ok(on_gpu.synchronize_stream(stream)?),
            // `place` has refused any stream but the default one.
            (None, Some(gpus)) => gpus.wait_for_default_stream(),
        }
    }

    fn on_host(&self) -> impl Iterator<Item = &Communicator> {
        self.beside_gpus.iter().chain([&self.world])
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
