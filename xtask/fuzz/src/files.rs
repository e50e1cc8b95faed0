//! Parsers of the files and settings that users write.

use std::{ffi::OsStr, fmt::Display, io::Write, path::Path};

use oxccl::{
    Config,
    inspect::{Collective, Query},
};
use oxccl_settings::{Settings, Values};
use oxccl_topology::{DeviceKind, Topology};
use tempfile::NamedTempFile;

use crate::FuzzTarget;

pub(crate) const TARGETS: &[FuzzTarget] = &[
    FuzzTarget { name: "settings-file", seeds: &[SETTINGS], run: settings },
    FuzzTarget { name: "topology-file", seeds: &[TOPOLOGY], run: topology },
    FuzzTarget { name: "tuning-file", seeds: &[TUNING], run: tuning },
    FuzzTarget {
        name: "algo-grammar",
        seeds: &[b"ring,PAT;allreduce:^tree;reduce:NVLS"],
        run: grammar,
    },
    FuzzTarget { name: "hp2p-options", seeds: &[HP2P_OPTIONS], run: hp2p_options },
    FuzzTarget { name: "hp2p-report", seeds: &[HP2P_REPORT, &HP2P_BINARY], run: hp2p_report },
];

const SETTINGS: &[u8] = b"# a comment\nexport NCCL_ALGO = 'ring' # why\nOXCCL_TIMEOUT=0x1e\n\
    NCCL_DEBUG=\"INFO\"\nNCCL_DEBUG_SUBSYS=^INIT,NET\nOXCCL_CHUNK_BYTES=0200000\n\
    OXCCL_PORT_RANGE=40000-40100\nOXCCL_REPRODUCIBLE=1\n";

const TOPOLOGY: &[u8] = br#"<system version="1"><cpu numaid="0" affinity="00ff,ffffffff">
<pci busid="ffff:ff:01.0" class="0x060400"><pci busid="0001:00:00.0" class="0x030200"><gpu dev="0"/></pci>
<pci busid="0101:00:00.0" class="0x020700"><nic><net name="a0" speed="200000"/></nic></pci></pci>
</cpu></system>"#;

const TUNING: &[u8] = br#"{"oxccl_tuning": 1, "ranks": 4, "hosts": 2, "shared_memory": true,
"links": {"memory": {"latency": 1e-7, "overhead": 1e-7, "bandwidth": 1e10}, "loopback": null,
"network": {"latency": 1e-5, "overhead": 1e-6, "bandwidth": 1e8}},
"winners": [{"collective": "all_reduce", "bytes": 1024, "algorithm": "ring", "protocol": "LL",
"chunk_bytes": 65536}]}"#;

const HP2P_OPTIONS: &[u8] =
    b"# a comment\nnb_shuffle = 9\nmsg_size = 1.5K\noutname = 'a b' # why\nmax_time = 1e3\nbuild=all";

const HP2P_REPORT: &[u8] = br#"{"format": "oxccl-hp2p", "version": 1, "started": "", "seconds": 1,
"settings": {"rounds": 1, "message_bytes": 8, "messages": 1, "alignment": 8, "pairing": "all",
"seed": 0, "anonymous": false, "tolerance": 30}, "rounds_done": 1, "ending": {"state": "finished"},
"join-result": {"outlier_count": 0, "outliers": [], "doubtful_pairs": 0, "unmeasured_pairs": 0,
"wrong_messages": 0, "wrong_pairs": []}, "kinds": [], "rounds": [],
"ranks": [{"label": "a", "host": "a"}, {"label": "b", "host": "b"}],
"pairs": {"rounds": [[], [1]], "kind": [[], [0]], "bandwidth": [[], [2]],
"bandwidth_tail": [[], [2]], "latency": [[], [3]], "latency_tail": [[], [null]]}}"#;

/// One rank, with no name.
const HP2P_BINARY: [u8; 56] = {
    let mut bytes = [0; 56];
    bytes[0] = 1;
    bytes
};

