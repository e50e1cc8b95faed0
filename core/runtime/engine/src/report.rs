//! The statuses of all ranks, packed small enough to be sent to every rank.
//!
//! In a stalled job nearly all ranks do the same thing, and differ only in whom they wait for. So a
//! rank takes a few bytes: an index into a table of the distinct statuses, and the ranks that it
//! awaits.

use std::collections::BTreeMap;

use oxccl_link::encode;
use serde::{Deserialize, Serialize};

use crate::flight_recorder::RankStatus;

/// A part ends once it has this many bytes, which leaves room in a control message for its last
/// status.
const PART_BYTES: usize = 48 << 10;

/// The most ranks that one rank is reported to wait for.
const AWAITED_KEPT: usize = 16;

/// The statuses of a range of ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ReportPart {
    pub(crate) first_rank: usize,
    /// The distinct statuses, without their awaited ranks.
    table: Vec<RankStatus>,
    /// For each rank that answered, its index in `table` and the ranks that it waits for.
    ranks: Vec<Option<(usize, Vec<usize>)>>,
}

impl ReportPart {
    /// The first rank of the next part.
    pub(crate) fn end(&self) -> usize {
        self.first_rank.saturating_add(self.ranks.len())
    }
}

/// Packs the statuses of those of `size` ranks that answered.
pub(crate) fn pack(mut statuses: BTreeMap<usize, RankStatus>, size: usize) -> Vec<ReportPart> {
    let mut parts = Vec::new();
    let mut part = ReportPart::default();
    let mut bytes = 0;
    for rank in 0..size {
        if bytes >= PART_BYTES {
            parts.push(std::mem::replace(
                &mut part,
                ReportPart { first_rank: rank, ..ReportPart::default() },
            ));
            bytes = 0;
        }
        let entry = statuses.remove(&rank).map(|mut status| {
            let awaited = status.wait.as_mut().map(|wait| std::mem::take(&mut wait.ranks));
            let mut awaited = awaited.unwrap_or_default();
            awaited.truncate(AWAITED_KEPT);
            // The length of each wait would make every status distinct, and is not shown.
            status.wait.iter_mut().chain(&mut status.elsewhere).for_each(|it| it.seconds = 0.0);
            let index = part.table.iter().position(|known| *known == status).unwrap_or_else(|| {
                bytes += encode(&status).len();
                part.table.push(status);
                part.table.len() - 1
            });
            (index, awaited)
        });
        bytes += encode(&entry).len();
        part.ranks.push(entry);
    }
    parts.push(part);
    parts
}

/// The statuses in `parts`, ignoring any rank that is not below `size`.
pub(crate) fn unpack(parts: &[ReportPart], size: usize) -> BTreeMap<usize, RankStatus> {
    let mut statuses = BTreeMap::new();
    for part in parts {
        for (rank, entry) in (part.first_rank..size).zip(&part.ranks) {
            let Some((index, awaited)) = entry else { continue };
            let Some(mut status) = part.table.get(*index).cloned() else { continue };
            if let Some(wait) = &mut status.wait {
                wait.ranks = awaited.iter().copied().filter(|&rank| rank < size).collect();
            }
            statuses.insert(rank, status);
        }
    }
    statuses
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Waiting;

    fn waiting_ranks(size: usize, call: impl Fn(usize) -> String) -> BTreeMap<usize, RankStatus> {
        let status = |rank: usize| {
            let wait = Waiting {
                call: call(rank),
                seconds: 0.0,
                ranks: vec![(rank + 1) % size],
                stalled_link: None,
            };
            (rank, RankStatus { latest: 7, wait: Some(wait), ..RankStatus::default() })
        };
        (0..size).filter(|&rank| rank != 5).map(status).collect()
    }

    #[test]
    fn ten_thousand_ranks_in_one_call_take_two_messages() {
        let statuses = waiting_ranks(10_000, |_| "call 7, barrier".into());
        let parts = pack(statuses.clone(), 10_000);
        assert_eq!((parts.len(), unpack(&parts, 10_000)), (2, statuses));
    }

    #[test]
    fn ranks_that_all_differ_come_back_whole_from_parts_that_fit_in_messages() {
        let statuses = waiting_ranks(2000, |rank| format!("{rank:100}"));
        let parts = pack(statuses.clone(), 2000);
        assert!(parts.iter().all(|part| encode(part).len() < 50 << 10));
        assert_eq!(unpack(&parts, 2000), statuses);
    }
}
