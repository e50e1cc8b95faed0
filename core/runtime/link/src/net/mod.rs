//! A link over a network plugin, such as TCP or RDMA.
//!
//! Frames are sent in *batches*, as *messages*: a message is one send of the plugin. A small frame
//! is a batch of one message, with its header and payload together. Otherwise a batch is one
//! header, and then each frame's payload as a message, so that the receiver can post receives for
//! all of them at once.
//!
//! The sender keeps every frame until it is acknowledged, and the receiver delivers only whole
//! frames. So the link outlasts its connections: given new ones, it resumes where it was.

mod acks;
mod conn;
mod encrypted;
mod format;
mod rail;
mod receive;
mod send;

mod striped;

use std::{mem, os::fd::RawFd, time::Duration};

use format::Ack;
#[cfg(test)]
pub(crate) use format::MAX_BATCH;
pub(crate) use format::MAX_HEADER_MSG;

use crate::{AlignedBuf, Counts, LinkClass, LinkError, LinkReport, LinkResources, RawBuf, device};

#[cfg(any(fuzzing, test))]
pub use format::fuzz_net_message;
pub(crate) use rail::{Direction, MemoryRules, NetResult, RailConn, host_buffer};
pub(crate) use striped::ConnSet;

/// Offsets in the link's own memory: an acknowledgement in each direction, the next incoming
/// header, and the send ring, which keeps the headers and small payloads that are unacknowledged.
const ACK_IN_AT: usize = 0;
const ACK_OUT_AT: usize = size_of::<Ack>();
const HEAD_AT: usize = 64;
const SEND_RING_AT: usize = (HEAD_AT + MAX_HEADER_MSG).next_multiple_of(64);

/// Room for four messages of [`MAX_HEADER_MSG`]. A link for tagged messages has half as much, since
/// the engine's flow control lets only two such messages be outstanding.
const SEND_RING_BYTES: usize = 17 << 10;

/// A private link over a network.
pub struct NetLink {
    /// First, so that it is dropped before the memory that it may be using.
    conns: Option<ConnSet>,
    /// Why the last connections failed, until the connector asks.
    broken: Option<String>,
    /// Whether a call has waited for the link, since the connector last asked.
    is_awaited: bool,
    /// False once the connections have said that they have no timers.
    may_have_timers: bool,
    /// Whether the latest connections can take device memory, and whether the link needs them to.
    takes_device: bool,
    needs_device: bool,
    plugin: String,
    /// Whether the latest connections are encrypted, and how many of them carry frames.
    is_encrypted: bool,
    flows: usize,
    /// Why the link is not delivering, and its progress when that was found.
    stall: Option<(String, u64)>,
    sender: send::Sender,
    receiver: receive::Receiver,
    acks: acks::Acks,
    memory: AlignedBuf,
}

impl NetLink {
    /// A link that has no connections yet.
    pub(crate) fn new(class: LinkClass, resources: &LinkResources) -> Result<Self, LinkError> {
        let initial_count = resources.initial_count;
        let in_flight_bytes = resources.transports.net_options.in_flight_bytes;
        let ring_bytes =
            if class == LinkClass::Tagged { SEND_RING_BYTES / 2 } else { SEND_RING_BYTES };
        Ok(Self {
            conns: None,
            broken: None,
            is_awaited: false,
            may_have_timers: false,
            takes_device: false,
            needs_device: false,
            plugin: String::new(),
            is_encrypted: false,
            flows: 0,
            stall: None,
            sender: send::Sender::new(ring_bytes, in_flight_bytes, initial_count),
            receiver: receive::Receiver::new(initial_count),
            acks: acks::Acks::default(),
            memory: AlignedBuf::stable(SEND_RING_AT + ring_bytes, "for a link")?,
        })
    }

    /// A range of the link's own memory.
    fn own_memory(&self, offset: usize, len: usize) -> RawBuf {
        self.memory.all().part(offset, len)
    }

    /// Drops the connections, and with them any frame that had not wholly arrived.
    pub(crate) fn disconnect(&mut self, resources: &mut LinkResources) {
        self.conns = None;
        self.broken = None;
        self.acks = acks::Acks::default();
        self.sender.rewind(resources);
        self.receiver.rewind(resources);
    }

    /// Resumes on new connections, to a peer with these counts.
    ///
    /// Returns whether the link looks stalled: a call waited on the last connections for a frame
    /// that had been sent, or the new ones failed at once, as they do each time if the link's
    /// memory cannot be registered.
    pub(crate) fn resume(
        &mut self,
        resources: &mut LinkResources,
        plugin: &str,
        mut conns: ConnSet,
        peer: Counts,
    ) -> bool {
        self.plugin = plugin.into();
        self.is_encrypted = conns.is_encrypted();
        self.flows = conns.flows();
        self.may_have_timers = true;
        self.takes_device = conns.takes_device_memory() && !resources.transports.checksum;
        self.acknowledge(resources, peer.received);
        self.skip_acknowledged();
        let was_stalled =
            self.receiver.resume(conns.frames(Direction::In).posts_ahead(), peer.sent);
        self.conns = Some(conns);
        self.with_conns(resources, |link, conns, _| {
            link.expect_ack(conns)?;
            link.expect_header(conns)
        });
        resources.needs_service = true;
        resources.progress_count += 1;
        was_stalled || self.conns.is_none()
    }

