//! The sending half of a link over a `Net`: trains are kept until they are acknowledged.

use std::collections::VecDeque;

use oxccl_abi::{BUFFERED_BYTES, MemoryKind, NetBuffer, Protocol};

use super::{
    NetLink, Tried, WINDOW_AT, Way, Wires,
    format::{LARGEST_HEAD, LONGEST_TRAIN, NetHeader, SEPARATE, WANTS_ACK},
    host,
    rail::POSTED,
};
use crate::{
    Bytes, Commons, Due, Fault, Flow, Outgoing, RawBuf,
    frame::{Header, LARGEST_COPIED, fitting},
    memory::{BLOCK, ByteRing},
};

/// The most trains, and the most blocks, that are kept for replay. An acknowledgement is asked for
/// at half of either, or of the window, and whenever what none was asked for would leave no room
/// for a buffered send. So a sender never waits for an acknowledgement that is not coming.
const TRAINS_KEPT: usize = 32;
const BLOCKS_KEPT: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
struct Backlog {
    window: usize,
    trains: usize,
    blocks: usize,
}

struct Train {
    /// How many frames came before it.
    first: u64,
    /// Where the window ended with its header in it.
    mark: u64,
    /// Where its header is in the link's own memory, and the size of that message.
    head_at: u16,
    head_size: u16,
    /// The separate payloads, and the bytes of each but the last.
    payloads: RawBuf,
    frame_len: u32,
    is_on_device: bool,
    /// Whether they are in the oldest block that no earlier train has.
    is_copied: bool,
}

impl Train {
    fn payloads(&self) -> usize {
        self.payloads.size().div_ceil(self.frame_len.max(1) as usize)
    }

    /// How many frames come before the next train.
    fn end(&self) -> u64 {
        self.first + self.payloads().max(1) as u64
    }

    fn payload(&self, index: usize) -> NetBuffer {
        let (len, start) = (self.frame_len as usize, index * self.frame_len as usize);
        let kind = if self.is_on_device { MemoryKind::DEVICE } else { MemoryKind::HOST };
        let rest = self.payloads.skip(start);
        NetBuffer { kind, ..host(rest.first(len.min(rest.size()))) }
    }
}

/// One of the kept messages: a train, and its header or else a payload counted from 1.
#[derive(Clone, Copy, Default)]
struct Place {
    train: usize,
    message: usize,
}

impl Place {
    fn advance(&mut self, kept: &VecDeque<Train>) {
        *self = match self.message < kept[self.train].payloads() {
            true => Self { message: self.message + 1, ..*self },
            false => Self { train: self.train + 1, message: 0 },
        };
    }
}

pub(super) struct Sender {
    frames: u64,
    pub(super) acknowledged: u64,
    /// The frames up to the last for which an acknowledgement was asked.
    asked: u64,
    /// Trains that are not yet both complete and acknowledged, and the blocks that they have.
    kept: VecDeque<Train>,
    blocks: VecDeque<Bytes>,
    /// On the present connections: the next message to post, the next to complete, and how many lie
    /// between.
    posted: Place,
    completed: Place,
    outstanding: usize,
    window: ByteRing,
    unasked: Backlog,
    pub(super) bytes: u64,
    pub(super) device_bytes: u64,
}

