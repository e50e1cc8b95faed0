//! Reads `ncclConfig_t`, from any version of NCCL's header.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    os::unix::ffi::OsStrExt,
    ptr,
};

use oxccl::Config;

use crate::{
    encryption,
    result::{ApiError, Result},
    versioned::{self, StructHeader},
};

const UNSET: c_int = c_int::MIN;

/// The fields of `ncclConfig_t` that oxccl reads. A program built against an older header passes
/// fewer.
#[repr(C)]
pub(crate) struct RawConfig {
    header: StructHeader,
    blocking: c_int,
    _kernel_shape: [c_int; 3],
    net_name: *const c_char,
    _split_share: c_int,
    traffic_class: c_int,
}

/// The first version with a traffic class. In earlier versions those bytes are padding.
const HAS_TRAFFIC_CLASS: c_uint = 22600;

#[derive(Clone)]
pub(crate) struct CommOptions {
    pub(crate) blocking: bool,
    /// `NCCL_COMM_BLOCKING`, which overrides every config.
    forced_blocking: Option<bool>,
    pub(crate) settings: Config,
}

impl CommOptions {
    pub(crate) fn from_env() -> Self {
        // An invalid setting is left for start-up to report.
        let mut settings = encryption::apply(Config::new());
        let read = settings.0.settings().ok();
        // NCCL has no timeout, so a program written for it has its own or wants none.
        if read.as_ref().is_some_and(|read| !read.timeout_is_set) {
            settings = settings.set("TIMEOUT", "0");
        }
        let forced_blocking = read.and_then(|read| read.comm_blocking);
        Self { blocking: forced_blocking.unwrap_or(true), forced_blocking, settings }
    }

    /// Applies the fields that `config` sets.
    ///
    /// # Safety
    /// `config` must be null, or point to a header and to as many bytes as the header says.
    pub(crate) unsafe fn with(mut self, config: *const RawConfig) -> Result<Self> {
        if config.is_null() {
            return Ok(self);
        }
        let defaults = RawConfig {
            header: StructHeader::default(),
            blocking: UNSET,
            _kernel_shape: [UNSET; 3],
            net_name: ptr::null(),
            _split_share: UNSET,
            traffic_class: UNSET,
        };
        // SAFETY: the caller guarantees the size, and any bytes are a valid `RawConfig`.
        let own = unsafe { versioned::read(config, defaults) }.ok_or_else(|| {
            ApiError::argument("config was not initialised with NCCL_CONFIG_INITIALIZER")
        })?;

        match own.blocking {
            UNSET => {}
            flag @ (0 | 1) => self.blocking = self.forced_blocking.unwrap_or(flag == 1),
            other => {
                return Err(ApiError::argument(format!(
                    "config's blocking is {other}, not 0 or 1"
                )));
            }
        }
        if !own.net_name.is_null() {
            // SAFETY: `nccl.h` requires `netName` to be a C string.
            let name = unsafe { CStr::from_ptr(own.net_name) };
            self.settings = self.settings.set("NET", OsStr::from_bytes(name.to_bytes()));
        }
        if own.header.version >= HAS_TRAFFIC_CLASS && own.traffic_class >= 0 {
            let class = own.traffic_class;
            let too_large = || format!("config's trafficClass is {class}, and must be 0 to 255");
            let class =
                u8::try_from(class).map_err(|_| ApiError::argument(too_large()))?.to_string();
            self.settings = self.settings.set("IB_TC", &class).set("NET_TRAFFIC_CLASS", &class);
        }
        Ok(self)
    }
}
