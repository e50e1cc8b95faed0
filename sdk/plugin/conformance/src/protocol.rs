//! The messages between the supervisor and its workers.
//!
//! A worker's standard input is a socket to the supervisor, which carries one line of JSON per
//! message. The supervisor forwards messages between the two workers of a rule.

use std::{
    env,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    process::Command,
    sync::{LazyLock, Mutex},
};

use oxccl_os::lock;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// This is not a setting, so it does not have the settings' prefix.
const VARIABLE: &str = "_OXCCL_CHECK_TASK";

/// The test that a worker process must run.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerTask {
    pub(crate) rule: String,
    pub(crate) side: usize,
}

impl WorkerTask {
    pub(crate) fn assign(&self, command: &mut Command) -> io::Result<()> {
        command.env(VARIABLE, serde_json::to_string(self)?);
        Ok(())
    }

    pub(crate) fn of_this_process() -> Option<Self> {
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()
    }
}

/// A message from a worker to the supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) enum WorkerMessage {
    /// A heartbeat: the worker has reached the check and is still running.
    Alive,
    /// The codes of the kinds of component that the plugin has.
    Provides(Vec<u8>),
    /// Text to show if the rule passes.
    Note(String),
    ToPeer(Value),
    /// Asks to be killed. The supervisor then sends `()` to the peer.
    KillMe,
    Kept,
    Broken(String),
    /// A call has not returned.
    Blocked(String),
}

impl WorkerMessage {
    /// Sends this message to the supervisor. If the supervisor has exited, so will the worker.
    pub(crate) fn send(&self) {
        static SOCKET: LazyLock<io::Result<Mutex<UnixStream>>> =
            LazyLock::new(|| Ok(Mutex::new(io::stdin().as_fd().try_clone_to_owned()?.into())));
        if let Ok(socket) = &*SOCKET {
            let _ = write(&*lock(socket), self);
        }
    }
}

pub(crate) fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// Reads messages until the other end closes.
pub(crate) fn read<T: DeserializeOwned>(from: impl Read) -> impl Iterator<Item = T> {
    BufReader::new(from).lines().map_while(|socket| serde_json::from_str(&socket.ok()?).ok())
}
