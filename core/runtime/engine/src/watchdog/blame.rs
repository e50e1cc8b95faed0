//! Works out from the ranks' statuses which ranks, or which link, are blocking a wait.

use std::collections::BTreeMap;

use oxccl_link::LinkContext;

use crate::flight_recorder::{RankStatus, ends_of_waits};

/// The most ranks that are listed with their hosts, and the most activities that are distinguished.
const MAX_LISTED: usize = 16;

/// The ranks that are blocking a wait.
pub(super) struct Finding {
    /// The rank most likely to be at fault.
    pub(super) rank: usize,
    /// All of them, and what each is doing.
    pub(super) text: String,
}

/// The first of this rank's `links` that is known not to deliver. Its peer counts as at fault.
pub(super) fn stalled_link(links: &[(usize, bool)], context: &mut LinkContext) -> Option<Finding> {
    links.iter().find_map(|&(index, _)| {
        let why = context.links.stall(index)?;
        let rank = context.links.entries[index].peer;
        let [me, peer] = [context.comm.rank, rank].map(|rank| context.oob.name(rank));
        Some(Finding { rank, text: format!("the link between {me} and {peer}: {why}") })
    })
}

/// A link that blocks a wait: this rank's `own`, or else one that another rank waits for.
///
/// A link is at fault only if the ranks that it leads to answer. Otherwise their silence is the
/// better explanation.
pub(super) fn find_link(
    statuses: &BTreeMap<usize, RankStatus>,
    own: Option<Finding>,
) -> Option<Finding> {
    own.filter(|own| statuses.contains_key(&own.rank)).or_else(|| {
        statuses.iter().find_map(|(&rank, status)| {
            let wait = status.wait.as_ref()?;
            let text = wait.stalled_link.clone()?;
            wait.ranks
                .iter()
                .all(|peer| statuses.contains_key(peer))
                .then_some(Finding { rank, text })
        })
    })
}

/// The ranks that block a wait for `peers`, in collective `sequence` if it is one. They are the
/// `present` ranks that have not arrived or do not answer, and those at the ends of the chains of
/// waits.
pub(super) fn find(
    statuses: &BTreeMap<usize, RankStatus>,
    present: &[usize],
    peers: &[usize],
    sequence: Option<u64>,
    context: &LinkContext,
) -> Finding {
    let me = context.comm.rank;
    let awaited_by = |rank| match statuses.get(&rank) {
        _ if rank == me => peers,
        status => status.and_then(|a| a.wait.as_ref()).map_or(&[][..], |wait| &wait.ranks),
    };
    let has_arrived = |rank: &usize| {
        sequence.is_none_or(|call| statuses.get(rank).is_some_and(|a| a.latest >= call))
    };
    let ends = ends_of_waits(peers, awaited_by);
    let late = present.iter().copied().filter(|rank| !has_arrived(rank));
    let mut culprits = Vec::from_iter(late.chain(ends.iter().copied()));
    if culprits.is_empty() {
        culprits.extend(peers);
    }
    // A rank that reports that it is late, and waits for nobody here, is certainly at fault. A
    // silent rank may only be slow to answer, and the chains of waits end at it for lack of its
    // status.
    let is_known_late = |rank: usize| {
        let is_late = sequence.is_none() || !has_arrived(&rank);
        is_late && statuses.get(&rank).is_some_and(|status| status.wait.is_none())
    };
    culprits.sort_by_key(|&rank| {
        (!is_known_late(rank), ends.binary_search(&rank).is_err(), has_arrived(&rank), rank)
    });
    culprits.dedup();

    // Group the ranks that are doing the same thing.
    let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
    for &rank in &culprits {
        let mut activity = describe_status(statuses.get(&rank), sequence);
        if groups.len() >= MAX_LISTED && groups.iter().all(|group| group.0 != activity) {
            activity = "in other calls".into();
        }
        match groups.iter_mut().find(|group| group.0 == activity) {
            Some(group) => group.1.push(rank),
            None => groups.push((activity, vec![rank])),
        }
    }
    let describe_group = |(activity, mut ranks): (String, Vec<usize>)| {
        ranks.sort_unstable();
        let rest = ranks.split_off(ranks.len().min(MAX_LISTED));
        let named = ranks.into_iter().map(|rank| context.oob.name(rank));
        let rest = (!rest.is_empty()).then(|| oxccl_log::ranks(rest));
        format!("{} ({activity})", Vec::from_iter(named.chain(rest)).join(", "))
    };
    let text = Vec::from_iter(groups.into_iter().map(describe_group)).join("; and for ");
    Finding { rank: culprits.first().copied().unwrap_or(me), text }
}

