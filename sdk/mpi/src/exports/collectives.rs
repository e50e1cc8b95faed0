//! The exported collectives, each in its `int` form and its `_c` form.

use super::{
    export, missing,
    narrow::{Narrow, Narrower},
};
use crate::{
    calls::{Even, Uneven},
    function::Function,
    job,
    library::Handle,
};

/// Exports both forms of each function. `N` is the type of a count or a displacement. An array's
/// length follows it in brackets, for [`Narrower`].
macro_rules! collectives {
    (|$call:ident, $function:ident, $narrower:ident, $comm:ident| $(
        $name:ident($($argument:ident: $type:ty $([$len:expr])?),*) => $take:expr;
    )*) => {$(
        const _: () = {
            type N = std::ffi::c_int;
            export!($name "" ($($argument: $type,)* $comm: Handle) |own| {
                let $function = Function::$name;
                job::route($function, $comm, #[inline(always)] |$call| $take, || {
                    own().unwrap_or_else(|| missing($function.name()))($($argument,)* $comm)
                })
            });
        };
        const _: () = {
            type N = i64;
            export!($name "_c" ($($argument: $type,)* $comm: Handle) |own| {
                let $function = Function::$name;
                job::route($function, $comm, #[inline(always)] |$call| $take, || {
                    if let Some(own) = own() {
                        return own($($argument,)* $comm);
                    }
                    static INT_FORM: OnceLock<Option<library::Symbol>> = OnceLock::new();
                    let name = c_str!("PMPI_", stringify!($name));
                    let int_form = *INT_FORM.get_or_init(|| library::object()?.symbol(name));
                    let (Some(int_form), Some($narrower)) = (int_form, Narrower::new($comm)) else {
                        missing($function.name())
                    };
                    type IntForm =
                        unsafe extern "C-unwind" fn($(<$type as Narrow>::Int,)* Handle) -> c_int;
                    $(let $argument = $argument.narrow(&$narrower, 0 $(+ $len)?);)*
                    $narrower.call(|| int_form.function::<IntForm>()($($argument,)* $comm))
                })
            });
        };
    )*};
}

export!(Barrier "" (comm: Handle) |own| {
    job::route(Function::Barrier, comm, |call| call.barrier(Function::Barrier), || {
        own().unwrap_or_else(|| missing("MPI_Barrier"))(comm)
    })
});

type Address = *mut u8;

collectives! { |call, function, narrower, comm|
    Bcast(buffer: Address, count: N, datatype: Handle, root: c_int)
        => call.broadcast(function, Even::new(buffer, count, datatype), root);
    Gather(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, receive_count: N, receive_type: Handle, root: c_int
    ) => call.gather(
        function,
        Even::new(send, send_count, send_type),
        Even::new(receive, receive_count, receive_type),
        root,
    );
    Gatherv(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, counts: *const N [narrower.peers_if_root(root)],
        displacements: *const N [narrower.peers_if_root(root)], receive_type: Handle, root: c_int
    ) => call.gather(
        function,
        Even::new(send, send_count, send_type),
        Uneven(receive, counts.into(), displacements.into(), receive_type),
        root,
    );
    Scatter(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, receive_count: N, receive_type: Handle, root: c_int
    ) => call.scatter(
        function,
        Even::new(send, send_count, send_type),
        Even::new(receive, receive_count, receive_type),
        root,
    );
    Scatterv(
        send: Address, counts: *const N [narrower.peers_if_root(root)],
        displacements: *const N [narrower.peers_if_root(root)], send_type: Handle,
        receive: Address, receive_count: N, receive_type: Handle, root: c_int
    ) => call.scatter(
        function,
        Uneven(send, counts.into(), displacements.into(), send_type),
        Even::new(receive, receive_count, receive_type),
        root,
    );
    Allgather(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, receive_count: N, receive_type: Handle
    ) => call.all_gather(
        function,
        Even::new(send, send_count, send_type),
        Even::new(receive, receive_count, receive_type),
    );
    Allgatherv(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, counts: *const N [narrower.peers],
        displacements: *const N [narrower.peers], receive_type: Handle
    ) => call.all_gather(
        function,
        Even::new(send, send_count, send_type),
        Uneven(receive, counts.into(), displacements.into(), receive_type),
    );
    Alltoall(
        send: Address, send_count: N, send_type: Handle,
        receive: Address, receive_count: N, receive_type: Handle
    ) => call.all_to_all(
        function,
        Even::new(send, send_count, send_type),
        Even::new(receive, receive_count, receive_type),
    );
    Alltoallv(
        send: Address, send_counts: *const N [narrower.peers_unless_in_place(send)],
        send_displacements: *const N [narrower.peers_unless_in_place(send)], send_type: Handle,
        receive: Address, receive_counts: *const N [narrower.peers],
        receive_displacements: *const N [narrower.peers], receive_type: Handle
    ) => call.all_to_all(
        function,
        Uneven(send, send_counts.into(), send_displacements.into(), send_type),
        Uneven(receive, receive_counts.into(), receive_displacements.into(), receive_type),
    );
    Reduce(send: Address, receive: Address, count: N, datatype: Handle, op: Handle, root: c_int)
        => call.reduce(function, send, Even::new(receive, count, datatype), op, root);
    Allreduce(send: Address, receive: Address, count: N, datatype: Handle, op: Handle)
        => call.reduce(function, send, Even::new(receive, count, datatype), op, 0);
    Scan(send: Address, receive: Address, count: N, datatype: Handle, op: Handle)
        => call.reduce(function, send, Even::new(receive, count, datatype), op, 0);
    Exscan(send: Address, receive: Address, count: N, datatype: Handle, op: Handle)
        => call.reduce(function, send, Even::new(receive, count, datatype), op, 0);
    Reduce_scatter_block(send: Address, receive: Address, count: N, datatype: Handle, op: Handle)
        => call.reduce_scatter_block(function, send, Even::new(receive, count, datatype), op);
    Reduce_scatter(
        send: Address, receive: Address, counts: *const N [narrower.size], datatype: Handle,
        op: Handle
    ) => call.reduce_scatter(function, [send, receive], counts.into(), datatype, op);
}
