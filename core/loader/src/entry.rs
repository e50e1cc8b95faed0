//! Checks that a plugin speaks this host's interface.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{Mutex, PoisonError},
};

use abi_stable::{
    StableAbi,
    abi_stability::abi_checking::check_layout_compatibility,
    library::{AbiHeaderRef, LibHeader, RootModule},
};
use oxccl_abi::{Entry, ModuleRef, PluginBox};

/// The verdict on each entry, by address: checking a layout is slow, and entries never move.
static VERDICTS: Mutex<BTreeMap<usize, Result<ModuleRef, String>>> = Mutex::new(BTreeMap::new());

/// The plugin behind `entry`, or why it cannot be used.
pub(crate) fn describe(entry: &'static Entry) -> Result<PluginBox, String> {
    let mut verdicts = VERDICTS.lock().unwrap_or_else(PoisonError::into_inner);
    let module =
        verdicts.entry(ptr::from_ref(entry).addr()).or_insert_with(|| check(entry)).clone();
    drop(verdicts);
    module?.plugin()().into_result().map_err(Into::into)
}

fn check(entry: &'static Entry) -> Result<ModuleRef, String> {
    // SAFETY: this is a transparent reference to the header with which every version of
    // abi_stable starts its `LibHeader`. `upgrade` trusts the rest only if that header matches.
    let header = unsafe { std::mem::transmute::<&'static Entry, AbiHeaderRef>(entry) };
    let header: &LibHeader =
        header.upgrade().map_err(|_| "its entry was not made by oxccl's plugin SDK")?;

    let (theirs, ours) = (header.version_strings(), ModuleRef::VERSION_STRINGS);
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    if major(theirs.version.as_str()) != major(ours.version.as_str()) {
        return Err(format!("it was built for plugin interface {theirs}, and this is {ours}"));
    }
    // abi_stable's own check lets only the plugin be the newer one, so try it both ways round.
    let layout = header.layout().ok_or("it carries no description of its interface")?;
    let is_older = || check_layout_compatibility(layout, ModuleRef::LAYOUT).is_ok();
    if header.ensure_layout::<ModuleRef>().is_err() && !is_older() {
        return Err(format!("its types differ from those of plugin interface {ours}; rebuild it"));
    }
    // SAFETY: the layouts agree up to what one side has appended, which both sides allow for.
    unsafe { header.init_root_module_with_unchecked_layout() }.map_err(|e| e.to_string())
}
