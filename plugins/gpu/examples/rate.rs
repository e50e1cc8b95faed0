//! Times the kernels beside the driver's own copy within one GPU. `cargo xtask gpu-bundle` packs it.
//!
//! A rate counts the bytes read and the bytes written. `OXCCL_TEST_BYTES` is the size of a buffer.

#[path = "../tests/driver/plugin.rs"]
mod plugin;

use std::{array, env, time::Instant};

use oxccl_abi::{DataType, DeviceOp, DeviceOperand, ReduceOp};

const ROUNDS: usize = 20;

fn main() {
    let bytes = env::var("OXCCL_TEST_BYTES").map_or(256 << 20, |bytes| bytes.parse().unwrap());
    let devices = plugin::start().unwrap();
    let stream = devices.stream(0).unwrap();
    let buffers: [_; 9] = array::from_fn(|_| devices.allocate(0, bytes + 16).unwrap());
    let addresses = buffers.each_ref().map(|buffer| buffer.address());
    let mut filling = vec![0x3c; bytes + 16];
    for address in addresses {
        // SAFETY: both have that size.
        unsafe { stream.copy(address, filling.as_mut_ptr(), filling.len(), false) }.unwrap();
    }
    // SAFETY: only a wait touches the status, and there is none.
    let mut queue = unsafe { devices.queue(0, 0, false) }.unwrap();

    // The best of three, in GB/s.
    let rate = |buffers: usize, work: &mut dyn FnMut()| {
        let mut once = || {
            let start = Instant::now();
            (0..ROUNDS).for_each(|_| work());
            stream.synchronize().unwrap();
            (ROUNDS * buffers * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9
        };
        (0..3).map(|_| once()).fold(0.0, f64::max)
    };
    let [target, source, ..] = addresses;
    plugin::make_current(0);
    // SAFETY: that is the function's type.
    let copy: extern "C" fn(u64, u64, usize, usize) -> u32 =
        unsafe { plugin::function("cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync") };
    let baseline = rate(2, &mut || assert_eq!(copy(target, source, bytes, stream.handle()), 0));
    println!("{}, buffers of {bytes} bytes", devices.devices().unwrap()[0].name);
    println!("{:<32}{baseline:>9.1} GB/s", "the driver's copy");

    let mut report = |name: &str, buffers, op: DeviceOp<'_>| {
        let found = rate(buffers, &mut || {
            // SAFETY: the buffers outlast the work.
            unsafe { queue.enqueue(stream.handle(), [op][..].into()) }.unwrap()
        });
        println!("{name:<32}{found:>9.1} GB/s {:>5.0}%", 100.0 * found / baseline);
    };
    report("copy", 2, DeviceOp::Copy { target, source, bytes });
    for (data_type, count, shift) in [
        (DataType::F32, 2, 0),
        (DataType::F32, 4, 0),
        (DataType::F32, 8, 0),
        (DataType::F32, 2, 4),
        (DataType::BF16, 2, 0),
        (DataType::F16, 2, 0),
        (DataType::F8E4M3, 2, 0),
    ] {
        let operand = |address| DeviceOperand { address, wide: false };
        let sources = addresses.map(|address| operand(address + shift));
        let reduce = DeviceOp::Reduce {
            target: operand(target),
            sources: sources[1..=count].into(),
            count: bytes / data_type.size().unwrap(),
            data_type,
            op: ReduceOp::SUM,
            divisor: 0,
        };
        let misaligned = if shift > 0 { ", misaligned" } else { "" };
        report(&format!("sum of {count} {data_type}{misaligned}"), count + 1, reduce);
    }
}
