//! A rank's side of start-up. It finds the rendezvous server, registers there, waits for the rank
//! table, and connects to its neighbours.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Error, Gone, Job, JobKey, RankInfo, Reach, Rendezvous,
    acceptor::{Acceptor, Incoming},
    background,
    descriptors::{self, ShortageWatch},
    directory,
    endpoint::Endpoint,
    error,
    handshake::{self, HandshakeError, Identity, Key, SERVER},
    join_table::{JoinRequest, ServerOwner, ServerReply, ServerRequest},
    liveness_socket::LivenessSocket,
    member::{LocalHandles, Member},
    message::START_UP_CHANNEL,
    net::{self, ListenOptions, Listener},
    rank_table::{self, JoinResult, MAX_HOST_NAME, MAX_PEER_INFO, MAX_RANKS, RankTable},
    rendezvous::ServerLocation,
    retries::{Retries, ServerState},
    server::{self, FAILURE_GRACE, RESULT_GRACE},
    wire,
};

/// What a peer may cost, whichever plugin links to it: a control connection, and a link's.
const DESCRIPTORS_PER_PEER: usize = 4;

/// The arguments of [`Job::join`].
#[derive(Clone, Debug)]
pub struct JoinArgs {
    /// This rank's number, below `size`.
    pub rank: u32,
    /// How many ranks the job has, up to 65,536.
    pub size: u32,
    /// This host's name, for messages; up to 255 bytes.
    pub host_name: String,
    /// Opaque information about this rank, given to every rank; up to 1 KiB.
    pub peer_info: Vec<u8>,
    /// Names and values that must be equal on all ranks, or every rank's join fails.
    pub agreed: Vec<(String, String)>,
    /// The limit on the whole start-up.
    pub timeout: Option<Duration>,
    /// A neighbour that is silent for this long is declared dead.
    pub peer_timeout: Option<Duration>,
    /// Where this rank, and any rendezvous server that it starts, may listen.
    pub listen: ListenOptions,
    /// The job key that goes with an id, or with one that this rank makes for a store.
    pub key: Option<JobKey>,
    /// When a job grows: the old job, and those of its ranks that come first in the new job. If any
    /// of them is lost, every rank's join fails at once.
    pub existing_ranks: Option<(Job, Arc<[u32]>)>,
}

/// A rank that has registered.
struct Registered {
    request: JoinRequest,
    listener: Listener,
    liveness_socket: Option<LivenessSocket>,
    secret: Key,
    server: SocketAddr,
    owner: ServerOwner,
}

impl Job {
    /// Joins the job at `rendezvous`, and blocks until every rank has joined. A rank that dies just
    /// as the last rank registers does not fail this call: its death is delivered when a channel is
    /// opened.
    pub fn join(mut rendezvous: Rendezvous<'_>, args: JoinArgs) -> Result<Job, Error> {
        oxccl_os::reserve_descriptors(DESCRIPTORS_PER_PEER * args.size as usize);
        let deadline = background::deadline(args.timeout);
        let shortage = ShortageWatch::watch();
        let with_rank = |error: Error| error.of_rank(args.rank, &args.host_name);
        let request = make_request(&args)?;
        // A job of one rank needs no server. But an id has one already, which registering closes.
        if args.size == 1 && !matches!(rendezvous, Rendezvous::Id(_)) {
            let secret = handshake::random().map_err(Error::system("generate a secret"))?;
            let ranks = vec![request.info];
            let listeners = vec![(0, request.token)];
            let rank_table = RankTable {
                nonce: Key::default(),
                peer_timeout: None,
                longest_round_trip: Duration::ZERO,
                ranks,
                listeners,
                known_addresses: Default::default(),
            };
            return Ok(Job::new(Arc::new(Member::new(0, secret, rank_table, None))));
        }

        // Rank 0 starts the server, unless the creator of the id did.
        let server = match args.rank {
            0 => rendezvous
                .start_server(&args.listen, args.timeout, args.key.as_ref(), &request.info)
                .map_err(with_rank)?,
            _ => None,
        };

        // Register with the server, and wait for the rank table.
        let registered = register(&mut rendezvous, request, deadline, &args, shortage);
        let mut grace = if registered.is_ok() { RESULT_GRACE } else { Duration::ZERO };
        let existing_ranks = args.existing_ranks.clone();
        let finish = |registered: Registered| {
            registered.finish(deadline + RESULT_GRACE, existing_ranks, shortage)
        };
        let job = registered.and_then(|registered| background::run(finish(registered))?);
        if let Err(error) = &job
            && error.is_own_shortage()
        {
            // This rank's sockets are closed by now, which frees descriptors for telling the
            // others. A server in this process learns of the shortage from the declaration.
            descriptors::declare_shortage();
            grace = RESULT_GRACE;
            if server.is_none() {
                report_shortage(&mut rendezvous, &args, with_rank(error.clone()));
            }
        }

        // Let the server finish sending its result, then wait for the neighbours.
        let closed = server.map_or(Ok(()), |server| server.close(grace));
        let job = job.and_then(|job| closed.map(|()| job)).map_err(with_rank)?;
        connect_neighbours(&job, deadline + RESULT_GRACE, shortage).map_err(with_rank)?;
        Ok(job)
    }
}

