//! Acts as NCCL towards a network that accepts device memory, which the dummy network does not.

use std::{collections::VecDeque, ffi::CStr, ptr::null_mut, sync::Mutex};

use super::*;
use crate::{
    Connection, DmaBuf, Listener, MemoryKind, NET_QUEUE, Net, NetBuffer, NetDevice, NetProperties,
    ReceiveBuffer, SendBuffer,
};

static CALLS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn record(call: String) -> usize {
    let mut calls = CALLS.lock().unwrap();
    calls.push(call);
    calls.len()
}

/// A network that records its calls. Connections and flushes are ready on the second poll, and
/// every receive fills half of its buffer.
#[derive(Default)]
struct RecordingNet {
    was_asked: bool,
    receives: Mutex<VecDeque<ReceiveBuffer>>,
}

impl Exported for RecordingNet {
    fn plugin() -> Plugin {
        Plugin::new("recorder").net(|_| Ok(Box::new(Self::default())))
    }
}

impl Net for RecordingNet {
    fn properties(&self) -> NetProperties {
        NetProperties { priority: 0, one_way: true, needs_registration: true }
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        let pci_path = "/sys/devices/somewhere".into();
        let memory = MemoryKind::ALL.into();
        Ok(vec![NetDevice { name: "card".into(), pci_path, speed: 400_000, memory }])
    }

    fn listen(&self, _: usize) -> Result<Box<dyn Listener>> {
        Ok(Box::new(Self::default()))
    }

    fn connect(&self, _: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        record(format!("connect {address:?}"));
        Ok(Box::new(Self::default()))
    }
}

impl Listener for RecordingNet {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(vec![1, 2, 3])
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(Some(Box::new(Self::default())))
    }
}

// SAFETY: the connection never accesses a buffer.
unsafe impl Connection for RecordingNet {
    fn ready(&mut self) -> Result<bool> {
        Ok(std::mem::replace(&mut self.was_asked, true))
    }

    fn register(&mut self, memory: NetBuffer) -> Result<u64> {
        Ok(record(format!("register {}", memory.kind)) as u64)
    }

    fn register_dma_buf(&mut self, memory: NetBuffer, source: DmaBuf) -> Result<u64> {
        Ok(record(format!("register {} {} {}", memory.kind, source.descriptor, source.offset))
            as u64)
    }

    fn deregister(&mut self, key: u64) -> Result<()> {
        record(format!("deregister {key}"));
        Ok(())
    }

    fn post_send(&mut self, _: SendBuffer) -> Result<()> {
        panic!("it cannot send")
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.receives.get_mut().unwrap().push_back(buffer);
        Ok(())
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        Ok(None)
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        let receives = self.receives.get_mut().unwrap();
        let size = receives.front().map(|buffer| buffer.raw().size / 2);
        Ok(receives.pop_front().zip(size))
    }

    fn flush(&mut self, NetBuffer { kind, size, key, .. }: NetBuffer) -> Result<bool> {
        Ok(record(format!("flush {size} of {kind} {key}")).is_multiple_of(2))
    }
}

#[test]
fn device_memory_flushes_and_full_queues_reach_nccl() {
    let table = table::<RecordingNet, 6>(c"recorder");
    let ok = |status| assert_eq!(status, SUCCESS);
    let [mut listener, mut sender, mut receiver, mut region, mut request] = [null_mut(); 5];
    let mut handle = [0; HANDLE_BYTES];
    let mut room = NetDeviceProperties::default();
    let at = &mut null_mut();
    let room = (&raw mut room).cast();
    // SAFETY: the calls follow NCCL's plugin contract, and the network never accesses a buffer.
    unsafe {
        ok(table.init.v6.unwrap()(None));
        assert_eq!(table.properties.unwrap()(1, room), SYSTEM_ERROR);
        ok(table.properties.unwrap()(0, room));
        let properties = NetDeviceProperties::read(room, 6);
        assert_eq!((properties.memory, properties.speed), (7, 400_000));
        assert_eq!(CStr::from_ptr(properties.pci_path), c"/sys/devices/somewhere");

        ok(table.listen.v6.unwrap()(0, handle.as_mut_ptr(), &mut listener));
        for is_first in [true, false] {
            ok(table.connect.v6.unwrap()(0, handle.as_mut_ptr(), &mut sender));
            ok(table.accept.v6.unwrap()(listener, &mut receiver));
            assert_eq!([sender.is_null(), receiver.is_null()], [is_first; 2]);
        }
        ok(table.close_listen.unwrap()(listener));

        ok(table.register_dma_buf.unwrap()(receiver, *at, 900, DEVICE_MEMORY, 64, 5, &mut region));
        let receive = |count, mut size| {
            let mut request = null_mut();
            let receive = table.receive.v6.unwrap();
            (
                receive(
                    receiver,
                    count,
                    &mut null_mut(),
                    &mut size,
                    &mut 0,
                    &mut { region },
                    &mut request,
                ),
                request,
            )
        };
        let test = |request| {
            let mut done = 0;
            let mut size = 0;
            ok(table.test.unwrap()(request, &mut done, &mut size));
            (done != 0).then_some(size)
        };
        assert_eq!(receive(2, 8).0, SYSTEM_ERROR);
        let requests: Vec<_> = (0..NET_QUEUE as c_int).map(|n| (n, receive(1, 2 * n).1)).collect();
        assert_eq!(receive(1, 8), (SUCCESS, null_mut()));
        requests.into_iter().rev().for_each(|(n, request)| assert_eq!(test(request), Some(n)));
        ok(table.flush.unwrap()(receiver, 1, at, &mut 30, &mut region, &mut request));
        assert_eq!([test(request), test(request)], [None, Some(30)]);
        ok(table.deregister.unwrap()(receiver, region));

        ok(table.register.v6.unwrap()(sender, *at, 900, DEVICE_MEMORY, &mut region));
        assert_eq!(table.send.v6.unwrap()(sender, *at, 8, 0, region, &mut request), SYSTEM_ERROR);
        ok(table.deregister.unwrap()(sender, region));
        ok(table.close_send.unwrap()(sender));
        ok(table.close_receive.unwrap()(receiver));
    }
    let expected = "connect [1, 2, 3]; register dma-buf 5 64; flush 30 of dma-buf 2; \
                    flush 30 of dma-buf 2; deregister 2; register device; deregister 6";
    assert_eq!(CALLS.lock().unwrap().join("; "), expected);
}
