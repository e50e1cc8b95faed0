//! What is found, and what users are told when RDMA is unavailable.

use oxccl::{Config, Sum};
use oxccl_context::info;

use crate::{
    common::is_rank,
    guest::{
        self, Cut, RestoreRails, assert_sums, config, job, networks, packets_during, plugin_file,
        until,
    },
};

/// Why `oxccl info` says that the plugin is not used.
fn reason_unused(config: &Config) -> Option<String> {
    let mut plugins = info(&config.0).unwrap().plugins.into_iter();
    plugins.find(|plugin| plugin.origin == plugin_file().to_str().unwrap()).unwrap().unused
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

#[test]
fn ports_are_listed_with_their_speed_in_order_of_rail() {
    let ports = |pattern: &str| {
        let devices = info(&config(0, 1).set("IB_HCA", pattern).0).unwrap().devices.into_iter();
        let ports = devices.filter(|device| device.network.as_deref() == Some("ib"));
        Vec::from_iter(ports.inspect(|port| assert!(port.speed > Some(0))).map(|port| port.name))
    };
    assert_eq!(ports(""), ["left0", "left1", "right0", "right1"]);
    assert_eq!(ports("^left1,right"), ["left0"]);
    assert_eq!(ports("=right0:1:1,right1:1:0"), ["right1", "right0"]);
}

#[test]
fn info_says_why_no_port_is_used() {
    let why = |name, value| reason_unused(&config(0, 1).set(name, value)).unwrap();
    assert_eq!(reason_unused(&config(0, 1)), None);
    assert_has(&why("IB_DISABLE", "1"), &["IB_DISABLE is set"]);
    assert_has(&why("IB_HCA", "mlx5"), &["left0: IB_HCA leaves it out"]);
    assert_has(&why("IB_HCA", "left:2"), &["left0 port 1: IB_HCA leaves it out"]);
    assert_has(&why("IB_GID_INDEX", "9"), &["IB_GID_INDEX is 9", "10.0.0.1 (RoCE v2)"]);
    assert_has(&why("IB_ADDR_RANGE", "10.0.1.0/24"), &["10.0.1.0/24", "10.0.0.1 (RoCE v2)"]);
    assert_has(&why("IB_ROCE_VERSION_NUM", "1"), &["IB_ROCE_VERSION_NUM is 1", "(RoCE v2)"]);
    assert_has(&why("IB_PKEY", "0x8001"), &["IB_PKEY is 32769", "an index"]);
    let _repair = RestoreRails;
    Cut::Unplugged(0).make();
    assert_has(&until(|| reason_unused(&config(0, 1))), &["left0 port 1: it is down"]);
}

#[test]
fn a_range_of_addresses_chooses_the_ports_that_carry_a_job() {
    let configs = [0, 1].map(|rank| {
        let config = config(rank, 2).set("IB_ADDR_RANGE", "10.0.1.0/24");
        config.set("IB_ADDR_FAMILY", "AF_INET").set("IB_PCI_RELAXED_ORDERING", "0")
    });
    let packets = packets_during(|| drop(job(&configs, |world| assert_sums(&world, 100_000))));
    assert!(packets[0] == 0 && packets[1] > 100, "{packets:?}");
}

#[test]
fn settings_of_nccls_that_have_no_effect_are_named() {
    if !is_rank() {
        let set = ["env", "NCCL_IB_ECE_ENABLE=1", "NCCL_IB_PKEY=0", "NCCL_IB_MERGE_NICS=0"];
        for warnings in guest::warnings_of(&set) {
            assert_eq!(warnings.len(), 1, "{warnings:#?}");
            assert!(
                warnings[0].ends_with(": NCCL_IB_ECE_ENABLE, NCCL_IB_MERGE_NICS"),
                "{warnings:?}"
            );
        }
        return;
    }
    assert_sums(&guest::own_config(1).init().unwrap(), 10);
}

/// Runs a job in whose view of the files `script` has hidden something.
fn sockets_are_used_after(script: &str, why: &str) {
    if !is_rank() {
        let script = format!("{script} && exec \"$@\"");
        guest::warnings_of(&["unshare", "--mount", "sh", "-c", &script, "sh"]);
        return;
    }
    let config = guest::own_config(1);
    assert_has(&reason_unused(&config).unwrap(), &[why]);
    let world = config.init().unwrap();
    assert_sums(&world, 10_000);
    assert_eq!(networks(&world), ["socket"]);
}

#[test]
fn with_no_device_sockets_are_used() {
    sockets_are_used_after("mount -t tmpfs none /dev/infiniband", "there is no RDMA device");
}

#[test]
fn with_no_library_sockets_are_used() {
    let script = "(cd /usr/lib/x86_64-linux-gnu && few=$(mktemp -d) && \
                  cp ld-linux* libc.so.6 libm.so.6 libgcc_s.so.1 $few && mount --bind $few .)";
    sockets_are_used_after(script, "libibverbs.so.1");
}

#[test]
fn a_low_limit_on_locked_memory_is_named() {
    if !is_rank() {
        let confined = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"];
        return assert_has(
            &guest::warnings_of(&confined).concat().concat(),
            &["ulimit -l", "64 KiB"],
        );
    }
    let world = guest::own_config(1).init().unwrap();
    assert_sums(&world, 10_000);
    assert_eq!(networks(&world), ["socket"]);

    let world = guest::own_config(1).set("NET", "ib").init().unwrap();
    let error = world.all_reduce_in_place(&mut [1], Sum).unwrap_err();
    assert_has(&error.to_string(), &["ulimit -l"]);
}
