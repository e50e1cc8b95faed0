//! A scaled sum whose factor is in the device's memory.

use oxccl::device::{DataType, Reduction, Span, op};

use crate::device_rank::{self, config};

#[test]
fn it_gives_the_bits_of_one_whose_factor_is_a_constant() {
    device_rank::threads(&[config()], 2, |world, device_rank| {
        let sized = DataType::ALL.iter().filter(|data_type| data_type.size().is_some());
        // The last is more than fits beside its copies of the factor.
        let cases = sized.map(|&data_type| (data_type, 1001)).chain([(DataType::F64, 600_001)]);
        let arena = device_rank.ranks.device().allocate::<u8>(15 << 20).unwrap();
        // Allocating may wait for the whole device, so no rank's kernel may be waiting yet.
        world.barrier().unwrap();
        let byte = |at: usize| ((at * at + world.rank()).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        for (data_type, len) in cases {
            let size = data_type.size().unwrap();
            let mut factor = [0x3d; 8];
            factor[0] += world.rank() as u8;
            let mut bytes = Vec::from_iter((0..len * size).map(byte));
            let [input, constant, late] = [8, 5 << 20, (10 << 20) + 8];
            device_rank.stream.write(arena.slice(..8), &factor).unwrap();
            device_rank.stream.write(arena.slice(input..input + bytes.len()), &bytes).unwrap();
            // SAFETY: all are in the arena, which outlasts the calls.
            unsafe {
                let span = |at: usize| Span::from_raw(arena.address() + at as u64, len, data_type);
                let by = Reduction::scaled_sum(data_type, factor);
                device_rank.enqueue(op::all_reduce(span(input), span(constant), by));
                let by = Reduction::scaled_sum_at(data_type, arena.address());
                device_rank.enqueue(op::all_reduce(span(input), span(late), by));
            }
            device_rank.finish().unwrap();
            let [expected, found] = [constant, late].map(|at| {
                device_rank.stream.read(arena.slice(at..at + bytes.len()), &mut bytes).unwrap();
                bytes.clone()
            });
            assert!(found == expected, "{len} elements of {data_type}");
        }
        // Freeing the arena waits for the whole device.
        world.barrier().unwrap();
    });
}
