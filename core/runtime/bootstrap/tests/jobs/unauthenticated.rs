//! What clients without the secret can do and see.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use oxccl_bootstrap::{Job, JobId, Reach, Rendezvous};

use crate::common::*;

/// Copies one direction of a connection, and returns what passed.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let mut seen = Vec::new();
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        seen.extend(&buffer[..count]);
        to.write_all(&buffer[..count]).ok();
    }
    to.shutdown(Shutdown::Write).ok();
    seen
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn clients_that_idle_reset_or_send_junk_keep_nobody_out() {
    let port = ReservedPort::new();
    thread::scope(|scope| {
        let host = scope.spawn(|| port.join(join_args(0, 2)).unwrap());
        let idlers = Vec::from_iter((0..200).map(|_| port.connect()));
        socket2::SockRef::from(&port.connect()).set_linger(Some(Duration::ZERO)).unwrap();
        for junk in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096]] {
            let mut intruder = port.connect();
            let mut answer = Vec::new();
            intruder.write_all(junk).unwrap();
            intruder.read_to_end(&mut answer).ok();
            assert_eq!(answer, []);
        }
        let joiner = port.join(join_args(1, 2)).unwrap();
        assert_eq!(joiner.ranks(), host.join().unwrap().ranks());
        for mut idler in idlers {
            assert_eq!(idler.read(&mut [0]).unwrap_or(0), 0);
        }
    });
}

#[test]
fn the_secret_stays_off_the_wire_and_a_recording_admits_nobody() {
    let id = JobId::create(Reach::ThisHost, Default::default(), Some(LONG), None).unwrap();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    // An id is 12 bytes of header, the address in postcard, the reach, the secret and a check.
    let bytes = id.to_bytes();
    let (server, network, secret, check): (std::net::SocketAddr, bool, [u8; 32], [u8; 8]) =
        postcard::from_bytes(&bytes[12..]).unwrap();
    let fields =
        postcard::to_stdvec(&(proxy.local_addr().unwrap(), network, secret, check)).unwrap();
    let mut detour = [0; 128];
    let header = [&bytes[..8], &(fields.len() as u32).to_le_bytes(), &fields].concat();
    detour[..header.len()].copy_from_slice(&header);
    let detour = JobId::from_bytes(&detour).unwrap();

    let joiner = thread::spawn(|| Job::join(Rendezvous::Id(detour), join_args(1, 2)).unwrap());
    let near = proxy.accept().unwrap().0;
    let far = TcpStream::connect(server).unwrap();
    let seen = each([(&near, &far), (&far, &near)], |(from, to)| relay(from, to));
    assert!(contains(&seen[0], b"host1"), "the join request was not recorded");
    assert!(!secret.chunks(8).any(|part| seen.iter().any(|seen| contains(seen, part))));

    let mut replay = TcpStream::connect(server).unwrap();
    replay.write_all(&seen[0]).unwrap();
    let mut answer = [1; 72];
    replay.read_exact(&mut answer).unwrap();
    assert_eq!(answer[40..], [0; 32], "the rendezvous server gave its proof");

    let host = Job::join(Rendezvous::Id(id), join_args(0, 2)).unwrap();
    assert_eq!(host.ranks(), joiner.join().unwrap().ranks());
}
