//! Binding: how the ranks of a communicator tell each other about their devices, and choose their
//! routes.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
    time::Duration,
};

use oxccl_abi::DeviceBox;
use oxccl_engine::Engine;
use oxccl_link::{CommInfo, Rails};
use oxccl_os::lock;
use oxccl_select::Planner;
use oxccl_verify::DeviceLayout;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    DeviceExecutor,
    buffer_config::{self, BufferConfig},
    deferred_free,
    device_proxy::DeviceProxy,
    executor::ExecutorArgs,
    fifo::FifoKey,
    p2p::{P2pSetup, PeerDevice},
    resources::{DeviceResources, GdrCaps, IsDead, OwnedMemory},
};

/// A collective in host memory among the ranks that bind.
pub trait AllGather {
    /// Why binding failed.
    type Error;

    /// Every rank's value, in rank order.
    fn all_gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>, Self::Error>;

    /// The error to report when `rank` could not do its part.
    fn blame(&self, rank: usize, why: &str) -> Self::Error;
}

/// The device that a rank binds to.
pub struct DeviceArgs {
    /// The plugin's name.
    pub name: String,
    /// The plugin.
    pub vendor: Arc<DeviceBox>,
    /// The device's number.
    pub number: usize,
    /// What distinguishes the device from the host's other devices.
    pub uuid: [u8; 16],
    /// How the rank's best network may take the device's memory.
    pub gdr: GdrCaps,
    /// The bytes a second that the device's rails on that network claim to carry.
    pub bandwidth: Option<u64>,
    /// How long a failed call may hold its stream before the device is stopped.
    pub failure_grace: Option<Duration>,
    /// Whether a wait gives the device up. By default it does if another process shares the device.
    pub yields: Option<bool>,
    /// Whether the buffers of captured calls are registered.
    pub registers_graphs: bool,
    /// Which of the communicator's ranks have died.
    pub is_dead: IsDead,
}

/// What each rank tells the others when they bind.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct BindInfo {
    device: Option<PeerDevice>,
    /// The names of the plugin that gives the rank shared memory, and of its best network.
    shm_plugin: Option<String>,
    net: Option<String>,
    /// The rails on that network, and what they claim to carry.
    rails: Option<Rails>,
    bandwidth: Option<u64>,
    fifo_bytes: Option<usize>,
}

/// A number that identifies this process. Its process id alone would not do, in containers.
fn process() -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(std::process::id())
}

/// What binding gives a rank, to start its engine with.
pub struct Binding {
    comm: CommInfo,
    devices: Arc<DeviceLayout>,
    buffers: BufferConfig,
    /// Present if this rank has a device.
    own: Option<(DeviceResources, ExecutorArgs)>,
}

/// Every rank's value, or an error on all ranks if any rank has none.
fn all_gather_ok<G: AllGather, T: Serialize + DeserializeOwned>(
    ranks: &G,
    own: Result<T, String>,
) -> Result<Vec<T>, G::Error> {
    let all = ranks.all_gather(&own)?.into_iter().enumerate();
    all.map(|(rank, value)| value.map_err(|why| ranks.blame(rank, &why))).collect()
}

