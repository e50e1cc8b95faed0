//! The reduction kernels on a slice that fits the cache, beside a plain copy of it.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use oxccl_abi::{DataType, ReduceOp};
use oxccl_reduce::{Kernel, Source, Target};

const BYTES: usize = 32 << 10;

pub(crate) fn run(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kernels");
    group.throughput(Throughput::Bytes(BYTES as u64));
    // These bytes are a small, normal number in every type.
    let inputs = vec![vec![0x30_u8; BYTES]; 8];
    let mut output = vec![0_u8; BYTES];
    group.bench_function("memcpy", |b| {
        b.iter(|| black_box(&mut output).copy_from_slice(&inputs[0]))
    });

    let sources: Vec<_> = inputs.iter().map(|i| Source { ptr: i.as_ptr(), wide: false }).collect();
    let target = Target { ptr: output.as_mut_ptr(), wide: false };
    for &data_type in DataType::ALL {
        let Some(size) = data_type.size() else { continue };
        for (op, inputs) in [(ReduceOp::SUM, 2), (ReduceOp::SUM, 8), (ReduceOp::MAX, 2)] {
            let kernel = Kernel::new(data_type, op).expect("every type has these operators");
            group.bench_function(format!("{data_type}/{op} of {inputs}"), |b| {
                // SAFETY: the target and every source are separate buffers of `BYTES` bytes.
                b.iter(|| unsafe { kernel.reduce(target, &sources[..inputs], BYTES / size, None) });
            });
        }
    }
}
