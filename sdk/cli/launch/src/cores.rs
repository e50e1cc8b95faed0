//! Divides the processors among ranks.

use std::collections::BTreeMap;
use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity};

/// Divides the processors that this thread may use among `ranks`, in whole physical cores if there
/// are enough. Returns `None` if there are fewer processors than ranks.
pub fn core_shares(ranks: usize) -> io::Result<Option<Vec<Vec<usize>>>> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let package = first_number(cpu, "physical_package_id").unwrap_or(0);
        let core = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
        cores.entry((package, core)).or_default().push(cpu);
    }
    Ok(divide(cores.into_values().collect(), ranks))
}

/// The first number in one of a processor's topology files, such as 2 in "2,34".
fn first_number(cpu: usize, file: &str) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
    fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

fn divide(mut units: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    if units.len() < ranks {
        units = units.into_iter().flatten().map(|cpu| vec![cpu]).collect();
    }
    let start = |rank| rank * units.len() / ranks;
    (units.len() >= ranks)
        .then(|| (0..ranks).map(|rank| units[start(rank)..start(rank + 1)].concat()).collect())
}

#[cfg(test)]
mod tests {
    use super::divide;

    fn three_cores_of_two_threads() -> Vec<Vec<usize>> {
        vec![vec![0, 3], vec![1, 4], vec![2, 5]]
    }

    #[test]
    fn ranks_get_whole_cores_while_there_are_enough() {
        let shares = divide(three_cores_of_two_threads(), 2);
        assert_eq!(shares, Some(vec![vec![0, 3], vec![1, 4, 2, 5]]));
    }

    #[test]
    fn more_ranks_than_cores_get_hardware_threads() {
        let shares = divide(three_cores_of_two_threads(), 5);
        assert_eq!(shares, Some(vec![vec![0], vec![3], vec![1], vec![4], vec![2, 5]]));
    }

    #[test]
    fn more_ranks_than_processors_are_not_pinned() {
        assert_eq!(divide(three_cores_of_two_threads(), 7), None);
    }
}
