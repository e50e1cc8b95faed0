//! A rank's membership of a job, from which each of its communicators is assembled.

use std::{collections::HashMap, sync::Arc, time::Duration};

use oxccl_engine::{Diaries, Engine, Mailbox, Parts, Setup};
use oxccl_membership::{Channel, Job, Meeting, Seat};
use oxccl_settings::{Settings, Values};
use oxccl_topology::Place;
use serde::{Deserialize, Serialize};

use crate::{
    Config, Error, ErrorKind, PluginReport, Result,
    courier::{Letterbox, NotYetMade, Post},
    drive::{Driver, worker},
    plugins::Assembly,
    shared_links, status,
    trace::Tracer,
};

/// The ranks of a communicator, and where they are. Its duplicates share the list.
pub(crate) struct RankList {
    /// Each rank's rank in the job.
    pub(crate) ranks: Arc<[u32]>,
    /// The inverse of `ranks`.
    positions: HashMap<u32, u32>,
    hosts: Arc<[u32]>,
    shares_memory: bool,
}

impl RankList {
    fn new(ranks: Arc<[u32]>, job: &[Card]) -> Arc<Self> {
        let cards = || ranks.iter().map(|&rank| &job[rank as usize]);
        Arc::new(Self {
            positions: ranks.iter().copied().zip(0..).collect(),
            hosts: oxccl_topology::hosts(cards().map(|card| &card.place)).into(),
            shares_memory: cards().all(|card| card.shares_memory),
            ranks,
        })
    }

    /// What a rank of the job is in the communicator, if it is there.
    pub(crate) fn position(&self, job_rank: u32) -> Option<usize> {
        self.positions.get(&job_rank).map(|&position| position as usize)
    }
}

/// Which links a new communicator starts on. All its ranks choose alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Linking {
    /// The rank's shared links, until it is busy.
    Shared,
    /// Its own, for good.
    Private,
}

/// What a communicator is made from.
pub(crate) struct Recipe {
    pub(crate) list: Arc<RankList>,
    /// See [`Setup::parent`].
    pub(crate) parent: Option<u64>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) linking: Linking,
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
    /// That of the shared links, which every communicator's is a variation of.
    setup: Setup,
    cards: Vec<Card>,
    /// All the ranks of the job.
    pub(crate) everyone: Arc<RankList>,
    pub(crate) shared_links: shared_links::Owner,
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
        let channel = Arc::new(job.reserve(shared_links::CHANNEL));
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

        let everyone = RankList::new((0..size).collect(), &cards);
        let setup = Setup {
            id: shared_links::CHANNEL,
            parent: None,
            rank: rank as usize,
            hosts: everyone.hosts.clone(),
            shared_memory: everyone.shares_memory,
            devices: None,
            crowding,
            own_crowding,
            key: job.derive_key("oxccl links"),
            timeout: None,
            parts: Arc::new(parts),
        };
        let post =
            Post { channel: channel.clone(), job: job.clone(), ranks: everyone.ranks.clone() };
        let mailbox = Arc::<Mailbox>::default();
        let shared_links = shared_links::Owner::new(setup.clone(), Box::new(post), &mailbox);
        channel.open(Arc::new(Letterbox { mailbox, list: everyone.clone() }));
        let diaries = Arc::<Diaries>::default();
        job.respond_early(Arc::new(NotYetMade(diaries.clone())));
        Ok(Self {
            _status: status::serve(&job, diaries.clone()),
            diaries,
            job,
            settings: settings.clone(),
            plugins,
            values: config.values.clone(),
            setup,
            cards,
            everyone,
            shared_links,
            tracer,
        })
    }

    /// Starts the rank's plugins again, for a communicator that uses them differently.
    pub(crate) fn start_parts(&self) -> Result<Parts> {
        let assembly = Assembly::start(&self.values, &self.settings)?;
        let (mut parts, _) = finish(assembly, &self.settings, &self.job, &self.cards)?;
        // These steer the choice of plan, and were agreed at start.
        parts.chooser.claimed_bandwidth = self.setup.parts.chooser.claimed_bandwidth;
        parts.chooser.table = self.setup.parts.chooser.table.clone();
        Ok(parts)
    }

    /// Makes the engine of the communicator on `channel`.
    pub(crate) fn open(&self, channel: Arc<Channel>, recipe: &Recipe) -> Arc<Driver> {
        let (id, ranks) = (channel.id(), &recipe.list.ranks);
        let setup = Setup {
            id,
            parent: recipe.parent,
            rank: recipe.list.position(self.job.rank()).expect("a rank is in its own communicator"),
            hosts: recipe.list.hosts.clone(),
            shared_memory: recipe.list.shares_memory,
            timeout: recipe.timeout,
            ..self.setup.clone()
        };
        let mailbox = self.diaries.mailbox(id, ranks.clone());
        let post = Post { channel: channel.clone(), job: self.job.clone(), ranks: ranks.clone() };
        let mut engine = Engine::new(setup, Box::new(post), mailbox.clone());
        if let Some(links) = self.shared_links.links().filter(|_| recipe.linking == Linking::Shared)
        {
            engine.share(links.clone(), ranks.clone());
        }
        if let Some(tracer) = &self.tracer {
            engine.observe(tracer.observer(id, ranks));
        }
        let driver = Arc::new(Driver::new(engine, self.setup.own_crowding > 1.0));
        mailbox.wake_with(worker::waker(&driver));
        channel.open(Arc::new(Letterbox { mailbox, list: recipe.list.clone() }));
        driver
    }

    /// The list of these `ranks` of the job.
    pub(crate) fn list(&self, ranks: Arc<[u32]>) -> Arc<RankList> {
        RankList::new(ranks, &self.cards)
    }
}
