//! What a program may ask about the library and a communicator.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
};

use crate::{
    handle::Handle,
    ranks::Ranks,
    result::{self, Code, Out, contained, exported, given},
};

/// The release of NCCL whose interface this is, as in `nccl.h`.
const VERSION: c_int = 22809;

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<'_, c_int>) -> Code {
    exported("ncclGetVersion", || given("version", version).map(|out| _ = out.write(VERSION)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    code.text().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(comm: Handle) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let own = comm.get().ok().and_then(|comm| contained(|| comm.state()).err());
    let text = own.map_or_else(result::latest, |fault| fault.text.into());
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let kept = TEXT.try_with(|kept| {
        kept.replace(text);
        kept.borrow().as_ptr()
    });
    kept.unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Handle, state: Out<'_, Code>) -> Code {
    const NAME: &str = "ncclCommGetAsyncError";
    exported(NAME, || {
        let (comm, state) = (comm.get()?, given("asyncError", state)?);
        state.write(comm.state().unwrap_or_else(|fault| fault.report(NAME)));
        Ok(())
    })
}

fn tell(function: &str, comm: Handle, out: Out<'_, c_int>, of: fn(&Ranks) -> c_int) -> Code {
    exported(function, || {
        let answer = of(comm.get()?.ranks()?);
        given("the pointer for the answer", out)?.write(answer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: Handle, count: Out<'_, c_int>) -> Code {
    tell("ncclCommCount", comm, count, |ranks| ranks.world.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: Handle, rank: Out<'_, c_int>) -> Code {
    tell("ncclCommUserRank", comm, rank, |ranks| ranks.world.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: Handle, device: Out<'_, c_int>) -> Code {
    let number = |ranks: &Ranks| ranks.gpu().map_or(-1, |gpu| gpu.number() as c_int);
    tell("ncclCommCuDevice", comm, device, number)
}
