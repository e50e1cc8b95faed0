//! Non-blocking calls.

use std::{
    cell::RefCell,
    fmt,
    ptr::NonNull,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use oxccl_engine::RequestId;
use oxccl_progress::{Backoff, CallbackThread, PendingCall};

use crate::{Communicator, Error, Operation, Result, communicator::CommShared};

/// Storage that is large enough for any usual operation. Each thread keeps spare cells, so that a
/// repeated call allocates nothing.
type OpCell = [u128; 16];
const MAX_SPARE_CELLS: usize = 256;

thread_local! {
    #[allow(clippy::vec_box, reason = "a cell must not move")]
    static SPARE: RefCell<Vec<Box<std::mem::MaybeUninit<OpCell>>>> = const { RefCell::new(Vec::new()) };
}

/// A type-erased operation on the heap, which the engine may point into. Unlike a `Box`, moving it
/// does not assert exclusive access, and dropping it leaks the operation.
struct ErasedOp<B> {
    pointer: NonNull<()>,
    /// Frees the storage, and returns the operation's buffers.
    unerase: unsafe fn(NonNull<()>) -> B,
}

const fn fits<O>() -> bool {
    size_of::<O>() <= size_of::<OpCell>() && align_of::<O>() <= align_of::<OpCell>()
}

fn erase<O: Operation>(operation: O) -> ErasedOp<O::Buffers> {
    let pointer: NonNull<O> = if fits::<O>() {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        NonNull::from(Box::leak(spare.unwrap_or_else(Box::new_uninit))).cast()
    } else {
        NonNull::from(Box::leak(Box::<O>::new_uninit())).cast()
    };
    // SAFETY: the storage is unused, and `fits` or the allocation's type ensures its size and
    // alignment.
    unsafe { pointer.write(operation) };
    ErasedOp { pointer: pointer.cast(), unerase: unerase::<O> }
}

/// # Safety
/// `pointer` must come from [`erase`] of an `O` that is no longer in use.
unsafe fn unerase<O: Operation>(pointer: NonNull<()>) -> O::Buffers {
    // SAFETY: the caller guarantees that `pointer` holds an unused `O`. Each branch rebuilds the
    // type of box that `erase` leaked.
    let operation: O = unsafe {
        if fits::<O>() {
            let operation = pointer.cast().read();
            let cell = Box::from_raw(pointer.as_ptr().cast());
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < MAX_SPARE_CELLS {
                    spare.push(cell);
                }
            });
            operation
        } else {
            *Box::from_raw(pointer.as_ptr().cast())
        }
    };
    operation.into_buffers()
}

/// A call that progresses in the background. It owns the call's buffers, `B`, until the call
/// completes.
///
/// Dropping a request waits for the call. Leaking it leaks the buffers and the communicator.
#[must_use = "dropping a request waits for it, and hides its error"]
pub struct Request<B> {
    operation: ErasedOp<B>,
    shared: Arc<CommShared>,
    state: RequestState,
    /// Kept between limited waits, which together are one long wait.
    backoff: Backoff,
}

enum RequestState {
    Running(RequestId),
    Complete(Result<()>),
    /// The buffers have been returned.
    Consumed,
}

// SAFETY: a request owns its operation, which `start` requires to be `Send`.
unsafe impl<B: Send> Send for Request<B> {}

/// The error of a non-blocking call, with the buffers that the call owned. `?` converts it to an
/// [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers, as [`Request::wait`] would have returned them.
    pub buffers: B,
}

impl Communicator {
    /// Starts a call, which then progresses while the caller computes. Collectives run in the order
    /// that they were started, whether they are blocking or not.
    ///
    /// ```
    /// use oxccl::{Sum, op};
    ///
    /// let world = oxccl::init()?;
    /// let request = world.start(op::all_reduce_in_place(vec![1.0_f32; 1024], Sum))?;
    /// // ... compute ...
    /// let gradients = request.wait()?;
    /// assert_eq!(gradients[0], world.size() as f32);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    ///
    /// The call must own its buffers, so that they outlive it even if the request is leaked:
    ///
    /// ```compile_fail,E0597
    /// let world = oxccl::init().unwrap();
    /// let mut data = vec![1.0_f32; 1024];
    /// std::mem::forget(world.start(oxccl::op::all_reduce_in_place(&mut data, oxccl::Sum)));
    /// ```
    pub fn start<O>(
        &self,
        operation: O,
    ) -> std::result::Result<Request<O::Buffers>, Failed<O::Buffers>>
    where
        O: Operation + Send + 'static,
    {
        let operation = erase(operation);
        // SAFETY: nothing else points to the operation yet.
        let call = match unsafe { operation.pointer.cast::<O>().as_mut() }
            .prepare(self.rank(), self.size())
        {
            Ok(call) => call,
            Err(error) => {
                // SAFETY: the operation was never submitted, so the engine has no pointer into it.
                let buffers = unsafe { unerase::<O>(operation.pointer) };
                return Err(Failed { error, buffers });
            }
        };
        let mut state = self.shared.engine.lock();
        // SAFETY: the operation is `'static`, and stays in place on the heap until the call
        // completes.
        let request_state = RequestState::Running(unsafe { state.engine.submit(&call) });
        self.shared.engine.unlock(state);
        Ok(Request {
            operation,
            shared: self.shared.clone(),
            state: request_state,
            backoff: Backoff::default(),
        })
    }
}

