//! The calls that a device may be running, by the numbers under which the device reports them.
//!
//! A graph replays a call without telling the host, so only the device knows which call is next.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use oxccl_engine::Transfer;
use oxccl_select::CallDescription;

use crate::{
    fifo::Fifo,
    flag::CALL_INCREMENT,
    profiling::{EnqueuedWork, WorkInfo},
};

/// What a message is part of, which the engine needs in order to send it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ProxyMsgKind {
    /// One round of a step that moves `step_bytes` in all, in elements of `granule` bytes, and has
    /// this `position` among the steps that use its FIFO.
    Step { step_bytes: usize, granule: usize, position: usize },
    /// A piece of a send.
    Piece(Transfer),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ProxyMsg {
    /// Its slot in a batch. A kernel plan's FIFO goes on from where the call before left it.
    pub(crate) slot: usize,
    pub(crate) bytes: usize,
    /// The number of its slices in a kernel plan.
    pub(crate) slices: usize,
    /// The value of its flag, without the counter.
    pub(crate) stamp: u64,
    pub(crate) kind: ProxyMsgKind,
}

/// The messages of one call and one FIFO that the proxy must move, in order.
#[derive(Debug)]
pub(crate) struct ProxyArgs {
    pub(crate) fifo: Fifo,
    pub(crate) messages: Vec<ProxyMsg>,
}

/// What the host needs to know of a call.
#[derive(Debug, Default)]
pub(crate) struct CallRecord {
    /// None for sends and receives.
    pub(crate) description: Option<CallDescription>,
    pub(crate) proxy_work: Vec<ProxyArgs>,
}

/// Keeps the peers' mappings of a registered buffer for as long as it lives.
#[derive(Clone, Debug, Default)]
pub(crate) struct BufferUse(Arc<()>);

impl PartialEq for BufferUse {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl BufferUse {
    /// Whether this is the only one for its buffer.
    pub(crate) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// A call that has been enqueued or captured.
pub(crate) struct TableEntry {
    pub(crate) record: Arc<CallRecord>,
    /// The buffers that its peers read in place.
    pub(crate) buffers: Vec<BufferUse>,
    /// Present if a profiler follows the device.
    pub(crate) info: Option<Arc<WorkInfo>>,
}

/// A call's number fits below the counter. One bit keeps it from being 0, and another says whether
/// the call is captured.
const NUMBERS: u64 = CALL_INCREMENT / 4;
const CAPTURED: u64 = 2;

#[derive(Default)]
pub(crate) struct CallTable {
    /// The eager (uncaptured) calls, in order, each with how many eager collectives there are up to
    /// it.
    eager: VecDeque<(TableEntry, u64)>,
    collectives: u64,
    /// How many eager calls have been removed.
    retired: u64,
    /// How many eager calls there have been up to the latest that needs the proxy, and up to the
    /// latest whose request the proxy has taken.
    last_proxied: u64,
    last_requested: u64,
    /// Calls in graphs, each with what its graph holds.
    captured: Vec<Option<(TableEntry, Weak<u8>)>>,
    vacant: Vec<usize>,
    /// The calls that profilers have yet to hear of.
    pub(crate) unreported: Vec<EnqueuedWork>,
}

impl CallTable {
    /// Adds a call, which is captured if it has a `keepsake`, and returns its number.
    pub(crate) fn insert(&mut self, mut entry: TableEntry, keepsake: Option<&Arc<u8>>) -> u64 {
        let info = entry.info.take();
        let number = self.store(entry, keepsake);
        let eager_count = keepsake.is_none().then(|| self.eager_count());
        self.unreported.extend(info.map(|info| EnqueuedWork { info, number, eager_count }));
        number
    }

