//! Keeps one link over networks connected: when to dial again, and which paths to give up.
//!
//! Either rank may start an attempt by sending an invitation. A rank that is invited to another
//! attempt than its own moves to the later number and gives up the paths that either has, so the
//! two always meet.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{
    Line,
    handshake::{Handshake, Invitation, Outcome, Report},
    link_name,
    paths::{Course, PathSet, members, set_of},
    probe::Probe,
    trouble::Trouble,
};
use crate::{
    Commons, Counts, Fault,
    net::{NetLink, Wires},
};

/// How many attempts in a row may fail on a path, if there are others, and if not. Silence counts
/// as three, except on the last paths of a link that has worked.
const STRIKES: u32 = 3;
const STRIKES_ON_THE_LAST_PATH: u32 = 9;

/// How many times in a row a network's connections may be made and then keep a frame back.
const FRUITLESS: u32 = 8;

/// The pause before dialling again, which doubles with each setback in a row, this many times.
const PAUSE: Duration = Duration::from_millis(2);
const DOUBLINGS: u32 = 7;

/// Which try at a link this is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    number: u64,
    /// The paths that are given up.
    pub(super) lost: PathSet,
}

impl Attempt {
    pub(super) fn words(self) -> [u64; 3] {
        [self.number, self.lost as u64, (self.lost >> 64) as u64]
    }
}

/// What the two ends of a link say to each other.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Invitation(Invitation),
    Report(Attempt, Report),
    /// Asks for `Counts`.
    Probe,
    Counts(Counts),
}

#[derive(Default)]
enum State {
    /// Waiting to dial, without these paths too, and since when.
    Down(PathSet, Option<Instant>),
    Dialling(Box<Handshake>),
    Up,
    /// Not yet opened, or the peer has gone.
    #[default]
    Idle,
}

/// A link, with what it shares with the engine's others.
pub(super) type Ends<'a> = (&'a mut NetLink, &'a mut Commons);

#[derive(Default)]
pub(super) struct Dial {
    attempt: Attempt,
    state: State,
    /// The paths that were lost when the link was last up, if it has been.
    lost_when_up: Option<PathSet>,
    strikes: BTreeMap<usize, u32>,
    fruitless: u32,
    /// The link's progress when its connections last failed, and how many have in a row since.
    progress: u64,
    setbacks: u32,
    probe: Probe,
    trouble: Trouble,
}

impl Dial {
    /// Drops what the link has, and invites the peer to the present attempt.
    pub(super) fn begin(
        &mut self,
        line: &Line<'_>,
        (link, commons): Ends<'_>,
    ) -> Result<(), Fault> {
        link.disconnect(commons);
        self.state = State::Idle;
        while let net = self.course(line)?.net
            && let Some(panic) = line.setup.parts.nets[net].first_panic()
        {
            self.trouble.note_break(&panic);
            self.attempt.lost |= line.paths.all(|path| path.net == net);
        }
        let attempt = (self.attempt, self.course(line)?);
        let handshake = Handshake::begin(line, attempt, link.counts(), &mut self.trouble);
        self.state = State::Dialling(Box::new(handshake));
        Ok(())
    }

    fn course(&self, line: &Line<'_>) -> Result<Course, Fault> {
        line.paths.course(self.attempt.lost).ok_or_else(|| match line.paths.course(0) {
            Some(_) => Fault::new(self.trouble.describe(line, self.attempt.lost)),
            None => Fault::new("they share no memory and have no network in common"),
        })
    }

