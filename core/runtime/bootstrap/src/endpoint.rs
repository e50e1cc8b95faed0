//! Connects to a listener that may have several addresses.
//!
//! The addresses are tried in order, and a slow attempt overlaps the next ones. Only the handshake
//! shows that an address leads to the listener, because a private address may exist on many hosts.
//! Once an address has led there, no other is used, so that a refusal is that listener's own.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use oxccl_ip::{HEAD_START, STAGGER};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    background,
    handshake::{HandshakeError, Identity, Key, LIMIT},
    net::{self, Stream},
    secure_stream::SecureStream,
};

/// A rank's first address is tried alone for this long. A query must end within a second.
const RANK_HEAD_START: Duration = Duration::from_millis(250);
/// How long the first address may still take after a later one has refused. TCP sends its third SYN
/// within this time.
const FIRST_ADDRESS_GRACE: Duration = Duration::from_millis(3500);

/// The address at which a listener is known to be reachable. Copies of its endpoint share this.
pub(crate) type KnownAddress = Arc<OnceLock<SocketAddr>>;

/// A listener: who it is, and where it may be.
#[derive(Clone)]
pub(crate) struct Endpoint {
    identity: Identity,
    /// Best first. There is at least one.
    addresses: Arc<[SocketAddr]>,
    known: KnownAddress,
    /// How long the first address is tried alone.
    head_start: Duration,
}

impl Endpoint {
    /// A rendezvous server. A rank's data follows the network on which the rank reached the server,
    /// so one lost packet must not make the rank take a later address.
    pub(crate) fn of_server(secret: &Key, addresses: &[SocketAddr]) -> Endpoint {
        Endpoint {
            identity: Identity::of_server(secret),
            addresses: addresses.into(),
            known: KnownAddress::default(),
            head_start: HEAD_START,
        }
    }

    pub(crate) fn of_rank(
        identity: Identity,
        addresses: impl IntoIterator<Item = SocketAddr>,
        known: KnownAddress,
    ) -> Endpoint {
        let addresses = addresses.into_iter().collect();
        Endpoint { identity, addresses, known, head_start: RANK_HEAD_START }
    }

    /// The address that is known to work, or else the best.
    pub(crate) fn address(&self) -> SocketAddr {
        *self.known.get().unwrap_or(&self.addresses[0])
    }

    /// Records that the listener's process has connected to this one from `source`.
    pub(crate) fn note_source(&self, source: SocketAddr) {
        let ip = source.ip().to_canonical();
        if let Some(&address) = self.addresses.iter().find(|address| address.ip() == ip) {
            self.known.get_or_init(|| address);
        }
    }

    /// Connects as the rank `client`.
    pub(crate) async fn connect(&self, client: u32) -> Result<SecureStream, HandshakeError> {
        let mut race = Race::new(self.known.get().map_or(&self.addresses, std::slice::from_ref));
        while let Some((address, stream)) = race.next_connection(self.head_start).await {
            match self.identity.initiate(stream, client).await {
                Ok(stream) => {
                    self.known.get_or_init(|| address);
                    return Ok(stream);
                }
                Err(failure) => race.handshake_failures.push((address, failure)),
            }
        }
        Err(race.into_failure())
    }

    /// Connects as `client` and runs `exchange`. It repeats both, with growing pauses, until they
    /// succeed or the listener is shown to be gone.
    pub(crate) async fn retry<T, Exchange: Future<Output = io::Result<T>>>(
        &self,
        client: u32,
        exchange: impl Fn(SecureStream) -> Exchange,
    ) -> Option<T> {
        let mut pause = Duration::ZERO;
        loop {
            let attempt =
                async { Ok::<_, HandshakeError>(exchange(self.connect(client).await?).await?) };
            match attempt.await {
                Ok(answer) => return Some(answer),
                Err(failure) if failure.is_refusal() => return None,
                Err(failure) => {
                    let address = self.address();
                    oxccl_log::trace!(BOOTSTRAP, None, "could not reach {address}: {failure}")
                }
            }
            pause = background::back_off(pause);
            sleep(pause).await;
        }
    }
}

/// One pass over a listener's addresses.
struct Race {
    /// The addresses that say something about the listener if they fail: those that do not lead
    /// back to this host, or else all.
    telling: Vec<SocketAddr>,
    untried: VecDeque<SocketAddr>,
    connecting: JoinSet<(SocketAddr, io::Result<Stream>)>,
    /// The addresses that have not failed yet.
    pending: Vec<SocketAddr>,
    connect_failures: Vec<(SocketAddr, io::Error)>,
    handshake_failures: Vec<(SocketAddr, HandshakeError)>,
}

