use std::fs;

use tempfile::TempDir;

use crate::{DeviceKind, Distance::*, FileError, PciDevice, RankLocation, Topology};

/// A host whose sysfs is a temporary directory.
struct FakeHost(TempDir);

impl FakeHost {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, directory: &str, name: &str, text: impl AsRef<[u8]>) -> std::path::PathBuf {
        let directory = self.0.path().join(directory);
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(name), text).unwrap();
        directory.join(name)
    }

    fn load(&self, xml: impl AsRef<[u8]>) -> Result<Topology, FileError> {
        let mut topology = Topology::load(Some(&self.write("", "host.xml", xml)))?;
        topology.sysfs = self.0.path().into();
        Ok(topology)
    }

    /// Creates a device on a NUMA node. `buses` lists the bridges above the device, then its own
    /// bus.
    fn device(&self, topology: &Topology, node: i32, buses: &[u8]) -> PciDevice {
        let levels: String = buses.iter().map(|bus| format!("/0000:{bus:02x}:00.0")).collect();
        let file =
            self.write(&format!("devices/pci0000:00{levels}"), "numa_node", format!("{node}\n"));
        topology.locate("device", file.with_file_name("virtio2").to_str().unwrap(), 0)
    }
}

fn on_cores(cores: &[usize]) -> RankLocation {
    RankLocation::new(String::new(), String::new(), cores.iter().copied())
}

const TWO_SOCKETS: &str = r#"<system version="1">
  <cpu numaid="0" affinity="00000000,0000000f">
    <pci busid="eeee:00:01.0" class="0x060400">
      <pci busid="0000:1a:00.0" class="0x030200"/>
      <pci busid="0000:1b:00.0" class="0x020700"/>
      <pci busid="eeee:00:02.0" class="0x060400" link_speed="">
        <pci busid="0000:1c:00.0"><gpu dev="1"><nvlink count="2"/></gpu></pci>
      </pci>
    </pci>
    <nic><net name="slow0" speed="1000"/></nic>
  </cpu>
  <cpu numaid="1" affinity="00000001,000000f0">
    <pci busid="0000:2a:00.0" class="0x030200"/>
    <pci busid="0000:2b:00.0">
      <nic><net name="fast0" speed="200000"/><net name="fast1" speed="200000"/></nic>
    </pci>
    <nic><net name="slow1" speed="1000"/></nic>
  </cpu>
</system>
"#;

#[test]
fn sysfs_gives_each_distance() {
    let host = FakeHost::new();
    let topology = host.load("<system/>").unwrap();
    let gpu = host.device(&topology, 0, &[1, 2, 3, 4]);
    assert_eq!(gpu.bus_id.as_deref(), Some("0000:04:00.0"));
    for (node, buses, distance) in [
        (0, &[1, 2, 5, 6][..], Pix),
        (0, &[1, 2, 7, 8, 9, 10], Pxb),
        (0, &[11, 12, 13, 14], Phb),
        (0, &[15, 16], Phb),
        (-1, &[17], Phb),
        (1, &[18, 19, 20, 21], Sys),
    ] {
        let nic = host.device(&topology, node, buses);
        assert_eq!(gpu.position.distance(&nic.position), distance, "{buses:?}");
        assert_eq!(nic.position.distance(&gpu.position), distance, "{buses:?}");
    }
}

#[test]
fn a_rank_is_on_the_node_that_has_all_its_cores() {
    let host = FakeHost::new();
    host.write("devices/system/node/node0", "cpumap", "0,000000ff\n");
    host.write("devices/system/node/node1", "cpumap", "1,0000ff00\n");
    let nodes = |xml: &str| {
        let topology = host.load(xml).unwrap();
        [&[0, 1][..], &[4], &[9, 32], &[0, 9]].map(|c| topology.position_of(&on_cores(c)).numa_node)
    };
    assert_eq!(nodes("<system/>"), [Some(0), Some(0), Some(1), None]);
    assert_eq!(nodes(TWO_SOCKETS), [Some(0), Some(1), None, None]);
}

#[test]
fn with_no_pci_information_every_adapter_is_a_rail() {
    let topology = FakeHost::new().load("<system/>").unwrap();
    let nics = ["", "/sys/devices/virtual/net/b"].map(|path| topology.locate("nic", path, 0));
    assert_eq!(topology.position_of(&on_cores(&[0])).rails(&nics), [0, 1]);
}

