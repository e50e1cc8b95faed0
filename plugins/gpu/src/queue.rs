//! Enqueues one rank's kernel plans and batches on streams, in order.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use oxccl_gpu_kernels::layout::{Kernel, THREADS};
use oxccl_sdk::{
    DeviceMemory, DeviceOp, DeviceQueue, DeviceStream, Error, Keepsake, KernelPlan, Result,
};

use crate::api::{
    CAPTURE_STATUS_ACTIVE, CAPTURE_STATUS_NONE, EVENT_EXTERNAL, GRAPH_USER_OBJECT_MOVE,
    USER_OBJECT_NO_DESTRUCTOR_SYNC, WAIT_VALUE_AND,
};
use crate::driver::{Functions, Gpu};
use crate::kernel_plan::PlanLaunch;
use crate::launch::{Packer, StreamWork};
use crate::memory::GpuAllocation;
use crate::stream::{GpuEvent, GpuStream};
use crate::{DriverHandle, DriverStatus, Extensions, KernelLaunch, StreamWait};

pub(crate) struct GpuQueue {
    gpu: Gpu,
    functions: Functions,
    extensions: Option<&'static Extensions>,
    /// Device memory for the batches' counter, and for whether the queue has stopped.
    state: GpuAllocation,
    status: u64,
    /// The flag at which the queue waits once it has stopped, or 0 for none.
    hold: u64,
    yields: bool,
    /// Recorded after the latest batch, whether it ran directly or in a graph's launch.
    done: GpuEvent,
    /// Recorded after the latest captured batch.
    captured: GpuEvent,
    /// The capture id and the stream of that batch.
    latest: Option<(u64, DriverHandle)>,
}

/// A capture in progress.
struct Capture {
    id: u64,
    graph: DriverHandle,
}

impl GpuQueue {
    pub(crate) fn new(gpu: Gpu, status: u64, yields: bool) -> Result<Self> {
        const STATE: [u8; 16] = [0; 16];
        let extensions = gpu.driver.vendor.extensions();
        let functions = gpu.functions()?;
        let state = GpuAllocation::new(gpu, STATE.len())?;
        let stream = GpuStream::new(gpu)?;
        // SAFETY: the allocation is new, and has the size of `STATE`.
        unsafe { stream.write(state.address(), &STATE) }?;
        let done = GpuEvent::new(gpu)?;
        let captured = GpuEvent::new(gpu)?;
        gpu.info.queues.fetch_add(1, Relaxed);
        let yields = yields && gpu.info.features.stream_wait.is_some();
        Ok(Self {
            gpu,
            functions,
            extensions,
            state,
            status,
            hold: 0,
            yields,
            done,
            captured,
            latest: None,
        })
    }

    fn capture(&self, stream: DriverHandle) -> Result<Option<Capture>> {
        let mut status = 0;
        let mut id = 0;
        let mut graph = 0;
        let none = ptr::null_mut();
        let ask = self.gpu.api.capture_info;
        // SAFETY: the runtime guarantees that the stream is valid, and the last two outputs may be
        // null.
        let asked = unsafe { ask(stream, &mut status, &mut id, &mut graph, none, none) };
        self.gpu.check(asked, "use this stream")?;
        match status {
            CAPTURE_STATUS_NONE => Ok(None),
            CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
            _ => Err(Error::new(
                "an earlier error has invalidated this stream's capture; end the capture",
            )),
        }
    }

    /// Makes `stream` wait for the previous batch.
    fn wait_for_previous(&self, stream: DriverHandle, capture: Option<u64>) -> DriverStatus {
        let (event, flags) = match (capture, self.latest) {
            (None, _) => (&self.done, 0),
            (Some(id), Some(latest)) if latest == (id, stream) => return DriverStatus::SUCCESS,
            (Some(id), Some((latest, _))) if latest == id => (&self.captured, 0),
            (Some(_), _) if self.extensions.is_some() => (&self.done, EVENT_EXTERNAL),
            (Some(_), _) => return DriverStatus::SUCCESS,
        };
        // SAFETY: the runtime guarantees that the stream is valid, and this queue owns the event.
        unsafe { (self.gpu.api.stream_wait_event)(stream, event.handle, flags) }
    }

    /// Records the end of a batch, for the next batch to wait for.
    fn record_end(&mut self, stream: DriverHandle, capture: Option<u64>) -> DriverStatus {
        // SAFETY: the runtime guarantees that the stream is valid, and this queue owns the events.
        unsafe {
            let Some(id) = capture else {
                return (self.gpu.api.event_record)(self.done.handle, stream);
            };
            self.latest = Some((id, stream));
            let external = |extensions: &Extensions| {
                (extensions.event_record)(self.done.handle, stream, EVENT_EXTERNAL)
            };
            match self.extensions.map_or(DriverStatus::SUCCESS, external) {
                DriverStatus::SUCCESS => (self.gpu.api.event_record)(self.captured.handle, stream),
                failure => failure,
            }
        }
    }

    /// The most blocks of a launch that waits. They must all be resident at once, along with those
    /// of every other queue, and each takes a multiprocessor. One queue takes at most a quarter of
    /// the GPU, and leaves the rest to the user's kernels.
    fn waiting_blocks(&self) -> u32 {
        let queues = self.gpu.info.queues.load(Relaxed) as u32;
        (self.gpu.info.multiprocessors / queues.max(4)).max(1)
    }

