use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use oxccl_log::{Level, Subsystems};
use tempfile::TempDir;

use super::*;

fn variables(variables: &[(&str, &str)]) -> Values {
    Values::from_variables(variables.iter().map(|&(name, text)| (name.into(), text.into())))
}

fn texts(messages: &[impl ToString]) -> Vec<String> {
    messages.iter().map(ToString::to_string).collect()
}

/// The settings that result from one variable. Asserts that there is no warning or error.
#[track_caller]
fn with(name: &str, text: &str) -> Settings {
    let values = variables(&[(name, text)]);
    let (settings, ignored) = Settings::read(&values);
    assert_eq!((ignored, values.errors()), (vec![], vec![]));
    settings
}

/// A temporary directory that acts as both the user's home and `/etc`.
struct TestHome(TempDir);

impl TestHome {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        fs::write(&path, bytes).unwrap();
        path.to_str().unwrap().into()
    }

    fn values(&self, environment: &[(&str, &str)]) -> Values {
        let directory = self.0.path();
        variables(environment).with_files(Some(directory.into()), directory.join("nccl.conf"))
    }
}

/// Reads a user's settings file. Returns the settings, and the warnings followed by the errors,
/// with the file's path replaced by `FILE`.
fn conf(bytes: impl AsRef<[u8]>) -> (Settings, Vec<String>) {
    let home_dir = TestHome::new();
    let path = home_dir.write(".nccl.conf", bytes);
    let values = home_dir.values(&[]);
    let (settings, ignored) = Settings::read(&values);
    let messages = [texts(&ignored), texts(&values.errors())].concat();
    (settings, messages.iter().map(|text| text.replace(&path, "FILE")).collect())
}

#[test]
fn sources_apply_in_priority_order() {
    let home_dir = TestHome::new();
    let net = |environment: &[(&str, &str)]| home_dir.values(environment).text("NET");
    assert_eq!(net(&[]), None);
    home_dir.write("nccl.conf", "OXCCL_NET=system\nNCCL_ALGO=system");
    assert_eq!(net(&[]).unwrap(), "system");
    home_dir.write(".nccl.conf", "NCCL_NET=home\nNCCL_PROTO=home");
    assert_eq!(net(&[]).unwrap(), "home");
    let named = home_dir.write("named", "OXCCL_NET=named");
    for name in ["NCCL_CONF_FILE", "OXCCL_CONF_FILE"] {
        let (settings, _) = Settings::read(&home_dir.values(&[(name, &named)]));
        assert_eq!(settings.net.unwrap(), "named");
        assert_eq!((settings.algo.unwrap(), settings.proto), ("system".into(), None));
    }
    let mut values = home_dir.values(&[("NCCL_CONF_FILE", &named), ("NCCL_NET", "environment")]);
    assert_eq!(values.text("NET").unwrap(), "environment");
    values.set("NCCL_NET", "code".into());
    assert_eq!(values.text("NET").unwrap(), "code");

    assert_eq!(net(&[("NCCL_NET", "")]), None);
    assert_eq!(net(&[("OXCCL_CONF_FILE", "none")]), None);
    assert_eq!(net(&[("NCCL_CONF_FILE", "/dev/null")]).unwrap(), "system");
    let mut values = home_dir.values(&[]);
    values.set("CONF_FILE", named.into());
    assert_eq!(values.text("NET").unwrap(), "named");
    values.set("NET", "".into());
    assert_eq!(values.text("NET"), None);
}

#[test]
fn oxccl_beats_nccl_within_a_source() {
    let own = ("OXCCL_NET", "own");
    let nccl = ("NCCL_NET", "nccl");
    for pair in [[own, nccl], [nccl, own]] {
        assert_eq!(variables(&pair).text("NET").unwrap(), "own");
        let (settings, warnings) = conf(pair.map(|(k, v)| format!("{k}={v}\n")).concat());
        assert_eq!((settings.net.unwrap(), warnings), ("own".into(), vec![]));
    }
    assert_eq!(with("NCCL_TIMEOUT", "5").timeout, Some(Duration::from_secs(600)));
}

