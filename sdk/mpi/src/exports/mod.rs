//! The functions that the library exports.
//!
//! Each has two names. Fortran bindings call `PMPI_X` and not `MPI_X`, and a call that was taken on
//! one rank and missed on another would hang, so the work is done under `PMPI_X`. `MPI_X` goes
//! there too, unless a profiling tool defines `MPI_X`. The tool then gets the call, and its own
//! call of `PMPI_X` comes back here.

mod collectives;
mod narrow;

use std::{
    ffi::{CStr, c_char, c_int},
    process,
};

use crate::{
    failure::print,
    job,
    library::{self, Handle, SUCCESS, Symbol},
    startup,
};

/// The function that `MPI_X`, here `name`, must call in place of the interposer's `PMPI_X`. That is
/// a profiling tool's, or that of a stand-in for MPI with no `PMPI_X`, as serial builds have.
fn other_definition(name: &CStr) -> Option<Symbol> {
    match library::object() {
        Some(object) => Symbol::next_global(name).filter(|&next| Some(next) != object.symbol(name)),
        None => Symbol::next(name),
    }
}

#[cold]
fn missing(name: &str) -> ! {
    print(&format!(
        "oxccl: the program called {name}, but has loaded no MPI library that has it\n"
    ));
    process::abort()
}

/// An error handler may throw a C++ exception, which must reach the program. A panic must not.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    #[inline(always)]
    fn drop(&mut self) {
        if std::thread::panicking() {
            process::abort()
        }
    }
}

/// Exports `MPI_<name><suffix>` and `PMPI_<name><suffix>`. In the body, `$own` is a closure that
/// gives the MPI library's function, if the library has it.
macro_rules! export {
    ($name:ident $suffix:literal ($($argument:ident: $type:ty),*) |$own:ident| $body:expr) => {
        const _: () = {
            use std::{ffi::c_int, sync::OnceLock};

            use $crate::library::{self, c_str};

            type Pointer = unsafe extern "C-unwind" fn($($type),*) -> c_int;

            #[unsafe(export_name = concat!("MPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn standard($($argument: $type),*) -> c_int {
                static OTHER: OnceLock<Option<library::Symbol>> = OnceLock::new();
                let name = c_str!("MPI_", stringify!($name), $suffix);
                // SAFETY: every definition of the function has this type.
                unsafe {
                    match OTHER.get_or_init(|| $crate::exports::other_definition(name)) {
                        Some(other) => other.function::<Pointer>()($($argument),*),
                        None => profiled($($argument),*),
                    }
                }
            }

            #[unsafe(export_name = concat!("PMPI_", stringify!($name), $suffix))]
            #[inline(never)]
            unsafe extern "C-unwind" fn profiled($($argument: $type),*) -> c_int {
                static OWN: OnceLock<Option<library::Symbol>> = OnceLock::new();
                let $own = || {
                    let name = c_str!("PMPI_", stringify!($name), $suffix);
                    let symbol = OWN.get_or_init(|| library::object()?.symbol(name));
                    // SAFETY: every definition of the function has this type.
                    symbol.map(|symbol| unsafe { symbol.function::<Pointer>() })
                };
                let _guard = $crate::exports::AbortOnPanic;
                // SAFETY: the program passes what the MPI standard demands.
                unsafe { $body }
            }
        };
    };
}
use export;

/// Exports functions that the MPI library runs, and after whose success the interposer has work.
macro_rules! followed {
    ($($name:ident($($argument:ident: $type:ty),*) => $then:expr;)*) => {$(
        export!($name "" ($($argument: $type),*) |own| {
            let own = own().unwrap_or_else(|| missing(concat!("MPI_", stringify!($name))));
            match own($($argument),*) {
                SUCCESS => $then,
                code => code,
            }
        });
    )*};
}

type Arguments = *mut *mut *mut c_char;
type Ints = *const c_int;
type New = *mut Handle;

followed! {
    Init(argc: *mut c_int, argv: Arguments) => startup::start();
    Init_thread(argc: *mut c_int, argv: Arguments, required: c_int, provided: *mut c_int)
        => startup::start();

    Comm_dup(comm: Handle, new: New) => job::register(new);
    Comm_dup_with_info(comm: Handle, info: Handle, new: New) => job::register(new);
    Comm_split(comm: Handle, color: c_int, key: c_int, new: New) => job::register(new);
    Comm_split_type(comm: Handle, kind: c_int, key: c_int, info: Handle, new: New)
        => job::register(new);
    Comm_create(comm: Handle, group: Handle, new: New) => job::register(new);
    Comm_create_group(comm: Handle, group: Handle, tag: c_int, new: New) => job::register(new);
    Cart_create(comm: Handle, len: c_int, sizes: Ints, periods: Ints, reorder: c_int, new: New)
        => job::register(new);
    Cart_sub(comm: Handle, kept: Ints, new: New) => job::register(new);
    Graph_create(comm: Handle, len: c_int, index: Ints, edges: Ints, reorder: c_int, new: New)
        => job::register(new);
    Dist_graph_create(
        comm: Handle, len: c_int, sources: Ints, degrees: Ints, targets: Ints, weights: Ints,
        info: Handle, reorder: c_int, new: New
    ) => job::register(new);
    Dist_graph_create_adjacent(
        comm: Handle, in_degree: c_int, sources: Ints, source_weights: Ints, out_degree: c_int,
        targets: Ints, target_weights: Ints, info: Handle, reorder: c_int, new: New
    ) => job::register(new);
    Intercomm_merge(comm: Handle, high: c_int, new: New) => job::register(new);
}

export!(Comm_free "" (comm: *mut Handle) |own| {
    job::unregister(comm, || own().unwrap_or_else(|| missing("MPI_Comm_free"))(comm))
});

export!(Comm_disconnect "" (comm: *mut Handle) |own| {
    job::unregister(comm, || own().unwrap_or_else(|| missing("MPI_Comm_disconnect"))(comm))
});
