//! The thread that runs completion callbacks. It is separate from the progress thread, so that a
//! slow callback delays no call. It starts on first need.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{OnceLock, mpsc},
    thread,
};

use oxccl_os::PerProcess;

type Callback = Box<dyn FnOnce() + Send>;

/// Hands callbacks to the thread, which runs them in order.
#[derive(Clone, Copy)]
pub struct CallbackThread(&'static mpsc::Sender<Callback>);

impl CallbackThread {
    /// None if the thread cannot be started.
    pub fn get() -> Option<Self> {
        static QUEUE: PerProcess<OnceLock<Option<mpsc::Sender<Callback>>>> = PerProcess::new();
        let start = || {
            let (sender, callbacks) = mpsc::channel::<Callback>();
            // The panic hook has reported a panic by the time that it is caught.
            let run = |callback| drop(catch_unwind(AssertUnwindSafe(callback)));
            let thread = thread::Builder::new().name("oxccl-callbacks".into());
            thread.spawn(move || callbacks.iter().for_each(run)).ok().map(|_| sender)
        };
        QUEUE.get().get_or_init(start).as_ref().map(Self)
    }

    /// Runs `callback` after those that came before.
    pub fn run(self, callback: Callback) {
        self.0.send(callback).expect("the callback thread never ends");
    }
}
