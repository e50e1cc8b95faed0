//! Creates communicators from a parent: split, duplicate and subset.
//!
//! Each rank computes a new communicator's id by itself, from the parent's id and the number of
//! children that it has already created in the same way. Only a split needs messages, to compare
//! colors.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use oxccl_context::{InitialLinks, RankList};
use oxccl_engine::WORLD;
use oxccl_os::lock;
use oxccl_select::with_fallback_warnings;

use crate::{Communicator, Error, Result};

/// How a communicator is created from its parent.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Duplicate(InitialLinks),
    Split { color: u32 },
    Subset { job_ranks: &'a [u32] },
    Keyed { job_ranks: &'a [u32], key: [u64; 2] },
    Shrink,
}

impl Origin<'_> {
    /// The id of the first child of `parent` that is created in this way. Later children take the
    /// following ids, and together they are a *series*. The highest ids are reserved for other
    /// uses.
    pub(crate) fn series(self, parent: u64) -> u64 {
        let (kind, detail): (u8, &[u32]) = match &self {
            Self::Duplicate(InitialLinks::Shared) => (0, &[]),
            Self::Duplicate(InitialLinks::Private) => (1, &[]),
            Self::Split { color } => (2, std::slice::from_ref(color)),
            Self::Subset { job_ranks } => (3, job_ranks),
            Self::Shrink => (4, &[]),
            Self::Keyed { job_ranks, .. } => (5, job_ranks),
        };
        let mut hasher = blake3::Hasher::new();
        hasher.update(&parent.to_le_bytes()).update(&[kind]).update(bytemuck::cast_slice(detail));
        if let Self::Keyed { key, .. } = &self {
            hasher.update(bytemuck::bytes_of(key));
        }
        let hash: u64 = bytemuck::pod_read_unaligned(&hasher.finalize().as_bytes()[..8]);
        WORLD + 1 + hash % (u64::MAX - (1 << 48))
    }
}

/// Counts a communicator's children. The lock is held while a child is created, because the control
/// channels that follow one base id must be reserved in order.
#[derive(Default)]
pub(crate) struct ChildCounters(Mutex<ChildCounts>);

/// Increments a counter, and returns its old value.
fn take_next(counter: &mut u64) -> u64 {
    *counter += 1;
    *counter - 1
}

#[derive(Default)]
struct ChildCounts {
    /// All splits share a counter, since a rank's color may differ from one split to the next.
    splits: u64,
    /// The counters for the other children.
    by_series: HashMap<u64, u64>,
}

impl Communicator {
    /// Creates one communicator for each `color` that some rank passes. Its ranks are ordered by
    /// `key`, and then by their rank in this communicator. A rank that passes `None` gets `None`.
    /// This is a collective call.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        #[repr(C)]
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        struct SplitKey {
            color: i64,
            key: i64,
        }
        let mine = SplitKey { color: color.map_or(-1, i64::from), key };
        let mut split_keys = vec![mine; self.size()];
        with_fallback_warnings(false, || self.all_gather_in_place(&mut split_keys))?;
        let mut counts = lock(&self.shared.children.0);
        let number = take_next(&mut counts.splits);
        let Some(color) = color else { return Ok(None) };

        let mut chosen =
            Vec::from_iter((0..self.size()).filter(|&r| split_keys[r].color == mine.color));
        chosen.sort_by_key(|&rank| split_keys[rank].key);
        let job_ranks = chosen.iter().map(|&rank| self.shared.list.ranks[rank]).collect();
        let series = Origin::Split { color }.series(self.shared.id);
        let list = self.shared.context.list(job_ranks);
        Ok(Some(self.child((series, number), list, InitialLinks::Shared)))
    }

    /// Creates another communicator with the same ranks. Its calls and failures are independent of
    /// this communicator's.
    ///
    /// Every rank must call this. The ranks' first duplicates form one communicator, their second
    /// duplicates another, and so on. The call sends no message and waits for no peer. It fails
    /// only if this rank has already seen this communicator fail.
    pub fn duplicate(&self) -> Result<Self> {
        self.next_child(Origin::Duplicate(InitialLinks::Shared), self.shared.list.clone())
    }

    /// A duplicate that has private links to every peer from the start, for devices and for
    /// measuring links. An ordinary duplicate would be slower to some peers than to others.
    #[doc(hidden)]
    pub fn duplicate_with_private_links(&self) -> Result<Self> {
        self.next_child(Origin::Duplicate(InitialLinks::Private), self.shared.list.clone())
    }

    /// Creates a communicator of some `ranks` of this communicator, in the order given.
    ///
    /// Only the listed ranks call this, each with the same list. Like [`Self::duplicate`], it sends
    /// no message. Calling it again with the same list creates another communicator.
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
        let list = self.shared.context.list(job_ranks.clone());
        self.next_child(Origin::Subset { job_ranks: &job_ranks }, list)
    }

    /// A [subset](Self::subset) that is matched by `key` and not by order, so its ranks may create
    /// it at any time. `ranks` must be valid, and a key must be used only once for each list.
    #[doc(hidden)]
    pub fn keyed_subset(&self, ranks: &[usize], key: [u64; 2]) -> Result<Self> {
        let job_ranks = self.job_ranks("subset", ranks)?;
        let series = Origin::Keyed { job_ranks: &job_ranks, key }.series(self.shared.id);
        Ok(self.child((series, 0), self.shared.context.list(job_ranks), InitialLinks::Shared))
    }

    /// Translates `ranks` of this communicator to job ranks. An error names the method `call`.
    pub(crate) fn job_ranks(&self, call: &str, ranks: &[usize]) -> Result<Arc<[u32]>> {
        let in_job = |&rank: &usize| {
            let missing = || format!("{call}: there is no rank {rank} among {}", self.size());
            self.shared.list.ranks.get(rank).copied().ok_or_else(|| Error::invalid(missing()))
        };
        ranks.iter().map(in_job).collect()
    }

    /// Creates the next child with this `origin`.
    ///
    /// Only a failure that the program has seen stops it. Peers may have created the child before
    /// this communicator failed, and the result must not depend on how far this rank lags behind
    /// them.
    fn next_child(&self, origin: Origin<'_>, list: Arc<RankList>) -> Result<Self> {
        if let Some(failure) = self.shared.engine.lock().engine.known_failure() {
            return Err(Error::from_failure(failure));
        }
        let initial_links = if let Origin::Duplicate(initial_links) = origin {
            initial_links
        } else {
            InitialLinks::Shared
        };
        let series = origin.series(self.shared.id);
        let mut counts = lock(&self.shared.children.0);
        let number = take_next(counts.by_series.entry(series).or_default());
        Ok(self.child((series, number), list, initial_links))
    }

    fn child(
        &self,
        (series, number): (u64, u64),
        list: Arc<RankList>,
        initial_links: InitialLinks,
    ) -> Self {
        let context = &self.shared.context;
        let args = self.inherited_args(list, Some(self.shared.id), initial_links);
        Self::new(context.clone(), context.job.reserve_nth(series, number), args)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn series_of_many_colors_all_differ() {
        let series = (0..300_000).map(|color| Origin::Split { color }.series(WORLD));
        assert_eq!(HashSet::<u64>::from_iter(series).len(), 300_000);
    }
}
