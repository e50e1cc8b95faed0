//! The bookkeeping of a rank's pool of slices in shared memory, which all its links share.

use std::collections::VecDeque;

/// Slices in the pool.
pub(crate) const SLICES: usize = 256;

/// The most slices that staged multicasts hold. The rounds in flight seldom need as many.
const MAX_STAGED_SLICES: usize = SLICES / 2;

/// Consecutive slices that hold one payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SliceRun {
    pub(crate) first: u16,
    pub(crate) len: u16,
}

/// Some bytes that a call sends to several peers on its host, and so copies to the pool only once.
#[derive(Clone, Copy, Debug)]
pub struct Multicast {
    /// The same for all the sends of one message, and for no other send of the call.
    pub message: usize,
    /// Where the bytes start in the message.
    pub position: usize,
    /// How many peers get the message.
    pub readers: usize,
}

/// A multicast's bytes in the pool. Its `readers` counts the peers that they were not yet sent to.
struct Staged {
    multicast: Multicast,
    run: SliceRun,
    bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct SliceState {
    is_taken: bool,
    /// For the first slice of a run, the frames and staged multicasts that refer to the run.
    holders: u16,
    placement: Placement,
}

/// Where a slice's pages are.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Placement {
    #[default]
    Untouched,
    /// On a peer's NUMA node, or else wherever this rank first wrote them.
    At(Option<u16>),
}

/// It allocates its lists on first use, since most communicators never have a private link.
#[derive(Default)]
pub(crate) struct SlicePool {
    /// Most recently freed last.
    free: Vec<u16>,
    states: Vec<SliceState>,
    staged: VecDeque<Staged>,
    taken: usize,
}

impl SlicePool {
    #[inline]
    pub(crate) fn is_low(&self) -> bool {
        self.free_slices() < SLICES / 4
    }

    #[inline]
    pub(crate) fn free_slices(&self) -> usize {
        SLICES - self.taken
    }

    /// Takes `len` slices for a reader on another NUMA `node`, or else on this rank's. It prefers
    /// slices that are there already, and then untouched slices, which it passes to `place`.
    pub(crate) fn take(
        &mut self,
        len: usize,
        node: Option<u16>,
        place: impl FnOnce(SliceRun),
    ) -> Option<SliceRun> {
        if self.states.is_empty() {
            self.states.resize(SLICES, SliceState::default());
            self.free.extend((0..SLICES as u16).rev());
        }
        let wanted = Placement::At(node);
        let choices = [Some(wanted), Some(Placement::Untouched), None];
        let first = choices.into_iter().find_map(|placement| self.find_free(len, placement))?;
        let run = SliceRun { first, len: len as u16 };
        match self.free.pop_if(|last| len == 1 && *last == first) {
            Some(_) => {}
            None => self.free.retain(|slice| !(first..first + run.len).contains(slice)),
        }
        let states = &mut self.states[first.into()..][..len];
        if states[0].placement == Placement::Untouched {
            place(run);
            states.iter_mut().for_each(|state| state.placement = wanted);
        }
        states.iter_mut().for_each(|state| state.is_taken = true);
        states[0].holders = 1;
        self.taken += len;
        Some(run)
    }

    /// The first of `len` free slices, with that `placement` if one is given. Longer runs come from
    /// the end of the pool, so that single slices seldom break them up.
    fn find_free(&self, len: usize, placement: Option<Placement>) -> Option<u16> {
        let fits = |&first: &u16| {
            let states = &self.states[first.into()..][..len];
            placement.is_none_or(|it| states[0].placement == it)
                && !states.iter().any(|it| it.is_taken)
        };
        match len {
            1 => self.free.iter().rev().copied().find(fits),
            _ => (0..SLICES / len).rev().map(|index| (index * len) as u16).find(fits),
        }
    }

    /// Ends one hold on `run`, and frees it if that was the last.
    pub(crate) fn release(&mut self, run: SliceRun) {
        let states = &mut self.states[run.first.into()..][..run.len.into()];
        states[0].holders -= 1;
        if states[0].holders == 0 {
            states.iter_mut().for_each(|state| state.is_taken = false);
            self.free.extend(run.first..run.first + run.len);
            self.taken -= usize::from(run.len);
        }
    }

