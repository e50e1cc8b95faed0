//! How many control messages a late rank causes, and which rank the others blame, on a simulated
//! clock.

use std::{
    ptr,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use oxccl_abi::{Call, Collective, DataType};
use oxccl_engine::{CollArgs, CommError, Engine, ErrorKind, RequestId};

use crate::one_thread::engines;

const LATE: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(600);

fn submit(engine: &mut Engine, collective: Collective) -> RequestId {
    let call = Call::new(collective, DataType::U8, 0);
    let nothing = ptr::dangling_mut();
    let args = CollArgs::new(call, nothing, nothing);
    // SAFETY: the call has no elements.
    unsafe { engine.submit_collective(&args) }
}

/// Polls the engines that `is_running`, from `start` on the simulated clock, until `end`.
fn run_engines(
    engines: &mut [Engine],
    is_running: impl Fn(usize) -> bool,
    start: Instant,
    end: Instant,
) {
    let running = Vec::from_iter((0..engines.len()).filter(|&rank| is_running(rank)));
    let ticks = (0..).map(|tick| start + Duration::from_millis(250) * tick);
    for now in ticks.take_while(|&now| now <= end) {
        let mut advance = |moved: bool, rank: usize| {
            let engine = &mut engines[rank];
            moved | (engine.has_work() && engine.poll() | engine.tick(now))
        };
        while running.iter().copied().fold(false, &mut advance) {}
    }
}

/// Has all but the late rank of `size` wait in a barrier until they fail. The `silent` ranks enter
/// it too, and then neither run nor answer. It returns the others' errors, and the control messages
/// sent.
fn wait_for_the_late_rank(size: usize, silent: &[usize]) -> (Vec<CommError>, usize) {
    let (mut engines, exchange) = engines(size, "", |_| {});
    let start = Instant::now();
    engines.iter_mut().for_each(|engine| _ = submit(engine, Collective::BARRIER));
    run_engines(&mut engines, |_| true, start, start);

    exchange.messages.store(0, Relaxed);
    for rank in (0..size).filter(|&rank| rank != LATE) {
        engines[rank].set_timeout(Some(TIMEOUT));
        submit(&mut engines[rank], Collective::BARRIER);
    }
    run_engines(&mut engines, |_| true, start, start);
    silent.iter().for_each(|&rank| exchange.is_silent[rank].store(true, Relaxed));
    let is_running = |rank| !silent.contains(&rank);
    run_engines(&mut engines, is_running, start, start + TIMEOUT + Duration::from_secs(15));

    let waiting = (0..size).filter(|&rank| rank != LATE && is_running(rank));
    let failures = waiting.map(|rank| engines[rank].failure().expect("it timed out").clone());
    (failures.collect(), exchange.messages.load(Relaxed))
}

#[test]
fn a_late_rank_costs_a_few_messages_a_rank_for_a_warning_and_a_timeout_together() {
    for size in [16, 128] {
        let (failures, messages) = wait_for_the_late_rank(size, &[]);
        println!("{messages} control messages among {size} ranks");
        assert!(messages <= 20 * size, "{messages} control messages among {size} ranks");
        for failure in failures {
            assert_eq!((failure.kind, failure.rank), (ErrorKind::Timeout, LATE), "{failure}");
            assert!(!failure.text.contains("not answering"), "{failure}");
        }
    }
}

#[test]
fn ranks_that_do_not_answer_are_named_after_the_late_one_and_cost_n_log_n_messages() {
    const SIZE: usize = 128;
    // The root of the status query's tree, an inner rank, and the late rank's neighbours.
    for silent in [&[0][..], &[64], &[0, 4, 6, 64]] {
        let (failures, messages) = wait_for_the_late_rank(SIZE, silent);
        println!("{messages} control messages with {silent:?} silent");
        assert!(messages <= 12 * SIZE * SIZE.ilog2() as usize, "{messages} with {silent:?} silent");
        for failure in failures {
            let (late, _) = failure.text.split_once("not answering").expect("some are silent");
            assert!(late.contains("waiting for rank 5 (not arrived"), "{failure}");
            assert_eq!(failure.rank, LATE, "{failure}");
        }
    }
}

#[test]
fn a_late_rank_that_makes_another_call_and_waits_for_nobody_is_found_out_at_once() {
    let (mut engines, _) = engines(2, "", |_| {});
    let start = Instant::now();
    submit(&mut engines[0], Collective::BARRIER);
    let arrival = start + Duration::from_secs(300);
    run_engines(&mut engines, |_| true, start, arrival);
    assert_eq!(engines[0].failure(), None);

    // With no elements it sends and receives nothing, so no frame meets the wrong call.
    submit(&mut engines[1], Collective::BROADCAST);
    run_engines(&mut engines, |_| true, arrival, arrival);
    assert_eq!(engines[0].failure().map(|failure| failure.kind), Some(ErrorKind::Mismatch));
}
