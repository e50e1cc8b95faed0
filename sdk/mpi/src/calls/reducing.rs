//! The collectives that take an operator.

use std::ffi::c_int;

use oxccl_abi::Collective;
use oxccl_engine::CollArgs;
use oxccl_link::MAX_REDUCED_ELEMENT;
use oxccl_reduce::Source;

use super::{
    Context, Even, Integers, PerRank,
    buffer::{Buffer, Direction, Staging},
    checked::{CheckedCall, Elements},
    kernels::{self, Kernel},
    library_operator::LibraryOperator,
};
use crate::{
    failure::Stop,
    function::Function,
    label::{self, OperatorCode},
    library::{Handle, output},
    types::Operator,
};

/// One rank's part in a reduction.
#[derive(Clone, Copy)]
struct Reduction<'a> {
    function: Function,
    input: Buffer<'a>,
    /// This rank's part of the result. It has the right size even if the rank gets no result.
    result: Buffer<'a>,
    gets_result: bool,
    root: usize,
    op: Handle,
}

impl<'a> Context<'a> {
    /// `MPI_Allreduce`, `MPI_Scan` and `MPI_Exscan`, and `MPI_Reduce` to `root`.
    #[inline(always)]
    pub(crate) unsafe fn reduce(
        &mut self,
        function: Function,
        send: *mut u8,
        receive: Even,
        op: Handle,
        root: c_int,
    ) -> Result<(), Stop> {
        let root = self.root(root)?;
        let gets_result = match function.collective() {
            Collective::REDUCE => self.rank() == root,
            Collective::EXSCAN => self.rank() > 0,
            _ => true,
        };
        let may_be_in_place = gets_result || function.collective() == Collective::EXSCAN;
        let from = if may_be_in_place && self.is_in_place(send) { receive.0 } else { send };
        // SAFETY: the receive buffer is used only where it is significant.
        unsafe {
            let input = self.buffer(Even(from, receive.1, receive.2))?;
            let result = self.sibling(input, receive.0, input.count, gets_result)?;
            self.run_reduction(Reduction { function, input, result, gets_result, root, op })
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn reduce_scatter_block(
        &mut self,
        function: Function,
        send: *mut u8,
        receive: Even,
        op: Handle,
    ) -> Result<(), Stop> {
        let from = if self.is_in_place(send) { receive.0 } else { send };
        // SAFETY: both buffers are significant.
        unsafe {
            let input = Even(from, receive.1, receive.2).check(self)?;
            self.run_reduce_scatter(function, input, receive.0, receive.1 as usize, op)
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn reduce_scatter(
        &mut self,
        function: Function,
        [send, receive]: [*mut u8; 2],
        counts: Integers,
        datatype: Handle,
        op: Handle,
    ) -> Result<(), Stop> {
        let from = if self.is_in_place(send) { receive } else { send };
        // SAFETY: both buffers are significant.
        unsafe {
            let input = self.blocks(from, counts, None, datatype)?;
            self.run_reduce_scatter(function, input, receive, counts.get(self.rank()) as usize, op)
        }
    }

    /// Runs a reduce-scatter in which this rank gets `count` items at `receive`.
    #[inline(always)]
    unsafe fn run_reduce_scatter(
        &mut self,
        function: Function,
        input: Buffer<'a>,
        receive: *mut u8,
        count: usize,
        op: Handle,
    ) -> Result<(), Stop> {
        let result = self.sibling(input, receive, count, true)?;
        let reduction = Reduction { function, input, result, gets_result: true, root: 0, op };
        // SAFETY: the caller has checked the input.
        unsafe { self.run_reduction(reduction) }
    }

    /// A buffer of `count` items at `address`, which has the datatype of `input`.
    #[inline(always)]
    fn sibling(
        &self,
        input: Buffer<'a>,
        address: *mut u8,
        count: usize,
        is_significant: bool,
    ) -> Result<Buffer<'a>, Stop> {
        let buffer = Buffer::new(address, input.datatype, count);
        if is_significant { self.check_address(buffer) } else { Ok(buffer) }
    }

    #[inline(always)]
    unsafe fn run_reduction(&mut self, mut reduction: Reduction<'_>) -> Result<(), Stop> {
        reduction.op = self.mpi.abi.handle(reduction.op);
        let operator = self.types.operator(reduction.op);
        // SAFETY: the caller has checked the buffers.
        unsafe {
            // A predefined operator applies to each element of a derived datatype.
            if let (Operator::Predefined(op), Some(element)) =
                (operator, reduction.input.datatype.element)
                && let Some(elements) = kernels::built_in(op, element)
            {
                let code = OperatorCode::predefined(op, element.kind);
                return self.run(self.reducing(reduction, code, elements));
            }
            // The fields are copied one by one, so that only this path needs them in memory.
            let Reduction { function, input, result, gets_result, root, op } = reduction;
            self.with_closure(
                Reduction { function, input, result, gets_result, root, op },
                operator,
            )
        }
    }

    /// Runs a reduction for which oxccl has no built-in kernel.
    #[inline(never)]
    unsafe fn with_closure(
        &mut self,
        reduction: Reduction<'_>,
        operator: Operator,
    ) -> Result<(), Stop> {
        // SAFETY: the caller has checked the buffers.
        unsafe {
            let (op, element) = match (operator, reduction.input.datatype.element) {
                (Operator::Predefined(op), Some(element)) => (op, element),
                (Operator::User, _) => return self.with_user_operator(reduction),
                _ => return Err(Stop::Pass),
            };
            let code = OperatorCode::predefined(op, element.kind);
            match kernels::closure(op, element) {
                Kernel::Own(elements) => self.run(self.reducing(reduction, code, elements)),
                Kernel::Library => {
                    let element = self.types.predefined(element.row)?;
                    let sizes = (reduction.input.bytes / element.size, self.size());
                    let operator =
                        LibraryOperator::new(self.packer(), reduction.op, element, 1, sizes)?;
                    self.with_library_operator(reduction, code, &operator, true)
                }
                Kernel::Undefined => Err(Stop::Pass),
            }
        }
    }

    unsafe fn with_user_operator(&mut self, reduction: Reduction<'_>) -> Result<(), Stop> {
        let Reduction { function, input, op, .. } = reduction;
        // Every rank's datatype has the same size, so all ranks decide alike.
        let is_large = input.datatype.size > MAX_REDUCED_ELEMENT;
        // SAFETY: the library checks the handle.
        let is_commutative =
            output(|commutes| unsafe { (self.mpi.Op_commutative)(op, commutes) })? != 0;
        let code = OperatorCode::user(is_commutative);
        if is_large && !self.options.is_reproducible {
            // Meet first, so that a rank which is late or makes another call is still named.
            let mut meeting = CollArgs::barrier();
            meeting.label = label::of(function, code, Some(input.datatype));
            meeting.call.root = reduction.root;
            // SAFETY: a barrier has no buffers.
            return unsafe { self.backing.run(meeting) }.and(Err(Stop::Pass));
        }
        // MPI libraries give an operator a small buffer whole, and some programs count on that,
        // against the standard. So such a buffer is one element.
        let is_whole = input.bytes <= MAX_REDUCED_ELEMENT
            && function.collective().even() != Collective::REDUCE_SCATTER;
        let items_per_element = if is_whole { input.count } else { 1 };
        let sizes = (input.count, self.size());
        let operator =
            LibraryOperator::new(self.packer(), op, input.datatype, items_per_element, sizes)?;
        // SAFETY: the caller has checked the buffers.
        unsafe {
            match is_large {
                true => self.by_gathering(reduction, code, &operator),
                false => self.with_library_operator(reduction, code, &operator, is_commutative),
            }
        }
    }

    unsafe fn with_library_operator(
        &mut self,
        reduction: Reduction<'_>,
        code: OperatorCode,
        operator: &LibraryOperator<'_>,
        is_commutative: bool,
    ) -> Result<(), Stop> {
        let checked = self.reducing(reduction, code, operator.elements(is_commutative));
        // SAFETY: the caller has checked the buffers, and the operator outlives the call.
        let result = unsafe { self.run(checked) };
        operator.raised.get().map_or(result, |raised| Err(raised.into()))
    }

    /// Reduces elements that are too large for oxccl in the reproducible order: each rank that gets
    /// a result gathers all the inputs, and reduces them itself.
    #[cold]
    unsafe fn by_gathering(
        &mut self,
        reduction: Reduction<'_>,
        code: OperatorCode,
        operator: &LibraryOperator<'_>,
    ) -> Result<(), Stop> {
        let Reduction { function, input, result, gets_result, .. } = reduction;
        let (rank, size) = (self.rank(), self.size());
        let collective = function.collective();
        let gathers = gets_result || collective != Collective::REDUCE;
        let bytes = if gathers { input.bytes.saturating_mul(size) } else { 0 };
        let mut inputs = Staging::new(bytes)?;
        let mut packed_result = Staging::new(result.bytes)?;
        let start = inputs.start();

        // The result is that of `ranks` inputs, from item `first` of each.
        let (ranks, first) = match collective {
            Collective::SCAN => (rank + 1, 0),
            Collective::EXSCAN => (rank, 0),
            Collective::REDUCE | Collective::ALL_REDUCE => (size, 0),
            _ => (size, (0..rank).map(|lower| input.block(lower).count).sum()),
        };
        let source =
            |rank: usize| start.wrapping_add(rank * input.bytes + first * input.datatype.size);
        let sources =
            Vec::from_iter((0..ranks).map(|rank| Source { ptr: source(rank), wide: false }));
        // SAFETY: `inputs` has room for every rank's input, and `packed_result` for the result.
        unsafe {
            let all = self.buffer(Even(start, bytes as i64, self.mpi.byte))?;
            let own = input.part(0, input.count);
            self.run(CheckedCall {
                collective: if collective == Collective::REDUCE {
                    Collective::GATHER
                } else {
                    Collective::ALL_GATHER
                },
                input: Some(own),
                output: gathers.then_some(all),
                own_bytes: input.bytes,
                ..self.reducing(reduction, code, Elements::BYTES)
            })?;
            if gets_result {
                operator.reduce(packed_result.start(), &sources, result.count)?;
                self.packer().copy(Direction::Unpack, result, packed_result.start())?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn reducing<'b>(
        &self,
        reduction: Reduction<'b>,
        code: OperatorCode,
        elements: Elements,
    ) -> CheckedCall<'b> {
        let Reduction { function, input, result, gets_result, root, .. } = reduction;
        CheckedCall {
            collective: function.collective(),
            root,
            input: Some(input),
            output: gets_result.then_some(result),
            keeps_output: false,
            own_bytes: result.bytes,
            elements,
            label: label::of(function, code, Some(input.datatype)),
        }
    }
}
