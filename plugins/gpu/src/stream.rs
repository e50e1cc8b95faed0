//! Streams, events and graphs.

use oxccl_sdk::{DeviceGraph, DeviceStream, Result};

use crate::Object;
use crate::api::{CAPTURE_MODE_THREAD_LOCAL, EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING};
use crate::driver::Gpu;

pub(crate) struct Stream {
    gpu: Gpu,
    handle: Object,
}

impl Stream {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        let create = || unsafe { (gpu.api.stream_create)(&mut handle, STREAM_NON_BLOCKING) };
        gpu.call("make a stream", create)?;
        Ok(Self { gpu, handle })
    }

    /// A copy of pageable memory waits for earlier work inside the driver, where it may hold up
    /// other threads that the work waits for. So the stream is emptied first.
    fn copy(&self, size: usize, copy: impl FnOnce() -> crate::Status) -> Result<()> {
        self.synchronize()?;
        self.gpu.call(format_args!("copy {size} bytes"), copy)?;
        self.synchronize()
    }
}

impl DeviceStream for Stream {
    fn handle(&self) -> usize {
        self.handle
    }

    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()> {
        let (copy, size) = (self.gpu.api.copy_to_device, source.len());
        // SAFETY: the caller gives a valid device range, and the copy is over before the borrow is.
        self.copy(size, || unsafe { copy(target, source.as_ptr(), size, self.handle) })
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        let (copy, size) = (self.gpu.api.copy_to_host, target.len());
        // SAFETY: the caller gives a valid device range, and the copy is over before the borrow is.
        self.copy(size, || unsafe { copy(target.as_mut_ptr(), source, size, self.handle) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is this value's.
        let synchronize = || unsafe { (self.gpu.api.stream_synchronize)(self.handle) };
        self.gpu.call("finish a stream's work", synchronize)
    }

    fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is this value's.
        let begin =
            || unsafe { (self.gpu.api.begin_capture)(self.handle, CAPTURE_MODE_THREAD_LOCAL) };
        self.gpu.call("begin a capture", begin)
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        let (gpu, mut graph, mut executable) = (self.gpu, 0, 0);
        // SAFETY: the stream is this value's, and each call writes one handle. An executable graph
        // does not need the one that it was made from.
        unsafe {
            gpu.call("end a capture", || (gpu.api.end_capture)(self.handle, &mut graph))?;
            let instantiate = || (gpu.api.graph_instantiate)(&mut executable, graph, 0);
            let made = gpu.call("instantiate a graph", instantiate);
            gpu.release(|| (gpu.api.graph_destroy)(graph));
            made?;
        }
        Ok(Box::new(Graph { gpu, executable }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's. CUDA keeps it until its work is done, and HIP waits.
        self.gpu.release(|| unsafe { (self.gpu.api.stream_destroy)(self.handle) });
    }
}

struct Graph {
    gpu: Gpu,
    executable: Object,
}

impl DeviceGraph for Graph {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        // SAFETY: the graph is this value's, and the runtime vouches for the stream.
        let launch = || unsafe { (self.gpu.api.graph_launch)(self.executable, stream) };
        self.gpu.call("launch a graph", launch)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's. The driver keeps it until its launches are done.
        self.gpu.release(|| unsafe { (self.gpu.api.executable_destroy)(self.executable) });
    }
}

pub(crate) struct Event {
    gpu: Gpu,
    pub(crate) handle: Object,
}

impl Event {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        let create = || unsafe { (gpu.api.event_create)(&mut handle, EVENT_DISABLE_TIMING) };
        gpu.call("make an event", create)?;
        Ok(Self { gpu, handle })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is this value's. The driver keeps it until it has happened.
        self.gpu.release(|| unsafe { (self.gpu.api.event_destroy)(self.handle) });
    }
}
