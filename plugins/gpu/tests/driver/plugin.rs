//! Loads the plugin, and the driver's library beside it.

use std::{array, env};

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

/// Calls a function of the driver's whose parameters are all words.
pub(crate) fn call(cuda: &str, hip: &str, words: &[u64]) -> u32 {
    let [a, b, c, d] = array::from_fn(|at| words.get(at).copied().unwrap_or(0));
    // SAFETY: each test passes what the function takes, and it ignores the other registers.
    unsafe { function::<extern "C" fn(u64, u64, u64, u64) -> u32>(cuda, hip)(a, b, c, d) }
}

/// The address of `value`, as a word for [`call`].
pub(crate) fn out<T>(value: &mut T) -> u64 {
    (value as *mut T).expose_provenance() as u64
}

/// Makes a GPU the thread's current one, as a program's own runtime would.
pub(crate) fn make_current(device: u64) {
    let mut current = device;
    if name() == "cuda" {
        assert_eq!(call("cuDevicePrimaryCtxRetain", "", &[out(&mut current), device]), 0);
    }
    assert_eq!(call("cuCtxSetCurrent", "hipSetDevice", &[current]), 0);
}
