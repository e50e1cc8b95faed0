//! How the ranks of a communicator tell each other of their devices, and find their routes.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
    time::Duration,
};

use oxccl_abi::DeviceBox;
use oxccl_engine::Engine;
use oxccl_link::CommInfo;
use oxccl_os::lock;
use oxccl_select::Planner;
use oxccl_verify::Devices;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Streams,
    estate::{Estate, Holdings, Takes},
    graveyard,
    neighbours::{Station, Street},
    terms::{self, Terms},
    watcher::Watcher,
};

/// Collectives in host memory among the ranks that bind.
pub trait Gather {
    /// Why binding failed.
    type Error;

    /// Every rank's value, in rank order.
    fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>, Self::Error>;

    /// The error for when `rank` could not do its part.
    fn blame(&self, rank: usize, why: &str) -> Self::Error;
}

/// The device that a rank binds to.
pub struct Seat {
    /// The plugin's name.
    pub name: String,
    /// The plugin.
    pub vendor: Arc<DeviceBox>,
    /// The device's number.
    pub number: usize,
    /// What tells it from the host's other devices.
    pub uuid: [u8; 16],
    /// How the rank's best network may take the device's memory.
    pub takes: Takes,
    /// How long a failed call may hold its stream before the device is stopped.
    pub failure_grace: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Card {
    station: Option<Station>,
    /// The plugins that give it shared memory, and its best network.
    memory: Option<String>,
    net: Option<String>,
    pipe_bytes: Option<usize>,
}

/// A number for this process. Its id alone would not do, in containers.
fn process() -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(std::process::id())
}

/// What binding gives a rank, to start its engine with.
pub struct Binding {
    setup: CommInfo,
    devices: Arc<Devices>,
    /// If this rank has a device: what it holds, its scratch, and how a network takes its memory to
    /// each peer.
    own: Option<(Estate, u64, Vec<Takes>)>,
}

/// Every rank's value, unless some rank has none.
fn agree<G: Gather, T: Serialize + DeserializeOwned>(
    ranks: &G,
    own: Result<T, String>,
) -> Result<Vec<T>, G::Error> {
    let all = ranks.gather(&own)?.into_iter().enumerate();
    all.map(|(rank, value)| value.map_err(|why| ranks.blame(rank, &why))).collect()
}

/// Binds a rank of the communicator that `setup` describes to its `seat`, or with none to host
/// memory. All ranks call this together, and all fail if any does. `pipe_bytes` is the user's wish
/// for the size of a pipe, of which the least holds.
pub fn bind<G: Gather>(
    ranks: &G,
    setup: CommInfo,
    seat: Result<Option<Seat>, String>,
    pipe_bytes: Option<usize>,
) -> Result<Binding, G::Error> {
    graveyard::sweep();
    let (parts, rank, hosts) = (&setup.transports, setup.rank, &setup.hosts);
    let station = |seat: &Seat| Station {
        vendor: seat.name.clone(),
        number: seat.number,
        uuid: seat.uuid,
        process: process(),
        lends: parts.p2p.is_some(),
    };
    let memory = parts.shm.as_ref().map(|shm| &shm.name).or(parts.p2p.as_ref().map(|p| &p.name));
    let card = seat.as_ref().map_err(Clone::clone).map(|seat| Card {
        station: seat.as_ref().map(station),
        memory: memory.cloned(),
        net: parts.nets.first().map(|net| net.name.clone()),
        pipe_bytes,
    });
    let cards = agree(ranks, card)?;

    let kin = |rank: usize| {
        let Card { station, memory, .. } = &cards[rank];
        Some((hosts[rank], &station.as_ref()?.vendor, memory.as_ref()?))
    };
    let devices = terms::devices(
        hosts,
        cards.iter().map(|card| card.station.is_some()).collect(),
        cards.iter().filter_map(|card| card.pipe_bytes).min(),
        (0..cards.len()).all(|other| kin(other).is_some() && kin(other) == kin(0)),
    );
    let terms = Terms::new(&devices);

    let stations =
        cards.iter().enumerate().filter_map(|(r, card)| Some((r, card.station.as_ref()?)));
    let is_resident =
        |other: usize| other == rank || kin(rank).is_some() && kin(other) == kin(rank);
    let residents = stations.clone().filter(|station| is_resident(station.0)).collect();
    let seat = seat.ok().flatten();
    let start = |seat: &Seat| {
        let takes_turns = |(other, station): (usize, &Station)| {
            hosts[other] == hosts[rank] && station.uuid == seat.uuid && station.process != process()
        };
        let holdings = Holdings::new(seat.vendor.clone(), seat.number);
        let yields = stations.clone().any(takes_turns);
        let estate = Estate::new(holdings, yields, rank, seat.failure_grace)?;
        Ok((Street::new(&setup, terms, residents), estate))
    };
    let mut own: Result<_, String> = seat.as_ref().map(start).transpose();
    let offer = match &mut own {
        Ok(Some((street, estate))) => street.offer(estate),
        Ok(None) => Ok(Default::default()),
        Err(why) => Err(why.clone()),
    };
    let offers = agree(ranks, offer)?;
    let mut own = own.ok().flatten();
    let routes = own.as_mut().map(|(street, estate)| street.probe(estate, &offers));
    let routes = agree(ranks, routes.unwrap_or(Ok(Vec::new())))?;

    let settle = |((street, mut estate), seat): ((Street<'_>, Estate), Seat)| {
        let mut holdings = lock(&estate.holdings);
        let (neighbours, pipes) = street.settle(&mut holdings, &routes)?;
        let scratch = holdings.allocate(terms.scratch_bytes)?;
        let address = scratch.address();
        holdings.own.push(scratch);
        drop(holdings);
        estate.neighbours = neighbours;
        lock(&estate.books).pipes = pipes;
        let takes = |(other, card): (usize, &Card)| {
            let is_far = hosts[other] != hosts[rank] || card.memory.is_none() || memory.is_none();
            if is_far && card.net == cards[rank].net { seat.takes } else { Takes::default() }
        };
        Ok((estate, address, cards.iter().enumerate().map(takes).collect()))
    };
    let own: Result<_, String> = own.zip(seat).map(settle).transpose();
    agree(ranks, own.as_ref().map(drop).map_err(Clone::clone))?;
    Ok(Binding { own: own.ok().flatten(), setup, devices: Arc::new(devices) })
}

impl Binding {
    /// Readies the engine of the communicator, before any rank makes a call. A rank with a device
    /// makes its calls through the result, and `wake` must then have the engine polled and tended
    /// for as long as it has work.
    pub fn start(self, engine: &mut Engine, wake: Box<dyn Fn() + Send + Sync>) -> Option<Streams> {
        let Self { setup, devices, own } = self;
        let terms = Terms::new(&devices);
        let Some((estate, scratch, takes)) = own else {
            if devices.on_device().contains(&true) {
                engine.join_devices(devices, terms.piece_bytes);
            }
            return None;
        };
        let estate = Arc::new(estate);
        graveyard::register(&estate);
        engine.attach_proxy(Box::new(Watcher::new(estate.clone())), setup.transports.clone());
        let planner = Planner { devices: Some(devices), ..engine.planner().clone() };
        Some(Streams::new((setup, planner), terms, estate, scratch, takes, wake))
    }
}
