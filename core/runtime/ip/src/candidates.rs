//! The order and the pace in which a connection tries a listener's addresses.

use std::{net::SocketAddr, time::Duration};

/// The most addresses that a rank tells its peers.
pub const MAX_ADDRESSES: usize = 16;

/// How long the best address is tried alone, unless it fails. TCP repeats a lost SYN after a
/// second, and one lost packet must not move a job to a slower network.
pub const HEAD_START: Duration = Duration::from_millis(1200);

/// How long each further address is tried before the next joins it.
pub const STAGGER: Duration = Duration::from_millis(50);

/// Separates the addresses of a listener on another host that this host has too, and keeps the order
/// of both parts. Those lead back to this host, as the address of `docker0` does. If this host has
/// all the addresses, then the listener is here, and the second part is empty.
pub fn split_off_own(addresses: &[SocketAddr]) -> (Vec<SocketAddr>, Vec<SocketAddr>) {
    if addresses.len() < 2 {
        return (addresses.to_vec(), Vec::new());
    }
    // An interface that is not running keeps its address too.
    let here = if_addrs::get_if_addrs().unwrap_or_default();
    let is_own = |address: &SocketAddr| {
        address.ip().is_loopback() || here.iter().any(|interface| interface.ip() == address.ip())
    };
    let (own, others): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(is_own);
    if others.is_empty() { (own, others) } else { (others, own) }
}
