//! Plans are priced by the adapters that they use.

use oxccl_abi::{Call, Collective, DataType, LinkCost, PluginBox};
use oxccl_select::{Chooser, NominalBandwidth, PlanTarget};
use oxccl_verify::DeviceLayout;

use crate::job::start;

/// What one adapter carries. A host has eight.
const ADAPTER: f64 = 1e9;
const BYTES: usize = 1 << 30;

fn chooser(rails: f64) -> Chooser {
    let mut chooser = Chooser::new(start(&oxccl_algorithms::ENTRY, PluginBox::algorithms).into());
    chooser.nominal_bandwidth = NominalBandwidth { host: 8.0 * ADAPTER, rank: rails * ADAPTER };
    chooser
}

fn hosts(per_host: u32) -> Vec<u32> {
    (0..4 * per_host).map(|rank| rank / per_host).collect()
}

fn call(collective: Collective, ranks: usize) -> Call<'static> {
    Call::new(collective, DataType::F32, BYTES / 4 / ranks)
}

/// The time of an all-gather by `name`, in units of the time that one adapter takes for its bytes.
fn price(chooser: &Chooser, name: &str, hosts: &[u32], devices: Option<&DeviceLayout>) -> f64 {
    let target = PlanTarget::new(chooser.facts(hosts, true, 1.0), devices);
    let all = chooser.candidates(&call(Collective::ALL_GATHER, hosts.len()), &target).unwrap();
    let seconds = all.iter().filter(|it| chooser.name(it) == name).map(|it| it.seconds);
    seconds.reduce(f64::min).unwrap() * ADAPTER / BYTES as f64
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 0.01, "{found} is not {expected}");
}

#[test]
fn the_ring_is_priced_at_the_rails_of_one_rank() {
    for rails in [1.0, 2.0] {
        assert_near(price(&chooser(rails), "ring", &hosts(8), None), 31.0 / 32.0 / rails);
    }
}

#[test]
fn a_communicator_has_only_the_adapters_of_its_own_ranks() {
    assert_near(price(&chooser(1.0), "hierarchical", &hosts(2), None), 0.75 / 2.0);
}

#[test]
fn a_device_has_only_its_own_rails_although_its_rank_has_all() {
    let hosts = hosts(8);
    let devices = DeviceLayout::new(&hosts, vec![true; 32], 1 << 20)
        .with_rank_bandwidth(Some(ADAPTER as u64));
    assert_near(price(&chooser(8.0), "ring", &hosts, Some(&devices)), 31.0 / 32.0);
    assert_near(price(&chooser(8.0), "hierarchical", &hosts, Some(&devices)), 0.75 / 8.0);
}

#[test]
fn a_measured_link_is_that_of_one_rank() {
    let mut chooser = chooser(1.0);
    chooser.table.network = Some(LinkCost { bandwidth: ADAPTER / 2.0, ..LinkCost::NETWORK });
    assert_near(price(&chooser, "ring", &hosts(8), None), 2.0 * 31.0 / 32.0);
    assert_near(price(&chooser, "hierarchical", &hosts(8), None), 2.0 * 0.75 / 8.0);
}

#[test]
fn large_calls_use_every_adapter() {
    let hosts = hosts(8);
    let chooser = chooser(1.0);
    let target = PlanTarget::new(chooser.facts(&hosts, true, 1.0), None);
    for collective in [Collective::ALL_GATHER, Collective::REDUCE_SCATTER, Collective::ALL_REDUCE] {
        let choice = chooser.choose(&call(collective, 32), &target).unwrap();
        let name = chooser.name(&choice);
        let is_halving = collective == Collective::ALL_REDUCE && name == "halving";
        assert!(name == "hierarchical" || is_halving, "{name} for {collective}");
    }
}
