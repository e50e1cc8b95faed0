//! Reads `ncclConfig_t`, from any version of NCCL's header.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    mem::offset_of,
    os::unix::ffi::OsStrExt,
    ptr,
};

use oxccl::Config;

use crate::result::{ApiError, Result};

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

/// The first fields of each of NCCL's versioned structures.
#[repr(C)]
pub(crate) struct StructHeader {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    version: c_uint,
}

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
    pub(crate) settings: Config,
}

impl CommOptions {
    pub(crate) fn from_env() -> Self {
        // NCCL has no timeout, so a program written for it has its own or wants none. An invalid
        // setting is left for start-up to report.
        let mut settings = Config::new();
        if settings.0.settings().is_ok_and(|read| !read.timeout_is_set) {
            settings = settings.set("TIMEOUT", "0");
        }
        Self { blocking: true, settings }
    }

    /// Applies the fields that `config` sets.
    ///
    /// # Safety
    /// `config` must be null, or point to a header and to as many bytes as the header says.
    pub(crate) unsafe fn with(mut self, config: *const RawConfig) -> Result<Self> {
        // SAFETY: the caller guarantees that `config` is null or starts with a header.
        let Some(header) = (unsafe { config.cast::<StructHeader>().as_ref() }) else {
            return Ok(self);
        };
        if header.magic != MAGIC || header.size < offset_of!(RawConfig, _kernel_shape) {
            return Err(ApiError::argument(
                "config was not initialised with NCCL_CONFIG_INITIALIZER",
            ));
        }
        let mut own = RawConfig {
            header: StructHeader { ..*header },
            blocking: UNSET,
            _kernel_shape: [UNSET; 3],
            net_name: ptr::null(),
            _split_share: UNSET,
            traffic_class: UNSET,
        };
        let size = header.size.min(size_of::<RawConfig>());
        // SAFETY: both structures have at least `size` bytes, and any bytes are a valid
        // `RawConfig`.
        unsafe { ptr::copy_nonoverlapping(config.cast::<u8>(), (&raw mut own).cast(), size) };

        match own.blocking {
            UNSET => {}
            flag @ (0 | 1) => self.blocking = flag == 1,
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
        if header.version >= HAS_TRAFFIC_CLASS && own.traffic_class >= 0 {
            self.settings = self.settings.set("IB_TC", own.traffic_class.to_string());
        }
        Ok(self)
    }
}
