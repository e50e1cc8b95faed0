//! Scripted troubles of real networks: outages, a wrong MTU, long delays and capped flows.

use std::time::Duration;

use oxccl_engine::ErrorKind;
use oxccl_link::{LinkEvent, NetOptions};

use crate::{
    calls::ScenarioStep,
    job::{Scenario, SimJob},
    network::{Health, SimWorld},
};

const SECOND: Duration = Duration::from_secs(1);

/// A job of `size` hosts with one rail on each of two networks, which makes `calls` all-reduces of
/// `count` elements.
pub(crate) fn job(
    seed: u64,
    size: u32,
    (calls, count): (usize, usize),
    change: fn(&mut Scenario),
) -> SimJob {
    let mut scenario = Scenario {
        hosts: (0..size).collect(),
        rails: Some(1),
        faults: Vec::new(),
        checksum: false,
        net_options: NetOptions::default(),
        ..Scenario::of(seed)
    };
    change(&mut scenario);
    let mut job = SimJob::new(scenario);
    job.steps = (0..calls).map(|_| ScenarioStep::all_reduce(count)).collect();
    job
}

/// Cuts rank 0 off from the first `networks` for `length`, once it has made two calls.
pub(crate) fn outage(
    networks: usize,
    health: Health,
    length: Duration,
) -> impl FnMut(&mut SimWorld, usize) + use<> {
    let mut began = None;
    move |world, calls| {
        if calls > 2 && began.is_none() {
            began = Some(world.now);
            world.cut(0, &|rail| rail.0 < networks, [health; 2]);
        }
        if began.is_some_and(|began| world.now > began + length) {
            world.cuts.clear();
        }
    }
}

#[test]
fn an_outage_of_30_seconds_on_every_path_is_ridden_out() {
    for seed in 0..12 {
        let health = [Health::Reset, Health::Silent][seed as usize % 2];
        let report = job(seed, 2, (6, 50_000), |_| {}).run_with(outage(2, health, 30 * SECOND));
        assert!(report.ending.starts_with("succeeded") && report.lasted > 30 * SECOND, "{seed}");
    }
}

#[test]
fn a_link_that_takes_a_minute_for_a_frame_keeps_its_connections() {
    for seed in 0..4 {
        let job = job(seed, 2, (1, 1 << 16), |scenario| {
            scenario.algorithm = Some(("oneshot", 1 << 20));
            scenario.net_options.encrypt = Some(scenario.rng.bool());
        });
        let world = job.world.clone();
        world.lock().latency = Duration::from_millis(100);
        world.lock().capacity = Some(200);
        let report = job.run();
        assert!(report.ending == "succeeded" && report.lasted > 60 * SECOND, "{report:?}");
        assert_eq!(world.lock().events, []);
    }
}

#[test]
fn an_outage_that_does_not_end_fails_the_call_and_names_both_adapters() {
    let report = job(0, 2, (6, 50_000), |scenario| scenario.expects_link_failure = true)
        .run_with(outage(2, Health::Reset, Duration::from_secs(9999)));
    let failure = report.failure.unwrap();
    assert!(failure.text.contains("network net1 on rail0 to rail0 failed"), "{failure}");
    assert!(report.lasted < 60 * SECOND, "{:?}", report.lasted);
}

#[test]
fn a_link_returns_to_the_better_network_once_that_is_back() {
    for seed in 0..8 {
        let health = [Health::Reset, Health::Silent][seed as usize % 2];
        let job = job(seed, 2, (250, 100), |_| {});
        let world = job.world.clone();
        assert_eq!(job.run_with(outage(1, health, 30 * SECOND)).ending, "succeeded on other paths");
        let world = world.lock();
        let of_rank_0 = world.events.iter().filter(|event| event.0 == 0).map(|event| event.1);
        assert_eq!(Vec::from_iter(of_rank_0), [LinkEvent::FailedOver, LinkEvent::Returned]);
        assert_eq!(world.pipes.last().unwrap().rail, (0, 0), "seed {seed}");
    }
}

#[test]
fn a_link_that_loses_its_last_path_tries_those_that_it_lost_before() {
    for (seed, health) in [(0, Health::Reset), (1, Health::Silent)] {
        // The second network never works, which shows only once the first is given up.
        let mut first_network = outage(1, health, 30 * SECOND);
        let report = job(seed, 2, (6, 50_000), |_| {}).run_with(|world, calls| {
            first_network(world, calls);
            world.cut(0, &|rail| rail.0 == 1, [health; 2]);
        });
        assert!(report.ending.starts_with("succeeded"), "{seed}");
    }
}

