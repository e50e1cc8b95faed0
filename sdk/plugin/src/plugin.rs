//! How a plugin declares what it provides.

use crate::{Algorithm, Device, Host, Net, P2p, Profiler, Result, Shm, Tuner};

/// Starts one component of a plugin. An error means that the component is unavailable, and says
/// why.
type Start<T> = fn(&Host) -> Result<T>;

/// A plugin's name, and the functions that start its components. Pass it to
/// [`plugin!`](crate::plugin!).
#[derive(Clone, Copy, Debug)]
pub struct Plugin {
    pub(crate) name: &'static str,
    pub(crate) revision: u32,
    pub(crate) check_settings: Option<Start<()>>,
    pub(crate) net: Option<Start<Box<dyn Net>>>,
    pub(crate) shm: Option<Start<Box<dyn Shm>>>,
    pub(crate) p2p: Option<Start<Box<dyn P2p>>>,
    pub(crate) device: Option<Start<Box<dyn Device>>>,
    pub(crate) algorithms: Option<Start<Vec<Box<dyn Algorithm>>>>,
    pub(crate) tuner: Option<Start<Box<dyn Tuner>>>,
    pub(crate) profiler: Option<Start<Box<dyn Profiler>>>,
}

impl Plugin {
    /// A plugin named `name`, with no components yet.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            revision: 0,
            check_settings: None,
            net: None,
            shm: None,
            p2p: None,
            device: None,
            algorithms: None,
            tuner: None,
            profiler: None,
        }
    }

    /// For oxccl's own plugins: see `oxccl_abi::Plugin::revision`.
    #[doc(hidden)]
    pub fn revision(self, revision: u32) -> Self {
        Self { revision, ..self }
    }

    /// Adds a network.
    pub fn net(self, start: Start<Box<dyn Net>>) -> Self {
        Self { net: Some(start), ..self }
    }

    /// Sets a function that is called if the network fails to start. A job normally continues
    /// without such a network. If `check` returns an error, the user's settings require the
    /// network, and start-up fails.
    pub fn check_settings(self, check: Start<()>) -> Self {
        Self { check_settings: Some(check), ..self }
    }

    /// Adds shared memory.
    pub fn shm(self, start: Start<Box<dyn Shm>>) -> Self {
        Self { shm: Some(start), ..self }
    }

    /// Adds peer access.
    pub fn p2p(self, start: Start<Box<dyn P2p>>) -> Self {
        Self { p2p: Some(start), ..self }
    }

    /// Adds devices.
    pub fn device(self, start: Start<Box<dyn Device>>) -> Self {
        Self { device: Some(start), ..self }
    }

    /// Adds algorithms.
    pub fn algorithms(self, start: Start<Vec<Box<dyn Algorithm>>>) -> Self {
        Self { algorithms: Some(start), ..self }
    }

    /// Adds a tuner.
    pub fn tuner(self, start: Start<Box<dyn Tuner>>) -> Self {
        Self { tuner: Some(start), ..self }
    }

    /// Adds a profiler.
    pub fn profiler(self, start: Start<Box<dyn Profiler>>) -> Self {
        Self { profiler: Some(start), ..self }
    }
}

/// Makes a [`Plugin`] loadable, by defining and exporting `pub static ENTRY`.
///
/// Only one plugin in a program may export its entry. A crate that is also linked into programs
/// writes `plugin!(..., export_if = feature = "export")`, and exports its entry only with that
/// feature.
///
/// With `nccl = c"NAME"` as the last argument, the library also exports its network to NCCL under
/// that name, as `ncclNetPlugin_v6` to `v12`. Under NCCL, settings come from the environment,
/// [`Host::address`] is `None`, and a listener's address must fit in 119 bytes.
#[macro_export]
macro_rules! plugin {
    ($plugin:expr $(, nccl = $name:expr)? $(,)?) => {
        $crate::plugin!($plugin, export_if = all() $(, nccl = $name)?);
    };
    ($plugin:expr, export_if = $condition:meta, nccl = $name:expr $(,)?) => {
        $crate::plugin!($plugin, export_if = $condition);
        $crate::__export_to_nccl!($plugin, $condition, $name);
    };
    ($plugin:expr, export_if = $condition:meta $(,)?) => {
        #[cfg(all($condition, panic = "abort"))]
        compile_error!("a plugin's panic must unwind to become an error: remove `panic = \
                        \"abort\"`");

        /// The plugin's entry point.
        #[cfg_attr($condition, unsafe(export_name = "oxccl_plugin"))]
        pub static ENTRY: $crate::Entry = {
            extern "C" fn __describe() -> $crate::__private::Outcome<$crate::__private::PluginBox> {
                $crate::__private::describe(|| $plugin)
            }
            extern "C" fn __module() -> $crate::__private::RootModuleResult {
                $crate::__private::module(__describe)
            }
            // SAFETY: `__module` returns what `module` made.
            unsafe { $crate::__private::entry(__module) }
        };
    };
}
