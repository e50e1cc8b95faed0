//! Carries the id between the ranks of one host, where the launcher cannot keep a secret.
//!
//! Rank 0 serves it on an abstract Unix socket, which leaves no file behind. Anyone may connect to
//! such a socket or take its name, so each side asks the kernel who the other is.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::AsRawFd,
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

/// A name for this meeting of the job `identity`. Ranks start their meetings in the same order.
pub(crate) fn meeting_name(identity: &str) -> String {
    static MEETINGS: AtomicU64 = AtomicU64::new(0);
    let number = MEETINGS.fetch_add(1, Ordering::Relaxed);
    format!("{}-{number}", &blake3::hash(identity.as_bytes()).to_hex()[..32])
}

pub(crate) struct Handoff {
    name: String,
    server: Option<(Arc<Server>, JoinHandle<()>)>,
}

struct Server {
    listener: UnixListener,
    is_closed: AtomicBool,
}

impl Server {
    fn serve(&self, value: &[u8]) {
        while !self.is_closed.load(Ordering::Acquire) {
            match self.listener.accept() {
                // A rank that has gone is missed at the rendezvous server.
                Ok((mut peer, _)) if is_own_user(&peer) => _ = peer.write_all(value),
                Ok(_) => {}
                Err(error) if descriptors::is_shortage(&error) => {
                    // If this lasts, start-up fails here, and the callers can then be told why.
                    descriptors::note_failure(&error);
                    thread::sleep(Duration::from_millis(10));
                }
                Err(_) => return,
            }
        }
    }
}

impl Handoff {
    pub(crate) fn new(identity: &str) -> Self {
        Self::named(meeting_name(identity))
    }

    pub(crate) fn named(name: String) -> Self {
        Self { name, server: None }
    }

    /// As [`Store::fetch`], for a value that is known to have been published. If nobody listens,
    /// it fails at once with [`ErrorKind::ConnectionRefused`].
    pub(crate) fn fetch_published(
        &self,
        key: &str,
        timeout: Option<Duration>,
    ) -> io::Result<Vec<u8>> {
        let (address, deadline) = (self.address(key), Deadline::after(timeout));
        read_value(deadline.retry(|| knock(&address))?, deadline)
    }

    fn address(&self, key: &str) -> String {
        format!("{key}-{}-{}", geteuid().as_raw(), self.name)
    }
}

/// Connects, unless the listener's queue is full. A blocking call would wait for room, with no
/// limit.
fn knock(address: &str) -> io::Result<Option<UnixStream>> {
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
    server.set_read_timeout(deadline.left()?)?;
    server.read_to_end(&mut value).map_err(timed_out)?;
    Ok(value)
}

fn is_own_user(peer: &UnixStream) -> bool {
    let mut who = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let (place, mut size) = ((&raw mut who).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the option is a `ucred`, and it is given room for one.
    unsafe {
        libc::getsockopt(peer.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut size)
    };
    who.uid == geteuid().as_raw()
}

impl Store for Handoff {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(self.address(key))?)?;
        let server = Arc::new(Server { listener, is_closed: AtomicBool::new(false) });
        let (own, value) = (server.clone(), value.to_vec());
        let thread = thread::Builder::new().name("oxccl-handoff".into());
        self.server = Some((server, thread.spawn(move || own.serve(&value))?));
        Ok(())
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let (address, deadline) = (self.address(key), Deadline::after(timeout));
        let attempt = || match knock(&address) {
            // Rank 0 has yet to publish.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
            outcome => outcome,
        };
        read_value(deadline.retry(attempt)?, deadline)
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        if let Some((server, thread)) = self.server.take() {
            server.is_closed.store(true, Ordering::Release);
            // SAFETY: the descriptor is open. This makes the thread's `accept` fail.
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
        let mut server = Handoff::new(&std::process::id().to_string());
        let mut client = Handoff { name: server.name.clone(), server: None };
        let brief = Some(Duration::from_millis(20));
        server.publish("key", b"value").unwrap();
        assert_eq!(client.fetch("key", None).unwrap(), b"value");
        assert_eq!(client.fetch("other", brief).unwrap_err().kind(), ErrorKind::TimedOut);
        drop(server);
        assert_eq!(client.fetch("key", brief).unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[test]
    fn a_server_that_is_stopped_with_its_queue_full_is_given_up_in_time() {
        let mut client = Handoff::new(&std::process::id().to_string());
        let (address, server) =
            (client.address("key"), Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        server.bind(&SockAddr::unix(format!("\0{address}")).unwrap()).unwrap();
        server.listen(1).unwrap();
        let queued = Vec::from_iter(std::iter::from_fn(|| knock(&address).unwrap()));
        let outcome = client.fetch("key", Some(Duration::from_millis(20)));
        assert_eq!((queued.is_empty(), outcome.unwrap_err().kind()), (false, ErrorKind::TimedOut));
    }
}
