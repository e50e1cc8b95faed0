//! A PMI-1 client, for MPICH's `mpiexec` and `srun --mpi=pmi2`. The protocol is lines of
//! `name=value` words over an inherited socket.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{BorrowedFd, OwnedFd, RawFd},
        unix::{fs::FileTypeExt, net::UnixStream},
    },
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use oxccl_bootstrap::Store;
use oxccl_os::explain;

use crate::{
    Launch, LaunchOptions, Launcher, RendezvousMethod, Result,
    deadline::{Deadline, timed_out},
    slurm,
    variables::{optional, required},
};

pub(crate) const LAUNCHER: Launcher =
    Launcher { variables: &["PMI_FD", "PMI_RANK", "PMI_SIZE"], read };

/// Longer than any valid reply.
const LINE_LIMIT: u64 = 4096;

fn read(options: &LaunchOptions) -> Result<Launch> {
    static IS_USED: AtomicBool = AtomicBool::new(false);
    let rank = required("PMI_RANK")?;
    let size = required("PMI_SIZE")?;
    let one_host = match optional::<usize>("MPI_LOCALNRANKS")? {
        Some(here) => here == size,
        None => slurm::is_one_host()?,
    };
    Launch::new("PMI", (rank, size), one_host, || {
        if IS_USED.swap(true, Ordering::Relaxed) {
            return Err(
                "under mpiexec or `srun --mpi=pmi2` a process can join its job only once; \
                 duplicate or split the first communicator"
                    .into(),
            );
        }
        let number: usize = required("PMI_FD")?;
        let dup_error = |error| format!("cannot use PMI_FD: {}", explain(error));
        let socket = inherited(number).transpose().map_err(dup_error)?.ok_or_else(|| {
            format!(
                "PMI_FD is {number}, which is not the launcher's socket. Have the launcher start \
                 this program itself, or a script that leaves descriptors open"
            )
        })?;
        let socket = BufReader::new(socket);
        let timeout = options.timeout;
        Ok(RendezvousMethod::Store(Box::new(Pmi { socket, timeout, value: None })))
    })
}

/// Duplicates descriptor `number`, if it is a socket inherited from the parent. A rank's children
/// inherit `PMI_FD` without the socket, and may reuse the number for a descriptor of their own. An
/// inherited descriptor is recognised by not having `FD_CLOEXEC`.
fn inherited(number: usize) -> Option<io::Result<UnixStream>> {
    let number = RawFd::try_from(number).ok()?;
    // SAFETY: `F_GETFD` only reads flags, and fails if the descriptor is not open.
    (unsafe { libc::fcntl(number, libc::F_GETFD) } == 0).then_some(())?;
    // SAFETY: the call above showed that the descriptor is open, and the launcher left it for this
    // use.
    let file = match unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned() {
        Ok(copy) => File::from(copy),
        Err(error) => return Some(Err(error)),
    };
    file.metadata().ok()?.file_type().is_socket().then(|| Ok(OwnedFd::from(file).into()))
}

struct Pmi {
    socket: BufReader<UnixStream>,
    timeout: Option<Duration>,
    /// The fetched value, cached because the exchange cannot be repeated.
    value: Option<Vec<u8>>,
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// Reads the reply to the command `verb`, and returns its field `field_name`.
pub(crate) fn read_reply(
    launcher: impl BufRead,
    verb: &str,
    field_name: &str,
) -> io::Result<String> {
    let mut line = String::new();
    launcher.take(LINE_LIMIT).read_line(&mut line).map_err(timed_out)?;
    if !line.ends_with('\n') {
        let why = format!("PMI hung up at `{verb}`, or answered with over {LINE_LIMIT} bytes");
        return Err(io::Error::other(why));
    }
    let has_succeeded = field(&line, "rc").is_none_or(|code| code == "0");
    let found = field(&line, field_name).filter(|_| has_succeeded).map(Into::into);
    found.ok_or_else(|| {
        io::Error::other(format!("PMI answered `{verb}` with {:?}", line.trim_end()))
    })
}

impl Pmi {
    /// Sends a command, and returns the field `field_name` of the reply.
    fn request(
        &mut self,
        command: &str,
        field_name: &str,
        deadline: Deadline,
    ) -> io::Result<String> {
        let socket = self.socket.get_mut();
        socket.set_read_timeout(deadline.remaining()?)?;
        socket.write_all(format!("cmd={command}\n").as_bytes())?;
        // Pass only the verb, because errors quote it and the arguments may hold the secret.
        read_reply(&mut self.socket, command.split(' ').next().unwrap_or_default(), field_name)
    }

    /// Runs a rank's whole PMI session. The session must end with `finalize`, or the launcher kills
    /// all ranks when the first rank exits.
    fn exchange(
        &mut self,
        key: &str,
        own: Option<&[u8]>,
        deadline: Deadline,
    ) -> io::Result<Vec<u8>> {
        self.request("init pmi_version=1 pmi_subversion=1", "cmd", deadline)?;
        let place =
            format!("kvsname={} key={key}", self.request("get_my_kvsname", "kvsname", deadline)?);
        if let Some(value) = own {
            self.request(&format!("put {place} value={}", hex::encode(value)), "cmd", deadline)?;
        }
        self.request("barrier_in", "cmd", deadline)?;
        let value = self.request(&format!("get {place}"), "value", deadline)?;
        self.request("finalize", "cmd", deadline)?;
        hex::decode(value).map_err(io::Error::other)
    }
}

impl Store for Pmi {
    fn may_be_stale(&self) -> bool {
        false
    }

    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.exchange(key, Some(value), Deadline::after(self.timeout)).map(drop)
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let value = match self.value.take() {
            Some(value) => value,
            None => self.exchange(key, None, Deadline::after(timeout))?,
        };
        Ok(self.value.insert(value).clone())
    }
}

#[cfg(test)]
mod tests {
    use std::{io::ErrorKind, os::fd::AsRawFd};

    use super::*;

    fn fetch_given(replies: &str) -> io::Result<Vec<u8>> {
        let (own, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(replies.as_bytes()).unwrap();
        let mut pmi = Pmi { socket: BufReader::new(own), timeout: None, value: None };
        pmi.fetch("key", Some(Duration::from_millis(500)))
    }

    #[test]
    fn an_error_reply_is_quoted_and_no_reply_times_out() {
        let error = fetch_given("cmd=response_to_init rc=-1\n").unwrap_err().to_string();
        assert_eq!(error, r#"PMI answered `init` with "cmd=response_to_init rc=-1""#);
        assert_eq!(fetch_given("").unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn a_reply_that_is_cut_short_or_too_long_is_refused() {
        let long = format!("value={}\n", "0".repeat(LINE_LIMIT as usize));
        for reply in ["", "cmd=get_result rc=0 value=00", long.as_str()] {
            let error = read_reply(reply.as_bytes(), "get", "value").unwrap_err().to_string();
            assert!(error.contains("hung up at `get`"), "{error}");
        }
    }

    #[test]
    fn a_descriptor_that_was_not_inherited_is_left_alone() {
        let (own, _other) = UnixStream::pair().unwrap();
        for number in [own.as_raw_fd() as usize, 1 << 20, usize::MAX] {
            assert!(inherited(number).is_none());
        }
    }
}
