//! The program's MPI library, which is found at run time.

pub(crate) mod abi;
mod functions;
mod symbols;

use std::{
    ffi::{CStr, CString, c_int},
    ops::Deref,
    sync::OnceLock,
};

use self::functions::Functions;
pub(crate) use self::{
    abi::{Abi, Constant, Handle, SUCCESS},
    functions::{Status, c_str},
    symbols::{Object, Symbol},
};

/// An error code that the MPI library returned, after it had called an error handler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Raised(pub(crate) c_int);

/// Turns the code that an MPI function returned into a result.
#[inline]
pub(crate) fn check(code: c_int) -> Result<(), Raised> {
    if code == SUCCESS { Ok(()) } else { Err(Raised(code)) }
}

/// Calls a function whose last argument is an output, and returns the output.
#[inline]
pub(crate) fn output<T: Default>(call: impl FnOnce(&mut T) -> c_int) -> Result<T, Raised> {
    let mut value = T::default();
    check(call(&mut value)).map(|()| value)
}

/// The copy callback of an attribute that duplicates do not inherit.
pub(crate) extern "C" fn never_copy(
    _: Handle,
    _: c_int,
    _: usize,
    _: usize,
    _: usize,
    copies: &mut c_int,
) -> c_int {
    *copies = 0;
    SUCCESS
}

/// The shared object that implements MPI, once the program has loaded it.
pub(crate) fn object() -> Option<Object> {
    static FOUND: OnceLock<Option<Object>> = OnceLock::new();
    *FOUND.get_or_init(|| Object::loaded(&Symbol::next(c"PMPI_Comm_rank")?.file()?))
}

/// An MPI library whose ABI is known.
pub(crate) struct Library {
    object: Object,
    functions: Functions,
    pub(crate) abi: Abi,
    pub(crate) world: Handle,
    pub(crate) comm_self: Handle,
    pub(crate) comm_null: Handle,
    pub(crate) byte: Handle,
    int64: Handle,
    max: Handle,
    bxor: Handle,
}

impl Deref for Library {
    type Target = Functions;

    #[inline]
    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Library {
    /// The program's MPI library, or why the interposer cannot use it.
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static FOUND: OnceLock<Result<Library, String>> = OnceLock::new();
        FOUND.get_or_init(Self::find).as_ref().map_err(String::as_str)
    }

    fn find() -> Result<Self, String> {
        let object = object().ok_or("the MPI library has no profiling interface")?;
        let functions = Functions::find(object)
            .map_err(|name| format!("the MPI library has no {}", name.to_string_lossy()))?;

        // MPICH's own ABI has this function too, and reports version -1.
        let version = functions.Abi_get_version.and_then(|get_version| {
            // SAFETY: the function may be called at any time.
            output(|major| unsafe { get_version(major, &mut 0) }).ok()
        });
        let abi = match version {
            Some(1) => Abi::Standard,
            Some(major @ 2..) => return Err(format!("version {major} of MPI's ABI is unknown")),
            _ if object.symbol(c"ompi_mpi_comm_self").is_some() => Abi::OpenMpi,
            // MPICH's `mpi.h` defines `MPI_DUP_FN` as this symbol.
            _ if object.symbol(c"MPIR_Dup_fn").is_some() => Abi::Mpich,
            _ => return Err("the MPI library's ABI is unknown".into()),
        };
        let constant = |constant: Constant| {
            resolve(object, abi, constant).ok_or(format!("the MPI library has no {}", constant.2))
        };
        Ok(Self {
            object,
            functions,
            abi,
            world: constant(abi::COMM_WORLD)?,
            comm_self: constant(abi::COMM_SELF)?,
            comm_null: constant(abi::COMM_NULL)?,
            byte: constant(abi::BYTE)?,
            int64: constant(abi::INT64)?,
            max: constant(abi::MAX)?,
            bxor: constant(abi::BXOR)?,
        })
    }

    /// The handle of a predefined object, unless the library is known to lack it.
    pub(crate) fn constant(&self, constant: Constant) -> Option<Handle> {
        resolve(self.object, self.abi, constant)
    }

    /// The greatest of each of `values` over the ranks of `comm`. This is a collective call of the
    /// MPI library.
    ///
    /// # Safety
    /// `comm` must be an intra-communicator.
    pub(crate) unsafe fn greatest<const N: usize>(
        &self,
        comm: Handle,
        values: [i64; N],
    ) -> Result<[i64; N], Raised> {
        // SAFETY: the caller passes an intra-communicator.
        unsafe { self.all_reduce(comm, values, self.max) }
    }

    /// As [`Self::greatest`], for the exclusive or.
    pub(crate) unsafe fn xor<const N: usize>(
        &self,
        comm: Handle,
        values: [i64; N],
    ) -> Result<[i64; N], Raised> {
        // SAFETY: the caller passes an intra-communicator.
        unsafe { self.all_reduce(comm, values, self.bxor) }
    }

    unsafe fn all_reduce<const N: usize>(
        &self,
        comm: Handle,
        values: [i64; N],
        op: Handle,
    ) -> Result<[i64; N], Raised> {
        let mut result = [0; N];
        let (input, output) = (values.as_ptr(), result.as_mut_ptr());
        // SAFETY: both arrays have `N` elements.
        check(unsafe { (self.Allreduce)(input, output, N as c_int, self.int64, op, comm) })?;
        Ok(result)
    }

    /// The name that the program or the library gave `comm`, if it has a name.
    ///
    /// # Safety
    /// `comm` must be a communicator.
    pub(crate) unsafe fn name_of(&self, comm: Handle) -> Option<String> {
        let mut name = [0; 512];
        // SAFETY: `MPI_MAX_OBJECT_NAME` is at most 128.
        output(|len| unsafe { (self.Comm_get_name)(comm, name.as_mut_ptr(), len) }).ok()?;
        let name = CStr::from_bytes_until_nul(&name).ok()?;
        (!name.is_empty()).then(|| name.to_string_lossy().into())
    }
}

fn resolve(
    object: Object,
    abi: Abi,
    Constant(mpich, standard, symbol): Constant,
) -> Option<Handle> {
    Some(Handle(match abi {
        Abi::Mpich => mpich as usize,
        Abi::Standard => standard.into(),
        // The linker may have copied the variable into the executable, and then that copy is the
        // handle. So the global scope comes first.
        Abi::OpenMpi => {
            let name = CString::new(symbol).ok()?;
            Symbol::global(&name).or_else(|| object.symbol(&name))?.address()
        }
    }))
}
