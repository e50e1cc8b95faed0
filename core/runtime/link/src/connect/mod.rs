//! Makes links on first use, and reconnects those that run over a network.
//!
//! Two ranks first exchange a [`TransportInfo`]. If they are on one host, each then probes the
//! other's shared memory and sends its [`ProbeResult`], and they use shared memory only if both
//! succeeded. Otherwise they connect over the best network that both have. A rank answers these
//! messages whether or not it needs the link itself.

mod attempt;
mod change;
mod error_log;
mod handshake;
mod keys;
mod local;
mod paths;
mod pending;
mod reconnect;
mod stall_probe;
mod trial;
mod widening;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use oxccl_abi::NetPeer;
use serde::{Deserialize, Serialize};

use self::{
    attempt::Attempt,
    local::{LocalShm, ProbeResult, ShmHandles},
    paths::{ActivePaths, NetInfo, Paths},
    pending::Adapter,
    reconnect::{ConnectState, NetConnectMsg},
};
use crate::{
    CommInfo, Doorbell, Link, LinkClass, LinkEntry, LinkError, LinkMode, Links, OobChannel,
    Transports, WakeSource,
    control::encode,
    net::NetLink,
    shm::{Segment, ShmLink},
};

/// The transports that a rank has, as it tells a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TransportInfo {
    memory: Option<ShmHandles>,
    nets: Vec<NetInfo>,
}

/// A control message with which two ranks make or repair their links.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectMsg(ConnectMsgKind);

#[derive(Debug, Serialize, Deserialize)]
enum ConnectMsgKind {
    TransportInfo(TransportInfo),
    ProbeResult(ProbeResult),
    Link(LinkClass, NetConnectMsg),
}

/// A table of links, and everything that is needed to make more.
pub struct LinkContext {
    /// This rank's position in the communicator, and its transports.
    pub comm: CommInfo,
    /// Carries control messages to the other ranks.
    pub oob: Box<dyn OobChannel>,
    /// The links.
    pub links: Links,
    wrap: Wrap,
}

/// Encodes a [`ConnectMsg`] as one of the owner's messages. The peer's owner unwraps it and calls
/// [`Connector::on_message`].
type Wrap = fn(ConnectMsg) -> Vec<u8>;

impl LinkContext {
    /// A context with no links yet.
    pub fn new(comm: CommInfo, oob: Box<dyn OobChannel>, wrap: Wrap) -> Self {
        let links = Links::new(comm.id as u32, comm.hosts.len(), comm.transports.clone());
        Self { comm, oob, links, wrap }
    }

    /// Replaces the transports that links are made from. No link may have been added yet.
    pub fn replace_transports(&mut self, transports: Arc<Transports>) {
        assert!(self.links.entries.is_empty(), "a link was made from other transports");
        self.links.resources.transports = transports.clone();
        self.comm.transports = transports;
    }

    /// Sends one of the owner's control messages.
    pub fn send(&self, to: usize, message: &impl Serialize) {
        self.oob.send(to, encode(message));
    }

    fn send_connect_msg(&self, to: usize, message: ConnectMsgKind) {
        self.oob.send(to, (self.wrap)(ConnectMsg(message)));
    }
}

/// What the code that connects one network link needs to know: the peer, the class and the paths.
struct PeerCtx<'a> {
    comm: &'a CommInfo,
    oob: &'a dyn OobChannel,
    peer: usize,
    class: LinkClass,
    paths: &'a Paths,
    wrap: Wrap,
}

impl<'a> PeerCtx<'a> {
    fn send(&self, net_message: NetConnectMsg) {
        self.oob.send(
            self.peer,
            (self.wrap)(ConnectMsg(ConnectMsgKind::Link(self.class, net_message))),
        );
    }

