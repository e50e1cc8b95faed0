//! Schedules, run on a model of devices that has only flags.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, RNone, ROption, RStr, RString},
};
use oxccl_abi::{
    Call, Collective, DEVICE_SOURCES, DataType, DeviceOp, DeviceOperand, Facts, Host, HostArc,
    LogLevel, Plan, PluginKind, ReduceOp,
};
use oxccl_engine::Job;
use oxccl_plan::Chooser;

use crate::{
    batch::{Batch, Reduction},
    flag::{Address, Words},
    launch::share,
    pipe::{Lane, Pipe, Route, Way},
    schedule::{self, Schedule},
    terms::{Company, Terms},
};

#[derive(Clone)]
struct Silent;

impl Host for Silent {
    fn setting(&self, _: RStr<'_>) -> ROption<RString> {
        RNone
    }

    fn address(&self) -> ROption<RString> {
        RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

fn chooser() -> Chooser {
    let plugins = oxccl_loader::Plugins::search(&[], &[&oxccl_algorithms::ENTRY]);
    let plugin = &plugins.providing(PluginKind::ALGORITHM).next().unwrap().plugin;
    Chooser::new(plugin.algorithms(HostArc::from_ptr(RArc::new(Silent), TD_Opaque)).unwrap().into())
}

/// A rank's operations, and the flags that start raised.
fn lower(
    plan: Plan,
    call: &Call<'static>,
    (rank, size): (usize, usize),
    terms: &Terms,
) -> (Batch, Vec<u64>) {
    let pipe = |way: Way| {
        let (from, to) = if way.sends { (rank, way.peer) } else { (way.peer, rank) };
        let flags = Address::on_device(((from * size + to) * Lane::FLAG_BYTES) as u64);
        // SAFETY: only the device's addresses of these flags are used.
        (
            way,
            Pipe::new(way, Route::Mapped, terms, unsafe { Words::new(flags) }, Address::default()),
        )
    };
    let pipes: BTreeMap<Way, Pipe> = schedule::ways(&plan).map(pipe).collect();
    let nowhere = std::ptr::null_mut();
    let job = Job { call: *call, input: nowhere, output: nowhere, factor: [0; 8], combine: None };
    let schedule = Schedule::new(plan, call, size, String::new(), &pipes);
    let outgoing = pipes.values().filter(|pipe| pipe.way.sends);
    let free = outgoing.flat_map(Pipe::gates).map(|flag| flag.device()).collect();
    (schedule.lower(&job, None, 0, terms.scratch_bytes()).unwrap(), free)
}

/// Runs every rank as far as it goes, and says whether all ended.
fn ends(ranks: &[(Batch, Vec<u64>)]) -> bool {
    let mut raised: HashMap<u64, u64> = ranks.iter().flat_map(|r| &r.1).map(|&f| (f, 1)).collect();
    let mut left: Vec<_> = ranks.iter().map(|rank| rank.0.ops().into_iter().peekable()).collect();
    let mut may_pass = |op: &DeviceOp<'_>| match *op {
        DeviceOp::Signal { flag, stamp } => {
            assert_eq!(raised.insert(flag, stamp.value), None, "a flag is raised twice");
            true
        }
        DeviceOp::Wait { flag, expected } => {
            let check = |value: &u64| assert!([0, *value].contains(&expected.value));
            raised.remove(&flag).inspect(check).is_some()
        }
        _ => true,
    };
    let mut run = |ops: &mut std::iter::Peekable<_>| {
        std::iter::from_fn(|| ops.next_if(&mut may_pass)).count()
    };
    while left.iter_mut().map(&mut run).sum::<usize>() > 0 {}
    left.iter_mut().all(|ops| ops.peek().is_none())
}

/// The checker proves plans for steps that run at once. A stream runs them one after another, and
/// so needs its pipes to be deep enough.
#[test]
fn no_algorithm_deadlocks_in_the_order_of_a_stream() {
    const CHUNK: usize = 4096;
    let (mut chooser, mut seen) = (chooser(), BTreeSet::new());
    chooser.chunk_bytes = Some(CHUNK);
    let placements: [&[usize]; 11] = [
        &[2],
        &[3],
        &[7],
        &[8],
        &[1, 1],
        &[1; 9],
        &[4, 4],
        &[8, 1, 1],
        &[1, 1, 18],
        &[2, 3, 1, 2],
        &[1, 1, 6, 1],
    ];
    for placement in placements {
        let hosts = (0..).zip(placement).flat_map(|(host, &ranks)| vec![host; ranks]);
        let hosts: Vec<u32> = hosts.collect();
        let (facts, size) = (Facts::new(&hosts, true), hosts.len());
        let company = Company {
            ranks: size,
            is_on_one_host: placement.len() == 1,
            all_have_devices: true,
            all_share_memory: false,
        };
        let terms = Terms::new(company, None);
        for &collective in Collective::ALL.iter().filter(|collective| !collective.is_uneven()) {
            let is_whole = collective.is_rooted() || collective == Collective::ALL_REDUCE;
            let rounds = if is_whole { 20 * size } else { 10 };
            let count = if collective == Collective::BARRIER { 0 } else { rounds * CHUNK / 4 };
            let mut call = Call::new(collective, DataType::F32, count);
            call.root = usize::from(collective.is_rooted());
            let mut choices = chooser.candidates(&call, &facts).unwrap();
            choices.dedup_by_key(|choice| choice.algorithm);
            for choice in choices {
                let rank = |rank| {
                    let fitted = terms.fit(&call, (&chooser, &facts), rank, choice.clone());
                    Some(lower(fitted.unwrap()?.1, &call, (rank, size), &terms))
                };
                let ranks: Vec<_> = (0..size).filter_map(rank).collect();
                let name = chooser.name(&choice);
                assert!([0, size].contains(&ranks.len()), "ranks disagree on whether {name} fits");
                assert!(ends(&ranks), "{name} deadlocks in {collective} on {placement:?}");
                seen.extend(ranks.first().map(|_| name));
            }
        }
    }
    assert_eq!(seen, chooser.names().into_iter().collect());
}

#[test]
fn devices_of_one_host_reduce_straight_from_all_peers_in_few_rounds() {
    let chooser = chooser();
    for (ranks, bytes, most_rounds) in
        [(2, 64 << 20, 4), (4, 1024, 1), (8, 1024, 1), (8, 1 << 20, 1), (8, 64 << 20, 4)]
    {
        let company =
            Company { ranks, is_on_one_host: true, all_have_devices: true, all_share_memory: true };
        let (terms, hosts) = (Terms::new(company, None), vec![0; ranks]);
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, bytes / 4);
        let (choice, plan) = terms.plan(&call, (&chooser, &Facts::new(&hosts, true)), 0).unwrap();
        let widest = plan.steps.iter().map(|step| step.inputs.len()).max();
        let (name, rounds) = (chooser.name(&choice), plan.rounds());
        assert!(
            widest == Some(ranks) && rounds <= most_rounds,
            "{bytes} bytes among {ranks} take {rounds} rounds of {name}"
        );
    }
}

