//! Two simulated adapters, which work only when stepped. They panic where real ones would fail: on
//! a full queue, a send with no posted receive, an oversized message, or a key without access.

use std::{
    cell::RefCell,
    collections::VecDeque,
    ops::Range,
    ptr,
    rc::Rc,
    slice,
    sync::{Arc, Weak},
};

use oxccl_sdk::{Error, Result};

use crate::{
    channel::{MAX_ADVERTISED, SLOTS},
    queues::{
        Access, MemoryRange, MemoryRegion, Opcode, QpLimits, Queues, Sge, WorkCompletion,
        WorkRequest,
    },
};

#[derive(Default)]
pub(super) struct SimQp {
    /// Work that is not yet done, with its bytes if they are inline.
    waiting: VecDeque<(WorkRequest, Option<Vec<u8>>)>,
    /// The ids of the work requests that occupy the send queue.
    occupying: VecDeque<u64>,
    receives: VecDeque<(u64, Sge)>,
    pub(super) written: usize,
}

#[derive(Default)]
pub(super) struct SimHost {
    pub(super) qps: Vec<SimQp>,
    /// Each completion, with the queue pair whose send queue it frees.
    completions: VecDeque<(WorkCompletion, Option<usize>)>,
    /// By key.
    regions: Vec<(Range<u64>, Weak<MemoryRegion>)>,
    pub(super) posted: Vec<WorkRequest>,
    /// Whether pinning fails for a range of this size, and how often it has.
    pub(super) refuses: Option<fn(usize) -> bool>,
    pub(super) refusals: usize,
    /// What the asynchronous events have shown.
    pub(super) event: Option<&'static str>,
}

impl SimHost {
    /// The access of each region that is pinned.
    pub(super) fn pinned(&self) -> Vec<Access> {
        self.regions.iter().filter_map(|region| Some(region.1.upgrade()?.access)).collect()
    }

    fn reach(&self, span: Sge, access: Access) -> *mut u8 {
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
        self.completions
            .push_back((WorkCompletion { id, status, vendor: 0, size: 0, imm: 0 }, None));
    }
}

pub(super) struct SimFabric {
    pub(super) sides: [SimHost; 2],
    limits: QpLimits,
}

impl SimFabric {
    pub(super) fn new(limits: QpLimits) -> Rc<RefCell<Self>> {
        let qps = || (0..limits.qps).map(|_| SimQp::default()).collect();
        let sides = [(); 2].map(|()| SimHost { qps: qps(), ..SimHost::default() });
        Rc::new(RefCell::new(Self { sides, limits }))
    }

    /// Executes the oldest work request on one of a side's queue pairs. Returns whether there was
    /// one.
    pub(super) fn step(&mut self, side: usize, qp: usize) -> bool {
        let qp = qp % self.sides[side].qps.len();
        let Some((work, inline)) = self.sides[side].qps[qp].waiting.pop_front() else {
            return false;
        };
        let peer = if qp == self.limits.qps { side } else { 1 - side };
        let size = work.local.size;
        let mut arrival = None;
        let mut take_receive = |sides: &mut [SimHost; 2], imm| {
            let (id, room) = sides[peer].qps[qp].receives.pop_front().expect("overrun");
            arrival = Some(WorkCompletion { id, status: 0, vendor: 0, size, imm });
            room
        };
        let local = |sides: &[SimHost; 2]| match &inline {
            Some(bytes) => bytes.as_ptr().cast_mut(),
            None => sides[side].reach(work.local, Access::Source),
        };
        let (source, target) = match work.opcode {
            Opcode::Send { imm, .. } => {
                let room = take_receive(&mut self.sides, imm);
                assert!(size <= room.size);
                (local(&self.sides), self.sides[peer].reach(room, Access::Local))
            }
            Opcode::Write { to, imm } => {
                if let Some(imm) = imm {
                    take_receive(&mut self.sides, imm);
                }
                self.sides[side].qps[qp].written += size as usize;
                (local(&self.sides), self.sides[peer].reach(Sge { size, ..to }, Access::Target))
            }
            Opcode::Read { from } => {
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
            let done = WorkCompletion { id: work.id, status: 0, vendor: 0, size: 0, imm: 0 };
            self.sides[side].completions.push_back((done, Some(qp)));
        }
        true
    }

    pub(super) fn settle(&mut self) {
        for side in 0..2 {
            for qp in 0..self.sides[side].qps.len() {
                while self.step(side, qp) {}
            }
        }
    }
}

/// One side's view of the fabric.
pub(super) struct SimAdapter(pub(super) Rc<RefCell<SimFabric>>, pub(super) usize);

impl SimAdapter {
    fn with<T>(&self, work: impl FnOnce(&mut SimHost) -> T) -> Result<T> {
        Ok(work(&mut self.0.borrow_mut().sides[self.1]))
    }
}

impl Queues for SimAdapter {
    fn limits(&self) -> QpLimits {
        self.0.borrow().limits
    }

    fn pin(&self, memory: &MemoryRange, access: Access) -> Result<Arc<MemoryRegion>> {
        self.with(|side| {
            if side.refuses.is_some_and(|refuses| refuses(memory.size)) {
                side.refusals += 1;
                return Err(Error::new("it cannot be pinned"));
            }
            let key = side.regions.len() as u32;
            let start = memory.address as u64;
            let region =
                MemoryRegion { access, local_key: key, remote_key: key, _pin: Box::new(()) };
            let region = Arc::new(region);
            side.regions.push((start..start + memory.size as u64, Arc::downgrade(&region)));
            Ok(region)
        })?
    }

    fn add_loopback(&mut self) -> Result<()> {
        self.with(|side| side.qps.push(SimQp::default()))
    }

    unsafe fn post(&mut self, qp: usize, work: WorkRequest) -> Result<()> {
        let limits = self.limits();
        let size = work.local.size as usize;
        let inline = matches!(work.opcode, Opcode::Send { inline: true, .. }).then(|| {
            assert!(size <= limits.inline);
            // SAFETY: the caller keeps inline data valid until `post` returns.
            unsafe { slice::from_raw_parts(work.local.address as *const u8, size) }.to_vec()
        });
        self.with(|side| {
            side.posted.push(work);
            let qp = &mut side.qps[qp];
            assert!(size <= limits.largest && (qp.occupying.len() as u64) < limits.depth);
            qp.occupying.push_back(work.id);
            qp.waiting.push_back((work, inline));
        })
    }

    unsafe fn post_recv(&mut self, qp: usize, id: u64, room: Sge) -> Result<()> {
        self.with(|side| {
            let receives = &mut side.qps[qp].receives;
            assert!(receives.len() < if qp == 0 { SLOTS } else { MAX_ADVERTISED });
            receives.push_back((id, room));
        })
    }

    fn poll(&mut self) -> Result<Option<WorkCompletion>> {
        self.with(|side| {
            let (completion, qp) = side.completions.pop_front()?;
            while qp.is_some_and(|qp| side.qps[qp].occupying.pop_front() != Some(completion.id)) {}
            Some(completion)
        })
    }

    fn check_events(&mut self) -> Result<()> {
        self.with(|side| side.event)?.map_or(Ok(()), |event| Err(Error::new(event)))
    }
}
