//! The puppet's accelerator, and all that it makes.

use std::{
    fs::File,
    os::fd::{FromRawFd, OwnedFd},
    sync::Arc,
};

use abi_stable::std_types::{RNone, RSome};
use oxccl_abi::{PluginBox, PluginKind};
use oxccl_sdk::{
    DataType, Device, DeviceGraph, DeviceMemory, DeviceOp, DeviceOperand, DeviceProperties,
    DeviceQueue, DeviceStream, DeviceTransfer, Handle, Keepsake, ReduceOp, Result, Stamp,
};

use crate::{handle, puppet::Puppet, stage::Stage};

impl Puppet {
    fn make(&self, text: &str) -> Result<Box<Self>> {
        self.act(text).map(|()| Self::new(&self.host))
    }
}

// SAFETY: the tests only compare its addresses, and never follow them.
unsafe impl Device for Puppet {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        self.act("devices")?;
        Ok(vec![DeviceProperties { name: "a".into(), pci_path: "pci0/a".into(), uuid: [3; 16] }])
    }

    fn current(&self) -> Result<usize> {
        self.act("current").map(|()| 2)
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        self.act(&format!("recognise {address}")).map(|()| (address != 0).then_some(1))
    }

    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        self.act(&format!("locate {device} {address}")).map(|()| Some(128))
    }

    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>> {
        Ok(self.make(&format!("allocate {device} {size}"))?)
    }

    unsafe fn pin(
        &self,
        device: usize,
        address: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceMemory>> {
        Ok(self.make(&format!("pin {device} {address} {size}"))?)
    }

    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>> {
        Ok(self.make(&format!("map {device} {handle:?}"))?)
    }

    fn reach(&self, device: usize, peer: usize) -> Result<()> {
        self.act(&format!("reach {device} {peer}"))
    }

    unsafe fn queue(
        &self,
        device: usize,
        status: u64,
        yields: bool,
    ) -> Result<Box<dyn DeviceQueue>> {
        Ok(self.make(&format!("queue {device} {status} {yields}"))?)
    }

    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>> {
        Ok(self.make(&format!("stream {device}"))?)
    }
}

impl DeviceMemory for Puppet {
    fn address(&self) -> u64 {
        u64::MAX
    }

    fn export(&self) -> Result<Handle> {
        self.act("export").map(|()| handle())
    }

    fn dma_buf(&self) -> Result<OwnedFd> {
        self.act("dma_buf")?;
        Ok(File::open("/")?.into())
    }
}

impl DeviceQueue for Puppet {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        self.act(&format!("retain {stream} {}", keepsake.0)).map(|()| true)
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        self.act(&format!("enqueue {stream} {batch:?}"))
    }

    fn synchronize(&mut self) -> Result<()> {
        self.act("synchronize queue")
    }
}

impl DeviceStream for Puppet {
    fn handle(&self) -> usize {
        9
    }

    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()> {
        self.act(&format!("write {target} {source:?}"))
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        self.act(&format!("read {source} {}", target.len())).map(|()| target.fill(7))
    }

    fn synchronize(&self) -> Result<()> {
        self.act("synchronize stream")
    }

    fn begin_capture(&self) -> Result<()> {
        self.act("begin_capture")
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        Ok(self.make("end_capture")?)
    }
}

impl DeviceGraph for Puppet {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        self.act(&format!("launch {stream}"))
    }
}

