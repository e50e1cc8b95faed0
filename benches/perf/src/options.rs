//! What a run is asked to do.

use std::{iter, num::NonZeroUsize, path::PathBuf};

use crate::{Collective, DataType, Error, OneOrAll, Operator};

/// The settings of a run. Every rank must be given the same.
#[derive(Clone, Debug)]
pub struct PerfOptions {
    /// What to time.
    pub collective: Collective,
    /// The first size, in bytes of the larger buffer.
    pub min_bytes: usize,
    /// The limit on sizes.
    pub max_bytes: usize,
    /// What is added to one size to get the next, if `step_factor` is 1.
    pub step_bytes: usize,
    /// What one size is multiplied by to get the next.
    pub step_factor: NonZeroUsize,
    /// Timed calls for each figure.
    pub iterations: NonZeroUsize,
    /// Whether short calls are repeated more than `iterations` times, until they fill a minimum
    /// time.
    pub repeats_short_calls: bool,
    /// Untimed calls before the timed calls.
    pub warmup_iterations: usize,
    /// Verified calls after the timed calls.
    pub checks: usize,
    /// The operator, for collectives that reduce.
    pub operator: OneOrAll<Operator>,
    /// The type of the elements.
    pub data_type: OneOrAll<DataType>,
    /// The root, for collectives that have one.
    pub root: OneOrAll<usize>,
    /// Whether the buffers come from oxccl's allocator, so that peers read them in place.
    pub shared: bool,
    /// The plugin on whose devices the buffers are, unless they are in host memory.
    pub device: Option<String>,
    /// If not 0, the timed calls are captured in a graph, which is launched this many times.
    pub graph_launches: usize,
    /// Whether the table names each size's algorithm, and the transports.
    pub shows_algorithms: bool,
    /// Where rank 0 writes the JSON report.
    pub json: Option<PathBuf>,
    /// Where rank 0 draws time and bandwidth by size.
    pub plot: Option<PathBuf>,
    /// The command line, which appears in the JSON report and in the chart.
    pub command_line: Vec<String>,
}

/// What stays the same while the size grows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Series {
    pub(crate) collective: Collective,
    pub(crate) data_type: DataType,
    /// Unused by a collective that does not reduce.
    pub(crate) operator: Operator,
    /// Unused by a collective that has none.
    pub(crate) root: usize,
}

impl PerfOptions {
    pub(crate) fn validate(&self, ranks: usize, ranks_on_host: usize) -> Result<(), Error> {
        let Self { min_bytes, max_bytes, .. } = *self;
        let system = rustix::system::sysinfo();
        let memory = u128::from(system.totalram) * u128::from(system.mem_unit);
        let problem = if min_bytes > max_bytes {
            format!("-b ({min_bytes} bytes) is more than -e ({max_bytes} bytes); give both")
        } else if min_bytes < max_bytes && self.step_bytes == 0 && self.step_factor.get() == 1 {
            "sizes would never grow: -i must be more than 0, or -f more than 1".to_owned()
        } else if self.device.is_none() && self.graph_launches > 0 {
            "-G captures calls on a device; give --device too".to_owned()
        } else if self.device.is_some() && self.shared {
            "--shared is for host memory, and cannot go with --device".to_owned()
        } else if let OneOrAll::One(root) = self.root
            && root >= ranks
            && self.collective.is_rooted()
        {
            format!("-r {root} is not a rank of this job, whose last is {}", ranks - 1)
        } else if let (OneOrAll::One(operator), OneOrAll::One(data_type)) =
            (self.operator, self.data_type)
            && self.collective.reduces()
            && !operator.takes(data_type)
        {
            format!("-o {operator} takes integers, not {data_type}; try -d int32")
        } else if let OneOrAll::One(operator) = self.operator
            && !self.collective.takes(operator)
        {
            format!("{} has no -o {operator}; try -o sum", self.collective)
        } else if (max_bytes as u128 * 2).saturating_mul(ranks_on_host as u128) > memory {
            format!(
                "-e is too large: two buffers of {max_bytes} bytes for each of {ranks_on_host} \
                 ranks do not fit in this host's {memory} bytes of memory"
            )
        } else {
            return Ok(());
        };
        Err(Error::Options(problem))
    }

    pub(crate) fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&size: &usize| match self.step_factor.get() {
            1 => size.checked_add(self.step_bytes.max(1)),
            factor => size.checked_mul(factor).map(|next| next.max(1)),
        };
        iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }

    /// Every series of the run: by type, then operator, then root.
    pub(crate) fn series(&self, ranks: usize) -> Vec<Series> {
        let collective = self.collective;
        let operator =
            if collective.reduces() { self.operator } else { OneOrAll::One(Operator::Sum) };
        let root = if collective.is_rooted() { self.root } else { OneOrAll::One(0) };
        let roots = root.among(&Vec::from_iter(0..ranks));
        let mut series = Vec::new();
        for data_type in self.data_type.among(DataType::ALL) {
            for operator in
                operator.among(Operator::ALL).into_iter().filter(|&it| collective.takes(it))
            {
                let with_root = |&root| Series { collective, data_type, operator, root };
                series.extend(roots.iter().map(with_root).filter(|_| operator.takes(data_type)));
            }
        }
        series
    }
}

/// Reads a number of bytes such as `512`, `8K`, `1.5M` or `2GiB`. Suffixes are powers of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(char::is_alphabetic);
    let unit = match &lower[number.len()..] {
        "" | "b" => 1.0,
        "k" | "kb" | "kib" => 1024.0,
        "m" | "mb" | "mib" => 1024.0 * 1024.0,
        "g" | "gb" | "gib" => 1024.0 * 1024.0 * 1024.0,
        _ => f64::NAN,
    };
    match number.trim().parse::<f64>().map(|number| number * unit) {
        Ok(bytes) if (0.0..isize::MAX as f64).contains(&bytes) => Ok(bytes as usize),
        _ => Err("expected a number of bytes, such as 512, 8K, 1.5M or 2G".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_take_fractions_and_binary_suffixes() {
        let texts = ["0", "512", "8k", "1.5M", "2 GiB", "1e3"];
        assert_eq!(texts.map(parse_size), [0, 512, 8192, 3 << 19, 2 << 30, 1000].map(Ok));
    }

    #[test]
    fn other_text_is_not_a_size() {
        for text in ["", "K", "-1", "8T", "nan", "inf", "1e30", "8K8", "8é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
