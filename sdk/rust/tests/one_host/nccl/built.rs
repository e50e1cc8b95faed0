//! Compiles the plugins in C that the tests load.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicI32, Ordering},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

/// A library in a folder of its own, so that it shares no state with another test's.
pub(crate) struct Built {
    pub(crate) file: PathBuf,
    pub(crate) folder: TempDir,
}

impl Built {
    pub(crate) fn new(source: &str, name: &str, version: u8, definitions: &[&str]) -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = folder.path().join(name);
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).arg(&file).arg(format!("-DVERSION={version}"));
        cc.args(definitions.iter().map(|definition| format!("-D{definition}")));
        cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/one_host/nccl").join(source));
        let output = cc.arg("-ldl").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self { file, folder }
    }

    pub(crate) fn fussy(version: u8, definitions: &[&str]) -> Self {
        Self::new("fussy.c", "libnccl-net.so", version, definitions)
    }

    /// One of the counts that `fussy.c` keeps.
    pub(crate) fn count(&self, name: &str) -> i32 {
        let library = oxccl_loader::open_library(&self.file).unwrap();
        // SAFETY: the symbol is an atomic `int`, in a library that is loaded.
        unsafe {
            (**library.get::<*const AtomicI32>(name.as_bytes()).unwrap()).load(Ordering::SeqCst)
        }
    }

    /// Waits for a count, which other threads are bringing to `value`.
    #[track_caller]
    pub(crate) fn assert_settles(&self, name: &str, value: i32) {
        let start = Instant::now();
        while self.count(name) != value && start.elapsed() < Duration::from_secs(30) {
            thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(self.count(name), value, "{name}");
    }
}
