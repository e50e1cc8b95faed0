//! Puts batches on streams, and keeps them in order.

use std::sync::{Arc, Condvar, Mutex};

use oxccl_sdk::{DeviceOp, DeviceQueue, Keepsake, Result};

use crate::{
    operations::{Batch, QueueState},
    stream::Streams,
};

pub(crate) struct Queue {
    streams: Arc<Streams>,
    state: Arc<Mutex<QueueState>>,
    /// How many batches have been queued, and how many of them have run. Captured ones do not
    /// count.
    queued: u64,
    finished: Arc<Progress>,
}

#[derive(Default)]
struct Progress(Mutex<u64>, Condvar);

impl Progress {
    fn await_count(&self, count: u64) {
        drop(self.1.wait_while(self.0.lock().unwrap(), |finished| *finished < count));
    }

    fn add_one(&self) {
        *self.0.lock().unwrap() += 1;
        self.1.notify_all();
    }
}

impl Queue {
    pub(crate) fn new(streams: Arc<Streams>, status: u64) -> Self {
        let state = Arc::new(Mutex::new(QueueState::new(status)));
        Self { streams, state, queued: 0, finished: Arc::default() }
    }
}

impl DeviceQueue for Queue {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        self.streams.with(stream, |stream_thread| {
            stream_thread.capture.as_mut().map(|capture| capture.keepsakes.push(keepsake)).is_some()
        })
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        let (work, state) = (Batch::new(batch)?, self.state.clone());
        let run = move || work.run(&mut state.lock().unwrap());
        self.streams.with(stream, |stream_thread| {
            if let Some(capture) = &mut stream_thread.capture {
                capture.tasks.push(Arc::new(run));
                return Ok(());
            }
            let (earlier, finished) = (self.queued, self.finished.clone());
            self.queued += 1;
            stream_thread.run(Arc::new(move || {
                finished.await_count(earlier);
                run();
                finished.add_one();
            }))
        })?
    }

    fn synchronize(&mut self) -> Result<()> {
        self.finished.await_count(self.queued);
        Ok(())
    }
}
