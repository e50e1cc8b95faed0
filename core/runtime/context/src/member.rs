//! A rank's membership of a job, from which each of its communicators is assembled.

use std::{sync::Arc, time::Duration};

use oxccl_bootstrap::{ControlChannel, Job, JoinArgs, Rendezvous};
use oxccl_engine::{Budget, CommRegistry, ControlEndpoint, Engine};
use oxccl_link::{CommInfo, SharedLinksQueue, Transports};
use oxccl_progress::{SharedEngine, SharedLinksOwner, progress_thread};
use oxccl_select::Planner;
use oxccl_settings::Settings;
use oxccl_topology::Place;
use oxccl_trace::{TraceFile, Tracer};

use crate::{
    Config, Error, Gpu, PluginReport, RankList, Result,
    courier::{Letterbox, NotYetMade, Post},
    plugins::{self, Assembly},
    ranks::Card,
    status,
};

/// The membership channel on which ranks make their shared links.
const LINKS_CHANNEL: u64 = u64::MAX - 4;

/// Which links a new communicator starts on. All its ranks choose alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Linking {
    /// The rank's shared links, until it is busy.
    Shared,
    /// Its own, for good.
    Private,
}

/// What a communicator is made from.
pub struct Recipe {
    /// Its ranks.
    pub list: Arc<RankList>,
    /// See [`CommInfo::parent`].
    pub parent: Option<u64>,
    /// See [`CommInfo::timeout`].
    pub timeout: Option<Duration>,
    /// Which links it starts on.
    pub linking: Linking,
}

/// A rank that has joined its job.
pub struct Member {
    /// The job, and the control connections to its other ranks.
    pub job: Job,
    /// The rank's settings.
    pub settings: Settings,
    /// The plugins that it has started.
    pub plugins: Vec<PluginReport>,
    config: Config,
    /// Those of the whole job, which every communicator's are a variation of.
    setup: CommInfo,
    planner: Planner,
    cards: Vec<Card>,
    /// All the ranks of the job.
    pub everyone: Arc<RankList>,
    /// The links that its communicators share.
    pub shared_links: SharedLinksOwner,
    budget: Arc<Budget>,
    tracer: Option<Tracer>,
    diaries: Arc<CommRegistry>,
    _status: ControlChannel,
}

/// Starts the networks of a rank that has joined its job.
fn finish(
    assembly: Assembly,
    settings: &Settings,
    job: &Job,
    cards: &[Card],
) -> Result<(Transports, Vec<PluginReport>, f64)> {
    let rank = job.rank() as usize;
    let place = &cards[rank].place;
    let among = |cards: &[Card]| place.neighbours(cards.iter().map(|card| &card.place));
    let seat = (among(&cards[..rank]), among(cards));
    assembly.finish(settings, job.ranks()[rank].address, place, seat)
}

