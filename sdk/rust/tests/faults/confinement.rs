//! What a job does when it may do less, and how little it exposes.

use std::{env, fs, net::IpAddr, path::PathBuf};

use oxccl::{Communicator, Sum};

use crate::{
    common::{Transport, assert_passed, config, is_rank, outputs, ranks, threads},
    support::{LARGE, assert_usable, pattern, summed},
};

/// Makes `process_vm_readv` fail in every thread of this process, as containers often do.
fn deny_reading_other_processes() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let rule = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 1),
        rule(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        rule(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program and its rules outlive the call, which copies them.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) }, 0);
}

#[test]
fn a_rank_that_may_not_read_its_peer_gets_copies() {
    if is_rank() {
        let is_denied = |rank: usize| env::var("DENIED").unwrap().contains(&rank.to_string());
        if is_denied(env::var("RANK").unwrap().parse().unwrap()) {
            deny_reading_other_processes();
        }
        let world = config().init().unwrap();
        let (me, peer) = (world.rank(), 1 - world.rank());
        let mut data = pattern(me, LARGE);
        world.all_reduce_in_place(&mut data, Sum).unwrap();
        assert!(data == summed(0..2, LARGE));
        world.send_recv(&pattern(me, LARGE), peer, &mut data, peer, 0).unwrap();
        assert!(data == pattern(peer, LARGE));
        let links = world.links();
        assert!(links.iter().all(|link| link.plugin == "shm"), "{links:?}");
        if is_denied(peer) {
            assert!(links.iter().all(|link| link.sent.read == 0), "{links:?}");
            assert!(links.iter().map(|link| link.sent.staged).sum::<u64>() >= 8 * LARGE as u64);
        }
        return;
    }
    for denied in ["0 1", "1"] {
        let mut ranks = ranks(2, |_| Vec::new());
        ranks.iter_mut().for_each(|rank| _ = rank.env("DENIED", denied));
        outputs(ranks).iter().for_each(assert_passed);
    }
}

/// The address of each TCP socket on which this process listens.
fn listening() -> Vec<IpAddr> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap();
    let own: Vec<PathBuf> = descriptors.flat_map(|fd| fs::read_link(fd?.path())).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let address = |line: &str| {
        let [_, local, _, "0A", _, _, _, _, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let digits = local.split_once(':')?.0;
        let word = |at| u32::from_str_radix(&digits[at..at + 8], 16).unwrap().to_ne_bytes();
        let bytes: Vec<u8> = (0..digits.len()).step_by(8).flat_map(word).collect();
        let address = match <[u8; 4]>::try_from(bytes) {
            Ok(short) => IpAddr::from(short),
            Err(long) => IpAddr::from(<[u8; 16]>::try_from(long).unwrap()),
        };
        own.contains(&format!("socket:[{inode}]").into()).then_some(address.to_canonical())
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(address).collect()
}

fn assert_listens_on_loopback_only(world: &Communicator) {
    assert_usable(world);
    let addresses = listening();
    assert!(addresses.iter().all(IpAddr::is_loopback), "{addresses:?}");
    let mut seen = [addresses.len()];
    world.all_reduce_in_place(&mut seen, Sum).unwrap();
    assert_ne!(seen, [0], "no listener was seen");
}

#[test]
fn a_job_on_one_host_listens_on_loopback_only() {
    if is_rank() {
        let config = Transport::Socket.config(false);
        assert_listens_on_loopback_only(&config.init().unwrap());
        threads(&config, 2, |world| assert_listens_on_loopback_only(&world));
        return;
    }
    let mut ranks = ranks(3, |_| Vec::new());
    ranks.iter_mut().for_each(|rank| _ = rank.env("LOCAL_WORLD_SIZE", "3"));
    outputs(ranks).iter().for_each(assert_passed);
}
