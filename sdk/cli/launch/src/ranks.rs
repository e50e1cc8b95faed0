//! Starts the ranks, each with its environment and its cores.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_setaffinity};
use socket2::{Domain, Socket, Type};

use crate::signals::Signals;
use crate::{LaunchError, LocalJob, core_shares, failed_to};

/// The rendezvous address and the job key.
pub(crate) struct Rendezvous {
    /// Bound but never listening, so the system gives the port to nobody else, and rank 0 can still
    /// bind it.
    _reservation: Socket,
    address: SocketAddr,
    key: String,
}

impl Rendezvous {
    pub(crate) fn new() -> Result<Self, LaunchError> {
        let (socket, address) = reserve_port().map_err(failed_to("reserve a loopback port"))?;
        let key = random_key().map_err(failed_to("generate the job key"))?;
        Ok(Self { _reservation: socket, address, key })
    }
}

fn reserve_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    // Set this only after binding, or the chosen port could be one that another job has reserved.
    socket.set_reuse_address(true)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, address))
}

fn random_key() -> io::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Starts every rank and returns their ids, in rank order. The caller reaps them.
pub(crate) fn start(
    job: &LocalJob,
    rendezvous: &Rendezvous,
    signals: &Signals,
) -> Result<Vec<Pid>, LaunchError> {
    let size = job.ranks.get();
    let shares = if job.pin {
        core_shares(size).map_err(failed_to("list the allowed cores (try --no-pin)"))?
    } else {
        None
    };
    let start_rank = |rank: usize| {
        let mut command = Command::new(&job.program);
        command
            .args(&job.args)
            .envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())))
            .envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, size.to_string())))
            .env("MASTER_ADDR", rendezvous.address.ip().to_string())
            .env("MASTER_PORT", rendezvous.address.port().to_string())
            .env("OXCCL_JOB_KEY", &rendezvous.key)
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        prepare(&mut command, shares.as_ref().map(|shares| &*shares[rank]), *signals);
        match command.spawn() {
            Ok(child) => Ok(Pid::from_child(&child)),
            Err(cause) => Err(LaunchError::Program { program: job.program.clone(), rank, cause }),
        }
    };
    (0..size).map(start_rank).collect()
}

/// Makes the child, before `exec`, pin itself to `cpus` and ask to be killed if this process dies.
fn prepare(command: &mut Command, cpus: Option<&[usize]>, signals: Signals) {
    let supervisor = getpid();
    let affinity = cpus.map(|cpus| {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        set
    });
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(supervisor) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if let Some(affinity) = &affinity {
            sched_setaffinity(None, affinity)?;
        }
        signals.unblock()
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}
