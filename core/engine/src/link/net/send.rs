//! The sending half of a link over a `Net`: frames are kept until they are acknowledged.

use std::{collections::VecDeque, ptr};

use oxccl_abi::{BUFFERED_BYTES, NET_QUEUE, Protocol};

use super::{ACK_IN_AT, ACK_SIZE, NetHeader, NetLink, SEPARATE, Tried, WANTS_ACK, WINDOW, Wires};
use crate::{
    frame::Header,
    link::{
        Bytes, Commons, Due, Outgoing, fitting,
        memory::{BLOCK, ByteRing},
    },
};

/// The largest payload that is copied, so that its send need not wait for an acknowledgement.
const COPIED_UP_TO: usize = 128 << 10;

/// The most messages that are kept for replay.
const MESSAGES_KEPT: usize = 64;

/// An acknowledgement is asked for when this much is kept that none was asked for. What is left
/// always has room for a buffered send, so a sender never waits for an ack that is not coming.
const UNASKED: Backlog = Backlog { window: 17 << 9, messages: 24, blocks: 4 };

#[derive(Clone, Copy, Debug, Default)]
struct Backlog {
    window: usize,
    messages: usize,
    blocks: usize,
}

struct Message {
    /// How many frames came before the one that this is part of.
    frame: u64,
    address: *mut u8,
    size: usize,
    /// Where the window ended with this frame in it.
    mark: u64,
    /// Whether it lies outside the link's own memory, and so has a registration of its own.
    is_payload: bool,
    key: u64,
    block: Option<Bytes>,
}

pub(super) struct Sender {
    frames: u64,
    acknowledged: u64,
    /// Messages that are not yet both complete and acknowledged.
    kept: VecDeque<Message>,
    /// How many of them have been posted on the present connection, and how many have completed.
    posted: usize,
    completed: usize,
    window: ByteRing<WINDOW>,
    blocks: usize,
    unasked: Backlog,
    pub(super) bytes: u64,
}

impl Sender {
    pub(super) fn new() -> Self {
        Self {
            frames: 0,
            acknowledged: 0,
            kept: VecDeque::with_capacity(MESSAGES_KEPT),
            posted: 0,
            completed: 0,
            window: ByteRing::default(),
            blocks: 0,
            unasked: Backlog::default(),
            bytes: 0,
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.completed == self.kept.len()
    }

    /// With the connection gone, everything that is kept must be sent again.
    pub(super) fn rewind(&mut self, commons: &mut Commons) {
        (self.posted, self.completed) = (0, 0);
        self.forget(commons);
    }

    /// Drops the acknowledged messages that no connection holds.
    fn forget(&mut self, commons: &mut Commons) {
        while (self.completed > 0 || self.posted == 0)
            && let Some(message) = self.kept.pop_front_if(|front| front.frame < self.acknowledged)
        {
            self.posted = self.posted.saturating_sub(1);
            self.completed = self.completed.saturating_sub(1);
            self.window.release(message.mark);
            self.blocks -= usize::from(message.block.is_some());
            commons.blocks.give_back(message.block);
        }
    }

    /// How many frames come before the `index`th kept message.
    fn frames_before(&self, index: usize) -> u64 {
        self.kept.get(index).map_or(self.frames, |message| message.frame)
    }

    /// Counts a new frame into the backlog, and says whether to ask for its acknowledgement.
    fn asks(&mut self, added: Backlog, must: bool) -> bool {
        let unasked = &mut self.unasked;
        unasked.window = (unasked.window + added.window).min(self.window.used());
        unasked.messages = unasked.messages.min(self.kept.len()) + added.messages;
        unasked.blocks = (unasked.blocks + added.blocks).min(self.blocks);
        let asks = must
            || unasked.window >= UNASKED.window
            || unasked.messages >= UNASKED.messages
            || unasked.blocks >= UNASKED.blocks;
        if asks {
            *unasked = Backlog::default();
        }
        asks
    }
}

impl NetLink {
    pub(crate) fn frames_sent(&self) -> u64 {
        self.sender.frames
    }

    pub(crate) fn is_acknowledged(&self) -> bool {
        self.sender.acknowledged == self.sender.frames
    }

    /// Takes note that the peer has received that many frames.
    pub(crate) fn acknowledge(&mut self, commons: &mut Commons, received: u64) {
        let sender = &mut self.sender;
        sender.acknowledged = received.clamp(sender.acknowledged, sender.frames);
        sender.forget(commons);
    }

