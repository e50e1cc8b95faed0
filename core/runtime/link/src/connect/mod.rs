//! Makes links on first use, and mends those over a network.
//!
//! Two ranks swap cards. If they are on one host, each then tries the other's memory and sends
//! its verdict, and they share memory only if both succeeded. Otherwise they dial, over the best
//! network that both have. A rank answers whether or not it wants the link itself.

mod dial;
mod end;
mod handshake;
mod local;
mod paths;
mod probe;
mod trouble;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use serde::{Deserialize, Serialize};

use self::{
    dial::{Attempt, Dial, Note},
    end::Adapter,
    local::{Local, Offer, Verdict},
    paths::{Offering, Paths},
};
use crate::{
    Courier, Doorbell, Fault, Lane, Link, Links, Mode, Parts, Route, Setup, WakeSource,
    mail::encode,
    net::NetLink,
    shm::{Segment, ShmLink},
};

/// What a rank has to offer a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    memory: Option<Offer>,
    nets: Vec<Offering>,
}

/// What two ranks say to each other to make and mend their links.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectLetter(Letter);

#[derive(Debug, Serialize, Deserialize)]
enum Letter {
    Card(Card),
    Verdict(Verdict),
    Link(Lane, Note),
}

/// Some links, and all that making them needs.
pub struct Context {
    /// This rank's place, and its plugins.
    pub setup: Setup,
    /// Reaches the other ranks.
    pub courier: Box<dyn Courier>,
    /// The links.
    pub links: Links,
    wrap: Wrap,
}

/// Encodes a connector's letter as one of its owner's, which the peer gives to [`Connector::read`].
type Wrap = fn(ConnectLetter) -> Vec<u8>;

impl Context {
    /// It has no links until some are wanted.
    pub fn new(setup: Setup, courier: Box<dyn Courier>, wrap: Wrap) -> Self {
        let links = Links::new(setup.id as u32, setup.hosts.len(), setup.parts.clone());
        Self { setup, courier, links, wrap }
    }

    /// Has links be made of `parts`. None may be wanted yet.
    pub fn replace_parts(&mut self, parts: Arc<Parts>) {
        assert!(self.links.routes.is_empty(), "a link was made of other parts");
        self.links.commons.parts = parts.clone();
        self.setup.parts = parts;
    }

    /// Sends one of the owner's letters.
    pub fn send(&self, to: usize, letter: &impl Serialize) {
        self.courier.send(to, encode(letter));
    }

    fn tell(&self, to: usize, letter: Letter) {
        self.courier.send(to, (self.wrap)(ConnectLetter(letter)));
    }
}

/// Where one link over networks leads, and by what paths.
struct Line<'a> {
    setup: &'a Setup,
    courier: &'a dyn Courier,
    peer: usize,
    lane: Lane,
    paths: &'a Paths,
    wrap: Wrap,
}

impl<'a> Line<'a> {
    fn send(&self, note: Note) {
        self.courier.send(self.peer, (self.wrap)(ConnectLetter(Letter::Link(self.lane, note))));
    }

    fn adapter(&self, path: usize) -> Adapter<'a> {
        let path = self.paths.get(path);
        Adapter { net: &self.setup.parts.nets[path.net], rail: path.rail }
    }
}

/// A link, as the log names it.
fn link_name(setup: &Setup, peer: usize, lane: Lane) -> String {
    format!("comm {:#x} {lane:?} link {} -> {peer}", setup.id, setup.rank)
}

enum Way {
    AwaitingCard,
    /// This rank has tried the peer's memory, and got its segment if that worked.
    AwaitingVerdict(Option<Arc<Segment>>),
    Memory(Arc<Segment>, Verdict),
    Network,
}

struct Peer {
    way: Way,
    offered_memory: bool,
    paths: Paths,
    dials: [Dial; 2],
}

