//! When and how a wait for other ranks is spoken of.

use std::time::Duration;

/// How long a wait that fails after `timeout` lasts before it earns a warning.
pub fn warn_after(timeout: Option<Duration>) -> Duration {
    const USUAL: Duration = Duration::from_secs(30);
    timeout.map_or(USUAL, |timeout| USUAL.min(timeout / 2))
}

/// How many ranks are asked a question at a time, which bounds the descriptors that it takes.
pub const ASKED_AT_ONCE: usize = 32;

/// How long each of them is given.
pub const TIME_TO_ANSWER: Duration = Duration::from_secs(1);

/// How long a question to `asked` ranks lasts, if so many are `unheard` by then. Silent ranks keep
/// the others waiting for their turns, and only those that have had one may be called silent.
pub fn roll_call_lasts(asked: usize, unheard: usize) -> Duration {
    let turns = 1 + unheard / (ASKED_AT_ONCE / 2);
    TIME_TO_ANSWER * turns as u32 + Duration::from_millis(asked as u64)
}

/// Writes ranks that are in order as "rank 3" or "ranks 1, 4-7".
///
/// ```
/// assert_eq!(oxccl_log::ranks([1, 4, 5, 6, 7]), "ranks 1, 4-7");
/// ```
pub fn ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks = Vec::from_iter(ranks);
    let runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}