/// Binds a rank of the communicator `comm` to the device in `args`, or with none to host memory.
/// All ranks call this together, and all fail if any does. `fifo_bytes` is the FIFO size that the
/// user asked for, of which the smallest is used.
pub fn bind<G: AllGather>(
    ranks: &G,
    comm: CommInfo,
    args: Result<Option<DeviceArgs>, String>,
    fifo_bytes: Option<usize>,
) -> Result<Binding, G::Error> {
    deferred_free::collect();

    // Exchange each rank's device and transports, and agree on buffer sizes.
    let transports = &comm.transports;
    let rank = comm.rank;
    let hosts = &comm.hosts;
    let device = |args: &DeviceArgs| PeerDevice {
        vendor: args.name.clone(),
        number: args.number,
        uuid: args.uuid,
        process: process(),
        allows_p2p: transports.p2p.is_some(),
    };
    let shm_plugin =
        transports.shm.as_ref().map(|shm| &shm.name).or(transports.p2p.as_ref().map(|p| &p.name));
    let info = args.as_ref().map_err(Clone::clone).map(|args| BindInfo {
        device: args.as_ref().map(device),
        shm_plugin: shm_plugin.cloned(),
        net: transports.nets.first().map(|net| net.name.clone()),
        rails: transports.nets.first().map(|net| net.rails.clone()),
        bandwidth: args.as_ref().and_then(|args| args.bandwidth),
        fifo_bytes,
    });
    let infos = all_gather_ok(ranks, info)?;

    let p2p_domain = |rank: usize| {
        let BindInfo { device, shm_plugin, .. } = &infos[rank];
        Some((hosts[rank], &device.as_ref()?.vendor, shm_plugin.as_ref()?))
    };
    let devices = buffer_config::devices(
        hosts,
        infos.iter().map(|info| info.device.is_some()).collect(),
        infos.iter().filter_map(|info| info.fifo_bytes).min(),
        (0..infos.len())
            .all(|other| p2p_domain(other).is_some() && p2p_domain(other) == p2p_domain(0)),
    )
    .with_rank_bandwidth(infos.iter().filter_map(|info| info.bandwidth).min());

    // Create the queue. Local peers share FIFOs, so they run kernel plans only if all of them can.
    let peer_devices =
        infos.iter().enumerate().filter_map(|(r, info)| Some((r, info.device.as_ref()?)));
    let is_local = |other: usize| {
        other == rank || p2p_domain(rank).is_some() && p2p_domain(other) == p2p_domain(rank)
    };
    let local_ranks: Vec<_> = peer_devices.clone().filter(|device| is_local(device.0)).collect();
    let args = args.ok().flatten();
    let start = |args: &DeviceArgs| {
        let is_time_sliced = |(other, device): (usize, &PeerDevice)| {
            hosts[other] == hosts[rank] && device.uuid == args.uuid && device.process != process()
        };
        let owned = OwnedMemory::new(args.vendor.clone(), args.number);
        let yields = args.yields.unwrap_or_else(|| peer_devices.clone().any(is_time_sliced));
        DeviceResources::new(owned, yields, rank, args.failure_grace, args.is_dead.clone())
    };
    let resources = args.as_ref().map(start).transpose();
    let can_run = |own: &Option<DeviceResources>| {
        own.as_ref().is_some_and(|own| lock(&own.queue).runs_kernel_plans())
    };
    let can_run = all_gather_ok(ranks, resources.as_ref().map(can_run).map_err(Clone::clone))?;
    let buffers = BufferConfig::new(&devices, local_ranks.iter().all(|local| can_run[local.0]));

    // Allocate this rank's FIFOs for the peers that can map them, and exchange the handles.
    let p2p = P2pSetup::new(&comm, buffers, local_ranks);
    let mut own = resources.ok().flatten().map(|resources| (p2p, resources));
    let handles = own.as_mut().map(|(p2p, resources)| {
        if buffers.runs_kernel_plans {
            resources.fifo_table = Some(lock(&resources.memory).new_fifo_table(hosts.len() - 1)?);
        }
        p2p.create_handles(resources)
    });
    let all_handles = all_gather_ok(ranks, handles.unwrap_or(Ok(Default::default())))?;

    // Try each local peer's handles, and exchange the routes that worked.
    let routes = own.as_mut().map(|(p2p, resources)| p2p.probe(resources, &all_handles));
    let routes = all_gather_ok(ranks, routes.unwrap_or(Ok(Vec::new())))?;

    // Build the FIFOs, and make sure that every rank succeeded.
    let finish = |((p2p, mut resources), args): ((P2pSetup<'_>, DeviceResources), DeviceArgs)| {
        p2p.finish(&mut resources, &routes)?;
        let mut owned = lock(&resources.memory);
        let scratch = owned.allocate(buffers.scratch_bytes)?;
        let address = scratch.address();
        owned.own.push(scratch);
        drop(owned);
        let gdr = |(other, info): (usize, &BindInfo)| {
            let is_far =
                hosts[other] != hosts[rank] || info.shm_plugin.is_none() || shm_plugin.is_none();
            // Only the nearest adapters are known to be near enough to take the device's memory.
            let stays_near =
                infos[rank].rails.as_ref().zip(info.rails.as_ref()).is_some_and(|(own, peer)| {
                    own.toward(peer, rank < other).iter().all(|rail| own.nearest.contains(rail))
                });
            if is_far && stays_near && info.net == infos[rank].net {
                args.gdr
            } else {
                GdrCaps::default()
            }
        };
        let mut gdr: Vec<GdrCaps> = infos.iter().enumerate().map(gdr).collect();
        // A FIFO to the proxy is normally made on first use. That may wait for the device, and so
        // for ever if a peer in this process is already waiting there for the same call.
        let in_process =
            peer_devices.clone().filter(|it| it.0 != rank && it.1.process == process());
        for (peer, _) in in_process.filter(|it| !resources.local_peers.contains_key(&it.0)) {
            for key in FifoKey::all_with(peer) {
                resources.add_proxied_fifo(key, &buffers, &mut gdr[peer])?;
            }
        }
        let registers_graphs = args.registers_graphs;
        Ok((resources, ExecutorArgs { scratch: address, gdr, registers_graphs }))
    };
    let own: Result<_, String> = own.zip(args).map(finish).transpose();
    all_gather_ok(ranks, own.as_ref().map(drop).map_err(Clone::clone))?;
    Ok(Binding { own: own.ok().flatten(), comm, devices: Arc::new(devices), buffers })
}

impl Binding {
    /// Prepares the communicator's engine, before any rank makes a call. A rank with a device makes
    /// its calls through the result, and `wake` must then get the engine polled for as long as it
    /// has work.
    pub fn start(
        self,
        engine: &mut Engine,
        wake: Box<dyn Fn() + Send + Sync>,
    ) -> Option<DeviceExecutor> {
        let Self { comm, devices, buffers, own } = self;
        let Some((resources, args)) = own else {
            if devices.on_device().contains(&true) {
                engine.join_devices(devices, buffers.piece_bytes);
            }
            return None;
        };
        let resources = Arc::new(resources);
        deferred_free::register(&resources);
        let is_profiled = engine.profiles(oxccl_abi::EventMask::DEVICE);
        let proxy = DeviceProxy::new(resources.clone(), is_profiled);
        engine.attach_proxy(Box::new(proxy), comm.transports.clone());
        let planner = Planner { devices: Some(devices), ..engine.planner().clone() };
        Some(DeviceExecutor::new((comm, planner), buffers, resources, args, is_profiled, wake))
    }
}
