//! The rendezvous server (NCCL's bootstrap root). It collects a join request from every rank, sends
//! out the result, and closes.
//!
//! Its port stays open until every rank has the result. A rank that still waits can therefore take
//! a closed port to mean that the server has died.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::acceptor::Acceptor;
use crate::descriptors::ShortageWatch;
use crate::endpoint::Endpoint;
use crate::handshake::{self, Identity, Key, QUERY_CLIENT};
use crate::join_table::{JoinTable, ServerOwner, ServerReply, ServerRequest};
use crate::net::{self, Listener};
use crate::rank_table::{self, RankTable};
use crate::wrong_loopback::WrongLoopbackWatch;
use crate::{Error, Gone, RankInfo, background, error, separate_ids, wire};

/// How long past the deadline the result may take to arrive.
pub(crate) const RESULT_GRACE: Duration = Duration::from_secs(5);
/// How long a rendezvous that cannot succeed stays open, so that late ranks hear why.
pub(crate) const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// The same after a death, which the ranks that have registered must hear of soon.
const DEATH_GRACE: Duration = Duration::from_millis(300);
/// How long one rank is given to receive an error.
const ERROR_SEND_TIMEOUT: Duration = Duration::from_secs(3);
const SENDS_AT_ONCE: usize = 32;

pub(crate) struct ServerOptions {
    pub(crate) secret: Key,
    /// How long the server stays open after the first rank has arrived.
    pub(crate) timeout: Option<Duration>,
    pub(crate) owner: ServerOwner,
    /// For a server on loopback: the addresses at which ranks on other hosts may be looking for it.
    pub(crate) unserved: Vec<IpAddr>,
}

/// A running rendezvous server. Dropping this handle leaves the server running.
pub(crate) struct RendezvousServer(JoinHandle<()>);

impl RendezvousServer {
    pub(crate) fn open(
        listener: Listener,
        options: ServerOptions,
    ) -> Result<RendezvousServer, Error> {
        let address = listener.local_addr().map_err(Error::system("find a listener's port"))?;
        let nonce = handshake::random().map_err(Error::system("generate a nonce"))?;
        let shortage = ShortageWatch::watch();
        background::run(async move {
            let acceptor = Acceptor::new(
                listener,
                [Identity::of_server(&options.secret); 2],
                wire::MAX_FRAME,
            )?;
            Ok(RendezvousServer(tokio::spawn(serve(acceptor, address, nonce, options, shortage))))
        })?
    }

    /// Gives the server `grace` to finish. Its port is free when this returns.
    pub(crate) fn close(mut self, grace: Duration) -> Result<(), Error> {
        background::run(async move {
            if timeout(grace, &mut self.0).await.is_err() {
                self.0.abort();
                self.0.await.ok();
            }
        })
    }
}

