//! Checks that a plugin was built for a compatible ABI.

use std::{collections::BTreeMap, ptr, sync::Mutex};

use abi_stable::{
    StableAbi,
    abi_stability::abi_checking::{CheckingGlobals, check_layout_compatibility_with_globals},
    library::{AbiHeaderRef, LibHeader, RootModule},
    type_layout::TypeLayout,
};
use oxccl_abi::{Entry, ModuleRef, PluginBox};
use oxccl_os::lock;

/// The result of checking each entry, by address. Checking a layout is slow, and entries never
/// move.
static CHECKED: Mutex<BTreeMap<usize, Result<ModuleRef, String>>> = Mutex::new(BTreeMap::new());

/// The plugin behind `entry`, or why it cannot be used.
pub(crate) fn describe(entry: &'static Entry) -> Result<PluginBox, String> {
    let mut checked = lock(&CHECKED);
    let module = checked.entry(ptr::from_ref(entry).addr()).or_insert_with(|| check(entry)).clone();
    drop(checked);
    module?.plugin()().into_result().map_err(Into::into)
}

fn check(entry: &'static Entry) -> Result<ModuleRef, String> {
    // SAFETY: this is a transparent reference to the header with which every version of
    // abi_stable starts its `LibHeader`. `upgrade` trusts the rest only if that header matches.
    let header = unsafe { std::mem::transmute::<&'static Entry, AbiHeaderRef>(entry) };
    let header: &LibHeader =
        header.upgrade().map_err(|_| "its entry was not made by oxccl's plugin SDK")?;

    let theirs = header.version_strings();
    let ours = ModuleRef::VERSION_STRINGS;
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    if major(theirs.version.as_str()) != major(ours.version.as_str()) {
        return Err(format!("it was built for plugin interface {theirs}, and this is {ours}"));
    }
    let layout = header.layout().ok_or("it carries no description of its interface")?;
    if !is_compatible(ModuleRef::LAYOUT, layout) {
        return Err(format!("its types differ from those of plugin interface {ours}; rebuild it"));
    }
    // SAFETY: the layouts agree up to what one side has appended, which both sides allow for.
    unsafe { header.init_root_module_with_unchecked_layout() }.map_err(|e| e.to_string())
}

/// Whether the two layouts are equal, or one extends the other by appending.
fn is_compatible(ours: &'static TypeLayout, theirs: &'static TypeLayout) -> bool {
    // Use fresh globals: abi_stable's shared record would compare this plugin with earlier ones.
    let grows = |older, newer| {
        check_layout_compatibility_with_globals(older, newer, &CheckingGlobals::new()).is_ok()
    };
    grows(ours, theirs) || grows(theirs, ours)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An interface whose outer table stays as it is, and leads to one with these fields too.
    macro_rules! release {
        ($name:ident { $($appended:tt)* }) => {
            #[allow(dead_code, unreachable_pub)]
            mod $name {
                #[repr(C)]
                #[derive(abi_stable::StableAbi)]
                #[sabi(kind(Prefix(prefix_ref = Root)))]
                pub struct Outer {
                    #[sabi(last_prefix_field)]
                    pub inner: Leaf,
                }

                #[repr(C)]
                #[derive(abi_stable::StableAbi)]
                #[sabi(kind(Prefix(prefix_ref = Leaf)))]
                pub struct Inner {
                    #[sabi(last_prefix_field)]
                    pub first: u32,
                    $($appended)*
                }
            }
        };
    }

    release!(older {});
    release!(present { pub second: u32, });
    release!(newer { pub second: u32, pub third: u32, });
    release!(bent { pub second: i32, });

    #[test]
    fn compatibility_does_not_depend_on_plugins_checked_earlier() {
        let fits = |theirs| is_compatible(present::Root::LAYOUT, theirs);
        let releases = [older::Root::LAYOUT, present::Root::LAYOUT, newer::Root::LAYOUT];
        for (first, second) in
            releases.iter().flat_map(|&first| releases.map(|second| (first, second)))
        {
            assert_eq!([first, second, bent::Root::LAYOUT].map(fits), [true, true, false]);
        }
    }
}
