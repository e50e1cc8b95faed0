//! What clients without the secret can do and see.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use oxccl_bootstrap::{Job, JobId, Reach, Rendezvous};

use crate::common::*;

/// Copies one direction of a connection, and returns what passed. It changes the byte at `flip`.
fn relay(mut from: &TcpStream, mut to: &TcpStream, flip: Option<usize>) -> Vec<u8> {
    let mut seen = Vec::new();
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let offset = flip.and_then(|at| at.checked_sub(seen.len()));
        offset.and_then(|at| buffer[..count].get_mut(at)).into_iter().for_each(|byte| *byte ^= 1);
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

/// The bytes of a client's handshake, and of a listener's.
const HELLO: usize = 8 + 4 + 48;
const ANSWER: usize = 8 + 48;

/// A job's id, and a copy of it that leads to a proxy.
struct Detour {
    id: JobId,
    through_proxy: JobId,
    proxy: TcpListener,
    server: SocketAddr,
    secret: [u8; 32],
}

impl Detour {
    fn new() -> Detour {
        let id = JobId::create(Reach::ThisHost, Default::default(), Some(LONG), None).unwrap();
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        // After its preamble an id has the addresses, the port, the reach, the secret and a check.
        let mut bytes = id.to_bytes();
        let (ips, port, network, secret, check): (Vec<IpAddr>, u16, bool, [u8; 32], [u8; 8]) =
            postcard::from_bytes(&bytes[8..]).unwrap();
        let fields = (&ips, proxy.local_addr().unwrap().port(), network, secret, check);
        postcard::to_slice(&fields, &mut bytes[8..]).unwrap();
        let through_proxy = JobId::from_bytes(&bytes).unwrap();
        Detour { id, through_proxy, proxy, server: (ips[0], port).into(), secret }
    }

    /// Relays one connection, and returns what the client and the server sent.
    fn relay(&self, flip: Option<usize>) -> Vec<Vec<u8>> {
        let near = self.proxy.accept().unwrap().0;
        let far = TcpStream::connect(self.server).unwrap();
        each([(&near, &far, flip), (&far, &near, None)], |(from, to, flip)| relay(from, to, flip))
    }

    /// All that the server sends to a client that sends `bytes`.
    fn answer_to(&self, bytes: &[u8]) -> Vec<u8> {
        let mut client = TcpStream::connect(self.server).unwrap();
        client.write_all(bytes).unwrap();
        let mut answer = Vec::new();
        client.read_to_end(&mut answer).ok();
        answer
    }
}

#[test]
fn a_recording_shows_no_request_and_no_secret_and_admits_nobody() {
    let detour = Detour::new();
    let id = detour.through_proxy.clone();
    let joiner = thread::spawn(|| Job::join(Rendezvous::Id(id), join_args(1, 2)).unwrap());
    let seen = detour.relay(None);
    assert!(seen[0].len() > HELLO + 1024 && seen[1].len() > ANSWER, "the request was not recorded");
    for hidden in [&b"host1"[..], b"ALGO", &[1; 8]].into_iter().chain(detour.secret.chunks(8)) {
        assert!(!seen.iter().any(|seen| contains(seen, hidden)), "{hidden:?}");
    }

    // A replay gets a new key, and no reply to the request.
    let answer = detour.answer_to(&seen[0]);
    assert!(answer.len() == ANSWER && answer[8..40] != seen[1][8..40]);

    // A client that cannot make the first message gets nothing that depends on the secret.
    for at in 8..HELLO {
        let mut hello = seen[0][..HELLO].to_vec();
        hello[at] ^= 1;
        assert_eq!(detour.answer_to(&hello)[8..], [0; 48], "byte {at}");
    }

    let host = Job::join(Rendezvous::Id(detour.id), join_args(0, 2)).unwrap();
    assert_eq!(host.ranks(), joiner.join().unwrap().ranks());
}

#[test]
fn a_changed_request_is_not_taken_and_the_rank_sends_it_again() {
    let detour = Detour::new();
    let id = detour.through_proxy.clone();
    let joiner = thread::spawn(|| Job::join(Rendezvous::Id(id), join_args(1, 2)).unwrap());
    for at in [2, 10, 500, 1000] {
        assert_eq!(detour.relay(Some(HELLO + at))[1].len(), ANSWER, "byte {at} was accepted");
    }
    detour.relay(None);
    let host = Job::join(Rendezvous::Id(detour.id), join_args(0, 2)).unwrap();
    assert_eq!(host.ranks()[1].peer_info, [1; 1024]);
    joiner.join().unwrap();
}
