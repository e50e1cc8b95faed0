//! Sums among more ranks than threads could be afforded for: one thread polls all the engines.

use std::sync::Arc;

use oxccl_abi::{Call, Collective, DataType, PluginBox};
use oxccl_engine::{Allocations, Courier, Engine, Job, Mailbox, News, Part, Parts, Setup};
use oxccl_plan::Chooser;

use crate::job::start;

const RANKS: usize = 512;

/// The bits of the bf16 numbers 1 and 512.
const ONE: u16 = 0x3f80;
const TOTAL: u16 = 0x4400;

/// Delivers letters at once.
struct Direct {
    rank: usize,
    mailboxes: Arc<[Arc<Mailbox>]>,
}

impl Courier for Direct {
    fn send(&self, to: usize, bytes: Vec<u8>) {
        self.mailboxes[to].deliver(News::Letter { from: self.rank, bytes });
    }

    fn announce(&self, _: Vec<u8>) {}

    fn name(&self, rank: usize) -> String {
        format!("rank {rank}")
    }
}

/// The engines of a job on one host, which may use only `algorithm`.
fn engines(algorithm: &str) -> Vec<Engine> {
    static ALLOCATIONS: Allocations = Allocations::new();
    let mut chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    chooser.limit_algorithms(algorithm, &[]).unwrap();
    let parts = Arc::new(Parts {
        shm: Some(Part { name: "shm".into(), part: start(&oxccl_shm::ENTRY, PluginBox::shm) }),
        p2p: None,
        nets: Vec::new(),
        chooser,
        allocations: &ALLOCATIONS,
        checksum: false,
        warn: |text| panic!("{text}"),
    });
    let mailboxes: Arc<[Arc<Mailbox>]> = (0..RANKS).map(|_| Arc::default()).collect();
    let engine = |rank: usize| {
        let setup = Setup {
            id: 1,
            rank,
            hosts: vec![0; RANKS],
            shared_memory: true,
            crowding: 1.0,
            own_crowding: 1.0,
            key: [7; 32],
            timeout: None,
            parts: parts.clone(),
        };
        let courier = Box::new(Direct { rank, mailboxes: mailboxes.clone() });
        Engine::new(setup, courier, mailboxes[rank].clone())
    };
    (0..RANKS).map(engine).collect()
}

#[test]
fn the_bf16_ones_of_512_ranks_sum_to_512() {
    // A ring's reduce adds through as many hops as its all-reduce, in two steps a rank, not 2,000.
    for (algorithm, collective) in [("ring", Collective::REDUCE), ("tree", Collective::ALL_REDUCE)]
    {
        let mut outputs = vec![0_u16; RANKS];
        let mut engines = engines(algorithm);
        let submit = |(engine, output): (&mut Engine, &mut u16)| {
            let job = Job {
                call: Call::new(collective, DataType::BF16, 1),
                input: std::ptr::from_ref(&ONE).cast(),
                output: std::ptr::from_mut(output).cast(),
                factor: [0; 8],
                combine: None,
            };
            // SAFETY: each buffer has the call's one element, and outlives the engines.
            unsafe { engine.submit(&job) }
        };
        let tickets = Vec::from_iter(engines.iter_mut().zip(&mut outputs).map(submit));
        while engines.iter_mut().fold(false, |moved, engine| moved | engine.poll()) {}
        for (engine, ticket) in engines.iter_mut().zip(tickets) {
            assert_eq!(engine.outcome(ticket), Some(Ok(())), "{algorithm}");
        }
        let results = if collective.is_rooted() { &outputs[..1] } else { &outputs[..] };
        assert_eq!(results, vec![TOTAL; results.len()], "{algorithm}");
    }
}
