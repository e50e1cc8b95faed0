//! Connects the two sides of a test in the same way as the runtime.

use std::sync::{
    MutexGuard,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use oxccl_abi::{ListenerBox, NetBox, NetPeer, NetProperties, PluginBox};

use super::{
    flow::{MessageFlow, TrafficSpec},
    timed::{ConnectionState, TimedConnection},
};
use crate::worker::{PollResult, TestContext, Watched, call, fail};

/// A started network.
pub(super) struct TestNet<'a> {
    pub(super) context: &'a TestContext,
    pub(super) net: Watched<NetBox>,
    pub(super) properties: NetProperties,
    /// How many links have been arranged, which is the same on both sides.
    links: AtomicU64,
}

/// This side's end of a connection that has not been made yet.
pub(super) enum PendingEnd {
    Listens(Watched<ListenerBox>),
    Connects { device: usize, address: Vec<u8>, peer: NetPeer },
}

impl<'a> TestNet<'a> {
    pub(super) fn start(context: &'a TestContext) -> Self {
        Self::of(context, context.start(PluginBox::net))
    }

    pub(super) fn of(context: &'a TestContext, net: Watched<NetBox>) -> Self {
        let properties = call("properties", || net.properties());
        Self { context, net, properties, links: 0.into() }
    }

    /// Listens for an unknown peer, as NCCL and older releases do.
    pub(super) fn listen(&self, device: usize) -> (Watched<ListenerBox>, Vec<u8>) {
        Self::with_address(call("listen", || self.net.listen(device)))
    }

    fn with_address(listener: ListenerBox) -> (Watched<ListenerBox>, Vec<u8>) {
        let listener = Watched::new(listener);
        let address = call("address", || listener.address());
        (listener, address.into())
    }

    /// Exchanges addresses for a connection from side 1 to side 0, and for one in the other
    /// direction if the network is one-way.
    pub(super) fn arrange(&self, device: usize) -> Vec<PendingEnd> {
        let peer = NetPeer::new(1 - self.context.side, self.links.fetch_add(1, Relaxed), None);
        let end = |listening_side| {
            if self.context.side != listening_side {
                let address = self.context.receive_from_peer();
                return PendingEnd::Connects { device, address, peer };
            }
            let listener = call("listen", || self.net.listen_for(device, &peer));
            let (listener, address) = Self::with_address(listener);
            self.context.send_to_peer(&address);
            PendingEnd::Listens(listener)
        };
        (0..=usize::from(self.properties.one_way)).map(end).collect()
    }

    /// Makes the connections from [`Self::arrange`], in order.
    pub(super) fn join(&self, ends: Vec<PendingEnd>) -> TestLink<'a> {
        let mut connections: Vec<TestConnection> =
            ends.into_iter().map(|end| self.test_connection(end)).collect();
        if self.context.side == 0 {
            connections.reverse();
        }
        TestLink { context: self.context, connections }
    }

    /// A link on the first adapter.
    pub(super) fn link(&self) -> TestLink<'a> {
        self.join(self.arrange(0))
    }

    /// Makes a connection, and passes a first message over it.
    fn test_connection(&self, mut end: PendingEnd) -> TestConnection {
        let mut connection = None;
        self.context.poll_until("no connection came", || {
            connection = match &mut end {
                PendingEnd::Listens(listener) => call("accept", || listener.accept()).into(),
                PendingEnd::Connects { device, address, peer } => {
                    Some(call("connect", || self.net.connect_to(*device, address[..].into(), peer)))
                }
            };
            PollResult::done_if(connection.is_some())
        });
        let mut connection = Watched::new(connection.expect("the wait ended with one"));
        self.context.poll_until("a connection was not ready", || {
            PollResult::done_if(call("ready", || connection.ready()))
        });
        let needs_registration = self.properties.needs_registration;
        let mut test_connection = TestConnection {
            connection: TimedConnection::new(connection),
            flows: [None, None],
            needs_registration,
        };
        test_connection
            .begin(TrafficSpec::new(&[32], 1, 0), matches!(end, PendingEnd::Connects { .. }));
        self.context
            .poll_until("a connection's first message did not pass", || test_connection.poll());
        test_connection
    }
}

