//! The simulator agrees with times worked out by hand, and reports keep names as text.

use oxccl_abi::{
    Action, BUFFERED_BYTES, Call, Collective, DataType, Facts, LinkCost, Operand, Place, Plan, Step,
};
use oxccl_inspect::{
    Format, ReceivedMessage, Report, SIMULATED_ROUNDS, Simulation, SimulationError, simulate,
};

const LOCAL: Operand = Operand { place: Place::OUTPUT, wide: false, at: 0 };
/// A message that is too large to be buffered, and takes 8 s on any link.
const LARGE: usize = 2 * BUFFERED_BYTES;

fn peer(at: usize) -> Operand {
    Operand { place: Place::PEER, at, ..LOCAL }
}

fn copy(from: Operand, output: Operand, count: usize, after: &[usize]) -> Step {
    Step {
        action: Action::COPY,
        inputs: vec![from].into(),
        output,
        count,
        after: after.into(),
        lag: 0,
    }
}

fn send(to: usize, count: usize) -> Step {
    copy(LOCAL, peer(to), count, &[])
}

fn receive(from: usize, count: usize) -> Step {
    copy(peer(from), LOCAL, count, &[])
}

/// Round figures, for a call of bytes.
fn facts(hosts: &[u32]) -> Facts<'_> {
    let mut facts = Facts::new(hosts, true);
    facts.near = LinkCost { latency: 10.0, overhead: 1.0, bandwidth: 1024.0 };
    facts.far = LinkCost { latency: 100.0, ..facts.near };
    facts.memory_bandwidth = 4096.0;
    facts.crowding = 1.0;
    facts
}

fn run(facts: &Facts<'_>, steps: &[Vec<Step>]) -> Result<Simulation, SimulationError> {
    let plan = |rank: usize| Plan {
        steps: steps[rank].clone().into(),
        chunk: LARGE,
        scratch: 0,
        wide_scratch: 0,
    };
    let call = Call::new(Collective::ALL_REDUCE, DataType::U8, 0);
    simulate(&call, facts, None, &Vec::from_iter(0..steps.len()), |rank| Ok(plan(rank)))
}

fn times(facts: &Facts<'_>, steps: &[Vec<Step>]) -> Vec<Vec<(f64, f64)>> {
    run(facts, steps).unwrap().timelines.into_iter().map(|timeline| timeline.steps).collect()
}

#[test]
fn a_small_send_is_buffered_and_a_large_one_waits_for_its_receiver() {
    let one = |hosts, count| times(&facts(hosts), &[vec![send(1, count)], vec![receive(0, count)]]);
    assert_eq!(one(&[0, 0], BUFFERED_BYTES), [[(0.0, 3.0)], [(13.0, 16.0)]]);
    assert_eq!(one(&[0, 0], LARGE), [[(0.0, 30.0)], [(15.0, 20.0)]]);
    assert_eq!(one(&[0, 1], LARGE), [[(0.0, 210.0)], [(109.0, 110.0)]]);
}

#[test]
fn only_the_first_send_of_a_multicast_pays_for_the_copy() {
    let last_arrival = |second: Step| {
        let steps =
            [vec![send(1, LARGE), second], vec![receive(0, LARGE)], vec![receive(0, LARGE)]];
        times(&facts(&[0, 0, 0]), &steps)[2][0].0
    };
    assert_eq!(last_arrival(send(2, LARGE)), 16.0);
    assert_eq!(last_arrival(copy(Operand { at: LARGE, ..LOCAL }, peer(2), LARGE, &[]),), 20.0);
}

#[test]
fn a_message_within_a_domain_takes_the_domains_link() {
    let arrival = |numbers: &[u32]| {
        let mut domains = facts(numbers);
        domains.near.latency = 1.0;
        let steps = [send(1, LARGE), receive(0, LARGE)];
        let plan = |rank: usize| {
            Ok(Plan {
                steps: vec![steps[rank].clone()].into(),
                chunk: LARGE,
                scratch: 0,
                wide_scratch: 0,
            })
        };
        let call = Call::new(Collective::BROADCAST, DataType::U8, LARGE);
        simulate(&call, &facts(&[0, 0]), Some(&domains), &[1], plan).unwrap().timelines[0].steps[0]
            .0
    };
    assert_eq!([arrival(&[0, 0]), arrival(&[0, 1])], [6.0, 15.0]);
}

