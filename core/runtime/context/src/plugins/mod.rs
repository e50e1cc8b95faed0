//! Finds and starts the plugins that a rank uses.

mod algorithms;
mod builder;
mod devices;
mod networks;

use std::{net::IpAddr, path::PathBuf};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{HostArc, LogLevel, Outcome, P2pBox, PluginBox, PluginKind, ProfilerBox};
use oxccl_link::{Allocations, Named};
use oxccl_loader::{Loaded, Origin, Plugins};
use oxccl_log::warn;
use oxccl_settings::{Settings, Values};

use crate::{LinkedIn, RankConfig};

pub use self::devices::Gpu;
pub(crate) use self::{
    algorithms::{CHOICE_LIMITS, limit_choices},
    builder::TransportsBuilder,
    devices::device_args,
    networks::NetworkList,
};

/// The buffers of this process that peers can map.
pub static ALLOCATIONS: Allocations = Allocations::new();

/// The settings that a network's plugin may put in the environment as it starts, as aws-ofi-nccl
/// does. NCCL reads them only afterwards.
const SET_BY_NETWORKS: [&str; 3] = ["ALGO", "PROTO", "TOPO_FILE"];

/// The settings as they are once the networks have started.
pub(crate) fn settings_after_networks(values: &Values) -> Settings {
    let mut values = values.clone();
    values.reread_from_env(&SET_BY_NETWORKS);
    Settings::read(&values).0
}

/// A plugin that a rank has started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PluginReport {
    /// The plugin's name.
    pub name: String,
    /// The file that the plugin was loaded from, unless it is linked in.
    pub file: Option<PathBuf>,
}

#[derive(Clone)]
struct HostServices {
    plugin: String,
    values: Values,
    address: Option<IpAddr>,
    job_hash: Option<u64>,
}

impl oxccl_abi::Host for HostServices {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        // The runtime sets these two, and the user cannot.
        if name == "JOB_HASH" {
            return self.job_hash.map(|hash| hash.to_string().into()).into();
        }
        if name == "UNSUPPORTED_RDMA_SETTINGS" {
            return self.values.unsupported_for_rdma().map(Into::into).into();
        }
        // Plugins must not see the job's secret.
        self.values.text(name.as_str()).filter(|_| name != "JOB_KEY").map(Into::into).into()
    }

    fn address(&self) -> ROption<RString> {
        self.address.map(|address| address.to_string().into()).into()
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        // A subscriber's panic must not cross into the plugin.
        let _ = std::panic::catch_unwind(|| match level {
            LogLevel::WARN => warn(&format!("plugin {}: {text}", self.plugin)),
            LogLevel::INFO => oxccl_log::info!(INIT | NET, None, "plugin {}: {text}", self.plugin),
            _ => oxccl_log::trace!(INIT | NET, None, "plugin {}: {text}", self.plugin),
        });
    }
}

/// The [`oxccl_abi::Host`] for `plugin`, in a rank that the others reach at `address`.
pub fn host(plugin: &str, values: &Values, address: Option<IpAddr>) -> HostArc {
    host_in_job(plugin, values, address, None)
}

fn host_in_job(
    plugin: &str,
    values: &Values,
    address: Option<IpAddr>,
    job_hash: Option<u64>,
) -> HostArc {
    let services =
        HostServices { plugin: plugin.into(), values: values.clone(), address, job_hash };
    HostArc::from_ptr(RArc::new(services), TD_Opaque)
}

/// The plugins that were found, and a record of those that have been started.
pub struct PluginRegistry {
    pub(crate) found: Plugins,
    values: Values,
    linked_in: &'static LinkedIn,
    started: Vec<PluginReport>,
    /// Known once the rank has joined its job.
    pub(crate) job_hash: Option<u64>,
}

impl PluginRegistry {
    /// Finds the plugins, and starts none.
    pub fn search(RankConfig { values, linked_in, .. }: &RankConfig, settings: &Settings) -> Self {
        let directories: Vec<_> = settings
            .plugin_path
            .iter()
            .cloned()
            .chain(oxccl_loader::installed_directory())
            .collect();
        let found = Plugins::search(
            &directories,
            if settings.builtin_disable { &[] } else { linked_in.plugins },
        );
        Self { found, values: values.clone(), linked_in, started: Vec::new(), job_hash: None }
    }

    /// Starts the components of one kind that are `wanted`, in the order found, until `enough` have
    /// started. It also returns why each of the others did not start.
    fn start<T>(
        &mut self,
        (kind, start): (PluginKind, impl Fn(&PluginBox, HostArc) -> Outcome<T>),
        address: Option<IpAddr>,
        wanted: impl Fn(&str) -> bool,
        enough: usize,
    ) -> (Vec<Named<T>>, Vec<String>) {
        let mut components = Vec::new();
        let mut reasons = Vec::new();
        for loaded @ Loaded { plugin, origin } in
            self.found.providing(kind).filter(|l| wanted(l.name()))
        {
            if components.len() == enough {
                break;
            }
            let name = loaded.name().to_owned();
            let host = host_in_job(&name, &self.values, address, self.job_hash);
            match start(plugin, host).into_result() {
                Ok(component) => {
                    let file =
                        if let Origin::File(path) = origin { Some(path.clone()) } else { None };
                    let report = PluginReport { name: name.clone(), file };
                    if !self.started.contains(&report) {
                        self.started.push(report);
                    }
                    components.push(Named { name, inner: component });
                }
                Err(why) => {
                    oxccl_log::info!(INIT, None, "{kind} plugin {name} is unavailable: {why}");
                    reasons.push(format!("{name} is unavailable: {why}"));
                }
            }
        }
        (components, reasons)
    }

    /// The names of the plugins that have a component of this kind, in the order found.
    pub(crate) fn names(&self, kind: PluginKind) -> Vec<String> {
        self.found.providing(kind).map(|loaded| loaded.name().into()).collect()
    }

    fn find(&self, kind: PluginKind, name: &str) -> Option<&PluginBox> {
        self.found.providing(kind).find(|found| found.name() == name).map(|found| &found.plugin)
    }

    /// Starts one plugin's component, or says why it is unavailable.
    pub(crate) fn start_named<T>(
        &mut self,
        kind: (PluginKind, impl Fn(&PluginBox, HostArc) -> Outcome<T>),
        address: Option<IpAddr>,
        name: &str,
    ) -> std::result::Result<T, String> {
        let (mut components, reasons) = self.start(kind, address, |found| found == name, 1);
        components.pop().map(|started| started.inner).ok_or_else(|| reasons.concat())
    }

    /// Every profiler that starts, in a rank that the others reach at `address`.
    pub(crate) fn start_profilers(&mut self, address: IpAddr) -> Vec<Named<ProfilerBox>> {
        let kind = (PluginKind::PROFILER, PluginBox::profiler);
        self.start(kind, Some(address), |_| true, usize::MAX).0
    }

    /// The first plugin for peer access that starts.
    pub fn start_p2p(&mut self) -> Option<Named<P2pBox>> {
        self.start((PluginKind::P2P, PluginBox::p2p), None, |_| true, 1).0.pop()
    }
}