#[test]
fn rails_are_the_fastest_of_the_nearest_adapters() {
    let topology = FakeHost::new().load(TWO_SOCKETS).unwrap();
    let nics = topology.listed(DeviceKind::Nic);
    let names = |gpu: &PciDevice| -> Vec<&str> {
        gpu.position.rails(&nics).into_iter().map(|nic| nics[nic].name.as_str()).collect()
    };
    let rails: Vec<_> = topology.listed(DeviceKind::Gpu).iter().map(names).collect();
    assert_eq!(rails, [&["0000:1b:00.0"][..], &["0000:1b:00.0"], &["fast0", "fast1"]]);
}

#[test]
fn a_file_overrides_sysfs_only_for_the_devices_it_lists() {
    let host = FakeHost::new();
    let topology = host.load(TWO_SOCKETS).unwrap();
    let gpu = &topology.listed(DeviceKind::Gpu)[0].position;
    assert_eq!(gpu.distance(&host.device(&topology, 1, &[0x1b]).position), Pix);
    assert_eq!(gpu.distance(&topology.locate("port", "/x/0000:1b:00.1", 0).position), Pix);
    assert_eq!(gpu.distance(&host.device(&topology, 1, &[0x40]).position), Sys);
    let by_name = topology.locate("fast1", "", 10);
    assert_eq!((by_name.position.numa_node, by_name.speed), (Some(1), 200_000));

    let switches = r#"<system><cpu numaid="3"><pci busid="eeee:00:01.0">
        <pci busid="0000:02:00.0"/><pci busid="0000:06:00.0"/></pci></cpu></system>"#;
    let topology = host.load(switches).unwrap();
    let [a, b] = [[1, 2, 3, 4], [5, 6, 7, 8]].map(|b| host.device(&topology, 0, &b).position);
    assert_eq!((a.distance(&b), a.numa_node), (Pxb, Some(3)));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let read = |xml: &str| {
        let topology = FakeHost::new().load(xml).unwrap();
        (topology.listed(DeviceKind::Gpu), topology.listed(DeviceKind::Nic))
    };
    for saved in [
        format!("\u{feff}<?xml version=\"1.0\"?>\n<!-- <pci> -->\n{TWO_SOCKETS}"),
        TWO_SOCKETS.replace('\n', "\r\n").replace('"', "'"),
        TWO_SOCKETS.replace("0000:1b", "00000000:1B").replace('=', " = "),
        TWO_SOCKETS.replace(r#"<system version="1">"#, r#"<system version="2">"#),
    ] {
        assert_eq!(read(&saved), read(TWO_SOCKETS), "{saved}");
    }
}

#[test]
fn a_bad_file_is_named_with_the_cause() {
    let host = FakeHost::new();
    let inside = |text: &str| format!("<system>\n{text}</system>").into_bytes();
    for (xml, cause) in [
        (b"".into(), "there is no <system> element"),
        (b"\xff\xfe<\0".into(), "it is not UTF-8"),
        (b"{}".into(), "line 1: there is text"),
        (b"<graphs/>".into(), "must be <system>"),
        (b"<system/><system/>".into(), "follows </system>"),
        (b"<system version='3'/>".into(), r#"is "3", and must be 1 or 2"#),
        (b"<system>\n<cpu>\n".into(), r#"line 2: the file ends inside "cpu""#),
        (inside("<cpu>"), "</cpu>"),
        (inside("<cpu numaid=0/>"), "line 2: a bad attribute"),
        (inside("<cpu numaid='one'/>"), r#"line 2: the numaid of a <cpu> is "one""#),
        (inside("<cpu affinity='0-7'/>"), "hexadecimal mask"),
        (inside("<pci/>"), "has no busid"),
        (inside("<pci busid='3b'/>"), "like 0000:3b:00.0"),
        (inside(&"<a>".repeat(32)), "deeper than the limit of 32"),
        (inside(&"<pci busid='0:0:0.0'/>".repeat(1025)), "limit of 1024"),
        (inside(&" ".repeat(1 << 20)), "it is larger than 1 MiB"),
    ] {
        let error = host.load(xml).unwrap_err().to_string();
        assert!(error.contains("host.xml") && error.contains(cause), "{error}");
    }
    let missing = Topology::load(Some(&host.0.path().join("absent.xml"))).unwrap_err();
    assert!(missing.to_string().contains("absent.xml\": No such file"), "{missing}");
}
