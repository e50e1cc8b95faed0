//! A rank's membership of a job, from which each of its communicators is assembled.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use oxccl_engine::{Courier, Diaries, Engine, Mailbox, News, Parts, Setup};
use oxccl_membership::{Channel, Event, Gone, Inbox, Job, Meeting, Seat};
use oxccl_settings::{Settings, Values};
use oxccl_topology::Place;
use serde::{Deserialize, Serialize};

use crate::{
    Config, Error, ErrorKind, PluginReport, Result,
    drive::{Driver, worker},
    plugins::Assembly,
    status,
    trace::Tracer,
};

/// The number of the communicator of all ranks.
pub(crate) const WORLD: u64 = 0;

/// The number of a communicator that is made from another. The highest serve other purposes.
pub(crate) fn child_id(origin: [u64; 3]) -> u64 {
    let hash = blake3::hash(bytemuck::bytes_of(&origin));
    let id: u64 = bytemuck::pod_read_unaligned(&hash.as_bytes()[..size_of::<u64>()]);
    id.clamp(WORLD + 1, u64::MAX - 16)
}

/// What each rank tells all the others at start.
#[derive(Serialize, Deserialize)]
struct Card {
    place: Place,
    shares_memory: bool,
    /// Whether it is an old rank of a job that grows.
    is_founder: bool,
    /// Whether it has opened a file for the job's trace, or why it could not. Only rank 0 tries.
    traces: std::result::Result<bool, String>,
}

pub(crate) struct Member {
    pub(crate) job: Job,
    pub(crate) settings: Settings,
    pub(crate) plugins: Vec<PluginReport>,
    values: Values,
    parts: Arc<Parts>,
    cards: Vec<Card>,
    /// The ranks to a core on this machine, and on the machine where they are most.
    own_crowding: f64,
    crowding: f64,
    tracer: Option<Tracer>,
    diaries: Arc<Diaries>,
    _status: Channel,
}

/// Starts the networks of a rank that has joined its job.
fn finish(
    assembly: Assembly,
    settings: &Settings,
    job: &Job,
    cards: &[Card],
) -> Result<(Parts, Vec<PluginReport>)> {
    let rank = job.rank() as usize;
    let place = &cards[rank].place;
    let among = |cards: &[Card]| place.neighbours(cards.iter().map(|card| &card.place));
    let seat = (among(&cards[..rank]), among(cards));
    assembly.finish(settings, job.members()[rank].address, place, seat)
}

impl Member {
    pub(crate) fn join(
        config: &Config,
        settings: &Settings,
        meeting: Meeting<'_>,
        rank: u32,
        size: u32,
    ) -> Result<Self> {
        let assembly = Assembly::start(&config.values, settings)?;
        let trace_file = Tracer::file(settings.trace_file.as_deref(), rank);
        let traces = trace_file.as_ref().map(Option::is_some).map_err(Clone::clone);
        let (shares_memory, is_founder) = (assembly.shares_memory(), config.founders.is_some());
        let card = Card { place: Place::here(), shares_memory, is_founder, traces };
        let version = ("oxccl's version".into(), env!("CARGO_PKG_VERSION").into());
        let quorum = ("OXCCL_QUORUM_DISABLE".into(), u8::from(settings.quorum_disable).to_string());
        let startup = |error: postcard::Error| {
            Error::new(ErrorKind::Startup, format!("a rank's card: {error}"))
        };
        let seat = Seat {
            rank,
            size,
            host_name: card.place.host_name().into(),
            card: postcard::to_stdvec(&card).map_err(startup)?,
            agreed: [&[version, quorum], &assembly.agreed[..]].concat(),
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
            ports: settings.port_range,
            key: config.job_key(),
            founders: config.founders.clone(),
        };
        let job = Job::join(meeting, seat).map_err(Error::from_meeting)?;
        let cards =
            job.members().iter().map(|member| postcard::from_bytes(&member.card).map_err(startup));
        let cards = cards.collect::<Result<Vec<Card>>>()?;
        let traces = cards[0].traces.as_ref().map_err(|why| Error::new(ErrorKind::Startup, why))?;
        let tracer = traces.then(|| Tracer::start(&job, trace_file.ok().flatten())).transpose()?;
        let own_crowding = card.place.crowding(cards.iter().map(|card| &card.place));
        let crowding = oxccl_topology::crowding(cards.iter().map(|card| &card.place));
        let (mut parts, plugins) = finish(assembly, settings, &job, &cards)?;
        let slowest = job.least(parts.chooser.claimed_bandwidth as u64, settings.timeout);
        parts.chooser.claimed_bandwidth = slowest.map_err(Error::from_meeting)? as f64;
        if !is_founder && cards.iter().any(|card| card.is_founder) {
            job.await_welcome(settings.timeout).map_err(Error::from_meeting)?;
        }
        let diaries = Arc::<Diaries>::default();
        Ok(Self {
            _status: status::serve(&job, diaries.clone()),
            diaries,
            job,
            settings: settings.clone(),
            plugins,
            values: config.values.clone(),
            parts: Arc::new(parts),
            cards,
            own_crowding,
            crowding,
            tracer,
        })
    }

