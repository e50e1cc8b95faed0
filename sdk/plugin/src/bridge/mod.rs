//! Implements the stable ABI's traits with a plugin's plain traits. Catches panics at the boundary,
//! where abi_stable would otherwise abort the process.

mod components;
mod device;
mod net;
mod profiler;
mod tuner;

use std::{
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use abi_stable::{
    library::{CheckTypeLayout, LibHeader, RootModuleResult},
    prefix_type::{PrefixRefTrait, PrefixTypeTrait},
    sabi_trait::TD_Opaque,
    std_types::{RErr, ROk, RStr, RString, RVec},
};
use oxccl_abi::{
    self as abi, AlgorithmBox, DeviceBox, Entry, HostArc, Module, ModuleRef, NetBox, Outcome,
    P2pBox, PluginBox, PluginKind, ProfilerBox, ShmBox, TunerBox,
};

use crate::{Error, Host, Plugin, Result};

/// Runs plugin code, and turns a panic into an error.
#[inline]
pub(crate) fn catch_panic<T>(plugin: &str, code: impl FnOnce() -> Result<T>) -> Outcome<T> {
    catch_and_record_panic(plugin, None, code)
}

/// The error from the first panic among a network and its listeners and connections.
type FirstPanic = Arc<OnceLock<RString>>;

/// Like [`catch_panic`], and also stores the error from a panic in `first`.
#[inline]
fn catch_and_record_panic<T>(
    plugin: &str,
    first: Option<&FirstPanic>,
    code: impl FnOnce() -> Result<T>,
) -> Outcome<T> {
    match catch_unwind(AssertUnwindSafe(code)) {
        Ok(Ok(value)) => ROk(value),
        Ok(Err(error)) => RErr(error.to_string().into()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let error = RString::from(format!("plugin {plugin} panicked: {text}"));
            first.map(|first| first.get_or_init(|| error.clone()));
            RErr(error)
        }
    }
}

/// Wraps a plugin's object, and turns its panics into errors that name the plugin.
struct PanicGuard<T> {
    plugin: &'static str,
    inner: ManuallyDrop<T>,
    first_panic: Option<FirstPanic>,
}

impl<T> PanicGuard<T> {
    fn new(plugin: &'static str, inner: T) -> Self {
        Self { plugin, inner: ManuallyDrop::new(inner), first_panic: None }
    }

    /// Wraps an object that this object created. The two share `first_panic`.
    fn child<C>(&self, inner: C) -> PanicGuard<C> {
        PanicGuard {
            plugin: self.plugin,
            inner: ManuallyDrop::new(inner),
            first_panic: self.first_panic.clone(),
        }
    }

    #[inline]
    fn with<R>(&self, code: impl FnOnce(&T) -> Result<R>) -> Outcome<R> {
        catch_and_record_panic(self.plugin, self.first_panic.as_ref(), || code(&self.inner))
    }

    #[inline]
    fn with_mut<R>(&mut self, code: impl FnOnce(&mut T) -> Result<R>) -> Outcome<R> {
        catch_and_record_panic(self.plugin, self.first_panic.as_ref(), || code(&mut self.inner))
    }
}

impl<T> Drop for PanicGuard<T> {
    fn drop(&mut self) {
        // SAFETY: `inner` is dropped here and nowhere else.
        let _ = catch_unwind(AssertUnwindSafe(|| unsafe { ManuallyDrop::drop(&mut self.inner) }));
    }
}

impl Plugin {
    fn start<T, R>(
        &self,
        start: Option<fn(&Host) -> Result<T>>,
        host: HostArc,
        wrap: impl FnOnce(T) -> R,
    ) -> Outcome<R> {
        let start = start.ok_or_else(|| Error::new("the plugin has no such component"));
        catch_panic(self.name, || Ok(wrap(start?(&Host(host))?)))
    }
}

/// A wrapper that keeps the stable trait and its types out of the public [`Plugin`] API.
struct StablePlugin(Plugin);

impl abi::Plugin for StablePlugin {
    fn name(&self) -> RStr<'_> {
        self.0.name.into()
    }

    fn revision(&self) -> u32 {
        self.0.revision
    }

    fn check_settings(&self, host: HostArc) -> Outcome<()> {
        catch_panic(self.0.name, || {
            self.0.check_settings.map_or(Ok(()), |check| check(&Host(host)))
        })
    }

    fn provides(&self, kind: PluginKind) -> bool {
        match kind {
            PluginKind::NET => self.0.net.is_some(),
            PluginKind::SHM => self.0.shm.is_some(),
            PluginKind::P2P => self.0.p2p.is_some(),
            PluginKind::DEVICE => self.0.device.is_some(),
            PluginKind::ALGORITHM => self.0.algorithms.is_some(),
            PluginKind::TUNER => self.0.tuner.is_some(),
            PluginKind::PROFILER => self.0.profiler.is_some(),
            _ => false,
        }
    }

    fn net(&self, host: HostArc) -> Outcome<NetBox> {
        let Self(plugin) = self;
        plugin.start(plugin.net, host, |net| {
            let mut net = PanicGuard::new(plugin.name, net);
            net.first_panic = Some(FirstPanic::default());
            NetBox::from_value(net, TD_Opaque)
        })
    }

    fn shm(&self, host: HostArc) -> Outcome<ShmBox> {
        let Self(plugin) = self;
        plugin.start(plugin.shm, host, |shm| {
            ShmBox::from_value(PanicGuard::new(plugin.name, shm), TD_Opaque)
        })
    }

    fn p2p(&self, host: HostArc) -> Outcome<P2pBox> {
        let Self(plugin) = self;
        plugin.start(plugin.p2p, host, |p2p| {
            P2pBox::from_value(PanicGuard::new(plugin.name, p2p), TD_Opaque)
        })
    }

    fn device(&self, host: HostArc) -> Outcome<DeviceBox> {
        let Self(plugin) = self;
        let wrap = |device| DeviceBox::from_value(PanicGuard::new(plugin.name, device), TD_Opaque);
        plugin.start(plugin.device, host, wrap)
    }

    fn algorithms(&self, host: HostArc) -> Outcome<RVec<AlgorithmBox>> {
        let Self(plugin) = self;
        let wrap = |algorithm| components::algorithm(plugin.name, algorithm);
        plugin.start(plugin.algorithms, host, |all| all.into_iter().map(wrap).collect())
    }

    fn tuner(&self, host: HostArc) -> Outcome<TunerBox> {
        let Self(plugin) = self;
        let wrap = |tuner| TunerBox::from_value(PanicGuard::new(plugin.name, tuner), TD_Opaque);
        plugin.start(plugin.tuner, host, wrap)
    }

    fn profiler(&self, host: HostArc) -> Outcome<ProfilerBox> {
        let Self(plugin) = self;
        let wrap = |new| ProfilerBox::from_value(PanicGuard::new(plugin.name, new), TD_Opaque);
        plugin.start(plugin.profiler, host, wrap)
    }
}

/// Converts the plugin that `describe` returns to its stable form.
pub fn describe(describe: fn() -> Plugin) -> Outcome<PluginBox> {
    catch_panic("description", || Ok(PluginBox::from_value(StablePlugin(describe()), TD_Opaque)))
}

/// The root module of a plugin.
pub fn module(plugin: extern "C" fn() -> Outcome<PluginBox>) -> RootModuleResult {
    let module: ModuleRef = Module { plugin }.leak_into_prefix();
    // SAFETY: this only erases the type, which the loader restores after checking its layout.
    ROk(unsafe { module.to_prefix_ref().cast() })
}

/// The entry of a plugin.
///
/// # Safety
/// `constructor` must return what [`module`] made.
pub const unsafe fn entry(constructor: extern "C" fn() -> RootModuleResult) -> Entry {
    // SAFETY: the caller guarantees that the constructor returns a `ModuleRef`.
    Entry(unsafe { LibHeader::from_constructor::<ModuleRef>(constructor, CheckTypeLayout::Yes) })
}
