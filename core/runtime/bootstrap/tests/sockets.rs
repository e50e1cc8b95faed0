//! Tests that look at, or reset, the sockets of this very process, and so take turns.

mod common;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use common::*;
use oxccl_bootstrap::{Event, Job, JobId, Reach, Rendezvous};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use socket2::Socket;

/// Sees only the sockets made during its turn.
struct SocketSnapshot {
    before: BTreeSet<(i32, String)>,
    _turn: MutexGuard<'static, ()>,
}

fn descriptors() -> BTreeSet<(i32, String)> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let described = entries.filter_map(|entry| {
        let target = entry.path().read_link().ok()?.to_str()?.to_owned();
        Some((entry.file_name().to_str()?.parse().ok()?, target))
    });
    described.filter(|(_, target)| !target.starts_with("/proc")).collect()
}

impl SocketSnapshot {
    fn new() -> SocketSnapshot {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // The bootstrap thread keeps a few descriptors for good.
        drop(job_of(2));
        SocketSnapshot { before: descriptors(), _turn: turn }
    }

    fn opened(&self) -> Vec<i32> {
        descriptors().difference(&self.before).map(|(number, _)| *number).collect()
    }

    /// Copies of the new TCP sockets that listen, or of those that do not.
    fn sockets(&self, listening: bool) -> Vec<Socket> {
        let numbers = self.opened();
        let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
        let copies =
            numbers.iter().flat_map(|n| pidfd_getfd(&process, *n, PidfdGetfdFlags::empty()));
        let tcp =
            copies.map(Socket::from).filter(|s| s.domain().ok() != Some(socket2::Domain::UNIX));
        tcp.filter(|s| s.is_listener().ok() == Some(listening)).collect()
    }
}

#[test]
fn a_job_of_one_has_no_socket() {
    let snapshot = SocketSnapshot::new();
    let jobs = job_of(1);
    assert_eq!((jobs.len(), snapshot.opened()), (1, vec![]));
}

#[test]
fn a_rank_holds_one_listener_and_a_connection_for_each_power_of_two_each_way() {
    let snapshot = SocketSnapshot::new();
    let jobs = job_of(33);
    // Steps of 1, 2, 4, 8 and 16 each way; a step of 32 is a step of 1. The rank's listener,
    // directory file and liveness socket are three more.
    eventually(|| (snapshot.opened().len() == jobs.len() * (3 + 10)).then_some(()));
}

#[test]
fn listeners_are_on_loopback_and_ignore_junk() {
    let snapshot = SocketSnapshot::new();
    let channels = TestChannel::on_all(&job_of(2), 0);
    let listeners = snapshot.sockets(true);
    assert_eq!(listeners.len(), 2);
    for listener in listeners {
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        assert!(address.ip().is_loopback());
        let mut intruder = TcpStream::connect(address).unwrap();
        intruder.write_all(&[0xff; 100]).unwrap();
        assert_eq!(intruder.read(&mut [0]).unwrap_or(0), 0);
    }
    channels[0].send(1, "ping");
    assert_eq!(channels[0].next(), message(1, "pong"));
}

#[test]
fn messages_arrive_once_and_in_order_across_resets() {
    let snapshot = SocketSnapshot::new();
    let channels = TestChannel::on_all(&job_of(6), 1);
    let message = |number: usize| vec![number as u8; 1 + number * 401 % 65536];
    // Ranks 0 and 1 are neighbours; ranks 2 and 5 are not.
    let routes = [(0, 1), (1, 0), (2, 5), (5, 2)];
    let mut resets = 0;
    for round in 0..10 {
        let numbers = || 100 * round..100 * (round + 1);
        for (from, to) in routes {
            numbers().for_each(|number| channels[from].channel.send(to as u32, message(number)));
        }
        for number in numbers() {
            for (from, to) in routes {
                assert!(
                    channels[to].next()
                        == Event::Message { from: from as u32, bytes: message(number) }
                );
            }
            if number % 100 == 0 {
                resets +=
                    snapshot.sockets(false).iter().flat_map(rustix::net::connect_unspec).count();
            }
        }
    }
    assert!(resets >= 10);
    channels.iter().for_each(TestChannel::assert_quiet);
}

#[test]
fn creating_and_destroying_leaks_no_descriptor() {
    let snapshot = SocketSnapshot::new();
    for _ in 0..5 {
        let channels = TestChannel::on_all(&job_of(6), 1);
        channels[0].send(3, "ping");
        assert_eq!(channels[0].next(), message(3, "pong"));
        drop(channels);
        assert_eq!(snapshot.opened(), []);
    }
    let port = ReservedPort::new();
    assert!(each([0, 1, 1], |rank| port.join(join_args(rank, 3))).iter().all(Result::is_err));
    drop(port);
    let id = JobId::create(Reach::ThisHost, Default::default(), None, None).unwrap();
    Job::join(Rendezvous::Id(id), join_args(0, 1)).unwrap();
    // An id's server closes when it is cancelled, or when its first rank has waited too long.
    let timeout = Some(std::time::Duration::from_millis(20));
    let create = || JobId::create(Reach::ThisHost, Default::default(), timeout, None).unwrap();
    create().cancel(None, "it is not needed");
    assert!(Job::join(Rendezvous::Id(create()), join_args(0, 2)).unwrap_err().is_timeout());
    eventually(|| snapshot.opened().is_empty().then_some(()));
}
