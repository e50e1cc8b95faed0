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
use oxccl_progress::{CallbackThread, PendingCall};

use crate::{Communicator, Error, Operation, Result, communicator::Shared};

/// Room for any usual operation. Each thread keeps a few, so that a repeated call allocates
/// nothing.
type Cell = [u128; 16];
const CELLS_KEPT: usize = 256;

thread_local! {
    #[allow(clippy::vec_box, reason = "a cell must not move")]
    static SPARE: RefCell<Vec<Box<std::mem::MaybeUninit<Cell>>>> = const { RefCell::new(Vec::new()) };
}

/// An operation of any type on the heap, which the engine may point into. Unlike a `Box`, it
/// claims no exclusive access when it moves, and dropping it leaks the operation.
struct Lodged<B> {
    place: NonNull<()>,
    /// Frees the place, and gives the buffers of the operation that was in it.
    evict: unsafe fn(NonNull<()>) -> B,
}

const fn fits<O>() -> bool {
    size_of::<O>() <= size_of::<Cell>() && align_of::<O>() <= align_of::<Cell>()
}

fn lodge<O: Operation>(operation: O) -> Lodged<O::Buffers> {
    let place: NonNull<O> = if fits::<O>() {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        NonNull::from(Box::leak(spare.unwrap_or_else(Box::new_uninit))).cast()
    } else {
        NonNull::from(Box::leak(Box::<O>::new_uninit())).cast()
    };
    // SAFETY: the place is new, and large and aligned enough.
    unsafe { place.write(operation) };
    Lodged { place: place.cast(), evict: evict::<O> }
}

/// # Safety
/// `place` must come from [`lodge`] of an `O`, which nothing uses any more.
unsafe fn evict<O: Operation>(place: NonNull<()>) -> O::Buffers {
    // SAFETY: the caller's promise; the place goes back to a box of the type that it came from.
    let operation: O = unsafe {
        if fits::<O>() {
            let (operation, cell) = (place.cast().read(), Box::from_raw(place.as_ptr().cast()));
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < CELLS_KEPT {
                    spare.push(cell);
                }
            });
            operation
        } else {
            *Box::from_raw(place.as_ptr().cast())
        }
    };
    operation.into_buffers()
}

/// A call that progresses in the background. It owns its buffers, `B`, until it is over.
///
/// Dropping it waits for the call; leaking it leaks the buffers and the communicator.
#[must_use = "dropping a request waits for it, and hides its error"]
pub struct Request<B> {
    operation: Lodged<B>,
    shared: Arc<Shared>,
    progress: Progress,
}

enum Progress {
    Running(RequestId),
    Over(Result<()>),
    /// The operation has been taken back.
    Spent,
}

// SAFETY: a request owns its operation, which `start` requires to be `Send`.
unsafe impl<B: Send> Send for Request<B> {}

/// The error of a non-blocking call, with the buffers that the call owned. `?` turns it into an
/// [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers, as [`Request::wait`] would have given them.
    pub buffers: B,
}

impl Communicator {
    /// Starts a call, which then progresses while the caller computes. Collectives run in the
    /// order that they were started, blocking or not.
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
        let operation = lodge(operation);
        // SAFETY: nothing else points to the operation yet.
        let call = match unsafe { operation.place.cast::<O>().as_mut() }
            .prepare(self.rank(), self.size())
        {
            Ok(call) => call,
            Err(error) => {
                // SAFETY: the engine never saw it.
                let buffers = unsafe { evict::<O>(operation.place) };
                return Err(Failed { error, buffers });
            }
        };
        let mut state = self.shared.driver.lock();
        // SAFETY: the operation borrows nothing, and stays where it is until the call is over.
        let progress = Progress::Running(unsafe { state.engine.accept(&call) });
        self.shared.driver.unlock(state);
        Ok(Request { operation, shared: self.shared.clone(), progress })
    }
}

impl<B> Request<B> {
    /// Whether the call is over, so that [`Self::wait`] would return at once. The deadline
    /// of a send or receive starts when it is first polled like this, or waited for.
    pub fn is_complete(&mut self) -> bool {
        if let Progress::Running(ticket) = self.progress {
            let mut state = self.shared.driver.lock();
            state.engine.await_call(ticket);
            state.advance(Instant::now());
            if let Some(outcome) = state.engine.outcome(ticket) {
                self.progress = Progress::Over(outcome.map_err(Error::from_failure));
            }
            self.shared.driver.unlock(state);
        }
        !matches!(self.progress, Progress::Running(_))
    }

    /// As [`Self::is_complete`], after waiting up to `limit` for the call.
    pub fn completes_within(&mut self, limit: Duration) -> bool {
        if let Progress::Running(ticket) = self.progress
            && let Some(outcome) = oxccl_progress::wait_for(&self.shared.driver, ticket, limit)
        {
            self.progress = Progress::Over(outcome.map_err(Error::from_call));
        }
        !matches!(self.progress, Progress::Running(_))
    }

    /// Waits for the call, and gives back its buffers.
    pub fn wait(self) -> std::result::Result<B, Failed<B>> {
        self.wait_with_progress(|| false)
    }

    /// As [`Self::wait`], calling `progress` as [`Communicator::run_with_progress`] does.
    pub fn wait_with_progress(
        mut self,
        mut progress: impl FnMut() -> bool,
    ) -> std::result::Result<B, Failed<B>> {
        match self.finish(&mut progress).expect("only this and `drop` spend a request") {
            (Ok(()), buffers) => Ok(buffers),
            (Err(error), buffers) => Err(Failed { error, buffers }),
        }
    }

    /// Has `callback` given what [`Self::wait`] would return, once the call is over. This returns
    /// at once, and starts the deadline of a send or receive.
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
        let Progress::Running(ticket) = self.progress else {
            return thread.run(Box::new(move || callback(self.wait())));
        };
        let driver = self.shared.driver.clone();
        let complete = move |outcome: oxccl_progress::CallResult| {
            self.progress = Progress::Over(outcome.map_err(Error::from_call));
            let shared = self.shared.clone();
            let result = self.wait();
            // Destroying a communicator waits for peers, which must not hold up other callbacks.
            if let Some(last) = Arc::into_inner(shared) {
                drop(thread::Builder::new().name("oxccl-destroy".into()).spawn(|| drop(last)));
            }
            callback(result);
        };
        let mut state = driver.lock();
        state.on_complete(ticket, thread, Box::new(complete));
        driver.unlock(state);
    }

    fn finish(&mut self, progress: oxccl_progress::ProgressHook<'_>) -> Option<(Result<()>, B)> {
        let outcome = match std::mem::replace(&mut self.progress, Progress::Spent) {
            Progress::Running(ticket) => {
                oxccl_progress::wait(&mut [PendingCall::new(&self.shared.driver, ticket)], progress)
                    .map_err(Error::from_call)
            }
            Progress::Over(outcome) => outcome,
            Progress::Spent => return None,
        };
        // SAFETY: the call is over, and being spent, the request never comes here again.
        Some((outcome, unsafe { (self.operation.evict)(self.operation.place) }))
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        if thread::panicking() && matches!(self.progress, Progress::Running(_)) {
            self.shared.driver.abort("panicked during a call");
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