impl Race {
    fn new(addresses: &[SocketAddr]) -> Race {
        let (telling, own) = oxccl_ip::split_off_own(addresses);
        let untried = telling.iter().copied().chain(own).collect();
        Race {
            telling,
            untried,
            connecting: JoinSet::new(),
            pending: Vec::new(),
            connect_failures: Vec::new(),
            handshake_failures: Vec::new(),
        }
    }

    /// The next TCP connection to be made, or none once every address has failed.
    async fn next_connection(&mut self, head_start: Duration) -> Option<(SocketAddr, Stream)> {
        let attempt = |address| async move {
            let made = timeout(LIMIT, net::connect(address)).await;
            (address, made.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into())))
        };
        // The usual case needs no task.
        if self.untried.len() == 1 && self.pending.is_empty() {
            let outcome = attempt(self.untried.pop_front()?).await;
            return self.record(outcome);
        }
        let mut last_start = Instant::now();
        loop {
            // Each pass follows a failure or a wait that ran out, so it starts another address.
            if let Some(address) = self.untried.pop_front() {
                self.connecting.spawn(attempt(address));
                self.pending.push(address);
                last_start = Instant::now();
            }
            let is_first_pending = self.pending.contains(&self.telling[0]);
            let wait = match (self.untried.is_empty(), self.was_refused(), is_first_pending) {
                (false, _, true) if self.pending.len() == 1 && self.connect_failures.is_empty() => {
                    head_start
                }
                (false, ..) => STAGGER,
                // A listener that has ended refuses at once, and silent addresses must not delay
                // that news for long. But the refusal may be a firewall's, so allow for a lost SYN.
                (true, true, false) => HEAD_START,
                (true, true, true) => FIRST_ADDRESS_GRACE,
                (true, false, _) => 2 * LIMIT,
            };
            tokio::select! {
                biased;
                ended = self.connecting.join_next() => {
                    if let Some(connection) = self.record(ended?.ok()?) {
                        return Some(connection);
                    }
                }
                () = sleep_until(last_start + wait) => if self.untried.is_empty() {
                    return None;
                },
            }
        }
    }

    fn record(
        &mut self,
        (address, outcome): (SocketAddr, io::Result<Stream>),
    ) -> Option<(SocketAddr, Stream)> {
        self.pending.retain(|other| *other != address);
        let stream = outcome.map_err(|error| self.connect_failures.push((address, error))).ok()?;
        Some((address, stream))
    }

    fn was_refused(&self) -> bool {
        let by_kernel = self.connect_failures.iter();
        let by_kernel = by_kernel.filter(|(_, error)| error.kind() == ErrorKind::ConnectionRefused);
        let by_program = self.handshake_failures.iter().filter(|(_, failure)| failure.is_refusal());
        let mut refusing = by_kernel.map(|(at, _)| at).chain(by_program.map(|(at, _)| at));
        refusing.any(|address| self.telling.contains(address))
    }

    /// The one failure that says most about the listener.
    fn into_failure(mut self) -> HandshakeError {
        self.handshake_failures.retain(|(address, _)| self.telling.contains(address));
        self.connect_failures.retain(|(address, _)| self.telling.contains(address));

        // A handshake that was cut short may have been with the listener, so it outranks a refusal.
        let answers = self.handshake_failures.into_iter().map(|(_, failure)| failure);
        if let Some(failure) = answers.min_by_key(HandshakeError::is_refusal) {
            return failure;
        }

        // Next comes an error of this process, such as a lack of descriptors, and then a refusal.
        let has_no_route = |error: &io::Error| {
            let codes = [libc::ENETUNREACH, libc::EADDRNOTAVAIL, libc::EAFNOSUPPORT];
            error.raw_os_error().is_some_and(|code| codes.contains(&code))
        };
        let is_silent = |error: &io::Error| {
            use ErrorKind::{HostUnreachable, PermissionDenied, TimedOut};
            matches!(error.kind(), HostUnreachable | PermissionDenied | TimedOut)
        };
        let (unreachable, others): (Vec<_>, Vec<_>) = (self.connect_failures.into_iter())
            .partition(|(_, error)| has_no_route(error) || is_silent(error));
        let others = others.into_iter().map(|(_, error)| HandshakeError::Io(error));
        if let Some(failure) = others.min_by_key(HandshakeError::is_refusal) {
            return failure;
        }
        let reasons = unreachable.iter().map(|(address, error)| format!("{address}: {error}"));
        let reasons = Vec::from_iter(reasons).join("; ");
        match unreachable.iter().all(|(_, error)| has_no_route(error)) {
            true => HandshakeError::NoRoute(reasons),
            false => HandshakeError::NoAnswer(reasons),
        }
    }
}
