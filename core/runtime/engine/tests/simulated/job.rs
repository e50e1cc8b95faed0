//! One scenario, from its seed to the check of how it ended.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::{Duration, Instant},
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use fastrand::Rng;
use oxccl_abi::{Entry, HostArc, LogLevel, NetProperties, PluginBox};
use oxccl_engine::{CommError, ErrorKind};
use oxccl_link::{Allocations, CommInfo, Named, NetOptions, Network, Rails, Transports};
use oxccl_select::Chooser;

use crate::{
    calls::ScenarioStep,
    faults::SimFault,
    network::{SharedWorld, SimNetwork, SimWorld},
    one_thread::planner,
    oob::SimOob,
    rank::SimulatedRank,
};

/// No call that ends takes so long.
const HUNG: Duration = Duration::from_secs(3600);
const MAX_TURNS: usize = 3_000_000;

thread_local! {
    /// The network that the plugin starts next.
    static NEXT: RefCell<Option<SimNetwork>> = const { RefCell::new(None) };
    static WARNINGS: Cell<usize> = const { Cell::new(0) };
}

oxccl_sdk::plugin!(
    oxccl_sdk::Plugin::new("simulated").net(|_| Ok(Box::new(NEXT.take().unwrap()))),
    export_if = any()
);

#[derive(Clone)]
struct NoSettings;

