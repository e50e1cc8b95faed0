//! Two simulated adapters, which do work only when told to, and panic where real ones would fail:
//! on a full queue, a send with no receive posted, a message too large, or a key without access.

use std::{
    cell::RefCell,
    collections::VecDeque,
    ops::Range,
    ptr,
    rc::Rc,
    slice,
    sync::{Arc, Weak},
};

use oxccl_sdk::Result;

use crate::{
    channel::{OFFERED, SLOTS},
    queues::{Access, Action, Completion, Limits, Memory, Queues, Region, Span, Work},
};

#[derive(Default)]
pub(super) struct Lane {
    /// Work that is not yet done, with its bytes if they are inline.
    waiting: VecDeque<(Work, Option<Vec<u8>>)>,
    /// The ids of the work that takes up room.
    held: VecDeque<u64>,
    receives: VecDeque<(u64, Span)>,
    pub(super) written: usize,
}

#[derive(Default)]
pub(super) struct Side {
    pub(super) lanes: Vec<Lane>,
    /// Each with the lane whose room it frees.
    completions: VecDeque<(Completion, Option<usize>)>,
    /// By key.
    regions: Vec<(Range<u64>, Weak<Region>)>,
    pub(super) posted: Vec<Work>,
}

impl Side {
    /// The access of each region that is pinned.
    pub(super) fn pinned(&self) -> Vec<Access> {
        self.regions.iter().filter_map(|region| Some(region.1.upgrade()?.access)).collect()
    }

    fn reach(&self, span: Span, access: Access) -> *mut u8 {
        if span.size > 0 {
            let (range, region) = &self.regions[span.key as usize];
            assert!(region.upgrade().expect("the region has gone").access >= access);
            assert!(
                range.start <= span.address && span.address + u64::from(span.size) <= range.end
            );
        }
        span.address as *mut u8
    }

    pub(super) fn complete(&mut self, id: u64, status: u32) {
        self.completions.push_back((Completion { id, status, vendor: 0, size: 0, note: 0 }, None));
    }
}

pub(super) struct Fabric {
    pub(super) sides: [Side; 2],
    limits: Limits,
}

impl Fabric {
    pub(super) fn new(limits: Limits) -> Rc<RefCell<Self>> {
        let lanes = || (0..limits.lanes).map(|_| Lane::default()).collect();
        let sides = [(); 2].map(|()| Side { lanes: lanes(), ..Side::default() });
        Rc::new(RefCell::new(Self { sides, limits }))
    }

    /// Does the oldest work on one of a side's lanes, and says whether there was any.
    pub(super) fn step(&mut self, side: usize, lane: usize) -> bool {
        let lane = lane % self.sides[side].lanes.len();
        let Some((work, inline)) = self.sides[side].lanes[lane].waiting.pop_front() else {
            return false;
        };
        let peer = if lane == self.limits.lanes { side } else { 1 - side };
        let (size, mut arrival) = (work.local.size, None);
        let mut take_receive = |sides: &mut [Side; 2], note| {
            let (id, room) = sides[peer].lanes[lane].receives.pop_front().expect("overrun");
            arrival = Some(Completion { id, status: 0, vendor: 0, size, note });
            room
        };
        let local = |sides: &[Side; 2]| match &inline {
            Some(bytes) => bytes.as_ptr().cast_mut(),
            None => sides[side].reach(work.local, Access::Source),
        };
        let (source, target) = match work.action {
            Action::Send { note, .. } => {
                let room = take_receive(&mut self.sides, note);
                assert!(size <= room.size);
                (local(&self.sides), self.sides[peer].reach(room, Access::Local))
            }
            Action::Write { to, note } => {
                if let Some(note) = note {
                    take_receive(&mut self.sides, note);
                }
                self.sides[side].lanes[lane].written += size as usize;
                (local(&self.sides), self.sides[peer].reach(Span { size, ..to }, Access::Target))
            }
            Action::Read { from } => {
                assert_eq!(peer, side, "peers allow no reads");
                let own = &self.sides[side];
                (own.reach(from, Access::Target), own.reach(work.local, Access::Local))
            }
        };
        if size > 0 {
            // SAFETY: both are inline or pinned, and the tests keep pinned memory valid.
            unsafe { ptr::copy(source, target, size as usize) };
        }
        self.sides[peer].completions.extend(arrival.map(|arrival| (arrival, None)));
        if work.signals {
            let done = Completion { id: work.id, status: 0, vendor: 0, size: 0, note: 0 };
            self.sides[side].completions.push_back((done, Some(lane)));
        }
        true
    }

    pub(super) fn settle(&mut self) {
        for side in 0..2 {
            for lane in 0..self.sides[side].lanes.len() {
                while self.step(side, lane) {}
            }
        }
    }
}

/// One side's view of the fabric.
pub(super) struct Adapter(pub(super) Rc<RefCell<Fabric>>, pub(super) usize);

impl Adapter {
    fn with<T>(&self, work: impl FnOnce(&mut Side) -> T) -> Result<T> {
        Ok(work(&mut self.0.borrow_mut().sides[self.1]))
    }
}

impl Queues for Adapter {
    fn limits(&self) -> Limits {
        self.0.borrow().limits
    }

    fn pin(&self, memory: &Memory, access: Access) -> Result<Arc<Region>> {
        self.with(|side| {
            let (key, start) = (side.regions.len() as u32, memory.address as u64);
            let region = Region { access, local_key: key, remote_key: key, _pin: Box::new(()) };
            let region = Arc::new(region);
            side.regions.push((start..start + memory.size as u64, Arc::downgrade(&region)));
            region
        })
    }

    fn add_loopback(&mut self) -> Result<()> {
        self.with(|side| side.lanes.push(Lane::default()))
    }

    unsafe fn post(&mut self, lane: usize, work: Work) -> Result<()> {
        let (limits, size) = (self.limits(), work.local.size as usize);
        let inline = matches!(work.action, Action::Send { inline: true, .. }).then(|| {
            assert!(size <= limits.inline);
            // SAFETY: the caller's promise.
            unsafe { slice::from_raw_parts(work.local.address as *const u8, size) }.to_vec()
        });
        self.with(|side| {
            side.posted.push(work);
            let lane = &mut side.lanes[lane];
            assert!(size <= limits.largest && (lane.held.len() as u64) < limits.depth);
            lane.held.push_back(work.id);
            lane.waiting.push_back((work, inline));
        })
    }

    unsafe fn expect(&mut self, lane: usize, id: u64, room: Span) -> Result<()> {
        self.with(|side| {
            let receives = &mut side.lanes[lane].receives;
            assert!(receives.len() < if lane == 0 { SLOTS } else { OFFERED });
            receives.push_back((id, room));
        })
    }

    fn poll(&mut self) -> Result<Option<Completion>> {
        self.with(|side| {
            let (completion, lane) = side.completions.pop_front()?;
            while lane.is_some_and(|lane| side.lanes[lane].held.pop_front() != Some(completion.id))
            {
            }
            Some(completion)
        })
    }
}