impl Sender {
    pub(super) fn new(window: usize, origin: u64) -> Self {
        Self {
            frames: origin,
            acknowledged: origin,
            asked: origin,
            kept: VecDeque::with_capacity(TRAINS_KEPT),
            blocks: VecDeque::with_capacity(BLOCKS_KEPT),
            posted: Place::default(),
            completed: Place::default(),
            outstanding: 0,
            window: ByteRing::new(window, origin),
            unasked: Backlog::default(),
            bytes: 0,
            device_bytes: 0,
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.completed.train == self.kept.len()
    }

    /// Whether it waits to hear of frames that a peer says it has `received`.
    pub(super) fn is_owed_by(&self, received: u64) -> bool {
        self.frames_before(0) < self.asked && self.asked <= received
    }

    /// With the connection gone, everything that is kept must be sent again.
    pub(super) fn rewind(&mut self, commons: &mut Commons) {
        (self.posted, self.completed, self.outstanding) = Default::default();
        self.forget(commons);
    }

    /// Drops the acknowledged trains that no connection holds.
    fn forget(&mut self, commons: &mut Commons) {
        while (self.completed.train > 0 || self.posted.train + self.posted.message == 0)
            && let Some(train) = self.kept.pop_front_if(|front| front.end() <= self.acknowledged)
        {
            self.posted.train = self.posted.train.saturating_sub(1);
            self.completed.train = self.completed.train.saturating_sub(1);
            self.window.release(train.mark);
            commons.blocks.give_back(self.blocks.pop_front_if(|_| train.is_copied));
        }
    }

    /// How many frames come before the `index`th kept train.
    fn frames_before(&self, index: usize) -> u64 {
        self.kept.get(index).map_or(self.frames, |train| train.first)
    }

    /// The place in the window for a header's message, and the bytes that it takes up there.
    fn reserve(&mut self, size: usize) -> Option<(usize, usize)> {
        self.window.restart_if_empty();
        let before = self.window.used();
        let offset = (self.kept.len() < TRAINS_KEPT).then(|| self.window.reserve(size))??;
        Some((WINDOW_AT + offset, self.window.used() - before))
    }

    /// Counts a new train into the backlog, and says whether to ask for its acknowledgement.
    fn asks(&mut self, added: Backlog, must: bool) -> bool {
        let unasked = &mut self.unasked;
        unasked.window = (unasked.window + added.window).min(self.window.used());
        unasked.trains = unasked.trains.min(self.kept.len()) + added.trains;
        unasked.blocks = (unasked.blocks + added.blocks).min(self.blocks.len());
        let asks = must
            || 2 * unasked.window >= self.window.capacity()
            || !self.window.would_fit(LARGEST_HEAD, unasked.window)
            || 2 * unasked.trains >= TRAINS_KEPT
            || 2 * unasked.blocks >= BLOCKS_KEPT;
        if asks {
            *unasked = Backlog::default();
        }
        asks
    }
}

/// How many of the bytes the next train takes. It never leaves so few of a large message that they
/// would go inside a header, where a receiver could not have them put on a device.
fn train_len(outgoing: &Outgoing, checksum: bool) -> usize {
    let (offered, granule) = (outgoing.bytes.size(), outgoing.granule);
    if outgoing.protocol != Protocol::SIMPLE {
        return fitting(offered, BUFFERED_BYTES, granule);
    }
    // A header has room for the checksum of one frame.
    let room = if checksum { BLOCK } else { LONGEST_TRAIN };
    let is_just_over = offered > room && offered < room + LARGEST_COPIED;
    fitting(offered, if is_just_over { room / 2 } else { room }, granule)
}

impl NetLink {
    pub(crate) fn frames_sent(&self) -> u64 {
        self.sender.frames
    }

