//! What passes between the supervisor and the processes that try a rule.
//!
//! A worker's standard input is a socket to the supervisor, which carries a line of JSON for each
//! message. The supervisor passes what one worker tells its peer on to the other.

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

/// It lacks the prefix of a setting, since it is none.
const VARIABLE: &str = "_OXCCL_CHECK_TASK";

/// What makes a process a worker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) rule: String,
    pub(crate) side: usize,
}

impl Task {
    pub(crate) fn assign(&self, command: &mut Command) -> io::Result<()> {
        command.env(VARIABLE, serde_json::to_string(self)?);
        Ok(())
    }

    pub(crate) fn of_this_process() -> Option<Self> {
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()
    }
}

/// What a worker says.
#[derive(Serialize, Deserialize)]
pub(crate) enum Said {
    /// It has come to the check, and is neither stopped nor wedged.
    Alive,
    /// The codes of the kinds of part that the plugin has.
    Provides(Vec<u8>),
    /// Something to show if the rule is kept.
    Note(String),
    ToPeer(Value),
    /// Asks to be killed. The peer is then told `()`.
    KillMe,
    Kept,
    Broken(String),
    /// A call does not return.
    Blocked(String),
}

impl Said {
    /// Sends this to the supervisor. If that has gone, the worker is about to end anyway.
    pub(crate) fn send(&self) {
        static LINE: LazyLock<io::Result<Mutex<UnixStream>>> =
            LazyLock::new(|| Ok(Mutex::new(io::stdin().as_fd().try_clone_to_owned()?.into())));
        if let Ok(line) = &*LINE {
            let _ = write(&*lock(line), self);
        }
    }
}

pub(crate) fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// The messages that come, until the other end has gone.
pub(crate) fn read<T: DeserializeOwned>(from: impl Read) -> impl Iterator<Item = T> {
    BufReader::new(from).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
