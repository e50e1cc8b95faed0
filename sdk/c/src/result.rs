//! Result codes, and the text behind the latest.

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
pub(crate) struct Code(c_int);

impl Code {
    pub(crate) const SUCCESS: Self = Self(0);
    const DEVICE: Self = Self(1);
    const SYSTEM: Self = Self(2);
    const INTERNAL: Self = Self(3);
    const ARGUMENT: Self = Self(4);
    const USAGE: Self = Self(5);
    const REMOTE: Self = Self(6);
    pub(crate) const IN_PROGRESS: Self = Self(7);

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
            _ => c"not a result code",
        }
    }
}

/// Where a function stores what it gives back.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// An error as C gets it.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) code: Code,
    pub(crate) text: Box<str>,
}

pub(crate) type Result<T> = std::result::Result<T, Fault>;

impl Fault {
    #[cold]
    pub(crate) fn argument(text: impl Into<Box<str>>) -> Self {
        Self { code: Code::ARGUMENT, text: text.into() }
    }

    #[cold]
    pub(crate) fn usage(text: impl Into<Box<str>>) -> Self {
        Self { code: Code::USAGE, text: text.into() }
    }

    #[cold]
    pub(crate) fn system(text: impl Into<Box<str>>) -> Self {
        Self { code: Code::SYSTEM, text: text.into() }
    }

    #[cold]
    pub(crate) fn remote(text: impl Into<Box<str>>) -> Self {
        Self { code: Code::REMOTE, text: text.into() }
    }

    /// Makes this the process's latest error.
    #[cold]
    pub(crate) fn report(&self, function: &str) -> Code {
        *lock(&LATEST) = format!("{function}: {}", self.text);
        self.code
    }
}

impl From<oxccl::Error> for Fault {
    #[cold]
    fn from(error: oxccl::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::ARGUMENT,
            ErrorKind::Mismatch => Code::USAGE,
            ErrorKind::Device => Code::DEVICE,
            ErrorKind::PeerGone | ErrorKind::LeftOut | ErrorKind::Timeout | ErrorKind::Aborted => {
                Code::REMOTE
            }
            _ => Code::SYSTEM,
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
pub(crate) fn contained<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let said = panic.downcast_ref::<String>().map(String::as_str);
        let said = said.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(Fault { code: Code::INTERNAL, text: format!("oxccl panicked: {said}").into() })
    })
}

/// The body of the exported `function`, which may leave work in progress.
#[inline]
pub(crate) fn starting(function: &str, body: impl FnOnce() -> Result<Code>) -> Code {
    contained(body).unwrap_or_else(|fault| fault.report(function))
}

/// The body of the exported `function`.
#[inline]
pub(crate) fn exported(function: &str, body: impl FnOnce() -> Result<()>) -> Code {
    starting(function, || body().map(|()| Code::SUCCESS))
}

/// The argument called `name`, unless it is null.
#[inline]
pub(crate) fn given<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Fault::argument(format!("{name} is NULL")))
}

/// The argument called `name`, unless it is negative.
#[inline]
pub(crate) fn natural(name: &str, number: c_int) -> Result<usize> {
    number.try_into().map_err(|_| Fault::argument(format!("{name} is {number}, which is negative")))
}
