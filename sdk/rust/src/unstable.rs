//! What only oxccl's own commands and benchmarks use. Any release may change it.

pub use oxccl_conformance::{Finding, Options as CheckOptions};
pub use oxccl_log::ranks as list_ranks;
pub use oxccl_settings::{Settings, line_value, read_file};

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