    /// Starts the rank's plugins again, for a communicator that uses them differently.
    pub(crate) fn start_parts(&self) -> Result<Parts> {
        let assembly = Assembly::start(&self.values, &self.settings)?;
        let (mut parts, _) = finish(assembly, &self.settings, &self.job, &self.cards)?;
        // These steer the choice of plan, and were agreed at start.
        parts.chooser.claimed_bandwidth = self.parts.chooser.claimed_bandwidth;
        parts.chooser.table = self.parts.chooser.table.clone();
        Ok(parts)
    }

    /// Makes the engine of the communicator on `channel`, in which this is `rank` among the job's
    /// `ranks`.
    pub(crate) fn open(
        &self,
        channel: Arc<Channel>,
        ranks: &Arc<[u32]>,
        rank: usize,
    ) -> Arc<Driver> {
        let id = channel.id();
        let cards = || ranks.iter().map(|&rank| &self.cards[rank as usize]);
        let hosts = oxccl_topology::hosts(cards().map(|card| &card.place));
        let setup = Setup {
            id,
            rank,
            shared_memory: cards().all(|card| card.shares_memory),
            hosts,
            crowding: self.crowding,
            own_crowding: self.own_crowding,
            key: self.job.derive_key("oxccl links"),
            timeout: self.settings.timeout,
            parts: self.parts.clone(),
        };
        let mailbox = self.diaries.mailbox(id, ranks.clone());
        let driver = Arc::new_cyclic(|driver| {
            let places = ranks.iter().enumerate().map(|(place, &rank)| (rank, place)).collect();
            let inbox = Letterbox { mailbox: mailbox.clone(), driver: driver.clone(), places };
            channel.open(Arc::new(inbox));
            let courier = Post { channel, job: self.job.clone(), ranks: ranks.clone() };
            let mut engine = Engine::new(setup, Box::new(courier), mailbox);
            if let Some(tracer) = &self.tracer {
                engine.observe(tracer.observer(id, ranks));
            }
            Driver::new(engine, self.own_crowding > 1.0)
        });
        // News that came meanwhile found no driver to enlist.
        driver.leave(driver.take());
        driver
    }
}

/// Carries a communicator's letters over the job's control connections.
struct Post {
    channel: Arc<Channel>,
    job: Job,
    ranks: Arc<[u32]>,
}

impl Courier for Post {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.channel.send(self.ranks[to], bytes);
    }

    fn send_once(&self, to: usize, bytes: Vec<u8>) {
        self.channel.send_once(self.ranks[to], bytes);
    }

    fn announce(&self, bytes: Vec<u8>) {
        self.channel.announce(bytes);
    }

    fn name(&self, rank: usize) -> String {
        let in_job = self.ranks[rank] as usize;
        let host = &self.job.members()[in_job].host_name;
        if in_job == rank {
            format!("rank {rank} on {host}")
        } else {
            format!("rank {rank} (rank {in_job} of the job) on {host}")
        }
    }
}

/// Hands a communicator's news to its engine, on the job's background thread.
struct Letterbox {
    mailbox: Arc<Mailbox>,
    driver: Weak<Driver>,
    /// The rank in the communicator of each of the job's ranks that has one.
    places: HashMap<u32, usize>,
}

impl Inbox for Letterbox {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        let reply = self.mailbox.deliver(match event {
            Event::Mail { from, bytes } => News::Letter { from: *self.places.get(&from)?, bytes },
            Event::Notice { bytes, .. } => News::Notice(bytes),
            Event::Gone { rank, why } => {
                let death = if let Gone::Died(how) = why { Some(how) } else { None };
                News::Gone { rank: *self.places.get(&rank)?, death }
            }
        });
        // Pairs with the end of `open`: one of the two sees both the news and the driver.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if let Some(driver) = self.driver.upgrade().filter(|_| reply.is_none()) {
            worker::enlist(&driver);
        }
        reply
    }
}