#[test]
fn values_read_as_people_write_them() {
    for text in ["4096", "0x1000", "0X1000", "010000", " +4096\r"] {
        assert_eq!(with("OXCCL_CHUNK_BYTES", text).chunk_bytes, Some(4096), "{text}");
    }
    assert_eq!(with("OXCCL_CHUNK_BYTES", "-1").chunk_bytes, None);
    for (text, is_on) in [("1", true), ("0x1", true), ("01", true), ("0", false), ("-1", false)] {
        assert_eq!(with("NCCL_P2P_DISABLE", text).p2p_disable, is_on, "{text}");
    }
    for (text, millis) in [("1.5", 1500), ("0x1e", 30_000), ("1e1", 10_000), ("0", 0), ("-1", 0)] {
        let limit = (millis > 0).then(|| Duration::from_millis(millis));
        assert_eq!(with("OXCCL_TIMEOUT", text).timeout, limit, "{text}");
    }
    let directories = with("OXCCL_PLUGIN_PATH", ":one::two/three:").plugin_path;
    assert_eq!(directories, [PathBuf::from("one"), PathBuf::from("two/three")]);
    assert_eq!(with("NCCL_ALGO", "Ring ").algo.unwrap(), "Ring");
    assert_eq!(with("NCCL_DEBUG", "info").debug, Some(Level::Info));

    let subsystems = |text| with("NCCL_DEBUG_SUBSYS", text).debug_subsys;
    assert_eq!(subsystems(""), Subsystems::INIT | Subsystems::BOOTSTRAP | Subsystems::ENV);
    assert_eq!(subsystems("coll, Net,"), Subsystems::COLL | Subsystems::NET);
    assert_eq!(subsystems("^COLL,NET"), Subsystems::ALL - Subsystems::COLL - Subsystems::NET);
    assert_eq!(subsystems("ALL"), Subsystems::all());
}

#[test]
fn switches_take_words_and_times_take_units() {
    for (words, is_on) in [(["true", "On", " YES "], true), (["False", "OFF", "no"], false)] {
        for word in words {
            assert_eq!(with("OXCCL_REPRODUCIBLE", word).reproducible, is_on, "{word}");
            assert_eq!(with("NCCL_SHM_DISABLE", word).shm_disable, is_on, "{word}");
        }
    }
    let times = [("250ms", 250), ("90s", 90_000), ("010 S", 10_000), ("10m", 600_000)];
    for (text, millis) in times.into_iter().chain([("2h", 7_200_000), ("1.5H", 5_400_000)]) {
        let limit = Some(Duration::from_millis(millis));
        assert_eq!(with("OXCCL_TIMEOUT", text).timeout, limit, "{text}");
    }
    assert_eq!(with("OXCCL_FAILURE_GRACE", "0s").failure_grace, None);
    assert_eq!(with("OXCCL_FAILURE_GRACE", "").failure_grace, Some(Duration::from_secs(60)));
}

#[test]
fn an_address_needs_a_host_and_a_port() {
    let read = |text| Settings::read(&variables(&[("NCCL_COMM_ID", text)])).0.comm_id;
    assert_eq!(read(" node7:29600"), Some(("node7".into(), 29600)));
    assert_eq!(read("[fd00::7]:1"), Some(("[fd00::7]".into(), 1)));
    for bad in ["node7", ":5", "node7:0", "node7:65536", "fd00::7"] {
        assert_eq!(read(bad), None, "{bad}");
    }
}

#[test]
fn plugins_get_switches_and_times_as_numbers() {
    let values =
        variables(&[("NCCL_IB_DISABLE", "Yes"), ("OXCCL_TIMEOUT", "2m"), ("OXCCL_WIDGET", "yes")]);
    let texts = ["IB_DISABLE", "TIMEOUT", "WIDGET"].map(|name| values.text(name).unwrap());
    assert_eq!(texts, ["1", "120", "yes"]);
}

#[test]
fn an_explicit_timeout_is_distinguished_from_the_default() {
    let is_set = ["600", "0", ""].map(|text| with("OXCCL_TIMEOUT", text).timeout_is_set);
    assert_eq!(is_set, [true, true, false]);
    assert!(conf("OXCCL_TIMEOUT=10m").0.timeout_is_set);
}

