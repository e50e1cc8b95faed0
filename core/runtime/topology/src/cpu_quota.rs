//! The limits that cgroups put on a process's CPU time, in version 1 and version 2.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

/// The most quotas that a rank tells its peers of.
const MAX_QUOTAS: usize = 8;

/// The CPU time that all the processes of one cgroup share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CpuQuota {
    /// The inode of the cgroup's directory. It is the same in every container of a machine, and the
    /// path is not.
    pub(crate) cgroup: u64,
    /// Thousandths of a CPU.
    pub(crate) millicpus: u64,
}

/// The quotas of this process's cgroup and of its visible ancestors, innermost first.
pub(crate) fn of_this_process() -> Vec<CpuQuota> {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    from_tables(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
}

fn from_tables(cgroups: &str, mounts: &str) -> Vec<CpuQuota> {
    let has_cpu = |list: &str| list.split(',').any(|controller| controller == "cpu");
    // A line is `number:controllers:path`. The controller is in version 2, whose line lists none,
    // unless a hierarchy of version 1 has it.
    let entries = || cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let version_1 = entries().find(|(controllers, _)| has_cpu(controllers));
    let Some((_, path)) = version_1.or_else(|| entries().find(|(list, _)| list.is_empty())) else {
        return Vec::new();
    };

    // A mount shows the subtree at its `root`, which in a container is usually the container's own.
    let locate = |line: &str| {
        let (mount, file_system) = line.split_once(" - ")?;
        let is_wanted = match Vec::from_iter(file_system.split(' '))[..] {
            ["cgroup", _, options] => version_1.is_some() && has_cpu(options),
            ["cgroup2", ..] => version_1.is_none(),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3).map(|field| PathBuf::from(unescape(field)));
        let (root, mount_point) = fields.next().zip(fields.next()).filter(|_| is_wanted)?;
        Some((Path::new(path).strip_prefix(root).ok()?, mount_point))
    };
    let widest = mounts.lines().filter_map(locate).max_by_key(|(below, _)| below.iter().count());
    let Some((below, mount_point)) = widest else { return Vec::new() };
    let directories = below.ancestors().map(|part| mount_point.join(part));
    directories.filter_map(|directory| read_quota(&directory)).take(MAX_QUOTAS).collect()
}

/// `mountinfo` writes a space and a backslash in octal. systemd's names have backslashes.
fn unescape(field: &str) -> String {
    field.replace(r"\040", " ").replace(r"\134", r"\")
}

fn read_quota(directory: &Path) -> Option<CpuQuota> {
    let read = |name| fs::read_to_string(directory.join(name)).ok();
    let text = read("cpu.max").or_else(|| {
        Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?))
    })?;
    // With no limit, the first word is "max" or "-1".
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let (quota, period) = (numbers.next()??, numbers.next()??);
    let millicpus = quota.saturating_mul(1000).checked_div(period)?.max(1);
    Some(CpuQuota { cgroup: directory.metadata().ok()?.ino(), millicpus })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The quotas found among `files`, which lie under the mount point `TREE`.
    fn millicpus(cgroups: &str, mounts: &str, files: &[(&str, &str)]) -> Vec<u64> {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = tree.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let quotas = from_tables(cgroups, &mounts.replace("TREE", tree.path().to_str().unwrap()));
        quotas.iter().map(|quota| quota.millicpus).collect()
    }

    #[test]
    fn version_2_gives_the_quotas_of_a_cgroup_and_its_ancestors() {
        let mounts =
            "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 / TREE rw shared:9 - cgroup2 none rw";
        let files = [
            ("pod/cpu.max", "400000 100000\n"),
            ("pod/box/cpu.max", "max 100000\n"),
            ("pod/box/task/cpu.max", "25000 50000\n"),
            ("other/cpu.max", "1000 100000\n"),
        ];
        assert_eq!(millicpus("0::/pod/box/task\n", mounts, &files), [500, 4000]);
        assert_eq!(millicpus("0::/\n", mounts, &files), [0; 0]);
        assert_eq!(millicpus("0::/\n", mounts, &[("cpu.max", "200000 100000\n")]), [2000]);
        assert_eq!(millicpus("0::/\n", mounts, &[("cpu.max", "200000 0\n")]), [0; 0]);
        assert_eq!(millicpus("", mounts, &files), [0; 0]);
    }

    #[test]
    fn version_1_is_read_where_it_has_the_controller_and_a_container_sees_only_its_subtree() {
        let cgroups = "3:cpuset:/\n2:cpu,cpuacct:/a\\x2db/box/task\n0::/\n";
        let mounts = "2 1 0:2 / TREE/unified rw - cgroup2 none rw\n\
                      3 1 0:3 / TREE/cpuset rw - cgroup cgroup rw,cpuset\n\
                      4 1 0:4 /a\\134x2db/box TREE/cpu rw - cgroup cgroup rw,cpu,cpuacct";
        let files = [
            ("cpu/cpu.cfs_quota_us", "150000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/task/cpu.cfs_quota_us", "-1\n"),
            ("cpu/task/cpu.cfs_period_us", "100000\n"),
            ("unified/cpu.max", "1000 100000\n"),
        ];
        assert_eq!(millicpus(cgroups, mounts, &files), [1500]);
    }
}
