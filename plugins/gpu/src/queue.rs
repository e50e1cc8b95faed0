//! Puts one rank's batches on streams, in order.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use oxccl_gpu_kernels::layout::THREADS;
use oxccl_sdk::{DeviceMemory, DeviceOp, DeviceQueue, DeviceStream, Error, Keepsake, Result};

use crate::api::{
    CAPTURE_STATUS_ACTIVE, CAPTURE_STATUS_NONE, EVENT_EXTERNAL, GRAPH_USER_OBJECT_MOVE,
    USER_OBJECT_NO_DESTRUCTOR_SYNC, WAIT_VALUE_AND,
};
use crate::driver::{Functions, Gpu};
use crate::launch::{Packer, Work};
use crate::memory::Allocation;
use crate::stream::{Event, Stream};
use crate::{Extensions, Object, Status};

pub(crate) struct Queue {
    gpu: Gpu,
    functions: Functions,
    extensions: Option<&'static Extensions>,
    /// The counter, and whether the queue has stopped.
    state: Allocation,
    status: u64,
    /// The flag at which it waits once it has stopped, or 0 for none.
    hold: u64,
    yields: bool,
    /// Follows the latest batch to be queued, by itself or in a graph's launch.
    done: Event,
    /// Follows the latest batch to be captured.
    captured: Event,
    /// The capture and the stream of that batch.
    latest: Option<(u64, Object)>,
}

/// A capture that is under way.
struct Capture {
    id: u64,
    graph: Object,
}

impl Queue {
    pub(crate) fn new(gpu: Gpu, status: u64, yields: bool) -> Result<Self> {
        const STATE: [u8; 16] = [0; 16];
        let extensions = gpu.driver.vendor.extensions(gpu.number);
        let (functions, state) = (gpu.functions()?, Allocation::new(gpu, STATE.len())?);
        let stream = Stream::new(gpu)?;
        // SAFETY: the allocation is new, and as long as `STATE`.
        unsafe { stream.write(state.address(), &STATE) }?;
        let (done, captured) = (Event::new(gpu)?, Event::new(gpu)?);
        gpu.facts.queues.fetch_add(1, Relaxed);
        let yields = yields && extensions.is_some();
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

    fn capture(&self, stream: Object) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph, none) = (0, 0, 0, ptr::null_mut());
        let ask = self.gpu.api.capture_info;
        // SAFETY: the runtime vouches for the stream, and the last two results are optional.
        let asked = unsafe { ask(stream, &mut status, &mut id, &mut graph, none, none) };
        self.gpu.check(asked, "use this stream")?;
        match status {
            CAPTURE_STATUS_NONE => Ok(None),
            CAPTURE_STATUS_ACTIVE => Ok(Some(Capture { id, graph })),
            _ => Err(Error::new("an earlier error has spoilt this stream's capture; end it")),
        }
    }

    /// Makes `stream` wait for the batch before.
    fn follow(&self, stream: Object, capture: Option<u64>) -> Status {
        let (event, flags) = match (capture, self.latest) {
            (None, _) => (&self.done, 0),
            (Some(id), Some(latest)) if latest == (id, stream) => return Status::SUCCESS,
            (Some(id), Some((latest, _))) if latest == id => (&self.captured, 0),
            (Some(_), _) if self.extensions.is_some() => (&self.done, EVENT_EXTERNAL),
            (Some(_), _) => return Status::SUCCESS,
        };
        // SAFETY: the runtime vouches for the stream, and the event is this queue's.
        unsafe { (self.gpu.api.stream_wait_event)(stream, event.handle, flags) }
    }

    /// Marks the end of a batch, for the next to follow.
    fn lead(&mut self, stream: Object, capture: Option<u64>) -> Status {
        // SAFETY: the runtime vouches for the stream, and the events are this queue's.
        unsafe {
            let Some(id) = capture else {
                return (self.gpu.api.event_record)(self.done.handle, stream);
            };
            self.latest = Some((id, stream));
            let external =
                |with: &Extensions| (with.event_record)(self.done.handle, stream, EVENT_EXTERNAL);
            match self.extensions.map_or(Status::SUCCESS, external) {
                Status::SUCCESS => (self.gpu.api.event_record)(self.captured.handle, stream),
                failure => failure,
            }
        }
    }

    fn submit(&self, stream: Object, work: Work<'_>) -> Result<()> {
        match work {
            Work::Launch { kernel, blocks, batch } => {
                let (launch, function) = (self.gpu.api.launch, self.functions[kernel as usize]);
                let mut parameter = ptr::from_ref(batch).cast::<c_void>();
                // SAFETY: the kernel takes one `Batch`, which the driver copies now. The runtime
                // vouches for the stream and for every address.
                let status = unsafe {
                    launch(
                        function,
                        blocks,
                        1,
                        1,
                        THREADS,
                        1,
                        1,
                        0,
                        stream,
                        &mut parameter,
                        ptr::null_mut(),
                    )
                };
                self.gpu.check(status, "launch a kernel")
            }
            Work::Await { flag } => {
                // SAFETY: the runtime vouches for the stream and the flag.
                let wait = |with: &Extensions| unsafe {
                    (with.stream_wait_value)(stream, flag, u64::MAX, WAIT_VALUE_AND)
                };
                self.gpu.check(self.extensions.map_or(Status::SUCCESS, wait), "queue a wait")
            }
        }
    }
}

