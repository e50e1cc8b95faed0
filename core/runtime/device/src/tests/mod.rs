//! Batches, run on a model of devices that has only flags, and what all schedules share.

mod kernel_plan_model;
mod kernel_plans;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, RNone, ROption, RStr, RString},
};
use oxccl_abi::{
    Call, Collective, DEVICE_SOURCES, DataType, DeviceOp, DeviceOperand, Facts, Host, HostArc,
    LogLevel, Plan, PluginKind, ReduceOp,
};
use oxccl_engine::CollArgs;
use oxccl_plan::Builder;
use oxccl_select::{Chooser, PlanTarget};
use oxccl_verify::{CheckError, DeviceLayout, Direction, Guarantee, SampleCall, check};

use crate::{
    batch::{Batch, ReduceArgs},
    batch_schedule::{self, BatchSchedule},
    buffer_config::{self, BufferConfig},
    fifo::{FLAG_BYTES, Fifo, FifoKey, Route},
    flag::{DualAddress, PinnedWords},
    launch::turn_range,
    messages::{self, PlanMessages},
};

#[derive(Clone)]
struct NoSettings;

impl Host for NoSettings {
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
    Chooser::new(
        plugin.algorithms(HostArc::from_ptr(RArc::new(NoSettings), TD_Opaque)).unwrap().into(),
    )
}

/// A rank's operations, and the flags that start raised.
fn lower(
    plan: Plan,
    call: &Call<'static>,
    (rank, size): (usize, usize),
    devices: &DeviceLayout,
) -> (Batch, Vec<u64>) {
    let buffers = &BufferConfig::new(devices, false);
    let fifo = |key: FifoKey| {
        let (from, to) = if key.sends { (rank, key.peer) } else { (key.peer, rank) };
        let flags = DualAddress::on_device(((from * size + to) * FLAG_BYTES) as u64);
        // SAFETY: only the device's addresses of these flags are used.
        (
            key,
            Fifo::new(
                key,
                Route::Mapped,
                buffers,
                unsafe { PinnedWords::new(flags) },
                DualAddress::default(),
            ),
        )
    };
    let fifos: BTreeMap<FifoKey, Fifo> = messages::fifo_keys(&plan).map(fifo).collect();
    let nowhere = std::ptr::null_mut();
    let args = CollArgs::new(*call, nowhere, nowhere);
    let messages =
        PlanMessages::new(&plan, call, oxccl_select::CallDescription::of(call).signature(), &fifos);
    let schedule = BatchSchedule::new(plan, call, size, messages);
    let outgoing = fifos.values().filter(|fifo| fifo.key.sends);
    let free = outgoing.flat_map(Fifo::wait_flags).map(|flag| flag.device()).collect();
    (schedule.lower(&args, None, 0, buffers.scratch_bytes).unwrap(), free)
}

