//! Two hosts made of namespaces, and a login node on their switch.

use std::{
    env, fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use crate::cluster::{self, Cluster, ipv4};

pub(crate) const NAMES: [&str; 2] = ["node01", "node02"];
pub(crate) const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

pub(crate) struct TestSite {
    cluster: Cluster,
    directory: TempDir,
}

/// A program of an installation that `cargo xtask test launchers` names in a variable.
pub(crate) fn installed(variable: &str, program: &str) -> String {
    let prefix = env::var(variable).expect("run `cargo xtask test launchers`");
    format!("{prefix}/{program}")
}

impl TestSite {
    pub(crate) fn new() -> Self {
        let site = Self { cluster: Cluster::new(&NAMES, ipv4), directory: TempDir::new().unwrap() };
        let lines =
            NAMES.iter().zip(ADDRESSES).map(|(name, address)| format!("{address} {name}\n"));
        let names = site.write("hosts", &(lines.collect::<String>() + "127.0.0.1 localhost\n"));
        for host in 0..NAMES.len() {
            let mount = format!("mount --bind {} /etc/hosts", names.display());
            cluster::run(&site.cluster.enter(host), &mount);
        }
        for line in ["ip link set lo up", "ip address add 192.0.2.100/24 dev switch"] {
            cluster::run(&site.cluster.on_switch(), line);
        }
        site
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn write(&self, name: &str, text: &str) -> PathBuf {
        let file = self.directory().join(name);
        fs::write(&file, text).unwrap();
        file
    }

    /// A script that does for the login node what `rsh ADDRESS COMMAND` would.
    pub(crate) fn remote_shell(&self) -> String {
        let case = |(host, address)| {
            // The login node is in the hosts' user namespace already.
            let mut words = self.cluster.enter(host);
            words.retain(|word| !word.starts_with("--user"));
            format!("{address}) exec {} sh -c \"$*\";;\n", words.join(" "))
        };
        let cases: String = ADDRESSES.into_iter().enumerate().map(case).collect();
        let script = format!("#!/bin/sh\nhost=$1; shift\ncase $host in\n{cases}esac\nexit 1\n");
        let file = self.write("remote", &script);
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        file.to_str().unwrap().into()
    }

    /// The command `line`, for a host or else the login node, with no variable of the tester's.
    pub(crate) fn command(&self, host: Option<usize>, line: &str) -> Command {
        let prefix = host.map_or_else(|| self.cluster.on_switch(), |host| self.cluster.enter(host));
        let mut command = Command::new(&prefix[0]);
        // Entering a host's mounts resets the working directory.
        command.args(&prefix[1..]).args(["env", "--chdir"]).arg(self.directory());
        command.args(["timeout", "-k", "5", "600"]).args(line.split_whitespace());
        command.env_clear().env("PATH", env::var_os("PATH").unwrap());
        command.envs(["HOME", "TMPDIR"].map(|name| (name, self.directory())));
        command.envs([
            ("OXCCL_CONF_FILE", "none"),
            ("OXCCL_TIMEOUT", "300"),
            ("NCCL_DEBUG", "INFO"),
        ]);
        command.stdin(Stdio::null());
        command
    }
}

/// Runs the commands at once, and returns whether each succeeded and all that they printed.
pub(crate) fn outcome<const N: usize>(commands: [&mut Command; N]) -> ([bool; N], String) {
    let (mut output, writer) = std::io::pipe().unwrap();
    let start = |command: &mut Command| {
        let child =
            command.stdout(writer.try_clone().unwrap()).stderr(writer.try_clone().unwrap()).spawn();
        command.stdout(Stdio::null()).stderr(Stdio::null());
        child.unwrap()
    };
    let children = commands.map(start);
    let mut text = String::new();
    drop(writer);
    output.read_to_string(&mut text).unwrap();
    (children.map(|mut child: Child| child.wait().unwrap().success()), text)
}
