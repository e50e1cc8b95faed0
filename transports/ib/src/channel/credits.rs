//! Credit-based flow control, so that a sender never overruns the receives that its peer posted.

/// One end's credits for one kind of message. Each end may have `TOTAL` such messages outstanding.
#[derive(Debug)]
pub(super) struct Credits<const TOTAL: u8> {
    /// How many more messages this end may send.
    available: u8,
    /// The credits for reposted receives that have not been returned to the peer yet.
    owed: u8,
}

impl<const TOTAL: u8> Credits<TOTAL> {
    /// The most messages in flight that were sent only to return credits.
    pub(super) const MAX_CREDIT_MESSAGES: usize = 2;

    pub(super) fn new() -> Self {
        Self { available: TOTAL, owed: 0 }
    }

    pub(super) fn has_credit(&self) -> bool {
        self.available > 0
    }

    pub(super) fn spend(&mut self) {
        self.available -= 1;
    }

    pub(super) fn add(&mut self, count: u8) {
        self.available = self.available.saturating_add(count).min(TOTAL);
    }

    pub(super) fn owe(&mut self) {
        self.owed += 1;
    }

    /// Whether so many credits are owed that they must be sent without waiting for another message.
    pub(super) fn are_due(&self) -> bool {
        self.owed >= TOTAL.div_ceil(Self::MAX_CREDIT_MESSAGES as u8)
    }

    pub(super) fn take_owed(&mut self) -> u8 {
        std::mem::take(&mut self.owed)
    }
}
