//! A plugin's entry point, and the services that the runtime gives a plugin.

use abi_stable::{
    StableAbi,
    library::{LibHeader, RootModule},
    sabi_trait,
    sabi_types::VersionStrings,
    std_types::{RArc, RBox, ROption, RStr, RString, RVec},
};

use crate::{
    AlgorithmBox, DeviceBox, LogLevel, NetBox, Outcome, P2pBox, PluginKind, ProfilerBox, ShmBox,
    TunerBox,
};

/// The name under which a plugin's `.so` exports its [`Entry`].
pub const ENTRY_SYMBOL: &str = "oxccl_plugin";

/// The entry point of a linked-in or loaded plugin: its version, layout and [`Module`].
#[repr(transparent)]
pub struct Entry(#[doc(hidden)] pub LibHeader);

/// The runtime that hosts a plugin, as the plugin sees it.
#[sabi_trait]
pub trait Host: Send + Sync + Clone {
    /// The value of a setting, named without its prefix.
    fn setting(&self, name: RStr<'_>) -> ROption<RString>;

    /// The IP address, as text, at which the job's other ranks reach this one; none outside a job.
    fn address(&self) -> ROption<RString>;

    /// Writes a line to oxccl's log.
    #[sabi(last_prefix_field)]
    fn log(&self, level: LogLevel, text: RStr<'_>);
}

/// A [`Host`], as a plugin holds it.
pub type HostArc = Host_TO<'static, RArc<()>>;

/// A named plugin, which provides one or more [kinds](PluginKind) of component.
#[sabi_trait]
pub trait Plugin: Send + Sync {
    /// The name that selects the plugin in settings.
    fn name(&self) -> RStr<'_>;

    /// Whether the plugin provides a component of this kind.
    fn provides(&self, kind: PluginKind) -> bool;

    /// Starts the plugin's network.
    fn net(&self, host: HostArc) -> Outcome<NetBox>;

    /// Starts the plugin's shared memory.
    fn shm(&self, host: HostArc) -> Outcome<ShmBox>;

    /// Starts the plugin's direct access to peers' memory.
    fn p2p(&self, host: HostArc) -> Outcome<P2pBox>;

    /// Starts the plugin's devices.
    fn device(&self, host: HostArc) -> Outcome<DeviceBox>;

    /// Starts the plugin's algorithms.
    #[sabi(last_prefix_field)]
    fn algorithms(&self, host: HostArc) -> Outcome<RVec<AlgorithmBox>>;

    /// Rises when one of oxccl's own plugins is corrected, so that an older file of that name does
    /// not take the place of the linked-in copy. Other plugins have 0.
    fn revision(&self) -> u32 {
        0
    }

    /// Fails if the user's settings require something that the plugin cannot provide. The runtime
    /// calls this when the plugin's network does not start, and an error stops the job.
    fn check_settings(&self, _host: HostArc) -> Outcome<()> {
        Outcome::ROk(())
    }

    /// Starts the plugin's tuner.
    fn tuner(&self, _host: HostArc) -> Outcome<TunerBox> {
        Outcome::RErr("the plugin has no such component".into())
    }

    /// Starts the plugin's profiler.
    fn profiler(&self, _host: HostArc) -> Outcome<ProfilerBox> {
        Outcome::RErr("the plugin has no such component".into())
    }
}

/// Any [`Plugin`].
pub type PluginBox = Plugin_TO<'static, RBox<()>>;

/// The root of a plugin, linked in or loaded. The loader checks the layout of every type that can
/// be reached from here.
#[repr(C)]
#[derive(StableAbi)]
#[sabi(kind(Prefix(prefix_ref = ModuleRef)))]
#[sabi(missing_field(option))]
pub struct Module {
    /// Describes the plugin, without starting anything.
    #[sabi(last_prefix_field)]
    pub plugin: extern "C" fn() -> Outcome<PluginBox>,
}

impl RootModule for ModuleRef {
    abi_stable::declare_root_module_statics! {ModuleRef}
    const BASE_NAME: &'static str = ENTRY_SYMBOL;
    const NAME: &'static str = "oxccl plugin";
    const VERSION_STRINGS: VersionStrings = abi_stable::package_version_strings!();
}
