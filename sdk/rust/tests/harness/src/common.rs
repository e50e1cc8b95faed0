//! Ways to run a test as the ranks of a job.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
};

use oxccl::{Communicator, Config};

use crate::port;

/// All but `hierarchical`, which needs several hosts.
pub const ALGORITHMS: [&str; 11] = [
    "direct",
    "oneshot",
    "twoshot",
    "pairwise",
    "binomial",
    "doubling",
    "circulant",
    "bruck",
    "ring",
    "halving",
    "tree",
];

/// What carries a job's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory and peer access together, as by default.
    Both,
    Shm,
    P2p,
    Socket,
    /// The one-way network in `tests/strict-net`.
    Strict,
}

impl Transport {
    pub const ALL: [Self; 5] = [Self::Both, Self::Shm, Self::P2p, Self::Socket, Self::Strict];

    /// The plugin that its links report.
    pub fn plugin(self) -> &'static str {
        match self {
            Self::Both | Self::Shm => "shm",
            Self::P2p => "p2p",
            Self::Socket => "socket",
            Self::Strict => "strict",
        }
    }

    /// Its settings, with the built-in plugins linked in or loaded from their files.
    pub fn config(self, loaded: bool) -> Config {
        let flag = |set: bool| if set { "1" } else { "0" };
        let strict = (self == Self::Strict).then(strict_folder);
        let folders = strict.into_iter().chain(loaded.then(plugin_folder));
        config()
            .set("SHM_DISABLE", flag(!matches!(self, Self::Both | Self::Shm)))
            .set("P2P_DISABLE", flag(!matches!(self, Self::Both | Self::P2p)))
            .set("BUILTIN_DISABLE", flag(loaded))
            .set("PLUGIN_PATH", env::join_paths(folders).unwrap())
    }
}

/// Default settings, whatever this machine's files say, but for a timeout that ends a hung test.
pub fn config() -> Config {
    Config::new().set("CONF_FILE", "none").set("TIMEOUT", "60")
}

/// The plugins that `cargo xtask test` built, or else those of `cargo xtask build-plugins`.
pub fn plugin_folder() -> PathBuf {
    // A test program is in `target/PROFILE/deps`.
    let usual = || env::current_exe().unwrap().ancestors().nth(3).unwrap().join("plugins");
    let folder = env::var_os("OXCCL_TEST_PLUGINS").map_or_else(usual, PathBuf::from);
    assert!(folder.join("liboxccl_shm.so").exists(), "run `cargo xtask build-plugins` first");
    folder
}

/// A folder that holds the strict network alone.
pub fn strict_folder() -> PathBuf {
    folder_of("liboxccl_strict_net.so")
}

/// A folder that holds nothing but this `file` of a plugin that the tests depend on.
pub fn folder_of(file: &str) -> PathBuf {
    let folder = env::current_exe().unwrap().with_file_name(format!("{file}.alone"));
    fs::create_dir_all(&folder).unwrap();
    // Another test may have made the link already.
    let _ = std::os::unix::fs::symlink(Path::new("..").join(file), folder.join(file));
    assert!(folder.join(file).exists(), "{file} was not built");
    folder
}

/// Runs `rank` on each of `size` threads, and returns their results in rank order.
pub fn threads<R: Send>(
    config: &Config,
    size: usize,
    rank: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    // Many ranks in one process need more descriptors than the usual soft limit.
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    thread::scope(|scope| {
        let start = |world| scope.spawn(|| rank(world));
        let running: Vec<_> = config.threads(size).unwrap().into_iter().map(start).collect();
        running.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Whether this process is a rank that [`ranks`] described. A test with processes for ranks
/// starts with `if is_rank() { return ... }`.
pub fn is_rank() -> bool {
    env::var_os("OXCCL_TEST_RANK").is_some()
}

/// The commands that run the calling test again as each of `size` ranks, behind the words that
/// `prefix` gives for each. They meet on loopback unless `MASTER_ADDR` is changed.
pub fn ranks(size: usize, prefix: impl Fn(usize) -> Vec<String>) -> Vec<Command> {
    let test = thread::current().name().unwrap().to_owned();
    let port = port::free_port();
    let command = |rank: usize| {
        let mut words: Vec<PathBuf> = prefix(rank).into_iter().map(Into::into).collect();
        words.push(env::current_exe().unwrap());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(["--exact", &test, "--nocapture"]);
        command.envs(
            [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())]
                .map(|(k, v)| (k, v.to_string())),
        );
        command.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("OXCCL_JOB_KEY", &format!("the key of the test {test}")),
            ("OXCCL_TEST_RANK", "1"),
        ]);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    };
    (0..size).map(command).collect()
}

/// Runs the commands at once, to their ends.
pub fn outputs(commands: Vec<Command>) -> Vec<Output> {
    thread::scope(|scope| {
        let start = |mut command: Command| scope.spawn(move || command.output().unwrap());
        let running: Vec<_> = commands.into_iter().map(start).collect();
        running.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Asserts that a rank ran its test, and that the test passed.
pub fn assert_passed(output: &Output) {
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "{}\n{stdout}\n{stderr}",
        output.status
    );
}

/// Runs `rank` in each of `size` processes. The test must call this once, and first.
pub fn processes(size: usize, rank: impl FnOnce()) {
    if is_rank() {
        return rank();
    }
    let mut outputs = outputs(ranks(size, |_| Vec::new()));
    // A rank that failed by itself says more than those that it took with it.
    outputs.sort_by_key(|output| String::from_utf8_lossy(&output.stderr).contains("Aborted: "));
    outputs.iter().for_each(assert_passed);
}
