//! Detects that rank 0 was given a loopback address for a job that spans hosts.
//!
//! The other hosts' ranks are then refused, exactly as if rank 0 were late. So a server that has
//! waited a while on loopback also listens at its host's other addresses. It admits nobody there,
//! and tells a holder of the secret why.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinSet, time::sleep};

use crate::{
    Error,
    acceptor::Acceptor,
    handshake::{Identity, Key},
    join_table::{ServerReply, ServerRequest},
    net, wire,
};

/// A job on one host has usually started by now, and never listens beyond loopback.
const DELAY: Duration = Duration::from_secs(5);

pub(crate) struct WrongLoopbackWatch {
    listeners: JoinSet<Option<()>>,
    errors: mpsc::UnboundedReceiver<Error>,
}

impl WrongLoopbackWatch {
    /// Watches the `unserved` addresses of the server that listens at `loopback`.
    pub(crate) fn start(loopback: SocketAddr, unserved: Vec<IpAddr>, secret: Key) -> Self {
        let (sender, errors) = mpsc::unbounded_channel();
        let watch = |ip| turn_ranks_away(loopback, ip, secret, sender.clone());
        Self { listeners: unserved.into_iter().map(watch).collect(), errors }
    }

    /// Waits until a rank has come to one of those addresses.
    pub(crate) async fn next_error(&mut self) -> Error {
        match self.errors.recv().await {
            Some(error) => error,
            None => std::future::pending().await,
        }
    }

    pub(crate) async fn close(mut self) {
        self.listeners.shutdown().await;
    }
}

async fn turn_ranks_away(
    loopback: SocketAddr,
    ip: IpAddr,
    secret: Key,
    errors: mpsc::UnboundedSender<Error>,
) -> Option<()> {
    sleep(DELAY).await;
    let (listener, _) = net::listen(Some(ip), loopback.port()).ok()?;
    let identities = [Identity::of_server(&secret); 2];
    let mut acceptor = Acceptor::new(listener, identities, wire::MAX_FRAME).ok()?;
    loop {
        let incoming = acceptor.next().await;
        if let Ok(ServerRequest::Ok(joiner)) = wire::decode(&incoming.first_frame) {
            let error = Error::Unreachable(format!(
                "rank 0 was given localhost or a loopback address, so it serves only {loopback}, \
                 but rank {} on {} looks for it at {ip}. Give rank 0 the same MASTER_ADDR, or \
                 NCCL_COMM_ID, as the other ranks",
                joiner.rank, joiner.info.host_name
            ));
            incoming.reply(&ServerReply::Err(error.clone())).await;
            errors.send(error).ok()?;
        }
    }
}