impl DeviceQueue for Queue {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        unsafe extern "C" fn destroy(keepsake: *mut c_void) {
            // SAFETY: the driver passes the box below, once.
            drop(unsafe { Box::from_raw(keepsake.cast::<Keepsake>()) });
        }

        let _entered = self.gpu.enter()?;
        let Some(Capture { graph, .. }) = self.capture(stream)? else { return Ok(false) };
        let Some(with) = self.extensions else {
            mem::forget(keepsake);
            return Ok(true);
        };
        let check = |status| self.gpu.check(status, "tie a communicator to a graph");
        let (mut object, keepsake) = (0, Box::into_raw(Box::new(keepsake)).cast());
        // SAFETY: the object owns the box, and then the graph owns the object. A failure leaks.
        unsafe {
            let flags = USER_OBJECT_NO_DESTRUCTOR_SYNC;
            check((with.user_object_create)(&mut object, keepsake, destroy, 1, flags))?;
            check((with.graph_retain)(graph, object, 1, GRAPH_USER_OBJECT_MOVE))?;
        }
        Ok(true)
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        let packer = Packer {
            queue: self.state.address(),
            status: self.status,
            hold: self.hold,
            multiprocessors: self.gpu.facts.multiprocessors,
            queues: self.gpu.facts.queues.load(Relaxed),
            yields: self.yields,
        };
        let _entered = self.gpu.enter()?;
        let capture = self.capture(stream)?.map(|capture| capture.id);
        self.gpu.check(self.follow(stream, capture), "order a call after the one before")?;
        // Even after a failure, so that `synchronize` covers what was launched.
        let packed = packer.pack(batch, |work| self.submit(stream, work));
        let led = self.lead(stream, capture);
        packed.and(self.gpu.check(led, "mark the end of a call"))
    }

    fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the event is this queue's.
        let wait = || unsafe { (self.gpu.api.event_synchronize)(self.done.handle) };
        self.gpu.call("finish a communicator's work", wait)
    }

    unsafe fn hold_when_stopped(&mut self, flag: u64) -> Result<bool> {
        self.hold = flag;
        Ok(true)
    }

    /// Only with the extensions does a graph's launch record `done`.
    fn waits_for_graphs(&self) -> bool {
        self.extensions.is_some()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.gpu.facts.queues.fetch_sub(1, Relaxed);
    }
}
