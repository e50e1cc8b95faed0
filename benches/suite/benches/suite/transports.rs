//! Messages between two ranks over each transport: there and back, and both ways at once. Buffers
//! are not rewritten between calls, which flatters shared memory.

use criterion::{Criterion, SamplingMode, Throughput};
use oxccl::{Communicator, Config, SharedBuffer};

use crate::pair::on_two_cores;

const SIZES: &[usize] = &[8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];
/// Within a host, anything smaller goes through the same ring as with `shm`.
const LARGE: &[usize] = SIZES.split_at(2).1;

/// Each name, the setting that leaves only that transport, whether the input is shared, and the
/// sizes. Eight bytes make a round trip, and more are exchanged.
const TRANSPORTS: [(&str, &[&str], bool, &[usize]); 4] = [
    ("shm", &["P2P_DISABLE"], false, SIZES),
    ("p2p", &["SHM_DISABLE"], false, LARGE),
    ("shared buffers", &[], true, LARGE),
    ("socket", &["SHM_DISABLE", "P2P_DISABLE"], false, SIZES),
];

fn round_trip(world: &Communicator, number: u64) {
    let peer = 1 - world.rank();
    let mut found = [0];
    if world.rank() == 0 {
        world.send(&[number], peer, 0).unwrap();
    }
    world.recv(&mut found, peer, 0).unwrap();
    if world.rank() == 1 {
        world.send(&found, peer, 0).unwrap();
    }
    assert_eq!(found, [number]);
}

pub(crate) fn run(criterion: &mut Criterion) {
    for (name, disabled, is_shared, sizes) in TRANSPORTS {
        let config = Config::new().set("NET", "socket");
        let config = disabled.iter().fold(config, |config, setting| config.set(setting, "1"));
        let ranks = &config.threads(2).unwrap();
        let mut group = criterion.benchmark_group(format!("transports/{name}"));
        group.sampling_mode(SamplingMode::Flat);
        for &bytes in sizes {
            if bytes == 8 {
                let prepare = |rank: usize| move |call| round_trip(&ranks[rank], call);
                group.bench_function("round trip/8", |b| {
                    b.iter_custom(|n| on_two_cores(n, prepare))
                });
                continue;
            }
            let prepare = |rank: usize| {
                let private = vec![rank as u8 + 1; bytes];
                let mut output = vec![u8::MAX; bytes];
                let shared = is_shared.then(|| SharedBuffer::from_slice(&private).unwrap());
                move |_| {
                    let input = shared.as_deref().unwrap_or(&private);
                    let peer = 1 - rank;
                    ranks[rank].send_recv(input, peer, &mut output, peer, 0).unwrap();
                    assert_eq!(output[bytes - 1], peer as u8 + 1);
                }
            };
            group.throughput(Throughput::Bytes(bytes as u64));
            group.bench_function(format!("exchange/{bytes}"), |b| {
                b.iter_custom(|n| on_two_cores(n, prepare));
            });
        }
    }
}
