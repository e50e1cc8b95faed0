//! The accounts of all ranks, packed small enough to be sent to every rank.
//!
//! In a stalled job nearly all ranks do the same thing, and differ only in whom they wait for. So a
//! rank takes a few bytes: an index into a table of the distinct accounts, and its awaited ranks.

use std::collections::BTreeMap;

use oxccl_link::encode;
use serde::{Deserialize, Serialize};

use crate::diary::Account;

/// A part is ended once it has this many bytes, which leaves room in a letter for its last account.
const PART_BYTES: usize = 48 << 10;

/// The most ranks that one rank is reported to wait for.
const AWAITED_KEPT: usize = 16;

/// The accounts of a range of ranks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) first_rank: usize,
    /// The distinct accounts, with no awaited ranks.
    table: Vec<Account>,
    /// For each rank that answered, its index in `table` and the ranks that it waits for.
    ranks: Vec<Option<(usize, Vec<usize>)>>,
}

impl Part {
    /// The first rank of the next part.
    pub(crate) fn end(&self) -> usize {
        self.first_rank.saturating_add(self.ranks.len())
    }
}

/// Packs the accounts of those of `size` ranks that answered.
pub(crate) fn pack(mut accounts: BTreeMap<usize, Account>, size: usize) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut part = Part::default();
    let mut bytes = 0;
    for rank in 0..size {
        if bytes >= PART_BYTES {
            parts.push(std::mem::replace(&mut part, Part { first_rank: rank, ..Part::default() }));
            bytes = 0;
        }
        let entry = accounts.remove(&rank).map(|mut account| {
            let awaited = account.wait.as_mut().map(|wait| std::mem::take(&mut wait.ranks));
            let mut awaited = awaited.unwrap_or_default();
            awaited.truncate(AWAITED_KEPT);
            // How long each has waited would make every account distinct, and is not shown.
            account.wait.iter_mut().chain(&mut account.elsewhere).for_each(|it| it.seconds = 0.0);
            let index =
                part.table.iter().position(|known| *known == account).unwrap_or_else(|| {
                    bytes += encode(&account).len();
                    part.table.push(account);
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

/// The accounts in `parts`, with no rank that is not among `size`.
pub(crate) fn unpack(parts: &[Part], size: usize) -> BTreeMap<usize, Account> {
    let mut accounts = BTreeMap::new();
    for part in parts {
        for (rank, entry) in (part.first_rank..size).zip(&part.ranks) {
            let Some((index, awaited)) = entry else { continue };
            let Some(mut account) = part.table.get(*index).cloned() else { continue };
            if let Some(wait) = &mut account.wait {
                wait.ranks = awaited.iter().copied().filter(|&rank| rank < size).collect();
            }
            accounts.insert(rank, account);
        }
    }
    accounts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Waiting;

    fn waiting_ranks(size: usize, call: impl Fn(usize) -> String) -> BTreeMap<usize, Account> {
        let account = |rank: usize| {
            let wait = Waiting { call: call(rank), seconds: 0.0, ranks: vec![(rank + 1) % size] };
            (rank, Account { latest: 7, wait: Some(wait), ..Account::default() })
        };
        (0..size).filter(|&rank| rank != 5).map(account).collect()
    }

    #[test]
    fn ten_thousand_ranks_in_one_call_take_two_letters() {
        let accounts = waiting_ranks(10_000, |_| "call 7, barrier".into());
        let parts = pack(accounts.clone(), 10_000);
        assert_eq!((parts.len(), unpack(&parts, 10_000)), (2, accounts));
    }

    #[test]
    fn ranks_that_all_differ_come_back_whole_from_parts_that_fit_in_letters() {
        let accounts = waiting_ranks(2000, |rank| format!("{rank:100}"));
        let parts = pack(accounts.clone(), 2000);
        assert!(parts.iter().all(|part| encode(part).len() < 50 << 10));
        assert_eq!(unpack(&parts, 2000), accounts);
    }
}