impl Peer {
    /// Has the dial of the link with this index do `work`, if the link is over networks.
    fn dial(
        &mut self,
        context: &mut Context,
        index: usize,
        work: impl FnOnce(&mut Dial, &Line<'_>, dial::Ends<'_>) -> Result<(), Fault>,
    ) -> Result<bool, Fault> {
        let Route { link, peer, lane } = &mut context.links.routes[index];
        let Some(link) = link.as_net() else { return Ok(false) };
        let (setup, courier, paths) = (&context.setup, &*context.courier, &self.paths);
        let line = Line { setup, courier, peer: *peer, lane: *lane, paths, wrap: context.wrap };
        let dial = &mut self.dials[*lane as usize];
        work(dial, &line, (link, &mut context.links.commons))?;
        Ok(dial.is_dialling())
    }
}

/// Makes and mends the links of one [`Context`].
#[derive(Default)]
pub struct Connector {
    /// This rank's shared memory, made when a peer on its host first needs it.
    local: Option<Option<Local>>,
    peers: BTreeMap<usize, Peer>,
    /// Whether some dial needs polling.
    dialling: bool,
}

impl Connector {
    fn segment(&self) -> Option<&Arc<Segment>> {
        Some(&self.local.as_ref()?.as_ref()?.segment)
    }

    /// Whether some link is being made over a network, and so needs tending.
    pub fn is_dialling(&self) -> bool {
        self.dialling
    }

    /// Sets about the links that were wanted since the last time.
    pub fn start(&mut self, context: &mut Context) -> Result<(), (usize, Fault)> {
        while let Some(&Route { peer, .. }) = context.links.routes.get(context.links.announced) {
            context.links.announced += 1;
            if context.links.mode(peer) == Mode::Private {
                self.connect(context, peer).map_err(|fault| (peer, fault))?;
            }
        }
        Ok(())
    }

    /// Sets about every private link to `peer` that is wanted.
    pub fn connect(&mut self, context: &mut Context, peer: usize) -> Result<(), Fault> {
        if peer != context.setup.rank {
            return self.introduce(context, peer).and_then(|()| self.realise(context, peer));
        }
        for lane in Lane::ALL {
            let Some(index) = context.links.find(peer, lane) else { continue };
            let (link, commons) = context.links.get(index);
            if let link @ Link::Pending = link.private() {
                *link = Link::Shm(Box::new(ShmLink::to_self(commons, lane)?));
            }
        }
        Ok(())
    }

    /// Forgets `peer`, whose links have been dropped, so that new ones would start from the cards.
    pub fn forget(&mut self, peer: usize) {
        self.peers.remove(&peer);
    }

    /// Gives `found` what progress on the `links` would show on, and says whether that is all.
    pub fn wake_sources(&self, links: &mut Links, found: &mut dyn FnMut(WakeSource)) -> bool {
        self.segment().inspect(|&segment| found(WakeSource::Doorbell(Doorbell(segment.clone()))));
        let mut is_all = !self.dialling;
        let networks = links.routes.iter_mut().filter_map(|route| route.link.as_net());
        for descriptor in networks.flat_map(|link| link.descriptors()) {
            match descriptor {
                Some((descriptor, writes)) => found(WakeSource::Descriptor { descriptor, writes }),
                None => is_all = false,
            }
        }
        is_all
    }

    /// Wants a link in `lane` to each peer that shares memory with this rank. Such a peer makes its
    /// own end and sends, with no letter that would make this one.
    pub fn listen(&self, links: &mut Links, lane: Lane) {
        for (&peer, _) in self.peers.iter().filter(|peer| matches!(peer.1.way, Way::Memory(..))) {
            links.want(peer, lane);
        }
    }

    /// Sends this rank's card, unless the peer has it.
    fn introduce(&mut self, context: &Context, peer: usize) -> Result<(), Fault> {
        let setup = &context.setup;
        if self.peers.contains_key(&peer) {
            return Ok(());
        }
        let is_near = setup.hosts[peer] == setup.hosts[setup.rank];
        if is_near && self.local.is_none() {
            self.local = Some(Local::new(setup)?);
        }
        let memory = self.local.iter().flatten().find(|_| is_near).map(Local::offer);
        let offered_memory = memory.is_some();
        let nets = setup.parts.nets.iter().map(Offering::of).collect();
        context.tell(peer, Letter::Card(Card { memory, nets }));
        let (way, paths, dials) = (Way::AwaitingCard, Paths::default(), Default::default());
        self.peers.insert(peer, Peer { way, offered_memory, paths, dials });
        Ok(())
    }

