//! Connects to a [`TokenListener`](super::TokenListener) by the first route that leads to it.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fmt,
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr, TcpStream},
    os::fd::{AsRawFd, RawFd},
    sync::Mutex,
    time::{Duration, Instant},
};

use oxccl_ip::{HEAD_START, STAGGER};

use super::{CONFIRM, Token, connect, send};
use crate::{Error, PerProcess, Result, explain, lock};

/// How long a route that won is tried first, before the best route gets another chance.
const REMEMBER_FOR: Duration = Duration::from_secs(60);

/// A route without its port, which differs between listeners.
type Addresses = (IpAddr, Option<IpAddr>);

/// For each best route that has lost: the route that won, and when.
static DETOURS: PerProcess<Mutex<HashMap<Addresses, (Addresses, Instant)>>> = PerProcess::new();

/// The best routes that have worked. If such a route fails later, it is in an outage. The runtime
/// waits for that to end or moves to another adapter, and knows to return. A detour would hide the
/// outage, and keep the link on a slower network for good.
static PROVEN: PerProcess<Mutex<HashSet<Addresses>>> = PerProcess::new();

/// One way to a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// An address of the listener.
    pub place: SocketAddr,
    /// The address to connect from. With none, the system chooses.
    pub source: Option<IpAddr>,
}

impl Route {
    /// A route to each of a listener's `places`, in order. Addresses that lead back to this host come
    /// last, unless the listener is on this host.
    pub fn to_each(places: &[SocketAddr]) -> Vec<Self> {
        let (others, own) = oxccl_ip::split_off_own(places);
        others.into_iter().chain(own).map(|place| Self { place, source: None }).collect()
    }

    fn addresses(self) -> Addresses {
        (self.place.ip(), self.source)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.place)?;
        self.source.map_or(Ok(()), |source| write!(f, " from {source}"))
    }
}

/// A connection that is being made. It never blocks.
///
/// It tries the routes in order, and a slow attempt overlaps the next ones. If there are several
/// routes, the listener confirms the connection that it accepts, because a private address may lead
/// to another host.
pub struct Connector {
    /// What each attempt sends.
    token: Token,
    best: Option<Route>,
    untried: VecDeque<Route>,
    attempts: Vec<Attempt>,
    /// When the next route is tried, even though no attempt has failed.
    next_start: Instant,
    failures: Vec<String>,
}

struct Attempt {
    route: Route,
    stream: TcpStream,
    /// How many bytes of the token are sent.
    sent: usize,
}

impl Attempt {
    /// Returns whether the connection is ready for use.
    fn advance(&mut self, token: Token) -> io::Result<bool> {
        let mut steps = || {
            while self.sent < size_of::<Token>() {
                self.sent += send(&self.stream, &token.to_le_bytes()[self.sent..])?;
            }
            let mut answer = [0];
            if token & CONFIRM != 0 && (self.stream.read(&mut answer)?, answer) != (1, [1]) {
                return Err(io::Error::other("the peer does not listen there"));
            }
            Ok(true)
        };
        steps().or_else(|e| if e.kind() == ErrorKind::WouldBlock { Ok(false) } else { Err(e) })
    }
}

impl Connector {
    /// Starts connecting to the listener that has `token`. The `routes` are best first.
    pub fn new(mut routes: Vec<Route>, token: Token) -> Result<Self> {
        let best = routes.first().copied();
        let detour = best.and_then(|best| lock(DETOURS.get()).get(&best.addresses()).copied());
        if let Some((detour, _)) = detour.filter(|(_, since)| since.elapsed() < REMEMBER_FOR) {
            routes.sort_by_key(|route| route.addresses() != detour);
        }
        let token = if routes.len() > 1 { token | CONFIRM } else { token & !CONFIRM };
        if let Some(best) = best.filter(|best| lock(PROVEN.get()).contains(&best.addresses())) {
            routes = vec![best];
        }
        let mut connector = Self {
            token,
            best,
            untried: routes.into(),
            attempts: Vec::new(),
            next_start: Instant::now(),
            failures: Vec::new(),
        };
        connector.start_next()?;
        Ok(connector)
    }

    /// Returns the connection and its route, once the token is sent and any confirmation has come.
    /// It fails when every route has failed. Do not poll again after either outcome.
    pub fn poll(&mut self) -> Result<Option<(TcpStream, Route)>> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            match attempt.advance(self.token) {
                Ok(false) => index += 1,
                Ok(true) => {
                    let Attempt { route, stream, .. } = self.attempts.remove(index);
                    self.attempts.clear();
                    self.remember(route);
                    return Ok(Some((stream, route)));
                }
                Err(error) => {
                    let route = self.attempts.remove(index).route;
                    self.failures.push(format!("{route}: {}", explain(error)));
                }
            }
        }
        if self.attempts.is_empty() || Instant::now() >= self.next_start {
            self.start_next()?;
        }
        Ok(None)
    }

    /// The descriptor of the oldest attempt that is under way.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.attempts.first().map(|attempt| attempt.stream.as_raw_fd())
    }

    /// Starts the next route that does not fail at once. Fails if no attempt is then under way.
    fn start_next(&mut self) -> Result<()> {
        while let Some(route) = self.untried.pop_front() {
            match connect(route.place, route.source) {
                Ok(stream) => {
                    // An attempt that is alone is the best that remains.
                    let wait = if self.attempts.is_empty() { HEAD_START } else { STAGGER };
                    self.next_start = Instant::now() + wait;
                    self.attempts.push(Attempt { route, stream, sent: 0 });
                    break;
                }
                Err(error) => self.failures.push(format!("{route}: {}", explain(error))),
            }
        }
        match (self.attempts.is_empty(), self.failures.is_empty()) {
            (false, _) => Ok(()),
            (true, true) => Err(Error::new("the peer has no address that the settings allow")),
            (true, false) => {
                Err(Error::new(format!("cannot connect to {}", self.failures.join(", or to "))))
            }
        }
    }

    fn remember(&self, winner: Route) {
        let Some(best) = self.best.map(Route::addresses) else { return };
        let mut detours = lock(DETOURS.get());
        let winner = winner.addresses();
        let is_current =
            |&(detour, since): &(_, Instant)| detour == winner && since.elapsed() < REMEMBER_FOR;
        if winner == best {
            detours.remove(&best);
            lock(PROVEN.get()).insert(best);
        } else if !detours.get(&best).is_some_and(is_current) {
            detours.insert(best, (winner, Instant::now()));
        }
    }
}
