//! `ncclSetEncryption`, which demands encryption on every network and adds a key to the job's
//! secret.

use std::{
    ffi::{CStr, c_char, c_int},
    ptr,
    sync::Mutex,
};

use oxccl::Config;
use oxccl_os::lock;

use crate::{
    result::{ApiError, ResultCode, exported},
    versioned::{self, StructHeader},
};

const MODE_NONE: c_int = 0;
const MODE_PSK: c_int = 1;

/// NCCL's shortest key.
const MIN_PSK_BYTES: usize = 32;

/// The process's pre-shared key. It is in hexadecimal, since a job key must be plain text.
static PSK: Mutex<Option<String>> = Mutex::new(None);

/// `ncclEncryptionConfig_t`.
#[repr(C)]
struct RawEncryptionConfig {
    header: StructHeader,
    mode: c_int,
    psk: *const c_char,
}

/// Applies the latest `ncclSetEncryption` to the settings of a new id or job.
pub(crate) fn apply(settings: Config) -> Config {
    let Some(psk) = lock(&PSK).clone() else { return settings };
    // A rank must have both keys, if the user has set a job key too.
    let key = settings.0.values.text("JOB_KEY").unwrap_or_default() + &psk;
    settings.set("ENCRYPT", "1").set("JOB_KEY", key)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSetEncryption(config: *const RawEncryptionConfig) -> ResultCode {
    exported("ncclSetEncryption", || {
        let header = StructHeader::default();
        let mut own = RawEncryptionConfig { header, mode: MODE_NONE, psk: ptr::null() };
        if !config.is_null() {
            // SAFETY: `nccl.h` requires an initialised config, and any bytes are a valid one.
            own = unsafe { versioned::read(config, own) }.ok_or_else(|| {
                ApiError::argument(
                    "config was not initialised with NCCL_ENCRYPTION_CONFIG_INITIALIZER",
                )
            })?;
        }
        // SAFETY: `nccl.h` requires `psk` to be null or a C string.
        let psk = (own.mode == MODE_PSK && !own.psk.is_null())
            .then(|| unsafe { CStr::from_ptr(own.psk) });
        let psk = psk.map_or(&[][..], CStr::to_bytes);
        *lock(&PSK) = match own.mode {
            MODE_NONE => None,
            MODE_PSK if psk.len() >= MIN_PSK_BYTES => {
                Some(psk.iter().map(|byte| format!("{byte:02x}")).collect())
            }
            MODE_PSK => {
                let len = psk.len();
                return Err(ApiError::argument(format!(
                    "config's psk has {len} bytes, and needs at least {MIN_PSK_BYTES}"
                )));
            }
            other => {
                return Err(ApiError::argument(format!(
                    "config's mode is {other}, not NCCL_ENCRYPTION_MODE_NONE or NCCL_ENCRYPTION_MODE_PSK"
                )));
            }
        };
        Ok(())
    })
}
profiling_aliases!(ncclSetEncryption);
