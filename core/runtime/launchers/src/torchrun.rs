//! torchrun, whose agent usually runs a `TCPStore` on `MASTER_PORT`.
//!
//! Anyone who can reach that store can read and write it, so the id is encrypted with the job key.
//! The store outlives a restart, and nodes count restarts differently. Rank 0 therefore overwrites
//! the id, and a rank that reads a stale id fails to connect and reads the id again.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

use oxccl_bootstrap::{IdCipher, JobKey, Store, descriptors};

use crate::{
    Launch, LaunchOptions, Launcher, RendezvousMethod, Result,
    deadline::{Deadline, timed_out},
    env::{master, rank_and_size},
    local_store::{LocalStore, rendezvous_name},
    variables::{identity, optional},
};

pub(crate) const LAUNCHER: Launcher = Launcher { variables: &["TORCHELASTIC_RUN_ID"], read };

fn read(options: &LaunchOptions) -> Result<Launch> {
    let (rank_and_size, one_host) = rank_and_size()?;
    Launch::new("torchrun", rank_and_size, one_host, || {
        let job = identity(&["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"]);
        if one_host {
            return Ok(RendezvousMethod::Store(Box::new(LocalStore::new(&job))));
        }
        let (host, port) = master()?;
        let key = options.require_key("torchrun")?;
        if optional::<String>("TORCHELASTIC_USE_AGENT_STORE")?.as_deref() != Some("True") {
            return Ok(RendezvousMethod::Address { host, port, key: key.into() });
        }
        let cipher = IdCipher::for_store(&JobKey::new(key));
        let name = rendezvous_name(&identity(&["TORCHELASTIC_RUN_ID"]));
        Ok(RendezvousMethod::Store(Box::new(AgentStore {
            host,
            port,
            name,
            cipher,
            timeout: options.timeout,
        })))
    })
}

/// The request codes of PyTorch's `TCPStore` that this client uses. `VALIDATE` carries [`MAGIC`].
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3c85_f7ce;

/// Longer than any encrypted id.
const VALUE_LIMIT: u64 = 1024;

struct AgentStore {
    host: String,
    port: u16,
    name: String,
    cipher: IdCipher,
    timeout: Option<Duration>,
}

/// Encodes bytes with a length prefix, as the store expects for keys and values.
pub(crate) fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

/// Reads a value that [`length_prefixed`] encoded.
pub(crate) fn read_length_prefixed(mut store: impl Read) -> io::Result<Vec<u8>> {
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
    /// Connects, and retries until `deadline` while the store's name does not resolve or its host
    /// does not answer.
    fn connect(&self, deadline: Deadline) -> io::Result<TcpStream> {
        let mut last_error = None;
        let connected = deadline.retry(|| match self.connect_once(deadline) {
            // The store was open before this process started, so a refusal means that it has closed.
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused
                    || descriptors::is_shortage(&error) =>
            {
                Err(error)
            }
            outcome => Ok(outcome.map_err(|error| last_error = Some(error)).ok()),
        });
        connected.map_err(|error| match error.kind() {
            ErrorKind::TimedOut => last_error.unwrap_or(error),
            _ => error,
        })
    }

    fn connect_once(&self, deadline: Deadline) -> io::Result<TcpStream> {
        /// One address that does not answer must leave time for the next.
        const LIMIT: Duration = Duration::from_secs(10);
        let mut outcome = Err(ErrorKind::NotFound.into());
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            let limit = deadline.remaining()?.map_or(LIMIT, |remaining| remaining.min(LIMIT));
            outcome = TcpStream::connect_timeout(&address, limit);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Sets `key` if there is a `value`. Then waits until the key exists, and reads it.
    fn request(&self, key: &str, value: Option<&[u8]>, deadline: Deadline) -> io::Result<Vec<u8>> {
        let host = &self.host;
        let port = self.port;
        let unreachable = |error| match descriptors::is_shortage(&error) {
            true => error,
            false => io::Error::other(format!("torchrun's store is at {host}:{port}: {error}")),
        };
        let mut store = self.connect(deadline).map_err(unreachable)?;
        store.set_read_timeout(deadline.remaining()?)?;
        let key = length_prefixed(format!("/{key}/{}", self.name).as_bytes());
        let set = value.map(|value| [&[SET], &key[..], &length_prefixed(value)].concat());
        let wait = [&[WAIT], &1_u64.to_ne_bytes()[..], &key].concat();
        store.write_all(
            &[&[VALIDATE], &MAGIC.to_ne_bytes()[..], &set.unwrap_or_default(), &wait].concat(),
        )?;
        store.read_exact(&mut [0]).map_err(timed_out)?;
        store.write_all(&[&[GET], &key[..]].concat())?;
        read_length_prefixed(store).map_err(timed_out)
    }
}

impl Store for AgentStore {
    fn publish(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.request(key, Some(&self.cipher.seal(value)?), Deadline::after(self.timeout)).map(drop)
    }

    fn fetch(&mut self, key: &str, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        let sealed = self.request(key, None, Deadline::after(timeout))?;
        let wrong =
            || io::Error::other("rank 0 encrypted the job id with a different OXCCL_JOB_KEY");
        self.cipher.open(&sealed).ok_or_else(wrong)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_over_the_limit_is_refused_by_its_length() {
        for length in [VALUE_LIMIT + 1, u64::MAX] {
            let error = read_length_prefixed(&length.to_ne_bytes()[..]).unwrap_err().to_string();
            assert!(error.contains(&format!("holds {length} bytes")), "{error}");
        }
    }
}
