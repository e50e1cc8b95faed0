//! Settings, warnings and the log, as a whole process shows them.

use std::{
    collections::BTreeMap,
    env, fs,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use oxccl::{Config, Sum};
use tracing::{Event, Metadata, span};

use crate::common::{self, assert_passed, is_rank, ranks, strict_directory, threads};

/// Two ranks that make one call three times, on each of two communicators.
fn job() {
    let before: BTreeMap<_, _> = env::vars_os().collect();
    threads(&Config::new().set("TIMEOUT", "60"), 2, |world| {
        for ranks in [world.duplicate().unwrap(), world] {
            for _ in 0..3 {
                ranks.all_reduce(&[1.0_f32; 77], &mut [0.0; 77], Sum).unwrap();
            }
        }
    });
    assert_eq!(before, env::vars_os().collect());
}

/// The command that runs the calling test again, with no settings but these.
fn command(variables: &[(&str, &str)]) -> Command {
    let mut command = ranks(1, |_| Vec::new()).remove(0);
    let inherited = env::vars_os().map(|(name, _)| name);
    for name in inherited.filter(|name| name.to_string_lossy().contains("CCL_")) {
        command.env_remove(name);
    }
    // Without `--quiet`, the harness may leave a line unfinished while the test runs.
    command.arg("--quiet").env("OXCCL_CONF_FILE", "none").envs(variables.iter().copied());
    command
}

/// That command's standard output and error.
fn run(variables: &[(&str, &str)]) -> [String; 2] {
    let output = command(variables).output().unwrap();
    assert_passed(&output);
    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
}

fn count(text: &str, part: &str) -> usize {
    text.lines().filter(|line| line.contains(part)).count()
}

#[track_caller]
fn assert_counts(text: &str, expected: &[(&str, usize)]) {
    for &(part, times) in expected {
        assert_eq!(count(text, part), times, "{part:?} in:\n{text}");
    }
}

#[test]
fn each_level_adds_to_the_last() {
    if is_rank() {
        return job();
    }
    let [out, err] = run(&[]);
    assert_counts(&out, &[("NCCL", 0), ("oxccl", 0)]);
    assert_eq!(err, "");

    let bad = ("NCCL_SHM_DISABLE", "maybe");
    let [out, err] = run(&[("NCCL_DEBUG", "VERSION"), bad]);
    assert_counts(&out, &[("oxccl version ", 1), ("NCCL", 0)]);
    assert_counts(&err, &[("oxccl: warning: NCCL_SHM_DISABLE=\"maybe\"", 1)]);

    let [out, err] = run(&[("OXCCL_DEBUG", "warn"), bad]);
    assert_counts(&out, &[("oxccl version ", 1), ("NCCL WARN NCCL_SHM_DISABLE", 1), ("INFO", 0)]);
    assert_eq!(err, "");

    let [out, _] = run(&[("NCCL_DEBUG", "INFO"), ("OXCCL_JOB_KEY", "hunter2, and then some")]);
    assert_counts(
        &out,
        &[
            ("NCCL INFO oxccl version ", 1),
            ("[1] NCCL INFO rank 1 nranks 2 host ", 1),
            ("[0] NCCL INFO NCCL_DEBUG set by environment to INFO", 1),
            ("[0] NCCL INFO OXCCL_TIMEOUT set by code to 60", 1),
            ("[1] NCCL INFO started plugin shm (linked in)", 1),
            ("link 0 -> 1 via SHM/shm", 2),
            ("hunter2", 0),
            ("count 77", 0),
        ],
    );
    for line in out.lines().filter(|line| line.contains("NCCL")) {
        let place: Vec<_> = line.split_once(" [").unwrap().0.split(':').collect();
        assert!(place.len() == 3 && place[1..].iter().all(|n| n.parse::<u32>().is_ok()), "{line}");
    }
}

#[test]
fn subsystems_choose_the_lines() {
    if is_rank() {
        return job();
    }
    let log = |subsystems| {
        let network = [("NCCL_SHM_DISABLE", "1"), ("NCCL_P2P_DISABLE", "0x1")];
        run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", subsystems), network[0], network[1]])
    };
    let link = "link 1 -> 0 via NET/socket";
    assert_counts(&log("net")[0], &[(link, 2), ("Init COMPLETE", 0), (" set by ", 0)]);
    assert_counts(&log("^INIT,NET")[0], &[(link, 0), ("NCCL_P2P_DISABLE set by", 2)]);
    // Once for each rank of each communicator, however often the call is made.
    assert_counts(&log("TUNING")[0], &[("count 77", 4), (link, 0)]);
}

#[test]
fn the_log_goes_to_its_file() {
    if is_rank() {
        return job();
    }
    let directory = tempfile::tempdir().unwrap();
    let log_to = |name: &str| {
        let path = directory.path().join(name);
        run(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", path.to_str().unwrap())])
    };
    assert_counts(&log_to("%h.%p.%%p.%x%").concat(), &[("NCCL", 0)]);
    let file = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
    let text = fs::read_to_string(file.path()).unwrap();
    let place: Vec<_> = text.split(':').take(2).collect();
    assert_eq!(file.file_name().to_str().unwrap(), place.join(".") + ".%p.%x%");
    assert_counts(&text, &[("Init COMPLETE", 2)]);

    let [out, _] = log_to("missing/log");
    assert_counts(&out, &[("NCCL WARN cannot log to", 1), ("Init COMPLETE", 2)]);
}

#[test]
fn the_users_file_is_read_and_each_mistake_warns_once() {
    if is_rank() {
        return job();
    }
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".nccl.conf");
    let text = "\u{feff}export OXCCL_NET = \"strict\"\r\nNCCL_BUFFSIZE=lots # why not\r\n\
                OXCCL_TIMOUT=5\r\nOXCCL_STRICT_FAULT=reset=1000000";
    fs::write(&path, text).unwrap();
    // Empty values keep this machine's `/etc/nccl.conf` out of it.
    let report = oxccl_settings::Values::default().report();
    let unset = report.iter().filter(|setting| !text.contains(&setting.name));
    let masks: Vec<_> = unset.map(|setting| format!("OXCCL_{}", setting.name)).collect();
    let mut variables: Vec<_> = masks.iter().map(|name| (name.as_str(), "")).collect();
    let plugins = strict_directory();
    variables.extend([
        ("HOME", home.path().to_str().unwrap()),
        ("OXCCL_PLUGIN_PATH", plugins.to_str().unwrap()),
        ("OXCCL_\x1b[2J\nFORGED", "1"),
    ]);

    let [_, err] = run(&variables);
    let at = |line| format!("{}:{line}", path.display());
    assert_counts(
        &err,
        &[
            (&format!("NCCL_BUFFSIZE=\"lots\" in {} is ignored", at(2)), 1),
            (&format!("OXCCL_TIMOUT in {} is ignored", at(3)), 1),
            ("Did you mean OXCCL_TIMEOUT?", 1),
            (r"OXCCL_\u{1b}[2J\nFORGED in the environment", 1),
            ("STRICT_FAULT in", 0),
            ("OXCCL_TEST", 0),
        ],
    );
    variables.push(("OXCCL_DEBUG", "INFO"));
    let fault = format!("OXCCL_STRICT_FAULT set by {} to reset=1000000", at(4));
    assert_counts(&run(&variables)[0], &[(&fault, 2), ("started plugin strict (/", 2)]);
}

#[test]
fn a_failed_start_is_logged_and_points_out_a_slip() {
    if is_rank() {
        return assert_eq!(oxccl::init().unwrap_err().kind(), oxccl::ErrorKind::Startup);
    }
    let slip = [("WORLD_SIZE", "2"), ("OXCCL_JOB_KEY", ""), ("OXCCL_JOBKEY", "hunter2")];
    let [_, err] = run(&slip);
    assert_counts(&err, &[("Did you mean OXCCL_JOB_KEY?", 1), ("not set", 0), ("hunter2", 0)]);
    let [out, _] = run(&[&slip[..], &[("NCCL_DEBUG", "WARN")]].concat());
    assert_counts(&out, &[("NCCL WARN OXCCL_JOB_KEY is not set", 1)]);
}

#[test]
fn a_bad_value_or_a_missing_file_fails_every_way_to_start() {
    let id = common::config().create_job(oxccl::Reach::ThisHost).unwrap();
    for (name, value, expected) in [
        (
            "PORT_RANGE",
            "5:9",
            r#"OXCCL_PORT_RANGE="5:9" in code (Config::set) is invalid: it must"#,
        ),
        ("CONF_FILE", "/no/such", r#"cannot read "/no/such", named by OXCCL_CONF_FILE in code"#),
    ] {
        let config = common::config().set(name, value);
        for error in [
            config.init().err(),
            config.create_job(oxccl::Reach::ThisHost).err(),
            config.join(&id, 0, 1).err(),
            config.threads(2).err(),
            config.devices("cuda").err(),
        ] {
            let error = error.expect("it started");
            assert_eq!(error.kind(), oxccl::ErrorKind::Startup);
            assert!(error.to_string().starts_with(expected), "{error}");
        }
    }
}

/// Counts oxccl's warnings, and its other events.
struct Counter;

static EVENTS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

impl tracing::Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "oxccl"
    }
    fn event(&self, event: &Event<'_>) {
        EVENTS[usize::from(*event.metadata().level() != tracing::Level::WARN)]
            .fetch_add(1, Relaxed);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_program_may_install_its_subscriber_later() {
    if is_rank() {
        job();
        tracing::subscriber::set_global_default(Counter).unwrap();
        threads(&common::config().set("PEER_TIMOUT", "5"), 2, drop);
        assert_eq!(EVENTS[0].load(Relaxed), 1);
        return assert!(EVENTS[1].load(Relaxed) > 0);
    }
    assert_eq!(run(&[])[1], "");
    assert_counts(&run(&[("NCCL_DEBUG", "INFO")])[0], &[("Init COMPLETE", 4), ("NCCL WARN", 1)]);
}
