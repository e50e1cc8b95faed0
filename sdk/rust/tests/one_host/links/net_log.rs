//! The strict network's log of what it was asked to do.

use std::fs;

use oxccl::Config;
use tempfile::NamedTempFile;

use crate::common::TestTransport;

pub(crate) struct NetLog(NamedTempFile);

impl NetLog {
    /// Creates a log, and the settings of a strict network that writes to it.
    pub(crate) fn with_config(devices: usize, fault: &str) -> (Self, Config) {
        let file = NamedTempFile::new().unwrap();
        let config = TestTransport::Strict.config(false).set("STRICT_DEVICES", devices.to_string());
        let config = config.set("STRICT_FAULT", fault).set("STRICT_LOG", file.path());
        (Self(file), config)
    }

    /// The numbers of each whole line that starts with `word`.
    pub(crate) fn lines(&self, word: &str) -> Vec<Vec<usize>> {
        let text = fs::read_to_string(&self.0).unwrap();
        let numbers = |line: &str| {
            let numbers = line.strip_suffix('\n')?.strip_prefix(word)?.split_whitespace();
            Some(numbers.map(|number| number.parse().unwrap()).collect())
        };
        text.split_inclusive('\n').filter_map(numbers).collect()
    }

    /// The bytes that were posted to a device, on connections that have closed.
    pub(crate) fn sent(&self, device: usize) -> usize {
        self.lines("sent").iter().filter(|line| line[0] == device).map(|line| line[1]).sum()
    }
}
