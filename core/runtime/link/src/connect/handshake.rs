//! One attempt to make all the connections of a link.
//!
//! Each rank reports on the attempt until every one of its ends is made or has failed, and keeps
//! them all until it has the peer's last report. So no path fails because the peer gave up on
//! another, and both ranks learn which failed. Time counts in rounds of reports, which stand still
//! while either rank does: a rank that is stopped or starved costs no rail.

use std::time::{Duration, Instant};

use abi_stable::std_types::RString;
use oxccl_os::{Limit, check_descriptors, check_memory};
use serde::{Deserialize, Serialize};

use super::{
    Attempt, Line, Note,
    end::{Adapter, End},
    paths::{Course, PathSet, set_of},
    trouble::Trouble,
};
use crate::{
    Counts,
    net::{Tried, Way, Wires},
};

/// The shortest round.
const ROUND: Duration = Duration::from_millis(100);

/// How many rounds a path has to answer: if there are others, and it has worked or they do, and
/// otherwise.
const SHORT_PATIENCE: u32 = 20;
const LONG_PATIENCE: u32 = 100;

/// An end that fails while fewer descriptors are free has failed for want of them. Its failure may
/// have closed this many less one.
const DESCRIPTORS_NEEDED: usize = 3;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub(super) attempt: Attempt,
    /// Where the sender listens, if it does; none where it could not.
    addresses: Vec<Option<Vec<u8>>>,
    counts: Counts,
    /// Why the sender's last connections failed.
    pub(super) why: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Report {
    round: u32,
    /// The paths that have failed, and those of them that did so by not answering.
    failed: PathSet,
    silent: PathSet,
    /// Whether it is the last: the sender's ends of all the other paths are made.
    is_last: bool,
    /// The first failure.
    pub(super) why: Option<String>,
}

/// How an attempt ended.
pub(super) enum Outcome {
    /// With the peer's counts.
    Made(Wires, Counts),
    Failed {
        failed: PathSet,
        silent: PathSet,
    },
}

pub(super) struct Handshake {
    attempt: Attempt,
    course: Course,
    /// In the order of [`Wires`], each with its path.
    ends: Vec<(usize, End)>,
    /// From the peer's invitation.
    counts: Option<Counts>,
    own: Report,
    said: Report,
    heard: Report,
    next_round: Option<Instant>,
    /// The limit that this rank was at when one of its ends failed.
    pub(super) limit: Option<Limit>,
}

impl Handshake {
    /// Listens, and invites the peer.
    pub(super) fn begin(
        line: &Line<'_>,
        (attempt, course): (Attempt, Course),
        counts: Counts,
        trouble: &mut Trouble,
    ) -> Self {
        let (rank, why) = (line.setup.rank, trouble.take_untold());
        let (connects, listens) = match line.setup.parts.nets[course.net].properties.one_way {
            true => (true, true),
            false => (rank > line.peer, rank < line.peer),
        };
        let layout: Vec<usize> = Wires::layout(&course.paths).collect();
        let ends = layout.iter().filter(|_| connects).map(|&path| (path, End::Unaddressed));
        let (ends, (counts_heard, own, said, heard, next_round)) = (ends.collect(), <_>::default());
        let mut new = Self {
            attempt,
            course,
            ends,
            counts: counts_heard,
            own,
            said,
            heard,
            next_round,
            limit: None,
        };
        let mut addresses = Vec::new();
        for path in layout.into_iter().filter(|_| listens) {
            let (end, address) = new.tried(line, path, trouble, Adapter::listen).unzip();
            new.ends.push((path, end.unwrap_or(End::Failed)));
            addresses.push(address);
        }
        line.send(Note::Invitation(Invitation { attempt, addresses, counts, why }));
        new
    }

    /// Does `work` on a path's adapter, unless the path has failed, and fails the path with it.
    fn tried<'a, T>(
        &mut self,
        line: &Line<'a>,
        path: usize,
        trouble: &mut Trouble,
        work: impl FnOnce(Adapter<'a>) -> Tried<T>,
    ) -> Option<T> {
        if (self.own.failed | self.heard.failed) & set_of([path]) != 0 {
            return None;
        }
        let adapter = line.adapter(path);
        let failed = |reason: &RString| {
            let checked = check_descriptors(DESCRIPTORS_NEEDED).and_then(|()| check_memory(0));
            self.limit = self.limit.or(checked.err());
            let is_panic = adapter.net.first_panic().is_some();
            let all = self.course.paths.iter().copied();
            self.own.failed |= set_of(all.filter(|&other| is_panic || other == path));
            self.own.why.get_or_insert(trouble.note(reason));
        };
        adapter.net.first_panic().map_or_else(|| work(adapter), Err).inspect_err(failed).ok()
    }

