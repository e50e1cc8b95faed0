//! The smallest working network plugin: Unix sockets between the ranks of one host.
//!
//! Like any external network, it is preferred to the built-in networks once it is on
//! `OXCCL_PLUGIN_PATH` or in `NCCL_NET_PLUGIN`. To test the fallback to the next network,
//! `OXCCL_DUMMY_FAULT=init` makes it fail to start, and `devices` gives it no adapters.

#![forbid(unsafe_code)]

use std::{
    ffi::OsStr,
    io::{self, ErrorKind, Read, Write},
    os::unix::ffi::OsStrExt,
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, Net, NetDevice, NetProperties, Plugin, Result, Stream,
    StreamConnection,
};
use socket2::{Domain, SockAddr, Socket, Type};

struct Dummy(Vec<NetDevice>);

fn start(host: &Host) -> Result<Box<dyn Net>> {
    match host.setting("DUMMY_FAULT").as_deref() {
        None => Ok(Box::new(Dummy(vec![NetDevice::new("dummy0")]))),
        Some("devices") => Ok(Box::new(Dummy(Vec::new()))),
        Some("init") => Err(Error::new("OXCCL_DUMMY_FAULT told it not to start")),
        Some(other) => {
            Err(Error::new(format!("OXCCL_DUMMY_FAULT is {other:?}, not init or devices")))
        }
    }
}

impl Net for Dummy {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 100, one_way: false, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(self.0.clone())
    }

    fn listen(&self, _device: usize) -> Result<Box<dyn Listener>> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        // With an empty name, the kernel picks an abstract address, which leaves no file behind.
        socket.bind(&SockAddr::unix("")?)?;
        socket.listen(64)?;
        Ok(Box::new(Unix(socket)))
    }

    fn connect(&self, _device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(OsStr::from_bytes(address))?)?;
        Ok(Box::new(StreamConnection::new(Unix(socket))))
    }
}

struct Unix(Socket);

impl Listener for Unix {
    fn address(&self) -> Result<Vec<u8>> {
        Ok([b"\0", self.0.local_addr()?.as_abstract_namespace().unwrap_or_default()].concat())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        match self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            Ok((socket, _)) => Ok(Some(Box::new(StreamConnection::new(Unix(socket))))),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

impl Stream for Unix {}

impl Read for Unix {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Unix {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(buffer, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The plugin, which `plugins/files` builds as a shared object.
pub fn plugin() -> Plugin {
    Plugin::new("dummy").net(start)
}