#[test]
fn a_bad_value_is_an_error_under_our_name_and_a_warning_under_nccls() {
    let defaults = Settings::read(&Values::default()).0;
    let invalid: [(&str, &[&str]); 6] = [
        ("NCCL_SHM_DISABLE", &["maybe", "2", "1x", "--1", "0x-1"]),
        ("OXCCL_CHUNK_BYTES", &["0", "-2", "64K", "0x", "089", "99999999999999999999"]),
        ("OXCCL_TIMEOUT", &["-3", "08", "nan", "inf", "1,5", "s", "-1s", "infs", "2d", "1h30m"]),
        ("NCCL_SOCKET_FAMILY", &["ipv4"]),
        ("NCCL_DEBUG", &["LOUD"]),
        ("NCCL_DEBUG_SUBSYS", &["INIT,NETT"]),
    ];
    for (name, text) in invalid.iter().flat_map(|(name, all)| all.iter().map(move |t| (*name, *t)))
    {
        let values = variables(&[(name, text)]);
        let (settings, ignored) = Settings::read(&values);
        let (reported, unexpected, outcome) = match name.starts_with("OXCCL_") {
            true => (texts(&values.errors()), texts(&ignored), "invalid"),
            false => (texts(&ignored), texts(&values.errors()), "ignored"),
        };
        assert_eq!(
            (&settings, reported.len(), unexpected.len()),
            (&defaults, 1, 0),
            "{name}={text}"
        );
        let start = format!("{name}={text:?} in the environment is {outcome}: it must be ");
        assert!(reported[0].starts_with(&start), "{reported:?}");
        assert_eq!(values.text(name.split_once('_').unwrap().1), None);
    }
    let (settings, warnings) = conf("# a comment\r\n\r\nNCCL_DEBUG=LOUD\r\nOXCCL_DEBUG_SUBSYS=x");
    assert_eq!(settings, defaults);
    let expected = [
        r#"NCCL_DEBUG="LOUD" in FILE:3 is ignored: it must be NONE, VERSION, WARN, INFO or TRACE"#,
        "OXCCL_DEBUG_SUBSYS=\"x\" in FILE:4 is invalid: it must be a list of NCCL's subsystems, \
         such as INIT,NET or ^COLL or ALL",
    ];
    assert_eq!(warnings, expected);
    assert!(conf(format!("OXCCL_TIMEOUT={}", "é".repeat(100_000))).1[0].len() < 1000);
}