    /// Makes, or starts dialling, each link to `peer` that is wanted, once the way is settled.
    fn realise(&mut self, context: &mut Context, peer: usize) -> Result<(), Fault> {
        let Some(state) = self.peers.get_mut(&peer) else { return Ok(()) };
        for lane in Lane::ALL {
            let Some(index) = context.links.find(peer, lane) else { continue };
            let (link, commons) = context.links.get(index);
            let link = link.private();
            match (&link, &state.way, &self.local) {
                (Link::Pending, Way::Memory(theirs, verdict), Some(Some(local))) => {
                    let made =
                        local.link((&context.setup, commons), peer, theirs.clone(), lane, verdict);
                    *link = Link::Shm(Box::new(made));
                    commons.moves += 1;
                }
                (Link::Pending, Way::Network, _) => {
                    *link = Link::Net(Box::new(NetLink::new(lane, commons.origin)?));
                    self.dialling |= state.dial(context, index, Dial::begin)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Acts on a letter about links.
    pub fn read(
        &mut self,
        context: &mut Context,
        from: usize,
        ConnectLetter(letter): ConnectLetter,
    ) -> Result<(), Fault> {
        let setup = &context.setup;
        self.introduce(context, from)?;
        let Some(state) = self.peers.get_mut(&from) else { return Ok(()) };
        match (letter, &mut state.way) {
            (Letter::Card(card), Way::AwaitingCard) => {
                let own: Vec<_> = setup.parts.nets.iter().map(Offering::of).collect();
                state.paths = Paths::between(&own, &card.nets, setup.rank < from);
                state.way = match card.memory.filter(|_| state.offered_memory) {
                    Some(offer) => {
                        let (segment, verdict) = offer.probe(setup, from)?;
                        context.tell(from, Letter::Verdict(verdict));
                        Way::AwaitingVerdict(segment.map(Arc::new))
                    }
                    None => Way::Network,
                };
            }
            (Letter::Verdict(verdict), Way::AwaitingVerdict(segment)) => {
                let segment = segment.take().filter(|_| verdict.attached);
                state.way = segment.map_or(Way::Network, |theirs| Way::Memory(theirs, verdict));
            }
            (Letter::Link(lane, note), Way::Network) => {
                let index = context.links.want(from, lane);
                self.realise(context, from)?;
                let Some(state) = self.peers.get_mut(&from) else { return Ok(()) };
                self.dialling |=
                    state.dial(context, index, |dial, line, ends| dial.read(line, ends, note))?;
            }
            _ => return Err(Fault::new("a letter came out of turn")),
        }
        self.realise(context, from)
    }

    /// Services the network links, moves every dial along, and redials links whose connections have
    /// failed. `has_gone` says which peers are not worth dialling.
    pub fn tend(
        &mut self,
        context: &mut Context,
        now: Instant,
        has_gone: impl Fn(usize) -> bool,
    ) -> Result<(), (usize, Fault)> {
        context.links.service()?;
        self.dialling = false;
        for index in 0..context.links.routes.len() {
            let peer = context.links.routes[index].peer;
            let Some(state) = self.peers.get_mut(&peer) else { continue };
            let tend = |dial: &mut Dial, line: &Line<'_>, ends: dial::Ends<'_>| {
                if !has_gone(peer) {
                    return dial.tend(line, ends, now);
                }
                ends.0.take_broken();
                dial.abandon();
                Ok(())
            };
            self.dialling |= state.dial(context, index, tend).map_err(|fault| (peer, fault))?;
        }
        Ok(())
    }

    /// Revokes what this rank has lent, and gives up every link that is being made.
    pub fn close(&mut self) {
        if let Some(segment) = self.segment() {
            segment.revoke();
            segment.wake();
        }
        *self = Self::default();
    }
}
