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

/// Buffers that work may be using, by their addresses.
type Held = HashMap<u64, Arc<Allocation>>;

/// A stream, for a program that has none of the vendor's. Dropping it waits for its work, unless a
/// failed call holds it.
pub struct Stream {
    stream: Arc<DeviceStreamBox>,
    pub(super) device: Device,
    held: RefCell<Held>,
    /// The communicators that have calls on it.
    callers: RefCell<Vec<HoldHandle>>,
    is_capturing: Cell<bool>,
}

/// The calls that a stream captured, to be launched any number of times.
pub struct Graph {
    graph: DeviceGraphBox,
    device: Device,
    held: Held,
    callers: Vec<HoldHandle>,
}

/// A stream as a call takes it: a [`Stream`], or one from another library.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(super) handle: usize,
    pub(super) owner: Option<&'a Stream>,
}

impl StreamRef<'_> {
    /// The vendor's stream with this handle. 0 is the default stream.
    ///
    /// # Safety
    /// It must be a stream of the device that a call is made on, in its primary context, while the
    /// call is made. It keeps no [`Buffer`](super::Buffer) alive: those of its calls must outlast
    /// their work, as for [`Span::from_raw`].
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
    /// Makes a stream, which does not synchronise with the default one.
    pub fn stream(&self) -> Result<Stream> {
        let stream = self.asked("make a stream", self.0.plugin.stream(self.0.number))?;
        let (held, callers, is_capturing) = Default::default();
        Ok(Stream { stream: Arc::new(stream), device: self.clone(), held, callers, is_capturing })
    }
}

impl Stream {
    pub(super) fn hold<'a>(&self, buffers: impl Iterator<Item = &'a Arc<Allocation>>) {
        self.held.borrow_mut().extend(buffers.map(|one| (one.memory.address(), one.clone())));
    }

    /// Has a wait for the stream end if a failed call of one of these communicators holds it.
    pub(super) fn watch(&self, communicators: impl IntoIterator<Item = HoldHandle>) {
        let mut callers = self.callers.borrow_mut();
        for communicator in communicators {
            if !callers.contains(&communicator) {
                callers.push(communicator);
            }
        }
    }

    fn must_be_eager(&self, doing: &str) -> Result<()> {
        if self.is_capturing.get() {
            return Err(Error::invalid(format!("a stream cannot {doing} while it captures")));
        }
        Ok(())
    }

    /// Waits for the stream's work, or returns the failure of a call that holds the stream.
    pub fn synchronize(&self) -> Result<()> {
        self.must_be_eager("be waited for")?;
        let callers = self.callers.borrow().clone();
        let stream = self.stream.clone();
        let waited = match callers.is_empty() {
            true => Ok(stream.synchronize()),
            false => wait_unless(
                move || stream.synchronize(),
                || callers.iter().find_map(HoldHandle::cause),
            ),
        };
        self.device.asked("wait for a stream", waited.map_err(Error::from_failure)?)?;
        self.held.take();
        self.callers.take();
        Ok(())
    }

    /// Copies `elements` to `target`, which has as many bytes, after the stream's work, and waits.
    pub fn write<'a, T: Pod>(&self, target: impl Into<Span<'a>>, elements: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice::<T, u8>(elements);
        // SAFETY: the bytes are only read.
        unsafe { self.copy(target.into(), bytes.as_ptr().cast_mut(), bytes.len(), false) }
    }

    /// Copies `source` to `elements`, which have as many bytes, after the stream's work, and waits.
    pub fn read<'a, T: Pod>(&self, source: impl Into<Span<'a>>, elements: &mut [T]) -> Result<()> {
        let bytes = bytemuck::cast_slice_mut::<T, u8>(elements);
        // SAFETY: the bytes are this call's to write.
        unsafe { self.copy(source.into(), bytes.as_mut_ptr(), bytes.len(), true) }
    }

    /// # Safety
    /// `host` must be valid for `size` bytes.
    unsafe fn copy(&self, span: Span<'_>, host: *mut u8, size: usize, to_host: bool) -> Result<()> {
        self.must_be_eager("copy to or from the host")?;
        span.allocation()
            .map_or(Ok(()), |owner| self.device.must_own("the buffer", &owner.device))?;
        if span.len.checked_mul(span.element_size) != Some(size) {
            return Err(Error::invalid(format!("{span:?} are not the {size} bytes on the host")));
        }
        // A held stream would block the copy, which cannot be given up.
        if !self.callers.borrow().is_empty() {
            self.synchronize()?;
        }
        // SAFETY: the caller's promise, and the span is this device's.
        let copied = unsafe { self.stream.copy(span.address, host, size, to_host) };
        self.device.asked("copy between the host and the device", copied)?;
        self.held.take();
        Ok(())
    }

    /// Records the calls that `calls` makes on this stream, instead of running them.
    pub fn capture(&self, calls: impl FnOnce() -> Result<()>) -> Result<Graph> {
        /// Ends the capture in a panic too.
        struct Capture<'a>(&'a Stream);
        impl Drop for Capture<'_> {
            fn drop(&mut self) {
                if self.0.is_capturing.take() {
                    drop(self.0.stream.end_capture());
                }
            }
        }
        self.must_be_eager("begin a capture")?;
        self.device.asked("begin a capture", self.stream.begin_capture())?;
        self.is_capturing.set(true);
        let _capture = Capture(self);
        calls()?;
        self.is_capturing.set(false);
        let graph = self.device.asked("end a capture", self.stream.end_capture())?;
        let held = self.held.borrow().clone();
        let callers = self.callers.borrow().clone();
        Ok(Graph { graph, device: self.device.clone(), held, callers })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // In a panic its work may be waiting for a communicator that has yet to be aborted.
        if std::thread::panicking() || self.synchronize().is_err() {
            // The device may still be using them, and HIP would wait to destroy the stream.
            free_later((self.stream.clone(), self.held.take()));
        }
    }
}

impl Graph {
    /// Enqueues the calls again. They count as calls of their communicators, so all ranks must
    /// launch in the same order as they make their other calls.
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        stream.must_be_eager("launch a graph")?;
        self.device.must_own("the stream", &stream.device)?;
        if let Some(failure) = self.callers.iter().find_map(HoldHandle::released_failure) {
            return Err(Error::from_failure(failure));
        }
        stream.hold(self.held.values());
        stream.watch(self.callers.iter().cloned());
        // SAFETY: the stream now holds the buffers, and the graph holds what the calls need.
        self.device.asked("launch a graph", unsafe { self.graph.launch(stream.stream.handle()) })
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
