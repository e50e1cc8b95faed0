//! How two ranks agree to leave working connections for better ones.
//!
//! Closing a connection discards the frames on it, which their sender must then resend. But a
//! program may exit as soon as a send has completed. So the connections stay until each rank has
//! every frame that no call of its peer still waits on:
//!
//! 1. The rank that asks pauses its sends, and says how many frames the peer needs.
//! 2. Once the peer has those frames, the peer pauses too, and answers with its own number.
//! 3. Once the first rank has those frames, that rank closes the connections.
//!
//! Both ranks may ask at the same time, so a rank's own request and its peer's are independent.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Attempt, PeerCtx, reconnect::NetConnectMsg};
use crate::net::NetLink;

/// A request must expire: the peer may be busy, or may read no more frames until a paused send arrives.
const WITHDRAW_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ChangeMsg {
    /// Asks to leave the connections of attempt `from`, for at least `flows` others.
    Request {
        serial: u64,
        from: Attempt,
        flows: usize,
        frames_needed: u64,
    },
    Agreed {
        serial: u64,
        frames_needed: u64,
    },
    Refused {
        serial: u64,
    },
    Withdrawn,
}

struct OwnRequest {
    better: Attempt,
    deadline: Instant,
    /// How many frames this rank must have received, once the peer has agreed.
    frames_needed: Option<u64>,
}

enum PeerRequest {
    Receiving { serial: u64, frames_needed: u64 },
    Agreed,
}

#[derive(Default)]
pub(super) struct Changes {
    /// The number of this rank's latest request, so that answers to earlier ones are ignored.
    serial: u64,
    own: Option<OwnRequest>,
    peers: Option<PeerRequest>,
}

impl Changes {
    pub(super) fn is_pending(&self) -> bool {
        self.own.is_some() || self.peers.is_some()
    }

    /// Whether this rank must poll to make progress, and not only wait for the peer's next message.
    pub(super) fn needs_polling(&self) -> bool {
        self.own.is_some() || matches!(self.peers, Some(PeerRequest::Receiving { .. }))
    }

    /// Whether the peer may close the connections at any moment.
    pub(super) fn has_agreed(&self) -> bool {
        matches!(self.peers, Some(PeerRequest::Agreed))
    }

    fn update_pause(&self, link: &mut NetLink) {
        link.pause_sends(self.own.is_some() || self.has_agreed());
    }

    /// Ends both ranks' requests. Both ranks do so whenever the link reconnects.
    pub(super) fn cancel(&mut self, link: &mut NetLink) {
        (self.own, self.peers) = (None, None);
        self.update_pause(link);
    }

    /// Asks the peer to leave attempt `from` for a `better` one. This replaces any earlier request.
    pub(super) fn request(
        &mut self,
        ctx: &PeerCtx<'_>,
        link: &mut NetLink,
        (from, better): (Attempt, Attempt),
        now: Instant,
    ) {
        self.serial += 1;
        self.own = Some(OwnRequest { better, deadline: now + WITHDRAW_AFTER, frames_needed: None });
        self.update_pause(link);
        let frames_needed = link.frames_needed_before_closing();
        let flows = better.flows();
        send(ctx, ChangeMsg::Request { serial: self.serial, from, flows, frames_needed });
    }

    /// Handles the peer's message. If it is a request, this rank `accepts` it or refuses.
    pub(super) fn on_message(
        &mut self,
        ctx: &PeerCtx<'_>,
        link: &mut NetLink,
        message: ChangeMsg,
        accepts: bool,
    ) {
        match message {
            ChangeMsg::Request { serial, frames_needed, .. } => {
                let request = PeerRequest::Receiving { serial, frames_needed };
                self.peers = accepts.then_some(request);
                if !accepts {
                    send(ctx, ChangeMsg::Refused { serial });
                }
            }
            ChangeMsg::Agreed { serial, frames_needed } => {
                if let Some(own) = self.own.as_mut().filter(|_| serial == self.serial) {
                    own.frames_needed = Some(frames_needed);
                }
            }
            ChangeMsg::Refused { serial } => _ = self.own.take_if(|_| serial == self.serial),
            ChangeMsg::Withdrawn => self.peers = None,
        }
        self.update_pause(link);
    }

    /// Advances both ranks' requests. Returns the better attempt once the connections may be closed.
    pub(super) fn advance(
        &mut self,
        ctx: &PeerCtx<'_>,
        link: &mut NetLink,
        now: Instant,
    ) -> Option<Attempt> {
        let received = link.counts().received;
        if let Some(PeerRequest::Receiving { serial, frames_needed }) = self.peers
            && received >= frames_needed
        {
            self.peers = Some(PeerRequest::Agreed);
            self.update_pause(link);
            let frames_needed = link.frames_needed_before_closing();
            send(ctx, ChangeMsg::Agreed { serial, frames_needed });
        }

        let own = self.own.as_ref()?;
        if own.frames_needed.is_some_and(|needed| received >= needed) {
            return Some(own.better);
        }
        if now >= own.deadline {
            self.own = None;
            self.update_pause(link);
            send(ctx, ChangeMsg::Withdrawn);
        }
        None
    }
}

fn send(ctx: &PeerCtx<'_>, message: ChangeMsg) {
    ctx.send(NetConnectMsg::Change(message));
}
