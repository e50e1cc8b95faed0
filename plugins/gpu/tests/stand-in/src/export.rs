//! Turns Rust functions into a driver's entry points.

use std::ptr::NonNull;

use crate::status::{INVALID_VALUE, Result};

/// Where the caller wants a result. As a driver does, this trusts any pointer but null.
#[repr(transparent)]
pub(crate) struct Out<T>(Option<NonNull<T>>);

impl<T> Out<T> {
    pub(crate) fn set(self, value: T) -> Result {
        // SAFETY: the caller of the entry point gave this pointer for such a value.
        self.0.map(|to| unsafe { to.write(value) }).ok_or(INVALID_VALUE)
    }

    /// The same place, for a result whose type depends on the question.
    pub(crate) fn cast<U>(self) -> Out<U> {
        Out(self.0.map(NonNull::cast))
    }

    /// Sets a result that the caller need not ask for.
    pub(crate) fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

/// Exports each body under its names. The name tells the vendor.
macro_rules! export {
    ($($($name:ident)|+: $parameters:tt $body:block)*) => {$($(
        export!(@one $name $parameters $body);
    )+)*};
    (@one $name:ident ($($parameter:ident: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            $crate::machine::call(stringify!($name), || $body)
        }
    };
}
