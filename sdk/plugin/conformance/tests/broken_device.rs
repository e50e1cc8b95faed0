//! The example device, with faults.

mod common;

use std::{cell::Cell, collections::HashMap, mem, slice, sync::Arc};

use abi_stable::std_types::RArc;
use oxccl_sdk::{
    DataType, Device, DeviceMemory, DeviceOp, DeviceProperties, DeviceQueue, DeviceStream, Error,
    Handle, Host, Keepsake, KernelPlan, Plugin, Result,
};

use crate::common::{choose_fault, faults, has};

faults! {
    twin_devices: "device.start", "two devices have one uuid";
    recognises_nothing: "device.memory", "is put on None";
    vague_exhaustion: "device.exhaustion", "without \"out of memory\"";
    copies_words: "device.copy", "a copy of 1 bytes";
    reduces_backwards: "device.reduce", "in the sum of f32";
    scales_nothing: "device.scale", "in a scaling of i8";
    never_advances: "device.flags", "is 2, not 42";
    ignores_stamps: "device.stop", "work ran after a wrong stamp";
    pretends_to_hold: "device.hold", "did not wait at its hold flag";
    unordered_streams: "device.order", "overtook";
    serial_exchange: "device.exchange", "`synchronize` did not return";
    drops_keepsakes: "device.graph", "dropped its keepsake";
    skips_computing: "device.kernel-plan", "in the sum of i8";
    skips_sending: "device.fifo", "call 1 reported [0, 0]";
    skips_stopping: "device.fifo-stop", "did not wait at its hold flag";
    maps_other_memory: "device.share", "misread another process's memory";
    switches_devices: "device.threads", "current device went from 0 to 1";
    leaks_allocations: "device.leaks", "behind";
}

oxccl_sdk::plugin!(Plugin::new("broken").device(start), export_if = any());

fn start(host: &Host) -> Result<Box<dyn Device>> {
    choose_fault(host);
    Ok(Box::new(FaultyDevice(oxccl_example_device::start(host)?.into())))
}

thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

struct FaultyDevice(Arc<dyn Device>);

// SAFETY: it is the example device but for one fault, and only the check uses it, in a process
// whose crash counts as a broken rule.
unsafe impl Device for FaultyDevice {
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        let devices = self.0.devices()?;
        Ok(if has("twin_devices") { vec![devices[0].clone(); 2] } else { devices })
    }

    fn current(&self) -> Result<usize> {
        Ok(if has("switches_devices") { CURRENT.get() } else { 0 })
    }

    fn recognise(&self, address: u64) -> Result<Option<usize>> {
        Ok(self.0.recognise(address)?.filter(|_| !has("recognises_nothing")))
    }

    fn allocate(&self, device: usize, size: usize) -> Result<Box<dyn DeviceMemory>> {
        CURRENT.set(device);
        if has("leaks_allocations") {
            mem::forget(self.0.allocate(device, size));
        }
        let vague = |error| if has("vague_exhaustion") { Error::new("error 2") } else { error };
        self.0.allocate(device, size).map_err(vague)
    }

    unsafe fn pin(
        &self,
        device: usize,
        address: usize,
        size: usize,
    ) -> Result<Box<dyn DeviceMemory>> {
        // SAFETY: the caller keeps the pages valid.
        unsafe { self.0.pin(device, address, size) }
    }

    fn map(&self, device: usize, handle: &Handle) -> Result<Box<dyn DeviceMemory>> {
        if has("maps_other_memory") {
            self.0.allocate(device, 1 << 20)
        } else {
            self.0.map(device, handle)
        }
    }

    fn reach(&self, device: usize, peer: usize) -> Result<()> {
        self.0.reach(device, peer)
    }

    unsafe fn queue(
        &self,
        device: usize,
        status: u64,
        yields: bool,
    ) -> Result<Box<dyn DeviceQueue>> {
        let vendor = self.0.clone();
        // SAFETY: the caller keeps the status pinned.
        let make = Box::new(move || unsafe { vendor.queue(device, status, yields) }.unwrap());
        Ok(Box::new(FaultyQueue { make, inner: HashMap::new() }))
    }

    fn stream(&self, device: usize) -> Result<Box<dyn DeviceStream>> {
        self.0.stream(device)
    }
}

struct FaultyQueue {
    make: Box<dyn Fn() -> Box<dyn DeviceQueue> + Send>,
    /// One, unless the fault is to have one for each stream.
    inner: HashMap<usize, Box<dyn DeviceQueue>>,
}

impl FaultyQueue {
    fn inner(&mut self, stream: usize) -> &mut Box<dyn DeviceQueue> {
        self.inner
            .entry(if has("unordered_streams") { stream } else { 0 })
            .or_insert_with(&self.make)
    }
}

impl DeviceQueue for FaultyQueue {
    unsafe fn retain(&mut self, stream: usize, keepsake: Keepsake) -> Result<bool> {
        let keepsake = if has("drops_keepsakes") { Keepsake(RArc::new(0)) } else { keepsake };
        // SAFETY: the caller gives a live stream.
        unsafe { self.inner(stream).retain(stream, keepsake) }
    }

    unsafe fn enqueue(&mut self, stream: usize, batch: &[DeviceOp<'_>]) -> Result<()> {
        for &op in batch {
            let backwards: Vec<_>;
            let mut op = op;
            match &mut op {
                DeviceOp::Copy { bytes, .. } if has("copies_words") => *bytes &= !3,
                DeviceOp::Reduce { sources, data_type, .. }
                    if has("reduces_backwards") && *data_type == DataType::F32 =>
                {
                    backwards = sources.iter().rev().copied().collect();
                    *sources = backwards[..].into();
                }
                DeviceOp::Scale { count, .. } if has("scales_nothing") => *count = 0,
                DeviceOp::Advance { by } if has("never_advances") => *by = 0,
                DeviceOp::Wait { expected, .. } if has("ignores_stamps") => expected.value = 0,
                DeviceOp::Exchange { transfers } if has("serial_exchange") => {
                    for transfer in transfers.iter() {
                        let alone =
                            DeviceOp::Exchange { transfers: slice::from_ref(transfer).into() };
                        // SAFETY: it is a part of the caller's batch.
                        unsafe { self.inner(stream).enqueue(stream, &[alone]) }?;
                    }
                    continue;
                }
                _ => {}
            }
            // SAFETY: no fault widens a range of the caller's operation.
            unsafe { self.inner(stream).enqueue(stream, &[op]) }?;
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.inner.values_mut().try_for_each(|queue| queue.synchronize())
    }

    unsafe fn hold_when_stopped(&mut self, _: u64) -> Result<bool> {
        Ok(has("pretends_to_hold") || self.runs_kernel_plans())
    }

    fn runs_kernel_plans(&self) -> bool {
        ["skips_computing", "skips_sending", "skips_stopping"].into_iter().any(has)
    }

    unsafe fn run(&mut self, _: usize, _: &[KernelPlan<'_>]) -> Result<()> {
        Ok(())
    }
}
