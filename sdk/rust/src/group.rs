//! Groups of calls that progress together, and blocking sends and receives.

use std::{fmt, time::Instant};

use oxccl_engine::Submission;
use oxccl_progress::PendingCall;

use crate::{
    Communicator, Error, Operation, Result,
    op::{self, Sealed},
};

/// Calls that start together and are waited for together, on any number of communicators.
///
/// Sends and receives that would deadlock one at a time are safe in a group, and one thread can
/// use a group to make a collective's call for several ranks.
///
/// ```
/// use oxccl::{Group, Sum, op};
///
/// let ranks = oxccl::Config::new().threads(3)?;
/// let mut data = [[1], [2], [3]];
/// let mut group = Group::new();
/// for (rank, data) in ranks.iter().zip(&mut data) {
///     group.add(rank, op::all_reduce_in_place(data, Sum));
/// }
/// group.run()?;
/// assert_eq!(data, [[6]; 3]);
/// # Ok::<(), oxccl::Error>(())
/// ```
#[derive(Default)]
#[must_use = "a group does nothing until it is run"]
pub struct Group<'a> {
    calls: Vec<(&'a Communicator, Box<dyn Sealed + 'a>)>,
}

impl<'a> Group<'a> {
    /// Creates an empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a call. A communicator's collectives run in the order that they were added.
    pub fn add(&mut self, communicator: &'a Communicator, operation: impl Operation + 'a) {
        self.calls.push((communicator, Box::new(operation)));
    }

    /// Runs all the calls, waits until all have ended, and returns the first error. If any call has
    /// an invalid argument, none is started.
    pub fn run(self) -> Result<()> {
        self.run_with_progress(|| false)
    }

    /// Like [`Self::run`], calling `progress` as [`Communicator::run_with_progress`] does.
    pub fn run_with_progress(mut self, mut progress: impl FnMut() -> bool) -> Result<()> {
        // Keep each engine's calls together, so that one poll progresses them all.
        self.calls.sort_by_key(|(communicator, _)| std::ptr::from_ref(&*communicator.shared));
        let mut prepared = Vec::with_capacity(self.calls.len());
        for (communicator, operation) in &mut self.calls {
            prepared.push((
                *communicator,
                operation.prepare(communicator.rank(), communicator.size())?,
            ));
        }
        let submit = |(communicator, call): &(&'a Communicator, Submission)| {
            // SAFETY: the operations stay in `self`, unmoved and unused, until after the wait.
            unsafe { PendingCall::submit(&communicator.shared.engine, call) }
        };
        oxccl_progress::wait(&mut prepared.iter().map(submit).collect::<Vec<_>>(), &mut progress)
            .map_err(Error::from_call)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("calls", &self.calls.len()).finish()
    }
}

/// Sends and receives. Messages match by peer and tag, in order within a tag, and are independent
/// of collectives. A rank may send to itself.
impl Communicator {
    /// Sends `data` to rank `to`. The call may wait until that rank receives the message.
    pub fn send<T: bytemuck::Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.run(op::send(data, to, tag))
    }

    /// Fills `data` with a message from rank `from`. A message with a different length or type is
    /// dropped, and the call returns an error.
    pub fn recv<T: bytemuck::Pod>(&self, data: &mut [T], from: usize, tag: u32) -> Result<()> {
        self.run(op::recv(data, from, tag))
    }

    /// Lists, in rank order, the ranks from which an unreceived message with this tag has arrived.
    /// It does not wait: to receive from any rank, repeat it until the list is not empty. If the
    /// list is empty and a rank has died, it fails.
    pub fn probe(&self, tag: u32) -> Result<Vec<usize>> {
        let mut state = self.shared.engine.lock();
        state.advance(Instant::now());
        let senders = state.engine.senders(tag.into());
        self.shared.engine.unlock(state);
        senders.map_err(Error::from_failure)
    }

    /// Sends and receives at once, as a [`Group`] of the two would.
    pub fn send_recv<T: bytemuck::Pod>(
        &self,
        input: &[T],
        to: usize,
        output: &mut [T],
        from: usize,
        tag: u32,
    ) -> Result<()> {
        let mut send = op::send(input, to, tag);
        let mut receive = op::recv(output, from, tag);
        let rank = self.rank();
        let size = self.size();
        let calls = [receive.prepare(rank, size)?, send.prepare(rank, size)?];
        // SAFETY: `send` and `receive` stay on the stack, unmoved and unused, until after the wait.
        let mut pending =
            calls.map(|call| unsafe { PendingCall::submit(&self.shared.engine, &call) });
        oxccl_progress::wait(&mut pending, &mut || false).map_err(Error::from_call)
    }
}
