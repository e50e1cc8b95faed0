//! The trace file, in Chrome's JSON format. The file is a valid document after every write.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use oxccl_engine::WORLD;
use oxccl_log::warn;
use serde_json::{Value, json};

use super::{
    MAX_SLICES,
    buffer::{EventKind, TraceEvent},
    clock::now,
};

const HEAD: &[u8] = b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[";
const TAIL: &[u8] = b"\n]}\n";

/// The file that rank 0 writes.
pub struct TraceFile {
    path: PathBuf,
    /// `None` after a write has failed.
    file: Option<File>,
    /// The offset of [`TAIL`] in the file.
    length: u64,
    /// Events that the next write puts in place of the tail.
    unwritten: Vec<u8>,
    start: i64,
    /// The thread number and latest time of each track, by rank, communicator and track index.
    tracks: HashMap<(u32, u64, usize), (usize, i64)>,
    /// The number of ranks. Thread numbers below this are reserved, one for each rank's process.
    ranks: usize,
    has_overflowed: bool,
}

impl TraceFile {
    /// Creates the file. The error is a message for the user.
    pub fn create(path: &Path) -> Result<Self, String> {
        let open = || -> io::Result<File> {
            // A blocking open of a pipe with no reader would wait for ever.
            let nonblocking = rustix::fs::OFlags::NONBLOCK.bits() as i32;
            let mut options = File::options();
            let file = options.write(true).create(true).truncate(false).custom_flags(nonblocking);
            let file = file.open(path)?;
            if matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
                return Err(io::Error::other("another job is writing its trace there"));
            }
            file.set_len(0)?;
            file.write_all_at(&[HEAD, TAIL].concat(), 0).map(|()| file)
        };
        let file = open().map_err(|cause| {
            format!("rank 0 cannot write the trace to {path:?}, its OXCCL_TRACE_FILE: {cause}")
        })?;
        Ok(Self {
            path: path.into(),
            file: Some(file),
            length: HEAD.len() as u64,
            unwritten: Vec::new(),
            start: now(),
            tracks: HashMap::new(),
            ranks: 0,
            has_overflowed: false,
        })
    }

    /// Adds a named process to the trace for each rank. `hosts` lists the ranks' host names.
    pub(super) fn name_ranks<'a>(&mut self, hosts: impl Iterator<Item = &'a str>) {
        for (rank, host) in hosts.enumerate() {
            let args = json!({"name": format!("rank {rank} on {host}")});
            self.push(&json!({"ph": "M", "name": "process_name", "pid": rank, "args": args}));
            self.ranks += 1;
        }
        self.write();
    }

    pub(super) fn append(&mut self, rank: u32, events: Vec<TraceEvent>) {
        for TraceEvent { at, communicator, track, body } in events {
            let (thread, time) = self.track_and_time(rank, communicator, track, at);
            let mut event = match body {
                EventKind::Call(name, args) => {
                    json!({"ph": "B", "cat": "call", "name": name, "args": args})
                }
                EventKind::Round(kind, args) => {
                    let name = match args.peers[..] {
                        [peer] if kind == "send" => format!("send to {peer}"),
                        [peer] => format!("{kind} from {peer}"),
                        _ => kind.clone(),
                    };
                    json!({"ph": "B", "cat": kind, "name": name, "args": args})
                }
                EventKind::End => json!({"ph": "E"}),
                EventKind::Died(how) => {
                    json!({"ph": "i", "s": "p", "name": "died", "args": {"how": how}})
                }
                EventKind::Full => {
                    if !std::mem::replace(&mut self.has_overflowed, true) {
                        warn(&format!(
                            "the trace in {:?} stops early: it holds {MAX_SLICES} calls and rounds, \
                             and rank {rank} has used its share",
                            self.path
                        ));
                    }
                    json!({"ph": "i", "s": "p", "name": "trace full"})
                }
            };
            event["pid"] = rank.into();
            event["tid"] = thread.into();
            event["ts"] = (time as f64 / 1e3).into();
            self.push(&event);
        }
        self.write();
    }

    /// Returns a track's thread number, and the event's time in nanoseconds from the start. Names
    /// the track when it is first used.
    fn track_and_time(
        &mut self,
        rank: u32,
        communicator: u64,
        track: usize,
        at: i64,
    ) -> (usize, i64) {
        let next = self.ranks + self.tracks.len();
        let (thread, latest) = self.tracks.entry((rank, communicator, track)).or_insert((next, 0));
        // Keep times monotonic: a new clock offset must not move an end before its beginning.
        *latest = (at - self.start).max(*latest);
        let placed = (*thread, *latest);
        if placed.0 == next {
            let owner = match communicator {
                WORLD => "world".into(),
                id => format!("communicator {:08x}", id as u32),
            };
            let args = json!({"name": owner + if track == 0 { " calls" } else { " steps" }});
            self.push(
                &json!({"ph": "M", "name": "thread_name", "pid": rank, "tid": next, "args": args}),
            );
        }
        placed
    }

    fn push(&mut self, event: &Value) {
        let is_first = self.length == HEAD.len() as u64 && self.unwritten.is_empty();
        self.unwritten.extend(if is_first { "\n" } else { ",\n" }.as_bytes());
        serde_json::to_writer(&mut self.unwritten, event).expect("a value can be put in memory");
    }

    fn write(&mut self) {
        let mut bytes = std::mem::take(&mut self.unwritten);
        let Some(file) = self.file.as_ref().filter(|_| !bytes.is_empty()) else { return };
        bytes.extend(TAIL);
        match file.write_all_at(&bytes, self.length) {
            Ok(()) => self.length += (bytes.len() - TAIL.len()) as u64,
            Err(cause) => {
                warn(&format!("the trace in {:?} stops early: {cause}", self.path));
                // Restore the old tail, which is known to fit. The warning covers a failure here
                // too.
                let _ = file.set_len(self.length + TAIL.len() as u64);
                let _ = file.write_all_at(TAIL, self.length);
                self.file = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_name_stays_text() {
        let host = "\"}]\\\n<b>é";
        let path = tempfile::NamedTempFile::new().unwrap();
        TraceFile::create(path.path()).unwrap().name_ranks([host].into_iter());
        let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert_eq!(trace["traceEvents"][0]["args"]["name"], format!("rank 0 on {host}"));
    }
}
