//! The [`Host`](crate::Host) that a plugin sees when NCCL loads it.

use std::{
    env,
    ffi::{c_int, c_ulong},
    sync::OnceLock,
};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{RArc, ROption, RStr, RString},
};
use oxccl_abi::{HostArc, LogLevel};
use oxccl_nccl_abi::{LOG_INFO, LOG_TRACE, LOG_WARN, Logger};

/// NCCL's subsystems `INIT` and `NET`.
const SUBSYSTEMS: c_ulong = 0x11;

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Writes a line to NCCL's log.
pub(super) fn log(level: c_int, text: &str) {
    let Some(logger) = LOGGER.get() else { return };
    let length = c_int::try_from(text.len()).unwrap_or(c_int::MAX);
    // SAFETY: `%.*s` takes a length and a pointer, and `text` has at least `length` bytes.
    unsafe {
        logger(level, SUBSYSTEMS, c"oxccl".as_ptr(), 0, c"%.*s".as_ptr(), length, text.as_ptr())
    }
}

#[derive(Clone)]
struct NcclHost;

impl oxccl_abi::Host for NcclHost {
    fn setting(&self, name: RStr<'_>) -> ROption<RString> {
        // NCCL puts the settings of its files into the environment.
        let read = |prefix| env::var(format!("{prefix}_{name}")).ok();
        read("OXCCL").or_else(|| read("NCCL")).map(Into::into).into()
    }

    fn address(&self) -> ROption<RString> {
        ROption::RNone
    }

    fn log(&self, level: LogLevel, text: RStr<'_>) {
        match level {
            LogLevel::WARN => log(LOG_WARN, &text),
            LogLevel::INFO => log(LOG_INFO, &text),
            _ => log(LOG_TRACE, &text),
        }
    }
}

/// The host that logs to `logger`.
pub(super) fn host(logger: Option<Logger>) -> HostArc {
    if let Some(logger) = logger {
        LOGGER.get_or_init(|| logger);
    }
    HostArc::from_ptr(RArc::new(NcclHost), TD_Opaque)
}
