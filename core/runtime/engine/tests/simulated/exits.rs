//! A rank that exits without dropping its communicator cannot resend anything. Its peer must still
//! get every message whose send had completed.

use std::time::Duration;

use oxccl_link::LinkEvent;

use crate::{
    calls::ScenarioStep,
    job::{Scenario, SimJob},
    network::Health,
    networks::{job, outage},
};

/// The elements in the smallest message that counts towards widening a link.
const LARGE: usize = 16 << 10;

fn on_ip(scenario: &mut Scenario) {
    scenario.algorithm = Some(("direct", 1 << 20));
    scenario.is_ip = [true; 2];
    scenario.net_options.encrypt = None;
}

/// Two ranks make four all-reduces. Then either rank makes `calls` broadcasts of `count` elements,
/// and exits.
fn broadcasts(seed: u64, calls: usize, count: usize) -> SimJob {
    let root = seed as usize % 2;
    let mut job = job(seed, 2, (4, 100), on_ip);
    job.steps.extend((0..calls).map(|_| ScenarioStep::broadcast(count, root)));
    job.ranks[root].exits_at_once = true;
    job.world.lock().capacity = Some(4 << 20);
    job
}

#[test]
fn the_only_message_arrives_even_if_its_receiver_is_still_connecting() {
    for seed in 0..100 {
        let mut job = broadcasts(seed, 1, 2);
        job.steps.drain(..4);
        assert_eq!(job.run_to_any_end(|_, _| {}), None, "seed {seed}");
    }
}

#[test]
fn the_last_messages_arrive_even_if_their_acknowledgements_cannot_be_sent() {
    for seed in 0..40 {
        let mut job = broadcasts(seed, 40, [2, 4000][seed as usize / 2 % 2]);
        assert_eq!(job.run_to_any_end(|_, _| {}), None, "seed {seed}");
    }
}

#[test]
fn the_last_messages_arrive_even_if_the_link_is_about_to_widen() {
    let mut widened = 0;
    for seed in 0..100 {
        // The link asks to widen after 64 such calls.
        let mut job = broadcasts(seed, 64 + seed as usize / 2 % 6, LARGE);
        assert_eq!(job.run_to_any_end(|_, _| {}), None, "seed {seed}");
        widened += usize::from(job.ranks[0].connections == 8);
    }
    assert!((1..100).contains(&widened), "{widened}");
}

#[test]
fn the_last_messages_arrive_even_if_the_link_is_about_to_return_to_a_path() {
    let mut returned = 0;
    for seed in 0..400 {
        let mut job = broadcasts(seed, 1 + seed as usize / 2 % 12, 2);
        let failure = job.run_to_any_end(outage(1, Health::Reset, Duration::from_secs(1)));
        assert_eq!(failure, None, "seed {seed}");
        let events = &job.world.lock().events;
        returned += usize::from(events.contains(&(0, LinkEvent::Returned)));
    }
    assert!((1..400).contains(&returned), "{returned}");
}

#[test]
fn a_request_to_widen_is_withdrawn_if_the_receiver_is_busy() {
    const BUSY: Duration = Duration::from_secs(60);
    for seed in (0..20).step_by(2) {
        // After one more all-reduce, rank 1 is busy. Rank 0 has room to copy all that it still sends.
        let mut job = broadcasts(seed, 67, LARGE);
        job.steps.insert(4 + 62, ScenarioStep::all_reduce(2));
        job.ranks[1].busy_after = Some((4 + 62 + 1, BUSY));
        assert_eq!(job.run_to_any_end(|_, _| {}), None, "seed {seed}");
        assert!(job.ranks[0].step_ended + BUSY / 2 < job.ranks[1].step_ended, "seed {seed}");
        assert_eq!(job.ranks[0].connections, 1, "seed {seed}");
    }
}

#[test]
fn a_link_widens_although_no_send_waits_for_an_acknowledgement() {
    for seed in 0..10 {
        let job = job(seed, 2, (300, LARGE), on_ip);
        let world = job.world.clone();
        assert_eq!(job.run().connections, 8, "seed {seed}");
        assert_eq!(world.lock().events, [], "seed {seed}");
    }
}
