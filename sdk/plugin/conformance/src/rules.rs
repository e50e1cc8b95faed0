//! The list of rules.

use oxccl_abi::PluginKind;

use crate::{
    algorithm, device, memory, net,
    probe::{Probe, demand},
    rule::{Rule, is_usable},
    talk::Said,
};

pub(crate) static LOAD: Rule = Rule::alone("load", load, "it loads, and has a name and a part");

pub(crate) static GROUPS: &[(PluginKind, &[Rule])] = &[
    (PluginKind::NET, net::RULES),
    (PluginKind::SHM, memory::shm::RULES),
    (PluginKind::P2P, memory::p2p::RULES),
    (PluginKind::DEVICE, device::RULES),
    (PluginKind::ALGORITHM, algorithm::RULES),
];

pub(crate) fn all() -> impl Iterator<Item = &'static Rule> {
    [&LOAD].into_iter().chain(GROUPS.iter().flat_map(|group| group.1))
}

fn load(probe: &Probe) {
    let name = probe.plugin.name().as_str();
    demand!(is_usable(name), "its name is {name:?}");
    let kinds = GROUPS.iter().map(|group| group.0).filter(|&kind| probe.plugin.provides(kind));
    let (codes, names): (Vec<_>, Vec<_>) = kinds.map(|kind| (kind.code(), kind.name())).unzip();
    demand!(!codes.is_empty(), "{name} has no part that this release knows");
    Said::Provides(codes).send();
    probe.note(format!("{name} ({})", names.join(", ")));
}
