//! Decides how long a rank keeps trying to reach the rendezvous server, and what it then reports.
//! No I/O.
//!
//! A rank 0 that is late looks like a refusal or a name that does not resolve, and those are retried
//! for the whole timeout. A wrong address usually looks different: there is no route, or no host
//! answers. Those are given a small part of the timeout.

use std::{net::SocketAddr, time::Duration};

use tokio::time::Instant;

use crate::{Error, handshake::HandshakeError};

/// An address at which no host answers is given this part of the timeout, and at least this long.
const SILENCE_DIVISOR: u32 = 20;
const MIN_SILENCE: Duration = Duration::from_secs(20);
/// An address to which there is no route is given this part of that time.
const NO_ROUTE_DIVISOR: u32 = 4;

const ADDRESS_ADVICE: &str = "Check that the address is one of rank 0's host, that \
    NCCL_SOCKET_IFNAME allows a network that joins the hosts, and that no firewall blocks the port";

/// What a rank knows of the server before it has reached it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServerState {
    /// The server is open, or has closed for good.
    Opened,
    /// The address is final, but rank 0 may not have opened the server yet.
    MayOpenLater,
    /// The address may be an earlier job's.
    MayMove,
}

pub(crate) struct Retries {
    rank: u32,
    timeout: Option<Duration>,
    start: Instant,
    has_warned: bool,
    /// When the attempts began that have all pointed to a wrong address.
    wrong_since: Option<Instant>,
    last_failure: String,
    is_loopback: bool,
}

impl Retries {
    pub(crate) fn new(rank: u32, timeout: Option<Duration>, start: Instant) -> Retries {
        Retries {
            rank,
            timeout,
            start,
            has_warned: false,
            wrong_since: None,
            last_failure: "no answer".into(),
            is_loopback: false,
        }
    }

    pub(crate) fn note_unresolved(&mut self, why: String) {
        self.last_failure = why;
        self.wrong_since = None;
    }

    /// Records an attempt on `server` that ran from `began` to `now`. Fails if the attempts have
    /// pointed to a wrong address for too long.
    pub(crate) fn note_failure(
        &mut self,
        (server, state): (SocketAddr, ServerState),
        failure: &HandshakeError,
        [began, now]: [Instant; 2],
    ) -> Result<(), Error> {
        self.is_loopback = server.ip().is_loopback();
        self.last_failure = match failure {
            HandshakeError::NoRoute(reasons) | HandshakeError::NoAnswer(reasons) => reasons.clone(),
            _ => format!("{server}: {failure}"),
        };
        let silence = self.timeout.map(|timeout| (timeout / SILENCE_DIVISOR).max(MIN_SILENCE));
        let limit = match failure {
            _ if state == ServerState::MayMove => None,
            HandshakeError::NoRoute(_) => silence.map(|silence| silence / NO_ROUTE_DIVISOR),
            HandshakeError::NoAnswer(_) => silence,
            // Rank 0 is refused by another host, since its own server is open. A load balancer may
            // do that until it has learnt of rank 0.
            _ if failure.is_refusal() && state == ServerState::Opened => silence,
            _ => None,
        };
        let Some(limit) = limit else {
            self.wrong_since = None;
            return Ok(());
        };
        if now - *self.wrong_since.get_or_insert(began) < limit {
            return Ok(());
        }
        Err(Error::Unreachable(format!(
            "rank {} could not reach the rendezvous server for {limit:?} ({}). {ADDRESS_ADVICE}",
            self.rank, self.last_failure
        )))
    }

    /// The one warning of a long wait, once it is due.
    pub(crate) fn take_warning(&mut self, now: Instant) -> Option<String> {
        let after = oxccl_log::warn_after(self.timeout);
        let is_due = now - self.start >= after && !std::mem::replace(&mut self.has_warned, true);
        is_due.then(|| format!("after {after:?}, {}. Still trying", self.describe()))
    }

    pub(crate) fn into_timeout(self) -> Error {
        Error::Timeout(self.describe())
    }

    fn describe(&self) -> String {
        let loopback = ". A loopback address reaches only a rank 0 on this host";
        format!(
            "rank {} could not reach the rendezvous server ({}); check that rank 0 was started, \
             and that its address and port are right{}",
            self.rank,
            self.last_failure,
            if self.is_loopback { loopback } else { "" }
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{ConnectionRefused, TimedOut};

    use super::{ServerState::*, *};

    /// After how many attempts of a second each a rank gives up, if it does within an hour.
    fn patience(
        timeout: Option<u64>,
        state: ServerState,
        failure: impl Fn(u64) -> HandshakeError,
    ) -> Option<u64> {
        let start = Instant::now();
        let mut retries = Retries::new(1, timeout.map(Duration::from_secs), start);
        let server = "192.0.2.1:1".parse().unwrap();
        (1..3600).find(|&second| {
            let span = [second - 1, second].map(|at| start + Duration::from_secs(at));
            retries.note_failure((server, state), &failure(second), span).is_err()
        })
    }

    #[test]
    fn a_wrong_address_gets_a_part_of_the_timeout_and_a_late_rank_0_gets_all() {
        let silent = |_| HandshakeError::NoAnswer(String::new());
        let no_route = |_| HandshakeError::NoRoute(String::new());
        let refused = |_| HandshakeError::Io(ConnectionRefused.into());
        assert_eq!(patience(Some(600), MayOpenLater, silent), Some(30));
        assert_eq!(patience(Some(7200), MayOpenLater, silent), Some(360));
        assert_eq!(patience(Some(60), MayOpenLater, no_route), Some(5));
        assert_eq!(patience(Some(600), Opened, refused), Some(30));

        assert_eq!(patience(None, Opened, no_route), None);
        assert_eq!(patience(Some(600), MayMove, silent), None);
        assert_eq!(patience(Some(600), MayOpenLater, refused), None);
        // A server that is stopped accepts connections, and does not finish the handshake.
        assert_eq!(patience(Some(600), Opened, |_| HandshakeError::Io(TimedOut.into())), None);
        let flapping = |second| if second % 25 == 0 { refused(second) } else { silent(second) };
        assert_eq!(patience(Some(600), MayOpenLater, flapping), None);
    }
}