    /// # Safety
    /// As for [`Link::send`](crate::link::Link::send).
    pub(in crate::link) unsafe fn send(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Option<usize> {
        self.wires.as_ref()?;
        let Outgoing { label, address, len: offered, granule, .. } = *outgoing;
        let room = if outgoing.protocol == Protocol::SIMPLE { BLOCK } else { BUFFERED_BYTES };
        let len = fitting(offered, room, granule);
        let separate = len > BUFFERED_BYTES;
        let size = size_of::<NetHeader>() + if separate { 0 } else { len };
        let before = self.sender.window.mark();
        let offset = self.reserve(size).or_else(|| {
            self.attempt(commons, Self::flush);
            self.attempt(commons, Self::read_acks);
            self.reserve(size)
        })?;

        let sender = &mut self.sender;
        let copies = separate && len <= COPIED_UP_TO && sender.blocks < 2 * UNASKED.blocks;
        let block = if copies { commons.blocks.take_if_plenty() } else { None };
        let (lent, blocks) = (separate && block.is_none(), usize::from(block.is_some()));
        sender.blocks += blocks;
        let (frame, mark) = (sender.frames, sender.window.mark());
        let added = Backlog {
            window: (mark - before) as usize,
            messages: 1 + usize::from(separate),
            blocks,
        };
        // A lent frame that a long one follows is acknowledged along with it.
        let must_ask = lent && offered - len <= COPIED_UP_TO;
        let carriage = if separate { SEPARATE } else { 0 }
            | if sender.asks(added, must_ask) { WANTS_ACK } else { 0 };
        let header = Header::new(commons.communicator, frame, label, carriage, len);

        let start = self.memory.at(offset);
        let payload = match &block {
            _ if lent => address.cast_mut(),
            Some(block) => block.at(0),
            None => start.wrapping_add(size_of::<NetHeader>()),
        };
        // SAFETY: the window's bytes were just reserved, and a block holds any frame. The caller
        // vouches for the source.
        unsafe {
            start.cast::<NetHeader>().write(NetHeader { header, received: self.receiver.whole });
            if !lent {
                ptr::copy_nonoverlapping(address, payload, len);
            }
        }
        let first =
            Message { frame, address: start, size, mark, is_payload: false, key: 0, block: None };
        let second = separate.then(|| Message {
            address: payload,
            size: len,
            is_payload: true,
            block,
            ..first
        });
        sender.kept.push_back(first);
        sender.kept.extend(second);
        sender.frames += 1;
        sender.bytes += len as u64;
        commons.moves += 1;

        // The rest of a long message is posted first, to leave in the same system call.
        if len == offered {
            self.attempt(commons, Self::flush);
        }
        if lent {
            due.taken = self.sender.frames;
        }
        if !self.sender.is_flushed() {
            due.flushed = self.sender.frames;
        }
        Some(len)
    }

    fn reserve(&mut self, size: usize) -> Option<usize> {
        (self.sender.kept.len() + 2 <= MESSAGES_KEPT).then(|| self.sender.window.reserve(size))?
    }

    pub(in crate::link) fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
        self.attempt(commons, Self::flush);
        if self.sender.frames_before(self.sender.completed) < due.flushed {
            return false;
        }
        if self.sender.frames_before(0) < due.taken {
            self.attempt(commons, Self::read_acks);
        }
        self.sender.frames_before(0) >= due.taken
    }

    /// Posts what is waiting, and collects what has completed.
    pub(super) fn flush(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        let (sender, wire) = (&mut self.sender, wires.frames_out());
        if sender.is_flushed() {
            return Ok(());
        }
        while sender.posted < sender.kept.len().min(sender.completed + NET_QUEUE) {
            let message = &mut sender.kept[sender.posted];
            // SAFETY: a kept message's memory stays valid and unchanged until it has completed:
            // it is the link's own, a block of the message's, or lent until `due` is met.
            unsafe {
                let buffer = match message.is_payload {
                    true => wire.prepare(message.address, message.size)?,
                    false => wire.own(message.address, message.size),
                };
                message.key = buffer.key;
                wire.post_send(buffer)?;
            }
            sender.posted += 1;
        }
        let completed = wire.poll_send()?.min(sender.posted - sender.completed);
        for message in sender.kept.range(sender.completed..sender.completed + completed) {
            if message.is_payload {
                wire.release(message.key)?;
            }
        }
        sender.completed += completed;
        commons.moves += completed as u64;
        sender.forget(commons);
        commons.unsettled |= !sender.is_flushed();
        Ok(())
    }

    pub(super) fn expect_ack(&mut self, wires: &mut Wires) -> Tried<()> {
        let wire = wires.acks_in();
        let buffer = wire.own(self.memory.at(ACK_IN_AT), ACK_SIZE);
        // SAFETY: these bytes of the link's own are read only after the receive completes.
        unsafe { wire.post_receive(buffer) }
    }

    pub(super) fn read_acks(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        while !self.is_acknowledged() && wires.acks_in().poll_receive()?.is_some() {
            // SAFETY: the receive has completed, and the bytes are the link's own.
            let received = unsafe { self.memory.at(ACK_IN_AT).cast::<u64>().read_unaligned() };
            self.acknowledge(commons, received);
            commons.moves += 1;
            self.expect_ack(wires)?;
        }
        Ok(())
    }
}
