//! Writes warnings, and the log that `NCCL_DEBUG` asks for.

use std::{
    cell::Cell,
    collections::BTreeSet,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process,
    sync::{Mutex, OnceLock},
};

use oxccl_os::{PerProcess, lock};

use crate::{Level, Line, Subsystems};

/// A process has one log, set up by the first settings that ask for it.
static LOG: OnceLock<Log> = OnceLock::new();

/// What standard error gets in the place of each warning.
static NOTICE: OnceLock<&str> = OnceLock::new();

thread_local! {
    /// The rank that this thread is starting, for lines that do not know theirs.
    static RANK: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Log {
    level: Level,
    subsystems: Subsystems,
    host: String,
    /// None for standard output.
    file: Option<File>,
}

/// Starts the log at `level`, unless it has been started. It goes to standard output, or to the file
/// that `pattern` names.
pub fn start(level: Option<Level>, subsystems: Subsystems, pattern: Option<&Path>) {
    let Some(level) = level.filter(|_| NOTICE.get().is_none()) else { return };
    let mut failure = None;
    LOG.get_or_init(|| {
        let name = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
        let host = name.split('.').next().unwrap_or_default().to_owned();
        let pattern = pattern.filter(|_| level > Level::Version);
        let file = pattern.map(|pattern| expand(pattern, &host)).and_then(|path| {
            // Appending lets ranks share a file.
            let opened = File::options().create(true).append(true).open(&path);
            opened.map_err(|e| failure = Some(format!("cannot log to {path:?}: {e}"))).ok()
        });
        let log = Log { level, subsystems, host, file };
        let version = concat!("oxccl version ", env!("CARGO_PKG_VERSION"));
        if level >= Level::Info {
            log.line(Level::Info, None, version);
        } else {
            log.write(&format!("{version}\n"));
        }
        log
    });
    if let Some(failure) = failure {
        warning(None, &failure);
    }
}

/// Runs `work`, whose lines are those of `rank`.
pub fn as_rank<T>(rank: usize, work: impl FnOnce() -> T) -> T {
    let before = RANK.replace(Some(rank));
    let result = work();
    RANK.set(before);
    result
}

/// Calls `say`, and returns true, unless this process has said `text`. Threads take turns, so that
/// ranks with the same warnings give them in order.
fn once(text: &str, say: impl FnOnce()) -> bool {
    /// Past this many, a text may be said again.
    const REMEMBERED: usize = 4096;
    static SAID: PerProcess<Mutex<BTreeSet<[u8; blake3::OUT_LEN]>>> = PerProcess::new();
    let mut said = lock(SAID.get());
    if said.len() == REMEMBERED {
        said.clear();
    }
    said.insert(blake3::hash(text.as_bytes()).into()).then(say).is_some()
}

/// Says `text` once: to the log and the program's `tracing` subscriber, or on standard error if
/// neither listens.
fn warning(rank: Option<usize>, text: &str) {
    let subscribed = tracing::enabled!(target: "oxccl", tracing::Level::WARN);
    let is_news = once(text, || match at(Level::Warn) {
        Some(log) => log.line(Level::Warn, rank, text),
        None if subscribed => {}
        None => {
            let text = NOTICE.get().map_or(text, |notice| notice);
            let line = format!("oxccl: warning: {}\n", printable(text));
            let _ = io::stderr().write_all(line.as_bytes());
        }
    });
    if is_news {
        tracing::warn!(target: "oxccl", rank, "{text}");
    }
}

/// Tells the user, once, something that they did not ask to hear.
pub fn warn(text: &str) {
    warning(None, text);
}

/// From now on, has standard error get `notice` in the place of each warning, since a warning may
/// name hosts and their addresses. The log is turned off, since each of its lines names the host.
pub fn withhold_warnings(notice: &'static str) {
    NOTICE.get_or_init(|| notice);
}

/// Notes an error that the caller is given, in the log alone.
pub fn failure(text: &str) {
    if let Some(log) = at(Level::Warn) {
        once(text, || log.line(Level::Warn, None, text));
    }
}

fn at(level: Level) -> Option<&'static Log> {
    LOG.get().filter(|log| log.level >= level && NOTICE.get().is_none())
}

impl Line<'_> {
    /// Writes the line to the log, and hands it to `tracing`.
    #[cold]
    pub fn log(self) {
        let Self { level, subsystems, rank, text } = self;
        if level == Level::Warn {
            return warning(rank, &text.to_string());
        }
        if let Some(log) = at(level).filter(|log| log.subsystems.intersects(subsystems)) {
            log.line(level, rank, &text.to_string());
        }
        let Subsystems(subsystems) = subsystems;
        match level {
            Level::Trace => tracing::trace!(target: "oxccl", rank, %subsystems, "{text}"),
            _ => tracing::info!(target: "oxccl", rank, %subsystems, "{text}"),
        }
    }
}

impl Log {
    fn line(&self, level: Level, rank: Option<usize>, text: &str) {
        let (host, pid, tid) = (&self.host, process::id(), rustix::thread::gettid().as_raw_pid());
        let rank = rank.or(RANK.get()).map_or("-".into(), |rank| rank.to_string());
        let level = format!("{level:?}").to_uppercase();
        self.write(&format!("{host}:{pid}:{tid} [{rank}] NCCL {level} {}\n", printable(text)));
    }

    /// One write, so that ranks' lines do not mix. A log that fails must not fail the job.
    fn write(&self, line: &str) {
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stdout().write_all(line.as_bytes()),
        };
    }
}

/// `text` with its control characters spelled out, so that none starts a line or steers a terminal.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

/// `pattern` with `%h`, `%p` and `%%` replaced.
fn expand(pattern: &Path, host: &str) -> PathBuf {
    let (mut rest, mut path) = (pattern.as_os_str().as_bytes(), Vec::new());
    let pid = process::id().to_string();
    loop {
        let piece;
        (piece, rest) = match rest {
            [b'%', b'h', rest @ ..] => (host.as_bytes(), rest),
            [b'%', b'p', rest @ ..] => (pid.as_bytes(), rest),
            [b'%', b'%', rest @ ..] => (&b"%"[..], rest),
            [] => return OsString::from_vec(path).into(),
            _ => rest.split_at(1),
        };
        path.extend(piece);
    }
}
