//! Keeps a forked child away from its parent's engine.

use std::{mem::ManuallyDrop, sync::OnceLock};

use oxccl_engine::Engine;
use oxccl_link::CommInfo;
use oxccl_os::Process;
use oxccl_select::Planner;

use crate::{
    spin_lock::{FairSpinLock, Guard},
    state::EngineState,
};

/// An engine that only the process that made it can reach. A child shares its rings and
/// connections, and another thread may have been using it at the fork. So a child neither uses nor
/// drops the engine, and gets a poisoned engine that fails every call.
pub(crate) struct ForkGuard {
    owner: Process,
    own: ManuallyDrop<FairSpinLock<EngineState>>,
    comm: CommInfo,
    planner: Planner,
    poisoned: OnceLock<Box<FairSpinLock<EngineState>>>,
}

impl ForkGuard {
    pub(crate) fn new(engine: Engine) -> Self {
        let comm = engine.comm_info().clone();
        let planner = engine.planner().clone();
        let own = ManuallyDrop::new(FairSpinLock::new(EngineState::new(engine)));
        Self { owner: Process::current(), own, comm, planner, poisoned: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, EngineState> {
        if self.is_inherited() { self.poisoned() } else { &self.own }.lock()
    }

    pub(crate) fn try_lock(&self) -> Option<Guard<'_, EngineState>> {
        if self.is_inherited() { self.poisoned() } else { &self.own }.try_lock()
    }

    #[cold]
    fn poisoned(&self) -> &FairSpinLock<EngineState> {
        const WHY: &str = "was forked, and the child cannot use its parent's communicator";
        let engine = || Engine::poisoned(self.comm.clone(), self.planner.clone(), WHY);
        self.poisoned.get_or_init(|| Box::new(FairSpinLock::new(EngineState::new(engine()))))
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the destructor, so nothing uses the engine afterwards.
            unsafe { ManuallyDrop::drop(&mut self.own) };
        }
    }
}