#[test]
fn a_bad_value_neither_hides_a_good_one_nor_is_hidden() {
    let home_dir = TestHome::new();
    home_dir.write("nccl.conf", "NCCL_SHM_DISABLE=1");
    let mut values = home_dir.values(&[("NCCL_SHM_DISABLE", "maybe"), ("OXCCL_TIMEOUT", "soon")]);
    let (settings, ignored) = Settings::read(&values);
    assert_eq!((settings.shm_disable, ignored.len()), (true, 1));

    values.set("TIMEOUT", "5".into());
    values.set("NCCL_BUFFSIZE", "lots".into());
    let errors = texts(&values.errors());
    assert_eq!(errors.len(), 2, "{errors:?}");
    assert!(errors[0].starts_with(r#"OXCCL_BUFFSIZE="lots" in code (Config::set) is invalid"#));
    assert!(errors[1].starts_with(r#"OXCCL_TIMEOUT="soon" in the environment is invalid"#));
}

#[test]
fn files_as_people_save_them_read_as_the_clean_one() {
    let lines = [
        ("NCCL_ALGO", "ring;allreduce:^tree"),
        ("NCCL_SOCKET_IFNAME", "=eth0,eth1"),
        ("OXCCL_TRACE_FILE", "my runs/a#1.json"),
        ("OXCCL_TIMEOUT", "0x10"),
    ];
    let spelled = |form: &str| lines.map(|(k, v)| form.replace('K', k).replace("<v>", v)).concat();
    let clean = spelled("K=<v>\n");
    let (expected, warnings) = conf(&clean);
    assert_eq!(warnings, [""; 0]);
    assert_eq!(expected.socket_ifname.as_deref(), Some("=eth0,eth1"));
    assert_eq!(expected.trace_file.as_deref(), Some(Path::new("my runs/a#1.json")));

    let forms = [
        "K=<v>\r\n",
        "K=<v>\r",
        "\u{feff}K=<v>\n",
        "\n \t\n  K \t= <v>\u{a0} \n",
        "# K=1\n  #K=2\n; K=3\nK=<v> # it's \"so\"\n",
        "K=\"<v>\"\n",
        "export\tK = '<v>'# why\n",
        "[nccl]\nset -a\nPATH=\"/bin\nNCCL_IB_HCA=mlx5\nK=<v>\nK=<v>\n",
    ];
    let long = "x".repeat(300_000);
    let others = [
        clean.trim_end().into(),
        format!("#{long}OXCCL_TIMEOUT=1\nOTHER={long}\n{clean}").into(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
    ];
    for bytes in forms.map(|form| spelled(form).into_bytes()).into_iter().chain(others) {
        let display_text = excerpt(&String::from_utf8_lossy(&bytes));
        assert_eq!(conf(bytes), (expected.clone(), vec![]), "{display_text:?}");
    }
    assert_eq!(conf(format!("NCCL_NET={long}")).0.net.unwrap(), long);
}

#[test]
fn a_malformed_line_is_reported_and_the_other_lines_apply() {
    let (settings, warnings) = conf(
        b"NCCL_NET=first\nNCCL_NET=second\nOXCCL_JOB_KEY secret\nNCCL_ALGO=\"Ring\n\
          NCCL_PROTO='LL' x\nnccl_debug=INFO\nNCCL_CONF_FILE=other\nNCCL_TOPO_FILE=caf\xe9\n",
    );
    assert_eq!(settings, with("NCCL_NET", "first"));
    let expected = [
        "NCCL_NET in FILE:2 is ignored: FILE:1 came first",
        "NCCL_ALGO in FILE:4 is ignored: its quote is never closed",
        "NCCL_PROTO in FILE:5 is ignored: there is text after its closing quote",
        "nccl_debug in FILE:6 is ignored: names are in capitals",
        "NCCL_CONF_FILE in FILE:7 is ignored: one file cannot name another",
        "NCCL_TOPO_FILE in FILE:8 is ignored: its value is not UTF-8",
        "cannot read OXCCL_JOB_KEY in FILE:3: there is no `=` after it. Write NAME=value, or \
         remove it",
    ];
    assert_eq!(warnings, expected);
    assert_eq!(conf("NCCL_NET\n".repeat(1000)).1.len(), 20);
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    let mut bytes = b"NCCL_NET=a\n".to_vec();
    bytes.resize(1 << 20, b'\n');
    assert_eq!(conf(&bytes), (with("NCCL_NET", "a"), vec![]));
    bytes.push(b'\n');
    assert_eq!(conf(&bytes).1, [r#""FILE" is ignored: it is larger than 1 MiB"#]);
    assert_eq!(conf(b"\xff\xfeN\0C\0").1, [r#""FILE" is ignored: it is not UTF-8 text"#]);

    let home_dir = TestHome::new();
    let directory = home_dir.0.path().to_str().unwrap();
    for (path, why) in
        [(&*format!("{directory}/missing"), "No such"), (directory, "it is not a regular")]
    {
        let ignored = texts(&Settings::read(&home_dir.values(&[("NCCL_CONF_FILE", path)])).1);
        let start = format!("{path:?}, named by NCCL_CONF_FILE in the environment, is ignored: ");
        assert!(ignored.len() == 1 && ignored[0].starts_with(&(start + why)), "{ignored:?}");
        assert_eq!(home_dir.values(&[("NCCL_CONF_FILE", path)]).errors(), []);

        let errors = texts(&home_dir.values(&[("OXCCL_CONF_FILE", path)]).errors());
        let start = format!("cannot read {path:?}, named by OXCCL_CONF_FILE in the environment: ");
        assert!(errors.len() == 1 && errors[0].starts_with(&(start + why)), "{errors:?}");
    }
}

#[test]
fn a_key_in_a_file_that_others_can_read_gets_a_warning() {
    let home_dir = TestHome::new();
    let path = home_dir.write(".nccl.conf", "OXCCL_JOB_KEY=a key that is long enough");
    let warning =
        format!("other users can read OXCCL_JOB_KEY in {path}:1. Run `chmod 600` on the file");
    for (mode, times) in [(0o600, 0), (0o640, 1), (0o604, 1)] {
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(texts(&Settings::read(&home_dir.values(&[])).1), vec![warning.clone(); times]);
    }
}

#[test]
fn an_unknown_name_gets_a_suggestion() {
    let typos = [
        ("TIMOUT", "TIMEOUT"),
        ("algo", "ALGO"),
        ("ALGORITHM", "ALGO"),
        ("JOBKEY", "JOB_KEY"),
        ("DISABLE_SHM", "SHM_DISABLE"),
        ("DEBUG_SUBSYSTEM", "DEBUG_SUBSYS"),
    ];
    for (typo, suggestion) in typos {
        let unknown = texts(&variables(&[(&format!("OXCCL_{typo}"), "secret")]).unknown(false));
        let expected = format!(
            "OXCCL_{typo} in the environment is ignored: neither oxccl nor a running plugin has \
             such a setting. Did you mean OXCCL_{suggestion}?"
        );
        assert_eq!(unknown, [expected]);
    }
    let values = variables(&[("OXCCL_WIDGET", "1"), ("OXCCL_TEST_X", "1"), ("NCCL_WIDGETS", "1")]);
    assert_eq!((values.unknown(false).len(), values.unknown(true).len()), (0, 1));
    let plugin = values.clone();
    assert_eq!(plugin.text("WIDGETS"), None);
    assert!(values.unknown(true)[0].0.ends_with("Did you mean OXCCL_WIDGETS?"));
    assert_eq!(plugin.text("WIDGET").unwrap(), "1");
    assert_eq!(values.unknown(true), []);
}

#[test]
fn the_report_gives_sources_and_hides_the_key() {
    let home_dir = TestHome::new();
    let path = home_dir.write("nccl.conf", "\nNCCL_ALGO=Tree");
    let key = ("OXCCL_JOB_KEY", "hunter2, and then some");
    let mut values = home_dir.values(&[key, ("OXCCL_JOBKEY", key.1), ("OXCCL_TIMEOUT", "soon")]);
    values.set("NET", "socket".into());
    let report = values.report();
    let row = |name: &str| {
        let row = report.iter().find(|row| row.name == name).unwrap();
        (row.value.as_deref(), row.source.as_str())
    };
    assert_eq!(row("ALGO"), (Some("Tree"), &*format!("NCCL_ALGO in {path}:2")));
    assert_eq!(row("NET"), (Some("socket"), "OXCCL_NET in code"));
    assert_eq!(row("PROTO"), (None, "default"));
    assert_eq!(row("TIMEOUT"), (None, "default (OXCCL_TIMEOUT in the environment is invalid)"));
    assert_eq!(row("JOB_KEY"), (Some("(hidden)"), "OXCCL_JOB_KEY in the environment"));
    let everything = (&values, &report, values.log_lines(), Settings::read(&values));
    assert!(!format!("{everything:?}").contains(key.1));
}

#[test]
fn each_of_nccls_ib_settings_is_honoured_or_named_in_a_warning() {
    let names = ["IB_ECE_ENABLE", "IB_PKEY", "IB_AR_THRESHOLD", "IB_MQP_RETRY_CNT", "NVLS_ENABLE"];
    let values = |names: &[&str]| {
        Values::from_variables(names.iter().map(|name| (format!("NCCL_{name}").into(), "1".into())))
    };
    let unsupported = values(&names).unsupported_for_rdma().unwrap();
    assert_eq!(unsupported, "NCCL_IB_AR_THRESHOLD, NCCL_IB_ECE_ENABLE");
    assert_eq!(values(&names).text("IB_PKEY").as_deref(), Some("1"));
    assert!(values(&names).unknown(true).is_empty());
    assert!(values(&["IB_PKEY"]).unsupported_for_rdma().is_none());
}