fn with_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let mut file = NamedTempFile::new().expect("a temporary file");
    file.write_all(bytes).expect("room for it");
    read(file.path())
}

/// Reads `bytes` from a file, and again as Windows would have saved them. Both must read alike, and
/// an error must name the file.
fn assert_reads_alike_in_any_encoding(
    bytes: &[u8],
    read: impl Fn(&Path) -> Result<String, String>,
) {
    let outcome = |bytes: &[u8]| {
        with_file(bytes, |path| {
            let name = path.to_str().expect("a plain name");
            read(path).map_err(|why| assert!(why.contains(name), "{why}"))
        })
    };
    let clean = outcome(bytes);
    if !bytes.contains(&b'\r') && !bytes.starts_with("\u{feff}".as_bytes()) {
        let lines: Vec<_> = bytes.split(|&byte| byte == b'\n').collect();
        assert_eq!(outcome(&["\u{feff}".as_bytes(), &lines.join(&b"\r\n"[..])].concat()), clean);
    }
}

fn text(error: impl Display) -> String {
    error.to_string()
}

fn settings(bytes: &[u8]) {
    assert_reads_alike_in_any_encoding(bytes, |path| {
        let mut values = Values::from_variables([]);
        values.set("CONF_FILE", path.into());
        let (settings, ignored) = Settings::read(&values);
        let name = path.to_str().expect("a plain name");
        let errors = values.errors();
        for warning in ignored.iter().map(text).chain(errors.iter().map(text)) {
            assert!(warning.contains(name), "{warning}");
        }
        Ok(format!("{settings:?} {} {}", ignored.len(), errors.len()).replace(name, ""))
    });
}

fn topology(bytes: &[u8]) {
    assert_reads_alike_in_any_encoding(bytes, |path| {
        let topology = Topology::load(Some(path)).map_err(text)?;
        let gpus = topology.listed(DeviceKind::Gpu);
        let nics = topology.listed(DeviceKind::Nic);
        let rails: Vec<_> = gpus.iter().map(|gpu| gpu.position.rails(&nics)).collect();
        assert!(rails.iter().all(|rails| rails.is_empty() == nics.is_empty()));
        Ok(format!("{rails:?}"))
    });
}

/// The algorithm of a small all-reduce on two hosts, under one setting.
fn plan_with(name: &str, value: &OsStr) -> Result<String, String> {
    let mut query = Query::new(Collective::ALL_REDUCE, 4);
    query.hosts = 2;
    query.bytes = 1024;
    let config = Config::new().set("CONF_FILE", "none").set(name, value);
    config.inspect(&query).map(|report| report.algorithm).map_err(text)
}

fn tuning(bytes: &[u8]) {
    assert_reads_alike_in_any_encoding(bytes, |path| plan_with("TUNING_FILE", path.as_os_str()));
}

fn grammar(bytes: &[u8]) {
    let value = String::from_utf8_lossy(bytes);
    let [lower, upper] = [value.to_ascii_lowercase(), value.to_ascii_uppercase()].map(|value| {
        let plan = plan_with("ALGO", value.as_ref());
        plan.map_err(|why| assert!(why.contains("NCCL_ALGO"), "{why}"))
    });
    assert_eq!(lower, upper);
}

fn hp2p_options(bytes: &[u8]) {
    assert_reads_alike_in_any_encoding(String::from_utf8_lossy(bytes).as_bytes(), |path| {
        let mut options = oxccl_hp2p::Hp2pOptions::default();
        let warnings = options.read(path).map_err(text)?;
        Ok(format!("{options:?} {}", warnings.len()))
    });
}

fn hp2p_report(bytes: &[u8]) {
    let directory = tempfile::tempdir().expect("a temporary directory");
    with_file(bytes, |path| {
        if let Err(why) = oxccl_hp2p::render(path, &directory.path().join("out.bin")) {
            assert!(text(why).contains(path.to_str().expect("a plain name")));
        }
    });
}
