//! Several connections that act as one connection. Each counts as a rail here, though on an IP
//! network several may share an adapter.
//!
//! A large message is cut into stripes, which go round the rails, starting where the last large
//! message ended. Both ends can compute that from the sizes alone, so nothing about it is sent. Any
//! smaller message goes whole on the first rail.

use std::{collections::VecDeque, ops::Range, os::fd::RawFd, time::Duration};

use oxccl_abi::NetBuffer;
use oxccl_noise::Session;

use super::{
    conn::Conn,
    encrypted::EncryptedConn,
    format::Ack,
    rail::{Direction, MAX_POSTED, NetResult, RailConn},
};
use crate::{LinkError, RawBuf, memory::BLOCK};

/// The smallest stripe.
const MIN_STRIPE: usize = 64 << 10;

/// The smallest message that goes round the rails. Headers are smaller, and stay on the first rail.
const MIN_ROTATED: usize = 16 << 10;

/// The rails that a message takes.
#[derive(Clone, Copy)]
struct Stripes {
    start: u8,
    count: u8,
}

impl Stripes {
    /// The rails of the next message in one direction. It advances `next_rail`.
    fn next(next_rail: &mut usize, size: usize, rails: usize) -> Self {
        if size < MIN_ROTATED {
            return Self { start: 0, count: 1 };
        }
        let start = *next_rail;
        let count = (size / MIN_STRIPE).clamp(1, rails);
        *next_rail = (start + count) % rails;
        Self { start: start as u8, count: count as u8 }
    }

    fn rails(self, of: usize) -> impl Iterator<Item = usize> {
        (self.start..self.start + self.count).map(move |rail| usize::from(rail) % of)
    }

    fn stripes(self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let count = usize::from(self.count);
        (0..count).map(move |index| size * index / count..size * (index + 1) / count)
    }
}

/// The messages that are outstanding in one direction, when there are several rails.
struct InFlight {
    /// The rail of the next stripe.
    next_rail: usize,
    /// Oldest first.
    messages: VecDeque<Stripes>,
    /// For each rail: how many stripes are outstanding, and the sizes of those that have completed
    /// before the rest of their messages.
    stripes: Vec<(usize, VecDeque<usize>)>,
}

impl InFlight {
    fn new(rails: usize) -> Self {
        let stripes = (0..rails).map(|_| (0, VecDeque::with_capacity(MAX_POSTED))).collect();
        Self { next_rail: 0, messages: VecDeque::with_capacity(MAX_POSTED), stripes }
    }

    /// A rail on which the oldest message has not completed.
    fn lagging(&self) -> Option<usize> {
        let mut rails = self.messages.front()?.rails(self.stripes.len());
        rails.find(|&rail| self.stripes[rail].1.is_empty())
    }

    /// Whether the first rail awaits only the newest of several messages, such as the next header.
    /// If the peer has exited, polling for that header would fail the connection before the other
    /// rails have delivered the last payloads.
    fn first_rail_is_ahead(&self) -> bool {
        self.messages.len() > 1
            && self.stripes[0].0 == 1
            && matches!(self.messages.back(), Some(Stripes { start: 0, count: 1 }))
    }

    /// Removes the oldest message and returns its size, if it has completed on all its rails.
    fn take_complete(&mut self) -> Option<usize> {
        let is_complete = self.lagging().is_none();
        let rails = self.messages.pop_front_if(|_| is_complete)?.rails(self.stripes.len());
        Some(rails.filter_map(|rail| self.stripes[rail].1.pop_front()).sum())
    }
}

/// A connection over one or more rails. A receive for a large message must have exactly its size.
pub(super) struct StripedConn {
    rails: Vec<Conn>,
    /// Indexed by [`Direction`]. A single rail needs none.
    in_flights: Option<Box<[InFlight; 2]>>,
}

impl StripedConn {
    fn new(rails: Vec<Conn>) -> Option<Self> {
        let in_flights = (rails.len() > 1).then(|| Box::new([rails.len(); 2].map(InFlight::new)));
        (!rails.is_empty()).then_some(Self { rails, in_flights })
    }

