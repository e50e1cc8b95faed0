//! Threads that share a large copy or reduction with the calling thread, for a rank that has
//! several cores. [`Workers::split`] is the entry point.
//!
//! The work is cut into pieces, and each thread claims one piece at a time. The caller claims
//! pieces too, and waits only for those that a worker has begun. So a worker whose core is busy
//! with the program's own threads does not delay the call.

mod task;

use std::{
    cell::Cell,
    ops::Range,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use oxccl_os::Process;

use crate::task::TaskSlot;

/// The least memory traffic, in bytes read and written, that is worth sharing. It takes one core
/// about 10 µs, and handing out the pieces takes under 1 µs.
const MIN_SPLIT_TRAFFIC: usize = 512 << 10;

/// How long a worker looks for more pieces before it sleeps. It covers the gaps within a call.
const STAY_AWAKE: Duration = Duration::from_micros(100);

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Stops the calling thread from ever using workers. A thread that runs calls in the background
/// does this, because the program is computing on the rank's cores meanwhile.
pub fn mark_background_thread() {
    IS_BACKGROUND.set(true);
}

/// A rank's worker threads, which start on first need. The default has none.
#[derive(Default)]
pub struct Workers {
    /// The most workers. The calling thread is not one of them.
    most: usize,
    /// Locked for the length of a split, so that one caller at a time has the workers.
    started: Mutex<Option<StartedWorkers>>,
}

struct StartedWorkers {
    slot: Arc<TaskSlot>,
    threads: Vec<JoinHandle<()>>,
    owner: Process,
}

/// It is not inlined, since the compiler would look up the thread's storage even for a small copy.
#[inline(never)]
fn is_background() -> bool {
    IS_BACKGROUND.get()
}

impl Workers {
    /// Workers that bring a call up to this many `threads`, with the caller's.
    pub fn new(threads: usize) -> Self {
        Self { most: threads.saturating_sub(1), started: Mutex::default() }
    }

    /// Whether work that reads and writes `traffic` bytes should go to [`Self::split`].
    #[inline]
    pub fn gain_on(&self, traffic: usize) -> bool {
        self.most > 0 && traffic >= MIN_SPLIT_TRAFFIC && !is_background()
    }

    /// Runs `work` on ranges that together cover `0..len`, and returns when all are done. Each
    /// range starts at a multiple of `piece`.
    ///
    /// # Panics
    /// If `work` panics on any thread.
    pub fn split(&self, len: usize, piece: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let Ok(mut started) = self.started.try_lock() else { return work(0..len) };
        let StartedWorkers { slot, threads, .. } = started.get_or_insert_with(|| self.start());
        let run_piece = |index: usize| work(index * piece..len.min((index + 1) * piece));
        let wake = || threads.iter().for_each(|worker| worker.thread().unpark());
        let has_panicked = slot.run(len.div_ceil(piece), &run_piece, wake);
        drop(started);
        assert!(!has_panicked, "a piece of a copy or reduction panicked");
    }

    /// Workers inherit the caller's cores, which the program may have narrowed since start-up. If
    /// the system refuses a thread, the call does without it.
    #[cold]
    fn start(&self) -> StartedWorkers {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
        let slot = Arc::<TaskSlot>::default();
        let spawn = |_| {
            let slot = slot.clone();
            thread::Builder::new().name("oxccl-worker".into()).spawn(move || serve(&slot)).ok()
        };
        let threads = (0..self.most.min(cores.saturating_sub(1))).map_while(spawn).collect();
        StartedWorkers { slot, threads, owner: Process::current() }
    }
}

/// A worker's loop. It yields while it is awake, so that any other thread can have its core.
fn serve(slot: &TaskSlot) {
    let mut last_piece = Instant::now();
    while !slot.is_closed() {
        if slot.help() {
            last_piece = Instant::now();
        } else if last_piece.elapsed() < STAY_AWAKE {
            thread::yield_now();
        } else {
            thread::park();
            last_piece = Instant::now();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // A forked child has none of the threads, and may have inherited a locked mutex.
        let Some(started) = self.started.get_mut().ok().and_then(Option::take) else { return };
        if !started.owner.is_current() {
            return std::mem::forget(started);
        }
        started.slot.close();
        for worker in started.threads {
            worker.thread().unpark();
            worker.join().expect("a worker catches the panics of its pieces");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        panic::{AssertUnwindSafe, catch_unwind},
        sync::atomic::{AtomicU8, Ordering::Relaxed},
    };

    use oxccl_os::lock;

    use super::*;

    #[test]
    fn every_position_is_worked_on_once_even_with_two_callers() {
        let workers = Workers::new(4);
        let split_many = || {
            for len in (0..2000).map(|call| call % 97) {
                let visits = Vec::from_iter((0..len).map(|_| AtomicU8::new(0)));
                workers.split(len, 8, &|range| {
                    assert!(range.start.is_multiple_of(8));
                    visits[range].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                });
                assert!(visits.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(split_many);
            split_many();
        });
    }

    /// The threads that take part in a task whose pieces each last a millisecond.
    fn threads_used(workers: &Workers) -> usize {
        let seen = Mutex::new(HashSet::new());
        workers.split(200, 1, &|_| {
            lock(&seen).insert(thread::current().id());
            thread::sleep(Duration::from_millis(1));
        });
        lock(&seen).len()
    }

    #[test]
    fn there_are_never_more_threads_than_were_asked_for_or_than_the_caller_has_cores() {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        assert_eq!(threads_used(&Workers::new(1)), 1);
        assert_eq!(threads_used(&Workers::new(2)), 2.min(allowed.count() as usize));
        let mut one_core = rustix::thread::CpuSet::new();
        one_core.set((0..).find(|&core| allowed.is_set(core)).unwrap());
        rustix::thread::sched_setaffinity(None, &one_core).unwrap();
        assert_eq!(threads_used(&Workers::new(8)), 1);
    }

    #[test]
    fn only_large_work_in_the_foreground_is_split() {
        assert!(!Workers::default().gain_on(usize::MAX));
        let workers = Workers::new(2);
        assert!(workers.gain_on(MIN_SPLIT_TRAFFIC) && !workers.gain_on(MIN_SPLIT_TRAFFIC - 1));
        mark_background_thread();
        assert!(!workers.gain_on(usize::MAX));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_workers_carry_on() {
        let workers = Workers::new(2);
        let failing = || workers.split(50, 1, &|range| assert_ne!(range.start, 7));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
        assert_eq!(threads_used(&workers), cores.min(2));
    }
}
