//! A plugin with all five parts. Each method logs its arguments, and then answers, fails or
//! panics as the host's setting `MOOD` says.

use std::{
    collections::VecDeque,
    sync::{Mutex, atomic::AtomicU8},
};

use oxccl_sdk::{
    Algorithm, Builder, Call, Connection, DmaBuf, Error, Facts, Handle, Host, Listener, LogLevel,
    MemoryKind, Net, NetBuffer, NetDevice, NetProperties, NetWake, P2p, Plugin, ReceiveBuffer,
    Region, Result, SendBuffer, Shm,
};

pub(crate) struct Puppet {
    pub(crate) host: Host,
    sends: Mutex<VecDeque<SendBuffer>>,
    receives: Mutex<VecDeque<ReceiveBuffer>>,
}

/// Logs the text, and returns early unless the mood is good.
macro_rules! act {
    ($puppet:expr, $($text:tt)*) => { $puppet.act(&format!($($text)*))? };
}

impl Puppet {
    pub(crate) fn new(host: &Host) -> Box<Self> {
        Box::new(Self { host: host.clone(), sends: Mutex::default(), receives: Mutex::default() })
    }

    fn start(host: &Host) -> Result<Box<Self>> {
        let puppet = Self::new(host);
        act!(puppet, "start at {:?}", host.address());
        Ok(puppet)
    }

    pub(crate) fn act(&self, text: &str) -> Result<()> {
        self.host.log(LogLevel::INFO, text);
        match self.host.setting("MOOD").as_deref() {
            Some("fail") => Err(Error::new(format!("{text} failed"))),
            Some("panic") => panic!("{text} broke"),
            _ => Ok(()),
        }
    }

    fn region(&self, size: usize) -> Box<dyn Region> {
        let pages = (0..size.div_ceil(4096)).map(|_| Page([const { AtomicU8::new(7) }; _]));
        Box::new(Pages { pages: pages.collect(), _owner: Self::new(&self.host) })
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        if self.host.setting("MOOD").as_deref() == Some("panic in drop") {
            self.host.log(LogLevel::INFO, "drop");
            panic!("drop broke");
        }
    }
}

#[repr(C, align(4096))]
struct Page([AtomicU8; 4096]);

struct Pages {
    pages: Vec<Page>,
    _owner: Box<Puppet>,
}

// SAFETY: the vector never changes, and its bytes may be written through a shared reference.
unsafe impl Region for Pages {
    fn address(&self) -> *mut u8 {
        self.pages.as_ptr().cast_mut().cast()
    }

    fn size(&self) -> usize {
        size_of_val(&self.pages[..])
    }

    fn handle(&self) -> Handle {
        Handle([self.pages.len() as u8; _])
    }
}

// SAFETY: each region is new memory, and no test takes an attached one for a peer's.
unsafe impl Shm for Puppet {
    fn create(&self, size: usize) -> Result<Box<dyn Region>> {
        act!(self, "create {size}");
        Ok(self.region(size))
    }

    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        act!(self, "attach {handle:?}");
        Ok(self.region(4096))
    }
}

// SAFETY: as for `Shm`, and an exported address is never followed.
unsafe impl P2p for Puppet {
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>> {
        act!(self, "allocate {size}");
        Ok(self.region(size))
    }

    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        act!(self, "map {handle:?}");
        Ok(self.region(4096))
    }

    fn export(&self, address: usize, size: usize) -> Result<Handle> {
        act!(self, "export {address} {size}");
        Ok(Handle([9; _]))
    }

    fn read(&self, handle: &Handle, offset: usize, target: &mut [u8]) -> Result<()> {
        act!(self, "read {handle:?} {offset}");
        target.copy_from_slice(&handle.0[offset..][..target.len()]);
        Ok(())
    }
}

impl Algorithm for Puppet {
    fn name(&self) -> &'static str {
        "strings"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        self.act(&format!("cost {call:?} {facts:?}")).ok().map(|()| 0.25)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        if self.act(&format!("plan {:?} {:?} {}", plan.call(), plan.facts(), plan.rank())).is_ok() {
            plan.send(plan.input(), 0);
        }
    }
}

impl Net for Puppet {
    fn properties(&self) -> NetProperties {
        let one_way = self.act("properties").is_ok();
        NetProperties { priority: -3, one_way, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        act!(self, "devices");
        let mut device = NetDevice::new("wire0");
        (device.pci_path, device.speed) = ("pci0/b".into(), 400_000);
        device.memory = MemoryKind::ALL.into();
        Ok(vec![device])
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        act!(self, "listen {device}");
        Ok(Self::new(&self.host))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        act!(self, "connect {device} {address:?}");
        Ok(Self::new(&self.host))
    }
}

impl Listener for Puppet {
    fn address(&self) -> Result<Vec<u8>> {
        act!(self, "address");
        Ok(vec![0, 255])
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        act!(self, "accept");
        Ok(Some(Self::new(&self.host)))
    }
}

// SAFETY: it uses a buffer only inside its own methods.
unsafe impl Connection for Puppet {
    fn ready(&mut self) -> Result<bool> {
        self.act("ready").map(|()| false)
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        self.act(&format!("register {memory:?}")).map(|()| 41)
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        self.act(&format!("register_dma_buf {memory:?} {source:?}")).map(|()| 42)
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        self.act(&format!("deregister {key}"))
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        act!(self, "post_send {:?} {:?}", buffer.raw(), buffer.bytes());
        self.sends.lock().unwrap().push_back(buffer);
        Ok(())
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        act!(self, "post_receive {:?}", buffer.raw());
        self.receives.lock().unwrap().push_back(buffer);
        Ok(())
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        self.act("poll_send").map(|()| self.sends.lock().unwrap().pop_front())
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        act!(self, "poll_receive");
        Ok(self.receives.lock().unwrap().pop_front().map(|mut buffer| {
            buffer.bytes_mut()[..2].copy_from_slice(b"hi");
            (buffer, 2)
        }))
    }

    fn flush(&mut self, memory: NetBuffer) -> Result<bool> {
        self.act(&format!("flush {memory:?}")).map(|()| false)
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        self.act(&format!("wake {sends}")).ok().map(|()| NetWake { descriptor: 17, writable: true })
    }
}

oxccl_sdk::plugin!(
    Plugin::new("puppet")
        .net(|host| Ok(Puppet::start(host)?))
        .shm(|host| Ok(Puppet::start(host)?))
        .p2p(|host| Ok(Puppet::start(host)?))
        .device(|host| Ok(Puppet::start(host)?))
        .algorithms(|host| Ok(vec![Puppet::start(host)?]))
);
