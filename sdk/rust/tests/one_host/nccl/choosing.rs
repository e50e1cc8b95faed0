//! Which network is used, and what the user hears of it.

use std::{env, fs, process::Command};

use oxccl::{Config, ErrorKind};
use oxccl_context::info;

use super::{CPlugin, VERSIONS, assert_uses, dummy, networked};
use crate::common::{assert_passed, is_rank, ranks, threads};

#[track_caller]
fn assert_chosen(config: &Config, network: &str) {
    threads(config, 2, |world| assert_uses(&world, network));
}

#[track_caller]
fn assert_refused(config: &Config, words: &[&str]) {
    let error = config.threads(2).expect_err("start-up must fail");
    assert_eq!(error.kind(), ErrorKind::Plugin, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

fn trying(plugins: &[&CPlugin]) -> Config {
    let files: Vec<_> = plugins.iter().map(|plugin| plugin.file.to_str().unwrap()).collect();
    networked().set("NET_PLUGIN", files.join(","))
}

/// Runs the calling test again, as a process with the settings that `prepare` puts in its
/// environment, and returns what it printed. There, [`used_expected_network`] is true.
fn in_process(network: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> [String; 2] {
    let mut rank = ranks(1, |_| Vec::new()).remove(0);
    let output = prepare(rank.env("EXPECTED", network)).output().unwrap();
    assert_passed(&output);
    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
}

fn used_expected_network() -> bool {
    is_rank().then(|| assert_chosen(&networked(), &env::var("EXPECTED").unwrap())).is_some()
}

#[test]
fn an_external_network_comes_first_unless_it_fails_or_has_no_devices() {
    let config = networked().set("PLUGIN_PATH", dummy().parent().unwrap());
    assert_chosen(&config, "dummy");
    assert_chosen(&config.clone().set("NET", "Socket"), "socket");
    let mock = CPlugin::mock(12, &[]);
    for (fault, why) in [("init", "told it not to start"), ("devices", "it has no devices")] {
        let config = config.clone().set("DUMMY_FAULT", fault);
        assert_chosen(&config, "socket");
        assert_chosen(&config.clone().set("NET_PLUGIN", &mock.file), "nccl-net/Mock");
        assert_refused(&config.set("NET", "dummy"), &["dummy is unavailable", why]);
    }
}

#[test]
fn the_dummy_falls_back_through_nccls_interface_too() {
    if used_expected_network() {
        return;
    }
    for (fault, why) in [("init", "told it not to start"), ("devices", "it has no devices")] {
        let settings = [("OXCCL_DUMMY_FAULT", fault), ("NCCL_DEBUG", "INFO")];
        let [log, _] = in_process("socket", |c| c.env("NCCL_NET_PLUGIN", dummy()).envs(settings));
        assert!(log.contains(why), "{log}");
    }
}

#[test]
fn the_first_plugin_that_works_and_has_the_name_is_used() {
    let [fails, empty, offloads, first, second] =
        ["INIT_FAILS", "DEVICES=0", "OFFLOADS", "NAME=\"First\"", "NAME=\"Second\""]
            .map(|definition| CPlugin::mock(9, &[definition]));
    let all = trying(&[&fails, &empty, &offloads, &first, &second]);
    assert_chosen(&all, "nccl-net/First");
    assert_eq!(second.count("mock_inits"), 0);
    assert_chosen(&all.clone().set("NET", "nccl-net"), "nccl-net/First");
    assert_chosen(&all.clone().set("NET", "SECOND"), "nccl-net/Second");
    assert_chosen(&all.clone().set("NET", "Socket"), "socket");
    assert_chosen(&trying(&[&fails, &empty, &offloads]), "socket");
    let whys = [
        "there is no network \"Third\"",
        "its init failed with ncclSystemError: mock: init: No such device",
        "its network is \"Second\"",
    ];
    assert_refused(&all.clone().set("NET", "Third"), &whys);
    let whys = ["it has no devices", "mock0 needs NCCL's own GPU kernels"];
    assert_refused(&all.set("NET", "Mock"), &whys);
}

#[test]
fn files_are_found_by_nccls_names() {
    if used_expected_network() {
        return;
    }
    for (file, setting, network) in [
        ("libnccl-net.so", "", "nccl-net/Mock"),
        ("librccl-net.so", "", "nccl-net/Mock"),
        ("libnccl-net.so", "None", "socket"),
        ("libnccl-net-mine.so", "", "socket"),
        ("libnccl-net-mine.so", "absent,mine", "nccl-net/Mock"),
        ("librccl-net-mine.so", "mine", "nccl-net/Mock"),
        ("libmine.so", "libmine.so", "nccl-net/Mock"),
    ] {
        let plugin = CPlugin::new("mock_net.c", file, 8, &[]);
        let directory = plugin.directory.path();
        in_process(network, |c| {
            c.env("LD_LIBRARY_PATH", directory).env("NCCL_NET_PLUGIN", setting)
        });
    }
    let plugin = CPlugin::mock(8, &[]);
    in_process("nccl-net/Mock", |command| {
        command.env("LD_PRELOAD", &plugin.file).env("NCCL_NET_PLUGIN", "STATIC_PLUGIN")
    });
}

#[test]
fn a_named_file_that_cannot_be_used_fails_start_up_unless_another_loads() {
    if used_expected_network() {
        return;
    }
    let old = CPlugin::mock(5, &[]);
    let empty = CPlugin::mock(9, &["DEVICES=0"]);
    let [junk, short, absent] =
        ["junk.so", "short.so", "absent.so"].map(|f| old.directory.path().join(f));
    fs::write(&junk, "not a library\n".repeat(20)).unwrap();
    fs::write(&short, &fs::read(&old.file).unwrap()[..5000]).unwrap();
    for (file, why) in [
        (&old.file, "libnccl-net.so: it lacks ncclNetPlugin_v6 to v12"),
        (&junk, "junk.so: invalid ELF header"),
        (&short, "short.so: the file is truncated"),
        (&absent, "absent.so: cannot open"),
    ] {
        let config = networked().set("NET_PLUGIN", file);
        assert_refused(&config, &["NCCL_NET_PLUGIN names", why]);
        assert_chosen(&config.set("NET", "Socket"), "socket");
        let both = format!("{},{}", file.display(), empty.file.display());
        let [_, warnings] = in_process("socket", |command| command.env("NCCL_NET_PLUGIN", both));
        assert_eq!(warnings.lines().filter(|line| line.contains(why)).count(), 1, "{warnings}");
    }
}

#[test]
fn its_log_lines_reach_ours() {
    if used_expected_network() {
        return;
    }
    let plugin = CPlugin::mock(11, &[]);
    let run = |level| {
        in_process("nccl-net/Mock", |c| {
            c.env("NCCL_NET_PLUGIN", &plugin.file).env("NCCL_DEBUG", level)
        })
    };
    let [log, warnings] = run("");
    assert_eq!(warnings, "oxccl: warning: plugin nccl-net: mock: a warning\n");
    assert!(!log.contains("mock"), "{log}");
    let [log, _] = run("INFO");
    assert!(
        log.contains("NCCL INFO plugin nccl-net: mock: v11, text, 1.50, 1099511627776%\n"),
        "{log}"
    );
    assert!(log.contains("has network Mock (v11)") && !log.contains("a detail"), "{log}");
    assert!(run("TRACE")[0].contains("mock: a detail"));
}

#[test]
fn a_gpu_gets_the_device_whose_pci_path_is_nearest() {
    const TOPOLOGY: &str = r#"<system version="1">
      <cpu numaid="0"><pci busid="eeee:00:01.0" class="0x060400">
        <pci busid="e001:00:00.0" class="0x030200"/>
        <pci busid="e003:00:00.0" class="0x020700"/>
      </pci></cpu>
      <cpu numaid="1"><pci busid="e004:00:00.0" class="0x020700"/></cpu>
    </system>"#;
    for version in VERSIONS {
        let plugin = CPlugin::mock(version, &["DEVICES=2"]);
        let file = plugin.directory.path().join("topology.xml");
        fs::write(&file, TOPOLOGY).unwrap();
        let devices = info(&trying(&[&plugin]).set("TOPO_FILE", file).0).unwrap().devices;
        let gpu = devices.iter().find(|device| device.kind == "gpu").unwrap();
        assert_eq!(gpu.rails, ["mock1"]);
        let far = devices.iter().find(|device| device.name == "mock0").unwrap();
        assert_eq!((far.numa_node, far.speed), (Some(1), Some(25_000)));
    }
}
