//! The functions of the MPI library that the interposer calls for its own purposes.

use std::ffi::{CStr, c_char, c_int};

use super::{Handle, Object};

/// More room than any ABI's `MPI_Status` needs.
pub(crate) type Status = [u64; 8];

/// Decides whether a duplicate inherits an attribute, which it says in the last argument.
pub(crate) type CopyAttribute =
    extern "C" fn(Handle, c_int, usize, usize, usize, &mut c_int) -> c_int;
/// Called with the attribute's value, as the third argument, when its owner is freed.
pub(crate) type DeleteAttribute = unsafe extern "C" fn(Handle, c_int, usize, usize) -> c_int;

/// Makes a `&CStr` of string literals.
macro_rules! c_str {
    ($($part:expr),+) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!($($part,)+ "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => panic!("a name has no zero byte"),
            }
        }
    };
}
pub(crate) use c_str;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*);)* }
        optional { $($optional:ident($($optional_argument:ty),*);)* }
    ) => {
        /// Each field is the function `PMPI_<field>`.
        #[allow(non_snake_case, reason = "these are MPI's names")]
        pub(crate) struct Functions {
            $(pub(crate) $name: unsafe extern "C-unwind" fn($($argument),*) -> c_int,)*
            $(pub(crate) $optional:
                Option<unsafe extern "C-unwind" fn($($optional_argument),*) -> c_int>,)*
        }

        impl Functions {
            /// The error is the name of a function that `object` lacks.
            pub(super) fn find(object: Object) -> Result<Self, &'static CStr> {
                // SAFETY: the types below are those of the MPI standard.
                unsafe {
                    Ok(Self {
                        $($name: {
                            let name = c_str!("PMPI_", stringify!($name));
                            object.symbol(name).ok_or(name)?.function()
                        },)*
                        $($optional: object
                            .symbol(c_str!("PMPI_", stringify!($optional)))
                            .map(|symbol| symbol.function()),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        Add_error_code(c_int, &mut c_int);
        Add_error_string(c_int, *const c_char);
        Allgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
        Allreduce(*const i64, *mut i64, c_int, Handle, Handle, Handle);
        Bcast(*mut u8, c_int, Handle, c_int, Handle);
        Cancel(&mut Handle);
        Comm_call_errhandler(Handle, c_int);
        Comm_create_keyval(CopyAttribute, DeleteAttribute, &mut c_int, usize);
        Comm_dup(Handle, &mut Handle);
        Comm_free(&mut Handle);
        Comm_get_attr(Handle, c_int, &mut usize, &mut c_int);
        Comm_get_name(Handle, *mut u8, &mut c_int);
        Comm_group(Handle, &mut Handle);
        Comm_rank(Handle, &mut c_int);
        Comm_remote_size(Handle, &mut c_int);
        Comm_set_attr(Handle, c_int, usize);
        Comm_size(Handle, &mut c_int);
        Comm_test_inter(Handle, &mut c_int);
        Error_string(c_int, *mut u8, &mut c_int);
        Group_free(&mut Handle);
        Group_size(Handle, &mut c_int);
        Group_translate_ranks(Handle, c_int, *const c_int, Handle, *mut c_int);
        Irecv(*mut u8, c_int, Handle, c_int, c_int, Handle, &mut Handle);
        Op_commutative(Handle, &mut c_int);
        Pack(*const u8, c_int, Handle, *mut u8, c_int, &mut c_int, Handle);
        Reduce_local(*const u8, *mut u8, c_int, Handle, Handle);
        Sendrecv(
            *const u8, c_int, Handle, c_int, c_int, *mut u8, c_int, Handle, c_int, c_int, Handle,
            &mut Status
        );
        Test(&mut Handle, &mut c_int, &mut Status);
        Type_commit(&mut Handle);
        Type_contiguous(c_int, Handle, &mut Handle);
        Type_create_keyval(CopyAttribute, DeleteAttribute, &mut c_int, usize);
        Type_create_struct(c_int, *const c_int, *const isize, *const u8, &mut Handle);
        Type_free(&mut Handle);
        Type_get_attr(Handle, c_int, &mut usize, &mut c_int);
        Type_get_contents(Handle, c_int, c_int, c_int, *mut c_int, *mut isize, *mut u8);
        Type_get_envelope(Handle, &mut c_int, &mut c_int, &mut c_int, &mut c_int);
        Type_get_extent(Handle, &mut isize, &mut isize);
        Type_get_true_extent(Handle, &mut isize, &mut isize);
        Type_set_attr(Handle, c_int, usize);
        Type_size_x(Handle, &mut i64);
        Unpack(*const u8, c_int, &mut c_int, *mut u8, c_int, Handle, Handle);
        Wait(&mut Handle, &mut Status);
    }
    optional {
        Abi_get_version(&mut c_int, &mut c_int);
        Type_get_contents_c(Handle, i64, i64, i64, i64, *mut c_int, *mut isize, *mut i64, *mut u8);
        Type_get_envelope_c(Handle, &mut i64, &mut i64, &mut i64, &mut i64, &mut c_int);
    }
}
