use std::{
    io::Write,
    net::{self, Ipv4Addr},
    time::{Duration, Instant},
};

use super::*;

fn shared_port(ports: PortRange) -> Arc<SharedPort> {
    Arc::new(SharedPort::open(&[Ipv4Addr::LOCALHOST.into()], ports).unwrap())
}

/// A connection to the listener's port that has sent `bytes`.
fn client(listener: &TokenListener, bytes: &[u8]) -> net::TcpStream {
    let mut stream = net::TcpStream::connect(listener.shared_port.sockets[0].1).unwrap();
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
    let shared_port = shared_port(PortRange::default());
    let [mut first, mut second] = [(); 2].map(|()| TokenListener::at(shared_port.clone()).unwrap());
    let token = second.token.to_le_bytes();
    let mut peer = client(&second, &token[..5]);
    assert!(second.accept().unwrap().is_none());
    peer.write_all(&token[5..]).unwrap();
    assert!(accepts(&mut second));
    assert!(first.accept().unwrap().is_none());
}

#[test]
fn bad_and_idle_connections_get_no_data_and_block_no_peer() {
    let mut listener = TokenListener::at(shared_port(PortRange::default())).unwrap();
    let mut intruders = Vec::new();
    for number in 0..4 * MAX_UNIDENTIFIED {
        let intruder = client(&listener, &[0xff; 100][..[0, 0, 1, 16, 100][number % 5]]);
        if number % 7 == 0 {
            socket2::SockRef::from(&intruder).set_linger(Some(Duration::ZERO)).unwrap();
        } else {
            intruders.push(intruder);
        }
        assert!(listener.accept().unwrap().is_none());
        assert!(lock(&listener.shared_port.pending).unidentified.len() <= MAX_UNIDENTIFIED + 1);
    }
    let _peer = client(&listener, &listener.token.to_le_bytes());
    assert!(accepts(&mut listener));
    drop(listener);
    for mut intruder in intruders {
        assert_eq!(intruder.read(&mut [0]).unwrap_or(0), 0);
    }
}

#[test]
fn an_exhausted_port_range_is_named() {
    let taken = shared_port(PortRange::default());
    let range = PortRange::parse(&taken.sockets[0].1.port().to_string()).unwrap();
    let error = SharedPort::open(&[Ipv4Addr::LOCALHOST.into()], range).err().unwrap();
    assert!(error.to_string().contains("OXCCL_PORT_RANGE"), "{error}");
}

#[test]
fn a_connector_passes_over_routes_that_refuse_stay_silent_or_lead_to_another_listener() {
    let [mut wanted, mut other] =
        [(); 2].map(|()| TokenListener::at(shared_port(PortRange::default())).unwrap());
    let silent = net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let bound = socket(wanted.places()[0]).unwrap();
    bound.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
    let refusing = bound.local_addr().unwrap().as_socket().unwrap();
    let [right, wrong] = [wanted.places()[0], other.places()[0]];
    let token = wanted.token;
    let mut accepted = Vec::new();
    let mut run = |places: &[SocketAddr]| -> Result<(TcpStream, Route)> {
        let mut connector = Connector::new(Route::to_each(places), token)?;
        loop {
            assert!(other.accept().unwrap().is_none());
            accepted.extend(wanted.accept().unwrap());
            if let Some(connection) = connector.poll()? {
                return Ok(connection);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    };

    let error = run(&[refusing, wrong]).unwrap_err().to_string();
    assert!(error.contains(&format!("{refusing}: Connection refused")), "{error}");
    assert!(error.contains(&format!("{wrong}: the peer does not listen there")), "{error}");

    let (mut stream, route) = run(&[refusing, wrong, silent.local_addr().unwrap(), right]).unwrap();
    assert_eq!((route.place, accepted.len()), (right, 1));
    // Neither end is left with a byte of the exchange.
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(accepted[0].read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}
