//! The NUMA node and the last-level cache that a rank's cores lie within.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize};

/// Each is `None` if the rank's cores are in several, or if the system does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CpuDomains {
    /// Also `None` on a host that has only one node.
    pub(crate) numa_node: Option<u16>,
    /// The cache, named by the lowest core that shares it.
    pub(crate) cache: Option<u16>,
}

impl CpuDomains {
    /// Reads the domains of `cores` from the directory that is usually `/sys/devices/system`.
    pub(crate) fn read(system: &Path, cores: &[usize]) -> Self {
        let common = |domain_of: &dyn Fn(&Path) -> Option<u16>| {
            let mut all =
                cores.iter().map(|core| domain_of(&system.join(format!("cpu/cpu{core}"))));
            let first = all.next()??;
            all.all(|other| other == Some(first)).then_some(first)
        };
        let has_nodes = numbered(&system.join("node"), "node").nth(1).is_some();
        let numa_node = common(&|core| numbered(core, "node").next().filter(|_| has_nodes));
        let cache = common(&|core| {
            let last = numbered(&core.join("cache"), "index").max()?;
            let sharing =
                fs::read_to_string(core.join(format!("cache/index{last}/shared_cpu_list")));
            sharing.ok()?.split(['-', ',', '\n']).next()?.parse().ok()
        });
        Self { numa_node, cache }
    }
}

/// The numbers of the entries of `directory` that are named `prefix` and a number.
fn numbered(directory: &Path, prefix: &str) -> impl Iterator<Item = u16> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_a_domain_only_if_all_its_cores_are_in_that_domain() {
        let system = tempfile::tempdir().unwrap();
        let add = |path: String| fs::create_dir_all(system.path().join(path)).unwrap();
        for core in 0..8 {
            add(format!("cpu/cpu{core}/node{}", core / 4));
            for (index, list) in
                [(2, format!("{core}\n")), (3, format!("{}-{}\n", core & 6, core | 1))]
            {
                let cache = format!("cpu/cpu{core}/cache/index{index}");
                add(cache.clone());
                fs::write(system.path().join(cache).join("shared_cpu_list"), list).unwrap();
            }
        }
        let read = |cores: &[usize]| {
            let CpuDomains { numa_node, cache } = CpuDomains::read(system.path(), cores);
            (numa_node, cache)
        };
        add("node/node0".into());
        assert_eq!(read(&[3]), (None, Some(2)));
        add("node/node1".into());
        assert_eq!(read(&[6, 7]), (Some(1), Some(6)));
        assert_eq!(read(&[1, 2]), (Some(0), None));
        assert_eq!([read(&[3, 4]), read(&[9]), read(&[])], [(None, None); 3]);
    }
}
