//! Abstract Unix sockets between the processes of one user.
//!
//! Such a socket leaves no file behind, and reaches across user, mount and PID namespaces. Anyone
//! in the network namespace may connect to it or take its name, so both ends check the other's user.

use std::{future::poll_fn, io, os::fd::AsFd, time::Duration};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{UnixListener, UnixStream};

use crate::fork::CloseOnFork;

pub(crate) type LocalListener = CloseOnFork<UnixListener>;
pub(crate) type LocalStream = CloseOnFork<UnixStream>;

fn open(name: &str) -> io::Result<(Socket, SockAddr)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    Ok((socket, SockAddr::unix(format!("\0{name}"))?))
}

/// Listens at `name`. It must run on the bootstrap thread.
pub(crate) fn listen(name: &str) -> io::Result<LocalListener> {
    CloseOnFork::new(|| {
        let (socket, address) = open(name)?;
        socket.bind(&address)?;
        socket.listen(128)?;
        UnixListener::from_std(socket.into())
    })
}

/// Waits for a client of this user. Cancelling the wait loses no client.
pub(crate) async fn accept(listener: &LocalListener) -> LocalStream {
    loop {
        let accepted = poll_fn(|context| {
            CloseOnFork::poll_new(|| listener.poll_accept(context).map_ok(|(stream, _)| stream))
        });
        match accepted.await {
            Ok(client) if oxccl_ip::peer_of_own_user(client.as_fd()).is_some() => return client,
            Ok(_) => tokio::task::yield_now().await,
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// Connects to a listener of this user, without waiting for it to accept. The socket is
/// non-blocking.
pub(crate) fn connect(name: &str) -> io::Result<Socket> {
    let (socket, address) = open(name)?;
    socket.connect(&address)?;
    oxccl_ip::peer_of_own_user(socket.as_fd()).ok_or(io::ErrorKind::PermissionDenied)?;
    Ok(socket)
}
