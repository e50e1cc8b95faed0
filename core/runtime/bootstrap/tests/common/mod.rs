//! Ranks as threads, and event handlers that tests can wait on.

// Each test program uses its own part of this.
#![allow(dead_code)]

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{
    ControlChannel, Error, Event, EventHandler, Gone, Job, JoinArgs, Rendezvous,
};
use socket2::{Domain, Socket, Type};

/// How long a test waits for something that must happen.
pub(crate) const LONG: Duration = Duration::from_secs(30);
pub(crate) const KEY: &str = "correct horse battery staple";

pub(crate) fn join_args(rank: u32, size: u32) -> JoinArgs {
    JoinArgs {
        rank,
        size,
        host_name: format!("host{rank}"),
        peer_info: vec![rank as u8; 1024],
        agreed: vec![("ALGO".into(), "ring".into())],
        timeout: Some(LONG),
        peer_timeout: Some(LONG),
        listen: Default::default(),
        key: None,
        existing_ranks: None,
    }
}

/// A loopback port, held as a launcher holds it: bound and not listening.
pub(crate) struct ReservedPort {
    pub(crate) address: SocketAddr,
    _held: Socket,
}

impl ReservedPort {
    pub(crate) fn new() -> ReservedPort {
        ReservedPort::on("127.0.0.1".parse().unwrap()).unwrap()
    }

    pub(crate) fn on(ip: IpAddr) -> std::io::Result<ReservedPort> {
        let any = SocketAddr::new(ip, 0);
        let socket = Socket::new(Domain::for_address(any), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&any.into())?;
        Ok(ReservedPort { address: socket.local_addr()?.as_socket().unwrap(), _held: socket })
    }

    pub(crate) fn join(&self, join_args: JoinArgs) -> Result<Job, Error> {
        join_at("127.0.0.1", self.address.port(), join_args)
    }

    /// Connects as soon as something listens here.
    pub(crate) fn connect(&self) -> TcpStream {
        eventually(|| TcpStream::connect(self.address).ok())
    }
}

pub(crate) fn join_at(host: &str, port: u16, join_args: JoinArgs) -> Result<Job, Error> {
    Job::join(Rendezvous::Address { host, port, key: KEY, one_host: false }, join_args)
}

/// Runs `work` on every item at once, each on a thread.
pub(crate) fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(move || work(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn job_of(size: u32) -> Vec<Job> {
    let port = ReservedPort::new();
    each(0..size, |rank| port.join(join_args(rank, size)).unwrap())
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Passes events on, and answers "ping" with "pong".
pub(crate) struct Forward(pub(crate) mpsc::Sender<Event>);

impl EventHandler for Forward {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        let ping = matches!(&event, Event::Message { bytes, .. } if bytes == b"ping");
        self.0.send(event).ok();
        ping.then(|| b"pong".to_vec())
    }
}

/// An open channel and what it has received.
pub(crate) struct TestChannel {
    pub(crate) channel: ControlChannel,
    pub(crate) events: mpsc::Receiver<Event>,
}

impl TestChannel {
    pub(crate) fn open(job: &Job, id: u64) -> TestChannel {
        let (sender, events) = mpsc::channel();
        TestChannel { channel: job.open(id, Arc::new(Forward(sender))), events }
    }

    pub(crate) fn on_all(jobs: &[Job], id: u64) -> Vec<TestChannel> {
        jobs.iter().map(|job| TestChannel::open(job, id)).collect()
    }

    pub(crate) fn send(&self, to: u32, text: &str) {
        self.channel.send(to, text.into());
    }

    #[track_caller]
    pub(crate) fn next(&self) -> Event {
        self.events.recv_timeout(LONG).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_quiet(&self) {
        assert_eq!(self.events.try_recv().ok(), None);
    }
}

pub(crate) fn message(from: u32, text: &str) -> Event {
    Event::Message { from, bytes: text.into() }
}

pub(crate) fn announcement(from: u32, text: &str) -> Event {
    Event::Announcement { from, bytes: text.into() }
}

pub(crate) fn closed(rank: u32) -> Event {
    Event::Gone { rank, why: Gone::Left }
}