    /// How many frames the peer is known to have received.
    pub(crate) fn acknowledged(&self) -> u64 {
        self.sender.acknowledged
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

    /// With nothing posted, has the oldest train start at the first frame that the peer lacks.
    pub(super) fn skip_acknowledged(&mut self) {
        let Some(train) = self.sender.kept.front_mut() else { return };
        let skipped = (self.sender.acknowledged - train.first) as u32 * train.frame_len;
        if skipped > 0 {
            train.first = self.sender.acknowledged;
            train.payloads = train.payloads.skip(skipped as usize);
            let (place, len) =
                (self.memory.all().skip(train.head_at.into()), train.payloads.size() as u32);
            // SAFETY: the header is in the link's own memory, which no connection is using.
            unsafe {
                let mut head: NetHeader = place.read();
                head.header.number = Header::number_after(train.first);
                head.header.len = len.min(train.frame_len);
                head.following = len - head.header.len;
                place.write(head);
            }
        }
    }

    /// # Safety
    /// As for [`Link::send`](crate::Link::send).
    pub(crate) unsafe fn send(
        &mut self,
        commons: &mut Commons,
        outgoing: &Outgoing,
        due: &mut Due,
    ) -> Result<Option<usize>, Fault> {
        if self.wires.is_none() {
            return Ok(None);
        }
        let Outgoing { label, granule, .. } = *outgoing;
        let len = train_len(outgoing, commons.parts.checksum);
        let (offered, source) = (outgoing.bytes.size(), outgoing.bytes.first(len));
        let is_on_device = len > 0 && commons.devices.kind_at(source) != MemoryKind::HOST;
        self.check_device(is_on_device)?;
        let separate = len > BUFFERED_BYTES || is_on_device;
        let size = size_of::<NetHeader>() + if separate { 0 } else { len };
        debug_assert!(!matches!(outgoing.flow, Flow::Copied { .. }) || len <= LARGEST_COPIED);
        let needs_block = separate && matches!(outgoing.flow, Flow::Copied { .. });
        let reserve = |sender: &mut Sender| {
            (!needs_block || sender.blocks.len() < BLOCKS_KEPT).then(|| sender.reserve(size))?
        };
        let Some((head_at, window)) = reserve(&mut self.sender).or_else(|| {
            self.is_awaited = true;
            self.attempt(commons, Self::flush);
            self.attempt(commons, Self::read_acks);
            reserve(&mut self.sender)
        }) else {
            return Ok(None);
        };

        let (message, sender) = (self.own(head_at, size), &mut self.sender);
        let copies = separate && !is_on_device && len <= LARGEST_COPIED;
        let wants_block = copies && sender.blocks.len() < BLOCKS_KEPT;
        let is_scarce = !commons.blocks.has_plenty();
        let block = (needs_block || wants_block && !is_scarce).then(|| commons.blocks.take());
        let block = block.transpose()?;
        let (is_copied, lent) = (block.is_some(), separate && block.is_none());
        let payload = match &block {
            _ if lent => source,
            Some(block) => block.all().first(len),
            None => message.skip(size_of::<NetHeader>()),
        };
        sender.blocks.extend(block);
        // A lent train that a long one follows is acknowledged along with it. A block that is taken
        // while blocks are scarce must come back soon.
        let must_ask = lent && offered - len <= LARGEST_COPIED || is_copied && is_scarce;
        let asks = sender.asks(Backlog { window, trains: 1, blocks: is_copied.into() }, must_ask);
        let carriage = if separate { SEPARATE } else { 0 } | if asks { WANTS_ACK } else { 0 };
        let frame_len = fitting(len, BLOCK, granule);
        let mut head = NetHeader {
            header: Header::new(commons.communicator, sender.frames, label, carriage, frame_len),
            received: self.receiver.whole,
            following: (len - frame_len) as u32,
            checksum: 0,
        };
        // SAFETY: the window's bytes were just reserved, and a block is the link's own. The caller
        // vouches for the source, which is read only if it is not on a device.
        unsafe {
            if commons.parts.checksum {
                head.checksum = head.checksum_with(source.as_slice());
            }
            message.write(head);
            if !lent {
                payload.copy_from(source);
            }
        }
        let train = Train {
            first: sender.frames,
            mark: sender.window.mark(),
            head_at: head_at as u16,
            head_size: size as u16,
            payloads: if separate { payload } else { RawBuf::EMPTY },
            frame_len: frame_len as u32,
            is_on_device,
            is_copied,
        };
        sender.frames = train.end();
        sender.kept.push_back(train);
        sender.bytes += len as u64;
        sender.device_bytes += if is_on_device { len as u64 } else { 0 };
        if asks {
            sender.asked = sender.frames;
        }
        commons.moves += 1;

        // The rest of a long message is posted first, to leave in the same system call.
        if len == offered && outgoing.flow != (Flow::Copied { more_follows: true }) {
            self.attempt(commons, Self::flush);
        }
        if lent {
            due.taken = self.sender.frames;
        }
        if !self.sender.is_flushed() {
            due.flushed = self.sender.frames;
        }
        Ok(Some(len))
    }

    pub(crate) fn has_met(&mut self, commons: &mut Commons, due: Due) -> bool {
        self.attempt(commons, Self::flush);
        let is_flushed = self.sender.frames_before(self.sender.completed.train) >= due.flushed;
        if is_flushed && self.sender.frames_before(0) < due.taken {
            self.attempt(commons, Self::read_acks);
        }
        let is_met = is_flushed && self.sender.frames_before(0) >= due.taken;
        self.is_awaited |= !is_met;
        is_met
    }

    /// Posts what is waiting, and collects what has completed.
    pub(super) fn flush(&mut self, wires: &mut Wires, commons: &mut Commons) -> Tried<()> {
        let (sender, wire) = (&mut self.sender, wires.frames(Way::Out));
        if sender.is_flushed() {
            return Ok(());
        }
        while sender.outstanding < POSTED
            && let Some(train) = sender.kept.get(sender.posted.train)
        {
            let buffer = match sender.posted.message.checked_sub(1) {
                Some(index) => train.payload(index),
                None => host(self.memory.all().part(train.head_at.into(), train.head_size.into())),
            };
            // SAFETY: a kept train's memory stays valid and unchanged until it has completed: it is
            // the link's own, a block of the sender's, or lent until `due` is met.
            unsafe { wire.post(buffer, Way::Out) }?;
            sender.posted.advance(&sender.kept);
            sender.outstanding += 1;
        }
        for _ in 0..wire.poll_send()?.min(sender.outstanding) {
            sender.completed.advance(&sender.kept);
            sender.outstanding -= 1;
            commons.moves += 1;
        }
        sender.forget(commons);
        commons.unsettled |= !sender.is_flushed();
        Ok(())
    }
}
