//! Initialises a communicator on a separate thread.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::{self, JoinHandle},
};

use oxccl::{Communicator, device::Device};

use crate::{
    backends::Backends,
    comm::Comm,
    config::{CommOptions, RawConfig},
    result::{ApiError, Result, ResultCode, catch_panic},
};

/// Keeps a communicator in the `ncclInProgress` state while a child is created from it.
struct BusyParent(Arc<Comm>);

impl BusyParent {
    fn new(comm: Arc<Comm>) -> Self {
        comm.children_initializing.fetch_add(1, SeqCst);
        Self(comm)
    }
}

impl Drop for BusyParent {
    fn drop(&mut self) {
        self.0.children_initializing.fetch_sub(1, SeqCst);
    }
}

type JoinFn = Box<dyn FnOnce() -> Result<Option<Communicator>> + Send>;

/// One rank's initialisation of a communicator, before it has started.
pub(crate) struct CommInit {
    pub(crate) child: Arc<Comm>,
    parent: Option<BusyParent>,
    gpu: Option<Device>,
    /// Joins the other ranks. Returns `None` on a rank that takes part in a split without a color.
    join: Option<JoinFn>,
}

impl CommInit {
    pub(crate) fn new(
        options: CommOptions,
        gpu: Option<Device>,
        join: impl FnOnce() -> Result<Option<Communicator>> + Send + 'static,
    ) -> Self {
        let child = Arc::new(Comm::initializing(options));
        Self { child, parent: None, gpu, join: Some(Box::new(join)) }
    }

    /// # Safety
    /// As for [`CommOptions::with`].
    pub(crate) unsafe fn from_parent(
        parent: Arc<Comm>,
        config: *const RawConfig,
        join: impl FnOnce(&Communicator) -> Result<Option<Communicator>> + Send + 'static,
    ) -> Result<Self> {
        let gpu = parent.as_parent()?.gpu().cloned();
        // SAFETY: the caller guarantees what `CommOptions::with` requires.
        let options = unsafe { parent.options.clone().with(config) }?;
        let busy = BusyParent::new(parent.clone());
        let mut init = Self::new(options, gpu, move || join(&parent.backends()?.world));
        init.parent = Some(busy);
        Ok(init)
    }

    fn run(mut self) -> Result<()> {
        let join = self.join.take().expect("it runs once");
        let gpu = self.gpu.as_ref();
        let backends = catch_panic(|| join()?.map(|world| Backends::new(world, gpu)).transpose());
        let outcome = backends.as_ref().map(drop).map_err(ApiError::clone);
        backends.transpose().into_iter().for_each(|backends| self.child.finish_init(backends));
        outcome
    }

    /// Starts every initialisation, since each may need the others, and waits for the blocking
    /// ones.
    pub(crate) fn begin_all(inits: Vec<Self>) -> Result<ResultCode> {
        let mut blocking = Vec::new();
        let mut code = ResultCode::SUCCESS;
        for init in inits {
            let blocks = init.child.options.blocking;
            let thread = thread::Builder::new().name("oxccl-init".into()).spawn(|| init.run());
            let thread =
                thread.map_err(|e| ApiError::system(format!("cannot start a thread: {e}")))?;
            match blocks {
                true => blocking.push(thread),
                false => code = ResultCode::IN_PROGRESS,
            }
        }
        let outcomes: Vec<_> = blocking.into_iter().flat_map(JoinHandle::join).collect();
        outcomes.into_iter().collect::<Result<()>>().map(|()| code)
    }
}

/// An initialisation that never ran must not leave its communicator in progress.
impl Drop for CommInit {
    fn drop(&mut self) {
        self.child.finish_init(Err(ApiError::usage(
            "comm was never initialised, because its group failed",
        )));
    }
}
