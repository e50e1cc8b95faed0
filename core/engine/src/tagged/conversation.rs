//! The tagged messages between this rank and one other.
//!
//! A small message goes at once if the receiver has granted room to keep it. Any other is offered,
//! and its body follows once a receive accepts it. So every frame can be consumed as it arrives,
//! and a message that is not wanted yet never blocks one that is.

use std::collections::VecDeque;

use oxccl_abi::{BUFFERED_BYTES, DataType, Protocol};

use super::{Outcomes, TAG_BITS, Transfer};
use crate::{
    frame::Label,
    link::{Commons, Due, Fault, Head, Link, Links, Outgoing},
    watch::Stall,
};

/// A whole small message. The sequence is its number, and the signature its envelope's.
const EAGER: u8 = 1;
/// As `EAGER`, with the message's size in place of the message.
const OFFER: u8 = 2;
/// A receive wants the offered message with this number.
const ACCEPT: u8 = 3;
/// As `ACCEPT`, from a receive that does not fit; it gives its envelope as an offer does.
const REJECT: u8 = 4;
/// Some of an accepted message.
const BODY: u8 = 5;
/// The sequence is the room that the receiver has freed in all.
const CREDIT: u8 = 6;

/// The room that a small message takes beyond its bytes.
const OVERHEAD: usize = 64;
/// The room for small messages that no receive has asked for yet.
const ROOM: u64 = 2 * (BUFFERED_BYTES + OVERHEAD) as u64;

/// The most frames, or pieces of one, that a poll takes in, so that it stays short.
const FRAMES_A_POLL: usize = 8;

/// What a send and its receive must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The tag, then 8 bits of type, then the low 16 bits of the element's size.
    signature: u64,
    pub(crate) bytes: usize,
}

impl Envelope {
    fn of(transfer: &Transfer) -> Self {
        let element =
            u64::from(transfer.data_type.code()) << 16 | transfer.element_size as u64 & 0xffff;
        Self { signature: transfer.tag << (64 - TAG_BITS) | element, bytes: transfer.bytes }
    }

    pub(crate) fn tag(&self) -> u64 {
        self.signature >> (64 - TAG_BITS)
    }

    pub(crate) fn element(&self) -> (DataType, u64) {
        (DataType::from_code((self.signature >> 16) as u8), self.signature & 0xffff)
    }
}

/// A send and a receive that have one tag and differ otherwise. No data passes between them.
#[derive(Debug)]
pub(crate) struct Clash {
    pub(crate) peer: usize,
    /// Whether this rank is the sender.
    pub(crate) sends: bool,
    pub(crate) sent: Envelope,
    pub(crate) expected: Envelope,
}

/// A transfer of this rank's.
#[derive(Clone, Copy)]
struct Pending {
    slot: usize,
    envelope: Envelope,
    address: *mut u8,
    /// The message's number, once it has one.
    number: u64,
    moved: usize,
    due: Due,
}

/// A message that came before its receive.
struct Early {
    envelope: Envelope,
    number: u64,
    /// Whether its bytes are in the stash.
    stashed: bool,
}

#[derive(Default)]
pub(crate) struct Conversation {
    pub(crate) link: usize,
    pub(crate) peer: usize,
    pub(crate) stall: Stall,
    /// Counts its frames, to tell its own progress from the engine's.
    pub(crate) moves: u64,

    /// The slots of the transfers that a caller is waiting for. Only those have a deadline.
    pub(crate) awaited: Vec<usize>,

    unsent: VecDeque<Pending>,
    offered: VecDeque<Pending>,
    streaming: VecDeque<Pending>,
    /// Sends whose last frame is out, and whose buffers are not yet free.
    settling: VecDeque<Pending>,
    announced: u64,
    room_used: u64,
    room_returned: u64,

    unmatched: VecDeque<Pending>,
    accepted: VecDeque<Pending>,
    early: VecDeque<Early>,
    stash: Vec<u8>,
    replies: VecDeque<(u8, u64, Envelope)>,
    room_freed: u64,
    room_reported: u64,
}

