//! An example network for oxccl: packets over Unix sockets, between the ranks of one host.
//!
//! To adapt it, replace the sockets. If your transport is a byte stream, implement `Stream` instead
//! of [`Messages`]. If an adapter reads and writes buffers by itself, implement [`Connection`].

#![forbid(unsafe_code)]

use std::{
    io::{IoSlice, IoSliceMut},
    os::fd::{AsRawFd, OwnedFd},
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, MessageConnection, Messages, Net, NetDevice, NetProperties,
    NetWake, Plugin, Result,
};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, ReturnFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType},
};

/// The name for `NCCL_NET`.
const NAME: &str = "packets";

/// The most bytes of a message in one packet.
const PACKET: usize = 32 << 10;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

oxccl_sdk::plugin!(Plugin::new(NAME).net(start));

/// Starts the network. After an error, oxccl tries the next network.
pub fn start(_host: &Host) -> Result<Box<dyn Net>> {
    Ok(Box::new(Network))
}

struct Network;

fn socket() -> Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// A system call's result, or `None` if the call would have blocked.
fn nonblocking<T>(result: rustix::io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Net for Network {
    fn properties(&self) -> NetProperties {
        // This priority puts it before RDMA and TCP.
        NetProperties { priority: 100, one_way: false, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(vec![NetDevice::new(format!("{NAME}0"))])
    }

    fn listen(&self, _device: usize) -> Result<Box<dyn Listener>> {
        let socket = socket()?;
        // The kernel picks an abstract name, which leaves no file behind.
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::listen(&socket, 16)?;
        Ok(Box::new(PacketListener(socket)))
    }

    fn connect(&self, _device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let socket = socket()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(address)?)?;
        Ok(connection(socket))
    }
}

struct PacketListener(OwnedFd);

impl Listener for PacketListener {
    fn address(&self) -> Result<Vec<u8>> {
        let address = SocketAddrUnix::try_from(net::getsockname(&self.0)?)?;
        Ok(address.abstract_name().unwrap_or_default().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(nonblocking(net::accept_with(&self.0, FLAGS))?.map(connection))
    }
}

fn connection(socket: OwnedFd) -> Box<dyn Connection> {
    Box::new(MessageConnection::new(Packets { socket, sent: 0, received: 0 }))
}

/// Each packet starts with a byte that says whether it is the last of its message.
struct Packets {
    socket: OwnedFd,
    /// The bytes of the current message that have been sent, and received.
    sent: usize,
    received: usize,
}

impl Messages for Packets {
    fn send(&mut self, message: &[u8]) -> Result<bool> {
        loop {
            let end = message.len().min(self.sent + PACKET);
            let is_last = [u8::from(end == message.len())];
            let packet = [IoSlice::new(&is_last), IoSlice::new(&message[self.sent..end])];
            // Without this flag, a peer's death could end the process.
            let flags = SendFlags::NOSIGNAL;
            match nonblocking(net::sendmsg(&self.socket, &packet, &mut Default::default(), flags))?
            {
                None => return Ok(false),
                Some(_) if end < message.len() => self.sent = end,
                Some(_) => break,
            }
        }
        self.sent = 0;
        Ok(true)
    }

    fn receive(&mut self, room: &mut [u8]) -> Result<Option<usize>> {
        let mut is_last = [0];
        while is_last == [0] {
            let parts = &mut [&mut is_last, &mut room[self.received..]].map(IoSliceMut::new);
            let result =
                net::recvmsg(&self.socket, parts, &mut Default::default(), net::RecvFlags::empty());
            let Some(packet) = nonblocking(result)? else { return Ok(None) };
            if packet.bytes == 0 {
                return Err(Error::new("the peer closed the connection"));
            } else if packet.flags.contains(ReturnFlags::TRUNC) {
                return Err(Error::new("a message is larger than its buffer"));
            }
            self.received += packet.bytes - 1;
        }
        Ok(Some(std::mem::take(&mut self.received)))
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        Some(NetWake { descriptor: self.socket.as_raw_fd(), writable: sends })
    }
}

#[test]
fn it_passes_the_conformance_check() {
    oxccl_sdk::check::Check::linked(&ENTRY).assert();
}
