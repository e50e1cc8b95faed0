//! Implements the stable ABI's traits for a plugin's [`Net`], [`Listener`] and [`Connection`].

use std::time::Duration;

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{ROption, RSlice, RString, RVec},
};
use oxccl_abi::{
    self as abi, ConnectionBox, DmaBuf, ListenerBox, NetBuffer, NetPeer, NetProperties, NetWake,
    Outcome,
};

use super::PanicGuard;
use crate::{Connection, Listener, Net, NetDevice, ReceiveBuffer, SendBuffer};

impl abi::Net for PanicGuard<Box<dyn Net>> {
    fn name(&self) -> Outcome<ROption<RString>> {
        self.with(|net| Ok(net.name().map(RString::from).into()))
    }

    fn properties(&self) -> Outcome<NetProperties> {
        self.with(|net| Ok(net.properties()))
    }

    fn devices(&self) -> Outcome<RVec<abi::NetDevice>> {
        let stable = |NetDevice { name, pci_path, speed, memory }| abi::NetDevice {
            name: name.into(),
            pci_path: pci_path.into(),
            speed,
            memory: memory.into(),
        };
        self.with(|net| Ok(net.devices()?.into_iter().map(stable).collect()))
    }

    fn listen(&self, device: usize) -> Outcome<ListenerBox> {
        self.with(|net| net.listen(device))
            .map(|new| ListenerBox::from_value(self.child(new), TD_Opaque))
    }

    fn connect(&self, device: usize, address: RSlice<'_, u8>) -> Outcome<ConnectionBox> {
        self.with(|net| net.connect(device, &address))
            .map(|new| ConnectionBox::from_value(self.child(new), TD_Opaque))
    }

    fn first_panic(&self) -> ROption<RString> {
        self.first_panic.as_ref().and_then(|first| first.get().cloned()).into()
    }

    fn is_ip(&self) -> bool {
        // A panic is recorded, and the runtime then never uses the network.
        self.with(|net| Ok(net.is_ip())).unwrap_or(true)
    }

    fn listen_for(&self, device: usize, peer: &NetPeer) -> Outcome<ListenerBox> {
        self.with(|net| net.listen_for(device, peer))
            .map(|new| ListenerBox::from_value(self.child(new), TD_Opaque))
    }

    fn connect_to(
        &self,
        device: usize,
        address: RSlice<'_, u8>,
        peer: &NetPeer,
    ) -> Outcome<ConnectionBox> {
        self.with(|net| net.connect_to(device, &address, peer))
            .map(|new| ConnectionBox::from_value(self.child(new), TD_Opaque))
    }

    fn needs_patience(&self) -> bool {
        self.with(|net| Ok(net.needs_patience())).unwrap_or(false)
    }
}

impl abi::Listener for PanicGuard<Box<dyn Listener>> {
    fn address(&self) -> Outcome<RVec<u8>> {
        self.with(|listener| Ok(listener.address()?.into()))
    }

    fn accept(&mut self) -> Outcome<ROption<ConnectionBox>> {
        let accepted = self.with_mut(|listener| listener.accept());
        accepted
            .map(|new| new.map(|new| ConnectionBox::from_value(self.child(new), TD_Opaque)).into())
    }
}

impl abi::Connection for PanicGuard<Box<dyn Connection>> {
    fn ready(&mut self) -> Outcome<bool> {
        self.with_mut(|connection| connection.ready())
    }

    unsafe fn register(&mut self, buffer: NetBuffer) -> Outcome<u64> {
        self.with_mut(|connection| connection.register(buffer))
    }

    unsafe fn register_dma_buf(&mut self, buffer: NetBuffer, source: DmaBuf) -> Outcome<u64> {
        self.with_mut(|connection| connection.register_dma_buf(buffer, source))
    }

    fn deregister(&mut self, key: u64) -> Outcome<()> {
        self.with_mut(|connection| connection.deregister(key))
    }

    unsafe fn post_send(&mut self, buffer: NetBuffer) -> Outcome<()> {
        self.with_mut(|connection| connection.post_send(SendBuffer(buffer)))
    }

    unsafe fn post_receive(&mut self, buffer: NetBuffer) -> Outcome<()> {
        self.with_mut(|connection| connection.post_receive(ReceiveBuffer(buffer)))
    }

    fn poll_send(&mut self) -> Outcome<usize> {
        self.with_mut(|connection| {
            let mut completed = 0;
            while connection.poll_send()?.is_some() {
                completed += 1;
            }
            Ok(completed)
        })
    }

    fn poll_receive(&mut self) -> Outcome<ROption<usize>> {
        self.with_mut(|connection| Ok(connection.poll_receive()?.map(|(_, size)| size).into()))
    }

    fn flush(&mut self, buffer: NetBuffer) -> Outcome<bool> {
        self.with_mut(|connection| connection.flush(buffer))
    }

    fn wake(&mut self, sends: bool) -> Outcome<ROption<NetWake>> {
        self.with_mut(|connection| Ok(connection.wake(sends).into()))
    }

    fn run_timers(&mut self) -> Outcome<ROption<u64>> {
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        self.with_mut(|connection| Ok(connection.run_timers()?.map(nanoseconds).into()))
    }

    fn bytes_received(&mut self) -> Outcome<u64> {
        self.with_mut(|connection| Ok(connection.bytes_received()))
    }
}
