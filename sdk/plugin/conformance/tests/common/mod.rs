//! Each test program here is a plugin, whose setting `FAULT` gives it one fault.

use std::{sync::OnceLock, time::Duration};

use oxccl_conformance::{Check, Options, Report};
use oxccl_sdk::Host;

static FAULT: OnceLock<String> = OnceLock::new();

/// Reads the setting, when a component starts.
pub(crate) fn choose_fault(host: &Host) {
    FAULT.get_or_init(|| host.setting("FAULT").unwrap_or_default());
}

/// Whether this process's plugin has that fault.
pub(crate) fn has(fault: &str) -> bool {
    FAULT.get().is_some_and(|chosen| chosen == fault)
}

pub(crate) fn check(fault: &str, rules: &[&str], patience: u64) -> Report {
    let mut options = Options::default();
    options.patience = Duration::from_secs(patience);
    options.largest = 2 << 20;
    options.rules = rules.iter().map(|&rule| rule.into()).collect();
    Check::linked(&crate::ENTRY).set("FAULT", fault).options(options).report()
}

/// Makes a test of each fault, from the rule that catches it and what that says, and a test that
/// no rule is left out.
macro_rules! faults {
    ($($fault:ident: $rule:literal, $words:literal;)*) => {
        $(#[test]
        fn $fault() {
            let report = common::check(stringify!($fault), &[$rule], 3);
            assert_eq!(report.broken(), [$rule], "{report}");
            assert!(report.to_string().contains($words), "{report}");
        })*

        #[test]
        fn with_no_fault_it_keeps_every_rule_and_each_has_a_fault() {
            let report = common::check("", &[], 30);
            let mut covered = vec!["load", $($rule),*];
            covered.dedup();
            assert!(report.broken().is_empty(), "{report}");
            assert_eq!(Vec::from_iter(report.verdicts.iter().map(|v| v.rule)), covered);
        }
    };
}
pub(crate) use faults;
