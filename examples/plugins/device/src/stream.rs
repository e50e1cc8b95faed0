//! Streams and graphs. A stream is a thread that runs tasks in order, and a graph is a list of
//! tasks.

use std::{
    collections::HashMap,
    ptr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Sender},
    },
    thread,
};

use oxccl_sdk::{DeviceGraph, DeviceStream, Error, Keepsake, Result};

pub(crate) type Task = Arc<dyn Fn() + Send + Sync>;

/// The work that a stream has captured.
#[derive(Default)]
pub(crate) struct Capture {
    pub(crate) tasks: Vec<Task>,
    pub(crate) keepsakes: Vec<Keepsake>,
}

/// A stream's thread, which exits once this is dropped and its tasks are done.
pub(crate) struct StreamThread {
    tasks: Sender<Task>,
    pub(crate) capture: Option<Capture>,
}

impl StreamThread {
    fn start() -> Result<Self> {
        let (tasks, receiver) = mpsc::channel::<Task>();
        thread::Builder::new().spawn(move || receiver.iter().for_each(|task| task()))?;
        Ok(Self { tasks, capture: None })
    }

    pub(crate) fn run(&self, task: Task) -> Result<()> {
        self.tasks.send(task).map_err(|_| Error::new("a stream's thread has panicked"))
    }
}

/// Every stream, by its handle. The default stream's is 0.
pub(crate) struct Streams {
    stream_threads: Mutex<HashMap<usize, StreamThread>>,
    next: AtomicUsize,
}

impl Streams {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let stream_threads = Mutex::new([(0, StreamThread::start()?)].into());
        Ok(Arc::new(Self { stream_threads, next: AtomicUsize::new(1) }))
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<Stream> {
        let handle = self.next.fetch_add(1, Ordering::Relaxed);
        self.stream_threads.lock()?.insert(handle, StreamThread::start()?);
        Ok(Stream { streams: self.clone(), handle })
    }

    pub(crate) fn with<T>(
        &self,
        handle: usize,
        act: impl FnOnce(&mut StreamThread) -> T,
    ) -> Result<T> {
        let mut stream_threads = self.stream_threads.lock()?;
        stream_threads
            .get_mut(&handle)
            .map(act)
            .ok_or_else(|| Error::new("there is no such stream"))
    }
}

pub(crate) struct Stream {
    streams: Arc<Streams>,
    handle: usize,
}

impl DeviceStream for Stream {
    fn handle(&self) -> usize {
        self.handle
    }

    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller guarantees a valid device range, and this device's memory is host
        // memory.
        unsafe { ptr::copy(source.as_ptr(), target as *mut u8, source.len()) };
        Ok(())
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller guarantees a valid device range, and this device's memory is host
        // memory.
        unsafe { ptr::copy(source as *const u8, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let (done, is_done) = mpsc::channel();
        self.streams.with(self.handle, |stream_thread| {
            stream_thread.run(Arc::new(move || _ = done.send(())))
        })??;
        Ok(is_done.recv()?)
    }

    fn begin_capture(&self) -> Result<()> {
        self.streams
            .with(self.handle, |stream_thread| stream_thread.capture = Some(Capture::default()))
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        let capture =
            self.streams.with(self.handle, |stream_thread| stream_thread.capture.take())?;
        let capture = capture.ok_or_else(|| Error::new("the stream is not being captured"))?;
        Ok(Box::new(Graph { streams: self.streams.clone(), capture: Arc::new(capture) }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(mut stream_threads) = self.streams.stream_threads.lock() {
            stream_threads.remove(&self.handle);
        }
    }
}

struct Graph {
    streams: Arc<Streams>,
    capture: Arc<Capture>,
}

impl DeviceGraph for Graph {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        // The launch holds the keepsakes too, since it may outlive the graph.
        let capture = self.capture.clone();
        let task = Arc::new(move || capture.tasks.iter().for_each(|task| task()));
        self.streams.with(stream, |stream_thread| stream_thread.run(task))?
    }
}
