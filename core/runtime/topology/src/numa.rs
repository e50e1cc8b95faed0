//! The NUMA node that a rank's cores are on.

use std::{fs, path::Path};

/// The node of all the `cores`, unless they are on several or the host has only one. `system` is
/// the directory that is usually `/sys/devices/system`.
pub(crate) fn node_of(system: &Path, cores: &[usize]) -> Option<u16> {
    nodes_in(&system.join("node")).nth(1)?;
    let mut nodes =
        cores.iter().map(|core| nodes_in(&system.join(format!("cpu/cpu{core}"))).next());
    let first = nodes.next()??;
    nodes.all(|other| other == Some(first)).then_some(first)
}

/// The nodes that have an entry in `directory`.
fn nodes_in(directory: &Path) -> impl Iterator<Item = u16> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_a_node_only_if_all_its_cores_are_on_one_of_several() {
        let system = tempfile::tempdir().unwrap();
        let add = |path: &str| fs::create_dir_all(system.path().join(path)).unwrap();
        (0..8).for_each(|core| add(&format!("cpu/cpu{core}/node{}", core / 4)));
        let node = |cores: &[usize]| node_of(system.path(), cores);
        add("node/node0");
        assert_eq!(node(&[3]), None);
        add("node/node1");
        assert_eq!([node(&[1, 2]), node(&[6, 7])], [Some(0), Some(1)]);
        assert_eq!([node(&[3, 4]), node(&[9]), node(&[])], [None; 3]);
    }
}