impl<B> Request<B> {
    /// Whether the call has completed, so that [`Self::wait`] would return at once. The timeout of
    /// a send or receive starts when it is first polled or waited for.
    pub fn is_complete(&mut self) -> bool {
        self.poll(true)
    }

    /// Like [`Self::is_complete`], but starts no timeout. For front ends whose polls have none.
    #[doc(hidden)]
    pub fn peek(&mut self) -> bool {
        self.poll(false)
    }

    fn poll(&mut self, starts_timeout: bool) -> bool {
        if let RequestState::Running(id) = self.state {
            let mut state = self.shared.engine.lock();
            if starts_timeout {
                state.engine.await_call(id);
            }
            state.advance(Instant::now());
            if let Some(outcome) = state.engine.outcome(id) {
                self.state = RequestState::Complete(outcome.map_err(Error::from_failure));
            }
            self.shared.engine.unlock(state);
        }
        !matches!(self.state, RequestState::Running(_))
    }

    /// Like [`Self::is_complete`], after waiting up to `limit` for the call.
    pub fn completes_within(&mut self, limit: Duration) -> bool {
        if let RequestState::Running(id) = self.state
            && let Some(outcome) =
                oxccl_progress::wait_for(&self.shared.engine, id, limit, &mut self.backoff)
        {
            self.state = RequestState::Complete(outcome.map_err(Error::from_call));
        }
        !matches!(self.state, RequestState::Running(_))
    }

    /// Waits for the call, and returns its buffers.
    pub fn wait(self) -> std::result::Result<B, Failed<B>> {
        self.wait_with_progress(|| false)
    }

    /// Like [`Self::wait`], calling `progress` as [`Communicator::run_with_progress`] does.
    pub fn wait_with_progress(
        mut self,
        mut progress: impl FnMut() -> bool,
    ) -> std::result::Result<B, Failed<B>> {
        match self.finish(&mut progress).expect("only `wait` and `drop` consume a request") {
            (Ok(()), buffers) => Ok(buffers),
            (Err(error), buffers) => Err(Failed { error, buffers }),
        }
    }

    /// Passes the result of [`Self::wait`] to `callback` when the call completes. This method
    /// returns at once, and starts the timeout of a send or receive.
    ///
    /// One thread of oxccl's runs all of a process's callbacks, one at a time. A callback may make
    /// calls and wait for them, but must not wait for another callback. Its panic is caught. If the
    /// system will not start that thread, this one waits for the call and runs the callback.
    ///
    /// ```
    /// use oxccl::{Sum, op};
    ///
    /// let world = oxccl::init()?;
    /// let (sender, results) = std::sync::mpsc::channel();
    /// let request = world.start(op::all_reduce_in_place(vec![1_u32; 4], Sum))?;
    /// request.on_complete(move |result| sender.send(result).unwrap());
    /// assert_eq!(results.recv().unwrap()?, [world.size() as u32; 4]);
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn on_complete(
        mut self,
        callback: impl FnOnce(std::result::Result<B, Failed<B>>) + Send + 'static,
    ) where
        B: Send + 'static,
    {
        let Some(thread) = CallbackThread::get() else { return callback(self.wait()) };
        let RequestState::Running(id) = self.state else {
            return thread.run(Box::new(move || callback(self.wait())));
        };
        let engine = self.shared.engine.clone();
        let complete = move |outcome: oxccl_progress::CallResult| {
            self.state = RequestState::Complete(outcome.map_err(Error::from_call));
            let shared = self.shared.clone();
            let result = self.wait();
            // Destroying a communicator waits for peers, so do that on a new thread, where it
            // cannot delay other callbacks.
            if let Some(last) = Arc::into_inner(shared) {
                drop(thread::Builder::new().name("oxccl-destroy".into()).spawn(|| drop(last)));
            }
            callback(result);
        };
        let mut state = engine.lock();
        state.on_complete(id, thread, Box::new(complete));
        engine.unlock(state);
    }

    fn finish(&mut self, progress: oxccl_progress::ProgressHook<'_>) -> Option<(Result<()>, B)> {
        let outcome = match std::mem::replace(&mut self.state, RequestState::Consumed) {
            RequestState::Running(id) => {
                oxccl_progress::wait(&mut [PendingCall::new(&self.shared.engine, id)], progress)
                    .map_err(Error::from_call)
            }
            RequestState::Complete(outcome) => outcome,
            RequestState::Consumed => return None,
        };
        // SAFETY: the call has completed, and the state is now `Consumed`, so this runs only once.
        Some((outcome, unsafe { (self.operation.unerase)(self.operation.pointer) }))
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        if thread::panicking() && matches!(self.state, RequestState::Running(_)) {
            self.shared.engine.abort("panicked during a call");
        }
        self.finish(&mut || false);
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
