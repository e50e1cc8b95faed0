//! Queries about the library and about a communicator.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
};

use crate::{
    backends::Backends,
    handle::CommHandle,
    result::{self, Out, ResultCode, catch_panic, exported, non_null},
};

/// The NCCL release whose interface this library implements, as in `nccl.h`.
const VERSION: c_int = 23207;

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, c_int>) -> ResultCode {
    exported("ncclGetVersion", || non_null("version", version).map(|out| _ = out.write(VERSION)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: ResultCode) -> *const c_char {
    code.text().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(comm: CommHandle) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let own = comm.get().ok().and_then(|comm| catch_panic(|| comm.state()).err());
    let text = own.map_or_else(result::latest, |error| error.text.into());
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let kept = TEXT.try_with(|kept| {
        kept.replace(text);
        kept.borrow().as_ptr()
    });
    kept.unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: CommHandle, state: Out<'_, ResultCode>) -> ResultCode {
    const NAME: &str = "ncclCommGetAsyncError";
    exported(NAME, || {
        let comm = comm.get()?;
        let state = non_null("asyncError", state)?;
        state.write(comm.state().unwrap_or_else(|error| error.report(NAME)));
        Ok(())
    })
}

fn query(
    function: &str,
    comm: CommHandle,
    out: Out<'_, c_int>,
    of: fn(&Backends) -> c_int,
) -> ResultCode {
    exported(function, || {
        let answer = of(comm.get()?.backends()?);
        non_null("the pointer for the answer", out)?.write(answer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: CommHandle, count: Out<'_, c_int>) -> ResultCode {
    query("ncclCommCount", comm, count, |backends| backends.world.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: CommHandle, rank: Out<'_, c_int>) -> ResultCode {
    query("ncclCommUserRank", comm, rank, |backends| backends.world.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: CommHandle, device: Out<'_, c_int>) -> ResultCode {
    query("ncclCommCuDevice", comm, device, Backends::gpu_number)
}