    fn adapter(&self, path: usize) -> Adapter<'a> {
        let path = self.paths.get(path);
        Adapter { net: &self.comm.transports.nets[path.net], rail: path.rail }
    }

    /// What a network is told of the connections of `attempt`.
    fn net_peer(&self, attempt: Attempt) -> NetPeer {
        // The third word keeps this hash apart from every proof, whose third word is a class.
        let (rank, peer) = (self.comm.rank, self.peer);
        let link = [rank.min(peer), rank.max(peer), usize::MAX, self.class as usize];
        let hash =
            self.comm.proof(&[&link.map(|word| word as u64)[..], &attempt.to_words()].concat());
        let group = bytemuck::pod_read_unaligned(&hash.as_bytes()[..size_of::<u64>()]);
        NetPeer::new(self.oob.job_rank(peer), group, self.comm.transports.net_options.traffic_class)
    }

    /// Whether only an error, and no silence, ends connections on these paths.
    fn needs_patience(&self, active_paths: &ActivePaths) -> bool {
        self.comm.transports.nets[active_paths.net].net.needs_patience()
    }

    fn is_ip_between_hosts(&self, path: usize) -> bool {
        let CommInfo { hosts, rank, transports, .. } = self.comm;
        let may_leave_host =
            hosts[self.peer] != hosts[*rank] || transports.net_options.doubts_hosts;
        self.paths.get(path).is_ip && may_leave_host
    }

    /// Whether connections on `path` are encrypted. Both ranks give the same answer.
    fn encrypts(&self, path: usize) -> bool {
        self.comm.transports.net_options.encrypt.unwrap_or_else(|| self.is_ip_between_hosts(path))
    }
}

/// A link, as the log names it.
fn link_name(comm: &CommInfo, peer: usize, class: LinkClass) -> String {
    format!("comm {:#x} {class:?} link {} -> {peer}", comm.id, comm.rank)
}

/// How far two ranks have come in choosing their transport.
enum Transport {
    AwaitingInfo,
    /// This rank has probed the peer's memory, and has its segment if that worked.
    AwaitingProbeResult(Option<Arc<Segment>>),
    Shm(Arc<Segment>, ProbeResult),
    Network,
}

struct PeerConnect {
    transport: Transport,
    sent_shm_handles: bool,
    paths: Paths,
    connect_states: [ConnectState; 2],
}

impl PeerConnect {
    /// Runs `work` on the connection state of link `index`, if the link is over a network. Returns
    /// whether the link is still connecting.
    fn connect_state(
        &mut self,
        context: &mut LinkContext,
        index: usize,
        work: impl FnOnce(
            &mut ConnectState,
            &PeerCtx<'_>,
            reconnect::LinkAndResources<'_>,
        ) -> Result<(), LinkError>,
    ) -> Result<bool, LinkError> {
        let LinkEntry { link, peer, class, .. } = &mut context.links.entries[index];
        let Some(link) = link.as_net() else { return Ok(false) };
        let comm = &context.comm;
        let oob = &*context.oob;
        let paths = &self.paths;
        let ctx = PeerCtx { comm, oob, peer: *peer, class: *class, paths, wrap: context.wrap };
        let connect_state = &mut self.connect_states[*class as usize];
        let was_paused = link.is_paused();
        work(connect_state, &ctx, (link, &mut context.links.resources))?;
        // A send that was paused can go now, and nothing else would wake its thread.
        context.links.resources.progress_count += u64::from(was_paused && !link.is_paused());
        Ok(connect_state.is_connecting())
    }
}

/// Makes and repairs the links of one [`LinkContext`].
#[derive(Default)]
pub struct Connector {
    /// This rank's shared memory, made when a peer on its host first needs it. It is `None` until
    /// then, and `Some(None)` if shared memory is not available.
    local: Option<Option<LocalShm>>,
    /// Boxed, because a map's nodes are partly empty.
    peers: BTreeMap<usize, Box<PeerConnect>>,
    /// Whether some link is connecting, and so needs polling.
    connecting: bool,
    /// Whether some connection has timers, and so needs polling even while it is idle.
    has_timers: bool,
}

impl Connector {
    fn segment(&self) -> Option<&Arc<Segment>> {
        Some(&self.local.as_ref()?.as_ref()?.segment)
    }

    /// Whether some network link is connecting, and so needs [`Self::poll`].
    pub fn is_connecting(&self) -> bool {
        self.connecting
    }

