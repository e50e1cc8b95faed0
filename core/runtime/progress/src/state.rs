//! What the holder of an engine's lock has.

use std::time::Instant;

use oxccl_engine::{CommError, Engine, RequestId};

use crate::CallbackThread;

/// How a call ended. The failure is boxed, so that success costs one word.
pub type CallResult = Result<(), Box<CommError>>;

/// An engine, and who is waiting for it.
pub struct EngineState {
    /// The engine.
    pub engine: Engine,
    /// How many threads are waiting for calls. While any is, the progress thread does not poll.
    pub(crate) callers: usize,
    /// The calls that end in a callback, in the order that they were given one.
    callbacks: Vec<(RequestId, CallbackThread, Callback)>,
}

type Callback = Box<dyn FnOnce(CallResult) + Send>;

impl EngineState {
    pub(crate) fn new(engine: Engine) -> Self {
        Self { engine, callers: 0, callbacks: Vec::new() }
    }

    /// Does all that the engine can do without blocking, and returns whether anything moved.
    pub fn advance(&mut self, now: Instant) -> bool {
        let moved = self.engine.poll() | self.engine.tick(now);
        self.complete_callbacks();
        moved
    }

    /// Makes `thread` run `callback` with the result of a call that nobody else waits for.
    pub fn on_complete(
        &mut self,
        request_id: RequestId,
        thread: CallbackThread,
        callback: Callback,
    ) {
        self.engine.await_call(request_id);
        self.callbacks.push((request_id, thread, callback));
    }

    pub(crate) fn complete_callbacks(&mut self) {
        let mut index = 0;
        while let Some(&(request_id, ..)) = self.callbacks.get(index) {
            let Some(outcome) = self.engine.outcome(request_id) else {
                index += 1;
                continue;
            };
            let (_, thread, callback) = self.callbacks.remove(index);
            thread.run(Box::new(move || callback(outcome.map_err(Box::new))));
        }
    }

    /// Whether the engine has work that only the progress thread would do.
    #[inline]
    pub(crate) fn needs_progress_thread(&self) -> bool {
        (self.engine.has_work() || !self.callbacks.is_empty()) && self.callers == 0
    }
}
