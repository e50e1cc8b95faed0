//! How an outside process, such as `oxccl status`, finds the ranks of a running job.
//!
//! Each rank keeps the rank table and the secret in a memfd. Processes of the same user can open
//! that through `/proc`, even while the rank is stopped, and it disappears with the rank. The kernel
//! denies that to a process in another user namespace, which asks the rank's liveness socket.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use oxccl_log::{MAX_CONCURRENT_QUERIES, QUERY_TIMEOUT};
use rustix::fs::{MemfdFlags, memfd_create};
use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::endpoint::Endpoint;
use crate::fork::CloseOnFork;
use crate::handshake::{self, HandshakeError, Identity, Key, QUERY_CLIENT, TABLE_READER};
use crate::local_socket::{self, LocalStream};
use crate::query::Query;
use crate::rank_table::{self, MAX_RANKS, RankTable};
use crate::{Answer, Error, RankInfo, background, liveness_socket, rendezvous, wire};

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
    file.write_all(&encode(secret, rank_table))?;
    Ok(file)
}

pub(crate) fn encode(secret: &Key, rank_table: &RankTable) -> Vec<u8> {
    [&handshake::preamble()[..], secret, &wire::body(rank_table)].concat()
}

/// Sends the directory to a `client` of this user, if the client asks for it by sending a byte.
pub(crate) async fn serve(mut client: LocalStream, encode: impl FnOnce() -> Vec<u8>) {
    // Outside a user namespace, `/proc` is enough. It also keeps out other containers on the host's
    // network, whose root would pass for this user here.
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if map.is_empty() || map.split_whitespace().eq(["0", "0", "4294967295"]) {
        return;
    }
    // All users that a namespace does not map have this one number there.
    let unmapped = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or("65534".into());
    if unmapped.trim() == rustix::process::geteuid().as_raw().to_string() {
        return;
    }
    let exchange = async {
        client.read_u8().await?;
        let bytes = encode();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let send = || SockRef::from(&*client).send_with_flags(rest, libc::MSG_NOSIGNAL);
            rest = &rest[client.async_io(tokio::io::Interest::WRITABLE, send).await?..];
        }
        io::Result::Ok(())
    };
    timeout(handshake::LIMIT, exchange).await.ok();
}

impl Directory {
    /// The job of each rank that `process` holds. The process must belong to this user.
    pub fn of_process(process: u32) -> io::Result<Vec<Directory>> {
        let wanted = format!("/memfd:{FILE_NAME} (deleted)");
        let mut directories = Vec::new();
        for path in fs::read_dir(format!("/proc/{process}/fd"))?.flatten().map(|fd| fd.path()) {
            match path.read_link() {
                Ok(target) if target.as_os_str() == &*wanted => {
                    directories.extend(File::open(path).ok().and_then(Directory::read));
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    return Directory::ask_process(process);
                }
                _ => {}
            }
        }
        Ok(directories)
    }

    /// Asks each liveness socket of `process` that is in this network namespace.
    fn ask_process(process: u32) -> io::Result<Vec<Directory>> {
        let sockets = fs::read("/proc/thread-self/net/unix")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        let names =
            BTreeSet::from_iter(names.filter(|it| it.starts_with(liveness_socket::NAME_PREFIX)));
        let ask = |name| {
            let rank = local_socket::connect(name).ok()?;
            oxccl_ip::peer_of_own_user(rank.as_fd()).filter(|peer| *peer == process)?;
            rank.set_nonblocking(false).and(rank.set_read_timeout(Some(QUERY_TIMEOUT))).ok()?;
            rank.send_with_flags(&[0], libc::MSG_NOSIGNAL).ok()?;
            Directory::read(rank)
        };
        Ok(names.into_iter().filter_map(ask).collect())
    }

    fn read(source: impl Read) -> Option<Directory> {
        let limit = rank_table::join_result_limit(MAX_RANKS) as u64;
        let mut bytes = Vec::new();
        source.take(limit).read_to_end(&mut bytes).ok()?;
        Directory::parse(&bytes)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Directory> {
        let (secret, rank_table) =
            bytes.strip_prefix(&handshake::preamble())?.split_first_chunk()?;
        Some(Directory { secret: *secret, rank_table: wire::decode(rank_table).ok()? })
    }

    /// Gets the directory from the rank that listens at `host` and `port`, using the job key `key`.
    pub fn fetch(host: &str, port: u16, key: &str, limit: Duration) -> Result<Directory, Error> {
        let secret = rendezvous::secret_from(key);
        let failed =
            |cause| Error::System { action: format!("ask the rank at {host}:{port}"), cause };
        let addresses = rendezvous::resolve(host, port).map_err(failed)?;
        let identity = Identity::for_table_readers(&secret);
        let ask = async move {
            let rank = Endpoint::of_rank(identity, addresses, Default::default());
            let mut stream = rank.connect(TABLE_READER).await?;
            stream.send(&()).await?;
            let rank_table = stream.receive(rank_table::join_result_limit(MAX_RANKS)).await?;
            Ok::<RankTable, HandshakeError>(wire::decode(&rank_table)?)
        };
        match background::run(async move { timeout(limit, ask).await })? {
            Ok(Ok(rank_table)) => Ok(Directory { secret, rank_table }),
            Ok(Err(failure)) => Err(failed(failure.to_string())),
            Err(_) => Err(failed("it does not answer".into())),
        }
    }

    /// All ranks, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.rank_table.ranks
    }

    /// A name for this run of the job, which is not secret.
    pub fn public_id(&self) -> String {
        let hash = blake3::derive_key("oxccl status: public id of a job", &self.rank_table.nonce);
        format!("{:016x}", u64::from_le_bytes(std::array::from_fn(|index| hash[index])))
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
