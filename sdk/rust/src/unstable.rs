//! What only oxccl's own commands and benchmarks use. Any release may change it.

pub use oxccl_conformance::{Finding, Options as CheckOptions};
pub use oxccl_limits::{Limit, check_memory, filled};
pub use oxccl_log::ranks as list_ranks;
pub use oxccl_settings::{Settings, line_value, open_file, read_file};

#[cfg(any(test, fuzzing))]
pub use crate::status::fuzz_report;
pub use crate::{
    check::check_plugin,
    error::warn,
    info::{DeviceInfo, Info, PluginInfo, info},
    invitation::Invitation,
    log::{printable, withhold_warnings},
    status::{Holdup, Rank, Report as RankReport, State, Status},
    tuning::{Timing, Trial, median, tune},
};

/// The settings with which `config` would start a rank, or the error that start-up would give.
pub fn settings(config: &crate::Config) -> crate::Result<Settings> {
    config.settings()
}

/// Closes the meeting point of an id that was made with the job key of `config`, and tells `why` to
/// any rank that waits there.
pub fn call_off(config: &crate::Config, id: &crate::JobId, why: &str) {
    config.call_off(id, why);
}

/// A duplicate that has private links to every peer from the start, for measuring links. An
/// ordinary duplicate would be slower to some peers than to others.
pub fn duplicate_with_private_links(
    world: &crate::Communicator,
) -> crate::Result<crate::Communicator> {
    world.duplicate_on(crate::member::Linking::Private)
}
