//! Result codes, and the text of the latest error.

use std::{
    ffi::{CStr, c_int},
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
};

use oxccl::ErrorKind;
use oxccl_os::lock;

/// `ncclResult_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResultCode(c_int);

impl ResultCode {
    pub(crate) const SUCCESS: Self = Self(0);
    const DEVICE: Self = Self(1);
    const SYSTEM: Self = Self(2);
    const INTERNAL: Self = Self(3);
    const ARGUMENT: Self = Self(4);
    const USAGE: Self = Self(5);
    const REMOTE: Self = Self(6);
    pub(crate) const IN_PROGRESS: Self = Self(7);
    /// Only NCCL's device-side API returns this.
    const TIMEOUT: Self = Self(8);

    pub(crate) fn text(self) -> &'static CStr {
        match self {
            Self::SUCCESS => c"no error",
            Self::DEVICE => c"the GPU's driver failed (ncclGetLastError says how)",
            Self::SYSTEM => c"start-up or a link failed (ncclGetLastError says how)",
            Self::INTERNAL => c"a bug in oxccl (ncclGetLastError says where)",
            Self::ARGUMENT => c"invalid argument (ncclGetLastError says which)",
            Self::USAGE => c"invalid usage (ncclGetLastError says why)",
            Self::REMOTE => c"a rank died, aborted or is late (ncclGetLastError says which)",
            Self::IN_PROGRESS => c"in progress",
            Self::TIMEOUT => c"timeout",
            _ => c"not a result code",
        }
    }
}

/// An output parameter.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// An error for C: a result code, and the text for `ncclGetLastError`.
#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub(crate) code: ResultCode,
    pub(crate) text: Box<str>,
}

pub(crate) type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    #[cold]
    pub(crate) fn argument(text: impl Into<Box<str>>) -> Self {
        Self { code: ResultCode::ARGUMENT, text: text.into() }
    }

    #[cold]
    pub(crate) fn usage(text: impl Into<Box<str>>) -> Self {
        Self { code: ResultCode::USAGE, text: text.into() }
    }

    #[cold]
    pub(crate) fn device(text: impl Into<Box<str>>) -> Self {
        Self { code: ResultCode::DEVICE, text: text.into() }
    }

    #[cold]
    pub(crate) fn system(text: impl Into<Box<str>>) -> Self {
        Self { code: ResultCode::SYSTEM, text: text.into() }
    }

    #[cold]
    pub(crate) fn remote(text: impl Into<Box<str>>) -> Self {
        Self { code: ResultCode::REMOTE, text: text.into() }
    }

    /// Records this as the process's latest error, and returns its code.
    #[cold]
    pub(crate) fn report(&self, function: &str) -> ResultCode {
        *lock(&LATEST) = format!("{function}: {}", self.text);
        self.code
    }
}

impl From<oxccl::Error> for ApiError {
    #[cold]
    fn from(error: oxccl::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => ResultCode::ARGUMENT,
            ErrorKind::Mismatch => ResultCode::USAGE,
            ErrorKind::Device => ResultCode::DEVICE,
            ErrorKind::PeerGone | ErrorKind::LeftOut | ErrorKind::Timeout | ErrorKind::Aborted => {
                ResultCode::REMOTE
            }
            _ => ResultCode::SYSTEM,
        };
        Self { code, text: error.to_string().into() }
    }
}

static LATEST: Mutex<String> = Mutex::new(String::new());

pub(crate) fn latest() -> String {
    lock(&LATEST).clone()
}

/// Runs `body`, and turns a panic into an error.
#[inline]
pub(crate) fn catch_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str);
        let message = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(ApiError {
            code: ResultCode::INTERNAL,
            text: format!("oxccl panicked: {message}").into(),
        })
    })
}

/// Runs the body of an exported `function` that may return `ncclInProgress`.
#[inline]
pub(crate) fn exported_async(
    function: &str,
    body: impl FnOnce() -> Result<ResultCode>,
) -> ResultCode {
    catch_panic(body).unwrap_or_else(|error| error.report(function))
}

/// Runs the body of an exported `function`.
#[inline]
pub(crate) fn exported(function: &str, body: impl FnOnce() -> Result<()>) -> ResultCode {
    exported_async(function, || body().map(|()| ResultCode::SUCCESS))
}

/// Unwraps the pointer argument `name`, or fails if it is null.
#[inline]
pub(crate) fn non_null<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| null_error(name))
}

#[cold]
fn null_error(name: &str) -> ApiError {
    ApiError::argument(format!("{name} is NULL"))
}

/// Converts the argument `name`, or fails if it is negative.
#[inline]
pub(crate) fn non_negative(name: &str, number: c_int) -> Result<usize> {
    number.try_into().map_err(|_| negative_error(name, number))
}

#[cold]
fn negative_error(name: &str, number: c_int) -> ApiError {
    ApiError::argument(format!("{name} is {number}, which is negative"))
}