impl Member {
    pub(crate) fn join(
        config: &Config,
        settings: &Settings,
        meeting: Rendezvous<'_>,
        rank: u32,
        size: u32,
    ) -> Result<Self> {
        let mut assembly = Assembly::start(config, settings);
        let (mut chooser, agreed) = assembly.catalogue.start_chooser(settings)?;
        let trace_file =
            settings.trace_file.as_deref().filter(|_| rank == 0).map(TraceFile::create).transpose();
        let traces = trace_file.as_ref().map(Option::is_some).map_err(Clone::clone);
        let (shares_memory, is_founder) = (assembly.shares_memory(), config.founders.is_some());
        let card = Card { place: Place::here(), shares_memory, is_founder, traces };
        let version = ("oxccl's version".into(), env!("CARGO_PKG_VERSION").into());
        let quorum = ("OXCCL_QUORUM_DISABLE".into(), u8::from(settings.quorum_disable).to_string());
        let checksum = ("OXCCL_CHECKSUM".into(), u8::from(settings.checksum).to_string());
        let startup = |error: postcard::Error| Error::startup(format!("a rank's card: {error}"));
        let seat = JoinArgs {
            rank,
            size,
            host_name: card.place.host_name().into(),
            peer_info: postcard::to_stdvec(&card).map_err(startup)?,
            agreed: [&[version, quorum], &agreed[..], &[checksum]].concat(),
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
            ports: settings.port_range,
            key: config.job_key(),
            existing_ranks: config.founders.clone(),
        };
        let job = Job::join(meeting, seat).map_err(Error::from_meeting)?;
        let channel = Arc::new(job.reserve(LINKS_CHANNEL));
        let cards = job
            .ranks()
            .iter()
            .map(|member| postcard::from_bytes(&member.peer_info).map_err(startup));
        let cards = cards.collect::<Result<Vec<Card>>>()?;
        let traces = cards[0].traces.as_ref().map_err(Error::startup)?;
        let tracer = traces.then(|| Tracer::start(&job, trace_file.ok().flatten())).transpose();
        let tracer = tracer
            .map_err(|why| Error::startup(format!("cannot start the trace's thread: {why}")))?;
        let own_crowding = card.place.crowding(cards.iter().map(|card| &card.place));
        let crowding = oxccl_topology::crowding(cards.iter().map(|card| &card.place));
        let (parts, plugins, bandwidth) = finish(assembly, settings, &job, &cards)?;
        let slowest = job.allreduce_min(bandwidth as u64, settings.timeout);
        chooser.claimed_bandwidth = slowest.map_err(Error::from_meeting)? as f64;
        if !is_founder && cards.iter().any(|card| card.is_founder) {
            job.await_grow_commit(settings.timeout).map_err(Error::from_meeting)?;
        }

        let everyone = RankList::new((0..size).collect(), &cards);
        let setup = CommInfo {
            id: LINKS_CHANNEL,
            parent: None,
            rank: rank as usize,
            hosts: everyone.hosts.clone(),
            shared_memory: everyone.shares_memory,
            own_oversubscription: own_crowding,
            key: job.derive_key("oxccl links"),
            timeout: None,
            transports: Arc::new(parts),
        };
        let planner = Planner {
            chooser: Arc::new(chooser),
            rank: setup.rank,
            hosts: setup.hosts.clone(),
            shared_memory: setup.shared_memory,
            crowding,
            devices: None,
        };
        let post =
            Post { channel: channel.clone(), job: job.clone(), ranks: everyone.ranks.clone() };
        let mailbox = Arc::<SharedLinksQueue>::default();
        let shared_links = SharedLinksOwner::new(setup.clone(), Box::new(post), &mailbox);
        let budget = Budget::new(shared_links.links().expect("this process made them").clone());
        let deliver = move |news| {
            mailbox.deliver(news);
            None
        };
        channel.open(Arc::new(Letterbox { deliver, list: everyone.clone() }));
        let diaries = Arc::<CommRegistry>::default();
        job.respond_early(Arc::new(NotYetMade(diaries.clone())));
        Ok(Self {
            _status: status::serve(&job, diaries.clone()),
            diaries,
            job,
            settings: settings.clone(),
            plugins,
            config: Config { founders: None, ..config.clone() },
            setup,
            planner,
            budget: Arc::new(budget),
            cards,
            everyone,
            shared_links,
            tracer,
        })
    }

    /// Starts the rank's transports again, for a communicator on `gpu`, which has adapters of its
    /// own.
    pub fn seat(&self, gpu: &Gpu) -> Result<(Arc<Transports>, oxccl_device::DeviceArgs)> {
        let assembly = Assembly::start(&self.config, &self.settings);
        let (mut parts, ..) = finish(assembly, &self.settings, &self.job, &self.cards)?;
        let seat = plugins::seat(gpu, &mut parts, &self.settings)?;
        Ok((Arc::new(parts), seat))
    }

    /// Makes the engine of the communicator on `channel`.
    pub fn open(&self, channel: Arc<ControlChannel>, recipe: &Recipe) -> Arc<SharedEngine> {
        let (id, ranks) = (channel.id(), &recipe.list.ranks);
        let setup = CommInfo {
            id,
            parent: recipe.parent,
            rank: recipe.list.position(self.job.rank()).expect("a rank is in its own communicator"),
            hosts: recipe.list.hosts.clone(),
            shared_memory: recipe.list.shares_memory,
            timeout: recipe.timeout,
            ..self.setup.clone()
        };
        let planner = Planner {
            rank: setup.rank,
            hosts: setup.hosts.clone(),
            shared_memory: setup.shared_memory,
            ..self.planner.clone()
        };
        let mailbox = Arc::new(ControlEndpoint::new(&self.diaries, id, ranks.clone()));
        let post = Post { channel: channel.clone(), job: self.job.clone(), ranks: ranks.clone() };
        let mut engine = Engine::new(setup, planner, Box::new(post), mailbox.clone());
        if recipe.linking == Linking::Shared && self.shared_links.links().is_some() {
            engine.share(self.budget.clone(), ranks.clone());
        }
        if let Some(tracer) = &self.tracer {
            engine.observe(tracer.observer(id, ranks));
        }
        let driver = Arc::new(SharedEngine::new(engine, self.setup.own_oversubscription > 1.0));
        mailbox.wake_with(progress_thread::waker(&driver));
        let deliver = move |news| mailbox.deliver(news);
        channel.open(Arc::new(Letterbox { deliver, list: recipe.list.clone() }));
        driver
    }

    /// The list of these `ranks` of the job.
    pub fn list(&self, ranks: Arc<[u32]>) -> Arc<RankList> {
        RankList::new(ranks, &self.cards)
    }
}
