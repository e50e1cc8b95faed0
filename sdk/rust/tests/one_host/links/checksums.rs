//! `OXCCL_CHECKSUM=1` finds a payload that changed on its way, on every transport.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

use oxccl::{Communicator, ErrorKind, SharedBuffer, Sum, op};

use super::net_log::NetLog;
use crate::{
    common::{TestTransport, config, processes, threads},
    support::{LARGE, Latch, assert_fails, pattern, summed},
};

#[test]
fn sound_payloads_pass_on_every_transport() {
    for transport in TestTransport::ALL {
        threads(&transport.config(false).set("CHECKSUM", "1"), 3, |world| {
            let rank = world.rank();
            for len in [0, 2, 300, 5000, 65_537, 300_000] {
                let shared = SharedBuffer::from_slice(&pattern(rank, len)).unwrap();
                let mut data = vec![0; len];
                world.all_reduce(&shared, &mut data, Sum).unwrap();
                assert!(data == summed(0..3, len));
                let from = (rank + 2) % 3;
                world.send_recv(&pattern(rank, len), (rank + 1) % 3, &mut data, from, 0).unwrap();
                assert!(data == pattern(from, len));
            }
        });
    }
}

#[test]
fn ranks_must_agree_on_checksums() {
    let id = config().create_job(oxccl::Reach::ThisHost).unwrap();
    thread::scope(|scope| {
        for rank in 0..2 {
            let config = config().set("CHECKSUM", rank.to_string());
            let id = &id;
            scope.spawn(move || {
                let error = config.join(id, rank, 2).unwrap_err().to_string();
                assert!(error.contains("OXCCL_CHECKSUM"), "{error}");
            });
        }
    });
}

#[test]
fn a_network_that_changes_a_byte_is_named() {
    for (len, at) in [(500, 1000), (20_000, 50_000), (LARGE, 1_000_000)] {
        let config = NetLog::with_config(1, &format!("flip={at}")).1;
        let broadcast = |world: &Communicator| {
            let mut data = pattern(world.rank(), len);
            world.broadcast_in_place(&mut data, 0)?;
            world.barrier().map(|()| data == pattern(0, len))
        };
        assert_eq!(threads(&config, 2, |world| broadcast(&world).unwrap()), [true, false]);
        threads(&config.set("CHECKSUM", "1"), 2, |world| {
            let words = ["rank 0", "rank 1", "corrupted on its way over strict", "checksum"];
            assert_fails(broadcast(&world), ErrorKind::Transport, &words);
        });
    }
}

/// Changes a byte of each copy of `mark` in this process's shared memory, once there is one.
fn damage_shared_copies(mark: &[u8]) {
    let damage = |path: std::path::PathBuf| {
        fs::read_link(&path).ok()?.to_str()?.contains("memfd:oxccl").then_some(())?;
        let bytes = fs::read(&path).ok()?;
        let at = bytes.chunks(32).position(|chunk| chunk.starts_with(mark))?;
        File::options().write(true).open(path).ok()?.write_at(&[!mark[0]], 32 * at as u64).ok()
    };
    let start = Instant::now();
    while fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| damage(fd.ok()?.path())).count()
        == 0
    {
        assert!(start.elapsed() < Duration::from_secs(60), "the payload was never sent");
    }
}

/// Has rank 0 broadcast `data`, and `damage` it after it was sent and before rank 1 looks.
fn assert_damage_is_found<B: AsMut<[u8]> + Send + 'static>(
    transport: TestTransport,
    make: impl Fn() -> B + Sync,
    damage: impl Fn(*mut u8) + Sync,
) {
    let latch = Latch::default();
    threads(&transport.config(false).set("CHECKSUM", "1"), 2, |world| {
        let mut data = make();
        if world.rank() == 1 {
            let mut room = vec![0_u8; data.as_mut().len()];
            drop(data);
            world.barrier().unwrap();
            latch.wait(1);
            let words = ["rank 0", "rank 1", "corrupted on its way over", transport.plugin()];
            assert_fails(world.broadcast_in_place(&mut room, 0), ErrorKind::Transport, &words);
        } else {
            world.barrier().unwrap();
            let address = data.as_mut().as_mut_ptr();
            let mut request = world.start(op::broadcast_in_place(data, 0)).unwrap();
            request.is_complete();
            damage(address);
            latch.signal();
            request.wait().ok();
        }
    });
}

#[test]
fn a_byte_that_changes_in_shared_memory_is_found() {
    // It reads all the shared memory of its process, so no other test may run there.
    processes(1, || {
        for (number, len) in (0..).zip([32, 1000, 20_000]) {
            let mark = [b"a mark of the checksum test ".as_slice(), &[number]].concat();
            let make = || [&mark[..], &vec![0; len - mark.len()]].concat();
            assert_damage_is_found(TestTransport::Shm, make, |_| damage_shared_copies(&mark));
        }
    });
}

#[test]
fn a_byte_that_changes_in_a_zero_copy_buffer_is_found() {
    // As faulty memory would, this changes the buffer behind the program's back.
    let damage = |address: *mut u8| {
        let memory = File::options().write(true).open("/proc/self/mem").unwrap();
        memory.write_at(&[1], address.addr() as u64).unwrap();
    };
    assert_damage_is_found(TestTransport::P2p, || vec![0_u8; LARGE], damage);
    assert_damage_is_found(TestTransport::Both, || SharedBuffer::zeroed(LARGE).unwrap(), damage);
}
