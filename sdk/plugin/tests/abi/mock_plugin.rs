//! A plugin with all five components. Each method logs its arguments, and then answers, fails or
//! panics as the host's setting `MODE` says.

use std::{
    collections::VecDeque,
    sync::{Mutex, atomic::AtomicU8},
};

use oxccl_sdk::{
    Algorithm, Builder, Call, Connection, DmaBuf, Error, Facts, Handle, Host, Listener, LogLevel,
    MemoryKind, Net, NetBuffer, NetDevice, NetProperties, NetWake, P2p, Plugin, ReceiveBuffer,
    Region, Result, SendBuffer, Shm,
};

pub(crate) struct MockPlugin {
    pub(crate) host: Host,
    sends: Mutex<VecDeque<SendBuffer>>,
    receives: Mutex<VecDeque<ReceiveBuffer>>,
}

/// Logs the text, and returns early unless the mode is good.
macro_rules! log_call {
    ($plugin:expr, $($text:tt)*) => { $plugin.log_call(&format!($($text)*))? };
}

impl MockPlugin {
    pub(crate) fn new(host: &Host) -> Box<Self> {
        Box::new(Self { host: host.clone(), sends: Mutex::default(), receives: Mutex::default() })
    }

    fn start(host: &Host) -> Result<Box<Self>> {
        let plugin = Self::new(host);
        log_call!(plugin, "start at {:?}", host.address());
        Ok(plugin)
    }

    pub(crate) fn log_call(&self, text: &str) -> Result<()> {
        self.host.log(LogLevel::INFO, text);
        match self.host.setting("MODE").as_deref() {
            Some("fail") => Err(Error::new(format!("{text} failed"))),
            Some("panic") => panic!("{text} broke"),
            _ => Ok(()),
        }
    }

    fn region(&self, size: usize) -> Box<dyn Region> {
        let pages = (0..size.div_ceil(4096)).map(|_| Page([const { AtomicU8::new(7) }; _]));
        Box::new(MockPages { pages: pages.collect(), _owner: Self::new(&self.host) })
    }
}

impl Drop for MockPlugin {
    fn drop(&mut self) {
        if self.host.setting("MODE").as_deref() == Some("panic in drop") {
            self.host.log(LogLevel::INFO, "drop");
            panic!("drop broke");
        }
    }
}

#[repr(C, align(4096))]
struct Page([AtomicU8; 4096]);

struct MockPages {
    pages: Vec<Page>,
    _owner: Box<MockPlugin>,
}

// SAFETY: the vector never changes, and its bytes may be written through a shared reference.
unsafe impl Region for MockPages {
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
unsafe impl Shm for MockPlugin {
    fn create(&self, size: usize) -> Result<Box<dyn Region>> {
        log_call!(self, "create {size}");
        Ok(self.region(size))
    }

    fn attach(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        log_call!(self, "attach {handle:?}");
        Ok(self.region(4096))
    }
}

// SAFETY: as for `Shm`, and an exported address is never followed.
unsafe impl P2p for MockPlugin {
    fn allocate(&self, size: usize) -> Result<Box<dyn Region>> {
        log_call!(self, "allocate {size}");
        Ok(self.region(size))
    }

    fn map(&self, handle: &Handle) -> Result<Box<dyn Region>> {
        log_call!(self, "map {handle:?}");
        Ok(self.region(4096))
    }

    fn export(&self, address: usize, size: usize) -> Result<Handle> {
        log_call!(self, "export {address} {size}");
        Ok(Handle([9; _]))
    }

    fn read(&self, handle: &Handle, offset: usize, target: &mut [u8]) -> Result<()> {
        log_call!(self, "read {handle:?} {offset}");
        target.copy_from_slice(&handle.0[offset..][..target.len()]);
        Ok(())
    }
}

impl Algorithm for MockPlugin {
    fn name(&self) -> &'static str {
        "strings"
    }

    fn cost(&self, call: &Call<'_>, facts: &Facts<'_>) -> Option<f64> {
        self.log_call(&format!("cost {call:?} {facts:?}")).ok().map(|()| 0.25)
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        if self
            .log_call(&format!("plan {:?} {:?} {}", plan.call(), plan.facts(), plan.rank()))
            .is_ok()
        {
            plan.send(plan.input(), 0);
        }
    }
}

impl Net for MockPlugin {
    fn properties(&self) -> NetProperties {
        let one_way = self.log_call("properties").is_ok();
        NetProperties { priority: -3, one_way, needs_registration: false }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        log_call!(self, "devices");
        let mut device = NetDevice::new("wire0");
        device.pci_path = "pci0/b".into();
        device.speed = 400_000;
        device.memory = MemoryKind::ALL.into();
        Ok(vec![device])
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        log_call!(self, "listen {device}");
        Ok(Self::new(&self.host))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        log_call!(self, "connect {device} {address:?}");
        Ok(Self::new(&self.host))
    }
}

impl Listener for MockPlugin {
    fn address(&self) -> Result<Vec<u8>> {
        log_call!(self, "address");
        Ok(vec![0, 255])
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        log_call!(self, "accept");
        Ok(Some(Self::new(&self.host)))
    }
}

// SAFETY: it uses a buffer only inside its own methods.
unsafe impl Connection for MockPlugin {
    fn ready(&mut self) -> Result<bool> {
        self.log_call("ready").map(|()| false)
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        self.log_call(&format!("register {memory:?}")).map(|()| 41)
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        self.log_call(&format!("register_dma_buf {memory:?} {source:?}")).map(|()| 42)
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        self.log_call(&format!("deregister {key}"))
    }

    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        log_call!(self, "post_send {:?} {:?}", buffer.raw(), buffer.bytes());
        self.sends.lock().unwrap().push_back(buffer);
        Ok(())
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        log_call!(self, "post_receive {:?}", buffer.raw());
        self.receives.lock().unwrap().push_back(buffer);
        Ok(())
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        self.log_call("poll_send").map(|()| self.sends.lock().unwrap().pop_front())
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        log_call!(self, "poll_receive");
        Ok(self.receives.lock().unwrap().pop_front().map(|mut buffer| {
            buffer.bytes_mut()[..2].copy_from_slice(b"hi");
            (buffer, 2)
        }))
    }

    fn flush(&mut self, memory: NetBuffer) -> Result<bool> {
        self.log_call(&format!("flush {memory:?}")).map(|()| false)
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        self.log_call(&format!("wake {sends}"))
            .ok()
            .map(|()| NetWake { descriptor: 17, writable: true })
    }
}

oxccl_sdk::plugin!(
    Plugin::new("mock")
        .net(|host| Ok(MockPlugin::start(host)?))
        .shm(|host| Ok(MockPlugin::start(host)?))
        .p2p(|host| Ok(MockPlugin::start(host)?))
        .device(|host| Ok(MockPlugin::start(host)?))
        .algorithms(|host| Ok(vec![MockPlugin::start(host)?]))
);
