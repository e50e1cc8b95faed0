//! A plugin's entry point, and what the host gives it in return.

use abi_stable::{
    StableAbi,
    library::{LibHeader, RootModule},
    sabi_trait,
    sabi_types::VersionStrings,
    std_types::{RArc, RBox, ROption, RStr, RString, RVec},
};

use crate::{AlgorithmBox, DeviceBox, LogLevel, NetBox, Outcome, P2pBox, PluginKind, ShmBox};

/// The name under which a plugin's `.so` exports its [`Entry`].
pub const ENTRY_SYMBOL: &str = "oxccl_plugin";

/// The way into a plugin, linked in or loaded: its version, its layout and its [`Module`].
#[repr(transparent)]
pub struct Entry(#[doc(hidden)] pub LibHeader);

/// What a plugin may ask of the host.
#[sabi_trait]
pub trait Host: Send + Sync + Clone {
    /// The value of a setting, named without its prefix.
    fn setting(&self, name: RStr<'_>) -> ROption<RString>;

    /// The IP address, as text, at which the job's other ranks reach this one; none outside a job.
    fn address(&self) -> ROption<RString>;

    /// Writes a line to the host's log.
    #[sabi(last_prefix_field)]
    fn log(&self, level: LogLevel, text: RStr<'_>);
}

/// A [`Host`], as a plugin holds it.
pub type HostArc = Host_TO<'static, RArc<()>>;

/// A named set of things that the runtime can start.
#[sabi_trait]
pub trait Plugin: Send + Sync {
    /// The name by which users ask for it.
    fn name(&self) -> RStr<'_>;

    /// Whether it has something of this kind to start.
    fn provides(&self, kind: PluginKind) -> bool;

    /// Starts its network.
    fn net(&self, host: HostArc) -> Outcome<NetBox>;

    /// Starts its shared memory.
    fn shm(&self, host: HostArc) -> Outcome<ShmBox>;

    /// Starts its peer access.
    fn p2p(&self, host: HostArc) -> Outcome<P2pBox>;

    /// Starts its devices.
    fn device(&self, host: HostArc) -> Outcome<DeviceBox>;

    /// Starts its algorithms.
    #[sabi(last_prefix_field)]
    fn algorithms(&self, host: HostArc) -> Outcome<RVec<AlgorithmBox>>;

    /// Rises when one of oxccl's own plugins is corrected, so that an older file of that name does
    /// not take the place of the linked-in copy. Other plugins have 0.
    fn revision(&self) -> u32 {
        0
    }

    /// Fails if the user's settings demand something that it cannot give, which stops the job. It is
    /// asked when its network does not start, since the job would otherwise do without that.
    fn check_settings(&self, _host: HostArc) -> Outcome<()> {
        Outcome::ROk(())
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
