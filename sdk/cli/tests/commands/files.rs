//! The files that users name, of every kind.

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::common::{expect_status, oxccl};

#[test]
fn a_pipe_that_nobody_writes_to_is_refused_and_not_waited_for() {
    let directory = tempfile::tempdir().unwrap();
    mkfifoat(CWD, directory.path().join("pipe"), Mode::RWXU).unwrap();
    for (setting, words, status) in [
        (Some("OXCCL_CONF_FILE"), "perf all_reduce -b 8 -e 8", 1),
        (Some("OXCCL_TOPO_FILE"), "info", 1),
        (Some("OXCCL_TUNING_FILE"), "plan barrier --ranks 2", 1),
        (None, "hp2p -i pipe", 2),
        (None, "hp2p render pipe", 2),
    ] {
        let mut command = oxccl(words);
        command.current_dir(&directory).envs(setting.map(|name| (name, "pipe")));
        let (_, err) = expect_status(&mut command, status);
        assert!(err.contains("pipe") && err.contains("it is not a regular file"), "{words}: {err}");
    }
}
