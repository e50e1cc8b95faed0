//! Communicators that are made from another.
//!
//! Each rank works out a new communicator's number for itself, from the parent's number and from
//! how many it has made in the same way before. So only a split needs messages, to compare colors.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use oxccl_context::{CommArgs, InitialLinks, RankList};
use oxccl_engine::WORLD;
use oxccl_os::lock;

use crate::{Communicator, Error, Result};

/// How a communicator is made from its parent.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Duplicate(InitialLinks),
    Split { color: u32 },
    Subset { job_ranks: &'a [u32] },
    Shrink,
}

impl Origin<'_> {
    /// The number of the first child of `parent` that is made in this way. Later ones follow on,
    /// and the highest numbers serve other purposes.
    pub(crate) fn series(self, parent: u64) -> u64 {
        let (kind, detail): (u8, &[u32]) = match &self {
            Self::Duplicate(InitialLinks::Shared) => (0, &[]),
            Self::Duplicate(InitialLinks::Private) => (1, &[]),
            Self::Split { color } => (2, std::slice::from_ref(color)),
            Self::Subset { job_ranks } => (3, job_ranks),
            Self::Shrink => (4, &[]),
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update(&parent.to_le_bytes()).update(&[kind]).update(bytemuck::cast_slice(detail));
        let hash: u64 = bytemuck::pod_read_unaligned(&hasher.finalize().as_bytes()[..8]);
        WORLD + 1 + hash % (u64::MAX - (1 << 48))
    }
}

/// Counts a communicator's children. It is locked while one is made, since the channels of a series
/// must be reserved in order.
#[derive(Default)]
pub(crate) struct Children(Mutex<Counts>);

/// Adds one to a counter, and returns what it was.
fn take_next(counter: &mut u64) -> u64 {
    *counter += 1;
    *counter - 1
}

#[derive(Default)]
struct Counts {
    /// Splits are counted together, since a rank's color may differ from one to the next.
    splits: u64,
    /// The other children, by their series.
    by_series: HashMap<u64, u64>,
}

impl Communicator {
    /// Makes a communicator for each `color` that some rank gives, with its ranks in order of
    /// `key`, and then of their rank here. A rank that gives none gets none. This is a collective.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        #[repr(C)]
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        struct Wish {
            color: i64,
            key: i64,
        }
        let mine = Wish { color: color.map_or(-1, i64::from), key };
        let mut wishes = vec![mine; self.size()];
        self.all_gather_in_place(&mut wishes)?;
        let mut counts = lock(&self.shared.children.0);
        let number = take_next(&mut counts.splits);
        let Some(color) = color else { return Ok(None) };

        let mut chosen =
            Vec::from_iter((0..self.size()).filter(|&r| wishes[r].color == mine.color));
        chosen.sort_by_key(|&rank| wishes[rank].key);
        let job_ranks = chosen.iter().map(|&rank| self.shared.list.ranks[rank]).collect();
        let series = Origin::Split { color }.series(self.shared.id);
        let list = self.shared.member.list(job_ranks);
        Ok(Some(self.child((series, number), list, InitialLinks::Shared)))
    }

    /// Makes another communicator of the same ranks, whose calls and failures are its own.
    ///
    /// Every rank calls this, and each rank's first duplicate is the same communicator, as is each
    /// rank's second. It sends no message and waits for no peer. It fails only if this rank has
    /// already seen this communicator fail.
    pub fn duplicate(&self) -> Result<Self> {
        self.next_child(Origin::Duplicate(InitialLinks::Shared), self.shared.list.clone())
    }

    /// A duplicate that has private links to every peer from the start, for devices and for
    /// measuring links. An ordinary duplicate would be slower to some peers than to others.
    #[doc(hidden)]
    pub fn duplicate_with_private_links(&self) -> Result<Self> {
        self.next_child(Origin::Duplicate(InitialLinks::Private), self.shared.list.clone())
    }

    /// Makes a communicator of some of this one's `ranks`, in the order given.
    ///
    /// Only those ranks call this, each with the same list. Like [`Self::duplicate`] it sends no
    /// message, and repeating it with a list gives another communicator of those ranks.
    ///
    /// ```
    /// let ranks = oxccl::Config::new().threads(3)?;
    /// let pair = ranks[2].subset(&[2, 0])?;
    /// assert_eq!((pair.rank(), pair.size(), pair.job_rank(1)), (0, 2, 0));
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn subset(&self, ranks: &[usize]) -> Result<Self> {
        let invalid = |problem: String| Err(Error::invalid(format!("subset: {problem}")));
        let job_ranks = self.job_ranks("subset", ranks)?;
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return invalid(format!("rank {} is listed twice", pair[0]));
        }
        if !ranks.contains(&self.rank()) {
            let rank = self.rank();
            return invalid(format!("rank {rank} is not listed, and only listed ranks call this"));
        }
        let list = self.shared.member.list(job_ranks.clone());
        self.next_child(Origin::Subset { job_ranks: &job_ranks }, list)
    }

    /// What `ranks` of this communicator are in the job. The error names the `call` that was given
    /// them.
    pub(crate) fn job_ranks(&self, call: &str, ranks: &[usize]) -> Result<Arc<[u32]>> {
        let in_job = |&rank: &usize| {
            let missing = || format!("{call}: there is no rank {rank} among {}", self.size());
            self.shared.list.ranks.get(rank).copied().ok_or_else(|| Error::invalid(missing()))
        };
        ranks.iter().map(in_job).collect()
    }

    /// The next child of this `origin`.
    ///
    /// A failure that the program has not seen does not count. Peers may have made the child before
    /// this communicator failed, and how far this rank lags behind them must not decide the result.
    fn next_child(&self, origin: Origin<'_>, list: Arc<RankList>) -> Result<Self> {
        if let Some(failure) = self.shared.driver.lock().engine.known_failure() {
            return Err(Error::from_failure(failure));
        }
        let linking =
            if let Origin::Duplicate(linking) = origin { linking } else { InitialLinks::Shared };
        let series = origin.series(self.shared.id);
        let mut counts = lock(&self.shared.children.0);
        let number = take_next(counts.by_series.entry(series).or_default());
        Ok(self.child((series, number), list, linking))
    }

    fn child(
        &self,
        (series, number): (u64, u64),
        list: Arc<RankList>,
        linking: InitialLinks,
    ) -> Self {
        let member = &self.shared.member;
        let recipe = CommArgs {
            list,
            parent: Some(self.shared.id),
            timeout: self.timeout(),
            initial_links: linking,
        };
        Self::new(member.clone(), member.job.reserve_nth(series, number), recipe)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_series_of_many_colors_all_differ() {
        let series = (0..300_000).map(|color| Origin::Split { color }.series(WORLD));
        assert_eq!(HashSet::<u64>::from_iter(series).len(), 300_000);
    }
}