/// Runs every rank as far as it goes, and says whether all ended.
fn runs_to_end(ranks: &[(Batch, Vec<u64>)]) -> bool {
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

/// Plans for a call of no elements, in which ranks exchange runs of empty messages. Some runs are
/// longer than a FIFO, and some receives are listed out of turn. The only possible flaw is a
/// deadlock.
fn random_plans(random: &mut fastrand::Rng, call: &Call<'_>, size: usize) -> Vec<Plan> {
    let mut channels = vec![Vec::new(); size];
    for _ in 0..random.usize(1..8) {
        let from = random.usize(..size);
        let to = (from + random.usize(1..size)) % size;
        for _ in 0..random.usize(1..12) {
            channels[from].push(Direction { peer: to, sends: true });
            channels[to].push(Direction { peer: from, sends: false });
        }
    }
    let hosts = vec![0; size];
    let plan = |(rank, mut channels): (usize, Vec<Direction>)| {
        match random.u8(..3) {
            0 => {}
            1 => channels.sort_by_key(|channel| !channel.sends),
            _ => random.shuffle(&mut channels),
        }
        let mut builder = Builder::new(call, &Facts::new(&hosts, true), rank);
        for Direction { peer, sends } in channels {
            let nothing = builder.scratch(0);
            if sends { builder.send(nothing, peer) } else { builder.receive(peer, nothing) }
        }
        builder.build()
    };
    channels.into_iter().enumerate().map(plan).collect()
}

#[test]
fn the_checker_finds_a_deadlock_exactly_where_the_devices_operations_have_one() {
    let call = Call::new(Collective::ALL_GATHER, DataType::F32, 0);
    let mut random = fastrand::Rng::with_seed(1);
    let mut outcomes = [0; 2];
    for _ in 0..2000 {
        let size = random.usize(2..5);
        let devices = buffer_config::devices(&vec![0; size], vec![true; size], None, true);
        let plans = random_plans(&mut random, &call, size);
        let result = check(&vec![call; size], &plans, Guarantee::Any, Some(&devices));
        assert!(matches!(result, Ok(()) | Err(CheckError::Deadlock { .. })), "{result:?}");
        let lowered = |rank: usize| lower(plans[rank].clone(), &call, (rank, size), &devices);
        let has_ended = runs_to_end(&Vec::from_iter((0..size).map(lowered)));
        assert_eq!(result.is_ok(), has_ended, "{result:?} for {plans:?}");
        outcomes[usize::from(has_ended)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
}

#[test]
fn no_algorithm_deadlocks_in_the_order_of_a_stream() {
    const CHUNK: usize = 4096;
    let mut chooser = chooser();
    let mut seen = BTreeSet::new();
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
        let size = hosts.len();
        let devices = buffer_config::devices(&hosts, vec![true; size], None, false);
        let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
        for &collective in Collective::ALL.iter().filter(|collective| !collective.is_uneven()) {
            let is_whole = collective.is_rooted()
                || collective.is_scan()
                || collective == Collective::ALL_REDUCE;
            let rounds = if is_whole { 20 * size } else { 10 };
            let count = if collective == Collective::BARRIER { 0 } else { rounds * CHUNK / 4 };
            let mut call = Call::new(collective, DataType::F32, count);
            call.root = usize::from(collective.is_rooted());
            let choices = chooser.candidates(&call, &target).unwrap();
            for choice in choices.iter().filter(|choice| chooser.may_run(choice, &call, &target)) {
                let rank = |rank| {
                    let plan = chooser.plan(choice, &call, &target, rank).unwrap();
                    lower(plan, &call, (rank, size), &devices)
                };
                let name = chooser.name(choice);
                let ranks = Vec::from_iter((0..size).map(rank));
                assert!(runs_to_end(&ranks), "{name} deadlocks in {collective} on {placement:?}");
                seen.insert(name);
            }
        }
    }
    assert_eq!(seen, chooser.names().into_iter().collect());
}

/// No job checks oxccl's own algorithms, so this does, on whatever the chooser lets them serve.
#[test]
fn every_algorithm_is_right_on_any_placement_of_devices_and_hosts() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut seen = BTreeSet::new();
    let mut chooser = chooser();
    for mut call in SampleCall::kinds(1).collect::<Vec<_>>().repeat(4) {
        let (most_hosts, most_ranks) = random.choice([(16, 1), (8, 4), (4, 9), (3, 18)]).unwrap();
        let hosts = (0..random.u32(1..=most_hosts))
            .flat_map(|host| vec![host; random.usize(1..=most_ranks)])
            .collect::<Vec<u32>>();
        let size = hosts.len();
        let device_share = random.choice([1.0, 1.0, 0.5, 0.2]).unwrap();
        let on_device = (0..size).map(|_| random.f64() < device_share).collect();
        let slot_bytes = random.choice([64 << 10, 512 << 10, 4 << 20]).unwrap();
        let devices = DeviceLayout::new(&hosts, on_device, slot_bytes);
        let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
        chooser.chunk_bytes = random.choice([None, None, Some(4096)]).unwrap();

        let chunk = chooser.chunk_bytes.unwrap_or(slot_bytes) / size_of::<f32>();
        let is_whole = call.bytes(2) == call.bytes(1) && !call.collective.is_uneven();
        let rounds = random.choice([0, 1, 3, 20]).unwrap() * if is_whole { size.min(8) } else { 1 };
        call.count *= rounds * chunk + random.usize(..1000);
        call.root = if call.collective.is_rooted() { random.usize(..size) } else { 0 };
        let sample = SampleCall::new(call, size, random.u8(..));
        let calls = sample.calls();
        let choices = chooser.candidates(&calls[0], &target).unwrap();
        for choice in choices.iter().filter(|choice| chooser.may_run(choice, &calls[0], &target)) {
            let plan = |rank: usize| chooser.plan(choice, &calls[rank], &target, rank).unwrap();
            let plans = Vec::from_iter((0..size).map(plan));
            let name = chooser.name(choice).to_owned();
            let result = check(&calls, &plans, Guarantee::RoundedOnce, Some(&devices));
            assert_eq!(result, Ok(()), "{name} for {call:?} on {hosts:?} with {devices:?}");
            seen.insert(name);
        }
    }
    assert_eq!(seen, chooser.names().into_iter().map(String::from).collect());
}

#[test]
fn every_scan_is_right_on_up_to_33_devices_and_on_a_mix() {
    const CHUNK: usize = 8192;
    let mut chooser = chooser();
    chooser.chunk_bytes = Some(CHUNK);
    // The larger count has more rounds than a FIFO has slots.
    let counts = [3, (DeviceLayout::MAX_SLOTS + 2) * CHUNK / 4];
    let calls = counts.into_iter().flat_map(SampleCall::kinds);
    for (turn, call) in calls.filter(|call| call.collective.is_scan()).enumerate() {
        for (size, is_mixed) in (1..=33).flat_map(|size| [(size, false), (size, true)]) {
            let hosts = vec![0; size];
            let on_device = (0..size).map(|rank| !is_mixed || (rank + turn) % 3 > 0).collect();
            let devices = DeviceLayout::new(&hosts, on_device, CHUNK);
            let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
            let sample = SampleCall::new(call, size, [0, 0xff, 0x65][(turn + size) % 3]);
            let calls = sample.calls();
            let choices = chooser.candidates(&call, &target).unwrap();
            assert_eq!(choices.len(), if size == 1 { 1 } else { 3 });
            for choice in &choices {
                let plan = |rank: usize| chooser.plan(choice, &calls[rank], &target, rank).unwrap();
                let plans = Vec::from_iter((0..size).map(plan));
                let result = check(&calls, &plans, Guarantee::RoundedOnce, Some(&devices));
                assert_eq!(
                    result,
                    Ok(()),
                    "{} for {call:?} with {devices:?}",
                    chooser.name(choice)
                );
            }
        }
    }
}

#[test]
fn devices_of_one_host_reduce_straight_from_all_peers_in_few_rounds() {
    let chooser = chooser();
    for (ranks, bytes, most_rounds) in
        [(2, 64 << 20, 4), (4, 1024, 1), (8, 1024, 1), (8, 1 << 20, 1), (8, 64 << 20, 4)]
    {
        let hosts = vec![0; ranks];
        let devices = buffer_config::devices(&hosts, vec![true; ranks], None, true);
        let target = PlanTarget::new(Facts::new(&hosts, true), Some(&devices));
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, bytes / 4);
        let choice = chooser.choose(&call, &target).unwrap();
        let plan = chooser.plan(&choice, &call, &target, 0).unwrap();
        let widest = plan.steps.iter().map(|step| step.inputs.len()).max();
        let name = chooser.name(&choice);
        let rounds = plan.rounds();
        assert!(
            widest == Some(ranks) && rounds <= most_rounds,
            "{bytes} bytes among {ranks} take {rounds} rounds of {name}"
        );
    }
}

