//! Collectives, sends and receives, and the creation of their operators.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
};

use oxccl::{
    device::StreamRef,
    untyped::{Call, Collective, Span},
};
use oxccl_os::lock;

use crate::{
    comm::Comm,
    group::{self, Request},
    handle::Handle,
    operators::{self, ScaledSum},
    ranks::Side,
    result::{Code, Fault, Out, Result, exported, given, natural},
};

type Address = *const c_void;
type Stream = *mut c_void;

/// How many blocks a buffer has, and on which ranks it is used.
#[derive(Clone, Copy)]
enum Blocks {
    None,
    One,
    Each,
    OneAt(c_int),
    EachAt(c_int),
}

/// The arguments that all calls have.
struct Common {
    function: &'static str,
    count: usize,
    data_type: c_int,
    comm: Handle,
    stream: Stream,
}

impl Common {
    /// Makes, or adds to the group, the call that `describe` gives for the send and receive
    /// buffers, and for whether they are on the GPU.
    ///
    /// # Safety
    /// The buffers and the stream must be as the header says.
    #[inline(always)]
    unsafe fn submit(
        self,
        collective: Option<Collective>,
        buffers: [(Address, Blocks); 2],
        describe: impl FnOnce(&Comm, bool, [Span<'static>; 2]) -> Result<Call<'static>>,
    ) -> Code {
        group::member(self.function, || {
            let (comm, data_type) = (self.comm.get()?, operators::data_type(self.data_type)?);
            let ranks = comm.callable()?;
            let world = &ranks.world;
            let is_own = |root: c_int| root as usize == world.rank();
            let extent = |name: &str, (address, blocks): (Address, Blocks)| {
                let blocks = match blocks {
                    Blocks::One => 1,
                    Blocks::Each => world.size(),
                    Blocks::OneAt(root) if is_own(root) => 1,
                    Blocks::EachAt(root) if is_own(root) => world.size(),
                    _ => 0,
                };
                match self.count.checked_mul(blocks) {
                    None => Err(Fault::argument(format!("a count of {} is too large", self.count))),
                    Some(1..) if address.is_null() => {
                        Err(Fault::argument(format!("{name} is NULL")))
                    }
                    Some(len) => Ok((address.expose_provenance() as u64, len)),
                }
            };
            let extents = [extent("sendbuff", buffers[0])?, extent("recvbuff", buffers[1])?];
            let mut touched = extents.map(|(at, len)| (len > 0).then_some(at));
            let is_on_gpu = ranks.place(&mut touched, self.stream.addr())?;
            let span = |side: usize| {
                // SAFETY: the caller's promise.
                unsafe { Span::from_raw(touched[side].unwrap_or(0), extents[side].1, data_type) }
            };
            let call = describe(&comm, is_on_gpu, [span(0), span(1)])?;
            // SAFETY: the caller's promise.
            let stream = unsafe { StreamRef::from_raw(self.stream.addr()) };
            match ranks.side(is_on_gpu) {
                _ if group::is_open() => {
                    let outline = (collective, data_type, extents[0].1.max(extents[1].1));
                    group::defer_request(
                        comm.clone(),
                        Request { call, stream, is_on_gpu, outline },
                    );
                }
                Side::Host(world) => {
                    ranks.wait_for(stream)?;
                    // SAFETY: the buffers are the host's, and the caller's until this returns.
                    world.run(unsafe { call.on_host() })?;
                }
                Side::Gpu(ranks) => ranks.enqueue(stream, call)?,
            }
            Ok(Code::SUCCESS)
        })
    }
}

/// Gives a call an `ncclRedOp_t` or a root.
macro_rules! with_argument {
    ($call:ident, $comm:ident, $is_on_gpu:ident, op, $value:ident) => {
        $call.reduction(operators::reduction(&$comm.operators, $value, $is_on_gpu)?)
    };
    ($call:ident, $comm:ident, $is_on_gpu:ident, root, $value:ident) => {
        $call.root(natural("root", $value)?)
    };
}

/// Each line has a function, its arguments after the type, what it is, and its buffers' blocks.
macro_rules! collectives {
    ($($function:ident($($extra:ident),*) = $collective:ident: $sent:expr => $received:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $function(
            input: Address,
            output: Address,
            count: usize,
            data_type: c_int,
            $($extra: c_int,)*
            comm: Handle,
            stream: Stream,
        ) -> Code {
            use Blocks::*;
            let common = Common { function: stringify!($function), count, data_type, comm, stream };
            let describe = |_comm: &Comm, _is_on_gpu, [input, output]: [Span<'static>; 2]| {
                let call = Call::collective(Collective::$collective, input, output);
                $(let call = with_argument!(call, _comm, _is_on_gpu, $extra, $extra);)*
                Ok(call)
            };
            let buffers = [(input, $sent), (output, $received)];
            // SAFETY: the header asks that of the caller.
            unsafe { common.submit(Some(Collective::$collective), buffers, describe) }
        }
    )*};
}

collectives! {
    ncclAllReduce(op) = ALL_REDUCE: One => One;
    ncclReduce(op, root) = REDUCE: One => OneAt(root);
    ncclReduceScatter(op) = REDUCE_SCATTER: Each => One;
    ncclBroadcast(root) = BROADCAST: OneAt(root) => One;
    ncclAllGather() = ALL_GATHER: One => Each;
    ncclAlltoAll() = ALL_TO_ALL: Each => Each;
    ncclGather(root) = GATHER: One => EachAt(root);
    ncclScatter(root) = SCATTER: EachAt(root) => One;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    data: Address,
    count: usize,
    data_type: c_int,
    root: c_int,
    comm: Handle,
    stream: Stream,
) -> Code {
    // SAFETY: the header asks that of the caller.
    unsafe { ncclBroadcast(data, data, count, data_type, root, comm, stream) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: Handle,
    stream: Stream,
) -> Code {
    let common = Common { function: "ncclSend", count, data_type, comm, stream };
    let send = |_: &Comm, _, [data, _]: [Span<'static>; 2]| {
        Ok(Call::send(data, natural("peer", peer)?, 0))
    };
    // SAFETY: the header asks that of the caller.
    unsafe { common.submit(None, [(data, Blocks::One), (data, Blocks::None)], send) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    data: Address,
    count: usize,
    data_type: c_int,
    peer: c_int,
    comm: Handle,
    stream: Stream,
) -> Code {
    let common = Common { function: "ncclRecv", count, data_type, comm, stream };
    let receive = |_: &Comm, _, [_, data]: [Span<'static>; 2]| {
        Ok(Call::recv(data, natural("peer", peer)?, 0))
    };
    // SAFETY: the header asks that of the caller.
    unsafe { common.submit(None, [(data, Blocks::None), (data, Blocks::One)], receive) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<'_, c_int>,
    scalar: Option<NonNull<c_void>>,
    type_number: c_int,
    residence: c_int,
    comm: Handle,
) -> Code {
    exported("ncclRedOpCreatePreMulSum", || {
        let (op, data_type, comm) =
            (given("op", op)?, operators::data_type(type_number)?, comm.get()?);
        let address = given("scalar", scalar)?.as_ptr().expose_provenance();
        // SAFETY: the header asks that of the caller.
        let sum = unsafe { ScaledSum::new(address, data_type, residence, comm.ranks()?) }?;
        lock(&comm.operators).insert(*op.write(operators::next_number()), sum);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, comm: Handle) -> Code {
    exported("ncclRedOpDestroy", || {
        lock(&comm.get()?.operators).remove(&op).map(drop).ok_or_else(|| operators::unknown(op))
    })
}
