//! What has gone wrong on a link over networks, and telling the user of it.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Line,
    paths::{Course, PathSet, members},
};

/// The most bytes of a reason that are kept, or sent.
const LONGEST_REASON: usize = 1024;

/// How many different reasons are kept: the first ones, and the last.
const REASONS: usize = 4;

/// Why connections have failed since the link last carried a frame.
#[derive(Default)]
pub(super) struct Trouble {
    reasons: Vec<String>,
    /// Why this rank gave up its connections, until the peer is told.
    untold: Option<String>,
}

impl Trouble {
    /// Keeps a reason, and returns it as kept.
    pub(super) fn note(&mut self, reason: &str) -> String {
        let reason = &reason[..reason.floor_char_boundary(LONGEST_REASON)];
        if !self.reasons.iter().any(|known| known == reason) {
            self.reasons.truncate(REASONS - 1);
            self.reasons.push(reason.into());
        }
        reason.into()
    }

    /// Keeps the reason why this rank gives up its connections.
    pub(super) fn note_break(&mut self, reason: &str) {
        self.untold = Some(self.note(reason));
    }

    /// Keeps a reason that the peer gave.
    pub(super) fn note_peers(&mut self, line: &Line<'_>, reason: Option<&str>) {
        if let Some(reason) = reason.filter(|&new| self.reasons.iter().all(|known| known != new)) {
            self.note(&format!("rank {} says: {reason}", line.peer));
        }
    }

    pub(super) fn take_untold(&mut self) -> Option<String> {
        self.untold.take()
    }

    /// That the `lost` paths failed, and why.
    pub(super) fn describe(&self, line: &Line<'_>, lost: PathSet) -> String {
        format!("{} failed between them ({})", name(line, lost), self.reasons.join("; "))
    }

    /// Warns that a link carries on over `course` without the `lost` paths, unless this rank has
    /// warned of all their adapters before.
    pub(super) fn warn(&self, line: &Line<'_>, lost: PathSet, course: &Course) {
        let is_news = |&path: &usize| {
            let adapter = line.adapter(path);
            let bit = 1 << adapter.rail;
            adapter.net.warned.fetch_or(bit, Relaxed) & bit == 0
        };
        if members(lost).filter(is_news).count() > 0 {
            let [me, peer] = [line.setup.rank, line.peer].map(|rank| line.courier.name(rank));
            (line.setup.parts.warn)(&format!(
                "{me} and {peer} carry on over {}, since {}",
                name(line, super::paths::set_of(course.paths.iter().copied())),
                self.describe(line, lost)
            ));
        }
    }
}

/// This rank's ends of some paths, as in `network a on a0, a1 and network b on b0`.
fn name(line: &Line<'_>, paths: PathSet) -> String {
    let mut rails: Vec<usize> = members(paths & line.paths.all(|_| true)).collect();
    let place = |&path: &usize| (line.paths.get(path).net, line.paths.get(path).rail);
    rails.sort_by_key(place);
    rails.dedup_by_key(|path| place(path));
    let network = |paths: &[usize]| {
        let names: Vec<String> = paths.iter().map(|&path| line.adapter(path).name()).collect();
        format!("network {} on {}", line.adapter(paths[0]).net.name, names.join(", "))
    };
    let networks = rails.chunk_by(|a, b| place(a).0 == place(b).0).map(network);
    networks.collect::<Vec<_>>().join(" and ")
}
