//! Rare work that a poll finds: links to make, memory to account for, and peers to answer.

use super::Engine;
use crate::mail::{Event, Letter, encode};

/// A communicator whose caches take no more than this is never asked to free them.
const ALWAYS_KEPT: usize = 4 << 10;

impl Engine {
    #[cold]
    #[inline(never)]
    pub(super) fn do_upkeep(&mut self) {
        self.context.links.commons.needs_upkeep = false;
        if self.failure.is_some() {
            return;
        }
        if self.context.links.sharing.is_some() {
            if self.is_trim_due {
                self.defer_trim()
            } else {
                self.account_for_caches()
            }
            self.request_private_links();
        }
        if let Err((peer, fault)) = self.connector.start(&mut self.context) {
            self.fault(peer, fault);
        }
        self.answer_askers();
    }

    /// Tells the budget if the caches are worth freeing. Those of a communicator with private links
    /// are exempt, since it is busy.
    fn account_for_caches(&mut self) {
        let sharing = self.context.links.sharing.as_ref();
        let Some(sharing) = sharing.filter(|sharing| sharing.modes.is_empty()) else { return };
        let bytes = self.collectives.spare_bytes() + self.tagged.spare_bytes();
        if bytes > ALWAYS_KEPT {
            let holder = (sharing.communicator, &self.mailbox);
            sharing.links.budget(|budget, _| budget.set_cached(holder, bytes));
        }
    }

    /// Frees the caches, as the budget has asked, once no collective is under way. Later calls build
    /// them again.
    pub(super) fn trim(&mut self) {
        self.is_trim_due = self.collectives.is_busy();
        if self.is_trim_due {
            self.context.links.commons.needs_upkeep = true;
        } else if self
            .context
            .links
            .sharing
            .as_ref()
            .is_some_and(|sharing| sharing.modes.is_empty())
        {
            self.collectives.trim(&self.mailbox.diary.history);
            self.tagged.trim();
        }
    }

    /// Once the collectives are over, has the next poll trim. An observer of this poll has yet to
    /// read the last call's program.
    fn defer_trim(&mut self) {
        match self.collectives.is_busy() {
            true => self.context.links.commons.needs_upkeep = true,
            false => self.mailbox.post(Event::Trim),
        }
    }

    /// Sends each rank that asked about a call before it had begun an account of it, once it has.
    /// That spares a rank that waits from asking again and again.
    fn answer_askers(&mut self) {
        let diary = &self.mailbox.diary;
        for (rank, call) in self.askers.extract_if(.., |_, call| *call <= diary.history.latest()) {
            let account = Letter::Account(diary.account(call).into());
            self.context.courier.send_once(rank, encode(&account));
        }
        self.context.links.commons.needs_upkeep |= !self.askers.is_empty();
    }
}
