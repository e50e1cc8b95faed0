//! Wrong arguments are refused, and leave the communicator as it was.

use oxccl::{
    BitXor,
    ErrorKind::{self, InvalidArgument},
    ScaledSum, Sum,
    device::{DataType, Group, ReduceOp, Reduction, Span, op},
};

use crate::{
    common,
    device_rank::{self, DeviceRank, config, device, vendor},
    support::assert_fails,
};

#[test]
fn wrong_calls_are_refused() {
    device_rank::threads(&[config()], 2, |world, device_rank| {
        let data = device_rank.put(&[1_u32; 8]);
        let floats = device_rank.put(&[1_f32; 8]);
        let host = [0_u32; 8];
        // SAFETY: no call is made with them.
        let [on_host, untyped, endless] = unsafe {
            [
                Span::from_raw(host.as_ptr().addr() as u64, 8, DataType::U32),
                Span::from_raw(256, 8, DataType::from_code(99)),
                Span::from_raw(256, usize::MAX / 2, DataType::U32),
            ]
        };
        let low = data.part(0..4);
        let own = world.rank();
        for (call, words) in [
            (op::all_reduce(data, floats, Sum), "of f32"),
            (op::all_reduce(data, low, Sum), "the output has 4"),
            (op::all_reduce(low, data.part(1..5), Sum), "overlaps"),
            (op::all_gather(data.part(2..6), data), "overlaps"),
            (op::all_to_all_v(data, data, &[4, 4], [&[4, 5], &[5, 4]][own]), "counts sum to 9"),
            (op::all_reduce(floats, floats, BitXor), "xor"),
            (op::all_reduce(data, data, ScaledSum(2_f32)), "a factor of type u32"),
            (op::all_reduce(data, data, ReduceOp::SCALED_SUM), "a factor of type u32"),
            (op::all_reduce(data, data, ReduceOp::ORDERED), "closure"),
            (op::broadcast(data, data, 2), "the root is 2"),
            (op::send(data, 2, 0), "the peer is 2"),
            (op::send(data, own, 0), "sends to itself"),
            (op::all_reduce(on_host, data, Sum), "are not memory of"),
            (op::send(untyped, 1 - own, 0), "type 99"),
            (op::all_reduce(endless, endless, Sum), "past the end of the address space"),
        ] {
            let good = op::all_reduce(data, data, Sum);
            assert_fails(device_rank.group([good, call]), InvalidArgument, &[words]);
        }
        let mut factor = [0; 8];
        factor[..4].copy_from_slice(&5_u32.to_ne_bytes());
        device_rank.enqueue(op::all_reduce(
            data,
            data,
            Reduction::scaled_sum(DataType::U32, factor),
        ));
        assert_eq!(data.get(), [10; 8]);
        device_rank.finish().unwrap();
    });
}

#[test]
fn wrong_uses_of_streams_are_refused() {
    common::processes(1, || {
        let one = device(&vendor(), 0);
        let rigs = common::threads(&config(), 2, |world| DeviceRank::on(&world, &one));
        let stream = &rigs[0].stream;
        let mut group = Group::new();
        rigs.iter().for_each(|device_rank| group.add(&device_rank.ranks, stream, op::barrier()));
        assert_fails(group.enqueue(), InvalidArgument, &["ranks 0 and 1 need a stream each"]);

        let buffer = one.allocate::<u32>(3).unwrap();
        assert_eq!(one.address_of(buffer.address()).unwrap(), Some(buffer.address()));
        assert!(one.is_current().unwrap());
        assert_fails(stream.write(&buffer, &[0_u32; 2]), InvalidArgument, &["8 bytes"]);
        assert_fails(stream.capture(|| stream.synchronize()), InvalidArgument, &["captures"]);
        let half_captured = stream.capture(|| {
            let mut group = Group::new();
            rigs.iter().for_each(|device_rank| {
                group.add(&rigs[0].ranks, &device_rank.stream, op::barrier())
            });
            group.enqueue()
        });
        assert_fails(half_captured, InvalidArgument, &["capturing"]);
        stream.write(&buffer, &[0_u32; 3]).unwrap();
    });
}

#[test]
fn running_out_of_memory_is_an_error() {
    let device = device(&vendor(), 0);
    assert_fails(device.allocate::<u8>(1 << 44), ErrorKind::Device, &["out of memory"]);
    assert_fails(device.allocate::<u64>(usize::MAX / 2), InvalidArgument, &["too large"]);
}

#[test]
fn an_unknown_vendor_is_named_with_those_that_are_known() {
    assert_fails(config().devices("acme"), ErrorKind::Plugin, &["\"acme\"", &vendor()]);
}
