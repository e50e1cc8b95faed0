//! [`RankContext`], a rank that has joined its job, from which each of its communicators is made.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use oxccl_abi::{CommProfilerBox, CommunicatorInfo, ProfilerBox};
use oxccl_bootstrap::{ControlChannel, Job, JoinArgs, Rendezvous};
use oxccl_engine::{Budget, CommRegistry, ControlEndpoint, Engine};
use oxccl_link::{CommInfo, Cpus, Named, SharedLinksQueue, Transports};
use oxccl_progress::{CpuSupply, SharedEngine, SharedLinksOwner, progress_thread};
use oxccl_select::{NominalBandwidth, Planner};
use oxccl_settings::Settings;
use oxccl_topology::RankLocation;
use oxccl_trace::{TraceFile, Tracer};
use oxccl_workers::Workers;

use crate::{
    Error, Gpu, PluginReport, RankConfig, RankList, Result, in_flight,
    late_values::LateValues,
    memory_probe::MemoryProbe,
    oob::{EventForwarder, JobOob, NotYetMade},
    plugins::{self, TransportsBuilder},
    ranks::PeerInfo,
    status,
};

/// The control channel on which ranks make their shared links.
const LINKS_CHANNEL: u64 = u64::MAX - 4;

/// Which links a new communicator starts on. All its ranks choose alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InitialLinks {
    /// The rank's shared links, until the communicator is busy.
    Shared,
    /// Private links, permanently.
    Private,
}

/// What a communicator is made from.
pub struct CommArgs {
    /// The communicator's ranks.
    pub list: Arc<RankList>,
    /// See [`CommInfo::parent`].
    pub parent: Option<u64>,
    /// See [`CommInfo::timeout`].
    pub timeout: Option<Duration>,
    /// See [`CommInfo::timeout_is_overridden`].
    pub timeout_is_overridden: bool,
    /// Which links the communicator starts on.
    pub initial_links: InitialLinks,
}

/// A rank that has joined its job.
pub struct RankContext {
    /// The job, and the control connections to its other ranks.
    pub job: Job,
    /// The rank's settings.
    pub settings: Settings,
    /// The plugins that the rank has started.
    pub plugins: Vec<PluginReport>,
    config: RankConfig,
    /// The `comm` and `planner` of the whole job, from which each communicator's are derived.
    comm: CommInfo,
    planner: Planner,
    cpu_supply: CpuSupply,
    peer_infos: Vec<PeerInfo>,
    /// All the ranks of the job.
    pub all_ranks: Arc<RankList>,
    /// The links that the rank's communicators share.
    pub shared_links: SharedLinksOwner,
    budget: Arc<Budget>,
    profilers: Vec<Named<ProfilerBox>>,
    _tracer: Option<Tracer>,
    recorders: Arc<CommRegistry>,
    _status: ControlChannel,
}

/// Starts the networks of a rank that has joined its job.
fn start_networks(
    mut builder: TransportsBuilder,
    settings: &Settings,
    job: &Job,
    peer_infos: &[PeerInfo],
) -> Result<(Transports, Vec<PluginReport>, NominalBandwidth)> {
    let rank = job.rank() as usize;
    let place = &peer_infos[rank].place;
    let local_ranks_in = |peer_infos: &[PeerInfo]| {
        place.count_on_same_host(peer_infos.iter().map(|info| &info.place))
    };
    let local_position = (local_ranks_in(&peer_infos[..rank]), local_ranks_in(peer_infos));
    builder.registry.job_hash = Some(job.hash());
    builder.finish(settings, job.ranks()[rank].address, place, local_position)
}

