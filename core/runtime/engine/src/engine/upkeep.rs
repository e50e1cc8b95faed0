//! Rare work that a poll finds: links to make, memory to account for, and peers to answer.

use oxccl_link::encode;

use super::Engine;
use crate::{letter::Letter, mail::Prompt};

/// A communicator whose caches take no more than this is never asked to free them.
const ALWAYS_KEPT: usize = 4 << 10;

impl Engine {
    #[cold]
    #[inline(never)]
    pub(super) fn do_upkeep(&mut self) {
        self.context.links.resources.needs_slow_path = false;
        if self.failure.is_some() {
            return;
        }
        if self.budget.is_some() {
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
        let Some(budget) = self.budget.as_ref().filter(|_| self.is_all_shared()) else { return };
        let bytes = self.collectives.spare_bytes() + self.tagged.spare_bytes();
        if bytes > ALWAYS_KEPT {
            budget.holders().set_cached((self.context.comm.id, &self.mailbox), bytes);
        }
    }

    /// Frees the caches, as the budget has asked, once no collective is under way. Later calls
    /// build them again.
    pub(super) fn trim(&mut self) {
        self.is_trim_due = self.collectives.is_busy();
        if self.is_trim_due {
            self.context.links.resources.needs_slow_path = true;
        } else if self.is_all_shared() {
            self.collectives.trim(&self.mailbox.diary.history);
            self.tagged.trim();
        }
    }

    /// Once the collectives are over, has the next poll trim. An observer of this poll has yet to
    /// read the last call's program.
    fn defer_trim(&mut self) {
        match self.collectives.is_busy() {
            true => self.context.links.resources.needs_slow_path = true,
            false => self.mailbox.prompt(Prompt::Trim),
        }
    }

    /// Sends each rank that asked about a call before it had begun an account of it, once it has.
    /// That spares a rank that waits from asking again and again.
    fn answer_askers(&mut self) {
        let diary = &self.mailbox.diary;
        for (rank, call) in self.askers.extract_if(.., |_, call| *call <= diary.history.latest()) {
            let account = Letter::Account(diary.account(call).into());
            self.context.oob.send_once(rank, encode(&account));
        }
        self.context.links.resources.needs_slow_path |= !self.askers.is_empty();
    }
}
