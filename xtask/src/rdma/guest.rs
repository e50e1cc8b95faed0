//! Runs a command in an emulated machine that has Soft-RoCE.
//!
//! The guest sees this machine's files, read-only, and has no network but its own.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use super::SUITE;
use super::image::{files, home};
use crate::requirements::install_missing;
use crate::workspace::{Workspace, run};

/// Seconds after which a guest counts as hung.
const TIME_LIMIT: &str = "1200";

/// QEMU's exit status once `init.sh` has reported success.
const PASSED: i32 = 33;

/// A script that runs `command` here, with this process's settings for oxccl and for Rust.
fn script(command: Vec<OsString>) -> Result<Vec<u8>> {
    let is_passed = |name: &OsString| {
        ["OXCCL_", "NCCL_", "RUST_"]
            .iter()
            .any(|start| name.as_bytes().starts_with(start.as_bytes()))
    };
    let variables = env::vars_os().filter(|(name, _)| is_passed(name));
    let variables = variables.map(|(name, value)| [name, value].join("=".as_ref()));
    let fixed = ["/usr/bin/env".into(), "-C".into(), env::current_dir()?.into()];
    let mut script = b"/busybox chroot /host".to_vec();
    for word in fixed.into_iter().chain(variables).chain(command) {
        let parts: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
        script.extend([b" '", &parts.join(&br"'\''"[..])[..], b"'"].concat());
    }
    Ok(script)
}

/// Packs what the guest starts from, as the file `initrd` in `directory`.
fn pack(home: &Path, directory: &Path, command: Vec<OsString>) -> Result<()> {
    for file in files(&home.join("boot"))? {
        fs::copy(&file, directory.join(file.file_name().unwrap_or_default()))?;
    }
    fs::write(directory.join("command.sh"), script(command)?)?;
    fs::write(directory.join("init.sh"), include_str!("init.sh"))?;
    let mut busybox = Command::new(directory.join("busybox"));
    busybox.args(["sh", "-c", "ls | grep -v initrd | ./busybox cpio -o -H newc 2>/dev/null"]);
    run(busybox.current_dir(directory).stdout(File::create(directory.join("initrd"))?))
}

pub(crate) fn run_command(workspace: &Workspace, command: Vec<OsString>) -> Result<()> {
    let home = home(workspace);
    let directory = tempfile::tempdir()?;
    install_missing(workspace, SUITE.requirements)?;
    pack(&home, directory.path(), command)?;

    let inside = |path: &str| home.join("qemu").join(path);
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", TIME_LIMIT]).arg(inside("usr/bin/qemu-system-x86_64"));
    qemu.env(
        "LD_LIBRARY_PATH",
        env::join_paths(["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(inside))?,
    );
    qemu.env("QEMU_MODULE_DIR", inside("usr/lib/x86_64-linux-gnu/qemu"));
    qemu.arg("-L").arg(inside("usr/share/qemu")).arg("-L").arg(inside("usr/share/seabios"));
    qemu.args(
        "-accel tcg -cpu qemu64 -smp 2 -m 1024 -nodefaults -nic none -display none -serial stdio \
         -no-reboot -device isa-debug-exit,iobase=0xf4 -virtfs \
         local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
            .split(' '),
    );
    qemu.arg("-kernel")
        .arg(home.join("kernel"))
        .arg("-initrd")
        .arg(directory.path().join("initrd"));
    qemu.arg("-append")
        .arg("console=ttyS0 loglevel=1 panic=-1 mitigations=off rdinit=/busybox -- sh /init.sh");
    match qemu.stdin(Stdio::null()).status().context("cannot run `timeout`")?.code() {
        Some(PASSED) => Ok(()),
        Some(124) => bail!("the guest was stopped after {TIME_LIMIT} s"),
        _ => bail!("the command failed in the guest, or the guest did not start"),
    }
}
