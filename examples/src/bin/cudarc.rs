//! Sums a vector in GPU memory that cudarc allocated, on cudarc's stream.
//!
//! ```text
//! cargo xtask build-plugins && cargo build -p oxccl-examples
//! OXCCL_PLUGIN_PATH=target/plugins cargo run -- run --np 2 -- target/debug/cudarc
//! ```

use cudarc::driver::{CudaContext, DevicePtrMut};
use oxccl::{
    Config, Sum,
    device::{DataType, Span, StreamRef, op},
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let world = oxccl::init()?;
    let (rank, size) = (world.rank(), world.size());

    // Ask oxccl first: it explains a missing driver, where cudarc would panic.
    let devices = Config::new().devices("cuda")?;
    let device = &devices[rank % devices.len()];
    let ranks = world.on_device(device)?;

    let stream = CudaContext::new(device.number())?.new_stream()?;
    let mut data =
        stream.clone_htod(&[1.0, 10.0, 100.0].map(|unit: f32| unit * (rank + 1) as f32))?;
    let len = data.len();
    {
        let (address, _in_use) = data.device_ptr_mut(&stream);
        // SAFETY: the memory and the stream belong to this device. cudarc frees the memory only
        // after the work that is on the stream when `_in_use` is dropped.
        let (data, stream) = unsafe {
            (
                Span::from_raw(address, len, DataType::F32),
                StreamRef::from_raw(stream.cu_stream().addr()),
            )
        };
        ranks.enqueue(stream, op::all_reduce(data, data, Sum))?;
    }
    let sum = stream.clone_dtoh(&data)?;
    ranks.synchronize()?;

    println!("rank {rank} of {size}: the sum is {sum:?}");
    Ok(())
}