// SAFETY: the pointers are transfers', which their submitters lent to whichever thread polls.
unsafe impl Send for Conversation {}

/// Sends a frame of a few bytes, whole or not at all.
fn send_small(
    link: &mut Link,
    commons: &mut Commons,
    label: Label,
    bytes: &[u8],
    due: &mut Due,
) -> Result<bool, Fault> {
    let outgoing = Outgoing {
        label,
        address: bytes.as_ptr(),
        len: bytes.len(),
        protocol: Protocol::SIMPLE,
        granule: 1,
        whole: bytes.len(),
        is_one_way: true,
        is_result: false,
    };
    // SAFETY: a link copies a payload this small before it returns.
    Ok(unsafe { link.send(commons, &outgoing, due) }?.is_some())
}

fn nonsense() -> Fault {
    Fault::new("a tagged frame came out of turn")
}

impl Conversation {
    pub(super) fn new(link: usize, peer: usize) -> Self {
        // Room enough that, as a rule, timing does not decide whether a call allocates.
        fn queue<T>() -> VecDeque<T> {
            VecDeque::with_capacity(4)
        }
        Self {
            link,
            peer,
            awaited: Vec::with_capacity(4),
            offered: queue(),
            streaming: queue(),
            settling: queue(),
            unmatched: queue(),
            accepted: queue(),
            early: queue(),
            replies: queue(),
            stash: Vec::with_capacity(ROOM as usize),
            ..Self::default()
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.awaits_frames() || !self.replies.is_empty() || self.oldest().is_some()
    }

    fn awaits_frames(&self) -> bool {
        !(self.unmatched.is_empty() && self.accepted.is_empty() && self.offered.is_empty())
    }

    /// The tag of a transfer that is waiting, and whether it is a send.
    pub(crate) fn oldest(&self) -> Option<(u64, bool)> {
        let receive = self.accepted.front().or(self.unmatched.front()).map(|p| (p, false));
        let sends = [&self.settling, &self.streaming, &self.offered, &self.unsent];
        let send = || sends.into_iter().find_map(VecDeque::front).map(|p| (p, true));
        receive.or_else(send).map(|(pending, sends)| (pending.envelope.tag(), sends))
    }

    pub(super) fn submit(&mut self, slot: usize, transfer: &Transfer, outcomes: &mut Outcomes) {
        let (envelope, address) = (Envelope::of(transfer), transfer.address);
        let pending = Pending { slot, envelope, address, number: 0, moved: 0, due: Due::default() };
        if self.oldest().is_none() {
            self.stall = Stall::default();
        }
        if transfer.sends {
            return self.unsent.push_back(pending);
        }
        let Some(position) = self.early.iter().position(|e| e.envelope.tag() == envelope.tag())
        else {
            return self.unmatched.push_back(pending);
        };
        let stashed = |early: &Early| if early.stashed { early.envelope.bytes } else { 0 };
        let start: usize = self.early.range(..position).map(stashed).sum();
        let Some(early) = self.early.remove(position) else { return };
        let range = start..start + stashed(&early);
        let bytes = early.stashed.then(|| self.stash[range.clone()].as_ptr());
        self.pair(pending, early.envelope, early.number, bytes, outcomes);
        self.stash.drain(range);
    }

    /// Gives a receive the message that has its tag: the `bytes` of a small one, or an offer.
    fn pair(
        &mut self,
        receive: Pending,
        sent: Envelope,
        number: u64,
        bytes: Option<*const u8>,
        outcomes: &mut Outcomes,
    ) {
        let expected = receive.envelope;
        match bytes {
            Some(_) => self.room_freed += (sent.bytes + OVERHEAD) as u64,
            None => self.replies.push_back((
                if sent == expected { ACCEPT } else { REJECT },
                number,
                expected,
            )),
        }
        outcomes.slots[receive.slot] = match bytes {
            _ if sent != expected => {
                Some(Err(Box::new(Clash { peer: self.peer, sends: false, sent, expected })))
            }
            Some(bytes) => {
                // SAFETY: the message and the receive's buffer are both `sent.bytes` long.
                unsafe { std::ptr::copy_nonoverlapping(bytes, receive.address, sent.bytes) };
                Some(Ok(()))
            }
            None => return self.accepted.push_back(Pending { number, ..receive }),
        };
    }

    pub(super) fn poll(&mut self, links: &mut Links, outcomes: &mut Outcomes) -> Result<(), Fault> {
        links.replenish_pool();
        let (link, commons) = links.get(self.link);
        let before = commons.moves;
        self.announce(link, commons, outcomes)?;
        // A send that finds no room may be waiting for a peer that is itself stuck sending.
        for _ in 0..FRAMES_A_POLL {
            let is_sending = !self.unsent.is_empty() || !self.streaming.is_empty();
            if !((is_sending || self.awaits_frames()) && self.receive(link, commons, outcomes)?) {
                break;
            }
        }
        self.reply(link, commons)?;
        self.stream(link, commons)?;
        self.settling.retain(|send| {
            let met = link.has_met(commons, send.due);
            outcomes.slots[send.slot] = met.then_some(Ok(()));
            !met
        });
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        self.moves += commons.moves - before;
        Ok(())
    }

    /// Takes in every frame that has come, wanted or not.
    pub(super) fn drain(
        &mut self,
        links: &mut Links,
        outcomes: &mut Outcomes,
    ) -> Result<(), Fault> {
        let (link, commons) = links.get(self.link);
        while self.receive(link, commons, outcomes)? {}
        self.awaited.retain(|&slot| outcomes.slots[slot].is_none());
        Ok(())
    }

    /// Sends or offers new messages, in order.
    fn announce(
        &mut self,
        link: &mut Link,
        commons: &mut Commons,
        outcomes: &mut Outcomes,
    ) -> Result<(), Fault> {
        while let Some(&(mut send)) = self.unsent.front() {
            let Envelope { signature, bytes } = send.envelope;
            let needed = self.room_used + (bytes + OVERHEAD) as u64;
            let is_small = bytes <= BUFFERED_BYTES;
            while is_small
                && needed > self.room_returned + ROOM
                && self.receive(link, commons, outcomes)?
            {}
            let eager = is_small && needed <= self.room_returned + ROOM;
            let size = bytes.to_ne_bytes();
            let payload = if eager {
                // SAFETY: a send's buffer is valid until it ends.
                unsafe { std::slice::from_raw_parts(send.address, bytes) }
            } else {
                &size
            };
            send.number = self.announced;
            let label = Label {
                purpose: if eager { EAGER } else { OFFER },
                sequence: send.number,
                signature,
            };
            if !send_small(link, commons, label, payload, &mut send.due)? {
                break;
            }
            self.unsent.pop_front();
            self.announced += 1;
            if eager {
                self.room_used = needed;
                self.settling.push_back(send);
            } else {
                self.offered.push_back(send);
            }
        }
        Ok(())
    }

    fn reply(&mut self, link: &mut Link, commons: &mut Commons) -> Result<(), Fault> {
        let due = &mut Due::default();
        while let Some(&(purpose, sequence, Envelope { signature, bytes })) = self.replies.front()
            && send_small(
                link,
                commons,
                Label { purpose, sequence, signature },
                &bytes.to_ne_bytes(),
                due,
            )?
        {
            self.replies.pop_front();
        }
        let credit = Label { purpose: CREDIT, sequence: self.room_freed, signature: 0 };
        if self.room_freed - self.room_reported >= ROOM / 2
            && send_small(link, commons, credit, &[], due)?
        {
            self.room_reported = self.room_freed;
        }
        Ok(())
    }

    /// Sends the bodies of accepted messages, in the order that they were accepted.
    fn stream(&mut self, link: &mut Link, commons: &mut Commons) -> Result<(), Fault> {
        while let Some(send) = self.streaming.front_mut() {
            let outgoing = Outgoing {
                label: Label {
                    purpose: BODY,
                    sequence: send.number,
                    signature: send.envelope.signature,
                },
                address: send.address.wrapping_add(send.moved),
                len: send.envelope.bytes - send.moved,
                protocol: Protocol::SIMPLE,
                granule: 1,
                whole: send.envelope.bytes,
                is_one_way: true,
                is_result: false,
            };
            // SAFETY: a send's buffer is valid until it ends, which waits for `due`.
            let Some(sent) = unsafe { link.send(commons, &outgoing, &mut send.due) }? else {
                break;
            };
            send.moved += sent;
            self.settling
                .extend(self.streaming.pop_front_if(|send| send.moved == send.envelope.bytes));
        }
        Ok(())
    }

    /// Takes in the next frame, or some of it. False if there is nothing to take.
    fn receive(
        &mut self,
        link: &mut Link,
        commons: &mut Commons,
        outcomes: &mut Outcomes,
    ) -> Result<bool, Fault> {
        let Some(Head { label, len }) = link.peek(commons)? else { return Ok(false) };
        if label.purpose == BODY {
            let fits =
                |r: &&mut Pending| r.number == label.sequence && len <= r.envelope.bytes - r.moved;
            let receive = self.accepted.front_mut().filter(fits).ok_or_else(nonsense)?;
            // SAFETY: the frame fits in the rest of the buffer, which is valid until it is full.
            let Some(read) =
                unsafe { link.read(commons, receive.address.wrapping_add(receive.moved)) }?
            else {
                return Ok(false);
            };
            receive.moved += read;
            if let Some(receive) = self.accepted.pop_front_if(|r| r.moved == r.envelope.bytes) {
                outcomes.slots[receive.slot] = Some(Ok(()));
            }
            return Ok(true);
        }

        let whole = link.view(commons, 1)?.filter(|view| view.1 == len && len <= BUFFERED_BYTES);
        // SAFETY: the link says that these bytes are there until they are consumed.
        let payload = unsafe { std::slice::from_raw_parts(whole.ok_or_else(nonsense)?.0, len) };
        let stated = || payload.try_into().map(usize::from_ne_bytes).map_err(|_| nonsense());
        let envelope = |bytes| Envelope { signature: label.signature, bytes };
        match label.purpose {
            EAGER => self.arrive(envelope(len), label.sequence, Some(payload), outcomes),
            OFFER => self.arrive(envelope(stated()?), label.sequence, None, outcomes),
            ACCEPT | REJECT => {
                let position = self.offered.iter().position(|send| send.number == label.sequence);
                let send = position.and_then(|p| self.offered.remove(p)).ok_or_else(nonsense)?;
                if label.purpose == ACCEPT {
                    self.streaming.push_back(send);
                } else {
                    let clash = Clash {
                        peer: self.peer,
                        sends: true,
                        sent: send.envelope,
                        expected: envelope(stated()?),
                    };
                    outcomes.slots[send.slot] = Some(Err(Box::new(clash)));
                }
            }
            CREDIT => self.room_returned = label.sequence,
            _ => return Err(nonsense()),
        }
        link.consume(commons, len)?;
        Ok(true)
    }

    fn arrive(
        &mut self,
        envelope: Envelope,
        number: u64,
        bytes: Option<&[u8]>,
        outcomes: &mut Outcomes,
    ) {
        let position = self.unmatched.iter().position(|r| r.envelope.tag() == envelope.tag());
        if let Some(receive) = position.and_then(|position| self.unmatched.remove(position)) {
            self.pair(receive, envelope, number, bytes.map(<[u8]>::as_ptr), outcomes);
        } else {
            self.stash.extend_from_slice(bytes.unwrap_or_default());
            self.early.push_back(Early { envelope, number, stashed: bytes.is_some() });
        }
    }
}
