//! How someone who is no rank finds the ranks of a running job.
//!
//! Each rank keeps the roster and the secret in a nameless file. The kernel lets processes of the
//! same user open it, through `/proc`, even while the rank is stopped, and it ends with the rank.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use oxccl_log::ASKED_AT_ONCE;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::fork::Private;
use crate::handshake::{self, ENQUIRER, Failure, Identity, Key, VISITOR};
use crate::roster::{self, MAX_RANKS, Roster};
use crate::visit::Query;
use crate::{Answer, Error, Member, background, meeting, wire};

const FILE_NAME: &str = "oxccl-job";

/// Where the ranks of a running job are, and the secret that they ask for.
pub struct Directory {
    secret: Key,
    roster: Roster,
}

/// Makes the file from which [`Directory::of_process`] reads.
pub(crate) fn publish(secret: &Key, roster: &Roster) -> io::Result<Private<File>> {
    let mut file = Private::new(|| Ok(File::from(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC)?)))?;
    file.write_all(&[&handshake::preamble()[..], secret, &wire::body(roster)].concat())?;
    Ok(file)
}

impl Directory {
    /// The job of each rank in a process of this user's.
    pub fn of_process(process: u32) -> io::Result<Vec<Directory>> {
        let wanted = format!("/memfd:{FILE_NAME} (deleted)");
        let paths = fs::read_dir(format!("/proc/{process}/fd"))?.flatten().map(|fd| fd.path());
        let read = |path| {
            let (limit, mut bytes) = (roster::verdict_limit(MAX_RANKS) as u64, Vec::new());
            File::open(path).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
            Directory::parse(&bytes)
        };
        let ours = paths.filter(|path| path.read_link().is_ok_and(|to| to.as_os_str() == &*wanted));
        Ok(ours.filter_map(read).collect())
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Directory> {
        let (secret, roster) = bytes.strip_prefix(&handshake::preamble())?.split_first_chunk()?;
        Some(Directory { secret: *secret, roster: wire::decode(roster).ok()? })
    }

    /// Asks the rank that listens at `host` and `port`, in a job that met with the job key `key`.
    pub fn fetch(host: &str, port: u16, key: &str, limit: Duration) -> Result<Directory, Error> {
        let secret = meeting::secret_from(key);
        let ask = move |address| async move {
            let mut stream = Identity::for_enquirers(&secret).dial(address, ENQUIRER).await?;
            stream.write_all(&wire::encode(&())).await?;
            let roster = wire::read(&mut stream, roster::verdict_limit(MAX_RANKS)).await?;
            Ok::<Roster, Failure>(wire::decode(&roster)?)
        };
        let failed =
            |cause| Error::System { action: format!("ask the rank at {host}:{port}"), cause };
        let mut trouble = String::new();
        for address in meeting::resolve(host, port).map_err(failed)? {
            trouble = match background::run(async move { timeout(limit, ask(address)).await })? {
                Ok(Ok(roster)) => return Ok(Directory { secret, roster }),
                Ok(Err(failure)) => failure.to_string(),
                Err(_) => "it does not answer".into(),
            };
        }
        Err(failed(trouble))
    }

    /// All ranks, in order.
    pub fn members(&self) -> &[Member] {
        &self.roster.members
    }

    /// Whether the two are of one job.
    pub fn is_same_job(&self, other: &Directory) -> bool {
        self.roster.nonce == other.roster.nonce
    }

    /// Gives every rank's inbox of `channel` an empty letter, and each rank `limit` to answer.
    pub fn ask_all(&self, channel: u64, limit: Duration) -> Result<Vec<Answer>, Error> {
        let ranks = 0..self.roster.size();
        let doors = Vec::from_iter(ranks.map(|rank| self.roster.door(&self.secret, rank)));
        background::run(async move {
            let (mut visits, turns) = (JoinSet::new(), Arc::new(Semaphore::new(ASKED_AT_ONCE)));
            for (rank, door) in doors.into_iter().enumerate() {
                let (query, turns) =
                    (Query { from: VISITOR, channel, bytes: Vec::new() }, turns.clone());
                visits.spawn(async move {
                    let _turn = turns.acquire().await;
                    (rank, query.put(door, limit).await)
                });
            }
            let mut answers = visits.join_all().await;
            answers.sort_by_key(|(rank, _)| *rank);
            answers.into_iter().map(|(_, answer)| answer).collect()
        })
    }
}
