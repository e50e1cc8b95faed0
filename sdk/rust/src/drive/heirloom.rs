//! An engine as a forked child sees it.

use std::{mem::ManuallyDrop, sync::OnceLock};

use oxccl_engine::{Engine, Setup};
use oxccl_fork::Process;

use super::{
    State,
    baton::{Baton, Held},
};

/// An engine that only the process which made it can reach. Its rings and connections are shared
/// with any child, and another thread may have been using it at the fork. So a child neither uses
/// nor drops it, and gets a stand-in that fails every call.
pub(super) struct Heirloom {
    owner: Process,
    own: ManuallyDrop<Baton<State>>,
    setup: Setup,
    stand_in: OnceLock<Box<Baton<State>>>,
}

impl Heirloom {
    pub(super) fn new(engine: Engine) -> Self {
        let setup = engine.setup().clone();
        let own = ManuallyDrop::new(Baton::new(State::new(engine)));
        Self { owner: Process::current(), own, setup, stand_in: OnceLock::new() }
    }

    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    #[inline(always)]
    pub(super) fn take(&self) -> Held<'_, State> {
        if self.is_inherited() { self.stand_in() } else { &self.own }.take()
    }

    pub(super) fn try_take(&self) -> Option<Held<'_, State>> {
        if self.is_inherited() { self.stand_in() } else { &self.own }.try_take()
    }

    #[cold]
    fn stand_in(&self) -> &Baton<State> {
        const WHY: &str = "was forked, and the child cannot use its parent's communicator";
        let engine = || Engine::stand_in(self.setup.clone(), WHY);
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
