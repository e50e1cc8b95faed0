//! The host that drives the puppet through the loader, and watches it.

use std::sync::{Arc, Mutex};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{Host, HostArc, LogLevel, Outcome, PluginBox, PluginKind};
use oxccl_loader::Plugins;

#[derive(Clone, Default)]
pub(crate) struct Stage {
    mood: Arc<Mutex<&'static str>>,
    latest: Arc<Mutex<String>>,
}

impl Host for Stage {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        (name == "MOOD").then(|| RString::from(*self.mood.lock().unwrap())).into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RSome("::1".into())
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        *self.latest.lock().unwrap() = format!("{level}: {text}");
    }
}

impl Stage {
    /// Starts one of the puppet's parts.
    pub(crate) fn start<T>(
        kind: PluginKind,
        start: impl Fn(&PluginBox, HostArc) -> Outcome<T>,
    ) -> (Self, T) {
        let (stage, plugins) = (Self::default(), Plugins::search(&[], &[&crate::puppet::ENTRY]));
        assert_eq!(plugins.rejected(), []);
        let loaded = plugins.providing(kind).next().unwrap();
        assert_eq!(loaded.name(), "puppet");
        let host = || HostArc::from_ptr(RArc::new(stage.clone()), TD_Opaque);
        let part = stage.call("start at Some(::1)", || start(&loaded.plugin, host()));
        (stage, part)
    }

    /// Makes a call in every mood, checks that the puppet saw `seen`, and returns its good answer.
    #[track_caller]
    pub(crate) fn call<T>(&self, seen: &str, mut call: impl FnMut() -> Outcome<T>) -> T {
        let error = self.in_mood("fail", seen, &mut call).err().unwrap();
        assert_eq!(error, format!("{seen} failed"));
        self.call_infallible(seen, call)
    }

    /// As [`Self::call`], for a method whose only way to fail is to panic.
    #[track_caller]
    pub(crate) fn call_infallible<T>(&self, seen: &str, mut call: impl FnMut() -> Outcome<T>) -> T {
        let error = self.in_mood("panic", seen, &mut call).err().unwrap();
        assert_eq!(error, format!("plugin puppet panicked: {seen} broke"));
        self.in_mood("", seen, call).unwrap()
    }

    /// Drops an object whose destructor panics. A panic that reached the ABI would end the process.
    #[track_caller]
    pub(crate) fn drop_in_panic(&self, object: impl Sized) {
        self.in_mood("panic in drop", "drop", || drop(object));
    }

    #[track_caller]
    fn in_mood<T>(&self, mood: &'static str, seen: &str, call: impl FnOnce() -> T) -> T {
        *self.mood.lock().unwrap() = mood;
        let answer = call();
        *self.mood.lock().unwrap() = "";
        let latest = std::mem::take(&mut *self.latest.lock().unwrap());
        assert_eq!(latest, format!("{}: {seen}", LogLevel::INFO));
        answer
    }
}