impl RankContext {
    pub(crate) fn join(
        config: &RankConfig,
        settings: &Settings,
        rendezvous: Rendezvous<'_>,
        rank: u32,
        size: u32,
    ) -> Result<Self> {
        // Start the plugins that need no address, and describe this rank to the others.
        let mut builder = TransportsBuilder::start(config, settings);
        let (mut chooser, agreed) = builder.registry.start_chooser(settings)?;
        let trace_file =
            settings.trace_file.as_deref().filter(|_| rank == 0).map(TraceFile::create).transpose();
        let traces = trace_file.as_ref().map(Option::is_some).map_err(Clone::clone);
        let shares_memory = builder.shares_memory();
        let is_existing_rank = config.existing_ranks.is_some();
        let info =
            PeerInfo { place: RankLocation::here(), shares_memory, is_existing_rank, traces };
        let version = ("oxccl's version".into(), env!("CARGO_PKG_VERSION").into());
        let quorum = ("OXCCL_QUORUM_DISABLE".into(), u8::from(settings.quorum_disable).to_string());
        let checksum = ("OXCCL_CHECKSUM".into(), u8::from(settings.checksum).to_string());
        let encrypt = settings.encrypt.map_or("unset".into(), |is_on| u8::from(is_on).to_string());
        let encrypt = ("OXCCL_ENCRYPT".into(), encrypt);
        let startup = |error: postcard::Error| {
            Error::startup(format!("cannot encode or decode a rank's peer information: {error}"))
        };
        let args = JoinArgs {
            rank,
            size,
            host_name: info.place.host_name().into(),
            peer_info: postcard::to_stdvec(&info).map_err(startup)?,
            agreed: [&[version, quorum], &agreed[..], &[checksum, encrypt]].concat(),
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
            listen: config.listen_options(settings),
            key: config.job_key(),
            existing_ranks: config.existing_ranks.clone(),
        };

        // Join the job. Every rank now has every other rank's information.
        let job = Job::join(rendezvous, args).map_err(Error::from_bootstrap)?;
        let channel = Arc::new(job.reserve(LINKS_CHANNEL));
        let peer_infos = job
            .ranks()
            .iter()
            .map(|rank_info| postcard::from_bytes(&rank_info.peer_info).map_err(startup));
        let mut peer_infos = peer_infos.collect::<Result<Vec<PeerInfo>>>()?;
        let traces = peer_infos[0].traces.as_ref().map_err(Error::startup)?;
        let tracer = traces.then(|| Tracer::start(&job, trace_file.ok().flatten())).transpose();
        let tracer = tracer
            .map_err(|why| Error::startup(format!("cannot start the trace's thread: {why}")))?;
        let own_oversubscription = info.place.crowding(peer_infos.iter().map(|info| &info.place));
        let crowding = oxccl_topology::crowding(peer_infos.iter().map(|info| &info.place));

        let is_rationed = info.place.is_over_quota(peer_infos.iter().map(|info| &info.place));
        let cpu_supply = match own_oversubscription > 1.0 {
            false => CpuSupply::Enough,
            true if is_rationed => CpuSupply::OverQuota,
            true => CpuSupply::SharedCores,
        };
        oxccl_log::info!(
            INIT,
            rank as usize,
            "{own_oversubscription} ranks for each CPU: {cpu_supply:?}"
        );

        // Start the profilers and the networks. A network may limit the algorithms and protocols.
        builder.registry.job_hash = Some(job.hash());
        let mut profilers = builder.registry.start_profilers(job.ranks()[rank as usize].address);
        profilers
            .extend(tracer.iter().map(|it| Named { name: "trace".into(), inner: it.profiler() }));
        let (transports, plugins, bandwidth) =
            start_networks(builder, settings, &job, &peer_infos)?;
        let latest_settings = plugins::settings_after_networks(&config.values);
        let limits = plugins::limit_choices(&mut chooser, &latest_settings, config.linked_in)?;
        let mut comm = CommInfo {
            id: LINKS_CHANNEL,
            parent: None,
            rank: rank as usize,
            hosts: oxccl_topology::hosts(peer_infos.iter().map(|info| &info.place)).into(),
            shared_memory: false,
            own_oversubscription,
            key: job.derive_key("oxccl links"),
            timeout: None,
            timeout_is_overridden: false,
            transports: Arc::new(transports),
        };

        // Agree on those limits, and on what the cost model needs: the slowest host's bandwidth,
        // whether the ranks of each host share memory, and the fewest threads that a rank has.
        let owned_cores = info.place.owned_cores(peer_infos.iter().map(|info| &info.place));
        let threads = owned_cores.min(settings.threads);
        let mut exchange = job.exchange(settings.timeout);
        let probe = MemoryProbe::run(&mut exchange, &comm, &peer_infos)?;
        let own = LateValues::new(rank, [bandwidth.to_key(), probe.vote(), threads as u64], limits);
        let merged = exchange.all_reduce(own, LateValues::merged).map_err(Error::from_bootstrap)?;
        merged.check_agreement(&job)?;
        let [slowest, lowest_vote, fewest_threads] = merged.minima;
        chooser.all_have_workers = fewest_threads > 1;
        chooser.nominal_bandwidth = NominalBandwidth::from_key(slowest);
        let transports = Arc::get_mut(&mut comm.transports).expect("no link has been made yet");
        transports.net_options.in_flight_bytes =
            in_flight::bytes(job.longest_round_trip(), chooser.nominal_bandwidth.rank);
        transports.cpus =
            Cpus { workers: Workers::new(threads), numa_node: info.place.numa_node() };
        // Machines that were restored from one snapshot look like one host, but for their addresses.
        let addresses = comm.hosts.iter().zip(job.ranks()).map(|(host, info)| (host, info.address));
        transports.net_options.doubts_hosts =
            BTreeSet::from_iter(addresses).len() > BTreeSet::from_iter(comm.hosts.iter()).len();
        if !probe.conclude(lowest_vote) {
            peer_infos.iter_mut().for_each(|info| info.shares_memory = false);
        }
        if !is_existing_rank && peer_infos.iter().any(|info| info.is_existing_rank) {
            job.await_grow_commit(settings.timeout).map_err(Error::from_bootstrap)?;
        }

        // Set up the shared links, and start answering status requests.
        let all_ranks = RankList::new((0..size).collect(), &peer_infos);
        comm.shared_memory = all_ranks.shares_memory;
        let planner = Planner {
            chooser: Arc::new(chooser),
            rank: comm.rank,
            hosts: comm.hosts.clone(),
            domains: all_ranks.domains.clone(),
            shared_memory: comm.shared_memory,
            crowding,
            devices: None,
            tuners: None,
        };
        let recorders = Arc::<CommRegistry>::default();
        let oob = JobOob {
            channel: channel.clone(),
            job: job.clone(),
            ranks: all_ranks.ranks.clone(),
            recorders: recorders.clone(),
        };
        let control = Arc::<SharedLinksQueue>::default();
        let shared_links = SharedLinksOwner::new(comm.clone(), Box::new(oob), &control);
        let budget = Budget::new(shared_links.links().expect("this process made them").clone());
        let deliver = move |event| {
            control.deliver(event);
            None
        };
        channel.open(Arc::new(EventForwarder { deliver, list: all_ranks.clone() }));
        job.respond_early(Arc::new(NotYetMade(recorders.clone())));
        Ok(Self {
            _status: status::serve(&job, recorders.clone()),
            recorders,
            job,
            settings: settings.clone(),
            plugins,
            config: RankConfig { existing_ranks: None, ..config.clone() },
            comm,
            planner,
            cpu_supply,
            budget: Arc::new(budget),
            peer_infos,
            all_ranks,
            shared_links,
            profilers,
            _tracer: tracer,
        })
    }

