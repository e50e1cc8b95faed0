//! A rank's calls on its device: checked and lowered first, and then enqueued.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::Ordering::{self, Acquire},
    },
    thread,
    time::{Duration, Instant},
};

use oxccl_abi::{Call, DeviceOp, Keepsake};
use oxccl_engine::Submission;
use oxccl_link::{CommInfo, LinkClass};
use oxccl_os::lock;
use oxccl_select::{Description, PlanCache, Planner};

use crate::{
    Draft, HoldHandle, Release, Route, asked,
    estate::{Estate, Takes},
    exchange,
    flag::stamp_of,
    graveyard,
    pipe::{Pipe, Way},
    schedule::{self, Schedule},
    stage::Stage,
    terms::Terms,
    wait_unless,
};

/// How long dropping waits for other processes to unmap this one's memory, so as to free it now.
const PATIENCE: Duration = Duration::from_millis(100);

/// Why calls were not enqueued. The communicator is as it was.
#[derive(Debug)]
pub enum Refusal {
    /// They break a rule.
    Invalid(String),
    /// They got no plan.
    Unplanned(String),
    /// The device could not do something.
    Device(String),
}

struct Desk {
    schedules: PlanCache<Schedule>,
    /// How a network takes this device's memory on the way to each peer.
    takes: Vec<Takes>,
}

