//! The table that declares every setting. `docs/settings.md` is generated from it.

use std::{ffi::OsStr, path::PathBuf, time::Duration};

use oxccl_ip::PortRange;
use oxccl_log::{Level, Subsystems};

use self::{
    Fallback::{Is, Unset},
    Prefix::{Nccl, Own},
};
use crate::kinds::*;

/// Whether a setting answers to `NCCL_` as well as to `OXCCL_`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefix {
    Own,
    Nccl,
}

/// What holds when the user gives nothing.
#[derive(Clone, Copy)]
enum Fallback {
    /// This value.
    Is(&'static str),
    /// No value, with this effect.
    Unset(&'static str),
}

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) prefix: Prefix,
    fallback: Fallback,
    pub(crate) wanted: &'static str,
    pub(crate) accepts: fn(&OsStr) -> bool,
    /// A value as plugins are given it, if its kind has a canonical spelling.
    pub(crate) canonical: fn(&OsStr) -> Option<String>,
    pub(crate) help: &'static str,
}

impl Row {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|row| row.name == name)
    }

    pub(crate) fn default(&self) -> &'static str {
        let (Is(text) | Unset(text)) = self.fallback;
        text
    }
}

fn read<T: Default>(given: Option<&OsStr>, kind: &Kind<T>, fallback: Fallback) -> T {
    let default = if let Is(text) = fallback { Some(OsStr::new(text)) } else { None };
    given.or(default).and_then(kind.parse).unwrap_or_default()
}

/// Makes [`TABLE`], and a field of [`Settings`] for each row that names one.
macro_rules! settings {
    ($(
        $(#[doc = $help:literal])+
        $name:ident($prefix:ident, $kind:ident, $fallback:expr) $(=> $field:ident: $type:ty)?;
    )+) => {
        pub(crate) static TABLE: &[Row] = &[$(Row {
            name: stringify!($name),
            prefix: $prefix,
            fallback: $fallback,
            wanted: $kind.wanted,
            accepts: |text| ($kind.parse)(text).is_some(),
            canonical: |text| Some($kind.canonical?(($kind.parse)(text)?)),
            help: concat!($($help),+).trim_ascii(),
        }),+];

        /// The runtime's own settings. `docs/settings.md` describes each.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Settings {
            $($(
                #[doc = concat!("`", stringify!($name), "`.")]
                pub $field: $type,
            )?)+
            /// Whether `timeout` is the user's choice, and not the default.
            pub timeout_is_set: bool,
        }

        impl Settings {
            /// The settings that follow from the text that is `in_force` for each name.
            pub(crate) fn parse<'a>(in_force: impl Fn(&str) -> Option<&'a OsStr>) -> Self {
                Self {
                    $($($field: read(in_force(stringify!($name)), &$kind, $fallback),)?)+
                    timeout_is_set: in_force("TIMEOUT").is_some(),
                }
            }
        }
    };
}

