//! Writes warnings, and the log that `NCCL_DEBUG` turns on.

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

use crate::{Level, Record, Subsystems};

/// The process's logger. The first call to [`start`] with a level configures it.
static LOGGER: OnceLock<Logger> = OnceLock::new();

/// If set, the text that goes to standard error instead of each warning.
static REPLACEMENT: OnceLock<&str> = OnceLock::new();

thread_local! {
    /// The rank that this thread is initialising. It labels records that carry no rank.
    static RANK: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Logger {
    level: Level,
    subsystems: Subsystems,
    host: String,
    /// The log file, or `None` for standard output.
    file: Option<File>,
}

/// Starts the log at `level`, unless it has already started. The log goes to the file that
/// `pattern` names, or to standard output.
pub fn start(level: Option<Level>, subsystems: Subsystems, pattern: Option<&Path>) {
    let Some(level) = level.filter(|_| REPLACEMENT.get().is_none()) else { return };
    let mut failure = None;
    LOGGER.get_or_init(|| {
        let name = rustix::system::uname().nodename().to_string_lossy().replace('/', "-");
        let host = name.split('.').next().unwrap_or_default().to_owned();
        let pattern = pattern.filter(|_| level > Level::Version);
        let file = pattern.map(|pattern| expand(pattern, &host)).and_then(|path| {
            // Appending lets ranks share a file.
            let opened = File::options().create(true).append(true).open(&path);
            opened.map_err(|e| failure = Some(format!("cannot log to {path:?}: {e}"))).ok()
        });
        let log = Logger { level, subsystems, host, file };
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

/// Runs `work`, and labels the records that it logs with `rank`.
pub fn as_rank<T>(rank: usize, work: impl FnOnce() -> T) -> T {
    let before = RANK.replace(Some(rank));
    let result = work();
    RANK.set(before);
    result
}

/// Calls `print` and returns true, unless this process has already printed `text`. The lock is held
/// while printing, so ranks that are threads print the same warnings in order.
fn print_once(text: &str, print: impl FnOnce()) -> bool {
    /// The set is cleared at this size, after which a text may be printed again.
    const MAX_REMEMBERED: usize = 4096;
    static PRINTED: PerProcess<Mutex<BTreeSet<[u8; blake3::OUT_LEN]>>> = PerProcess::new();
    let mut printed = lock(PRINTED.get());
    if printed.len() == MAX_REMEMBERED {
        printed.clear();
    }
    printed.insert(blake3::hash(text.as_bytes()).into()).then(print).is_some()
}

/// Reports a warning once per process. It goes to the log and to the application's `tracing`
/// subscriber, or to standard error if there is neither.
fn warning(rank: Option<usize>, text: &str) {
    let subscribed = tracing::enabled!(target: "oxccl", tracing::Level::WARN);
    let is_new = print_once(text, || match logger_at(Level::Warn) {
        Some(log) => log.line(Level::Warn, rank, text),
        None if subscribed => {}
        None => {
            let text = REPLACEMENT.get().map_or(text, |replacement| replacement);
            let line = format!("oxccl: warning: {}\n", printable(text));
            let _ = io::stderr().write_all(line.as_bytes());
        }
    });
    if is_new {
        tracing::warn!(target: "oxccl", rank, "{text}");
    }
}

/// Prints a warning, once per process.
pub fn warn(text: &str) {
    warning(None, text);
}

/// From now on, prints `replacement` instead of each warning, and turns the log off. This is for
/// anonymous runs: a warning may contain host names and addresses, and every log line starts with
/// the host name.
pub fn withhold_warnings(replacement: &'static str) {
    REPLACEMENT.get_or_init(|| replacement);
}

/// Writes to the log an error that is also returned to the caller.
pub fn failure(text: &str) {
    if let Some(log) = logger_at(Level::Warn) {
        print_once(text, || log.line(Level::Warn, None, text));
    }
}

fn logger_at(level: Level) -> Option<&'static Logger> {
    LOGGER.get().filter(|log| log.level >= level && REPLACEMENT.get().is_none())
}

impl Record<'_> {
    /// Writes the record to the log, and passes it to `tracing`.
    #[cold]
    pub fn log(self) {
        let Self { level, subsystems, rank, text } = self;
        if level == Level::Warn {
            return warning(rank, &text.to_string());
        }
        if let Some(log) = logger_at(level).filter(|log| log.subsystems.intersects(subsystems)) {
            log.line(level, rank, &text.to_string());
        }
        let Subsystems(subsystems) = subsystems;
        match level {
            Level::Trace => tracing::trace!(target: "oxccl", rank, %subsystems, "{text}"),
            _ => tracing::info!(target: "oxccl", rank, %subsystems, "{text}"),
        }
    }
}

impl Logger {
    fn line(&self, level: Level, rank: Option<usize>, text: &str) {
        let host = &self.host;
        let pid = process::id();
        let tid = rustix::thread::gettid().as_raw_pid();
        let rank = rank.or(RANK.get()).map_or("-".into(), |rank| rank.to_string());
        let level = format!("{level:?}").to_uppercase();
        self.write(&format!("{host}:{pid}:{tid} [{rank}] NCCL {level} {}\n", printable(text)));
    }

    /// Uses a single write, so that lines from different ranks do not interleave. Write errors are
    /// ignored, because a broken log must not fail the job.
    fn write(&self, line: &str) {
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stdout().write_all(line.as_bytes()),
        };
    }
}

/// Escapes the control characters in `text`, so that it cannot add lines or control a terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

/// Expands `%h` (host), `%p` (process id) and `%%` in `pattern`.
fn expand(pattern: &Path, host: &str) -> PathBuf {
    let mut rest = pattern.as_os_str().as_bytes();
    let mut path = Vec::new();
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
