//! Passes the files of [`SharedPages`](super::SharedPages) to peers that cannot open them through
//! `/proc`, such as peers in another user namespace.
//!
//! While a process has such pages, one thread serves them on an abstract Unix socket, which leaves
//! no file behind. Anyone can list the socket's name. So a client must belong to the same user, and
//! must send the pages' random token, which only their handle holds.

use std::{
    collections::HashMap,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    thread::{self, JoinHandle},
    time::Duration,
};

use oxccl_ip::peer_of_own_user;
use oxccl_os::{PerProcess, Process, lock};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, retry_on_intr},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    rand::{GetRandomFlags, getrandom},
};
use socket2::{Domain, SockAddr, Socket, Type};

/// The random part of a server's address.
pub(super) type ServerName = [u8; 16];
type Token = [u64; 2];
type Files = Mutex<HashMap<Token, Arc<OwnedFd>>>;

/// How long a client waits for a server, whose process may be stopped.
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may keep the others waiting before it has sent its token.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(1);

static SERVER: PerProcess<Mutex<Weak<Server>>> = PerProcess::new();

/// Serves one file until it is dropped.
#[derive(Debug)]
pub(super) struct ServedFile {
    server: Arc<Server>,
    token: Token,
}

#[derive(Debug)]
struct Server {
    name: ServerName,
    listener: Arc<Socket>,
    files: Arc<Files>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

impl ServedFile {
    pub(super) fn new(token: Token, file: Arc<OwnedFd>) -> io::Result<Self> {
        let mut latest = lock(SERVER.get());
        let server = latest.upgrade().map_or_else(|| Server::start().map(Arc::new), Ok)?;
        *latest = Arc::downgrade(&server);
        lock(&server.files).insert(token, file);
        Ok(Self { server, token })
    }

    pub(super) fn server_name(&self) -> ServerName {
        self.server.name
    }
}

impl Drop for ServedFile {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that the child does not have.
        if self.server.process.is_current() {
            lock(&self.server.files).remove(&self.token);
        }
    }
}

impl Server {
    fn start() -> io::Result<Self> {
        let mut name = ServerName::default();
        getrandom(&mut name[..], GetRandomFlags::empty())?;
        let listener = Arc::new(Socket::new(Domain::UNIX, Type::STREAM, None)?);
        listener.bind(&address(name)?)?;
        listener.listen(1024)?;
        let files = Arc::<Files>::default();
        let shared = (listener.clone(), files.clone());
        let thread = thread::Builder::new().name("oxccl-memory".into()).stack_size(64 << 10);
        let thread = Some(thread.spawn(move || serve(&shared.0, &shared.1))?);
        Ok(Self { name, listener, files, thread, process: Process::current() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child shares the socket, and has no such thread.
        if self.process.is_current() && self.listener.shutdown(Shutdown::Both).is_ok() {
            thread.map(JoinHandle::join);
        } else {
            std::mem::forget(thread);
        }
    }
}

fn address(name: ServerName) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0oxccl-memory-{:032x}", u128::from_le_bytes(name)))
}

/// Answers clients until the listener is shut down.
fn serve(listener: &Socket, files: &Files) {
    loop {
        // A blocking `accept` would hold a descriptor for the whole wait.
        let mut watched = [PollFd::new(listener, PollFlags::IN)];
        if poll(&mut watched, None) == Err(Errno::INTR) {
            continue;
        }
        if watched[0].revents().contains(PollFlags::HUP) {
            return;
        }
        match listener.accept() {
            // The client reports a failure.
            Ok((client, _)) => drop(answer(&client, files)),
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn answer(mut client: &Socket, files: &Files) -> io::Result<()> {
    peer_of_own_user(client.as_fd()).ok_or(ErrorKind::PermissionDenied)?;
    let mut token = Token::default();
    client.set_read_timeout(Some(TOKEN_TIMEOUT))?;
    client.read_exact(bytemuck::bytes_of_mut(&mut token))?;
    let file = lock(files).get(&token).cloned().ok_or(ErrorKind::NotFound)?;

    let descriptors = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(client, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Gets the file that has `token` from the server `name`.
pub(super) fn fetch(name: ServerName, token: Token) -> io::Result<OwnedFd> {
    // The server drops a client that was stopped or starved before it sent the token.
    fetch_once(name, token).or_else(|error| match error.kind() {
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::Interrupted => {
            fetch_once(name, token)
        }
        _ => Err(error),
    })
}

fn fetch_once(name: ServerName, token: Token) -> io::Result<OwnedFd> {
    let server = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    server.set_write_timeout(Some(FETCH_TIMEOUT))?;
    server.set_read_timeout(Some(FETCH_TIMEOUT))?;
    server.connect(&address(name)?)?;
    peer_of_own_user(server.as_fd()).ok_or_else(|| io::Error::other("it is another user's"))?;
    rustix::net::send(&server, bytemuck::bytes_of(&token), SendFlags::NOSIGNAL)?;

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let receive =
        || rustix::net::recvmsg(&server, &mut [IoSliceMut::new(&mut [0])], &mut control, flags);
    match retry_on_intr(receive) {
        Err(Errno::AGAIN) => {
            return Err(io::Error::other("it does not answer, and may be stopped"));
        }
        received => received?,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| io::Error::other("it no longer has that memory"))
}
