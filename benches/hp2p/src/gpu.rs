//! Messages in a GPU's memory.

use std::time::{Duration, Instant};

use oxccl::Result;
use oxccl::device::{Buffer, Device, DeviceCommunicator, Group, Route, Stream, op};

use crate::messenger::{LARGE_TAG, Messenger, SMALL_TAG, Word};

/// A rank's device memory. Each array holds a send buffer and a receive buffer.
pub(crate) struct DeviceBuffers {
    pub(crate) device: Device,
    stream: Stream,
    large: [Buffer<u8>; 2],
    small: [Buffer<u8>; 2],
}

impl DeviceBuffers {
    pub(crate) fn new(device: Device, message_bytes: usize) -> Result<Self> {
        let two = |bytes| -> Result<_> { Ok([device.allocate(bytes)?, device.allocate(bytes)?]) };
        let large = two(message_bytes)?;
        let small = two(size_of::<Word>())?;
        Ok(Self { stream: device.stream()?, large, small, device })
    }
}

pub(crate) struct GpuMessenger<'a> {
    pub(crate) ranks: &'a DeviceCommunicator,
    pub(crate) memory: &'a DeviceBuffers,
}

impl GpuMessenger<'_> {
    /// Makes the `calls` one after the other, and waits for them.
    fn run<'a>(&'a self, calls: [op::Call<'a>; 2]) -> Result<()> {
        calls.into_iter().try_for_each(|call| self.ranks.enqueue(&self.memory.stream, call))?;
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        self.memory.stream.synchronize()?;
        self.ranks.failure().map_or(Ok(()), Err)
    }
}

impl Messenger for GpuMessenger<'_> {
    fn load(&self, outgoing: &[u8]) -> Result<()> {
        self.memory.stream.write(&self.memory.large[0], outgoing)
    }

    fn exchange(&self, _: &[u8], _: &mut [u8], peer: usize) -> Result<()> {
        let DeviceBuffers { stream, large, .. } = self.memory;
        let mut both = Group::new();
        both.add(self.ranks, stream, op::send(&large[0], peer, LARGE_TAG));
        both.add(self.ranks, stream, op::recv(&large[1], peer, LARGE_TAG));
        both.enqueue()?;
        self.wait()
    }

    fn unload(&self, incoming: &mut [u8]) -> Result<()> {
        self.memory.stream.read(&self.memory.large[1], incoming)
    }

    fn ping(&self, mut word: Word, peer: usize) -> Result<(Word, Duration)> {
        let DeviceBuffers { stream, small: [out, back], .. } = self.memory;
        stream.write(out, &word)?;
        let start = Instant::now();
        self.run([op::send(out, peer, SMALL_TAG), op::recv(back, peer, SMALL_TAG)])?;
        let elapsed = start.elapsed();
        stream.read(back, &mut word)?;
        Ok((word, elapsed))
    }

    fn echo(&self, peer: usize) -> Result<()> {
        let word = &self.memory.small[1];
        self.run([op::recv(word, peer, SMALL_TAG), op::send(word, peer, SMALL_TAG)])
    }

    fn transport(&self, peer: usize) -> Option<String> {
        let plugin = || Some(self.ranks.links().into_iter().find(|link| link.peer == peer)?.plugin);
        match self.ranks.route(peer)? {
            Route::Proxied => plugin(),
            Route::Network => Some(plugin()? + " direct"),
            route => Some(route.to_string()),
        }
    }
}