/// Tells the rendezvous server that this rank has run out of descriptors, if that is possible.
fn report_shortage(rendezvous: &mut Rendezvous<'_>, args: &JoinArgs, error: Error) {
    let venue = rendezvous.locate(args.key.as_ref(), Some(FAILURE_GRACE));
    if let Ok(ServerLocation { addresses: Ok(addresses), secret, .. }) = venue {
        background::run(server::cancel_with_retry(Endpoint::of_server(&secret, &addresses), error))
            .ok();
    }
}

/// Waits for a connection to each neighbour. A rank that left before that could not send its
/// goodbye, and would look dead.
fn connect_neighbours(job: &Job, deadline: Instant, shortage: ShortageWatch) -> Result<(), Error> {
    let member = job.member();
    let rank = job.rank();
    loop {
        member.wait(descriptors::POLL, |state| state.unconnected_neighbours().is_empty());
        if let Err(error) = shortage.check() {
            leave_with(member, &error);
            return Err(error);
        }
        let unconnected = member.state().unconnected_neighbours();
        if unconnected.is_empty() {
            return Ok(());
        }
        if Instant::now() >= deadline {
            return Err(Error::Timeout(format!(
                "every rank registered, but rank {rank} could not connect to {}; check that the \
                 hosts can reach each other on all TCP ports, or those of OXCCL_PORT_RANGE",
                error::list(&unconnected)
            )));
        }
    }
}

/// Leaves a job whose ranks have all registered. The neighbours that this rank has reached flood
/// its `error`, and every rank gets that in [`Job::exchange`].
fn leave_with(member: &Member, error: &Error) {
    let host = &member.rank_table.ranks[member.rank as usize].host_name;
    let payload = wire::body(&error.clone().of_rank(member.rank, host));
    member.update(|state| {
        state.announce(START_UP_CHANNEL, payload);
        state.leave();
    });
}

/// The outcome of opening something that a rank can do without, unless descriptors have run out.
fn optional<T>(opened: io::Result<T>, rank: u32, loss: &str) -> Result<Option<T>, Error> {
    match opened {
        Ok(opened) => Ok(Some(opened)),
        Err(cause) if descriptors::is_shortage(&cause) => Err(Error::out_of_descriptors(&cause)),
        Err(cause) => {
            oxccl_log::info!(BOOTSTRAP | RAS, rank as usize, "{loss}: {cause}");
            Ok(None)
        }
    }
}

/// Checks `args`, and builds a join request that lacks only addresses.
fn make_request(args: &JoinArgs) -> Result<JoinRequest, Error> {
    let JoinArgs { rank, size, .. } = *args;
    if rank >= size {
        return Err(Error::Invalid(format!(
            "rank {rank} is out of range for a world size of {size}; ranks count from 0"
        )));
    }
    for (what, amount, limit) in [
        ("the world size", size as usize, MAX_RANKS as usize),
        ("the length of the host name", args.host_name.len(), MAX_HOST_NAME),
        ("the length of the peer information", args.peer_info.len(), MAX_PEER_INFO),
        ("the length of the agreed settings", wire::encode(&args.agreed).len(), 32 << 10),
    ] {
        if amount > limit {
            return Err(Error::Invalid(format!("{what} is {amount}, over the limit of {limit}")));
        }
    }
    let host_name = args.host_name.clone();
    let peer_info = args.peer_info.clone();
    Ok(JoinRequest {
        rank,
        size,
        info: RankInfo {
            host_name,
            address: Ipv4Addr::LOCALHOST.into(),
            other_addresses: Vec::new(),
            peer_info,
            namespace: None,
        },
        ipv6: None,
        port: 0,
        token: handshake::random().map_err(Error::system("generate a token"))?,
        process: std::process::id(),
        agreed: args.agreed.iter().cloned().collect(),
        time_left: Duration::ZERO,
        peer_timeout: args.peer_timeout,
    })
}

