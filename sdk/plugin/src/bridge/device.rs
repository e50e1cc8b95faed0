//! Implements the stable ABI's device traits for a plugin's [`Device`] and its objects.

use std::{os::fd::IntoRawFd, slice};

use abi_stable::{
    sabi_trait::TD_Opaque,
    std_types::{ROption, RSlice, RVec},
};
use oxccl_abi::{
    self as abi, DeviceGraphBox, DeviceMemoryBox, DeviceQueueBox, DeviceStreamBox, Outcome,
};

use super::PanicGuard;
use crate::{
    Device, DeviceGraph, DeviceMemory, DeviceOp, DeviceProperties, DeviceQueue, DeviceStream,
    ExportedBuffer, Handle, Keepsake,
};

/// An object with its address or handle, which was read once while catching panics.
struct WithAddress<T, A>(PanicGuard<T>, A);

fn memory(plugin: &'static str, memory: Box<dyn DeviceMemory>) -> DeviceMemoryBox {
    let address = memory.address();
    DeviceMemoryBox::from_value(WithAddress(PanicGuard::new(plugin, memory), address), TD_Opaque)
}

impl abi::Device for PanicGuard<Box<dyn Device>> {
    fn devices(&self) -> Outcome<RVec<abi::DeviceProperties>> {
        let stable = |DeviceProperties { name, pci_path, uuid }| abi::DeviceProperties {
            name: name.into(),
            pci_path: pci_path.into(),
            uuid,
        };
        self.with(|vendor| Ok(vendor.devices()?.into_iter().map(stable).collect()))
    }

    fn current(&self) -> Outcome<usize> {
        self.with(|vendor| vendor.current())
    }

    fn recognise(&self, address: u64) -> Outcome<ROption<usize>> {
        self.with(|vendor| Ok(vendor.recognise(address)?.into()))
    }

    fn locate(&self, device: usize, address: u64) -> Outcome<ROption<u64>> {
        self.with(|vendor| Ok(vendor.locate(device, address)?.into()))
    }

    fn allocate(&self, device: usize, size: usize) -> Outcome<DeviceMemoryBox> {
        self.with(|vendor| Ok(memory(self.plugin, vendor.allocate(device, size)?)))
    }

    unsafe fn pin(&self, device: usize, address: *mut u8, size: usize) -> Outcome<DeviceMemoryBox> {
        self.with(|vendor| {
            // SAFETY: the caller keeps the pages valid until the result is dropped.
            Ok(memory(self.plugin, unsafe { vendor.pin(device, address as usize, size) }?))
        })
    }

    fn map(&self, device: usize, handle: &Handle) -> Outcome<DeviceMemoryBox> {
        self.with(|vendor| Ok(memory(self.plugin, vendor.map(device, handle)?)))
    }

    fn reach(&self, device: usize, peer: usize) -> Outcome<()> {
        self.with(|vendor| vendor.reach(device, peer))
    }

    unsafe fn queue(&self, device: usize, status: u64, yields: bool) -> Outcome<DeviceQueueBox> {
        self.with(|vendor| {
            // SAFETY: the caller keeps the status pinned while the queue's work runs.
            let queue =
                PanicGuard::new(self.plugin, unsafe { vendor.queue(device, status, yields) }?);
            Ok(DeviceQueueBox::from_value(queue, TD_Opaque))
        })
    }

    fn stream(&self, device: usize) -> Outcome<DeviceStreamBox> {
        self.with(|vendor| {
            let stream = vendor.stream(device)?;
            let handle = stream.handle();
            let located = WithAddress(PanicGuard::new(self.plugin, stream), handle);
            Ok(DeviceStreamBox::from_value(located, TD_Opaque))
        })
    }

    fn export_buffer(&self, device: usize, address: u64) -> Outcome<ROption<ExportedBuffer>> {
        self.with(|vendor| Ok(vendor.export_buffer(device, address)?.into()))
    }
}

impl abi::DeviceMemory for WithAddress<Box<dyn DeviceMemory>, u64> {
    fn address(&self) -> u64 {
        self.1
    }

    fn export(&self) -> Outcome<Handle> {
        self.0.with(|memory| memory.export())
    }

    fn dma_buf(&self) -> Outcome<i32> {
        self.0.with(|memory| Ok(memory.dma_buf()?.into_raw_fd()))
    }
}

impl abi::DeviceQueue for PanicGuard<Box<dyn DeviceQueue>> {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Outcome<bool> {
        // SAFETY: the caller gives a stream of the queue's device.
        self.with_mut(|queue| unsafe { queue.retain(stream, keepsake) })
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: RSlice<'_, DeviceOp<'_>>) -> Outcome<()> {
        // SAFETY: the caller gives a stream of the queue's device, and addresses that are valid
        // when the work runs.
        self.with_mut(|queue| unsafe { queue.enqueue(stream, &batch) })
    }

    fn synchronize(&mut self) -> Outcome<()> {
        self.with_mut(|queue| queue.synchronize())
    }

    unsafe fn hold_when_stopped(&mut self, flag: u64) -> Outcome<bool> {
        // SAFETY: the caller keeps the flag pinned, and has queued no batch.
        self.with_mut(|queue| unsafe { queue.hold_when_stopped(flag) })
    }

    fn waits_for_graphs(&self) -> bool {
        self.with(|queue| Ok(queue.waits_for_graphs())).unwrap_or(false)
    }

    fn runs_kernel_plans(&self) -> bool {
        self.with(|queue| Ok(queue.runs_kernel_plans())).unwrap_or(false)
    }

    unsafe fn run(&mut self, stream: usize, plans: RSlice<'_, abi::KernelPlan<'_>>) -> Outcome<()> {
        // SAFETY: the caller gives a stream of the queue's device, and addresses that are valid
        // when the work runs.
        self.with_mut(|queue| unsafe { queue.run(stream, &plans) })
    }
}

impl abi::DeviceStream for WithAddress<Box<dyn DeviceStream>, usize> {
    fn handle(&self) -> usize {
        self.1
    }

    unsafe fn copy(&self, device: u64, host: *mut u8, size: usize, to_host: bool) -> Outcome<()> {
        self.0.with(|stream| match (size, to_host) {
            (0, _) => stream.synchronize(),
            // SAFETY: the caller promises that both ranges are valid.
            (_, true) => unsafe { stream.read(device, slice::from_raw_parts_mut(host, size)) },
            // SAFETY: the caller promises that both ranges are valid.
            (_, false) => unsafe { stream.write(device, slice::from_raw_parts(host, size)) },
        })
    }

    fn synchronize(&self) -> Outcome<()> {
        self.0.with(|stream| stream.synchronize())
    }

    fn begin_capture(&self) -> Outcome<()> {
        self.0.with(|stream| stream.begin_capture())
    }

    fn end_capture(&self) -> Outcome<DeviceGraphBox> {
        self.0.with(|stream| {
            let graph = PanicGuard::new(self.0.plugin, stream.end_capture()?);
            Ok(DeviceGraphBox::from_value(graph, TD_Opaque))
        })
    }
}

impl abi::DeviceGraph for PanicGuard<Box<dyn DeviceGraph>> {
    unsafe fn launch(&mut self, stream: usize) -> Outcome<()> {
        // SAFETY: the caller gives a stream of the vendor's, and keeps the work's memory valid.
        self.with_mut(|graph| unsafe { graph.launch(stream) })
    }
}
