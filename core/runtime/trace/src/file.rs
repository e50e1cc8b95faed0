//! The trace's file, in Chrome's JSON format. It is a whole document after every write.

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
    SLICES,
    clock::now,
    log::{Event, What},
};

const HEAD: &[u8] = b"{\"displayTimeUnit\":\"ns\",\"traceEvents\":[";
const TAIL: &[u8] = b"\n]}\n";

/// The file that rank 0 writes.
pub struct TraceFile {
    path: PathBuf,
    /// None once a write has failed.
    file: Option<File>,
    /// Where the tail starts.
    length: u64,
    /// What the next write puts in the tail's place.
    unwritten: Vec<u8>,
    start: i64,
    /// The thread number of each rank's lane of each communicator, and its latest time.
    lanes: HashMap<(u32, u64, usize), (usize, i64)>,
    /// The thread numbers that are not a lane's come first: one for each rank's process.
    ranks: usize,
    has_overflowed: bool,
}

impl TraceFile {
    /// Opens the file, or says why rank 0 cannot.
    pub fn create(path: &Path) -> Result<Self, String> {
        let open = || -> io::Result<File> {
            // Opening a pipe that nobody reads would otherwise wait for ever.
            let at_once = rustix::fs::OFlags::NONBLOCK.bits() as i32;
            let mut options = File::options();
            let file = options.write(true).create(true).truncate(false).custom_flags(at_once);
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
            lanes: HashMap::new(),
            ranks: 0,
            has_overflowed: false,
        })
    }

    /// Gives each rank, on these hosts, a track.
    pub(super) fn name_ranks<'a>(&mut self, hosts: impl Iterator<Item = &'a str>) {
        for (rank, host) in hosts.enumerate() {
            let args = json!({"name": format!("rank {rank} on {host}")});
            self.push(&json!({"ph": "M", "name": "process_name", "pid": rank, "args": args}));
            self.ranks += 1;
        }
        self.write();
    }

    pub(super) fn append(&mut self, rank: u32, events: Vec<Event>) {
        for Event { at, communicator, lane, what } in events {
            let (thread, time) = self.place(rank, communicator, lane, at);
            let mut event = match what {
                What::Call(name, args) => {
                    json!({"ph": "B", "cat": "call", "name": name, "args": args})
                }
                What::Round(kind, args) => {
                    let name = match args.peers[..] {
                        [peer] if kind == "send" => format!("send to {peer}"),
                        [peer] => format!("{kind} from {peer}"),
                        _ => kind.clone(),
                    };
                    json!({"ph": "B", "cat": kind, "name": name, "args": args})
                }
                What::End => json!({"ph": "E"}),
                What::Died(how) => {
                    json!({"ph": "i", "s": "p", "name": "died", "args": {"how": how}})
                }
                What::Full => {
                    if !std::mem::replace(&mut self.has_overflowed, true) {
                        warn(&format!(
                            "the trace in {:?} stops early: it holds {SLICES} calls and rounds, \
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

    /// The thread number of a lane, and the nanoseconds from the start at which to put its event.
    fn place(&mut self, rank: u32, communicator: u64, lane: usize, at: i64) -> (usize, i64) {
        let next = self.ranks + self.lanes.len();
        let (thread, latest) = self.lanes.entry((rank, communicator, lane)).or_insert((next, 0));
        // A new estimate of a rank's clock must not put an end before its beginning.
        *latest = (at - self.start).max(*latest);
        let placed = (*thread, *latest);
        if placed.0 == next {
            let owner = match communicator {
                WORLD => "world".into(),
                id => format!("communicator {:08x}", id as u32),
            };
            let args = json!({"name": owner + if lane == 0 { " calls" } else { " steps" }});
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
                // The old tail had room. If even that fails, the warning has been given.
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
        let (host, path) = ("\"}]\\\n<b>é", tempfile::NamedTempFile::new().unwrap());
        TraceFile::create(path.path()).unwrap().name_ranks([host].into_iter());
        let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert_eq!(trace["traceEvents"][0]["args"]["name"], format!("rank 0 on {host}"));
    }
}
