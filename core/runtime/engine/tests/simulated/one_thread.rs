//! The engines of a job on one host, for one thread to poll. Their control messages arrive at once.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use oxccl_abi::PluginBox;
use oxccl_engine::{ControlEndpoint, Engine};
use oxccl_link::{Allocations, CommInfo, Named, OobChannel, OobEvent, Transports};
use oxccl_select::{Chooser, Planner};

use crate::job::start;

pub(crate) struct MessageBus {
    endpoints: Vec<Arc<ControlEndpoint>>,
    /// Marks the ranks that get no control messages, and so answer none.
    pub(crate) is_silent: Vec<AtomicBool>,
    /// Counts control messages, answers included.
    pub(crate) messages: AtomicUsize,
}

impl MessageBus {
    fn deliver(&self, from: usize, to: usize, bytes: Vec<u8>) {
        self.messages.fetch_add(1, Relaxed);
        if !self.is_silent[to].load(Relaxed)
            && let Some(answer) = self.endpoints[to].deliver(OobEvent::Message { from, bytes })
        {
            self.deliver(to, from, answer);
        }
    }
}

struct DirectOob {
    rank: usize,
    exchange: Arc<MessageBus>,
}

impl OobChannel for DirectOob {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.exchange.deliver(self.rank, to, bytes);
    }

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

/// The planner of the rank that `comm` describes.
pub(crate) fn planner(comm: &CommInfo, chooser: Arc<Chooser>) -> Planner {
    Planner {
        chooser,
        rank: comm.rank,
        hosts: comm.hosts.clone(),
        shared_memory: true,
        domains: None,
        crowding: 1.0,
        devices: None,
        tuners: None,
    }
}

/// Shared memory alone.
pub(crate) fn transports(warn: fn(&str)) -> Transports {
    static ALLOCATIONS: Allocations = Allocations::new();

    Transports {
        shm: Some(Named { name: "shm".into(), inner: start(&oxccl_shm::ENTRY, PluginBox::shm) }),
        p2p: None,
        nets: Vec::new(),
        allocations: &ALLOCATIONS,
        net_options: Default::default(),
        cpus: Default::default(),
        wide_links: Arc::default(),
        checksum: false,
        warn,
    }
}

/// `size` engines, which may use only `algorithm`.
pub(crate) fn engines(
    size: usize,
    algorithm: &str,
    warn: fn(&str),
) -> (Vec<Engine>, Arc<MessageBus>) {
    engines_on(transports(warn), size, algorithm)
}

/// As [`engines`], on these `transports`.
pub(crate) fn engines_on(
    transports: Transports,
    size: usize,
    algorithm: &str,
) -> (Vec<Engine>, Arc<MessageBus>) {
    let mut chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    chooser.limit_algorithms(algorithm, &[]).unwrap();
    chooser.all_have_workers = transports.cpus.workers.gain_on(usize::MAX);
    let transports = Arc::new(transports);
    let chooser = Arc::new(chooser);
    let exchange = Arc::new(MessageBus {
        endpoints: (0..size).map(|_| Arc::default()).collect(),
        is_silent: (0..size).map(|_| AtomicBool::new(false)).collect(),
        messages: AtomicUsize::new(0),
    });
    let engine = |rank: usize| {
        let comm = CommInfo {
            id: 1,
            parent: None,
            rank,
            hosts: vec![0; size].into(),
            shared_memory: true,
            own_oversubscription: 1.0,
            key: [7; 32],
            timeout: None,
            timeout_is_overridden: false,
            transports: transports.clone(),
        };
        let oob = Box::new(DirectOob { rank, exchange: exchange.clone() });
        let planner = planner(&comm, chooser.clone());
        Engine::new(comm, planner, oob, exchange.endpoints[rank].clone())
    };
    ((0..size).map(engine).collect(), exchange)
}
