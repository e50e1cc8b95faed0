//! The port that the harness reserves for each job.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, TcpListener},
    process::Command,
    thread,
};

use oxccl_harness::port::free_port;

use crate::common;

#[test]
fn a_reserved_port_can_be_listened_on_while_another_thread_starts_programs() {
    common::processes(1, || {
        let listen = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, free_port()))?.local_addr();
        let addresses = thread::scope(|scope| {
            let taker = scope.spawn(|| (0..500).map(listen).collect::<Result<HashSet<_>, _>>());
            while !taker.is_finished() {
                Command::new("true").status().unwrap();
            }
            taker.join().unwrap()
        });
        assert_eq!(addresses.unwrap().len(), 500);
    });
}