    /// Connects to where the peer's invitation to this attempt says.
    pub(super) fn accept(
        &mut self,
        line: &Line<'_>,
        invitation: Invitation,
        trouble: &mut Trouble,
    ) {
        if self.counts.replace(invitation.counts).is_some() {
            return;
        }
        for (index, address) in invitation.addresses.iter().enumerate() {
            if let (Some(&(path, End::Unaddressed)), Some(address)) =
                (self.ends.get(index), address)
            {
                let end = self.tried(line, path, trouble, |adapter| adapter.connect(address));
                self.ends[index].1 = end.unwrap_or(End::Failed);
            }
        }
    }

    pub(super) fn hear(&mut self, report: Report) {
        self.heard = report;
    }

    /// Moves the attempt along. A link that `has_worked` gives up sooner on paths that are silent.
    pub(super) fn advance(
        &mut self,
        line: &Line<'_>,
        has_worked: bool,
        trouble: &mut Trouble,
        now: Instant,
    ) -> Option<Outcome> {
        let counts = self.counts?;
        if !self.own.is_last {
            self.advance_ends(line, trouble);
            self.keep_time(line, has_worked, trouble, now);
            self.own.is_last = self.pending() == 0;
            if self.own != self.said {
                self.said.clone_from(&self.own);
                line.send(Note::Report(self.attempt, self.own.clone()));
            }
        }
        if !(self.own.is_last && self.heard.is_last) {
            return None;
        }
        let failed = (self.own.failed | self.heard.failed) & self.all();
        let made = |(_, end)| if let End::Made(rail) = end { Some(rail) } else { None };
        let rails: Vec<_> = std::mem::take(&mut self.ends).into_iter().map(made).collect();
        Some(match rails.into_iter().collect::<Option<Vec<_>>>().filter(|_| failed == 0) {
            Some(rails) => {
                Outcome::Made(Wires::new(rails.into_iter(), self.course.paths.len()), counts)
            }
            None => Outcome::Failed { failed, silent: self.own.silent | self.heard.silent },
        })
    }

    fn advance_ends(&mut self, line: &Line<'_>, trouble: &mut Trouble) {
        let (rank, each_way) = (line.setup.rank, Wires::layout(&self.course.paths).count());
        let (mut ends, attempt) = (std::mem::take(&mut self.ends), self.attempt);
        for (position, (path, end)) in ends.iter_mut().enumerate() {
            let proof = |way| {
                let (from, to) =
                    if way == Way::Out { (rank, line.peer) } else { (line.peer, rank) };
                let place = [from, to, line.lane as usize, position % each_way].map(|w| w as u64);
                line.setup.proof(&[&place[..], &attempt.words()].concat())
            };
            self.tried(line, *path, trouble, |adapter| end.advance(adapter, proof));
        }
        self.ends = ends;
    }

    fn all(&self) -> PathSet {
        set_of(self.course.paths.iter().copied())
    }

    /// The paths that have not failed, and have an end that is not made.
    fn pending(&self) -> PathSet {
        let unmade = self.ends.iter().filter(|end| !matches!(end.1, End::Made(_)));
        set_of(unmade.map(|end| end.0)) & !(self.own.failed | self.heard.failed)
    }

    /// Begins the next round when that is due, and in the end fails the paths that are pending.
    fn keep_time(
        &mut self,
        line: &Line<'_>,
        has_worked: bool,
        trouble: &mut Trouble,
        now: Instant,
    ) {
        let peer_keeps_up = self.heard.is_last || self.heard.round >= self.own.round;
        if now < *self.next_round.get_or_insert(now + ROUND) || !peer_keeps_up {
            return;
        }
        (self.own.round, self.next_round) = (self.own.round + 1, Some(now + ROUND));
        let pending = self.pending();
        let has_others = line.paths.course(self.attempt.lost | pending).is_some();
        let is_hasty = has_others && (has_worked || pending != self.all());
        let patience = if is_hasty { SHORT_PATIENCE } else { LONG_PATIENCE };
        if pending != 0 && self.own.round >= patience {
            (self.own.failed, self.own.silent) = (self.own.failed | pending, pending);
            let why = format!("no connection within {:?}", ROUND * patience);
            self.own.why.get_or_insert(trouble.note(&why));
        }
    }
}