/// Registers with the rendezvous server, retrying until `deadline`. It runs on the caller's thread,
/// because stores and name lookups block.
fn register(
    rendezvous: &mut Rendezvous<'_>,
    mut request: JoinRequest,
    deadline: Instant,
    args: &JoinArgs,
    shortage: ShortageWatch,
) -> Result<Registered, Error> {
    // Bind on the bootstrap thread, whose network namespace is the one in which it probes peers.
    let token = request.token;
    let liveness_socket = background::run(async move { LivenessSocket::bind(&token) })?;
    let liveness_socket =
        optional(liveness_socket, request.rank, "it will be watched as if on another host")?;
    request.info.namespace =
        liveness_socket.as_ref().map(|liveness_socket| liveness_socket.namespace);
    let mut listening = None;
    let mut pause = Duration::ZERO;
    let mut retries = Retries::new(request.rank, args.timeout, Instant::now());
    loop {
        // Look the server up on every attempt: a store may still hold an earlier job's id.
        let ServerLocation { addresses, reach, secret, has_other_key } = rendezvous
            .locate(args.key.as_ref(), args.timeout.map(|_| background::remaining(deadline)))?;
        if let Ok(addresses) = addresses.map_err(|why| retries.note_unresolved(why)) {
            // The request names this rank's own listener, which is reused across attempts.
            let (listener, port) = match listening.take() {
                Some(listening) => listening,
                None => {
                    let ip = (reach == Reach::ThisHost).then_some(addresses[0].ip());
                    net::listen_in(ip, args.listen.ports, Some(addresses[0].port()))?
                }
            };
            request.port = port;
            if reach != Reach::ThisHost {
                request.info.other_addresses = args.listen.addresses();
                let mut ipv6 = addresses.iter().filter(|address| address.is_ipv6());
                request.ipv6 = ipv6.find_map(|address| net::ipv6_source(*address));
            }

            let endpoint = Endpoint::of_server(&secret, &addresses);
            let began = Instant::now();
            let attempt = send_request(request.clone(), endpoint.clone(), reach, deadline);
            let attempt = async move {
                tokio::select! {
                    outcome = timeout_at(deadline, attempt) => Ok(outcome),
                    error = shortage.wait() => Err(error),
                }
            };
            let outcome = background::run(attempt)??;
            let server = endpoint.address();
            match outcome {
                Ok(Ok(reply)) => {
                    let owner = reply?;
                    oxccl_log::info!(BOOTSTRAP, request.rank as usize, "registered at {server}");
                    return Ok(Registered {
                        request,
                        listener,
                        liveness_socket,
                        secret,
                        server,
                        owner,
                    });
                }
                // The rank connected despite its wrong key, so that the server counts the
                // rejection.
                Ok(Err(HandshakeError::WrongKey)) if has_other_key => {
                    return Err(Error::WrongKey(server));
                }
                Ok(Err(failure)) => {
                    let state = match rendezvous {
                        Rendezvous::Store { .. } => ServerState::MayMove,
                        Rendezvous::Address { .. } if args.rank != 0 => ServerState::MayOpenLater,
                        _ => ServerState::Opened,
                    };
                    retries.note_failure((server, state), &failure, [began, Instant::now()])?;
                    rendezvous.may_retry(server, failure)?;
                }
                Err(_) => {}
            }
            listening = Some((listener, port));
        }
        shortage.check()?;
        pause = background::back_off(pause);
        std::thread::sleep(pause.min(background::remaining(deadline)));
        if Instant::now() >= deadline {
            return Err(retries.into_timeout());
        }
        if let Some(warning) = retries.take_warning(Instant::now()) {
            oxccl_log::warn!(request.rank as usize, "{warning}");
        }
    }
}

async fn send_request(
    mut request: JoinRequest,
    server: Endpoint,
    reach: Reach,
    deadline: Instant,
) -> Result<ServerReply, HandshakeError> {
    let mut stream = server.connect(request.rank).await?;
    request.info.address = match reach {
        Reach::ThisHost => server.address().ip(),
        Reach::Network | Reach::At(_) => stream.socket().local_addr()?.ip().to_canonical(),
    };
    request.time_left = background::remaining(deadline);
    stream.send(&ServerRequest::Ok(request)).await?;
    Ok(wire::decode(&stream.receive(wire::MAX_FRAME).await?)?)
}