#[test]
fn a_short_batch_is_enqueued_whole_in_the_first_turn_of_a_group() {
    assert_eq!(share(9, 0, 100), 0..9);
    for (len, turns) in [(9, 100), (5000, 1), (5000, 40), (5000, 100)] {
        assert!((0..turns).flat_map(|turn| share(len, turn, turns)).eq(0..len));
    }
}

#[test]
fn a_reduction_of_very_many_sources_keeps_its_brackets() {
    /// A range splits at the largest power of two below its length.
    fn bracket(terms: &[String]) -> String {
        let [_, _, ..] = terms else { return terms[0].clone() };
        let (left, right) = terms.split_at(terms.len().next_power_of_two() / 2);
        format!("({} {})", bracket(left), bracket(right))
    }
    const SPARE: u64 = 1 << 20;
    let (data_type, op) = (DataType::F16, ReduceOp::AVERAGE);
    let call = Call::new(Collective::ALL_REDUCE, data_type, 3);
    for size in [DEVICE_SOURCES, DEVICE_SOURCES + 1, 3 * DEVICE_SOURCES + 7] {
        let at = |address| DeviceOperand { address, wide: false };
        let sources = (0..size as u64).map(at).collect();
        let whole = Reduction { target: at(0), sources, count: 3, data_type, op, divisor: 9 };
        assert_eq!(
            schedule::in_groups(whole.clone(), &call, (SPARE, 11)).is_some(),
            size <= DEVICE_SOURCES
        );
        let names: Vec<String> = (0..size).map(|source| source.to_string()).collect();
        let mut memory: HashMap<u64, String> = (0..).zip(names.clone()).collect();
        for part in schedule::in_groups(whole, &call, (SPARE, 48)).unwrap() {
            let is_last = part.target.address == 0;
            assert!(part.sources.len() <= DEVICE_SOURCES);
            assert_eq!(
                (part.target.wide, part.divisor),
                if is_last { (false, 9) } else { (true, 0) }
            );
            let terms: Vec<_> = part.sources.iter().map(|s| memory[&s.address].clone()).collect();
            memory.insert(part.target.address, bracket(&terms));
        }
        assert_eq!(memory[&0], bracket(&names));
    }
}
