//! Passes the job id between ranks on one host, for launchers that cannot carry a secret.
//!
//! Rank 0 serves the id on an abstract Unix socket, which leaves no file behind. Anyone may connect
//! to such a socket or take its name, so each side checks the other's user id with `SO_PEERCRED`.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use oxccl_bootstrap::{Store, descriptors};
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::deadline::{Deadline, timed_out};

/// A name for the next rendezvous of the job `identity`. All ranks start their rendezvous in the
/// same order, so their counters agree.
pub(crate) fn rendezvous_name(identity: &str) -> String {
    static RENDEZVOUS_COUNT: AtomicU64 = AtomicU64::new(0);
    let number = RENDEZVOUS_COUNT.fetch_add(1, Ordering::Relaxed);
    format!("{}-{number}", &blake3::hash(identity.as_bytes()).to_hex()[..32])
}

pub(crate) struct LocalStore {
    name: String,
    server: Option<(Arc<LocalServer>, JoinHandle<()>)>,
}

struct LocalServer {
    listener: UnixListener,
    is_closed: AtomicBool,
}

impl LocalServer {
    fn serve(&self, value: &[u8]) {
        while !self.is_closed.load(Ordering::Acquire) {
            match self.listener.accept() {
                // Ignore write errors: the rendezvous server reports any rank that is missing.
                Ok((mut peer, _)) if is_own_user(&peer) => _ = peer.write_all(value),
                Ok(_) => {}
                Err(error) if descriptors::is_shortage(&error) => {
                    // Record the shortage, so that a later start-up failure can name it.
                    descriptors::note_failure(&error);
                    thread::sleep(Duration::from_millis(10));
                }
                Err(_) => return,
            }
        }
    }
}

impl LocalStore {
    pub(crate) fn new(identity: &str) -> Self {
        Self::named(rendezvous_name(identity))
    }

    pub(crate) fn named(name: String) -> Self {
        Self { name, server: None }
    }

    /// Like [`Store::fetch`], for a value that is known to be published. Fails at once with
    /// [`ErrorKind::ConnectionRefused`] if no server is listening.
    pub(crate) fn fetch_published(
        &self,
        key: &str,
        timeout: Option<Duration>,
    ) -> io::Result<Vec<u8>> {
        let address = self.address(key);
        let deadline = Deadline::after(timeout);
        read_value(deadline.retry(|| try_connect(&address))?, deadline)
    }

    fn address(&self, key: &str) -> String {
        format!("{key}-{}-{}", geteuid().as_raw(), self.name)
    }
}

/// Connects, or returns `None` if the listener's backlog is full. A blocking `connect` would wait
/// for room with no timeout.
fn try_connect(address: &str) -> io::Result<Option<UnixStream>> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match socket.connect(&SockAddr::unix(format!("\0{address}"))?) {
        Ok(()) => socket.set_nonblocking(false).map(|()| Some(socket.into())),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

fn read_value(mut server: UnixStream, deadline: Deadline) -> io::Result<Vec<u8>> {
    if !is_own_user(&server) {
        return Err(io::Error::other("another user holds the job's socket"));
    }
    let mut value = Vec::new();
    server.set_read_timeout(deadline.remaining()?)?;
    server.read_to_end(&mut value).map_err(timed_out)?;
    Ok(value)
}

fn is_own_user(peer: &UnixStream) -> bool {
    oxccl_ip::peer_of_own_user(peer.as_fd()).is_some()
}

impl Store for LocalStore {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(self.address(key))?)?;
        let server = Arc::new(LocalServer { listener, is_closed: AtomicBool::new(false) });
        let own = server.clone();
        let value = value.to_vec();
        let thread = thread::Builder::new().name("oxccl-handoff".into());
        self.server = Some((server, thread.spawn(move || own.serve(&value))?));
        Ok(())
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let address = self.address(key);
        let deadline = Deadline::after(timeout);
        let attempt = || match try_connect(&address) {
            // Rank 0 has not published yet.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            outcome => outcome,
        };
        read_value(deadline.retry(attempt)?, deadline)
    }
}

impl Drop for LocalStore {
    fn drop(&mut self) {
        if let Some((server, thread)) = self.server.take() {
            server.is_closed.store(true, Ordering::Release);
            // SAFETY: `server` keeps the descriptor open. The shutdown makes the thread's `accept`
            // fail.
            unsafe { libc::shutdown(server.listener.as_raw_fd(), libc::SHUT_RDWR) };
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_is_served_until_the_store_is_dropped() {
        let mut server = LocalStore::new(&std::process::id().to_string());
        let mut client = LocalStore { name: server.name.clone(), server: None };
        let brief = Some(Duration::from_millis(20));
        server.publish("key", b"value").unwrap();
        assert_eq!(client.fetch("key", None).unwrap(), b"value");
        assert_eq!(client.fetch("other", brief).unwrap_err().kind(), ErrorKind::TimedOut);
        drop(server);
        assert_eq!(client.fetch("key", brief).unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn fetch_times_out_when_the_server_is_stopped_with_a_full_backlog() {
        let mut client = LocalStore::new(&std::process::id().to_string());
        let address = client.address("key");
        let server = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        server.bind(&SockAddr::unix(format!("\0{address}")).unwrap()).unwrap();
        server.listen(1).unwrap();
        let queued = Vec::from_iter(std::iter::from_fn(|| try_connect(&address).unwrap()));
        let outcome = client.fetch("key", Some(Duration::from_millis(20)));
        assert_eq!((queued.is_empty(), outcome.unwrap_err().kind()), (false, ErrorKind::TimedOut));
    }
}
