//! The host that drives the mock plugin through the loader, and watches it.

use std::sync::{Arc, Mutex};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{Host, HostArc, LogLevel, Outcome, PluginBox, PluginKind};
use oxccl_loader::Plugins;

#[derive(Clone, Default)]
pub(crate) struct MockHost {
    mode: Arc<Mutex<&'static str>>,
    latest: Arc<Mutex<String>>,
}

impl Host for MockHost {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        (name == "MODE").then(|| RString::from(*self.mode.lock().unwrap())).into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RSome("::1".into())
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        *self.latest.lock().unwrap() = format!("{level}: {text}");
    }
}

impl MockHost {
    /// Starts one of the mock plugin's components.
    pub(crate) fn start<T>(
        kind: PluginKind,
        start: impl Fn(&PluginBox, HostArc) -> Outcome<T>,
    ) -> (Self, T) {
        let mock_host = Self::default();
        let plugins = Plugins::search(&[], &[&crate::mock_plugin::ENTRY]);
        assert_eq!(plugins.rejected(), []);
        let loaded = plugins.providing(kind).next().unwrap();
        assert_eq!(loaded.name(), "mock");
        let host = || HostArc::from_ptr(RArc::new(mock_host.clone()), TD_Opaque);
        let part = mock_host.call("start at Some(::1)", || start(&loaded.plugin, host()));
        (mock_host, part)
    }

    /// Makes a call in every mode, checks that the mock plugin saw `seen`, and returns its good
    /// answer.
    #[track_caller]
    pub(crate) fn call<T>(&self, seen: &str, mut call: impl FnMut() -> Outcome<T>) -> T {
        let error = self.in_mode("fail", seen, &mut call).err().unwrap();
        assert_eq!(error, format!("{seen} failed"));
        self.call_infallible(seen, call)
    }

    /// As [`Self::call`], for a method whose only way to fail is to panic.
    #[track_caller]
    pub(crate) fn call_infallible<T>(&self, seen: &str, mut call: impl FnMut() -> Outcome<T>) -> T {
        let error = self.in_mode("panic", seen, &mut call).err().unwrap();
        assert_eq!(error, format!("plugin mock panicked: {seen} broke"));
        self.in_mode("", seen, call).unwrap()
    }

    /// Drops an object whose destructor panics. A panic that reached the ABI would end the process.
    #[track_caller]
    pub(crate) fn drop_in_panic(&self, object: impl Sized) {
        self.in_mode("panic in drop", "drop", || drop(object));
    }

    #[track_caller]
    fn in_mode<T>(&self, mode: &'static str, seen: &str, call: impl FnOnce() -> T) -> T {
        *self.mode.lock().unwrap() = mode;
        let answer = call();
        *self.mode.lock().unwrap() = "";
        let latest = std::mem::take(&mut *self.latest.lock().unwrap());
        assert_eq!(latest, format!("{}: {seen}", LogLevel::INFO));
        answer
    }
}
