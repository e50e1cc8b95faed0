//! A link over a `Net`.
//!
//! A small frame is one message: a header and the payload. Large ones go in trains: a header, and
//! then each payload as a message, so that the receiver can post for them all at once. The sender
//! keeps every frame until it is acknowledged, and the receiver passes on only whole frames, so the
//! link outlasts its connections: given new ones, it resumes.

mod acks;
mod format;
mod rail;
mod receive;
mod send;

mod wire;

use std::{mem, os::fd::RawFd};

use format::Ack;
pub(crate) use format::LARGEST_HEAD;
#[cfg(test)]
pub(crate) use format::LONGEST_TRAIN;

use crate::{Bytes, Commons, Counts, Fault, Lane, LinkReport, RawBuf, device};

#[cfg(any(fuzzing, test))]
pub use format::fuzz_net_message;
pub(crate) use rail::{Demands, Rail, Tried, Way, host};
pub(crate) use wire::Wires;

/// The link's own memory: an ack each way, the next header, and the window of sent headers.
const ACK_IN_AT: usize = 0;
const ACK_OUT_AT: usize = size_of::<Ack>();
const HEAD_AT: usize = 64;
const WINDOW_AT: usize = (HEAD_AT + LARGEST_HEAD).next_multiple_of(64);

/// A private link over a network.
pub struct NetLink {
    /// First, so that it is dropped before the memory that it may be using.
    wires: Option<Wires>,
    /// Why the last connections failed, until the connector asks.
    broken: Option<String>,
    /// Whether a call has waited for the link, since the connector last asked.
    is_awaited: bool,
    /// Whether the latest connections can take device memory, and whether the link needs them to.
    takes_device: bool,
    needs_device: bool,
    plugin: String,
    sender: send::Sender,
    receiver: receive::Receiver,
    acks: acks::Acks,
    memory: Bytes,
}

impl NetLink {
    /// A link that has no connections yet, and counts its frames from `origin`.
    pub(crate) fn new(lane: Lane, origin: u64) -> Result<Self, Fault> {
        // Credit holds a conversation to two of the largest small frames.
        let window = if lane == Lane::Tagged { 17 << 9 } else { 17 << 10 };
        Ok(Self {
            wires: None,
            broken: None,
            is_awaited: false,
            takes_device: false,
            needs_device: false,
            plugin: String::new(),
            sender: send::Sender::new(window, origin),
            receiver: receive::Receiver::new(origin),
            acks: acks::Acks::default(),
            memory: Bytes::leased(WINDOW_AT + window, "for a link")?,
        })
    }

    /// Some of the link's own memory.
    fn own(&self, offset: usize, len: usize) -> RawBuf {
        self.memory.all().part(offset, len)
    }

    /// Drops the connections, and with them any frame that had not wholly arrived.
    pub(crate) fn disconnect(&mut self, commons: &mut Commons) {
        self.wires = None;
        self.broken = None;
        self.acks = acks::Acks::default();
        self.sender.rewind(commons);
        self.receiver.rewind(commons);
    }

    /// Carries on over new connections, to a peer with these counts. It returns whether that is
    /// fruitless: a call waited on the last ones for a frame that had been sent, or these failed at
    /// once, as they do each time if the link's memory cannot be registered.
    pub(crate) fn resume(
        &mut self,
        commons: &mut Commons,
        plugin: &str,
        mut wires: Wires,
        peer: Counts,
    ) -> bool {
        self.plugin = plugin.into();
        self.takes_device = wires.take_device_memory() && !commons.parts.checksum;
        self.acknowledge(commons, peer.received);
        self.skip_acknowledged();
        let was_fruitless = self.receiver.resume(wires.frames(Way::In).pipelines(), peer.sent);
        self.wires = Some(wires);
        self.attempt(commons, |link, wires, _| {
            link.expect_ack(wires)?;
            link.expect_header(wires)
        });
        commons.unsettled = true;
        commons.moves += 1;
        was_fruitless || self.wires.is_none()
    }

    /// Runs `work` on the connections, if there are any. If it fails they are dropped.
    #[inline]
    fn attempt<T>(
        &mut self,
        commons: &mut Commons,
        work: impl FnOnce(&mut Self, &mut Wires, &mut Commons) -> Tried<T>,
    ) -> Option<T> {
        let mut wires = self.wires.take()?;
        match work(self, &mut wires, commons) {
            Ok(value) => {
                self.wires = Some(wires);
                Some(value)
            }
            Err(reason) => {
                drop(wires);
                self.disconnect(commons);
                self.broken = Some(reason.into());
                commons.unsettled = true;
                None
            }
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.wires.is_some()
    }

    pub(crate) fn take_broken(&mut self) -> Option<String> {
        self.broken.take()
    }

    pub(crate) fn take_awaited(&mut self) -> bool {
        mem::take(&mut self.is_awaited)
    }

    pub(crate) fn set_awaited(&mut self, is_awaited: bool) {
        self.is_awaited = is_awaited;
    }

    pub(crate) fn counts(&self) -> Counts {
        Counts { sent: self.frames_sent(), received: self.receiver.whole }
    }

    /// A number that changes whenever a frame is known to have got through, either way.
    pub(crate) fn progress(&self) -> u64 {
        self.receiver.whole.wrapping_add(self.sender.acknowledged)
    }

    /// The position of a rail that holds back something which a peer with these counts has sent.
    pub(crate) fn lagging_rail(&mut self, peer: Counts) -> Option<usize> {
        let wires = self.wires.as_mut()?;
        if self.receiver.is_ready() && self.receiver.whole < peer.sent {
            return Some(wires.frames(Way::In).awaited(Way::In));
        }
        self.sender.is_owed_by(peer.received).then(|| wires.frames(Way::Out).awaited(Way::Out))
    }

    /// Fails if device memory is to pass over connections that cannot take it.
    fn check_device(&mut self, is_device: bool) -> Result<(), Fault> {
        self.needs_device |= is_device;
        match self.needs_device && !self.takes_device {
            true => Err(device::unreachable_by(&self.plugin)),
            false => Ok(()),
        }
    }

    pub(crate) fn service(&mut self, commons: &mut Commons) -> Result<(), Fault> {
        self.check_device(false)?;
        self.attempt(commons, |link, wires, commons| {
            link.flush(wires, commons)?;
            link.send_ack(wires, commons)
        });
        self.listen(commons)?;
        self.attempt(commons, Self::read_acks);
        commons.unsettled |= self.broken.is_some();
        Ok(())
    }

    /// The descriptors on which progress would show, each with whether it is for writing. There
    /// is a `None` for each connection that has no descriptor.
    pub(crate) fn descriptors(&mut self) -> impl Iterator<Item = Option<(RawFd, bool)>> + use<> {
        let (flushed, acknowledged) = (self.sender.is_flushed(), self.is_acknowledged());
        let all = self.wires.as_mut().map(|wires| {
            [
                self.receiver.is_ready().then(|| wires.frames(Way::In).descriptor(Way::In)),
                (!flushed).then(|| wires.frames(Way::Out).descriptor(Way::Out)),
                (!acknowledged).then(|| wires.acks(Way::In).descriptor(Way::In)),
            ]
        });
        all.into_iter().flatten().flatten()
    }

    pub(crate) fn report(&self, report: &mut LinkReport) {
        report.plugin.clone_from(&self.plugin);
        report.sent.network += self.sender.bytes;
        report.sent.device += self.sender.device_bytes;
    }
}
