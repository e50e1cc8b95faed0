//! Who is at the other end of a Unix socket.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::geteuid;

/// The process at the other end of a Unix `socket`, if it belongs to this user. Its id is 0 if it
/// is not in this PID namespace.
pub fn peer_of_own_user(socket: BorrowedFd<'_>) -> Option<u32> {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let place = (&raw mut peer).cast();
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: `SO_PEERCRED` writes a `ucred`, and `place` and `size` describe one.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut size)
    };
    (peer.uid == geteuid().as_raw()).then_some(peer.pid as u32)
}