    /// Starts the rank's transports again, for a communicator on `gpu`, which has adapters of its
    /// own.
    pub fn start_for_device(
        &self,
        gpu: &Gpu,
        list: &RankList,
    ) -> Result<(Arc<Transports>, oxccl_device::DeviceArgs)> {
        let builder = TransportsBuilder::start(&self.config, &self.settings);
        let (mut transports, ..) =
            start_networks(builder, &self.settings, &self.job, &self.peer_infos)?;
        let (ranks, has_died) = (list.ranks.clone(), self.job.death_check());
        let is_dead = Arc::new(move |rank: usize| has_died(ranks[rank]));
        let device_args = plugins::device_args(gpu, &mut transports, &self.settings, is_dead)?;
        Ok((Arc::new(transports), device_args))
    }

    /// Makes the engine of the communicator on `channel`.
    pub fn open_engine(&self, channel: Arc<ControlChannel>, args: &CommArgs) -> Arc<SharedEngine> {
        let id = channel.id();
        let ranks = &args.list.ranks;
        let comm = CommInfo {
            id,
            parent: args.parent,
            rank: args.list.position(self.job.rank()).expect("a rank is in its own communicator"),
            hosts: args.list.hosts.clone(),
            shared_memory: args.list.shares_memory,
            timeout: args.timeout,
            timeout_is_overridden: args.timeout_is_overridden,
            ..self.comm.clone()
        };
        let hash = self.job.hash().wrapping_add(id);
        let info = CommunicatorInfo::new(id, hash, comm.rank, ranks, &args.list.hosts);
        let tuners = self.planner.chooser.open_tuners(&info);
        let planner = Planner {
            tuners: (!tuners.is_empty()).then(|| Arc::new(tuners)),
            rank: comm.rank,
            hosts: comm.hosts.clone(),
            domains: args.list.domains.clone(),
            shared_memory: comm.shared_memory,
            ..self.planner.clone()
        };
        let control = Arc::new(ControlEndpoint::new(&self.recorders, id, ranks.clone()));
        let oob = JobOob {
            channel: channel.clone(),
            job: self.job.clone(),
            ranks: ranks.clone(),
            recorders: self.recorders.clone(),
        };
        let mut engine = Engine::new(comm, planner, Box::new(oob), control.clone());
        if args.initial_links == InitialLinks::Shared && self.shared_links.links().is_some() {
            engine.share(self.budget.clone(), ranks.clone());
        }
        engine.profile(self.open_profilers(&info));
        let shared_engine = Arc::new(SharedEngine::new(engine, self.cpu_supply));
        control.wake_with(progress_thread::waker(&shared_engine));
        let deliver = move |event| control.deliver(event);
        channel.open(Arc::new(EventForwarder { deliver, list: args.list.clone() }));
        shared_engine
    }

    /// Opens each profiler for a communicator, which runs without those that fail.
    fn open_profilers(&self, communicator: &CommunicatorInfo<'_>) -> Vec<Named<CommProfilerBox>> {
        let open = |Named { name, inner }: &Named<ProfilerBox>| {
            let warn = |why: &_| oxccl_log::warn(&format!("profiler {name} is skipped: {why}"));
            let opened = inner.open(communicator).into_result().inspect_err(warn).ok()?;
            Some(Named { name: name.clone(), inner: opened })
        };
        self.profilers.iter().filter_map(open).collect()
    }

    /// The list of these `ranks` of the job.
    pub fn list(&self, ranks: Arc<[u32]>) -> Arc<RankList> {
        RankList::new(ranks, &self.peer_infos)
    }
}
