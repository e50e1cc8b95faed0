//! The error codes, which both vendors number alike.

use std::ffi::CStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Error(pub(crate) u32);

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub(crate) const $name: Error = Error($code);)*

        pub(crate) fn text(code: u32) -> Option<&'static CStr> {
            match code {
                0 => Some(c"no error"),
                $($code => Some($text),)*
                _ => None,
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    NO_DEVICE = 100, c"no capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    INVALID_CONTEXT = 201, c"invalid device context";
    MAP_FAILED = 205, c"mapping of buffer object failed";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    PEER_ACCESS_UNSUPPORTED = 217, c"peer access is not supported between these two devices";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation cannot be performed in the present state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    ALREADY_REGISTERED = 712, c"part or all of the requested memory range is already mapped";
    NOT_REGISTERED = 713, c"pointer does not correspond to a registered memory region";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_SUPPORTED = 801, c"operation not supported";
    CAPTURE_UNSUPPORTED = 900, c"operation not permitted when stream is capturing";
    CAPTURE_INVALIDATED = 901, c"operation failed due to a previous error during capture";
    CAPTURE_MERGE = 902, c"operation would result in a merge of separate capture sequences";
    CAPTURE_UNMATCHED = 903, c"capture was not ended in the same stream as it began";
    CAPTURE_UNJOINED = 904, c"capturing stream has unjoined work";
    CAPTURE_ISOLATION = 905, c"dependency created on uncaptured work in another stream";
    CAPTURE_IMPLICIT = 906, c"operation would make the legacy stream depend on a capturing stream";
    CAPTURED_EVENT = 907, c"operation not permitted on an event last recorded in a capturing stream";
    CAPTURE_WRONG_THREAD = 908, c"attempt to end a thread-local capture from another thread";
}

pub(crate) fn require(condition: bool, otherwise: Error) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
