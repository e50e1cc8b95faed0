//! The list of rules.

use oxccl_abi::PluginKind;

use crate::{
    algorithm, device, memory, net, profiler,
    protocol::WorkerMessage,
    rule::{Rule, is_usable},
    tuner,
    worker::{TestContext, ensure},
};

pub(crate) static LOAD: Rule =
    Rule::single("load", load, "it loads, and has a name and a component");

pub(crate) static GROUPS: &[(PluginKind, &[Rule])] = &[
    (PluginKind::NET, net::RULES),
    (PluginKind::SHM, memory::shm::RULES),
    (PluginKind::P2P, memory::p2p::RULES),
    (PluginKind::DEVICE, device::RULES),
    (PluginKind::ALGORITHM, algorithm::RULES),
    (PluginKind::TUNER, tuner::RULES),
    (PluginKind::PROFILER, profiler::RULES),
];

pub(crate) fn all() -> impl Iterator<Item = &'static Rule> {
    [&LOAD].into_iter().chain(GROUPS.iter().flat_map(|group| group.1))
}

fn load(context: &TestContext) {
    let name = context.plugin.name().as_str();
    ensure!(is_usable(name), "its name is {name:?}");
    let kinds = GROUPS.iter().map(|group| group.0).filter(|&kind| context.plugin.provides(kind));
    let (codes, names): (Vec<_>, Vec<_>) = kinds.map(|kind| (kind.code(), kind.name())).unzip();
    ensure!(!codes.is_empty(), "{name} has no component that this release knows");
    WorkerMessage::Provides(codes).send();
    context.note(format!("{name} ({})", names.join(", ")));
}
