//! Which chunk size wins among those that cost the same.

use oxccl_abi::{Call, Collective, DataType, PluginBox};
use oxccl_select::{Chooser, NominalBandwidth, PlanTarget};

use crate::job::start;

#[test]
fn a_slow_network_gets_chunks_that_fill_it_for_a_scheduler_tick() {
    let mut chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    chooser.nominal_bandwidth = NominalBandwidth { host: 125e6, rank: 125e6 };
    let call = Call::new(Collective::ALL_REDUCE, DataType::F32, 25 << 18);
    let chunk_on = |hosts: &[u32]| {
        let target = PlanTarget::new(chooser.facts(hosts, true, 1.0), None);
        chooser.choose(&call, &target).unwrap().chunk_bytes
    };
    assert_eq!(chunk_on(&[0, 1]), 512 << 10);
    assert_eq!(chunk_on(&[0, 0]), 256 << 10);
    assert_eq!(chunk_on(&[0; 8]), 64 << 10);
}

#[test]
fn a_large_host_works_within_its_domains_first() {
    let chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    let numbers = Vec::from_iter((0..256).map(|rank| rank / 16));
    let chosen = |domains| {
        let target =
            PlanTarget::new(chooser.facts(&[0; 256], true, 1.0), None).with_domains(domains);
        let call = Call::new(Collective::ALL_REDUCE, DataType::F32, 1 << 18);
        chooser.name(&chooser.choose(&call, &target).unwrap()).to_owned()
    };
    assert_eq!(chosen(Some(&numbers)), "hierarchical");
    assert_ne!(chosen(None), "hierarchical");
}
