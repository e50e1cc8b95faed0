//! Streams and graphs.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fmt,
    sync::Arc,
};

use bytemuck::Pod;
use oxccl_abi::{DeviceGraphBox, DeviceStreamBox};
use oxccl_device::{HoldHandle, free_later, wait_unless};

use super::{Device, Span, memory::Allocation};
use crate::{Error, Result};

/// The buffers that queued work may be using, by address.
type HeldBuffers = HashMap<u64, Arc<Allocation>>;

/// A stream, for a program that does not create its own with the vendor's library. Dropping it
/// waits for its work, unless a failed call holds it.
pub struct Stream {
    stream: Arc<DeviceStreamBox>,
    pub(super) device: Device,
    held: RefCell<HeldBuffers>,
    /// The communicators that have calls on this stream.
    communicators: RefCell<Vec<HoldHandle>>,
    is_capturing: Cell<bool>,
}

/// The calls that a stream captured. A graph can be launched any number of times.
pub struct Graph {
    graph: DeviceGraphBox,
    device: Device,
    held: HeldBuffers,
    communicators: Vec<HoldHandle>,
}

/// A stream argument: either a [`Stream`] or a stream from another library.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(super) handle: usize,
    pub(super) owner: Option<&'a Stream>,
}

impl StreamRef<'_> {
    /// Wraps the vendor's stream handle. 0 is the default stream.
    ///
    /// # Safety
    /// While a call is made, the handle must be a stream of that call's device, in the device's
    /// primary context. A raw stream keeps no [`Buffer`](super::Buffer) alive, so the buffers must
    /// outlive the work, as for [`Span::from_raw`].
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self { handle, owner: None }
    }
}

impl<'a> From<&'a Stream> for StreamRef<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self { handle: stream.stream.handle(), owner: Some(stream) }
    }
}

impl Device {
    /// Creates a stream, which does not synchronise with the default stream.
    pub fn stream(&self) -> Result<Stream> {
        let stream = self.check("make a stream", self.0.plugin.stream(self.0.number))?;
        let (held, communicators, is_capturing) = Default::default();
        Ok(Stream {
            stream: Arc::new(stream),
            device: self.clone(),
            held,
            communicators,
            is_capturing,
        })
    }
}

impl Stream {
    pub(super) fn hold<'a>(&self, buffers: impl Iterator<Item = &'a Arc<Allocation>>) {
        self.held.borrow_mut().extend(buffers.map(|one| (one.memory.address(), one.clone())));
    }

    /// Makes waits for this stream end if a failed call of one of these communicators holds it.
    pub(super) fn watch(&self, communicators: impl IntoIterator<Item = HoldHandle>) {
        let mut callers = self.communicators.borrow_mut();
        for communicator in communicators {
            if !callers.contains(&communicator) {
                callers.push(communicator);
            }
        }
    }

    fn check_not_capturing(&self, doing: &str) -> Result<()> {
        if self.is_capturing.get() {
            return Err(Error::invalid(format!("a stream cannot {doing} while it captures")));
        }
        Ok(())
    }

    /// Waits for the stream's work, or returns the failure of a call that holds the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.check_not_capturing("be waited for")?;
        let communicators = self.communicators.borrow().clone();
        let stream = self.stream.clone();
        let waited = match communicators.is_empty() {
            true => Ok(stream.synchronize()),
            false => wait_unless(
                move || stream.synchronize(),
                || communicators.iter().find_map(HoldHandle::cause),
            ),
        };
        self.device.check("wait for a stream", waited.map_err(Error::from_failure)?)?;
        self.held.take();
        self.communicators.take();
        Ok(())
    }

    /// Copies `elements` to `target` after the stream's earlier work, and waits for the copy. The
    /// two must have the same size in bytes.
    pub fn write<'a, T: Pod>(&self, target: impl Into<Span<'a>>, elements: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice::<T, u8>(elements);
        // SAFETY: `bytes` is valid for its length, and a copy to the device only reads it.
        unsafe { self.copy(target.into(), bytes.as_ptr().cast_mut(), bytes.len(), false) }
    }

    /// Copies `source` to `elements` after the stream's earlier work, and waits for the copy. The
    /// two must have the same size in bytes.
    pub fn read<'a, T: Pod>(&self, source: impl Into<Span<'a>>, elements: &mut [T]) -> Result<()> {
        let bytes = bytemuck::cast_slice_mut::<T, u8>(elements);
        // SAFETY: `bytes` is borrowed exclusively, and is valid for its length.
        unsafe { self.copy(source.into(), bytes.as_mut_ptr(), bytes.len(), true) }
    }

    /// # Safety
    /// `host` must be valid for `size` bytes.
    unsafe fn copy(&self, span: Span<'_>, host: *mut u8, size: usize, to_host: bool) -> Result<()> {
        self.check_not_capturing("copy to or from the host")?;
        span.allocation()
            .map_or(Ok(()), |owner| self.device.check_same_device("the buffer", &owner.device))?;
        if span.len.checked_mul(span.element_size) != Some(size) {
            return Err(Error::invalid(format!("{span:?} are not the {size} bytes on the host")));
        }
        // A held stream would block the copy, and a copy cannot be cancelled.
        if !self.communicators.borrow().is_empty() {
            self.synchronize()?;
        }
        // SAFETY: the caller guarantees `host`, and the checks above cover the span's device and
        // size.
        let copied = unsafe { self.stream.copy(span.address, host, size, to_host) };
        self.device.check("copy between the host and the device", copied)?;
        self.held.take();
        Ok(())
    }

    /// Records the calls that `calls` makes on this stream, instead of running them.
    pub fn capture(&self, calls: impl FnOnce() -> Result<()>) -> Result<Graph> {
        /// Ends the capture even after an error or a panic.
        struct Capture<'a>(&'a Stream);
        impl Drop for Capture<'_> {
            fn drop(&mut self) {
                if self.0.is_capturing.take() {
                    drop(self.0.stream.end_capture());
                }
            }
        }
        self.check_not_capturing("begin a capture")?;
        self.device.check("begin a capture", self.stream.begin_capture())?;
        self.is_capturing.set(true);
        let _capture = Capture(self);
        calls()?;
        self.is_capturing.set(false);
        let graph = self.device.check("end a capture", self.stream.end_capture())?;
        let held = self.held.borrow().clone();
        let communicators = self.communicators.borrow().clone();
        Ok(Graph { graph, device: self.device.clone(), held, communicators })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // During a panic the stream may be waiting for a communicator that is not aborted yet.
        if std::thread::panicking() || self.synchronize().is_err() {
            // The device may still be using the buffers, and HIP would block in destroying the
            // stream.
            free_later((self.stream.clone(), self.held.take()));
        }
    }
}

impl Graph {
    /// Enqueues the captured calls. They count as calls of their communicators, so all ranks must
    /// launch graphs and make other calls in the same order.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        stream.check_not_capturing("launch a graph")?;
        self.device.check_same_device("the stream", &stream.device)?;
        if let Some(failure) = self.communicators.iter().find_map(HoldHandle::released_failure) {
            return Err(Error::from_failure(failure));
        }
        stream.hold(self.held.values());
        stream.watch(self.communicators.iter().cloned());
        // SAFETY: the stream now keeps the buffers alive, and the graph owns what the calls need.
        self.device.check("launch a graph", unsafe { self.graph.launch(stream.stream.handle()) })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