settings! {
    /// The algorithms to choose among, as in `ring;allreduce:^tree`: see docs/algorithms.md. Must
    /// be the same on all ranks
    ALGO(Nccl, TEXT, Unset("all")) => algo: Option<String>;
    /// The protocols to choose among, in the grammar of `ALGO`: see docs/algorithms.md. Must be the
    /// same on all ranks
    PROTO(Nccl, TEXT, Unset("all")) => proto: Option<String>;
    /// The most that a step of a pipelined plan moves in a round. Must be the same on all ranks
    CHUNK_BYTES(Own, BYTES, Unset("automatic")) => chunk_bytes: Option<usize>;
    /// 1: the bits of a reduction depend on its inputs alone. Must be the same on all ranks
    REPRODUCIBLE(Own, SWITCH, Is("0")) => reproducible: bool;
    /// Measurements from `oxccl tune`, which steer the choice of algorithm
    TUNING_FILE(Own, FILE, Unset("none")) => tuning_file: Option<PathBuf>;

    /// 1: stage nothing through shared memory
    SHM_DISABLE(Nccl, SWITCH, Is("0")) => shm_disable: bool;
    /// 1: never read or map a peer's buffers. With `SHM_DISABLE`, this leaves the network
    P2P_DISABLE(Nccl, SWITCH, Is("0")) => p2p_disable: bool;
    /// The only network to use, by its name or its plugin's. If it is missing, start-up fails
    NET(Nccl, TEXT, Unset("the best")) => net: Option<String>;
    /// NCCL's own network plugins to try, separated by commas, or `none`: see docs/nccl-plugins.md
    NET_PLUGIN(Nccl, TEXT, Unset("libnccl-net.so"));
    /// The interfaces to use, by prefixes separated by commas. `=` in front makes the names exact,
    /// and `^` before that excludes them
    SOCKET_IFNAME(Nccl, TEXT, Unset("automatic")) => socket_ifname: Option<String>;
    /// The only version of IP to use
    SOCKET_FAMILY(Nccl, FAMILY, Unset("either")) => socket_family: Option<String>;
    /// The TCP ports on which ranks may listen, beside `MASTER_PORT`: see docs/membership.md
    PORT_RANGE(Own, PORTS, Unset("any")) => port_range: PortRange;
    /// The farthest that an adapter may be from a GPU and still be given its memory: see
    /// docs/gpu.md
    NET_GDR_LEVEL(Nccl, DISTANCE, Is("PXB")) => gdr_level: u8;
    /// The bytes in which a GPU's collectives wait for one peer: see docs/gpu.md
    BUFFSIZE(Nccl, BYTES, Unset("automatic")) => buffer_bytes: Option<usize>;
    /// The host's topology, in NCCL's XML
    TOPO_FILE(Nccl, FILE, Unset("detected")) => topo_file: Option<PathBuf>;

    /// 1: use no InfiniBand or RoCE
    IB_DISABLE(Nccl, SWITCH, Is("0"));
    /// The RDMA ports to use, as in `=mlx5_0:1,mlx5_1`: see docs/rdma.md
    IB_HCA(Nccl, TEXT, Unset("all"));
    /// The entry of a RoCE port's GID table to use
    IB_GID_INDEX(Nccl, BYTE, Unset("automatic"));
    /// A packet is sent again after 4.096 µs times two to this power. 0 waits for ever
    IB_TIMEOUT(Nccl, FIVE_BITS, Is("20"));
    /// How often a packet is sent again before its rail counts as dead
    IB_RETRY_CNT(Nccl, THREE_BITS, Is("7"));
    /// The traffic class of RDMA packets
    IB_TC(Nccl, BYTE, Is("0"));
    /// The service level of RDMA packets
    IB_SL(Nccl, FOUR_BITS, Is("0"));
    /// The queue pairs that share a connection's large messages, to spread them over a fabric's
    /// paths. Two ranks use the smaller of their numbers
    IB_QPS_PER_CONNECTION(Nccl, QUEUE_PAIRS, Is("1"));

    /// Folders to search first for plugins: see docs/plugins.md
    PLUGIN_PATH(Own, FOLDERS, Unset("none")) => plugin_path: Vec<PathBuf>;
    /// 1: use no linked-in plugin
    BUILTIN_DISABLE(Own, SWITCH, Is("0")) => builtin_disable: bool;

    /// How long start-up, or a call that makes no progress, may last
    TIMEOUT(Own, TIME, Is("600")) => timeout: Option<Duration>;
    /// How long a rank may be silent before it counts as dead
    PEER_TIMEOUT(Own, TIME, Is("60")) => peer_timeout: Option<Duration>;
    /// 1: any survivors may shrink, however few, so each side of a partition may carry on: see
    /// docs/faults.md. Must be the same on all ranks
    QUORUM_DISABLE(Own, SWITCH, Is("0")) => quorum_disable: bool;
    /// How long a failed call on a GPU holds its stream before the GPU is stopped with an error:
    /// see docs/gpu.md
    FAILURE_GRACE(Own, TIME, Is("60")) => failure_grace: Option<Duration>;
    /// 1: the PyTorch backend lets a process go on after a failed call on a GPU, and does not end
    /// it: see docs/pytorch.md
    TORCH_CONTINUE_ON_FAILURE(Own, SWITCH, Is("0")) => torch_continue_on_failure: bool;
    /// 1: check every payload, on every transport, against a checksum made by its sender. Must be
    /// the same on all ranks
    CHECKSUM(Own, SWITCH, Is("0")) => checksum: bool;
    /// The secret that a job's ranks share, such as the output of `openssl rand -hex 32`. It is
    /// never shown
    JOB_KEY(Own, KEY, Unset("none"));

    /// How much to log
    DEBUG(Nccl, LEVEL, Is("NONE")) => debug: Option<Level>;
    /// What to log about at `INFO` and `TRACE`
    DEBUG_SUBSYS(Nccl, SUBSYSTEMS, Is("INIT,BOOTSTRAP,ENV")) => debug_subsys: Subsystems;
    /// The file to append the log to. `%h` is the host, `%p` the process and `%%` a percent sign
    DEBUG_FILE(Nccl, FILE, Unset("standard output")) => debug_file: Option<PathBuf>;
    /// Where to record one timeline of all ranks' calls, for Perfetto
    TRACE_FILE(Own, FILE, Unset("none")) => trace_file: Option<PathBuf>;
    /// The user's file of settings. `none` reads no file, not even /etc/nccl.conf
    CONF_FILE(Nccl, FILE, Unset("~/.nccl.conf"));
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;

    #[test]
    fn every_default_is_a_value_of_its_kind() {
        for row in TABLE.iter().filter(|row| matches!(row.fallback, Is(_))) {
            assert!((row.accepts)(row.default().as_ref()), "{}", row.name);
        }
    }

    #[test]
    fn the_manual_has_this_table() {
        const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/settings.md");
        const HEAD: &str = "| Name | Value | Default | Meaning |\n|---|---|---|---|\n";
        let link = |word: &str| match word.trim_end_matches('.').strip_prefix("docs/") {
            Some(page) => word.replace(&format!("docs/{page}"), &format!("[{page}]({page})")),
            None => word.into(),
        };
        let line = |row @ Row { name, wanted, .. }: &Row| {
            // The page spells these two kinds out below the table.
            let short = [(SWITCH.wanted, "a switch"), (TIME.wanted, "a time")];
            let wanted = short.iter().find(|kind| kind.0 == *wanted).map_or(*wanted, |kind| kind.1);
            let mark = if row.prefix == Nccl { " †" } else { "" };
            let help = row.help.split(' ').map(link).collect::<Vec<_>>().join(" ");
            format!("| `{name}`{mark} | {wanted} | {} | {help} |", row.default())
        };
        let table = TABLE.iter().map(line).collect::<Vec<_>>().join("\n");

        let page = fs::read_to_string(PAGE).unwrap();
        let (before, rest) = page.split_once(HEAD).expect("the table's head is missing");
        let fresh = format!("{before}{HEAD}{table}\n\n{}", rest.split_once("\n\n").unwrap().1);
        if env::var_os("OXCCL_TEST_REGENERATE").is_some() {
            fs::write(PAGE, &fresh).unwrap();
        }
        assert!(
            fs::read_to_string(PAGE).unwrap() == fresh,
            "docs/settings.md is stale: run `OXCCL_TEST_REGENERATE=1 cargo test -p oxccl-settings`"
        );
    }
}