    /// Whether some connection needs [`Self::poll`] by a deadline, which [`Self::wake_sources`]
    /// gives.
    pub fn has_timers(&self) -> bool {
        self.has_timers
    }

    /// Starts making the links that were added since the last call.
    pub fn start(&mut self, context: &mut LinkContext) -> Result<(), (usize, LinkError)> {
        while let Some(&LinkEntry { peer, .. }) =
            context.links.entries.get(context.links.connector_seen)
        {
            context.links.connector_seen += 1;
            if context.links.mode(peer) == LinkMode::Private {
                self.connect(context, peer).map_err(|error| (peer, error))?;
            }
        }
        Ok(())
    }

    /// Starts making every private link to `peer` that has been added.
    pub fn connect(&mut self, context: &mut LinkContext, peer: usize) -> Result<(), LinkError> {
        if peer != context.comm.rank {
            return self.send_info(context, peer).and_then(|()| self.open_links(context, peer));
        }
        for class in LinkClass::ALL {
            let Some(index) = context.links.find(peer, class) else { continue };
            let (link, resources) = context.links.get(index);
            if let link @ Link::Pending = link.private() {
                *link = Link::Shm(Box::new(ShmLink::to_self(resources, class)?));
            }
        }
        Ok(())
    }

    /// Forgets `peer`, whose links have been dropped, so that new links would start from the first
    /// message.
    pub fn forget(&mut self, peer: usize) {
        self.peers.remove(&peer);
    }

    /// Passes to `found` everything to sleep on for the `links`. Returns whether all progress would
    /// wake such a sleeper.
    pub fn wake_sources(&self, links: &mut Links, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.segment().inspect(|&segment| found(WakeSource::Doorbell(Doorbell(segment.clone()))));
        if self.has_timers {
            links.run_timers().inspect(|&time| found(WakeSource::Timer(time)));
        }
        let mut is_all = !self.connecting;
        let networks = links.entries.iter_mut().filter_map(|entry| entry.link.as_net());
        for descriptor in networks.flat_map(|link| link.descriptors()) {
            match descriptor {
                Some((descriptor, writes)) => found(WakeSource::Descriptor { descriptor, writes }),
                None => is_all = false,
            }
        }
        is_all
    }

    /// Adds a link of `class` to each peer that shares memory with this rank. Such a peer makes its
    /// own end and starts sending, without a control message that would add the link here.
    pub fn add_shm_links(&self, links: &mut Links, class: LinkClass) {
        for (&peer, _) in
            self.peers.iter().filter(|peer| matches!(peer.1.transport, Transport::Shm(..)))
        {
            links.get_or_add(peer, class);
        }
    }

    /// Sends this rank's [`TransportInfo`], unless the peer has it.
    fn send_info(&mut self, context: &LinkContext, peer: usize) -> Result<(), LinkError> {
        let comm = &context.comm;
        if self.peers.contains_key(&peer) {
            return Ok(());
        }
        let is_local = comm.hosts[peer] == comm.hosts[comm.rank];
        if is_local && self.local.is_none() {
            self.local = Some(LocalShm::new(comm)?);
        }
        let memory = self.local.iter().flatten().find(|_| is_local).map(LocalShm::handles);
        let sent_shm_handles = memory.is_some();
        let nets = comm.transports.nets.iter().map(NetInfo::of).collect();
        context
            .send_connect_msg(peer, ConnectMsgKind::TransportInfo(TransportInfo { memory, nets }));
        let transport = Transport::AwaitingInfo;
        let paths = Paths::default();
        let connect_states = Default::default();
        let state = PeerConnect { transport, sent_shm_handles, paths, connect_states };
        self.peers.insert(peer, Box::new(state));
        Ok(())
    }

