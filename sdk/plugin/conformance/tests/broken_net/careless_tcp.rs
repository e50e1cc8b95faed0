//! TCP that binds, or announces, 0.0.0.0. Its sockets take traffic from the loopback interface only.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream},
};

use oxccl_sdk::{
    Connection, Listener, Net, NetDevice, NetProperties, Result, Stream, StreamConnection,
};
use socket2::{Domain, Socket, Type};

use crate::common::has;

const ANY: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

pub(crate) struct Tcp(pub(crate) IpAddr);

struct Port(TcpListener, SocketAddr);

struct Bytes(TcpStream);

impl Read for Bytes {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Bytes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Bytes {}

fn connection(stream: TcpStream) -> Result<Box<dyn Connection>> {
    stream.set_nonblocking(true)?;
    Ok(Box::new(StreamConnection::new(Bytes(stream))))
}

impl Net for Tcp {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 100, one_way: false, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(vec![NetDevice::new("lo")])
    }

    fn listen(&self, _device: usize) -> Result<Box<dyn Listener>> {
        let (bound, announced) =
            if has("binds_any_address") { (ANY, self.0) } else { (self.0, ANY) };
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        socket.bind_device(Some(b"lo"))?;
        socket.bind(&SocketAddr::new(bound, 0).into())?;
        socket.listen(1)?;
        let listener = TcpListener::from(socket);
        let address = SocketAddr::new(announced, listener.local_addr()?.port());
        Ok(Box::new(Port(listener, address)))
    }

    fn connect(&self, _device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        connection(TcpStream::connect(str::from_utf8(address)?)?)
    }
}

impl Listener for Port {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.1.to_string().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        self.0.accept().ok().map(|(stream, _)| connection(stream)).transpose()
    }
}