#[test]
fn at_most_16_links_of_a_rank_widen_even_if_all_are_due_at_once() {
    let mut job = job(1, 20, (0, 0), |scenario| {
        scenario.algorithm = Some(("direct", 1 << 20));
        scenario.is_ip = [true; 2];
        scenario.net_options.encrypt = Some(false);
    });
    job.steps = (0..3).map(|_| ScenarioStep::broadcast(1 << 20, 0)).collect();
    job.world.lock().latency = Duration::from_millis(3);
    assert_eq!(job.run_to_any_end(|_, _| {}), None);
    assert_eq!(job.ranks.iter().skip(1).filter(|rank| rank.connections == 8).count(), 16);
}

#[test]
fn a_link_that_drops_large_packets_is_named_with_or_without_a_timeout() {
    for seed in 0..6 {
        let change: fn(&mut Scenario) = match seed % 2 {
            0 => |scenario| scenario.expects_link_failure = true,
            _ => |scenario| {
                scenario.expects_link_failure = true;
                scenario.timeout = Some(8 * SECOND);
            },
        };
        let report = job(seed, 3, (2, 50_000), change).run_with(|world, _| {
            world.drops_large_writes = true;
        });
        let failure = report.failure.unwrap();
        assert_eq!(failure.kind, ErrorKind::Transport, "{failure}");
        assert!(failure.text.contains("link between") && failure.text.contains("MTU"), "{failure}");
        assert!(report.lasted < 150 * SECOND, "{:?}", report.lasted);
    }
}

#[test]
fn a_late_rank_is_not_taken_for_a_stalled_link() {
    let mut job = job(0, 3, (2, 50_000), |scenario| scenario.timeout = Some(8 * SECOND));
    job.ranks[2].busy_until = 20 * SECOND;
    let failure = job.run_to_any_end(|_, _| {}).unwrap();
    assert_eq!((failure.kind, failure.rank), (ErrorKind::Timeout, 2), "{failure}");
}

/// A ring's all-reduce of 16 MiB of floats on links of 50 ms, by how much it keeps in flight.
fn long_link_run(size: u32, change: fn(&mut Scenario)) -> (Duration, Vec<Vec<u32>>) {
    let mut job = job(3, size, (0, 0), change);
    job.steps = vec![ScenarioStep::float_sum(4 << 20)];
    let mut world = job.world.lock();
    world.latency = Duration::from_millis(50);
    world.capacity = Some(64 << 20);
    drop(world);
    let report = job.run();
    assert_eq!(report.ending, "succeeded");
    (report.lasted, report.float_sums)
}

#[test]
fn a_long_link_is_kept_full_and_the_bits_do_not_change() {
    fn ring(scenario: &mut Scenario) {
        scenario.algorithm = Some(("ring", 64 << 10));
        scenario.is_ip = [false; 2];
    }
    for size in [2, 3] {
        let (short, bits) = long_link_run(size, ring);
        let (long, same_bits) = long_link_run(size, |scenario| {
            ring(scenario);
            scenario.net_options.in_flight_bytes = 8 << 20;
        });
        // The times are those of the simulated clock.
        assert!(long * 3 < short, "{long:?} against {short:?}");
        assert!(bits == same_bits && bits.len() == size as usize);
    }
}

#[test]
fn a_busy_link_widens_on_an_ip_network_unless_the_user_has_chosen() {
    let connections = |calls, change: fn(&mut Scenario)| {
        let report = job(1, 2, (calls, 1 << 19), change).run();
        assert_eq!(report.ending, "succeeded");
        report.connections
    };
    fn ip(scenario: &mut Scenario) {
        scenario.algorithm = Some(("ring", 256 << 10));
        scenario.is_ip = [true; 2];
    }
    assert_eq!(connections(1, ip), 1);
    assert_eq!(connections(6, ip), 8);
    let of_other_network = connections(6, |scenario| {
        ip(scenario);
        scenario.is_ip = [false; 2];
        scenario.net_options.flows = Some(3);
    });
    let chosen = connections(6, |scenario| {
        ip(scenario);
        scenario.net_options.flows = Some(3);
    });
    assert_eq!((of_other_network, chosen), (1, 3));
}
