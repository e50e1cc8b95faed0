//! The task that initialises a communicator, and the handle that the program gets for it.

use std::sync::Arc;

use oxccl::{Communicator, Config, device::Device};

use crate::{
    backends::Backends,
    comm::Comm,
    config::{CommOptions, RawConfig},
    group,
    handle::CommHandle,
    result::{ApiError, Out, Result, ResultCode, catch_panic, non_null},
    task::Task,
};

/// Fails a communicator whose initialisation is dropped before it has run.
struct Uninitialized(Arc<Comm>);

impl Drop for Uninitialized {
    fn drop(&mut self) {
        let why = "comm was never initialised, because its group failed";
        self.0.finish_init(Err(ApiError::usage(why)));
    }
}

/// One rank's initialisation of a communicator, before it has started.
pub(crate) struct CommInit {
    pub(crate) child: Arc<Comm>,
    pub(crate) task: Task,
}

impl CommInit {
    /// `join` joins the other ranks, with the new communicator's settings. It returns `None` on a
    /// rank that takes part in a split without a color.
    pub(crate) fn new(
        options: CommOptions,
        gpu: Option<Device>,
        join: impl FnOnce(&Config) -> Result<Option<Communicator>> + Send + 'static,
    ) -> Self {
        let child = Arc::new(Comm::initializing(options));
        let uninitialized = Uninitialized(child.clone());
        let task = Task::new(&child.tasks, child.options.blocking, move || {
            let Uninitialized(child) = &uninitialized;
            let bind = |world| Backends::new(world, gpu);
            let backends = catch_panic(|| join(&child.options.settings)?.map(bind).transpose());
            let outcome = backends.as_ref().map(drop).map_err(ApiError::clone);
            backends.transpose().into_iter().for_each(|backends| child.finish_init(backends));
            outcome
        });
        Self { child, task }
    }

    /// As [`Self::new`], on the parent's GPU. `join` also gets the parent's ranks.
    ///
    /// # Safety
    /// As for [`CommOptions::with`].
    pub(crate) unsafe fn from_parent(
        parent: Arc<Comm>,
        config: *const RawConfig,
        join: impl FnOnce(&Communicator, &Config) -> Result<Option<Communicator>> + Send + 'static,
    ) -> Result<Self> {
        let gpu = parent.as_parent()?.gpu().cloned();
        // SAFETY: the caller guarantees what `CommOptions::with` requires.
        let options = unsafe { parent.options.clone().with(config) }?;
        let parent_tasks = parent.tasks.clone();
        let Self { child, task } =
            Self::new(options, gpu, move |settings| join(&parent.backends()?.world, settings));
        Ok(Self { child, task: task.involving(&parent_tasks) })
    }

    /// Stores the new communicator's handle. Starts now, or at the end of the open group.
    pub(crate) fn submit(self, stored: Option<&mut CommHandle>) -> Result<ResultCode> {
        let Some(stored) = stored else { return group::begin(self.task) };
        *stored = CommHandle::new(self.child);
        let withdraw = |_: &_| drop(std::mem::replace(stored, CommHandle::NULL).retire());
        group::begin(self.task).inspect_err(withdraw)
    }
}

/// Sets an output handle to null, which it remains if the function fails.
pub(crate) fn cleared<'a>(name: &str, out: Out<'a, CommHandle>) -> Result<&'a mut CommHandle> {
    Ok(non_null(name, out)?.write(CommHandle::NULL))
}
