//! Fetches QEMU, a kernel and busybox for the guest from Debian. The packages are only unpacked,
//! because installing them could remove other packages or change how this machine boots.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::requirements::{Downloads, Requirement, install_once, is_complete};
use crate::workspace::{Workspace, has_program, run};

pub(super) const REQUIREMENT: Requirement = Requirement {
    name: "QEMU and a kernel for the RDMA guest",
    is_met: |workspace| is_complete(&home(workspace), &[MODULES, QEMU]),
    install: Some(|workspace| {
        install_once(&home(workspace), &[MODULES, QEMU], || unpack(&home(workspace)))
    }),
    variables: |_| Vec::new(),
};

const QEMU: &str = "qemu-system-x86 qemu-system-common qemu-system-data seabios";

/// In the order in which they load.
const MODULES: &str = "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci \
                       9pnet 9pnet_virtio netfs fscache 9p veth sch_netem crc32_generic \
                       udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe";

pub(super) fn home(workspace: &Workspace) -> PathBuf {
    workspace.tools().join("rdma-guest")
}

pub(super) fn files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        found.extend(if entry.file_type()?.is_dir() {
            files(&entry.path())?
        } else {
            vec![entry.path()]
        });
    }
    Ok(found)
}

/// Leaves QEMU in `home/qemu`, the kernel beside it, and what the guest starts from in `home/boot`.
fn unpack(home: &Path) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64") && has_program("apt-get"),
        "the guest is made from Debian's packages for x86-64"
    );
    let [packages, system, boot] = ["packages", "system", "boot"].map(|name| home.join(name));
    for directory in [&packages.join("partial"), &boot] {
        fs::create_dir_all(directory)?;
    }
    let debian = Downloads::new(&packages);

    // This brings whichever of QEMU's libraries the machine lacks.
    let mut qemu = debian.apt("install --yes --download-only --reinstall --no-install-recommends");
    qemu.args(["-o", "Debug::NoLocking=1", "-o"])
        .arg(format!("Dir::Cache::archives={}", packages.display()));
    run(qemu.args(QEMU.split(' ')))?;
    debian.extract(&home.join("qemu"))?;

    run(debian.apt("download busybox-static").arg(kernel_package()?))?;
    debian.extract(&system)?;
    let all = files(&system)?;
    let named = |start: &str| {
        let is_it = |file: &&PathBuf| {
            file.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
        };
        all.iter().filter(is_it).min_by_key(|file| file.as_os_str().len())
    };
    fs::copy(named("vmlinuz-").context("the package has no kernel")?, home.join("kernel"))?;
    fs::copy(named("busybox").context("the package has no busybox")?, boot.join("busybox"))?;
    // One that is missing is part of the kernel itself.
    let modules = MODULES.split(' ').filter_map(|name| named(&format!("{name}.ko")));
    for (index, module) in modules.enumerate() {
        let name = module.file_name().unwrap_or_default().display();
        fs::copy(module, boot.join(format!("{index:02}-{name}")))?;
    }
    Ok(fs::remove_dir_all(system)?)
}

/// Debian's usual kernel. The one for clouds has neither Soft-RoCE nor 9p.
fn kernel_package() -> Result<String> {
    let output = Command::new("apt-cache").args(["depends", "linux-image-amd64"]).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let package = text.split_whitespace().skip(1).find(|word| word.starts_with("linux-image-"));
    Ok(package.context("apt knows no linux-image-amd64")?.into())
}
