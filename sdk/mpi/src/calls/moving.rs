//! The collectives that only move data. Each method is named after the even form of its function,
//! and serves the `v` form too.

use std::ffi::c_int;

use oxccl::ErrorKind;
use oxccl_abi::Collective;
use oxccl_engine::CollArgs;
use oxccl_select::Label;

use super::{
    Context, Even, PerRank,
    buffer::Buffer,
    checked::{CheckedCall, Elements},
};
use crate::{
    failure::Stop,
    function::Function,
    label::{self, OperatorCode},
    types::Datatype,
};

impl<'a> Context<'a> {
    #[inline(always)]
    pub(crate) fn barrier(&mut self, function: Function) -> Result<(), Stop> {
        let label = label::of(function, OperatorCode::default(), None);
        // SAFETY: a barrier has no buffers.
        unsafe { self.backing.run(CollArgs { label, ..CollArgs::barrier() }) }
    }

    #[inline(always)]
    pub(crate) unsafe fn broadcast(
        &mut self,
        function: Function,
        buffer: Even,
        root: c_int,
    ) -> Result<(), Stop> {
        let root = self.root(root)?;
        // SAFETY: the buffer is significant on every rank.
        unsafe {
            let buffer = self.buffer(buffer)?;
            let sends = self.rank() == root;
            let (input, output) = (sends.then_some(buffer), (!sends).then_some(buffer));
            self.run(CheckedCall {
                root,
                input,
                output,
                ..self.moving(function, buffer, buffer.bytes)
            })
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn gather(
        &mut self,
        function: Function,
        send: Even,
        receive: impl PerRank,
        root: c_int,
    ) -> Result<(), Stop> {
        let root = self.root(root)?;
        // SAFETY: only the root looks at the receive buffer.
        unsafe {
            if self.rank() != root {
                let send = self.buffer(send)?;
                return self.run(CheckedCall {
                    root,
                    input: Some(send),
                    ..self.moving(function, send, send.bytes)
                });
            }
            let receive = receive.check(self)?;
            let send = self.own_block(function, send, receive)?;
            let (input, output) = (Some(send), Some(receive));
            self.run(CheckedCall {
                root,
                input,
                output,
                ..self.moving(function, receive, send.bytes)
            })
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn scatter(
        &mut self,
        function: Function,
        send: impl PerRank,
        receive: Even,
        root: c_int,
    ) -> Result<(), Stop> {
        let root = self.root(root)?;
        // SAFETY: only the root looks at the send buffer.
        unsafe {
            if self.rank() != root {
                let receive = self.buffer(receive)?;
                return self.run(CheckedCall {
                    root,
                    output: Some(receive),
                    ..self.moving(function, receive, receive.bytes)
                });
            }
            let send = send.check(self)?;
            let keeps_output = self.is_in_place(receive.0);
            let receive = self.own_block(function, receive, send)?;
            let (input, output) = (Some(send), Some(receive));
            self.run(CheckedCall {
                root,
                input,
                output,
                keeps_output,
                ..self.moving(function, send, receive.bytes)
            })
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn all_gather(
        &mut self,
        function: Function,
        send: Even,
        receive: impl PerRank,
    ) -> Result<(), Stop> {
        // SAFETY: both buffers are significant, unless the send buffer is `MPI_IN_PLACE`.
        unsafe {
            let receive = receive.check(self)?;
            let send = self.own_block(function, send, receive)?;
            self.exchange(function, send, receive, send.bytes)
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn all_to_all<B: PerRank>(
        &mut self,
        function: Function,
        send: B,
        receive: B,
    ) -> Result<(), Stop> {
        // SAFETY: both buffers are significant, unless the send buffer is `MPI_IN_PLACE`.
        unsafe {
            let receive = receive.check(self)?;
            let send = if self.is_in_place(send.address()) { receive } else { send.check(self)? };
            let (sent, received) = (send.block(self.rank()), receive.block(self.rank()));
            self.check_own_blocks(function, sent, received)?;
            self.exchange(function, send, receive, sent.bytes)
        }
    }

    /// Runs a call in which this rank both sends and receives.
    #[inline(always)]
    unsafe fn exchange(
        &mut self,
        function: Function,
        send: Buffer<'a>,
        receive: Buffer<'a>,
        own_bytes: usize,
    ) -> Result<(), Stop> {
        let mut checked = CheckedCall {
            input: Some(send),
            output: Some(receive),
            ..self.moving(function, receive, own_bytes)
        };
        // A label has one class. Two classes that differ here are both valid: one is `MPI_BYTE`'s,
        // or this rank sends itself nothing.
        if send.datatype.class != receive.datatype.class {
            checked.label.class = 0;
        }
        // SAFETY: the caller has checked both buffers.
        unsafe { self.run(checked) }
    }

    /// Checks the `argument` that holds this rank's own block of `all`, or is `MPI_IN_PLACE`.
    #[inline(always)]
    unsafe fn own_block(
        &self,
        function: Function,
        argument: Even,
        all: Buffer<'a>,
    ) -> Result<Buffer<'a>, Stop> {
        let block = all.block(self.rank());
        if self.is_in_place(argument.0) {
            return Ok(block);
        }
        // SAFETY: the argument is significant.
        let own = unsafe { self.buffer(argument) }?;
        match function.collective().even() == Collective::SCATTER {
            true => self.check_own_blocks(function, block, own)?,
            false => self.check_own_blocks(function, own, block)?,
        }
        Ok(own)
    }

    /// Checks that what this rank sends to itself is what it expects from itself. No frame carries
    /// that block, so oxccl cannot check it.
    #[inline(always)]
    fn check_own_blocks(
        &self,
        function: Function,
        sent: Buffer<'a>,
        received: Buffer<'a>,
    ) -> Result<(), Stop> {
        let types_match = Label::classes_match(sent.datatype.class, received.datatype.class);
        if sent.bytes == received.bytes && (types_match || sent.bytes == 0) {
            return Ok(());
        }
        Err(own_mismatch(
            function,
            (sent.datatype, sent.bytes),
            (received.datatype, received.bytes),
        ))
    }

    /// A call with no root or buffers yet, which is labelled with the datatype of `buffer`.
    #[inline(always)]
    fn moving(&self, function: Function, buffer: Buffer<'a>, own_bytes: usize) -> CheckedCall<'a> {
        CheckedCall {
            collective: function.collective(),
            root: 0,
            input: None,
            output: None,
            keeps_output: false,
            own_bytes,
            elements: Elements::BYTES,
            label: label::of(function, OperatorCode::default(), Some(buffer.datatype)),
        }
    }
}

#[cold]
fn own_mismatch(
    function: Function,
    sent: (&Datatype, usize),
    received: (&Datatype, usize),
) -> Stop {
    let [sent, received] = [sent, received].map(|(datatype, bytes)| label::amount(datatype, bytes));
    let name = function.name();
    let text =
        format!("called {name} to send itself {sent}, but to receive {received} from itself");
    Stop::refused(ErrorKind::Mismatch, text)
}