    fn store(&mut self, entry: TableEntry, keepsake: Option<&Arc<u8>>) -> u64 {
        let Some(keepsake) = keepsake else {
            let serial = self.eager_count();
            self.collectives += u64::from(entry.record.description.is_some());
            if !entry.record.proxy_work.is_empty() {
                self.last_proxied = serial + 1;
            }
            self.eager.push_back((entry, self.collectives));
            return (serial % NUMBERS) << 2 | 1;
        };
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.captured.push(None);
            self.captured.len() - 1
        });
        self.captured[index] = Some((entry, Arc::downgrade(keepsake)));
        (index as u64) << 2 | CAPTURED | 1
    }

    /// Whether `calls` more, of either kind, can be told apart.
    pub(crate) fn has_room(&self, calls: usize) -> bool {
        let most = self.eager.len().max(self.captured.len() - self.vacant.len());
        (most + calls) as u64 <= NUMBERS
    }

    /// How many eager calls there have been.
    pub(crate) fn eager_count(&self) -> u64 {
        self.retired + self.eager.len() as u64
    }

    /// The position among the eager calls of the one with this number, unless it is captured.
    fn position(&self, number: u64) -> Option<usize> {
        let position = (number >> 2).wrapping_sub(self.retired) % NUMBERS;
        (number & CAPTURED == 0).then_some(position as usize)
    }

    pub(crate) fn get(&self, number: u64) -> Option<&Arc<CallRecord>> {
        match self.position(number) {
            Some(position) => Some(&self.eager.get(position)?.0.record),
            None => Some(&self.captured.get((number >> 2) as usize)?.as_ref()?.0.record),
        }
    }

    /// The eager collectives from the one with this number backwards, each with its count.
    pub(crate) fn back_from(&self, number: u64) -> impl Iterator<Item = (u64, CallDescription)> {
        let known = self.position(number).filter(|&position| position < self.eager.len());
        let earlier = self.eager.range(..known.map_or(0, |position| position + 1));
        earlier.rev().filter_map(|(entry, count)| Some((*count, entry.record.description?)))
    }

    /// Notes that the proxy has taken the request of the call with this number, and returns whether
    /// that call is eager.
    pub(crate) fn note_request(&mut self, number: u64) -> bool {
        let Some(position) = self.position(number) else { return false };
        self.last_requested = self.retired + position as u64 + 1;
        true
    }

    /// Whether an eager call has yet to make its request of the proxy.
    pub(crate) fn awaits_request(&self) -> bool {
        self.last_requested < self.last_proxied
    }

    /// Forgets the first `done` eager calls. A call that only sends may end before the proxy has
    /// seen its request, and is kept until then.
    pub(crate) fn retire(&mut self, done: u64) {
        while self.retired < done
            && let Some((first, _)) = self.eager.front()
            && (first.record.proxy_work.is_empty() || self.retired < self.last_requested)
        {
            self.eager.pop_front();
            self.retired += 1;
        }
    }

    /// Drops the buffers of the first `done` eager calls, and of the calls whose graphs are gone.
    pub(crate) fn release_buffers(&mut self, done: u64) {
        let finished = self.eager.iter_mut().take(done.saturating_sub(self.retired) as usize);
        let abandoned = self.captured.iter_mut().flatten().filter(|it| it.1.strong_count() == 0);
        finished.for_each(|call| call.0.buffers.clear());
        abandoned.for_each(|call| call.0.buffers.clear());
    }

    /// The positions of the captured calls whose graphs are gone.
    pub(crate) fn abandoned(&self) -> Vec<usize> {
        let is_gone = |&index: &usize| {
            self.captured[index].as_ref().is_some_and(|call| call.1.upgrade().is_none())
        };
        (0..self.captured.len()).filter(is_gone).collect()
    }

    pub(crate) fn forget(&mut self, abandoned: Vec<usize>) {
        for index in abandoned {
            self.captured[index] = None;
            self.vacant.push(index);
        }
    }

    pub(crate) fn has_eager(&self) -> bool {
        !self.eager.is_empty()
    }

    pub(crate) fn is_in_graphs(&self) -> bool {
        self.captured.iter().flatten().any(|call| call.1.upgrade().is_some())
    }

    pub(crate) fn has_captured(&self) -> bool {
        self.captured.len() > self.vacant.len()
    }
}
