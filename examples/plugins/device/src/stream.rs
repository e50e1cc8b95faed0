//! Streams, each a thread that does its jobs in order, and graphs, each a list of jobs.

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

pub(crate) type Job = Arc<dyn Fn() + Send + Sync>;

/// What a stream has been given since its capture began.
#[derive(Default)]
pub(crate) struct Capture {
    pub(crate) jobs: Vec<Job>,
    pub(crate) keepsakes: Vec<Keepsake>,
}

/// A stream's thread, which ends once this is dropped and its jobs are done.
pub(crate) struct Worker {
    jobs: Sender<Job>,
    pub(crate) capture: Option<Capture>,
}

impl Worker {
    fn start() -> Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        thread::Builder::new().spawn(move || inbox.iter().for_each(|job| job()))?;
        Ok(Self { jobs, capture: None })
    }

    pub(crate) fn run(&self, job: Job) -> Result<()> {
        self.jobs.send(job).map_err(|_| Error::new("a stream's thread has panicked"))
    }
}

/// Every stream, by its handle. The default stream's is 0.
pub(crate) struct Streams {
    workers: Mutex<HashMap<usize, Worker>>,
    next: AtomicUsize,
}

impl Streams {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let workers = Mutex::new([(0, Worker::start()?)].into());
        Ok(Arc::new(Self { workers, next: AtomicUsize::new(1) }))
    }

    pub(crate) fn open(self: &Arc<Self>) -> Result<Stream> {
        let handle = self.next.fetch_add(1, Ordering::Relaxed);
        self.workers.lock()?.insert(handle, Worker::start()?);
        Ok(Stream { streams: self.clone(), handle })
    }

    pub(crate) fn with<T>(&self, handle: usize, act: impl FnOnce(&mut Worker) -> T) -> Result<T> {
        let mut workers = self.workers.lock()?;
        workers.get_mut(&handle).map(act).ok_or_else(|| Error::new("there is no such stream"))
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
        // SAFETY: the caller gives a valid range of the device's, whose memory is the host's.
        unsafe { ptr::copy(source.as_ptr(), target as *mut u8, source.len()) };
        Ok(())
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: as for `write`.
        unsafe { ptr::copy(source as *const u8, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let (done, is_done) = mpsc::channel();
        self.streams
            .with(self.handle, |worker| worker.run(Arc::new(move || _ = done.send(()))))??;
        Ok(is_done.recv()?)
    }

    fn begin_capture(&self) -> Result<()> {
        self.streams.with(self.handle, |worker| worker.capture = Some(Capture::default()))
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        let capture = self.streams.with(self.handle, |worker| worker.capture.take())?;
        let capture = capture.ok_or_else(|| Error::new("the stream is not being captured"))?;
        Ok(Box::new(Graph { streams: self.streams.clone(), capture: Arc::new(capture) }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(mut workers) = self.streams.workers.lock() {
            workers.remove(&self.handle);
        }
    }
}

struct Graph {
    streams: Arc<Streams>,
    capture: Arc<Capture>,
}

impl DeviceGraph for Graph {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        // The launch holds the keepsakes too, since it may outlast the graph.
        let capture = self.capture.clone();
        let job = Arc::new(move || capture.jobs.iter().for_each(|job| job()));
        self.streams.with(stream, |worker| worker.run(job))?
    }
}
