//! The entry points that only CUDA has: those of the plugin, and of cudarc's safe interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

use crate::capture::{self, Graph, UserObject};
use crate::copy::{self, End};
use crate::export::Out;
use crate::machine::{self, CONTEXTS, Gpu, MULTIPROCESSORS, gpu};
use crate::status::{self, *};
use crate::stream::{Event, Stream};
use crate::{handles, kernel, memory};

/// The handle of the primary context of GPU 0. The others follow.
const FIRST_CONTEXT: usize = 0x100;

fn context_of(gpu: &Gpu) -> usize {
    FIRST_CONTEXT + gpu.number as usize
}

fn gpu_of(context: usize) -> Result<&'static Gpu> {
    let number = context.checked_sub(FIRST_CONTEXT).and_then(|number| number.try_into().ok());
    number.and_then(|number| gpu(number).ok()).ok_or(INVALID_CONTEXT)
}

export! {
    cuGetErrorString | cuGetErrorName: (code: u32, out: Out<*const c_char>) {
        out.set(status::text(code).map_or(ptr::null(), CStr::as_ptr))?;
        require(status::text(code).is_some(), INVALID_VALUE)
    }
    cuDeviceGetAttribute: (value: Out<c_int>, attribute: u32, device: c_int) {
        gpu(device)?;
        value.set(match attribute {
            16 => MULTIPROCESSORS as c_int,
            // Memory pools, 64-bit waits for a value, and dma-bufs.
            115 | 122 | 124 => 1,
            _ => return Err(INVALID_VALUE),
        })
    }

    cuDevicePrimaryCtxRetain: (context: Out<usize>, device: c_int) { context.set(context_of(gpu(device)?)) }
    cuDevicePrimaryCtxRelease_v2: (device: c_int) { gpu(device).map(drop) }
    cuCtxGetCurrent: (context: Out<usize>) { context.set(machine::chosen().map_or(0, context_of)) }
    cuCtxGetDevice: (device: Out<c_int>) { device.set(machine::chosen()?.number) }
    cuCtxSetCurrent: (context: usize) {
        (context != 0).then(|| gpu_of(context)).transpose().map(machine::choose)
    }
    cuCtxPushCurrent_v2: (context: usize) {
        gpu_of(context).map(|gpu| CONTEXTS.with_borrow_mut(|stack| stack.push(gpu.number)))
    }
    cuCtxPopCurrent_v2: (context: Out<usize>) {
        context.offer(context_of(machine::chosen()?));
        machine::choose(None);
        Ok(())
    }
    cuCtxEnablePeerAccess: (peer: usize, flags: u32) {
        require(context_of(machine::current()?) != peer, INVALID_CONTEXT)?;
        machine::current()?.enable_peer(gpu_of(peer)?, flags)
    }

    cuPointerGetAttributes: (count: u32, queries: *const u32, answers: *mut Out<c_int>, address: u64) {
        // SAFETY: the caller gives `count` of each.
        let queries = unsafe { slice::from_raw_parts(queries, count as usize) };
        let memory::Description { kind, gpu, alias } = memory::describe(address);
        queries.iter().enumerate().try_for_each(|(index, query)| {
            // SAFETY: as above.
            let answer = unsafe { answers.add(index).read() };
            match query {
                // Managed memory is called unified here, so only its own attribute is sure.
                2 => answer.set([0, 1, 2, 4][kind as usize]),
                3 => answer.cast().set(alias),
                8 => answer.set((kind == 3).into()),
                9 => answer.set(gpu),
                _ => Err(INVALID_VALUE),
            }
        })
    }
    cuMemAllocManaged: (address: Out<u64>, size: usize, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        address.set(memory::allocate_managed(size)?)
    }
    cuMemAllocAsync: (address: Out<u64>, size: usize, stream: usize) {
        let stream = Stream::get(stream)?;
        address.set(match (size, capture::status(&stream).0) {
            (0, _) => 0,
            (_, 0) => memory::allocate(size, true)?,
            _ => memory::allocate_in_graph(size, &stream)?,
        })
    }
    cuMemFreeAsync: (address: u64, stream: usize) {
        let stream = Stream::get(stream)?;
        stream.forbid_capture()?;
        let region = (address != 0).then(|| memory::starting_at(address)).transpose()?;
        stream.submit(move || region.iter().for_each(|region| region.withdraw()))
    }
    cuMemcpy: (to: u64, from: u64, size: usize) {
        copy::now(End::either(to, size)?, End::either(from, size)?, size)
    }

    cuStreamWaitValue64_v2: (stream: usize, address: u64, value: u64, flags: u32) {
        kernel::wait_value(stream, address, value, flags)
    }
    cuEventRecordWithFlags: (event: usize, stream: usize, flags: u32) {
        require(flags <= 1, INVALID_VALUE)?;
        handles::get::<Event>(event)?.record(&*Stream::get(stream)?, flags == 1)
    }
    cuUserObjectCreate: (
        object: Out<usize>, data: usize, destroy: Option<unsafe extern "C" fn(*mut c_void)>,
        references: u32, flags: u32,
    ) {
        require(flags == 1 && references > 0, INVALID_VALUE)?;
        require(references == 1, NOT_SUPPORTED)?;
        object.set(handles::add(UserObject { data, destroy: destroy.ok_or(INVALID_VALUE)? }))
    }
    cuGraphRetainUserObject: (graph: usize, object: usize, references: u32, flags: u32) {
        require(flags <= 1 && references == 1, INVALID_VALUE)?;
        let graph = handles::get::<Graph>(graph)?;
        let object = if flags == 1 { handles::take(object) } else { handles::get(object) }?;
        graph.objects.lock().unwrap().push(object);
        Ok(())
    }
}