    /// Runs `submit`, which puts work on `stream`, so that the work takes its turn in the queue.
    fn in_order(
        &mut self,
        stream: DriverHandle,
        submit: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let _guard = self.gpu.enter()?;
        let capture = self.capture(stream)?.map(|capture| capture.id);
        self.gpu
            .check(self.wait_for_previous(stream, capture), "order a call after the one before")?;
        // Record the end even after a failure, so that `synchronize` covers what was launched.
        let submitted = submit(self);
        let recorded = self.record_end(stream, capture);
        submitted.and(self.gpu.check(recorded, "mark the end of a call"))
    }

    /// Launches `kernel`, whose parameter must have the type `T`.
    fn launch<T>(
        &self,
        stream: DriverHandle,
        kernel: Kernel,
        blocks: u32,
        parameter: &T,
    ) -> Result<()> {
        assert_eq!(size_of::<T>(), kernel.parameter_bytes(), "for {kernel:?}");
        let launch = KernelLaunch {
            function: self.functions[kernel as usize],
            blocks,
            threads: THREADS,
            stream,
            parameter: ptr::from_ref(parameter).cast(),
            in_remote_domain: self.gpu.info.features.has_sync_domains,
        };
        // SAFETY: the parameter is the kernel's. The runtime guarantees the stream and every
        // address in the parameter.
        let status = unsafe { self.gpu.driver.vendor.launch(launch) };
        self.gpu.check(status, "launch a kernel")
    }

    fn submit(&self, stream: DriverHandle, work: StreamWork<'_>) -> Result<()> {
        match work {
            StreamWork::Launch { blocks, batch } => {
                self.launch(stream, Kernel::Batch, blocks, batch)
            }
            StreamWork::DriverWait { flag } => {
                // SAFETY: the runtime guarantees that the stream and the flag are valid.
                let wait =
                    |wait: StreamWait| unsafe { wait(stream, flag, u64::MAX, WAIT_VALUE_AND) };
                let status = self.gpu.info.features.stream_wait.map_or(DriverStatus::SUCCESS, wait);
                self.gpu.check(status, "queue a wait")
            }
        }
    }
}

impl DeviceQueue for GpuQueue {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        unsafe extern "C" fn destroy(keepsake: *mut c_void) {
            // SAFETY: the driver passes the box that `retain` leaked, exactly once.
            drop(unsafe { Box::from_raw(keepsake.cast::<Keepsake>()) });
        }

        // The runtime calls this before it commits to a call, so here a wrong stream does no harm.
        // SAFETY: the runtime guarantees that the stream is live.
        unsafe { self.gpu.driver.vendor.check_stream(self.gpu.number, stream) }?;
        let _guard = self.gpu.enter()?;
        let Some(Capture { graph, .. }) = self.capture(stream)? else { return Ok(false) };
        let Some(extensions) = self.extensions else {
            mem::forget(keepsake);
            return Ok(true);
        };
        let check = |status| self.gpu.check(status, "tie a communicator to a graph");
        let mut object = 0;
        let keepsake = Box::into_raw(Box::new(keepsake)).cast();
        // SAFETY: the user object takes ownership of the box, and the graph of the object. A
        // failure only leaks.
        unsafe {
            let flags = USER_OBJECT_NO_DESTRUCTOR_SYNC;
            check((extensions.user_object_create)(&mut object, keepsake, destroy, 1, flags))?;
            check((extensions.graph_retain)(graph, object, 1, GRAPH_USER_OBJECT_MOVE))?;
        }
        Ok(true)
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        let packer = Packer {
            queue: self.state.address(),
            status: self.status,
            hold: self.hold,
            multiprocessors: self.gpu.info.multiprocessors,
            waiting_blocks: self.waiting_blocks(),
            yields: self.yields,
        };
        self.in_order(stream, |queue| packer.pack(batch, |work| queue.submit(stream, work)))
    }

    fn runs_kernel_plans(&self) -> bool {
        !self.yields
    }

    unsafe fn run(&mut self, stream: usize, plans: &[KernelPlan<'_>]) -> Result<()> {
        let max_blocks = self.waiting_blocks();
        self.in_order(stream, |queue| {
            plans.iter().try_for_each(|plan| {
                let PlanLaunch { blocks, parameter } =
                    &PlanLaunch::new(plan, queue.status, queue.hold, max_blocks)?;
                queue.launch(stream, Kernel::Plan, *blocks, parameter)
            })
        })
    }

    fn synchronize(&mut self) -> Result<()> {
        // SAFETY: this queue owns the event.
        let wait = || unsafe { (self.gpu.api.event_synchronize)(self.done.handle) };
        self.gpu.call("finish a communicator's work", wait)
    }

    unsafe fn hold_when_stopped(&mut self, flag: u64) -> Result<bool> {
        self.hold = flag;
        Ok(true)
    }

    /// A graph's launch records `done` only with the extensions.
    fn waits_for_graphs(&self) -> bool {
        self.extensions.is_some()
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        self.gpu.info.queues.fetch_sub(1, Relaxed);
    }
}