#[test]
fn a_short_batch_is_enqueued_whole_in_the_first_turn_of_a_group() {
    assert_eq!(turn_range(9, 0, 100), 0..9);
    for (len, turns) in [(9, 100), (5000, 1), (5000, 40), (5000, 100)] {
        assert!((0..turns).flat_map(|turn| turn_range(len, turn, turns)).eq(0..len));
    }
}

#[test]
fn a_reduction_of_very_many_sources_keeps_its_brackets() {
    /// A range splits at the largest power of two below its length.
    fn bracket(buffers: &[String]) -> String {
        let [_, _, ..] = buffers else { return buffers[0].clone() };
        let (left, right) = buffers.split_at(buffers.len().next_power_of_two() / 2);
        format!("({} {})", bracket(left), bracket(right))
    }
    const SPARE: u64 = 1 << 20;
    let data_type = DataType::F16;
    let op = ReduceOp::AVERAGE;
    let call = Call::new(Collective::ALL_REDUCE, data_type, 3);
    for size in [DEVICE_SOURCES, DEVICE_SOURCES + 1, 3 * DEVICE_SOURCES + 7] {
        let at = |address| DeviceOperand { address, wide: false };
        let sources = (0..size as u64).map(at).collect();
        let whole = ReduceArgs { target: at(0), sources, count: 3, data_type, op, divisor: 9 };
        assert_eq!(
            batch_schedule::in_groups(whole.clone(), &call, (SPARE, 11)).is_some(),
            size <= DEVICE_SOURCES
        );
        let names: Vec<String> = (0..size).map(|source| source.to_string()).collect();
        let mut memory: HashMap<u64, String> = (0..).zip(names.clone()).collect();
        for part in batch_schedule::in_groups(whole, &call, (SPARE, 48)).unwrap() {
            let is_last = part.target.address == 0;
            assert!(part.sources.len() <= DEVICE_SOURCES);
            assert_eq!(
                (part.target.wide, part.divisor),
                if is_last { (false, 9) } else { (true, 0) }
            );
            let buffers: Vec<_> = part.sources.iter().map(|s| memory[&s.address].clone()).collect();
            memory.insert(part.target.address, bracket(&buffers));
        }
        assert_eq!(memory[&0], bracket(&names));
    }
}