/// Describes what a rank is doing, as seen from a wait in collective `sequence`.
fn describe_status(status: Option<&RankStatus>, sequence: Option<u64>) -> String {
    let Some(status) = status else { return "not answering: stopped or cut off".into() };
    let awaited = |ranks: &[usize]| oxccl_log::ranks(ranks.iter().copied());
    let latest = status.latest_call.map(|call| call.numbered(status.latest));
    let state = match (&status.wait, &status.elsewhere, latest) {
        (Some(wait), ..) => format!("in {}, held up by {}", wait.call, awaited(&wait.ranks)),
        (_, Some(wait), _) => format!(
            "in {}, of another communicator, held up by {} of the job",
            wait.call,
            awaited(&wait.ranks)
        ),
        (.., Some(call)) if status.is_over => format!("in no call since {call}"),
        (.., Some(call)) => format!("busy in {call}"),
        (.., None) if !status.is_made => "has not made this communicator".into(),
        (.., None) => "before any collective".into(),
    };
    let is_late = sequence.is_some_and(|call| status.latest < call);
    if is_late { format!("not arrived: {state}") } else { state }
}

/// Describes what `bytes` say, as a rank's status or as its last calls.
#[cfg(any(fuzzing, test))]
pub fn fuzz_status(bytes: &[u8]) {
    if let Ok(status) = postcard::from_bytes::<RankStatus>(bytes) {
        assert!(
            describe_status(Some(&status), Some(status.asked))
                .ends_with(&describe_status(Some(&status), None))
        );
    }
    if let Ok(calls) = postcard::from_bytes::<crate::history::RecentCalls>(bytes) {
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
        fn any_status_can_be_described(
            numbers: (bool, u64, Option<[u64; 4]>, u64, Option<[u64; 4]>, bool),
            waits: [Option<(String, f64, Vec<usize>, Option<String>)>; 2],
        ) {
            let bytes = encode(&(numbers, waits));
            let status: RankStatus = postcard::from_bytes(&bytes).unwrap();
            let words = describe_status(Some(&status), Some(status.asked));
            prop_assert_eq!(words.starts_with("not arrived: "), status.latest < status.asked);
            // A wait in this communicator says more than one in another, and either more than a
            // call.
            let is_elsewhere = status.wait.is_none() && status.elsewhere.is_some();
            match (status.wait.or(status.elsewhere), status.latest_call) {
                (Some(wait), _) => {
                    let ranks = oxccl_log::ranks(wait.ranks) + if is_elsewhere { " of the job" } else { "" };
                    prop_assert!(words.contains(&wait.call) && words.ends_with(&ranks), "{}", words);
                }
                (None, Some(call)) => {
                    prop_assert!(words.ends_with(&call.numbered(status.latest)), "{}", words);
                    prop_assert_eq!(words.contains("busy in"), !status.is_over);
                }
                (None, None) => prop_assert_eq!(words.contains("has not made"), !status.is_made),
            }
            fuzz_status(&bytes);
        }

        #[test]
        fn any_last_calls_can_be_described(calls: (u64, Vec<(u64, [u64; 4])>)) {
            fuzz_status(&encode(&calls));
        }
    }
}
