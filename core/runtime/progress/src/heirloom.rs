//! An engine as a forked child sees it.

use std::{mem::ManuallyDrop, sync::OnceLock};

use oxccl_engine::Engine;
use oxccl_link::CommInfo;
use oxccl_os::Process;
use oxccl_select::Planner;

use crate::{
    baton::{Baton, Held},
    state::State,
};

/// An engine that only the process which made it can reach. Its rings and connections are shared
/// with any child, and another thread may have been using it at the fork. So a child neither uses
/// nor drops it, and gets a stand-in that fails every call.
pub(crate) struct Heirloom {
    owner: Process,
    own: ManuallyDrop<Baton<State>>,
    setup: CommInfo,
    planner: Planner,
    stand_in: OnceLock<Box<Baton<State>>>,
}

impl Heirloom {
    pub(crate) fn new(engine: Engine) -> Self {
        let (setup, planner) = (engine.comm_info().clone(), engine.planner().clone());
        let own = ManuallyDrop::new(Baton::new(State::new(engine)));
        Self { owner: Process::current(), own, setup, planner, stand_in: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    #[inline(always)]
    pub(crate) fn take(&self) -> Held<'_, State> {
        if self.is_inherited() { self.stand_in() } else { &self.own }.take()
    }

    pub(crate) fn try_take(&self) -> Option<Held<'_, State>> {
        if self.is_inherited() { self.stand_in() } else { &self.own }.try_take()
    }

    #[cold]
    fn stand_in(&self) -> &Baton<State> {
        const WHY: &str = "was forked, and the child cannot use its parent's communicator";
        let engine = || Engine::poisoned(self.setup.clone(), self.planner.clone(), WHY);
        self.stand_in.get_or_init(|| Box::new(Baton::new(State::new(engine()))))
    }
}

impl Drop for Heirloom {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.own) };
        }
    }
}