    /// Whether posting receives ahead helps. A network that registers memory moves a message only
    /// once its receive is posted, and one rail may run ahead of the others.
    pub(super) fn posts_ahead(&self) -> bool {
        self.in_flights.is_some() || self.rails[0].registers()
    }

    /// # Safety
    /// As for [`RailConn::post`].
    #[inline]
    pub(super) unsafe fn post(&mut self, whole: NetBuffer, direction: Direction) -> NetResult<()> {
        let Some(in_flights) = &mut self.in_flights else {
            // SAFETY: the caller keeps the buffer valid until it completes.
            return unsafe { self.rails[0].post(whole, direction) };
        };
        let in_flight = &mut in_flights[direction as usize];
        let rails = self.rails.len();
        let stripes_of_message = Stripes::next(&mut in_flight.next_rail, whole.size, rails);
        in_flight.messages.push_back(stripes_of_message);
        for (rail, stripe) in
            stripes_of_message.rails(rails).zip(stripes_of_message.stripes(whole.size))
        {
            let part = RawBuf::new(whole.address, whole.size).part(stripe.start, stripe.len());
            // SAFETY: the stripe is part of the buffer.
            unsafe {
                self.rails[rail].post(
                    NetBuffer { address: part.start(), size: part.size(), ..whole },
                    direction,
                )
            }?;
            in_flight.stripes[rail].0 += 1;
        }
        Ok(())
    }

    /// How many more sends have completed, each after all older ones.
    #[inline]
    pub(super) fn poll_send(&mut self) -> NetResult<usize> {
        let Some(in_flights) = &mut self.in_flights else { return self.rails[0].poll_send() };
        let in_flight = &mut in_flights[Direction::Out as usize];
        for (rail, (outstanding, sizes)) in self.rails.iter_mut().zip(&mut in_flight.stripes) {
            let completed = if *outstanding > 0 { rail.poll_send()?.min(*outstanding) } else { 0 };
            *outstanding -= completed;
            sizes.extend(std::iter::repeat_n(0, completed));
        }
        Ok(std::iter::from_fn(|| in_flight.take_complete()).count())
    }

    /// The size of the oldest receive's message, once it has all come.
    #[inline]
    pub(super) fn poll_receive(&mut self) -> NetResult<Option<usize>> {
        let Some(in_flights) = &mut self.in_flights else { return self.rails[0].poll_receive() };
        let in_flight = &mut in_flights[Direction::In as usize];
        if in_flight.lagging().is_some() {
            let skipped = usize::from(in_flight.first_rail_is_ahead());
            let rails = self.rails.iter_mut().zip(&mut in_flight.stripes);
            for (rail, (outstanding, sizes)) in rails.skip(skipped) {
                let size = if *outstanding > 0 { rail.poll_receive()? } else { None };
                *outstanding -= usize::from(size.is_some());
                sizes.extend(size);
            }
        }
        Ok(in_flight.take_complete())
    }

    /// The position of a rail that the oldest message waits for.
    pub(super) fn awaited(&self, direction: Direction) -> usize {
        self.in_flights
            .as_ref()
            .and_then(|in_flights| in_flights[direction as usize].lagging())
            .unwrap_or(0)
    }

    pub(super) fn bytes_received(&mut self) -> u64 {
        self.rails.iter_mut().map(Conn::bytes_received).fold(0, u64::wrapping_add)
    }

    /// The descriptor on which progress would show, and whether it is awaited for writing.
    pub(super) fn descriptor(&mut self, direction: Direction) -> Option<(RawFd, bool)> {
        let awaited = self.awaited(direction);
        self.rails[awaited].descriptor(direction)
    }
}

/// The connections of one link: one for frames, and one for acknowledgements, which must never
/// queue behind a frame that the receiver does not want yet. On a one-way network those two only
/// send, and two more receive.
pub(crate) struct ConnSet(Vec<StripedConn>);

impl ConnSet {
    /// The number of striped connections in each direction.
    const KINDS: usize = 2;

