//! How an outside process, such as `oxccl status`, finds the ranks of a running job.
//!
//! Each rank keeps the rank table and the secret in a memfd. Processes of the same user can open
//! that through `/proc`, even while the rank is stopped, and it disappears with the rank.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use oxccl_log::MAX_CONCURRENT_QUERIES;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::fork::CloseOnFork;
use crate::handshake::{self, HandshakeError, Identity, Key, QUERY_CLIENT, TABLE_READER};
use crate::query::Query;
use crate::rank_table::{self, MAX_RANKS, RankTable};
use crate::{Answer, Error, RankInfo, background, rendezvous, wire};

const FILE_NAME: &str = "oxccl-job";

/// The addresses of a running job's ranks, and the secret needed to query them.
pub struct Directory {
    secret: Key,
    rank_table: RankTable,
}

/// Makes the file from which [`Directory::of_process`] reads.
pub(crate) fn publish(secret: &Key, rank_table: &RankTable) -> io::Result<CloseOnFork<File>> {
    let mut file =
        CloseOnFork::new(|| Ok(File::from(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC)?)))?;
    file.write_all(&[&handshake::preamble()[..], secret, &wire::body(rank_table)].concat())?;
    Ok(file)
}

impl Directory {
    /// The job of each rank that `process` holds. The process must belong to this user.
    pub fn of_process(process: u32) -> io::Result<Vec<Directory>> {
        let wanted = format!("/memfd:{FILE_NAME} (deleted)");
        let paths = fs::read_dir(format!("/proc/{process}/fd"))?.flatten().map(|fd| fd.path());
        let read = |path| {
            let limit = rank_table::join_result_limit(MAX_RANKS) as u64;
            let mut bytes = Vec::new();
            File::open(path).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
            Directory::parse(&bytes)
        };
        let ours = paths.filter(|path| path.read_link().is_ok_and(|to| to.as_os_str() == &*wanted));
        Ok(ours.filter_map(read).collect())
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Directory> {
        let (secret, rank_table) =
            bytes.strip_prefix(&handshake::preamble())?.split_first_chunk()?;
        Some(Directory { secret: *secret, rank_table: wire::decode(rank_table).ok()? })
    }

    /// Gets the directory from the rank that listens at `host` and `port`, using the job key `key`.
    pub fn fetch(host: &str, port: u16, key: &str, limit: Duration) -> Result<Directory, Error> {
        let secret = rendezvous::secret_from(key);
        let ask = move |address| async move {
            let mut stream =
                Identity::for_table_readers(&secret).connect(address, TABLE_READER).await?;
            stream.write_all(&wire::encode(&())).await?;
            let rank_table =
                wire::read(&mut stream, rank_table::join_result_limit(MAX_RANKS)).await?;
            Ok::<RankTable, HandshakeError>(wire::decode(&rank_table)?)
        };
        let failed =
            |cause| Error::System { action: format!("ask the rank at {host}:{port}"), cause };
        let mut last_error = String::new();
        for address in rendezvous::resolve(host, port).map_err(failed)? {
            last_error = match background::run(async move { timeout(limit, ask(address)).await })? {
                Ok(Ok(rank_table)) => return Ok(Directory { secret, rank_table }),
                Ok(Err(failure)) => failure.to_string(),
                Err(_) => "it does not answer".into(),
            };
        }
        Err(failed(last_error))
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.rank_table.ranks
    }

    /// Whether both directories describe the same job.
    pub fn is_same_job(&self, other: &Directory) -> bool {
        self.rank_table.nonce == other.rank_table.nonce
    }

    /// Sends an empty message on `channel` to every rank, and gives each rank `limit` to answer.
    pub fn ask_all(&self, channel: u64, limit: Duration) -> Result<Vec<Answer>, Error> {
        let ranks = 0..self.rank_table.size();
        let endpoints =
            Vec::from_iter(ranks.map(|rank| self.rank_table.endpoint(&self.secret, rank)));
        background::run(async move {
            let mut queries = JoinSet::new();
            let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_QUERIES));
            for (rank, endpoint) in endpoints.into_iter().enumerate() {
                let query = Query { from: QUERY_CLIENT, channel, bytes: Vec::new() };
                let permits = permits.clone();
                queries.spawn(async move {
                    let _permit = permits.acquire().await;
                    (rank, query.ask(endpoint, limit).await)
                });
            }
            let mut answers = queries.join_all().await;
            answers.sort_by_key(|(rank, _)| *rank);
            answers.into_iter().map(|(_, answer)| answer).collect()
        })
    }
}
