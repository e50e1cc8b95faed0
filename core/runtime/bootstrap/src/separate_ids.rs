//! Detects ranks that have each created an id and joined it, instead of sharing one id.
//!
//! To its server, each such rank looks like the first of a job whose other ranks are late, and the
//! servers know nothing of each other. But they can meet on one host. A server whose only rank is in
//! its own process listens on an abstract Unix socket, named for the parent process, the job's size
//! and the rank. If it finds such a socket of another rank, both servers fail.

use std::{future::pending, time::Duration};

use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

use crate::{Error, local_socket};

/// Follows the report of a long wait, if the id's creator is the only rank that has joined.
pub(crate) const ADVICE: &str = ". Only the process that created the id has joined it: if every \
    rank creates an id, create one id and send it to every rank instead";

/// How long a rank is alone before its server listens, and how long after that the server searches.
const LISTEN_DELAY: Duration = Duration::from_secs(1);
const SEARCH_DELAY: Duration = Duration::from_secs(4);

/// Whether the launcher gave this process the same rank and size. Ids of smaller groups may rightly
/// have one rank each for a while, and be of different groups.
fn is_whole_job((rank, size): (u32, u32)) -> bool {
    const VARIABLES: [[&str; 2]; 4] = [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["PMI_RANK", "PMI_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ];
    let number = |name| std::env::var(name).ok()?.trim().parse().ok();
    VARIABLES.iter().any(|names| names.map(number) == [Some(rank), Some(size)])
}

/// Returns once another rank is known to be alone at its own id. `alone` has the rank and the job's
/// size, if this server's only rank is in this process.
pub(crate) async fn find(alone: Option<(u32, u32)>) -> Error {
    let Some((rank, size)) = alone.filter(|&alone| is_whole_job(alone)) else {
        return pending().await;
    };
    let parent = std::os::unix::process::parent_id();
    let name = |rank: u32| format!("oxccl-alone-{parent}-{size}-{rank}");
    sleep(LISTEN_DELAY).await;
    let Ok(listener) = local_socket::listen(&name(rank)) else { return pending().await };
    let search = || {
        let others = (0..size).filter(|other| *other != rank);
        let tell = |other: &u32| {
            let server = local_socket::connect(&name(*other));
            server.is_ok_and(|server| {
                server.send_with_flags(&rank.to_le_bytes(), libc::MSG_NOSIGNAL).is_ok()
            })
        };
        Vec::from_iter(others.filter(tell)).first().copied()
    };
    let told = || async {
        loop {
            let mut client = local_socket::accept(&listener).await;
            if let Ok(Ok(other)) = timeout(LISTEN_DELAY, client.read_u32_le()).await {
                return other;
            }
        }
    };
    // A rank that starts later makes the same search, so one search is enough.
    let other = match timeout(SEARCH_DELAY, told()).await.ok().or_else(search) {
        Some(other) => other,
        None => {
            // Programs nearly always create the id on rank 0, so this rank is probably not early.
            if rank != 0 {
                oxccl_log::warn!(rank as usize, "rank {rank} is still waiting to start{ADVICE}");
            }
            told().await
        }
    };
    Error::SeparateIds(rank.min(other), rank.max(other))
}
