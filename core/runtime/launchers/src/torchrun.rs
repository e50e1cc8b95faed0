//! torchrun, whose agent usually holds `MASTER_PORT` with a store of its own.
//!
//! Anyone who can reach that store can read and write it, so the id goes in sealed with the job's
//! key. The store outlives a restart, and nodes count restarts differently. So rank 0 overwrites
//! the id, and a rank that reads the old one finds nobody there and reads again.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

use oxccl_bootstrap::{IdCipher, JobKey, Store, descriptors};

use crate::{
    Launch, Launcher, Result, Terms, Way,
    by_hand::{master, seat},
    deadline::{Deadline, timed_out},
    handoff::{Handoff, meeting_name},
    variables::{identity, optional},
};

pub(crate) const LAUNCHER: Launcher = Launcher { marks: &["TORCHELASTIC_RUN_ID"], read };

fn read(terms: &Terms) -> Result<Launch> {
    let (seat, one_host) = seat()?;
    Launch::new("torchrun", seat, one_host, || {
        let job = identity(&["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"]);
        if one_host {
            return Ok(Way::Store(Box::new(Handoff::new(&job))));
        }
        let ((host, port), key) = (master()?, terms.key_under("torchrun")?);
        if optional::<String>("TORCHELASTIC_USE_AGENT_STORE")?.as_deref() != Some("True") {
            return Ok(Way::Address { host, port, key: key.into() });
        }
        let seal = IdCipher::for_store(&JobKey::new(key));
        let name = meeting_name(&identity(&["TORCHELASTIC_RUN_ID"]));
        Ok(Way::Store(Box::new(AgentStore { host, port, name, seal, timeout: terms.timeout })))
    })
}

/// The requests of PyTorch's `TCPStore` that are used. The first carries [`GREETING`].
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const GREETING: u32 = 0x3c85_f7ce;

/// More than any sealed id.
const VALUE_LIMIT: u64 = 1024;

struct AgentStore {
    host: String,
    port: u16,
    name: String,
    seal: IdCipher,
    timeout: Option<Duration>,
}

/// Bytes behind their length, as the store takes keys and values.
pub(crate) fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

/// Reads what [`counted`] gives.
pub(crate) fn read_counted(mut store: impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    store.read_exact(&mut length)?;
    let length = u64::from_ne_bytes(length);
    if length > VALUE_LIMIT {
        return Err(io::Error::other(format!("it holds {length} bytes, more than any job id has")));
    }
    let mut value = vec![0; length as usize];
    store.read_exact(&mut value)?;
    Ok(value)
}

impl AgentStore {
    fn connect(&self, deadline: Deadline) -> io::Result<TcpStream> {
        let mut outcome = Err(ErrorKind::NotFound.into());
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            outcome = match deadline.left()? {
                Some(left) => TcpStream::connect_timeout(&address, left),
                None => TcpStream::connect(address),
            };
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Sets `key` if there is a `value`, and then waits for it and reads it.
    fn ask(&self, key: &str, value: Option<&[u8]>, deadline: Deadline) -> io::Result<Vec<u8>> {
        let (host, port) = (&self.host, self.port);
        let unreachable = |error| match descriptors::is_shortage(&error) {
            true => error,
            false => io::Error::other(format!("torchrun's is at {host}:{port}: {error}")),
        };
        let mut store = self.connect(deadline).map_err(unreachable)?;
        store.set_read_timeout(deadline.left()?)?;
        let key = counted(format!("/{key}/{}", self.name).as_bytes());
        let set = value.map(|value| [&[SET], &key[..], &counted(value)].concat());
        let wait = [&[WAIT], &1_u64.to_ne_bytes()[..], &key].concat();
        store.write_all(
            &[&[VALIDATE], &GREETING.to_ne_bytes()[..], &set.unwrap_or_default(), &wait].concat(),
        )?;
        store.read_exact(&mut [0]).map_err(timed_out)?;
        store.write_all(&[&[GET], &key[..]].concat())?;
        read_counted(store).map_err(timed_out)
    }
}

impl Store for AgentStore {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.ask(key, Some(&self.seal.seal(value)?), Deadline::after(self.timeout)).map(drop)
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let sealed = self.ask(key, None, Deadline::after(timeout))?;
        let wrong = || io::Error::other("rank 0 sealed it with a different OXCCL_JOB_KEY");
        self.seal.open(&sealed).ok_or_else(wrong)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_over_the_limit_is_refused_before_it_comes() {
        for length in [VALUE_LIMIT + 1, u64::MAX] {
            let error = read_counted(&length.to_ne_bytes()[..]).unwrap_err().to_string();
            assert!(error.contains(&format!("holds {length} bytes")), "{error}");
        }
    }
}
