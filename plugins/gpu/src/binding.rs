//! Looks up a driver's functions, and checks their types against its Rust bindings.
//!
//! The bindings' own functions cannot be used. They panic, or fail to link, if a symbol is missing.
//! They also return a Rust enum, which is undefined behaviour for a code from a newer driver.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem;

use oxccl_sdk::{Error, Result};

/// The type of a function pointer.
pub trait Signature: Copy {
    /// The sizes of the result and of the parameters, one byte each.
    const SIZES: u128;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        signatures!(@one ["C"] $first $($rest)*);
        signatures!(@one ["Rust"] $first $($rest)*);
        signatures!($($rest)*);
    };
    (@one [$abi:literal] $result:ident $($parameter:ident)*) => {
        impl<$result, $($parameter),*> Signature for unsafe extern $abi fn($($parameter),*) -> $result {
            const SIZES: u128 = {
                let sizes = size_of::<$result>() as u128;
                $(let sizes = sizes << 8 | size_of::<$parameter>() as u128;)*
                sizes
            };
        }
    };
}

signatures!(A B C D E F G H I J K L);

/// Names the type of a function without linking it.
pub const fn type_of<B: Signature>(_: B) -> PhantomData<B> {
    PhantomData
}

/// Converts the address of the function `name`, which the bindings declare as a `B`.
///
/// # Safety
/// `address`, if any, must point to that function permanently. Each parameter of `F` must mean the
/// same as that of `B`.
pub unsafe fn function<F: Signature, B: Signature>(
    name: &str,
    address: Option<*mut c_void>,
    _: PhantomData<B>,
) -> Result<F> {
    const { assert!(F::SIZES == B::SIZES, "the function's type differs from the bindings'") };
    let missing = || Error::new(format!("the driver is too old: it lacks {name}"));
    // SAFETY: `F` is a function pointer type, and the caller guarantees what `address` points to.
    Ok(unsafe { mem::transmute_copy(&address.ok_or_else(missing)?) })
}

/// Fills a table of functions from a `libloading` library, or returns an error that names a missing
/// function. `field: name(_, _)` binds the two-parameter function `name`, which `$bindings`
/// declares with `$abi`.
///
/// The macro needs `unsafe`: the library must stay loaded, and each function must do what its field
/// says.
#[macro_export]
macro_rules! bind {
    ($library:expr, $bindings:ident, $abi:literal, $table:ident {
        $($field:ident: $name:ident($($parameter:ty),*)),* $(,)?
    }) => {
        $table {$(
            $field: $crate::function(
                stringify!($name),
                $library.get(stringify!($name).as_bytes()).ok().map(|symbol| *symbol),
                const {
                    $crate::type_of($bindings::$name as unsafe extern $abi fn($($parameter),*) -> _)
                },
            )?,
        )*}
    };
}

/// Declares a table of a driver's functions that return a [`DriverStatus`](crate::DriverStatus).
#[macro_export]
macro_rules! table {
    ($(#[$doc:meta])* $scope:vis $name:ident {
        $($field:ident($($parameter:ident: $type:ty),*);)*
    }) => {
        $(#[$doc])*
        #[allow(missing_docs, reason = "the vendors document these")]
        $scope struct $name {
            $($scope $field: unsafe extern "C" fn($($parameter: $type),*) -> $crate::DriverStatus,)*
        }
    };
}
