use std::{
    io::Write,
    net::{self, Ipv4Addr},
    time::{Duration, Instant},
};

use super::*;

fn door(ports: PortRange) -> Arc<Door> {
    Arc::new(Door::open(&[Ipv4Addr::LOCALHOST.into()], ports).unwrap())
}

/// A connection to the listener's port that has sent `bytes`.
fn caller(listener: &TokenListener, bytes: &[u8]) -> net::TcpStream {
    let mut stream = net::TcpStream::connect(listener.door.sockets[0].1).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn accepts(listener: &mut TokenListener) -> bool {
    let start = Instant::now();
    let mut polls = std::iter::repeat_with(|| listener.accept().unwrap().is_some());
    polls.find(|&came| came || start.elapsed() > Duration::from_secs(30)) == Some(true)
}

#[test]
fn each_listener_gets_its_own_peer_however_the_token_is_cut() {
    let door = door(PortRange::default());
    let [mut first, mut second] = [(); 2].map(|()| TokenListener::at(door.clone()).unwrap());
    let token = second.token.to_le_bytes();
    let mut peer = caller(&second, &token[..5]);
    assert!(second.accept().unwrap().is_none());
    peer.write_all(&token[5..]).unwrap();
    assert!(accepts(&mut second));
    assert!(first.accept().unwrap().is_none());
}

#[test]
fn junk_resets_and_idlers_get_nothing_and_keep_nobody_out() {
    let mut listener = TokenListener::at(door(PortRange::default())).unwrap();
    let mut strangers = Vec::new();
    for number in 0..4 * STRANGERS {
        let stranger = caller(&listener, &[0xff; 100][..[0, 0, 1, 16, 100][number % 5]]);
        if number % 7 == 0 {
            socket2::SockRef::from(&stranger).set_linger(Some(Duration::ZERO)).unwrap();
        } else {
            strangers.push(stranger);
        }
        assert!(listener.accept().unwrap().is_none());
        assert!(lock(&listener.door.hall).unknown.len() <= STRANGERS + 1);
    }
    let _peer = caller(&listener, &listener.token.to_le_bytes());
    assert!(accepts(&mut listener));
    drop(listener);
    for mut stranger in strangers {
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
    }
}

#[test]
fn a_range_that_is_used_up_is_named() {
    let taken = door(PortRange::default());
    let range = PortRange::parse(&taken.sockets[0].1.port().to_string()).unwrap();
    let error = Door::open(&[Ipv4Addr::LOCALHOST.into()], range).err().unwrap();
    assert!(error.to_string().contains("OXCCL_PORT_RANGE"), "{error}");
}