/// One connection, and its flows in progress.
struct TestConnection {
    /// Declared first, so that it is dropped before the memory that it may be using.
    connection: TimedConnection,
    /// The receiving flow and the sending flow.
    flows: [Option<MessageFlow>; 2],
    needs_registration: bool,
}

impl TestConnection {
    fn begin(&mut self, traffic: TrafficSpec, sends: bool) {
        let flow = MessageFlow::new(traffic, sends, self.needs_registration);
        assert!(self.flows[usize::from(sends)].replace(flow).is_none(), "a flow is under way");
    }

    /// Progresses the flows. Returns true if a message completed.
    fn step(&mut self) -> Result<bool, String> {
        let mut moved = false;
        let mut state = self.connection.lock();
        state.wants_poll = false;
        for flow in self.flows.iter_mut().flatten().filter(|flow| !flow.is_finished()) {
            moved |= flow.step(&mut state.connection)?;
        }
        Ok(moved)
    }

    /// Progresses the flows, and releases those that have finished.
    fn poll(&mut self) -> PollResult {
        let moved = self.step().unwrap_or_else(|why| fail(why));
        for flow in self.flows.iter_mut().filter_map(|flow| flow.take_if(|f| f.is_finished())) {
            flow.release(&mut self.connection.lock().connection).unwrap_or_else(|why| fail(why));
        }
        match self.flows {
            [None, None] => PollResult::Done,
            _ if moved => PollResult::Progressed,
            _ => PollResult::Idle,
        }
    }
}

/// A two-way link between the two sides.
pub(super) struct TestLink<'a> {
    context: &'a TestContext,
    /// The first connection sends, and the last receives. They may be the same.
    connections: Vec<TestConnection>,
}

impl TestLink<'_> {
    fn test_connection(&mut self, sends: bool) -> &mut TestConnection {
        let index = if sends { 0 } else { self.connections.len() - 1 };
        &mut self.connections[index]
    }

    /// Starts sending, or receiving, `traffic`.
    pub(super) fn begin(&mut self, traffic: TrafficSpec, sends: bool) {
        self.test_connection(sends).begin(traffic, sends);
    }

    /// The unreleased flow in one direction.
    pub(super) fn flow(&mut self, sends: bool) -> &mut MessageFlow {
        self.test_connection(sends).flows[usize::from(sends)].as_mut().expect("a flow is under way")
    }

    /// Progresses every flow, without releasing any. Returns true if a message completed.
    pub(super) fn try_step(&mut self) -> Result<bool, String> {
        self.connections
            .iter_mut()
            .try_fold(false, |moved, test_connection| Ok(test_connection.step()? | moved))
    }

    pub(super) fn step(&mut self) -> bool {
        self.try_step().unwrap_or_else(|why| fail(why))
    }

    /// Progresses every flow, and releases those that have finished.
    pub(super) fn poll(&mut self) -> PollResult {
        self.connections
            .iter_mut()
            .map(TestConnection::poll)
            .fold(PollResult::Done, PollResult::and)
    }

    /// Waits for every flow to finish.
    pub(super) fn finish(&mut self) {
        self.context.poll_until("no message completed", || self.poll());
    }

    /// Sends `traffic` from side 1 to side 0, and then back.
    pub(super) fn each_way(&mut self, traffic: &TrafficSpec) {
        for sender in [1, 0] {
            self.begin(traffic.clone(), self.context.side == sender);
            self.finish();
        }
    }

    /// The connection that sends, or that receives. Its timers wait while this is held.
    pub(super) fn connection(&mut self, sends: bool) -> MutexGuard<'_, ConnectionState> {
        self.test_connection(sends).connection.lock()
    }

    /// Drops the connections, and returns the flow that they were receiving.
    pub(super) fn close(mut self) -> Option<MessageFlow> {
        self.test_connection(false).flows[0].take()
    }
}