    /// Acts on what the peer's end says.
    pub(super) fn read(
        &mut self,
        line: &Line<'_>,
        ends: Ends<'_>,
        note: Note,
    ) -> Result<(), Fault> {
        let (link, commons) = ends;
        match (note, &mut self.state) {
            (Note::Invitation(invitation), state) => {
                let theirs = invitation.attempt;
                let number = self.attempt.number.max(theirs.number);
                let mut met = Attempt { number, lost: self.attempt.lost | theirs.lost };
                let is_new = met != self.attempt;
                if is_new {
                    met.lost |= if let State::Down(doomed, _) = state { *doomed } else { 0 };
                    let why = link.take_broken();
                    self.fall(line, (link, commons), why.as_deref(), 0)?;
                }
                self.trouble.note_peers(line, invitation.why.as_deref());
                if is_new {
                    self.attempt = met;
                    self.begin(line, (link, commons))?;
                }
                if let State::Dialling(handshake) = &mut self.state
                    && theirs == self.attempt
                {
                    handshake.accept(line, invitation, &mut self.trouble);
                }
            }
            (Note::Report(attempt, report), State::Dialling(handshake))
                if attempt == self.attempt =>
            {
                self.trouble.note_peers(line, report.why.as_deref());
                handshake.hear(report);
            }
            (Note::Probe, _) => {
                commons.unsettled = true;
                line.send(Note::Counts(link.counts()));
            }
            (Note::Counts(counts), State::Up) => {
                let course = self.course(line)?;
                let is_last = line.paths.course(self.attempt.lost | 1 << course.paths[0]).is_none();
                if let Some(rail) = self.probe.hear(link, counts, is_last) {
                    // A rail that answers a dial and then carries nothing would be dialled for ever.
                    let is_hopeless = self.fruitless > 0 && self.progress == link.progress();
                    let doomed = if is_hopeless && !is_last { 1 << course.paths[rail] } else { 0 };
                    self.fall(line, (link, commons), Some("what was sent did not arrive"), doomed)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives up the connections, for a reason of this rank's or else the peer's.
    fn fall(
        &mut self,
        line: &Line<'_>,
        (link, commons): Ends<'_>,
        why: Option<&str>,
        doomed: PathSet,
    ) -> Result<(), Fault> {
        link.disconnect(commons);
        if mem::replace(&mut self.progress, link.progress()) != link.progress() {
            (self.trouble, self.setbacks) = Default::default();
        }
        if let Some(why) = why {
            oxccl_log::info!(INIT | NET, line.setup.rank, "redialling rank {}: {why}", line.peer);

            self.trouble.note_break(why);
        }
        self.state = State::Down(doomed, None);
        Ok(())
    }

    /// Lets go of an attempt that the peer will never answer.
    pub(super) fn abandon(&mut self) {
        if self.is_dialling() {
            self.state = State::Idle;
        }
    }

    pub(super) fn is_dialling(&self) -> bool {
        matches!(self.state, State::Down(..) | State::Dialling(_))
    }

    /// Moves an attempt along, or starts one if the link needs it.
    pub(super) fn tend(
        &mut self,
        line: &Line<'_>,
        ends: Ends<'_>,
        now: Instant,
    ) -> Result<(), Fault> {
        let (link, commons) = ends;
        if let Some(why) = link.take_broken() {
            self.fall(line, (link, commons), Some(&why), 0)?;
        }
        match &mut self.state {
            State::Down(doomed, since) => {
                let pause = PAUSE * ((1 << self.setbacks.min(DOUBLINGS)) - 1);
                if now >= *since.get_or_insert(now) + pause {
                    let number = self.attempt.number.saturating_add(1);
                    self.attempt = Attempt { number, lost: self.attempt.lost | *doomed };
                    self.setbacks += 1;
                    self.begin(line, (link, commons))?;
                }
            }
            State::Dialling(handshake) => {
                let has_worked = self.lost_when_up.is_some();
                let outcome = handshake.advance(line, has_worked, &mut self.trouble, now);
                // Neither another attempt nor another path would get round a limit.
                if let Some(limit) = handshake.limit {
                    let peer = line.courier.name(line.peer);
                    return Err(Fault::exhausted(format!("open a connection to {peer}"), limit));
                }
                match outcome {
                    Some(Outcome::Made(wires, peer)) => {
                        self.rise(line, (link, commons), wires, peer)?
                    }
                    Some(Outcome::Failed { failed, silent }) => self.strike(line, failed, silent),
                    None => {}
                }
            }
            State::Up if self.probe.is_due(link, now) => line.send(Note::Probe),
            State::Up | State::Idle => {}
        }
        Ok(())
    }

    /// Counts a failed attempt against the paths that failed it.
    fn strike(&mut self, line: &Line<'_>, failed: PathSet, silent: PathSet) {
        let is_last = line.paths.course(self.attempt.lost | failed).is_none();
        let limit = if is_last { STRIKES_ON_THE_LAST_PATH } else { STRIKES };
        let weighty = if is_last && self.lost_when_up.is_some() { 0 } else { silent };
        self.strikes.retain(|&path, _| failed & 1 << path != 0);
        let is_out = |&path: &usize| {
            let strikes = self.strikes.entry(path).or_default();
            *strikes += if weighty & 1 << path != 0 { STRIKES } else { 1 };
            *strikes >= limit
        };
        self.state = State::Down(set_of(members(failed).filter(is_out)), None);
    }

    /// Has the link carry on over new connections.
    fn rise(
        &mut self,
        line: &Line<'_>,
        (link, commons): Ends<'_>,
        wires: Wires,
        peer: Counts,
    ) -> Result<(), Fault> {
        let (course, lost) = (self.course(line)?, self.attempt.lost);
        let (name, rank) = (&line.setup.parts.nets[course.net].name, line.setup.rank);
        let was_fruitless = link.resume(commons, name, wires, peer);
        let newly_lost = lost & !self.lost_when_up.replace(lost).unwrap_or(0);
        self.fruitless = if was_fruitless && newly_lost == 0 { self.fruitless + 1 } else { 0 };
        self.state = State::Up;
        self.strikes.clear();
        self.probe.reset();
        let link_name = link_name(line.setup, line.peer, line.lane);
        oxccl_log::info!(INIT | NET, rank, "{link_name} via NET/{name}");
        self.trouble.warn(line, newly_lost & line.paths.all(|_| true), &course);
        if self.fruitless == FRUITLESS {
            let doomed = line.paths.all(|path| path.net == course.net);
            self.fall(line, (link, commons), Some("it keeps failing on the same frame"), doomed)?;
        }
        Ok(())
    }
}
