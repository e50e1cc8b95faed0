//! Streams, events and graphs.

use oxccl_sdk::{DeviceGraph, DeviceStream, Result};

use crate::DriverHandle;
use crate::api::{CAPTURE_MODE_THREAD_LOCAL, EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING};
use crate::driver::Gpu;

pub(crate) struct GpuStream {
    gpu: Gpu,
    handle: DriverHandle,
}

impl GpuStream {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the function writes only `handle`.
        let create = || unsafe { (gpu.api.stream_create)(&mut handle, STREAM_NON_BLOCKING) };
        gpu.call("make a stream", create)?;
        Ok(Self { gpu, handle })
    }

    /// A copy of pageable memory waits for earlier work inside the driver, where it can block other
    /// threads that the work depends on. The stream is therefore drained first.
    fn copy(&self, size: usize, copy: impl FnOnce() -> crate::DriverStatus) -> Result<()> {
        self.synchronize()?;
        self.gpu.call(format_args!("copy {size} bytes"), copy)?;
        self.synchronize()
    }
}

impl DeviceStream for GpuStream {
    fn handle(&self) -> usize {
        self.handle
    }

    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()> {
        let copy = self.gpu.api.copy_to_device;
        let size = source.len();
        // SAFETY: the caller guarantees the device range, and the copy completes before `source` is
        // released.
        self.copy(size, || unsafe { copy(target, source.as_ptr(), size, self.handle) })
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        let copy = self.gpu.api.copy_to_host;
        let size = target.len();
        // SAFETY: the caller guarantees the device range, and the copy completes before `target` is
        // released.
        self.copy(size, || unsafe { copy(target.as_mut_ptr(), source, size, self.handle) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: this value owns the stream.
        let synchronize = || unsafe { (self.gpu.api.stream_synchronize)(self.handle) };
        self.gpu.call("finish a stream's work", synchronize)
    }

    fn begin_capture(&self) -> Result<()> {
        // SAFETY: this value owns the stream.
        let begin =
            || unsafe { (self.gpu.api.begin_capture)(self.handle, CAPTURE_MODE_THREAD_LOCAL) };
        self.gpu.call("begin a capture", begin)
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        let gpu = self.gpu;
        let mut graph = 0;
        let mut executable = 0;
        // SAFETY: this value owns the stream, and each call writes one handle. An executable graph
        // does not depend on its source graph.
        unsafe {
            gpu.call("end a capture", || (gpu.api.end_capture)(self.handle, &mut graph))?;
            let instantiate = || (gpu.api.graph_instantiate)(&mut executable, graph, 0);
            let made = gpu.call("instantiate a graph", instantiate);
            gpu.release(|| (gpu.api.graph_destroy)(graph));
            made?;
        }
        Ok(Box::new(GpuGraph { gpu, executable }))
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream. CUDA keeps it until its work is done, and HIP waits.
        self.gpu.release(|| unsafe { (self.gpu.api.stream_destroy)(self.handle) });
    }
}

struct GpuGraph {
    gpu: Gpu,
    executable: DriverHandle,
}

impl DeviceGraph for GpuGraph {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        // SAFETY: this value owns the graph, and the caller guarantees that the stream is valid.
        let launch = || unsafe { (self.gpu.api.graph_launch)(self.executable, stream) };
        self.gpu.call("launch a graph", launch)
    }
}

impl Drop for GpuGraph {
    fn drop(&mut self) {
        // SAFETY: this value owns the graph. The driver keeps it until its launches are done.
        self.gpu.release(|| unsafe { (self.gpu.api.executable_destroy)(self.executable) });
    }
}

pub(crate) struct GpuEvent {
    gpu: Gpu,
    pub(crate) handle: DriverHandle,
}

impl GpuEvent {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the function writes only `handle`.
        let create = || unsafe { (gpu.api.event_create)(&mut handle, EVENT_DISABLE_TIMING) };
        gpu.call("make an event", create)?;
        Ok(Self { gpu, handle })
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // SAFETY: this value owns the event. The driver keeps it until it has completed.
        self.gpu.release(|| unsafe { (self.gpu.api.event_destroy)(self.handle) });
    }
}