    /// The rail of each connection in one direction: all carry frames, and the first also
    /// acknowledgements.
    pub(crate) fn layout<T: Copy>(rails: &[T]) -> impl Iterator<Item = T> {
        rails.iter().chain(rails.first()).copied()
    }

    /// From the connections of each direction in turn, as [`Self::layout`] has them for that
    /// many `rails`. A connection that has keys is encrypted.
    pub(crate) fn new(
        connections: Vec<(RailConn, Option<Session>)>,
        rails: usize,
    ) -> Result<Self, LinkError> {
        let mut connections = connections.into_iter();
        let mut conns = Vec::new();
        for (width, longest) in [(rails, BLOCK), (1, size_of::<Ack>())].repeat(2) {
            let wrap = |(rail, session)| match session {
                Some(session) => {
                    EncryptedConn::new(rail, session, longest).map(Box::new).map(Conn::Encrypted)
                }
                None => Ok(Conn::Clear(rail)),
            };
            let wrapped = connections.by_ref().take(width).map(wrap);
            conns.extend(StripedConn::new(wrapped.collect::<Result<_, _>>()?));
        }
        Ok(Self(conns))
    }

    pub(super) fn is_encrypted(&self) -> bool {
        matches!(self.0[0].rails[0], Conn::Encrypted(_))
    }

    /// How many connections carry frames in each direction.
    pub(super) fn flows(&self) -> usize {
        self.0[0].rails.len()
    }

    pub(super) fn takes_device_memory(&self) -> bool {
        self.0.iter().flat_map(|conn| &conn.rails).all(Conn::takes_device_memory)
    }

    /// Runs the timers of the connections for frames, and brings `next` forward to the earliest.
    pub(super) fn run_frame_timers(&mut self, next: &mut Option<Duration>) -> NetResult<()> {
        self.run_timers(0, next)
    }

    /// As [`Self::run_frame_timers`], of the connections for acknowledgements.
    pub(super) fn run_ack_timers(&mut self, next: &mut Option<Duration>) -> NetResult<()> {
        self.run_timers(1, next)
    }

    fn run_timers(&mut self, kind: usize, next: &mut Option<Duration>) -> NetResult<()> {
        let of_kind = self.0.iter_mut().skip(kind).step_by(Self::KINDS);
        for conn in of_kind.flat_map(|striped| &mut striped.rails) {
            *next = conn.run_timers()?.into_iter().chain(*next).min();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn frames(&mut self, direction: Direction) -> &mut StripedConn {
        self.conn(0, direction)
    }

    #[inline]
    pub(super) fn acks(&mut self, direction: Direction) -> &mut StripedConn {
        self.conn(1, direction)
    }

    #[inline]
    fn conn(&mut self, kind: usize, direction: Direction) -> &mut StripedConn {
        let first = if direction == Direction::Out { 0 } else { self.0.len() - Self::KINDS };
        &mut self.0[first + kind]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_tile_a_message_and_none_is_small() {
        for rails in 1..=5 {
            for size in (0..300_000).step_by(4099).chain([2 * MIN_STRIPE - 1, 2 * MIN_STRIPE]) {
                let stripes: Vec<_> = Stripes::next(&mut 0, size, rails).stripes(size).collect();
                assert_eq!((stripes[0].start, stripes[stripes.len() - 1].end), (0, size));
                assert!(stripes.windows(2).all(|pair| pair[0].end == pair[1].start));
                assert!(stripes.iter().all(|stripe| stripe.len() >= MIN_STRIPE.min(size)));
            }
        }
    }

    #[test]
    fn stripes_take_the_rails_in_turn() {
        let mut next_rail = 0;
        let rails = [MIN_STRIPE, MIN_ROTATED - 1, MIN_ROTATED, 2 * MIN_STRIPE, 4 * MIN_STRIPE]
            .map(|size| Stripes::next(&mut next_rail, size, 3).rails(3).collect::<Vec<_>>());
        assert_eq!(rails, [&[0][..], &[0], &[1], &[2, 0], &[1, 2, 0]]);
    }
}
