//! Loads the plugin, and the driver's library beside it.

use std::env;

use abi_stable::sabi_trait::TD_Opaque;
use abi_stable::std_types::{RArc, ROption, RStr, RString};
use libloading::Library;
use oxccl_abi::{DeviceBox, Host, HostArc, LogLevel, Outcome, PluginKind};
use oxccl_loader::Plugins;

#[derive(Clone)]
struct Silent;

impl Host for Silent {
    fn setting(&self, _: RStr<'_>) -> ROption<RString> {
        ROption::RNone
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, _: LogLevel, _: RStr<'_>) {}
}

pub(crate) fn name() -> String {
    env::var("OXCCL_TEST_DEVICE").unwrap_or_else(|_| "cuda".into())
}

/// The first if the plugin is CUDA's, and otherwise the second.
pub(crate) fn by_vendor<T>(cuda: T, rocm: T) -> T {
    if name() == "cuda" { cuda } else { rocm }
}

pub(crate) fn start() -> Outcome<DeviceBox> {
    let directory =
        env::var_os("OXCCL_TEST_PLUGINS").expect("OXCCL_TEST_PLUGINS names the plugins");
    let plugins = Plugins::search(&[directory.into()], &[]);
    let found = plugins.providing(PluginKind::DEVICE).find(|loaded| loaded.name() == name());
    let loaded = found.unwrap_or_else(|| panic!("no {}: {:?}", name(), plugins.rejected()));
    loaded.plugin.device(HostArc::from_ptr(RArc::new(Silent), TD_Opaque))
}

/// A function of the driver's, by its CUDA name or its HIP name.
///
/// # Safety
/// `F` is its type.
pub(crate) unsafe fn function<F: Copy>(cuda: &str, hip: &str) -> F {
    let names = by_vendor(&["libcuda.so.1"][..], &["libamdhip64.so.7", "libamdhip64.so.6"]);
    // SAFETY: the library is the one that the plugin uses, and stays loaded.
    unsafe {
        let library = names.iter().find_map(|name| Library::new(name).ok()).unwrap();
        *Box::leak(Box::new(library)).get(by_vendor(cuda, hip).as_bytes()).unwrap()
    }
}