#[test]
fn a_processor_does_one_thing_at_a_time_and_is_slowed_by_oversubscription() {
    let sum = Step { action: Action::REDUCE, inputs: vec![LOCAL; 3].into(), ..receive(0, LARGE) };
    let steps = [vec![copy(LOCAL, LOCAL, LARGE, &[]), sum]];
    let mut facts = facts(&[0]);
    assert_eq!(times(&facts, &steps), [[(0.0, 2.0), (2.0, 6.0)]]);
    facts.crowding = 2.0;
    assert_eq!(run(&facts, &steps).unwrap().seconds, 12.0);
}

#[test]
fn the_ranks_of_a_host_share_its_nic_each_way() {
    let steps = [send(2, LARGE), send(3, LARGE), receive(0, LARGE), receive(1, LARGE)];
    let last = |hosts| times(&facts(hosts), &steps.clone().map(|step| vec![step]))[3][0].1;
    assert_eq!(last(&[0, 1, 2, 3]), 110.0);
    assert_eq!(last(&[0, 0, 1, 2]), 118.0);
    assert_eq!(last(&[0, 1, 2, 2]), 118.0);
    assert_eq!(last(&[0, 1, 1, 0]), 110.0);
}

#[test]
fn a_fifth_round_waits_until_the_first_is_complete() {
    let steps = [vec![send(1, 5 * LARGE)], vec![receive(0, 5 * LARGE)]];
    let work = &run(&facts(&[0, 1]), &steps).unwrap().timelines[0].work;
    assert_eq!(Vec::from_iter(work.iter().map(|work| work.1)), [0.0, 1.0, 2.0, 3.0, 210.0]);
}

#[test]
fn messages_are_matched_by_time_and_then_position() {
    let late = Step { lag: 1, ..send(1, 0) };
    let steps = [vec![late, send(1, 0), send(1, 0)], vec![receive(0, 0); 3]];
    let wanted = [(0, 1), (1, 2), (2, 0)].map(|(step, peer_step)| ReceivedMessage {
        step,
        peer: 0,
        peer_step,
    });
    assert_eq!(run(&facts(&[0, 0]), &steps).unwrap().timelines[1].messages, wanted);
}

#[test]
fn plans_that_cannot_finish_are_named() {
    let facts = facts(&[0, 0]);
    let swap = |count| [1, 0].map(|to| vec![send(to, count), copy(peer(to), LOCAL, count, &[0])]);
    assert!(run(&facts, &swap(BUFFERED_BYTES)).is_ok());
    assert_eq!(run(&facts, &swap(LARGE)), Err(SimulationError::Deadlock { rank: 0, step: 0 }));
    let unheard = [vec![], vec![send(0, 1)]];
    assert_eq!(run(&facts, &unheard), Err(SimulationError::Unmatched { from: 1, to: 0 }));
}

#[test]
fn plans_past_the_budget_are_refused() {
    let long = copy(LOCAL, LOCAL, (SIMULATED_ROUNDS + 1) * LARGE, &[]);
    assert_eq!(run(&facts(&[0]), &[vec![long]]), Err(SimulationError::TooLarge));
}

#[test]
fn an_algorithms_name_stays_text() {
    let name = "<b>&lt;\"\\N\n\u{1b}";
    let call = Call::new(Collective::BARRIER, DataType::U8, 0);
    let protocol = oxccl_abi::Protocol::LL;
    let choice = oxccl_select::Choice {
        algorithm: 0,
        protocol,
        chunk_bytes: 0,
        seconds: 0.0,
        fallback: None,
    };
    let report = Report::new(&call, &facts(&[0]), name, &choice);
    assert!(report.render(Format::Text).contains(r#"<b>&lt;"\N  ,"#));
    assert!(report.render(Format::Svg).contains(r#"&lt;b&gt;&amp;lt;"\N  ,"#));
    assert!(report.render(Format::Dot).contains(r#"<b>&amp;lt;\"\\N  ,"#));
    let json: serde_json::Value = serde_json::from_str(&report.render(Format::Json)).unwrap();
    assert_eq!(json["algorithm"], name);
}
