//! The engines of a job on one host, for one thread to poll. Their letters arrive at once.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use oxccl_abi::PluginBox;
use oxccl_engine::{Engine, Mailbox};
use oxccl_link::{Allocations, CommInfo, Named, OobChannel, OobEvent, Transports};
use oxccl_select::{Chooser, Planner};

use crate::job::start;

pub(crate) struct Exchange {
    mailboxes: Vec<Arc<Mailbox>>,
    /// Marks the ranks that get no letters, and so answer none.
    pub(crate) is_silent: Vec<AtomicBool>,
    /// Counts letters, answers included.
    pub(crate) letters: AtomicUsize,
}

impl Exchange {
    fn deliver(&self, from: usize, to: usize, bytes: Vec<u8>) {
        self.letters.fetch_add(1, Relaxed);
        if !self.is_silent[to].load(Relaxed)
            && let Some(answer) = self.mailboxes[to].deliver(OobEvent::Message { from, bytes })
        {
            self.deliver(to, from, answer);
        }
    }
}

struct Direct {
    rank: usize,
    exchange: Arc<Exchange>,
}

impl OobChannel for Direct {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.exchange.deliver(self.rank, to, bytes);
    }

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

/// The planner of the rank that `setup` describes.
pub(crate) fn planner(setup: &CommInfo, chooser: Arc<Chooser>) -> Planner {
    Planner {
        chooser,
        rank: setup.rank,
        hosts: setup.hosts.clone(),
        shared_memory: true,
        crowding: 1.0,
        devices: None,
    }
}

/// Shared memory alone.
pub(crate) fn parts(warn: fn(&str)) -> Transports {
    static ALLOCATIONS: Allocations = Allocations::new();

    Transports {
        shm: Some(Named { name: "shm".into(), inner: start(&oxccl_shm::ENTRY, PluginBox::shm) }),
        p2p: None,
        nets: Vec::new(),
        allocations: &ALLOCATIONS,
        checksum: false,
        warn,
    }
}

/// `size` engines, which may use only `algorithm`.
pub(crate) fn engines(
    size: usize,
    algorithm: &str,
    warn: fn(&str),
) -> (Vec<Engine>, Arc<Exchange>) {
    let mut chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    chooser.limit_algorithms(algorithm, &[]).unwrap();
    let (parts, chooser) = (Arc::new(parts(warn)), Arc::new(chooser));
    let exchange = Arc::new(Exchange {
        mailboxes: (0..size).map(|_| Arc::default()).collect(),
        is_silent: (0..size).map(|_| AtomicBool::new(false)).collect(),
        letters: AtomicUsize::new(0),
    });
    let engine = |rank: usize| {
        let setup = CommInfo {
            id: 1,
            parent: None,
            rank,
            hosts: vec![0; size].into(),
            shared_memory: true,
            own_oversubscription: 1.0,
            key: [7; 32],
            timeout: None,
            transports: parts.clone(),
        };
        let courier = Box::new(Direct { rank, exchange: exchange.clone() });
        let planner = planner(&setup, chooser.clone());
        Engine::new(setup, planner, courier, exchange.mailboxes[rank].clone())
    };
    ((0..size).map(engine).collect(), exchange)
}
