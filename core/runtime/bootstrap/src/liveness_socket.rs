//! How a rank proves that another rank on its host has ended.
//!
//! Each rank binds an abstract Unix socket, its liveness socket, for as long as it is in the job.
//! The kernel frees the name when the process ends, and no firewall or stopped process can make the
//! name look free. Names belong to a network namespace, so only ranks that share a namespace can
//! see each other's sockets.
//!
//! The socket also serves the job's [directory](crate::directory) to processes of the same user.

use std::fs;
use std::io;

use crate::handshake::Token;
use crate::local_socket::{self, LocalListener, LocalStream};

/// What the name of every liveness socket starts with.
pub(crate) const NAME_PREFIX: &str = "oxccl-rank-";

/// Identifies one network namespace of one running kernel.
pub(crate) type Namespace = [u8; 16];

pub(crate) struct LivenessSocket {
    pub(crate) namespace: Namespace,
    listener: LocalListener,
}

impl LivenessSocket {
    /// Binds the socket of the rank that has `token`, in the calling thread's namespace.
    pub(crate) fn bind(token: &Token) -> io::Result<LivenessSocket> {
        let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let link = fs::read_link("/proc/thread-self/ns/net")?;
        let mut namespace = Namespace::default();
        let mut hasher = blake3::Hasher::new();
        hasher.update(kernel.as_bytes()).update(link.as_os_str().as_encoded_bytes());
        hasher.finalize_xof().fill(&mut namespace);
        Ok(LivenessSocket { namespace, listener: local_socket::listen(&name(token))? })
    }
}

/// Waits for a process of this user to connect to the `socket`, if there is a socket.
pub(crate) async fn accept(socket: Option<&LivenessSocket>) -> LocalStream {
    match socket {
        Some(socket) => local_socket::accept(&socket.listener).await,
        None => std::future::pending().await,
    }
}

/// Whether the socket of the rank that has `token` is certainly gone from this namespace.
pub(crate) fn is_released(token: &Token) -> bool {
    let probe = local_socket::connect(&name(token));
    probe.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Anyone on the host can list these names, so they do not show the token.
fn name(token: &Token) -> String {
    format!("{NAME_PREFIX}{}", &blake3::hash(token).to_hex()[..32])
}
