//! Plugins and hosts of other releases, which are made from this one's source.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{
    common::{assert_harmless, expect_status},
    outside::{BuiltPlugin, cargo, from_template, root, target},
};

/// A copy of the SDK and the loader, in which a test changes the interface.
struct PatchedRelease(TempDir);

impl PatchedRelease {
    /// Each test gives another `version`, by which cargo keeps their builds apart.
    fn copy(version: &str) -> Self {
        let release = Self(TempDir::new().unwrap());
        let mut copy = Command::new("cp");
        copy.args(["-r", "--parents", "Cargo.toml", "Cargo.lock", "core", "sdk/plugin"]);
        expect_status(copy.arg("examples/plugins").arg(release.0.path()).current_dir(root()), 0);
        release.edit("Cargo.toml", |text| {
            let (head, rest) = text.split_once("\nmembers = [").unwrap();
            let tail = rest.split_once("\n\n").unwrap().1;
            // The profiles name packages that the copy lacks.
            let tail = tail.split_once("\n[profile.").unwrap().0;
            format!("{head}\nmembers = [\"examples/plugins/*\"]\n\n{tail}")
        });
        let ours = release.version();
        for (manifest, start) in [("core/abi/Cargo.toml", "version = \""), ("Cargo.toml", "\"=")] {
            release.replace(manifest, &format!("{start}{ours}\""), &format!("{start}{version}\""));
        }
        release
    }

    fn version(&self) -> String {
        let manifest = fs::read_to_string(self.path("core/abi/Cargo.toml")).unwrap();
        manifest.split_once("\nversion = \"").unwrap().1.split('"').next().unwrap().into()
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn edit(&self, file: impl AsRef<Path>, change: impl FnOnce(&str) -> String) {
        let path = self.0.path().join(file);
        fs::write(&path, change(&fs::read_to_string(&path).unwrap())).unwrap();
    }

    #[track_caller]
    fn replace(&self, file: &str, old: &str, new: &str) {
        self.edit(file, |text| {
            assert!(text.contains(old), "{file} lacks {old}");
            text.replace(old, new)
        });
    }

    /// Appends a method to every trait, a field to the module, and a value to every set.
    fn append(&self) {
        for file in fs::read_dir(self.path("core/abi/src")).unwrap() {
            self.edit(file.unwrap().path(), |text| {
                let method = "/// New.\nfn appended(&self) -> u32 {\n7\n}";
                let field = "/// New.\npub appended: u32,";
                let text = append_to(text, "\n#[sabi_trait]\n", "\n}", method);
                let text = append_to(&text, "\npub struct Module {", "\n}", field);
                append_to(&text, "\nopen_enum! {", "\n    }", "/// New.\nAPPENDED = 200, \"new\";")
            });
        }
        self.replace(
            "sdk/plugin/src/bridge/mod.rs",
            "Module { plugin",
            "Module { appended: 8, plugin",
        );
    }

    /// Builds the example network, as the plugin `name`.
    fn network(&self, name: &str) -> BuiltPlugin {
        self.replace(
            "examples/plugins/net/Cargo.toml",
            "[lib]",
            &format!("[lib]\nname = \"oxccl_{name}\""),
        );
        BuiltPlugin::by(&mut cargo("build --package oxccl-example-net", self.0.path()), name)
    }
}

/// Adds `item` before the first `end` that follows each `start`.
fn append_to(text: &str, start: &str, end: &str, item: &str) -> String {
    let mut parts = text.split(start);
    let head = parts.next().unwrap().to_owned();
    parts.fold(head, |text, part| text + start + &part.replacen(end, &format!("\n{item}{end}"), 1))
}

#[test]
fn plugins_and_hosts_work_across_an_append() {
    let release = PatchedRelease::copy("1.999.0");
    release.append();

    // A newer plugin, in this host. It calls a method that the host lacks, and hands it new values.
    let ask = "impl Host {\n/// New.\npub fn appended(&self) -> u32 { self.0.appended() }";
    release.replace("sdk/plugin/src/host.rs", "impl Host {", ask);
    let source = "examples/plugins/net/src/lib.rs";
    let start = "assert_eq!(_host.appended(), 7);
                 _host.log(oxccl_sdk::LogLevel::APPENDED, \"news\");
                 Ok(Box::new(Network))";
    release.replace(source, "Ok(Box::new(Network))", start);
    let devices = "let mut device = NetDevice::new(NAME);
                   device.memory.insert(0, oxccl_sdk::MemoryKind::APPENDED);
                   Ok(vec![device])";
    release.replace(source, "Ok(vec![NetDevice::new(format!(\"{NAME}0\"))])", devices);
    let newer = release.network("newer");
    newer.assert_passes("net.order");
    newer.assert_carries("packets");

    // Older plugins, which are this release's, in a newer host.
    let [net, algorithm] = [("net", "older"), ("algorithm", "elder")].map(|(kind, name)| {
        BuiltPlugin::by(&mut cargo("build", from_template(kind, name).path()), name)
    });
    let host = release.path("examples/plugins/host");
    fs::create_dir(&host).unwrap();
    fs::write(host.join("Cargo.toml"), include_str!("newer/host.toml")).unwrap();
    fs::write(host.join("host.rs"), include_str!("newer/host.rs")).unwrap();
    expect_status(&mut cargo("build --package newer-host", release.0.path()), 0);
    let mut host = Command::new(target().join("debug/newer-host"));
    let (out, _) = expect_status(host.args([&net.file, &algorithm.file, &newer.file]), 0);
    let expected = [
        "older: field None, plugin's method 7, new kind false",
        "  net's 7, listener's 7, connection's 7, message [1, 2, 3]",
        "elder: field None, plugin's method 7, new kind false",
        "  algorithm's 7, serves [true, false, false, false]",
        "packets: field Some(8), plugin's method 7, new kind false",
        "  net's 7, listener's 7, connection's 7, message [1, 2, 3]",
    ];
    assert_eq!(Vec::from_iter(out.lines()), expected);
}

#[test]
fn another_major_version_is_skipped() {
    let plugin = PatchedRelease::copy("999.0.0").network("future");
    assert_harmless(&plugin.file, "it was built for plugin interface 999.0.0");
}

#[test]
fn a_change_that_is_no_append_is_skipped() {
    let release = PatchedRelease::copy("1.998.0");
    // The sizes stay, so only the description of the types can tell.
    release.replace("core/abi/src/net.rs", "pub priority: i32", "pub priority: u32");
    assert_harmless(&release.network("bent").file, "its types differ");
}