impl oxccl_abi::Host for NoSettings {
    fn setting(&self, _: RStr<'_>) -> ROption<RString> {
        ROption::RNone
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

pub(crate) fn start<T>(
    entry: &'static Entry,
    part: fn(&PluginBox, HostArc) -> oxccl_abi::Outcome<T>,
) -> T {
    let plugin = oxccl_loader::Loaded::linked(entry).unwrap().plugin;
    part(&plugin, HostArc::from_ptr(RArc::new(NoSettings), TD_Opaque)).unwrap()
}

#[derive(Debug)]
pub(crate) struct Scenario {
    pub(crate) rng: Rng,
    pub(crate) hosts: Vec<u32>,
    pub(crate) calls: usize,
    /// The most elements in a block.
    pub(crate) largest: usize,
    /// What counts of calls, frames and bytes start at.
    pub(crate) initial_count: u64,
    pub(crate) checksum: bool,
    pub(crate) faults: Vec<SimFault>,
    /// Whether the engines start on shared links.
    pub(crate) shares_links: bool,
    pub(crate) net_options: NetOptions,
    /// Which of the two networks are IP networks.
    pub(crate) is_ip: [bool; 2],
    /// The first network's rails, and the algorithm with its chunk size, unless they are random.
    pub(crate) rails: Option<usize>,
    pub(crate) algorithm: Option<(&'static str, usize)>,
    pub(crate) timeout: Option<Duration>,
    /// Whether a script breaks the network for good.
    pub(crate) expects_link_failure: bool,
    /// While nothing moves, how often the clock's step doubles in one turn for each rank.
    pub(crate) idle_doublings: usize,
}

impl Scenario {
    pub(crate) fn of(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.u32(2..=5);
        let shares = rng.u8(..5) == 0;
        let checksum = rng.u8(..4) == 0;
        let mut other = Rng::with_seed(!seed);
        let net_options = NetOptions {
            traffic_class: None,
            encrypt: [None, None, Some(true), Some(false)][other.usize(..4)],
            flows: [None, None, None, Some(3)][other.usize(..4)],
            in_flight_bytes: [0, 50_000, 400_000, 8 << 20][other.usize(..4)],
            doubts_hosts: false,
        };
        let detects_flips = checksum || net_options.encrypt == Some(true);
        let mut scenario = Self {
            hosts: (0..size).map(|rank| if shares { rank / 2 } else { rank }).collect(),
            calls: rng.usize(1..10),
            largest: [2000, 2000, 40_000, 40_000, 250_000][rng.usize(..5)],
            initial_count: [0, (1 << 31) - 2, (1 << 32) - if shares { 70 } else { 2 }]
                [rng.usize(..3)],
            checksum,
            faults: (0..rng.usize(..7)).map(|_| SimFault::draw(&mut rng, detects_flips)).collect(),
            shares_links: false,
            net_options,
            is_ip: [other.bool(), other.bool()],
            rails: None,
            algorithm: None,
            // With no timeout, a wait that nothing else would end shows as a hang.
            timeout: None,
            expects_link_failure: false,
            idle_doublings: 1,
            rng,
        };
        if net_options.encrypt == Some(true) {
            for fault in scenario.faults.iter_mut().filter(|fault| **fault == SimFault::Break) {
                *fault =
                    [*fault, SimFault::Flip, SimFault::Replay, SimFault::Reorder][other.usize(..4)];
            }
        }
        // Faults are taken from the end, so this comes after all the others.
        if other.bool() {
            scenario.faults.insert(0, SimFault::Repair);
        }
        scenario
    }

    /// A scenario on shared links, with enough data that most engines move to private ones and
    /// back.
    pub(crate) fn sharing(seed: u64) -> Self {
        let plain = Self::of(seed);
        let (calls, largest) = match seed % 3 {
            0 => (plain.calls, plain.largest),
            _ => (2 * plain.calls, 250_000),
        };
        Self { calls, largest, shares_links: true, ..plain }
    }

    /// The plugins of `rank`. `agreed` draws the same for each.
    fn transports(
        &mut self,
        world: &SharedWorld,
        rank: usize,
        mut agreed: Rng,
    ) -> (Transports, Chooser) {
        static ALLOCATIONS: Allocations = Allocations::new();
        let mut chooser =
            Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
        let algorithm = agreed.choice(chooser.names()).unwrap().to_owned();
        let chunk_bytes = [20_000, 200_000, 1 << 20][agreed.usize(..3)];
        let (algorithm, chunk_bytes) = self.algorithm.unwrap_or((&algorithm, chunk_bytes));
        chooser.limit_algorithms(algorithm, &[]).unwrap();
        chooser.chunk_bytes = Some(chunk_bytes);
        let rails = agreed.usize(1..=3);
        let are_uneven = agreed.u8(..5) == 0;
        let rails = if are_uneven { self.rng.usize(1..=3) } else { rails };
        let rails = self.rails.unwrap_or(rails);
        let net = |(number, rails): (usize, usize)| {
            let is_ip = self.is_ip[number];
            let one_way = agreed.bool();
            let needs_registration = agreed.bool();
            let properties = NetProperties { priority: 0, one_way, needs_registration };
            NEXT.set(Some(SimNetwork {
                world: world.clone(),
                rank,
                number,
                rails,
                properties,
                is_ip,
            }));
            let name = format!("net{number}");
            let net = start(&ENTRY, PluginBox::net);
            let nearest = (0..rails).collect();
            let rails = Rails { nearest, first: rank, speeds: vec![0; rails], may_cross: false };
            let warned = Default::default();
            Network {
                name,
                net,
                properties,
                rails,
                warned,
                has_lost_completion: Default::default(),
            }
        };
        let transports = Transports {
            shm: Some(Named {
                name: "shm".into(),
                inner: start(&oxccl_shm::ENTRY, PluginBox::shm),
            }),
            p2p: None,
            nets: [(0, rails), (1, 1)].map(net).into(),
            allocations: &ALLOCATIONS,
            net_options: self.net_options,
            cpus: Default::default(),
            wide_links: Arc::default(),
            checksum: self.checksum,
            warn: |text| WARNINGS.set(WARNINGS.get() + usize::from(text.contains("continue over"))),
        };
        (transports, chooser)
    }
}

/// How a scenario went.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RunReport {
    pub(crate) ending: &'static str,
    turns: usize,
    /// When the last call ended.
    pub(crate) lasted: Duration,
    /// The lowest rank's failure, if any rank failed.
    pub(crate) failure: Option<CommError>,
    pub(crate) float_sums: Vec<Vec<u32>>,
    /// The most connections that any link had at the end.
    pub(crate) connections: usize,
}

pub(crate) struct SimJob {
    scenario: Scenario,
    pub(crate) world: SharedWorld,
    pub(crate) steps: Vec<ScenarioStep>,
    pub(crate) ranks: Vec<SimulatedRank>,
    turns: usize,
    is_harmed_by_script: bool,
    /// The faults that have happened, each with the rank that it was drawn for.
    injected: Vec<(SimFault, usize)>,
}

impl SimJob {
    pub(crate) fn new(mut scenario: Scenario) -> Self {
        let world = SharedWorld::new(scenario.rng.fork());
        let size = scenario.hosts.len();
        let agreed = scenario.rng.fork();
        let largest = scenario.largest;
        let steps =
            (0..scenario.calls).map(|_| ScenarioStep::new(&mut scenario.rng, size, largest));
        let steps = steps.collect();
        let rank = |rank| {
            let (transports, chooser) = scenario.transports(&world, rank, agreed.clone());
            let comm = CommInfo {
                id: 1,
                parent: None,
                rank,
                hosts: scenario.hosts.as_slice().into(),
                shared_memory: true,
                own_oversubscription: 1.0,
                key: [7; 32],
                timeout: scenario.timeout,
                timeout_is_overridden: false,
                transports: Arc::new(transports),
            };
            let planner = planner(&comm, Arc::new(chooser));
            SimulatedRank::new(
                (comm, planner),
                SimOob::new(&world, rank, size),
                scenario.initial_count,
                scenario.shares_links,
            )
        };
        let ranks = (0..size).map(rank).collect();
        WARNINGS.set(0);
        Self {
            scenario,
            world,
            steps,
            ranks,
            turns: 0,
            is_harmed_by_script: false,
            injected: Vec::new(),
        }
    }

    pub(crate) fn run(self) -> RunReport {
        self.run_with(|_, _| {})
    }

    /// Runs the job, and checks how it ended. Before each turn, `script` gets the network and the
    /// number of steps that rank 0 has begun.
    pub(crate) fn run_with(mut self, script: impl FnMut(&mut SimWorld, usize)) -> RunReport {
        let failure = self.run_to_any_end(script);
        let lasted = self.ranks.iter().map(|rank| rank.step_ended).max().unwrap();
        RunReport {
            ending: self.check_outcome(),
            turns: self.turns,
            lasted,
            failure,
            connections: self.ranks.iter().map(|rank| rank.connections).max().unwrap_or(0),
            float_sums: self.ranks.into_iter().flat_map(|rank| rank.float_sums).collect(),
        }
    }

    /// Runs the job, and returns the failure of the lowest rank that has one.
    pub(crate) fn run_to_any_end(
        &mut self,
        mut script: impl FnMut(&mut SimWorld, usize),
    ) -> Option<CommError> {
        let start = Instant::now();
        let size = self.ranks.len();
        let mut rng = self.scenario.rng.fork();
        let odds = [3, 20, 20, 150, 1000][rng.usize(..5)];
        let mut idle = 0;
        while self.ranks.iter().any(|rank| rank.engine.is_some()) {
            let (now, progress_count) = {
                let mut world = self.world.lock();
                script(&mut world, self.ranks[0].steps);
                self.is_harmed_by_script |= world.drops_large_writes || !world.cuts.is_empty();
                (world.now, world.progress_count)
            };
            assert!(
                now < HUNG && self.turns < MAX_TURNS,
                "it hung at {now:?}: {}",
                self.describe()
            );
            self.turns += 1;
            let rank = rng.usize(..size);
            let mut moved = false;
            if now >= self.ranks[rank].stopped_until {
                for from in 0..size {
                    while let Some(event) = self.ranks[from].oob_sim.arrived(rank, now) {
                        self.ranks[rank].receive_event(from, event);
                    }
                }
                moved = self.ranks[rank].turn(&self.steps, &mut rng, start, now);
            }
            moved |= self.world.lock().progress_count != progress_count;
            if moved && rng.usize(..odds) == 0 {
                self.inject(rng.usize(..size));
            }
            // The longer nothing moves, the faster time passes.
            idle = if moved { 0 } else { idle + 1 };
            let doublings = idle * self.scenario.idle_doublings / size;
            self.world.lock().now += Duration::from_micros(10 << doublings.min(10));
        }
        self.ranks.iter().find_map(|rank| rank.failure.clone())
    }

    fn inject(&mut self, rank: usize) {
        let (Some(&fault), victim) = (self.scenario.faults.last(), &mut self.ranks[rank]) else {
            return;
        };
        if victim.engine.is_some() && fault.inject(&mut self.world.lock(), rank, victim) {
            self.scenario.faults.pop();
            self.injected.push((fault, rank));
            if fault == SimFault::Kill {
                victim.end(Some("it was killed"));
            }
        }
    }

    fn describe(&self) -> String {
        let rank = |rank: &SimulatedRank| (rank.engine.is_some(), rank.steps, rank.failure.clone());
        let ranks: Vec<_> = self.ranks.iter().map(rank).collect();
        format!(
            "after {:?}, (alive, steps, failure) is {ranks:#?} of {:?}",
            self.injected, self.steps
        )
    }

    /// Asserts that nothing went wrong which the faults do not account for.
    fn check_outcome(&self) -> &'static str {
        let suffered =
            |test: fn(SimFault) -> bool| self.injected.iter().any(|injected| test(injected.0));
        let failures = || self.ranks.iter().filter_map(|rank| rank.failure.as_ref());
        for failure in failures() {
            let names_the_dead = failure.kind == ErrorKind::PeerGone
                && self.injected.contains(&(SimFault::Kill, failure.rank));
            // An encrypted link resumes after a flip. A checksum only detects it.
            let is_corrupted = suffered(|fault| fault == SimFault::Flip)
                && self.scenario.net_options.encrypt != Some(true);
            let is_cut_off =
                suffered(|fault| fault == SimFault::Isolate) || self.scenario.expects_link_failure;
            let is_excused = names_the_dead
                || is_corrupted && failure.kind != ErrorKind::Mismatch
                || is_cut_off && failure.kind == ErrorKind::Transport;
            assert!(is_excused, "{failure}: {}", self.describe());
        }
        let was_harmed = suffered(|fault| !matches!(fault, SimFault::Stop | SimFault::Intruder))
            || self.is_harmed_by_script;
        assert!(was_harmed || WARNINGS.get() == 0, "a path was given up: {}", self.describe());
        match failures().next().map(|failure| failure.kind) {
            Some(ErrorKind::PeerGone) => "named a rank that died",
            Some(_) => "named a link that was cut off or corrupted",
            None if WARNINGS.get() > 0 => "succeeded on other paths",
            None if was_harmed => "succeeded after a fault",
            None => "succeeded",
        }
    }
}