    /// Makes, or starts connecting, each pending link to `peer`, once the transport is chosen.
    fn open_links(&mut self, context: &mut LinkContext, peer: usize) -> Result<(), LinkError> {
        let Some(state) = self.peers.get_mut(&peer) else { return Ok(()) };
        for class in LinkClass::ALL {
            let Some(index) = context.links.find(peer, class) else { continue };
            let (link, resources) = context.links.get(index);
            let link = link.private();
            match (&link, &state.transport, &self.local) {
                (Link::Pending, Transport::Shm(theirs, probe_result), Some(Some(local))) => {
                    let made = local.link(
                        (&context.comm, resources),
                        peer,
                        theirs.clone(),
                        class,
                        probe_result,
                    );
                    *link = Link::Shm(Box::new(made));
                    resources.progress_count += 1;
                }
                (Link::Pending, Transport::Network, _) => {
                    *link = Link::Net(Box::new(NetLink::new(class, resources)?));
                    self.connecting |= state.connect_state(context, index, ConnectState::begin)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Handles a peer's control message about links.
    pub fn on_message(
        &mut self,
        context: &mut LinkContext,
        from: usize,
        ConnectMsg(message): ConnectMsg,
    ) -> Result<(), LinkError> {
        let comm = &context.comm;
        self.send_info(context, from)?;
        let Some(state) = self.peers.get_mut(&from) else { return Ok(()) };
        match (message, &mut state.transport) {
            (ConnectMsgKind::TransportInfo(info), Transport::AwaitingInfo) => {
                let own: Vec<_> = comm.transports.nets.iter().map(NetInfo::of).collect();
                state.paths = Paths::between(&own, &info.nets, comm.rank < from);
                state.transport = match info.memory.filter(|_| state.sent_shm_handles) {
                    Some(handles) => {
                        let (segment, probe_result) = handles.probe(comm, from)?;
                        context.send_connect_msg(from, ConnectMsgKind::ProbeResult(probe_result));
                        Transport::AwaitingProbeResult(segment.map(Arc::new))
                    }
                    None => Transport::Network,
                };
            }
            (
                ConnectMsgKind::ProbeResult(probe_result),
                Transport::AwaitingProbeResult(segment),
            ) => {
                let segment = segment.take().filter(|_| probe_result.attached);
                state.transport = segment
                    .map_or(Transport::Network, |theirs| Transport::Shm(theirs, probe_result));
            }
            (ConnectMsgKind::Link(class, net_message), Transport::Network) => {
                let index = context.links.get_or_add(from, class);
                self.open_links(context, from)?;
                let Some(state) = self.peers.get_mut(&from) else { return Ok(()) };
                self.connecting |=
                    state.connect_state(context, index, |connect_state, ctx, ends| {
                        connect_state.on_message(ctx, ends, net_message)
                    })?;
            }
            _ => {
                let name = context.oob.name(from);
                return Err(LinkError::new(format!(
                    "an unexpected control message came from {name} while connecting. Check that \
                     both ranks run the same build of oxccl"
                )));
            }
        }
        self.open_links(context, from)
    }

    /// Services the network links, advances every attempt to connect, and reconnects links that
    /// have failed. `is_gone` says which peers are not worth connecting to.
    pub fn poll(
        &mut self,
        context: &mut LinkContext,
        now: Instant,
        is_gone: impl Fn(usize) -> bool,
    ) -> Result<(), (usize, LinkError)> {
        context.links.service()?;
        self.connecting = false;
        for index in 0..context.links.entries.len() {
            let peer = context.links.entries[index].peer;
            let Some(state) = self.peers.get_mut(&peer) else { continue };
            let poll_one = |connect_state: &mut ConnectState,
                            ctx: &PeerCtx<'_>,
                            ends: reconnect::LinkAndResources<'_>| {
                match is_gone(peer) {
                    true => connect_state.abandon(ctx, ends),
                    false => connect_state.poll(ctx, ends, now),
                }
            };
            self.connecting |=
                state.connect_state(context, index, poll_one).map_err(|error| (peer, error))?;
        }
        self.has_timers = context.links.run_timers().is_some();
        Ok(())
    }

    /// Tells peers that this rank's zero-copy buffers are no longer valid, and drops every attempt
    /// to connect.
    pub fn close(&mut self) {
        if let Some(segment) = self.segment() {
            segment.invalidate_buffers();
            segment.wake();
        }
        *self = Self::default();
    }
}