/// One rank of a communicator, on its device. Call [`Self::finish`] before closing its engine, and
/// drop it after.
pub struct Streams {
    id: u64,
    /// The communicator's number in its job.
    communicator: u64,
    planner: Planner,
    terms: Terms,
    /// Present until it is dropped.
    estate: Option<Arc<Estate>>,
    scratch: u64,
    desk: Mutex<Desk>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Streams {
    pub(crate) fn new(
        (setup, planner): (CommInfo, Planner),
        terms: Terms,
        estate: Arc<Estate>,
        scratch: u64,
        takes: Vec<Takes>,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let desk = Mutex::new(Desk { takes, schedules: PlanCache::default() });
        let id =
            stamp_of(&[setup.id, bytemuck::pod_read_unaligned(&setup.key[..size_of::<u64>()])]);
        let streams = Self {
            id,
            communicator: setup.id,
            planner,
            terms,
            estate: Some(estate),
            scratch,
            desk,
            wake,
        };
        for &peer in streams.estate().neighbours.keys() {
            streams.route(peer).inspect(|&route| streams.log(peer, route));
        }
        streams
    }

    fn estate(&self) -> &Arc<Estate> {
        self.estate.as_ref().expect("the estate is buried only by `drop`")
    }

    fn log(&self, peer: usize, route: Route) {
        let (id, rank) = (self.communicator, self.planner.rank);
        oxccl_log::info!(
            INIT | P2P | NET,
            rank,
            "comm {id:#x} device {rank} -> {peer} via {route}"
        );
    }

    /// A number for the communicator, the same on all its ranks, and different in another job.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Leaves all that it holds alone, as a forked child must. It can then only be dropped.
    pub fn disown(&mut self) {
        std::mem::forget(self.estate.take());
    }

    /// Whether the engine has failed, or the device has stopped, which will soon fail it.
    pub fn has_stopped(&self) -> bool {
        self.estate().is_aborted() || self.estate().dials.stopped_at.load() != 0
    }

    /// How messages go to `peer`, once that is settled.
    pub fn route(&self, peer: usize) -> Option<Route> {
        let pipes = &lock(&self.estate().books).pipes;
        LinkClass::ALL
            .iter()
            .find_map(|&lane| Some(pipes.get(&Way { peer, lane, sends: true })?.route))
    }

    /// The name of the algorithm of the latest collective that was enqueued.
    pub fn latest_algorithm(&self) -> Option<String> {
        lock(&self.desk).schedules.current().map(|schedule| schedule.algorithm.clone())
    }

    /// The pipes for `ways`, with those made that are new.
    fn pipes(
        &self,
        takes: &mut [Takes],
        ways: impl Iterator<Item = Way>,
    ) -> Result<BTreeMap<Way, Pipe>, Refusal> {
        let (estate, mut pipes) = (self.estate(), BTreeMap::new());
        for way in ways {
            let known = lock(&estate.books).pipes.get(&way).copied();
            let make = || {
                let made = lock(&estate.holdings).proxied(way, &self.terms, &mut takes[way.peer]);
                let (pipe, range) = made.map_err(Refusal::Device)?;
                if way.sends && self.route(way.peer).is_none() {
                    self.log(way.peer, pipe.route);
                }
                let mut books = lock(&estate.books);
                books.ranges.extend(range);
                books.pipes.insert(way, pipe);
                Ok(pipe)
            };
            pipes.insert(way, known.map_or_else(make, Ok)?);
        }
        Ok(pipes)
    }

    /// Plans a call, and makes the pipes that it needs.
    fn schedule(&self, takes: &mut [Takes], call: &Call<'_>) -> Result<Schedule, Refusal> {
        let unplanned =
            |why| Refusal::Unplanned(format!("cannot run {}: {why}", Description::of(call)));
        let (choice, plan) = self.planner.plan(call, None).map_err(unplanned)?;
        let pipes = self.pipes(takes, schedule::ways(&plan))?;
        let algorithm = self.planner.chooser.name(&choice).into();
        Ok(Schedule::new(plan, call, self.planner.hosts.len(), algorithm, &pipes))
    }

    /// Readies a group's calls, each with its stream and the address of any factor that is on the
    /// device: the collectives in order, and then all sends and receives at once.
    /// It allocates on first talking to a peer through the proxy.
    ///
    /// # Safety
    /// The streams must be of this rank's device, and the counts of the calls still valid.
    pub unsafe fn draft(
        &self,
        calls: &[(usize, Submission, Option<u64>)],
    ) -> Result<Draft<'_>, Refusal> {
        let mut on: Vec<usize> = calls.iter().map(|call| call.0).collect();
        on.sort_unstable();
        on.dedup();
        let (estate, keepsake) = (self.estate(), Arc::new(0));
        let retain = |&stream| {
            // SAFETY: the caller's promise.
            let held =
                unsafe { lock(&estate.queue).retain(stream, Keepsake(keepsake.clone().into())) };
            asked("look at a stream", held).map_err(Refusal::Device)
        };
        let captured = on.iter().map(retain).collect::<Result<Vec<bool>, _>>()?;
        if captured.contains(&true) && captured.contains(&false) {
            let rule = "either all of a rank's streams in a group must be capturing, or none";
            return Err(Refusal::Invalid(rule.into()));
        }

        let Desk { schedules, takes } = &mut *lock(&self.desk);
        let rank = self.planner.rank;
        let (mut lowered, mut own, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (_, work, factor) in calls {
            match work {
                Submission::Collective(job) => {
                    let schedule =
                        schedules.select(&job.call, || self.schedule(takes, &job.call))?;
                    let batch =
                        schedule.lower(job, *factor, self.scratch, self.terms.scratch_bytes);
                    lowered.push((schedule.record.clone(), batch.map_err(Refusal::Unplanned)?));
                }
                Submission::Transfer(transfer) if transfer.peer == rank => own.push(*transfer),
                Submission::Transfer(transfer) => others.push(*transfer),
            }
        }
        if !(own.is_empty() && others.is_empty()) {
            let mut batch = exchange::to_itself(&own).map_err(Refusal::Invalid)?;
            let pipes = self.pipes(takes, others.iter().map(exchange::way))?;
            let seat = (rank, self.planner.hosts.len());
            let (rest, record) = exchange::lower(&others, seat, self.terms.piece_bytes, &pipes);
            batch.append(rest);
            lowered.push((Arc::new(record), batch));
        }
        if !lock(&estate.books).ledger.has_room(lowered.len()) {
            return Err(Refusal::Invalid("too many calls are enqueued or in graphs".into()));
        }
        let keepsake = captured.contains(&true).then_some(keepsake);
        Ok(Draft { estate, wake: &self.wake, on, keepsake, calls: lowered })
    }

    /// Waits for every call that was not captured, or until the rank [has
    /// stopped](Self::has_stopped).
    pub fn synchronize(&self) -> Result<(), String> {
        let estate = self.estate().clone();
        // A device that stops is no longer running, so the stop is read last. In the other order,
        // one that stopped between the reads would look idle, and the wait would block on its held
        // stream.
        if !(estate.is_running() || estate.is_in_graphs() || self.has_stopped()) {
            return estate.synchronize();
        }
        let waited = wait_unless(move || estate.synchronize(), || self.has_stopped().then_some(()));
        waited.unwrap_or(Ok(()))
    }

    /// As [`Self::synchronize`], and also for the work that is on `stream`, which must not be
    /// capturing.
    ///
    /// # Safety
    /// The stream must be of this rank's device.
    pub unsafe fn synchronize_stream(&self, stream: usize) -> Result<(), Refusal> {
        {
            let _quiet = graveyard::forbid();
            let mut queue = lock(&self.estate().queue);
            // SAFETY: the caller promises that the stream is the device's.
            let is_captured = unsafe { queue.retain(stream, Keepsake(Arc::new(0).into())) };
            if asked("look at a stream", is_captured).map_err(Refusal::Device)? {
                let rule = "a graph cannot capture a call on pageable host memory; use the \
                            device's own memory, or managed or pinned memory";
                return Err(Refusal::Invalid(rule.into()));
            }
            // A batch that does nothing ends after the stream's work, and the queue can be waited
            // for.
            let marker = [DeviceOp::Advance { by: 0 }];
            // SAFETY: as above, and the batch has no address.
            let enqueued = unsafe { queue.enqueue(stream, marker[..].into()) };
            asked("wait for a stream", enqueued).map_err(Refusal::Device)?;
        }
        self.synchronize().map_err(Refusal::Device)
    }

    /// A handle on whether its streams are held.
    pub fn hold_handle(&self) -> HoldHandle {
        HoldHandle(Arc::downgrade(self.estate()))
    }

    /// Lets the streams go on from the calls that have been enqueued, if those fail or have failed.
    pub fn release(&self) -> Release {
        Release::begin(self.estate().clone())
    }

    /// Notes that the program knows of the failure, so that a held stream gets no deadline.
    pub fn acknowledge_failure(&self) {
        self.estate().hold.acknowledge();
    }

    /// Whether the program has acknowledged the failure, or has released its calls.
    pub fn is_failure_known(&self) -> bool {
        self.estate().hold.is_failure_known()
    }

    /// Whether a failure has ended some call before its output was complete.
    pub fn has_cut_calls_short(&self) -> bool {
        self.estate().has_cut_calls_short()
    }

    /// Whether the device passes the calls that have been enqueued within `limit`.
    pub fn passes_calls_within(&self, limit: Duration) -> bool {
        let (estate, start) = (self.estate().clone(), Instant::now());
        let is_overdue = || (start.elapsed() > limit).then_some(());
        matches!(wait_unless(move || estate.synchronize(), is_overdue), Ok(Ok(())))
    }

    /// Waits until this rank's calls are over and its peers have what it sent, or the engine fails,
    /// as it does at its deadline. A call that fails does not hold its stream.
    pub fn finish(&self) {
        let estate = self.estate();
        let is_sound = self.release().wait().is_ok();
        estate.hold.close();
        estate.neighbours.values().for_each(|neighbour| neighbour.announce(Stage::Leaving));
        estate.is_leaving.store(is_sound, Ordering::Release);
        (self.wake)();
        let start = Instant::now();
        while is_sound && !estate.is_settled.load(Acquire) && !estate.is_aborted() {
            thread::sleep((start.elapsed() / 8).min(PATIENCE / 10));
        }
        let was_settled = estate.is_settled.swap(true, Ordering::Release);
        estate.has_failed.store(!was_settled, Ordering::Release);
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        let Some(estate) = self.estate.take() else { return };
        graveyard::bury(estate);
        let start = Instant::now();
        while graveyard::sweep() && start.elapsed() < PATIENCE {
            thread::sleep(PATIENCE / 50);
        }
    }
}
