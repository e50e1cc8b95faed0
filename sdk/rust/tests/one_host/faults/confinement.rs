//! What a job does when it may do less, and how little it exposes.

use std::{
    env, fs,
    net::{IpAddr, SocketAddr, TcpListener},
    path::PathBuf,
    thread,
};

use oxccl::{Communicator, ErrorKind, Reach, Sum};

use crate::{
    common::{
        TestTransport, assert_all_passed, config, is_rank, outputs, processes, ranks, threads,
    },
    support::{LARGE, assert_fails, assert_usable, pattern, summed},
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
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    let flags = libc::SECCOMP_FILTER_FLAG_TSYNC;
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
        let me = world.rank();
        let peer = 1 - world.rank();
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
        assert_all_passed(&outputs(ranks));
    }
}

/// The address of each TCP socket on which this process listens.
fn listening() -> Vec<SocketAddr> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap();
    let own: Vec<PathBuf> = descriptors.flat_map(|fd| fs::read_link(fd?.path())).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let address = |line: &str| {
        let [_, local, _, "0A", _, _, _, _, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (digits, port) = local.split_once(':')?;
        let word = |at| u32::from_str_radix(&digits[at..at + 8], 16).unwrap().to_ne_bytes();
        let bytes: Vec<u8> = (0..digits.len()).step_by(8).flat_map(word).collect();
        let address = match <[u8; 4]>::try_from(bytes) {
            Ok(short) => IpAddr::from(short),
            Err(long) => IpAddr::from(<[u8; 16]>::try_from(long).unwrap()),
        };
        let address = SocketAddr::new(address.to_canonical(), u16::from_str_radix(port, 16).ok()?);
        own.contains(&format!("socket:[{inode}]").into()).then_some(address)
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(address).collect()
}

fn assert_listens_on_loopback_only(world: &Communicator) {
    assert_usable(world);
    let addresses = listening();
    assert!(addresses.iter().all(|address| address.ip().is_loopback()), "{addresses:?}");
    let mut seen = [addresses.len()];
    world.all_reduce_in_place(&mut seen, Sum).unwrap();
    assert_ne!(seen, [0], "no listener was seen");
}

#[test]
fn a_job_on_one_host_listens_on_loopback_only() {
    if is_rank() {
        let config = TestTransport::Socket.config(false);
        assert_listens_on_loopback_only(&config.init().unwrap());
        threads(&config, 2, |world| assert_listens_on_loopback_only(&world));
        return;
    }
    let mut ranks = ranks(3, |_| Vec::new());
    ranks.iter_mut().for_each(|rank| _ = rank.env("LOCAL_WORLD_SIZE", "3"));
    assert_all_passed(&outputs(ranks));
}

#[test]
fn the_port_range_holds_every_listener_and_two_jobs_in_it_do_not_mix() {
    // The system gives these ports to nobody unasked.
    const PORTS: std::ops::RangeInclusive<u16> = 23_100..=23_163;
    processes(1, || {
        let range = format!("{}-{}", PORTS.start(), PORTS.end());
        let config = TestTransport::Socket.config(false).set("PORT_RANGE", range);
        let assert_within = || {
            let addresses = listening();
            let is_within = addresses.iter().all(|address| PORTS.contains(&address.port()));
            assert!(is_within && !addresses.is_empty(), "{addresses:?}");
        };
        let _meeting_point = config.create_job(Reach::ThisHost).unwrap();
        assert_within();
        thread::scope(|scope| {
            for job in [1, 100] {
                let config = &config;
                // Each takes the ports that the other has just let go of.
                scope.spawn(move || {
                    for _again in 0..5 {
                        threads(config, 3, |world| {
                            let mut sum = [job];
                            let request = world.start(oxccl::op::barrier()).unwrap();
                            assert_within();
                            request.wait().unwrap();
                            world.all_reduce_in_place(&mut sum, Sum).unwrap();
                            assert_eq!(sum, [3 * job]);
                        });
                    }
                });
            }
        });
    });
}

#[test]
fn a_port_range_that_is_used_up_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let words = format!("every port in OXCCL_PORT_RANGE={port}-{port} is in use");
    let outcome = config().set("PORT_RANGE", port.to_string()).threads(2);
    assert_fails(outcome, ErrorKind::Startup, &[&words]);
}

#[test]
fn the_environment_is_never_written() {
    unsafe extern "C" {
        static environ: *const *const libc::c_char;
    }
    // Setting a variable, even to the value that it has, changes one of these pointers.
    let pointers = || {
        // SAFETY: the list ends with a null pointer, and nothing here changes it.
        let entries = (0..).map(|index| unsafe { *environ.add(index) });
        (
            Vec::from_iter(entries.take_while(|entry| !entry.is_null())),
            Vec::from_iter(env::vars_os()),
        )
    };
    processes(2, || {
        let before = pointers();
        for transport in TestTransport::ALL {
            assert_usable(&transport.config(false).set("DEBUG", "INFO").init().unwrap());
        }
        assert!(before == pointers());
    });
}
