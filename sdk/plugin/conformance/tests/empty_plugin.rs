//! The first rule, and how a check from a test ends.

use oxccl_conformance::Check;
use oxccl_sdk::Plugin;

oxccl_sdk::plugin!(Plugin::new("empty"));

#[test]
#[should_panic = "BROKEN  load               it loads, and has a name and a component: empty has \
                  no component"]
fn a_plugin_with_no_component_fails_its_test() {
    Check::linked(&ENTRY).assert();
}

#[test]
#[should_panic = "can run only one check"]
fn a_second_check_in_one_test_is_refused() {
    assert_eq!(Check::file("absent.so").report().broken(), ["load"]);
    Check::linked(&ENTRY).report();
}