impl Registered {
    /// Waits for the join result. Given a rank table, starts the rank and forwards the table to its
    /// children in the tree.
    async fn finish(
        self,
        deadline: Instant,
        existing_ranks: Option<(Job, Arc<[u32]>)>,
        shortage: ShortageWatch,
    ) -> Result<Job, Error> {
        let Registered { request, listener, liveness_socket, secret, server, owner } = self;
        let identities = [
            Identity::of_rank(&secret, request.rank, &request.token),
            Identity::for_table_readers(&secret),
        ];
        let mut acceptor =
            Acceptor::new(listener, identities, rank_table::join_result_limit(request.size))?;
        let mut early = Vec::new();
        let (incoming, await_join_result) = tokio::select! {
            biased;
            received = await_join_result(&mut acceptor, &mut early, request.size) => received,
            error = shortage.wait() => return Err(error),
            () = server_closed(server, request.size) => return Err(match owner {
                Some((rank, info)) => {
                    let how = format!("its rendezvous server at {server} has closed");
                    Error::lost(rank, &info.host_name, &Gone::Died(how))
                }
                None => Error::Closed(server),
            }),
            error = lost_existing_rank(existing_ranks) => {
                server::cancel(Endpoint::of_server(&secret, &[server]), error.clone()).await;
                return Err(error);
            }
            () = tokio::time::sleep_until(deadline) => return Err(Error::Timeout(format!(
                "rank {0} registered at {server} but got no reply; check that the rendezvous \
                 server's process is running, and that other hosts can reach port {1} of rank {0}",
                request.rank, request.port
            ))),
        };
        let rank_table = match await_join_result {
            Ok(rank_table) => rank_table,
            Err(error) => {
                incoming.confirm().await;
                return Err(error);
            }
        };

        // Start serving peers, and publish the directory for `oxccl status`.
        let member = Arc::new(Member::new(request.rank, secret, rank_table, request.peer_timeout));
        if request.size > 1 {
            let directory = directory::publish(&secret, &member.rank_table);
            let directory =
                optional(directory, request.rank, "`oxccl status` will not find this rank")?;
            member.start(acceptor, early, LocalHandles { liveness_socket, _directory: directory });
        }

        // Confirm to the parent only when the whole subtree has the table.
        let children = rank_table::children(request.rank, request.size);
        let distributed = timeout_at(deadline, member.rank_table.distribute(&secret, children));
        tokio::select! {
            _ = distributed => incoming.confirm().await,
            // The join fails next. With no confirmation, the parent sends the table to this rank's
            // children.
            error = shortage.wait() => leave_with(&member, &error),
        }
        Ok(Job::new(member))
    }
}

/// Waits for the join result, and keeps in `early` the connections of ranks that got it sooner.
async fn await_join_result(
    acceptor: &mut Acceptor,
    early: &mut Vec<Incoming>,
    size: u32,
) -> (Incoming, JoinResult) {
    loop {
        let incoming = acceptor.next().await;
        if incoming.from != SERVER {
            early.push(incoming);
        } else if let Ok(await_join_result) = wire::decode::<JoinResult>(&incoming.first_frame)
            && !await_join_result.as_ref().is_ok_and(|rank_table| rank_table.size() != size)
        {
            return (incoming, await_join_result);
        }
    }
}

/// Returns once the rendezvous server's port has closed.
async fn server_closed(server: SocketAddr, size: u32) {
    let period = net::probe_period(size as usize);
    loop {
        sleep(period).await;
        if net::is_closed(server).await {
            // The server's process may have exited cleanly with the rank table still in flight.
            return sleep(period).await;
        }
    }
}

/// Returns once one of the existing ranks is gone from the old job.
async fn lost_existing_rank(existing_ranks: Option<(Job, Arc<[u32]>)>) -> Error {
    let Some((job, ranks)) = existing_ranks else { return std::future::pending().await };
    loop {
        sleep(net::probe_period(0)).await;
        let state = job.member().state();
        let mut departures =
            (0..).zip(&*ranks).filter_map(|(i, &rank)| Some((i, rank, state.gone_reason(rank)?)));
        if let Some((index, rank, why)) = departures.next() {
            return Error::lost(index, &job.ranks()[rank as usize].host_name, why);
        }
    }
}