    /// Records that `run`, which was just taken, has the first `bytes` bytes of a multicast.
    pub(crate) fn stage(&mut self, multicast: Multicast, run: SliceRun, bytes: usize) {
        self.staged.reserve(MAX_STAGED_SLICES + 1 - self.staged.len());
        self.staged.push_back(Staged { multicast, run, bytes });
        // A reader that got the bytes in another way never claims them, so forget the oldest.
        while self.staged.iter().map(|it| usize::from(it.run.len)).sum::<usize>()
            > MAX_STAGED_SLICES
        {
            self.forget_oldest();
        }
    }

    /// Gives one more reader a hold on a staged multicast. Returns its slices and its bytes.
    pub(crate) fn claim(&mut self, wanted: Multicast) -> Option<(SliceRun, usize)> {
        let key = |multicast: Multicast| (multicast.message, multicast.position);
        let index = self.staged.iter().rposition(|it| key(it.multicast) == key(wanted))?;
        let Staged { multicast, run, bytes } = &mut self.staged[index];
        let found = (*run, *bytes);
        multicast.readers -= 1;
        match multicast.readers {
            // The last reader takes over the staged entry's own hold.
            0 => _ = self.staged.remove(index),
            _ => self.states[usize::from(run.first)].holders += 1,
        }
        Some(found)
    }

    /// Forgets what a call has staged, since the next call numbers its messages in the same way.
    #[inline]
    pub(crate) fn end_multicasts(&mut self) {
        while !self.staged.is_empty() {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some(oldest) = self.staged.pop_front() {
            self.release(oldest.run);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(pool: &mut SlicePool, len: usize) -> Option<SliceRun> {
        pool.take(len, None, |_| {})
    }

    fn multicast(position: usize, readers: usize) -> Multicast {
        Multicast { message: 3, position, readers }
    }

    #[test]
    fn no_slice_is_taken_twice_whatever_the_lengths_of_the_runs() {
        let mut pool = SlicePool::default();
        let mut runs = Vec::from_iter(
            [1, 16, 1].repeat(20).into_iter().filter_map(|len| take(&mut pool, len)),
        );
        runs.extend(std::iter::from_fn(|| take(&mut pool, 1)));
        let mut slices = Vec::from_iter(runs.iter().flat_map(|run| run.first..run.first + run.len));
        slices.sort_unstable();
        assert_eq!(slices, Vec::from_iter(0..SLICES as u16));
        runs.into_iter().for_each(|run| pool.release(run));
        assert_eq!(std::iter::from_fn(|| take(&mut pool, 16)).count(), SLICES / 16);
    }

    #[test]
    fn a_multicast_is_freed_when_its_last_reader_is_done() {
        let mut pool = SlicePool::default();
        let run = take(&mut pool, 1).unwrap();
        pool.stage(multicast(0, 3), run, 100);
        assert_eq!(pool.claim(multicast(100, 3)), None);
        for reader in 0..3 {
            assert_eq!(pool.free_slices(), SLICES - 1, "reader {reader}");
            assert_eq!(pool.claim(multicast(0, 3)), Some((run, 100)));
            pool.release(run);
        }
        assert_eq!((pool.claim(multicast(0, 3)), pool.free_slices()), (None, SLICES));
    }

    #[test]
    fn multicasts_that_nobody_claims_do_not_empty_the_pool() {
        let mut pool = SlicePool::default();
        for position in 0..1000 {
            let run = take(&mut pool, 1).unwrap();
            pool.stage(multicast(position, 2), run, 1);
        }
        let (held, _) = pool.claim(multicast(999, 2)).unwrap();
        pool.end_multicasts();
        assert_eq!((pool.claim(multicast(999, 2)), pool.free_slices()), (None, SLICES - 1));
        pool.release(held);
        assert_eq!(pool.free_slices(), SLICES);
    }

    #[test]
    fn a_slice_is_placed_once_and_then_serves_readers_on_that_node() {
        let mut pool = SlicePool::default();
        let mut placed = 0;
        let mut slice_for = |node| {
            let run = pool.take(1, node, |_| placed += 1).unwrap();
            pool.release(run);
            run.first
        };
        let nodes = [None, Some(1), Some(2)];
        assert_eq!([nodes.map(&mut slice_for), nodes.map(&mut slice_for)], [[0, 1, 2]; 2]);
        assert_eq!(placed, 3);
    }
}
