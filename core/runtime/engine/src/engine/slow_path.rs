//! Rare work that a poll finds: links to make, memory to account for, and peers to answer.

use oxccl_link::encode;

use super::Engine;
use crate::{control::EngineEvent, messages::EngineMsg};

/// A communicator whose caches take no more than this is never asked to free them.
const ALWAYS_KEPT: usize = 4 << 10;

impl Engine {
    #[cold]
    #[inline(never)]
    pub(super) fn run_slow_path(&mut self) {
        self.context.links.resources.needs_slow_path = false;
        if self.failure.is_some() {
            return;
        }
        if self.budget.is_some() {
            if self.is_trim_due {
                self.defer_trim()
            } else {
                self.report_cache_size()
            }
            self.request_private_links();
        }
        if let Err((peer, error)) = self.connector.start(&mut self.context) {
            self.link_failed(peer, error);
        }
        self.answer_status_waiters();
    }

    /// Tells the budget if the caches are worth freeing. Those of a communicator with private links
    /// are exempt, since it is busy.
    fn report_cache_size(&mut self) {
        let Some(budget) = self.budget.as_ref().filter(|_| self.is_all_shared()) else { return };
        let bytes = self.collectives.spare_bytes() + self.tagged.spare_bytes();
        if bytes > ALWAYS_KEPT {
            budget.entries().set_cached((self.context.comm.id, &self.control), bytes);
        }
    }

    /// Frees the caches, as the budget has asked, once no collective is under way. Later calls
    /// build them again.
    pub(super) fn trim(&mut self) {
        self.is_trim_due = self.collectives.is_busy();
        if self.is_trim_due {
            self.context.links.resources.needs_slow_path = true;
        } else if self.is_all_shared() {
            self.collectives.trim(&self.control.recorder.history);
            self.tagged.trim();
        }
    }

    /// Makes the next poll trim, once the collectives are over. A profiler of this poll has yet to
    /// read the last call's schedule.
    fn defer_trim(&mut self) {
        match self.collectives.is_busy() {
            true => self.context.links.resources.needs_slow_path = true,
            false => self.control.notify(EngineEvent::Trim),
        }
    }

    /// Sends a status to each rank that asked about a call before it had begun, now that it has. So
    /// a rank that waits need not ask again and again.
    fn answer_status_waiters(&mut self) {
        let recorder = &self.control.recorder;
        for (rank, call) in
            self.status_waiters.extract_if(.., |_, call| *call <= recorder.history.latest())
        {
            let status = EngineMsg::RankStatus(recorder.status(call).into());
            self.context.oob.send_once(rank, encode(&status));
        }
        self.context.links.resources.needs_slow_path |= !self.status_waiters.is_empty();
    }
}
