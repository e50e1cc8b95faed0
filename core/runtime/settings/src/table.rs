//! The table that declares every setting. `docs/settings.md` is generated from it.

use std::{ffi::OsStr, path::PathBuf, time::Duration};

use oxccl_ip::PortRange;
use oxccl_log::{Level, Subsystems};

use self::{
    DefaultValue::{Is, Unset},
    Prefix::{Nccl, Oxccl},
};
use crate::types::*;

/// The prefixes that a setting accepts: only `OXCCL_`, or `NCCL_` too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefix {
    Oxccl,
    Nccl,
}

/// What applies when the user does not set a value.
#[derive(Clone, Copy)]
enum DefaultValue {
    /// The default value.
    Is(&'static str),
    /// There is no default value. The text describes the behaviour, for the manual.
    Unset(&'static str),
}

pub(crate) struct SettingSpec {
    pub(crate) name: &'static str,
    pub(crate) prefix: Prefix,
    default_value: DefaultValue,
    pub(crate) expected: &'static str,
    pub(crate) accepts: fn(&OsStr) -> bool,
    /// Converts a value to the spelling that plugins receive, if its type has one.
    pub(crate) canonical: fn(&OsStr) -> Option<String>,
    pub(crate) help: &'static str,
}

impl SettingSpec {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|row| row.name == name)
    }

    pub(crate) fn default(&self) -> &'static str {
        let (Is(text) | Unset(text)) = self.default_value;
        text
    }
}

fn read<T: Default>(
    effective: Option<&OsStr>,
    kind: &SettingType<T>,
    default_value: DefaultValue,
) -> T {
    let default = if let Is(text) = default_value { Some(OsStr::new(text)) } else { None };
    effective.or(default).and_then(kind.parse).unwrap_or_default()
}

