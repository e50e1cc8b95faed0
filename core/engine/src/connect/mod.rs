//! Makes links on first use, and mends those over a network.
//!
//! Two ranks swap cards. If they are on one host, each then tries the other's memory and sends
//! its verdict, and they share memory only if both succeeded. Otherwise they dial, over the best
//! network that both have. A rank answers whether or not it wants the link itself.

mod course;
mod dial;
mod local;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

pub(crate) use dial::{Attempt, Invitation};
use serde::{Deserialize, Serialize};

pub(crate) use self::local::Verdict;
use self::{
    course::{Course, Offering},
    dial::Dial,
    local::{Local, Offer},
};
use crate::{
    Courier, Setup,
    link::{Fault, Lane, Link, Links, Segment, ShmLink},
    mail::{Letter, encode},
};

/// What a rank has to offer a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    memory: Option<Offer>,
    nets: Vec<Offering>,
}

/// What making a link needs from the engine.
pub(crate) struct Context<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) courier: &'a dyn Courier,
    pub(crate) links: &'a mut Links,
}

impl Context<'_> {
    fn send(&self, to: usize, letter: &Letter) {
        self.courier.send(to, encode(letter));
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
    /// The ways across networks that both ranks have, best first.
    courses: Vec<Course>,
    dials: [Dial; 2],
}

#[derive(Default)]
pub(crate) struct Connector {
    /// This rank's shared memory, made when a peer on its host first needs it.
    local: Option<Option<Local>>,
    peers: BTreeMap<usize, Peer>,
    /// Whether some dial needs polling.
    dialling: bool,
}

impl Connector {
    pub(crate) fn segment(&self) -> Option<&Arc<Segment>> {
        Some(&self.local.as_ref()?.as_ref()?.segment)
    }

    pub(crate) fn is_dialling(&self) -> bool {
        self.dialling
    }

    /// Sets about the links that were wanted since the last time.
    pub(crate) fn start(&mut self, context: &mut Context<'_>) -> Result<(), (usize, Fault)> {
        while let Some(route) = context.links.routes.get_mut(context.links.announced) {
            let (peer, lane) = (route.peer, route.lane);
            context.links.announced += 1;
            if peer == context.setup.rank {
                route.link = Link::Shm(Box::new(ShmLink::to_self(lane)));
            } else {
                self.introduce(context, peer);
                self.realise(context, peer).map_err(|fault| (peer, fault))?;
            }
        }
        Ok(())
    }

    /// Sends this rank's card, unless the peer has it.
    fn introduce(&mut self, context: &Context<'_>, peer: usize) {
        let setup = context.setup;
        if self.peers.contains_key(&peer) {
            return;
        }
        let is_near = setup.hosts[peer] == setup.hosts[setup.rank];
        let local = is_near.then(|| self.local.get_or_insert_with(|| Local::new(setup)).as_ref());
        let memory = local.flatten().map(Local::offer);
        let offered_memory = memory.is_some();
        let nets = setup.parts.nets.iter().map(Offering::of).collect();
        context.send(peer, &Letter::Card(Card { memory, nets }));
        let (way, courses, dials) = (Way::AwaitingCard, Vec::new(), Default::default());
        self.peers.insert(peer, Peer { way, offered_memory, courses, dials });
    }

    /// Makes, or starts dialling, each link to `peer` that is wanted, once the way is settled.
    fn realise(&mut self, context: &mut Context<'_>, peer: usize) -> Result<(), Fault> {
        let Some(state) = self.peers.get_mut(&peer) else { return Ok(()) };
        for lane in Lane::ALL {
            let Some(index) = context.links.find(peer, lane) else { continue };
            let link = &mut context.links.routes[index].link;
            match (&link, &state.way, &self.local) {
                (Link::Pending, Way::Memory(theirs, verdict), Some(Some(local))) => {
                    let made = local.link(context.setup, peer, theirs.clone(), lane, verdict);
                    *link = Link::Shm(Box::new(made));
                    context.links.commons.moves += 1;
                }
                (Link::Pending, Way::Network, _) => {
                    state.dials[lane as usize].open(context, index, &state.courses)?;
                    self.dialling = true;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Acts on a letter about links.
    pub(crate) fn read(
        &mut self,
        context: &mut Context<'_>,
        from: usize,
        letter: Letter,
    ) -> Result<(), Fault> {
        let setup = context.setup;
        self.introduce(context, from);
        let Some(state) = self.peers.get_mut(&from) else { return Ok(()) };
        match (letter, &mut state.way) {
            (Letter::Card(card), Way::AwaitingCard) => {
                let own: Vec<_> = setup.parts.nets.iter().map(Offering::of).collect();
                state.courses = course::courses(&own, &card.nets, setup.rank < from);
                state.way = match card.memory.filter(|_| state.offered_memory) {
                    Some(offer) => {
                        let (segment, verdict) = offer.probe(setup, from);
                        context.send(from, &Letter::Verdict(verdict));
                        Way::AwaitingVerdict(segment.map(Arc::new))
                    }
                    None => Way::Network,
                };
            }
            (Letter::Verdict(verdict), Way::AwaitingVerdict(segment)) => {
                let segment = segment.take().filter(|_| verdict.attached);
                state.way = segment.map_or(Way::Network, |theirs| Way::Memory(theirs, verdict));
            }
            (Letter::Invitation(lane, invitation), Way::Network) => {
                let index = context.links.want(from, lane);
                let dial = &mut state.dials[lane as usize];
                dial.open(context, index, &state.courses)?;
                dial.accept_invitation(context, index, &state.courses, invitation)?;
                self.dialling = true;
            }
            (Letter::Ready(lane, attempt), Way::Network) => {
                state.dials[lane as usize].peer_is_ready(attempt);
            }
            _ => return Err(Fault::new("a letter came out of turn")),
        }
        self.realise(context, from)
    }

    /// Moves every dial along, and redials links whose connections have failed. `has_gone` says
    /// which peers are not worth dialling.
    pub(crate) fn tend(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        has_gone: impl Fn(usize) -> bool,
    ) -> Result<(), (usize, Fault)> {
        self.dialling = false;
        for index in 0..context.links.routes.len() {
            let route = &mut context.links.routes[index];
            let (peer, lane) = (route.peer, route.lane);
            let Some((link, state)) = route.link.as_net().zip(self.peers.get_mut(&peer)) else {
                continue;
            };
            let (broken, dial) = (link.take_broken(), &mut state.dials[lane as usize]);
            if !has_gone(peer) {
                let result = dial.tend(context, index, &state.courses, broken, now);
                self.dialling |= result.map_err(|fault| (peer, fault))?;
            }
        }
        Ok(())
    }

    /// Revokes what this rank has lent, and gives up every link that is being made.
    pub(crate) fn close(&mut self) {
        if let Some(segment) = self.segment() {
            segment.revoke();
        }
        *self = Self::default();
    }
}
