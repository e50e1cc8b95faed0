//! Connections, one on each rail, that act as one.
//!
//! A large message is cut into stripes, which take the rails in turn, going on from where the last
//! large message ended. Both ends can tell that from the sizes alone, so nothing about it is sent.
//! Any smaller message goes whole on the first rail.

use std::{collections::VecDeque, ops::Range, os::fd::RawFd};

use oxccl_abi::NetBuffer;

use super::rail::{POSTED, Rail, Tried, Way};
use crate::RawBuf;

/// The smallest stripe.
const STRIPE: usize = 64 << 10;

/// The smallest message that takes its turn on the rails. Headers are smaller, and stay on the first.
const ROTATES_FROM: usize = 16 << 10;

/// The rails that a message takes.
#[derive(Clone, Copy)]
struct Spread {
    start: u8,
    count: u8,
}

impl Spread {
    /// For the next message in one direction, whose `turn` it moves on.
    fn next(turn: &mut usize, size: usize, rails: usize) -> Self {
        if size < ROTATES_FROM {
            return Self { start: 0, count: 1 };
        }
        let (start, count) = (*turn, (size / STRIPE).clamp(1, rails));
        *turn = (start + count) % rails;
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

/// The messages that are outstanding one way, when there are several rails.
struct Flow {
    /// The rail of the next stripe.
    turn: usize,
    /// Oldest first.
    messages: VecDeque<Spread>,
    /// For each rail: how many stripes are outstanding, and the sizes of those that have completed
    /// before the rest of their messages.
    stripes: Vec<(usize, VecDeque<usize>)>,
}

impl Flow {
    fn new(rails: usize) -> Self {
        let stripes = (0..rails).map(|_| (0, VecDeque::with_capacity(POSTED))).collect();
        Self { turn: 0, messages: VecDeque::with_capacity(POSTED), stripes }
    }

    /// A rail on which the oldest message has not completed.
    fn lagging(&self) -> Option<usize> {
        let mut rails = self.messages.front()?.rails(self.stripes.len());
        rails.find(|&rail| self.stripes[rail].1.is_empty())
    }

    /// The size of the oldest message, which is forgotten, if it has completed on all its rails.
    fn take_whole(&mut self) -> Option<usize> {
        let is_whole = self.lagging().is_none();
        let rails = self.messages.pop_front_if(|_| is_whole)?.rails(self.stripes.len());
        Some(rails.filter_map(|rail| self.stripes[rail].1.pop_front()).sum())
    }
}

/// A receive for a large message must be of just its size.
pub(super) struct Wire {
    rails: Vec<Rail>,
    /// By [`Way`]. A single rail needs none.
    flows: Option<Box<[Flow; 2]>>,
}

impl Wire {
    fn new(rails: Vec<Rail>) -> Option<Self> {
        let flows = (rails.len() > 1).then(|| Box::new([rails.len(); 2].map(Flow::new)));
        (!rails.is_empty()).then_some(Self { rails, flows })
    }

    /// Whether it gains by having receives posted ahead: a network that registers memory moves a
    /// message only once its receive is posted, and a rail may run ahead of the others.
    pub(super) fn pipelines(&self) -> bool {
        self.flows.is_some() || self.rails[0].registers()
    }

    /// # Safety
    /// As for [`Rail::post`].
    #[inline]
    pub(super) unsafe fn post(&mut self, whole: NetBuffer, way: Way) -> Tried<()> {
        let Some(flows) = &mut self.flows else {
            // SAFETY: the caller's promise.
            return unsafe { self.rails[0].post(whole, way) };
        };
        let (flow, rails) = (&mut flows[way as usize], self.rails.len());
        let spread = Spread::next(&mut flow.turn, whole.size, rails);
        flow.messages.push_back(spread);
        for (rail, stripe) in spread.rails(rails).zip(spread.stripes(whole.size)) {
            let part = RawBuf::new(whole.address, whole.size).part(stripe.start, stripe.len());
            // SAFETY: the stripe is part of the buffer.
            unsafe {
                self.rails[rail]
                    .post(NetBuffer { address: part.start(), size: part.size(), ..whole }, way)
            }?;
            flow.stripes[rail].0 += 1;
        }
        Ok(())
    }

    /// How many more sends have completed, each after all older ones.
    #[inline]
    pub(super) fn poll_send(&mut self) -> Tried<usize> {
        let Some(flows) = &mut self.flows else { return self.rails[0].poll_send() };
        let flow = &mut flows[Way::Out as usize];
        for (rail, (outstanding, sizes)) in self.rails.iter_mut().zip(&mut flow.stripes) {
            let completed = if *outstanding > 0 { rail.poll_send()?.min(*outstanding) } else { 0 };
            *outstanding -= completed;
            sizes.extend(std::iter::repeat_n(0, completed));
        }
        Ok(std::iter::from_fn(|| flow.take_whole()).count())
    }

    /// The size of the oldest receive's message, once it has all come.
    #[inline]
    pub(super) fn poll_receive(&mut self) -> Tried<Option<usize>> {
        let Some(flows) = &mut self.flows else { return self.rails[0].poll_receive() };
        let flow = &mut flows[Way::In as usize];
        if flow.lagging().is_some() {
            for (rail, (outstanding, sizes)) in self.rails.iter_mut().zip(&mut flow.stripes) {
                let size = if *outstanding > 0 { rail.poll_receive()? } else { None };
                *outstanding -= usize::from(size.is_some());
                sizes.extend(size);
            }
        }
        Ok(flow.take_whole())
    }

    /// The position of a rail that the oldest message waits for.
    pub(super) fn awaited(&self, way: Way) -> usize {
        self.flows.as_ref().and_then(|flows| flows[way as usize].lagging()).unwrap_or(0)
    }

    /// The descriptor on which progress would show, and whether it is awaited for writing.
    pub(super) fn descriptor(&mut self, way: Way) -> Option<(RawFd, bool)> {
        let awaited = self.awaited(way);
        self.rails[awaited].descriptor(way)
    }
}

/// The wires of one link: one for frames, then one for acknowledgements, which must never
/// queue behind a frame that the receiver does not want yet. On a one-way network those two
/// send, and two more receive.
pub(crate) struct Wires(Vec<Wire>);

impl Wires {
    /// Wires in each direction.
    const KINDS: usize = 2;

    /// The rail of each connection in one direction: all carry frames, and the first also
    /// acknowledgements.
    pub(crate) fn layout<T: Copy>(rails: &[T]) -> impl Iterator<Item = T> {
        rails.iter().chain(rails.first()).copied()
    }

    /// From the connections of each direction in turn, as [`Self::layout`] has them for that
    /// many `rails`.
    pub(crate) fn new(mut connections: impl Iterator<Item = Rail>, rails: usize) -> Self {
        let wire = |width| Wire::new(connections.by_ref().take(width).collect());
        Self([rails, 1, rails, 1].into_iter().map_while(wire).collect())
    }

    pub(super) fn take_device_memory(&self) -> bool {
        self.0.iter().flat_map(|wire| &wire.rails).all(Rail::takes_device_memory)
    }

    #[inline]
    pub(super) fn frames(&mut self, way: Way) -> &mut Wire {
        self.wire(0, way)
    }

    #[inline]
    pub(super) fn acks(&mut self, way: Way) -> &mut Wire {
        self.wire(1, way)
    }

    #[inline]
    fn wire(&mut self, kind: usize, way: Way) -> &mut Wire {
        let first = if way == Way::Out { 0 } else { self.0.len() - Self::KINDS };
        &mut self.0[first + kind]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_tile_a_message_and_none_is_small() {
        for rails in 1..=5 {
            for size in (0..300_000).step_by(4099).chain([2 * STRIPE - 1, 2 * STRIPE]) {
                let stripes: Vec<_> = Spread::next(&mut 0, size, rails).stripes(size).collect();
                assert_eq!((stripes[0].start, stripes[stripes.len() - 1].end), (0, size));
                assert!(stripes.windows(2).all(|pair| pair[0].end == pair[1].start));
                assert!(stripes.iter().all(|stripe| stripe.len() >= STRIPE.min(size)));
            }
        }
    }

    #[test]
    fn stripes_take_the_rails_in_turn() {
        let mut turn = 0;
        let rails = [STRIPE, ROTATES_FROM - 1, ROTATES_FROM, 2 * STRIPE, 4 * STRIPE]
            .map(|size| Spread::next(&mut turn, size, 3).rails(3).collect::<Vec<_>>());
        assert_eq!(rails, [&[0][..], &[0], &[1], &[2, 0], &[1, 2, 0]]);
    }
}
