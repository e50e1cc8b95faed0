//! Timing and formatting for warnings about ranks that keep others waiting.

use std::time::Duration;

/// How long to wait before warning, for a wait that fails after `timeout`.
pub fn warn_after(timeout: Option<Duration>) -> Duration {
    const DEFAULT: Duration = Duration::from_secs(30);
    timeout.map_or(DEFAULT, |timeout| DEFAULT.min(timeout / 2))
}

/// The most ranks that a status query contacts at once. This bounds its file descriptors.
pub const MAX_CONCURRENT_QUERIES: usize = 32;

/// How long each rank has to answer a status query.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// How long to wait for a status query to `queried` ranks, of which `unanswered` have not answered
/// so far. A silent rank holds one of the concurrent slots and delays the ranks behind it. A rank
/// must not be reported as silent before it has been contacted.
pub fn status_query_duration(queried: usize, unanswered: usize) -> Duration {
    let batches = 1 + unanswered / (MAX_CONCURRENT_QUERIES / 2);
    QUERY_TIMEOUT * batches as u32 + Duration::from_millis(queried as u64)
}

/// Formats a sorted list of ranks as "rank 3" or "ranks 1, 4-7".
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