    /// Runs `work` on the connections, if there are any. An error drops them.
    #[inline]
    fn with_conns<T>(
        &mut self,
        resources: &mut LinkResources,
        work: impl FnOnce(&mut Self, &mut ConnSet, &mut LinkResources) -> NetResult<T>,
    ) -> Option<T> {
        let mut conns = self.conns.take()?;
        match work(self, &mut conns, resources) {
            Ok(value) => {
                self.conns = Some(conns);
                Some(value)
            }
            Err(reason) => {
                drop(conns);
                self.disconnect(resources);
                self.broken = Some(reason.into());
                resources.needs_service = true;
                None
            }
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.conns.is_some()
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
        Counts { sent: self.frames_sent(), received: self.receiver.received }
    }

    /// A number that changes whenever a frame is known to have got through, either way.
    pub(crate) fn progress(&self) -> u64 {
        self.receiver.received.wrapping_add(self.sender.acknowledged)
    }

    /// A number that changes whenever part of a frame arrives, if the network can tell.
    pub(crate) fn bytes_received(&mut self) -> u64 {
        self.conns.as_mut().map_or(0, |conns| conns.frames(Direction::In).bytes_received())
    }

    /// How many bytes the link has sent in large batches.
    pub(crate) fn bulk_bytes(&self) -> u64 {
        self.sender.bulk_bytes
    }

    /// Records why the link is not delivering. That holds until a frame gets through.
    pub(crate) fn set_stall(&mut self, why: Option<String>) {
        self.stall = why.map(|why| (why, self.progress()));
    }

    pub(crate) fn stall(&self) -> Option<String> {
        self.stall.as_ref().filter(|stall| stall.1 == self.progress()).map(|stall| stall.0.clone())
    }

    /// The position of a rail that has not delivered something that a peer with these counts has
    /// sent.
    pub(crate) fn lagging_rail(&mut self, peer: Counts) -> Option<usize> {
        let conns = self.conns.as_mut()?;
        if self.receiver.awaits_network() && self.receiver.received < peer.sent {
            return Some(conns.frames(Direction::In).awaited(Direction::In));
        }
        self.sender
            .awaits_ack_of(peer.received)
            .then(|| conns.frames(Direction::Out).awaited(Direction::Out))
    }

    /// Fails if device memory is to pass over connections that cannot take it.
    fn check_device(&mut self, is_device: bool) -> Result<(), LinkError> {
        self.needs_device |= is_device;
        match self.needs_device && !self.takes_device {
            true => Err(device::unreachable_by(&self.plugin)),
            false => Ok(()),
        }
    }

    pub(crate) fn service(&mut self, resources: &mut LinkResources) -> Result<(), LinkError> {
        self.check_device(false)?;
        self.with_conns(resources, Self::flush);
        self.with_acks(resources, Self::send_ack);
        self.poll_header(resources)?;
        self.with_acks(resources, Self::read_acks);
        resources.needs_service |= self.broken.is_some();
        Ok(())
    }

    /// Runs the connections' timers, and returns the time until the next, if they have any.
    pub(crate) fn run_timers(&mut self, resources: &mut LinkResources) -> Option<Duration> {
        if !self.may_have_timers {
            return None;
        }
        let mut next = None;
        self.with_acks(resources, |_, conns, _| conns.run_ack_timers(&mut next));
        self.with_conns(resources, |_, conns, _| conns.run_frame_timers(&mut next));
        self.may_have_timers = next.is_some();
        next
    }

    /// Whether the oldest send that has not completed is of frames that a peer with these counts
    /// has received.
    pub(crate) fn has_stuck_send(&self, peer: Counts) -> bool {
        self.conns.is_some() && self.sender.is_sending_only_up_to(peer.received)
    }

    /// The descriptors on which progress would show, each with whether it is for writing. There
    /// is a `None` for each connection that has no descriptor.
    pub(crate) fn descriptors(&mut self) -> impl Iterator<Item = Option<(RawFd, bool)>> + use<> {
        let flushed = self.sender.is_flushed();
        let reads_acks = !self.is_acknowledged() && !self.acks.has_failed;
        let all = self.conns.as_mut().map(|conns| {
            [
                self.receiver
                    .awaits_network()
                    .then(|| conns.frames(Direction::In).descriptor(Direction::In)),
                (!flushed).then(|| conns.frames(Direction::Out).descriptor(Direction::Out)),
                reads_acks.then(|| conns.acks(Direction::In).descriptor(Direction::In)),
            ]
        });
        all.into_iter().flatten().flatten()
    }

    pub(crate) fn report(&self, report: &mut LinkReport) {
        report.plugin.clone_from(&self.plugin);
        report.is_encrypted = self.is_encrypted;
        report.connections = report.connections.max(self.flows);
        report.stall = report.stall.take().or_else(|| self.stall());
        report.sent.network += self.sender.bytes;
        report.sent.device += self.sender.device_bytes;
    }
}