async fn serve(
    mut acceptor: Acceptor,
    address: SocketAddr,
    nonce: Key,
    ServerOptions { secret, timeout: limit, mut owner, unserved }: ServerOptions,
    shortage: ShortageWatch,
) {
    let mut table = JoinTable::default();
    // An id may be made long before it is used, so the deadline and the warning's timer start with
    // the first request.
    let mut deadline = background::deadline(None);
    let mut warning = None;
    let mut probing = pin!(find_death(Vec::new()));
    let after = oxccl_log::warn_after(limit);
    let mut is_out_of_descriptors = false;
    let mut wrong_loopback = WrongLoopbackWatch::start(address, unserved, secret);
    // The program made the id, and this process holds the only rank that has joined it so far.
    let is_from_program = owner.is_none();
    let mut is_creator_alone = false;
    let mut other_id = pin!(separate_ids::find(None));
    let likely_cause = |is_creator_alone| if is_creator_alone { separate_ids::ADVICE } else { "" };

    // Collect requests, and meanwhile probe the registered ranks for deaths.
    while !table.is_full() && Instant::now() < deadline {
        let new_error = tokio::select! {
            incoming = acceptor.next() => 'call: {
                let joiner = match wire::decode::<ServerRequest>(&incoming.first_frame) {
                    Ok(Ok(joiner)) if joiner.is_valid() => joiner,
                    request => break 'call request.ok().and_then(Result::err),
                };
                let Ok(reached) = incoming.stream.socket().local_addr() else { break 'call None };
                let reached = reached.ip().to_canonical();
                let is_ours = joiner.process == std::process::id() && joiner.info.address == reached;
                if is_ours {
                    owner.get_or_insert_with(|| (joiner.rank, joiner.info.clone()));
                }
                is_creator_alone = is_from_program && is_ours && table.joiners().next().is_none();
                other_id.set(separate_ids::find(is_creator_alone.then_some((joiner.rank, joiner.size))));
                // Once one rank times out the job cannot start, so all are told then who is
                // missing.
                deadline = deadline.min(background::deadline(Some(joiner.time_left)));
                if table.joiners().next().is_none() {
                    deadline = deadline.min(background::deadline(limit));
                    warning = Some(Instant::now() + after);
                }
                table.add(joiner, reached);
                let round_trip = net::round_trip(incoming.stream.socket());
                table.longest_round_trip = table.longest_round_trip.max(round_trip);
                if table.has_fault() {
                    deadline = deadline.min(Instant::now() + FAILURE_GRACE);
                }
                incoming.reply(&ServerReply::Ok(owner.clone())).await;
                None
            },
            // The ranks in this process fail too, which frees descriptors for telling the others.
            error = shortage.wait(), if !table.has_fault() => Some(error),
            error = wrong_loopback.next_error() => Some(error),
            error = &mut other_id, if !table.has_fault() => Some(error),
            death = &mut probing => {
                let joiners = table.joiners().map(|g| (g.rank, g.info.clone(), g.listen_address()));
                probing.set(find_death(joiners.collect()));
                death.map(|death| shortage.check().err().unwrap_or(death))
            }
            () = sleep_until(warning.map_or(deadline, |due: Instant| due.min(deadline))) => {
                let missing = table.missing();
                let is_waiting = Instant::now() < deadline && !table.has_fault();
                if warning.take().is_some() && is_waiting && !missing.is_empty() {
                    let missing = error::list(&missing);
                    let cause = likely_cause(is_creator_alone);
                    oxccl_log::warn!(None, "start-up has waited {after:?} for {missing} to join{cause}");
                }
                None
            }
        };
        if let Some(error) = new_error.filter(|_| !is_out_of_descriptors) {
            // A rank that is out of descriptors fails very early, when many others have yet to
            // register.
            is_out_of_descriptors = matches!(error, Error::OutOfDescriptors { .. });
            // Ranks that are refused at another address try again only after a pause.
            let awaits_ranks = is_out_of_descriptors || matches!(error, Error::Unreachable(_));
            let grace = if awaits_ranks { FAILURE_GRACE } else { DEATH_GRACE };
            table.fail(name_owner(error, &owner));
            deadline = deadline.min(Instant::now() + grace);
        }
    }

    other_id.set(separate_ids::find(None));
    wrong_loopback.close().await;

    // Send the rank table down the tree from rank 0, or else the error to every rank.
    let failure = match table.result(nonce, acceptor.rejected, likely_cause(is_creator_alone)) {
        Ok(rank_table) => tokio::select! {
            _ = timeout_at(deadline + RESULT_GRACE, rank_table.distribute(&secret, [0])) => None,
            error = shortage.wait() => Some(name_owner(error, &owner)),
        },
        Err(error) => Some(error),
    };
    if let Some(error) = failure {
        send_error_to_all(&table, &secret, error).await;
    }
    acceptor.close().await;
}

/// Names the server's process, if `error` is that this process has run out of descriptors.
fn name_owner(error: Error, owner: &ServerOwner) -> Error {
    match (error, owner) {
        (error, Some((rank, info))) => error.of_rank(*rank, &info.host_name),
        (Error::OutOfDescriptors { rank: None, limit }, None) => Error::Cancelled(format!(
            "the process that created the id ran out of file descriptors: {limit}"
        )),
        (error, None) => error,
    }
}

/// Makes the `server` give `error` to every rank. Returns whether the server was there.
pub(crate) async fn cancel(server: Endpoint, error: Error) -> bool {
    let attempt = async {
        let mut stream = server.connect(QUERY_CLIENT).await.ok()?;
        stream.send(&ServerRequest::Err(error)).await.ok()?;
        // The server closes the connection once it has read the request.
        stream.receive(0).await.ok();
        Some(())
    };
    timeout(ERROR_SEND_TIMEOUT, attempt).await == Ok(Some(()))
}

/// As [`cancel`], for a server that may not be open yet. It retries only briefly.
pub(crate) async fn cancel_with_retry(server: Endpoint, error: Error) {
    let attempts = async {
        while !cancel(server.clone(), error.clone()).await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(FAILURE_GRACE, attempts).await.ok();
}

/// Waits one probe period, and then probes the port of each rank that has registered.
async fn find_death(joiners: Vec<(u32, RankInfo, SocketAddr)>) -> Option<Error> {
    sleep(net::probe_period(joiners.len())).await;
    for (rank, info, address) in joiners {
        if net::is_closed(address).await {
            let how = format!("it registered, but now refuses connections to {address}");
            return Some(Error::lost(rank, &info.host_name, &Gone::Died(how)));
        }
    }
    None
}

async fn send_error_to_all(table: &JoinTable, secret: &Key, error: Error) {
    oxccl_log::info!(BOOTSTRAP, None, "start-up failed: {error}");
    let frame: Arc<[u8]> = wire::encode(&Err::<RankTable, _>(error)).into();
    // Ranks in this process hear last, because the process may exit as soon as they do.
    for ours in [false, true] {
        let mut sends = JoinSet::new();
        for joiner in table.joiners().filter(|g| (g.process == std::process::id()) == ours) {
            if sends.len() == SENDS_AT_ONCE {
                sends.join_next().await;
            }
            let identity = Identity::of_rank(secret, joiner.rank, &joiner.token);
            let endpoint =
                Endpoint::of_rank(identity, [joiner.listen_address()], Default::default());
            sends.spawn(rank_table::send_join_result(
                endpoint,
                frame.clone(),
                Some(ERROR_SEND_TIMEOUT),
            ));
        }
        while sends.join_next().await.is_some() {}
    }
}