/// Defines [`TABLE`], and a field of [`Settings`] for each row that names a field.
macro_rules! settings {
    ($(
        $(#[doc = $help:literal])+
        $name:ident($prefix:ident, $kind:ident, $default_value:expr) $(=> $field:ident: $type:ty)?;
    )+) => {
        pub(crate) static TABLE: &[SettingSpec] = &[$(SettingSpec {
            name: stringify!($name),
            prefix: $prefix,
            default_value: $default_value,
            expected: $kind.expected,
            accepts: |text| ($kind.parse)(text).is_some(),
            canonical: |text| Some($kind.canonical?(($kind.parse)(text)?)),
            help: concat!($($help),+).trim_ascii(),
        }),+];

        /// The runtime's parsed settings. `docs/settings.md` describes each.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Settings {
            $($(
                #[doc = concat!("`", stringify!($name), "`.")]
                pub $field: $type,
            )?)+
            /// Whether the user set `timeout` explicitly.
            pub timeout_is_set: bool,
        }

        impl Settings {
            /// Parses the settings. `effective_text` returns the raw value for a name.
            pub(crate) fn parse<'a>(effective_text: impl Fn(&str) -> Option<&'a OsStr>) -> Self {
                Self {
                    $($($field: read(effective_text(stringify!($name)), &$kind, $default_value),)?)+
                    timeout_is_set: effective_text("TIMEOUT").is_some(),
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
    /// The most bytes that one step of a pipelined plan moves in one round. Must be the same on all
    /// ranks
    CHUNK_BYTES(Oxccl, BYTES, Unset("automatic")) => chunk_bytes: Option<usize>;
    /// The most threads that copy and reduce for one call, with the caller's. A rank never uses
    /// more than the cores that it has to itself: see docs/algorithms.md
    THREADS(Oxccl, THREADS, Is("8")) => threads: usize;
    /// 1 makes the bits of a reduction depend only on its inputs: see docs/algorithms.md. Must be
    /// the same on all ranks
    REPRODUCIBLE(Oxccl, BOOLEAN, Is("0")) => reproducible: bool;
    /// A file from `oxccl tune`, whose measurements guide the choice of algorithm
    TUNING_FILE(Oxccl, FILE, Unset("none")) => tuning_file: Option<PathBuf>;
    /// An NCCL tuner plugin, or `none`: see docs/nccl-plugins.md
    TUNER_PLUGIN(Nccl, TEXT, Unset("libnccl-tuner.so"));

    /// 1 stops ranks from staging data in shared memory
    SHM_DISABLE(Nccl, BOOLEAN, Is("0")) => shm_disable: bool;
    /// 1 stops ranks from reading or mapping each other's buffers. With `SHM_DISABLE` too, all data
    /// uses the network
    P2P_DISABLE(Nccl, BOOLEAN, Is("0")) => p2p_disable: bool;
    /// The only network to use, by its name or its plugin's name. Start-up fails if that network is
    /// missing
    NET(Nccl, TEXT, Unset("the best")) => net: Option<String>;
    /// The NCCL network plugins to try, separated by commas, or `none`: see docs/nccl-plugins.md
    NET_PLUGIN(Nccl, TEXT, Unset("libnccl-net.so"));
    /// The traffic class that a network plugin is given, whose meaning the plugin defines
    NET_TRAFFIC_CLASS(Oxccl, DECIMAL_BYTE, Unset("the plugin's")) => traffic_class: Option<u8>;
    /// The interfaces to use, as name prefixes separated by commas. A leading `=` requires exact
    /// names, and a leading `^` excludes the list
    SOCKET_IFNAME(Nccl, TEXT, Unset("automatic")) => socket_ifname: Option<String>;
    /// The only version of IP to use
    SOCKET_FAMILY(Nccl, FAMILY, Unset("either")) => socket_family: Option<String>;
    /// With `SOCKET_NTHREADS`: their product is the number of TCP connections that carry a link's
    /// data, up to 64: see docs/networks.md
    NSOCKS_PERTHREAD(Nccl, CONNECTIONS, Unset("automatic")) => flows_per_thread: Option<usize>;
    /// See `NSOCKS_PERTHREAD`. oxccl starts no thread for a connection
    SOCKET_NTHREADS(Nccl, CONNECTIONS, Unset("automatic")) => flow_threads: Option<usize>;
    /// The TCP ports on which ranks may listen, besides `MASTER_PORT`: see docs/networks.md
    PORT_RANGE(Oxccl, PORTS, Unset("any")) => port_range: PortRange;
    /// 1 lets two ranks pair unlike adapters, so that each uses its nearest. With 0 or 2, like
    /// adapters are paired: see docs/topology.md
    CROSS_NIC(Nccl, CROSSING, Is("2")) => cross_nic: bool;
    /// The greatest PCI distance between a GPU and a network adapter at which GPUDirect RDMA is
    /// used: see docs/gpu.md
    NET_GDR_LEVEL(Nccl, DISTANCE, Is("PXB")) => gdr_level: u8;
    /// The size of a GPU's FIFO to one peer: see docs/gpu.md
    BUFFSIZE(Nccl, BYTES, Unset("automatic")) => buffer_bytes: Option<usize>;
    /// 0 stops the buffers of a captured GPU call from being registered: see docs/gpu.md
    GRAPH_REGISTER(Nccl, BOOLEAN, Is("1")) => graph_register: bool;
    /// Whether a GPU keeps running while a call waits for a peer, or is given to other processes:
    /// see docs/gpu.md
    DEVICE_WAIT(Oxccl, WAIT, Unset("automatic")) => device_yields: Option<bool>;
    /// A file that describes the host's topology in NCCL's XML format: see docs/topology.md
    TOPO_FILE(Nccl, FILE, Unset("detected")) => topo_file: Option<PathBuf>;

    /// 1 turns InfiniBand and RoCE off
    IB_DISABLE(Nccl, BOOLEAN, Is("0"));
    /// The RDMA ports to use, as in `=mlx5_0:1,mlx5_1`: see docs/rdma.md
    IB_HCA(Nccl, TEXT, Unset("all"));
    /// The entry of a RoCE port's GID table to use
    IB_GID_INDEX(Nccl, BYTE, Unset("automatic"));
    /// The version of IP of a RoCE port's GID, unless `IB_GID_INDEX` is set
    IB_ADDR_FAMILY(Nccl, FAMILY, Unset("either"));
    /// The addresses among which a RoCE port's GID must be, unless `IB_GID_INDEX` is set
    IB_ADDR_RANGE(Nccl, ADDRESS_RANGE, Unset("any"));
    /// The version of RoCE of a port's GID, unless `IB_GID_INDEX` is set
    IB_ROCE_VERSION_NUM(Nccl, ROCE_VERSION, Unset("the newest"));
    /// The entry of an InfiniBand port's GID table that has its FLID, if it has one
    IB_ROUTABLE_FLID_GID_INDEX(Nccl, BYTE, Is("1"));
    /// The entry of a port's partition table to use. It is an index, and not the key itself
    IB_PKEY(Nccl, TWO_BYTES, Is("0"));
    /// The retransmission timeout, which is 4.096 µs times two to this power. 0 waits for ever
    IB_TIMEOUT(Nccl, FIVE_BITS, Is("20"));
    /// How many times a packet is retransmitted before its connection fails
    IB_RETRY_CNT(Nccl, THREE_BITS, Is("7"));
    /// The traffic class of RDMA packets
    IB_TC(Nccl, BYTE, Is("0"));
    /// The service level of RDMA packets
    IB_SL(Nccl, FOUR_BITS, Is("0"));
    /// The queue pairs that carry a connection's large messages, to spread them over a fabric's
    /// paths. Two ranks use the smaller of their values
    IB_QPS_PER_CONNECTION(Nccl, QUEUE_PAIRS, Is("1"));
    /// 0 stops adapters from using PCIe's relaxed ordering. 1 and 2 allow it
    IB_PCI_RELAXED_ORDERING(Nccl, THREE_WAYS, Is("2"));
    /// 0 stops an adapter's asynchronous events from failing a connection
    IB_RETURN_ASYNC_EVENTS(Nccl, ONE_BIT, Is("1"));
    /// How many times connecting a queue pair is retried after a timeout
    IB_MQP_RETRY_CNT(Nccl, TWO_BYTES, Is("34"));
    /// The milliseconds before the first such retry. The nth waits n times as long
    IB_MQP_RETRY_SLEEP_MSEC(Nccl, TWO_BYTES, Is("100"));
    /// 1 retries after any error, and not only a timeout
    IB_MQP_RETRY_ALL(Nccl, BOOLEAN, Is("0"));

    /// Directories to search first for plugins: see docs/plugins.md
    PLUGIN_PATH(Oxccl, DIRECTORIES, Unset("none")) => plugin_path: Vec<PathBuf>;
    /// 1 turns the built-in plugins off
    BUILTIN_DISABLE(Oxccl, BOOLEAN, Is("0")) => builtin_disable: bool;

    /// How long start-up, or a call that makes no progress, may last
    TIMEOUT(Oxccl, TIME, Is("600")) => timeout: Option<Duration>;
    /// How long a rank may be silent before it counts as dead
    PEER_TIMEOUT(Oxccl, TIME, Is("60")) => peer_timeout: Option<Duration>;
    /// 1 lets survivors shrink without a majority, so both sides of a network partition may
    /// continue: see docs/faults.md. Must be the same on all ranks
    QUORUM_DISABLE(Oxccl, BOOLEAN, Is("0")) => quorum_disable: bool;
    /// How long a failed call on a GPU blocks its stream before the GPU is stopped with an error:
    /// see docs/gpu.md
    FAILURE_GRACE(Oxccl, TIME, Is("60")) => failure_grace: Option<Duration>;
    /// 1 stops the PyTorch backend from ending the process after a failed call on a GPU: see
    /// docs/pytorch.md
    TORCH_CONTINUE_ON_FAILURE(Oxccl, BOOLEAN, Is("0")) => torch_continue_on_failure: bool;
    /// 1 makes oxccl serve the groups that a PyTorch program asks of Gloo. `import torch` reads
    /// it: see docs/pytorch.md
    REPLACE_GLOO(Oxccl, BOOLEAN, Is("0"));
    /// 1 makes the MPI interposer pass every call to the MPI library: see docs/mpi.md
    MPI_DISABLE(Oxccl, BOOLEAN, Is("0")) => mpi_disable: bool;
    /// 1 promises that an MPI program's collectives use no GPU memory, so the interposer takes
    /// them even where a GPU driver is loaded
    MPI_HOST_MEMORY(Oxccl, BOOLEAN, Is("0")) => mpi_host_memory: bool;
    /// 1 makes rank 0 print, at `MPI_Finalize`, how many calls the interposer took and passed on
    MPI_REPORT(Oxccl, BOOLEAN, Is("0")) => mpi_report: bool;
    /// 0 or 1 overrides `blocking` in the config of every communicator of the C API: see docs/c.md
    COMM_BLOCKING(Nccl, OPTIONAL_BOOLEAN, Unset("the config's")) => comm_blocking: Option<bool>;
    /// Rank 0's address, from which every rank of a C program can make the same id. Needs
    /// `JOB_KEY`: see docs/c.md
    COMM_ID(Nccl, ADDRESS, Unset("none")) => comm_id: Option<(String, u16)>;
    /// 1 verifies every payload, on every transport, against the sender's checksum. Must be the
    /// same on all ranks
    CHECKSUM(Oxccl, BOOLEAN, Is("0")) => checksum: bool;
    /// 1 encrypts the data on every network, and 0 on none: see docs/security.md. Must be the same
    /// on all ranks
    ENCRYPT(Oxccl, OPTIONAL_BOOLEAN, Unset("TCP between hosts")) => encrypt: Option<bool>;
    /// The secret that a job's ranks share, such as the output of `openssl rand -hex 32`. It is
    /// never shown
    JOB_KEY(Oxccl, KEY, Unset("none"));

    /// How much to log
    DEBUG(Nccl, LEVEL, Is("NONE")) => debug: Option<Level>;
    /// What to log about at `INFO` and `TRACE`
    DEBUG_SUBSYS(Nccl, SUBSYSTEMS, Is("INIT,BOOTSTRAP,ENV")) => debug_subsys: Subsystems;
    /// The file to append the log to. `%h` is the host, `%p` the process and `%%` a percent sign
    DEBUG_FILE(Nccl, FILE, Unset("standard output")) => debug_file: Option<PathBuf>;
    /// A file in which to record all ranks' calls on one timeline, for Perfetto: see
    /// docs/inspecting.md
    TRACE_FILE(Oxccl, FILE, Unset("none")) => trace_file: Option<PathBuf>;
    /// An NCCL profiler plugin, or `none`: see docs/nccl-plugins.md
    PROFILER_PLUGIN(Nccl, TEXT, Unset("libnccl-profiler.so"));
    /// The user's settings file. `none` reads no file, not even /etc/nccl.conf
    CONF_FILE(Nccl, FILE, Unset("~/.nccl.conf"));
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;

    #[test]
    fn every_default_parses() {
        for row in TABLE.iter().filter(|row| matches!(row.default_value, Is(_))) {
            assert!((row.accepts)(row.default().as_ref()), "{}", row.name);
        }
    }

    #[test]
    fn settings_page_matches_the_table() {
        const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/settings.md");
        const HEAD: &str = "| Name | Value | Default | Meaning |\n|---|---|---|---|\n";
        let link = |word: &str| match word.trim_end_matches('.').strip_prefix("docs/") {
            Some(page) => word.replace(&format!("docs/{page}"), &format!("[{page}]({page})")),
            None => word.into(),
        };
        let line = |row @ SettingSpec { name, expected, .. }: &SettingSpec| {
            // The page describes these two types below the table.
            let short = [(BOOLEAN.expected, "a switch"), (TIME.expected, "a time")];
            let expected =
                short.iter().find(|kind| kind.0 == *expected).map_or(*expected, |kind| kind.1);
            let mark = if row.prefix == Nccl { " †" } else { "" };
            let help = row.help.split(' ').map(link).collect::<Vec<_>>().join(" ");
            format!("| `{name}`{mark} | {expected} | {} | {help} |", row.default())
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