#[test]
fn device_and_memory() {
    let (stage, device) = Stage::start(PluginKind::DEVICE, PluginBox::device);
    let only = &stage.call("devices", || device.devices())[0];
    assert_eq!((&*only.name, &*only.pci_path, only.uuid), ("a", "pci0/a", [3; 16]));
    assert_eq!(stage.call("current", || device.current()), 2);
    assert_eq!(stage.call("recognise 64", || device.recognise(64)), RSome(1));
    assert_eq!(stage.call("recognise 0", || device.recognise(0)), RNone);
    assert_eq!(stage.call("locate 1 64", || device.locate(1, 64)), RSome(128));
    stage.call("reach 1 2", || device.reach(1, 2));
    stage.call(&format!("map 1 {:?}", handle()), || device.map(1, &handle()));
    let host = std::ptr::without_provenance_mut(4096);
    // SAFETY: the puppet follows no address.
    stage.call("pin 1 4096 2", || unsafe { device.pin(1, host, 2) });

    let memory = stage.call("allocate 1 4294967296", || device.allocate(1, 1 << 32));
    assert_eq!(memory.address(), u64::MAX);
    assert_eq!(stage.call("export", || memory.export()), handle());
    // SAFETY: the descriptor is the caller's to close.
    let file = unsafe { File::from_raw_fd(stage.call("dma_buf", || memory.dma_buf())) };
    assert!(file.metadata().unwrap().is_dir());
    stage.drop_in_panic(memory);
    stage.drop_in_panic(device);
}

#[test]
fn device_queue() {
    let (stage, device) = Stage::start(PluginKind::DEVICE, PluginBox::device);
    let sources = [1, 2, 3].map(|address| DeviceOperand { address, wide: address == 2 });
    let (data_type, op) = (DataType::BF16, ReduceOp::AVERAGE);
    let (target, sources) = (sources[1], sources[..].into());
    let transfers = [DeviceTransfer {
        buffer: 1,
        bytes: 2,
        slots: 3,
        full: 4,
        free: 5,
        stamp: 6,
        slot_bytes: 7,
        first: 1,
        sends: true,
    }];
    let batch = [
        DeviceOp::Copy { target: 1, source: 2, bytes: 3 },
        DeviceOp::Reduce { target, sources, count: 4, data_type, op, divisor: 5 },
        DeviceOp::Scale { target: 6, source: 7, count: 8, data_type, factor: [9; 8] },
        DeviceOp::Advance { by: 10 },
        DeviceOp::Signal { flag: 11, stamp: Stamp { value: 12, counted: true } },
        DeviceOp::Wait { flag: 13, expected: Stamp { value: 14, counted: false } },
        DeviceOp::Exchange { transfers: transfers[..].into() },
    ];
    let kept = Arc::new(5);
    // SAFETY: the puppet follows no address.
    unsafe {
        let mut queue = stage.call("queue 1 64 true", || device.queue(1, 64, true));
        assert!(stage.call("retain 2 5", || queue.retain(2, Keepsake(kept.clone().into()))));
        stage.call(&format!("enqueue 2 {batch:?}"), || queue.enqueue(2, batch[..].into()));
        stage.call("synchronize queue", || queue.synchronize());
        stage.drop_in_panic(queue);
    }
    assert_eq!(Arc::strong_count(&kept), 1);
}

#[test]
fn device_stream_and_graph() {
    let (stage, device) = Stage::start(PluginKind::DEVICE, PluginBox::device);
    let (stream, mut host) = (stage.call("stream 1", || device.stream(1)), [1, 2]);
    assert_eq!(stream.handle(), 9);
    stage.call("synchronize stream", || stream.synchronize());
    stage.call("begin_capture", || stream.begin_capture());
    let mut graph = stage.call("end_capture", || stream.end_capture());
    // SAFETY: the host's range is valid, and the puppet follows no other address.
    unsafe {
        stage.call("write 64 [1, 2]", || stream.copy(64, host.as_mut_ptr(), 2, false));
        stage.call("read 64 1", || stream.copy(64, host.as_mut_ptr(), 1, true));
        stage.call("synchronize stream", || stream.copy(64, host.as_mut_ptr(), 0, true));
        stage.call("launch 3", || graph.launch(3));
    }
    assert_eq!(host, [7, 2]);
    stage.drop_in_panic(graph);
    stage.drop_in_panic(stream);
}
