//! The mock plugin's accelerator, and all that it makes.

use std::{
    fs::File,
    os::fd::{FromRawFd, OwnedFd},
    sync::Arc,
};

use abi_stable::std_types::{RNone, RSome};
use oxccl_abi::{PluginBox, PluginKind};
use oxccl_sdk::{
    DataType, Device, DeviceGraph, DeviceMemory, DeviceOp, DeviceOperand, DeviceProperties,
    DeviceQueue, DeviceStream, DeviceTransfer, ExportedBuffer, Handle, Keepsake, KernelPlan,
    ReduceOp, Result, Stamp,
};

use crate::{handle, mock_host::MockHost, mock_plugin::MockPlugin};

impl MockPlugin {
    fn make(&self, text: &str) -> Result<Box<Self>> {
        self.log_call(text).map(|()| Self::new(&self.host))
    }
}

// SAFETY: the tests only compare its addresses, and never follow them.
unsafe impl Device for MockPlugin {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        self.log_call("devices")?;
        Ok(vec![DeviceProperties { name: "a".into(), pci_path: "pci0/a".into(), uuid: [3; 16] }])
    }

    fn current(&self) -> Result<usize> {
        self.log_call("current").map(|()| 2)
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        self.log_call(&format!("recognise {address}")).map(|()| (address != 0).then_some(1))
    }

    fn locate(&self, device: usize, address: u64) -> Result<Option<u64>> {
        self.log_call(&format!("locate {device} {address}")).map(|()| Some(128))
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
        self.log_call(&format!("reach {device} {peer}"))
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

    fn export_buffer(&self, device: usize, address: u64) -> Result<Option<ExportedBuffer>> {
        self.log_call(&format!("export_buffer {device} {address}")).map(|()| Some(exported()))
    }
}

fn exported() -> ExportedBuffer {
    ExportedBuffer { handle: handle(), base: 32, size: 1 << 32, id: 5 }
}

impl DeviceMemory for MockPlugin {
    fn address(&self) -> u64 {
        u64::MAX
    }

    fn export(&self) -> Result<Handle> {
        self.log_call("export").map(|()| handle())
    }

    fn dma_buf(&self) -> Result<OwnedFd> {
        self.log_call("dma_buf")?;
        Ok(File::open("/")?.into())
    }
}

impl DeviceQueue for MockPlugin {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        self.log_call(&format!("retain {stream} {}", keepsake.0)).map(|()| true)
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        self.log_call(&format!("enqueue {stream} {batch:?}"))
    }

    fn synchronize(&mut self) -> Result<()> {
        self.log_call("synchronize queue")
    }

    fn runs_kernel_plans(&self) -> bool {
        true
    }

    unsafe fn run(&mut self, stream: usize, plans: &[KernelPlan<'_>]) -> Result<()> {
        self.log_call(&format!("run {stream} {plans:?}"))
    }
}

impl DeviceStream for MockPlugin {
    fn handle(&self) -> usize {
        9
    }

    unsafe fn write(&self, target: u64, source: &[u8]) -> Result<()> {
        self.log_call(&format!("write {target} {source:?}"))
    }

    unsafe fn read(&self, source: u64, target: &mut [u8]) -> Result<()> {
        self.log_call(&format!("read {source} {}", target.len())).map(|()| target.fill(7))
    }

    fn synchronize(&self) -> Result<()> {
        self.log_call("synchronize stream")
    }

    fn begin_capture(&self) -> Result<()> {
        self.log_call("begin_capture")
    }

    fn end_capture(&self) -> Result<Box<dyn DeviceGraph>> {
        Ok(self.make("end_capture")?)
    }
}

impl DeviceGraph for MockPlugin {
    unsafe fn launch(&mut self, stream: usize) -> Result<()> {
        self.log_call(&format!("launch {stream}"))
    }
}

#[test]
fn device_and_memory() {
    let (mock_host, device) = MockHost::start(PluginKind::DEVICE, PluginBox::device);
    let only = &mock_host.call("devices", || device.devices())[0];
    assert_eq!((&*only.name, &*only.pci_path, only.uuid), ("a", "pci0/a", [3; 16]));
    assert_eq!(mock_host.call("current", || device.current()), 2);
    assert_eq!(mock_host.call("recognise 64", || device.recognise(64)), RSome(1));
    assert_eq!(mock_host.call("recognise 0", || device.recognise(0)), RNone);
    assert_eq!(mock_host.call("locate 1 64", || device.locate(1, 64)), RSome(128));
    let found = mock_host.call("export_buffer 1 64", || device.export_buffer(1, 64));
    assert_eq!(found, RSome(exported()));
    mock_host.call("reach 1 2", || device.reach(1, 2));
    mock_host.call(&format!("map 1 {:?}", handle()), || device.map(1, &handle()));
    let host = std::ptr::without_provenance_mut(4096);
    // SAFETY: the mock plugin follows no address.
    mock_host.call("pin 1 4096 2", || unsafe { device.pin(1, host, 2) });

    let memory = mock_host.call("allocate 1 4294967296", || device.allocate(1, 1 << 32));
    assert_eq!(memory.address(), u64::MAX);
    assert_eq!(mock_host.call("export", || memory.export()), handle());
    // SAFETY: the descriptor is the caller's to close.
    let file = unsafe { File::from_raw_fd(mock_host.call("dma_buf", || memory.dma_buf())) };
    assert!(file.metadata().unwrap().is_dir());
    mock_host.drop_in_panic(memory);
    mock_host.drop_in_panic(device);
}

#[test]
fn device_queue() {
    let (host, device) = MockHost::start(PluginKind::DEVICE, PluginBox::device);
    let sources = [1, 2, 3].map(|address| DeviceOperand { address, wide: address == 2 });
    let data_type = DataType::BF16;
    let op = ReduceOp::AVERAGE;
    let target = sources[1];
    let sources = sources[..].into();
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
    // SAFETY: the mock plugin follows no address.
    unsafe {
        let mut queue = host.call("queue 1 64 true", || device.queue(1, 64, true));
        assert!(host.call("retain 2 5", || queue.retain(2, Keepsake(kept.clone().into()))));
        host.call(&format!("enqueue 2 {batch:?}"), || queue.enqueue(2, batch[..].into()));
        assert!(queue.runs_kernel_plans());
        host.call("run 2 []", || queue.run(2, [][..].into()));
        host.call("synchronize queue", || queue.synchronize());
        host.drop_in_panic(queue);
    }
    assert_eq!(Arc::strong_count(&kept), 1);
}

#[test]
fn device_stream_and_graph() {
    let (mock_host, device) = MockHost::start(PluginKind::DEVICE, PluginBox::device);
    let stream = mock_host.call("stream 1", || device.stream(1));
    let mut host = [1, 2];
    assert_eq!(stream.handle(), 9);
    mock_host.call("synchronize stream", || stream.synchronize());
    mock_host.call("begin_capture", || stream.begin_capture());
    let mut graph = mock_host.call("end_capture", || stream.end_capture());
    // SAFETY: the host's range is valid, and the mock plugin follows no other address.
    unsafe {
        mock_host.call("write 64 [1, 2]", || stream.copy(64, host.as_mut_ptr(), 2, false));
        mock_host.call("read 64 1", || stream.copy(64, host.as_mut_ptr(), 1, true));
        mock_host.call("synchronize stream", || stream.copy(64, host.as_mut_ptr(), 0, true));
        mock_host.call("launch 3", || graph.launch(3));
    }
    assert_eq!(host, [7, 2]);
    mock_host.drop_in_panic(graph);
    mock_host.drop_in_panic(stream);
}
