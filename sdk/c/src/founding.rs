//! A communicator that is being made, on a thread of its own.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    thread::{self, JoinHandle},
};

use oxccl::{Communicator, device::Device};

use crate::{
    comm::Comm,
    config::{Options, RawConfig},
    ranks::Ranks,
    result::{Code, Fault, Result, contained},
};

/// Keeps a communicator in progress while another is made from it.
struct Parent(Arc<Comm>);

impl Parent {
    fn new(comm: Arc<Comm>) -> Self {
        comm.children_forming.fetch_add(1, SeqCst);
        Self(comm)
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.0.children_forming.fetch_sub(1, SeqCst);
    }
}

type Meet = Box<dyn FnOnce() -> Result<Option<Communicator>> + Send>;

/// One rank's part in making a communicator, not yet begun.
pub(crate) struct Founding {
    pub(crate) child: Arc<Comm>,
    parent: Option<Parent>,
    gpu: Option<Device>,
    /// Gives none for a rank that takes part and is no member.
    meet: Option<Meet>,
}

impl Founding {
    pub(crate) fn new(
        options: Options,
        gpu: Option<Device>,
        meet: impl FnOnce() -> Result<Option<Communicator>> + Send + 'static,
    ) -> Self {
        let child = Arc::new(Comm::forming(options));
        Self { child, parent: None, gpu, meet: Some(Box::new(meet)) }
    }

    /// # Safety
    /// As for [`Options::with`].
    pub(crate) unsafe fn from_parent(
        parent: Arc<Comm>,
        config: *const RawConfig,
        meet: impl FnOnce(&Communicator) -> Result<Option<Communicator>> + Send + 'static,
    ) -> Result<Self> {
        let gpu = parent.as_parent()?.gpu().cloned();
        // SAFETY: the caller's promise.
        let options = unsafe { parent.options.clone().with(config) }?;
        let busy = Parent::new(parent.clone());
        let mut founding = Self::new(options, gpu, move || meet(&parent.ranks()?.world));
        founding.parent = Some(busy);
        Ok(founding)
    }

    fn run(mut self) -> Result<()> {
        let (meet, gpu) = (self.meet.take().expect("it runs once"), self.gpu.as_ref());
        let ranks = contained(|| meet()?.map(|world| Ranks::new(world, gpu)).transpose());
        let outcome = ranks.as_ref().map(drop).map_err(Fault::clone);
        ranks.transpose().into_iter().for_each(|ranks| self.child.settle(ranks));
        outcome
    }

    /// Begins them all, since each may need the others, and waits for those that are blocking.
    pub(crate) fn begin_all(foundings: Vec<Self>) -> Result<Code> {
        let (mut awaited, mut code) = (Vec::new(), Code::SUCCESS);
        for founding in foundings {
            let blocks = founding.child.options.blocking;
            let thread = thread::Builder::new().name("oxccl-init".into()).spawn(|| founding.run());
            let thread =
                thread.map_err(|e| Fault::system(format!("cannot start a thread: {e}")))?;
            match blocks {
                true => awaited.push(thread),
                false => code = Code::IN_PROGRESS,
            }
        }
        let outcomes: Vec<_> = awaited.into_iter().flat_map(JoinHandle::join).collect();
        outcomes.into_iter().collect::<Result<()>>().map(|()| code)
    }
}

/// One that never ran must not stay in progress.
impl Drop for Founding {
    fn drop(&mut self) {
        self.child.settle(Err(Fault::usage("comm was never made, because its group failed")));
    }
}
