//! Works out from the ranks' accounts who holds a wait up.

use std::collections::BTreeMap;

use oxccl_link::LinkContext;

use crate::diary::{Account, ends_of_waits};

/// The most ranks that are given with their hosts, and the most doings that are told apart.
const SPELT_OUT: usize = 16;

/// Who holds a wait up.
pub(super) struct Finding {
    /// The one most likely at fault.
    pub(super) rank: usize,
    /// All of them, and what each is doing.
    pub(super) text: String,
}

/// Who holds up a wait for `peers`, in collective `sequence` if it is one: those `present` that
/// have not arrived or do not answer, and those at the ends of the chains of waits.
pub(super) fn finding(
    accounts: &BTreeMap<usize, Account>,
    present: &[usize],
    peers: &[usize],
    sequence: Option<u64>,
    context: &LinkContext,
) -> Finding {
    let me = context.comm.rank;
    let awaited_by = |rank| match accounts.get(&rank) {
        _ if rank == me => peers,
        account => account.and_then(|a| a.wait.as_ref()).map_or(&[][..], |wait| &wait.ranks),
    };
    let has_arrived = |rank: &usize| {
        sequence.is_none_or(|call| accounts.get(rank).is_some_and(|a| a.latest >= call))
    };
    let ends = ends_of_waits(peers, awaited_by);
    let late = present.iter().copied().filter(|rank| !has_arrived(rank));
    let mut culprits = Vec::from_iter(late.chain(ends.iter().copied()));
    if culprits.is_empty() {
        culprits.extend(peers);
    }
    // A rank that says that it is late, and waits for nobody here, is certainly at fault. A silent
    // rank may only be slow to answer, and the chains of waits end at it for want of its word.
    let is_known_late = |rank: usize| {
        let is_late = sequence.is_none() || !has_arrived(&rank);
        is_late && accounts.get(&rank).is_some_and(|account| account.wait.is_none())
    };
    culprits.sort_by_key(|&rank| {
        (!is_known_late(rank), ends.binary_search(&rank).is_err(), has_arrived(&rank), rank)
    });
    culprits.dedup();

    let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
    for &rank in &culprits {
        let mut doing = doing(accounts.get(&rank), sequence);
        if groups.len() >= SPELT_OUT && groups.iter().all(|group| group.0 != doing) {
            doing = "in other calls".into();
        }
        match groups.iter_mut().find(|group| group.0 == doing) {
            Some(group) => group.1.push(rank),
            None => groups.push((doing, vec![rank])),
        }
    }
    let tell = |(doing, mut ranks): (String, Vec<usize>)| {
        ranks.sort_unstable();
        let rest = ranks.split_off(ranks.len().min(SPELT_OUT));
        let named = ranks.into_iter().map(|rank| context.oob.name(rank));
        let rest = (!rest.is_empty()).then(|| oxccl_log::ranks(rest));
        format!("{} ({doing})", Vec::from_iter(named.chain(rest)).join(", "))
    };
    let text = Vec::from_iter(groups.into_iter().map(tell)).join("; and for ");
    Finding { rank: culprits.first().copied().unwrap_or(me), text }
}

/// What a rank does, by its own account, as a wait in collective `sequence` sees it.
fn doing(account: Option<&Account>, sequence: Option<u64>) -> String {
    let Some(account) = account else { return "not answering: stopped or cut off".into() };
    let awaited = |ranks: &[usize]| oxccl_log::ranks(ranks.iter().copied());
    let latest = account.latest_call.map(|call| call.numbered(account.latest));
    let state = match (&account.wait, &account.elsewhere, latest) {
        (Some(wait), ..) => format!("in {}, held up by {}", wait.call, awaited(&wait.ranks)),
        (_, Some(wait), _) => format!(
            "in {}, of another communicator, held up by {} of the job",
            wait.call,
            awaited(&wait.ranks)
        ),
        (.., Some(call)) if account.is_over => format!("in no call since {call}"),
        (.., Some(call)) => format!("busy in {call}"),
        (.., None) if !account.is_made => "has not made this communicator".into(),
        (.., None) => "before any collective".into(),
    };
    let is_late = sequence.is_some_and(|call| account.latest < call);
    if is_late { format!("not arrived: {state}") } else { state }
}

/// Puts into words what `bytes` say, as a rank's account or as its last calls.
#[cfg(any(fuzzing, test))]
pub fn fuzz_account(bytes: &[u8]) {
    if let Ok(account) = postcard::from_bytes::<Account>(bytes) {
        assert!(doing(Some(&account), Some(account.asked)).ends_with(&doing(Some(&account), None)));
    }
    if let Ok(calls) = postcard::from_bytes::<crate::history::Extract>(bytes) {
        let call = calls.get(calls.latest).map(|call| call.numbered(calls.latest));
        assert!(call.is_none_or(|call| call.len() < 200));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use oxccl_link::encode;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_account_can_be_put_into_words(
            numbers: (bool, u64, Option<[u64; 4]>, u64, Option<[u64; 4]>, bool),
            waits: [Option<(String, f64, Vec<usize>)>; 2],
        ) {
            let bytes = encode(&(numbers, waits));
            let account: Account = postcard::from_bytes(&bytes).unwrap();
            let words = doing(Some(&account), Some(account.asked));
            prop_assert_eq!(words.starts_with("not arrived: "), account.latest < account.asked);
            // A wait in this communicator says more than one in another, and either more than a
            // call.
            let is_elsewhere = account.wait.is_none() && account.elsewhere.is_some();
            match (account.wait.or(account.elsewhere), account.latest_call) {
                (Some(wait), _) => {
                    let ranks = oxccl_log::ranks(wait.ranks) + if is_elsewhere { " of the job" } else { "" };
                    prop_assert!(words.contains(&wait.call) && words.ends_with(&ranks), "{}", words);
                }
                (None, Some(call)) => {
                    prop_assert!(words.ends_with(&call.numbered(account.latest)), "{}", words);
                    prop_assert_eq!(words.contains("busy in"), !account.is_over);
                }
                (None, None) => prop_assert_eq!(words.contains("has not made"), !account.is_made),
            }
            fuzz_account(&bytes);
        }

        #[test]
        fn any_last_calls_can_be_put_into_words(calls: (u64, Vec<(u64, [u64; 4])>)) {
            fuzz_account(&encode(&calls));
        }
    }
}
