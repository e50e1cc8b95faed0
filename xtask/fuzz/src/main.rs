//! libFuzzer around the target that `OXCCL_TEST_FUZZ` names.
//!
//! With `OXCCL_TEST_CORPUS` instead, it makes there a directory of seeds for each target, and ends.

#![forbid(unsafe_code)]
#![no_main]

use std::{env, fs, path::Path, process, sync::LazyLock};

use oxccl_fuzz::{FuzzTarget, targets};

static TARGET: LazyLock<&FuzzTarget> = LazyLock::new(|| {
    let name = env::var("OXCCL_TEST_FUZZ").expect("OXCCL_TEST_FUZZ names the target");
    targets().find(|target| target.name == name).expect("there is such a target")
});

fn write_seeds(corpus: &Path) {
    for FuzzTarget { name, seeds, .. } in targets() {
        fs::create_dir_all(corpus.join(name)).expect("the corpus is writable");
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(format!("{name}/seed-{number}")), seed).expect("as above");
        }
    }
}

libfuzzer_sys::fuzz_target!(
    init: if let Some(corpus) = env::var_os("OXCCL_TEST_CORPUS") {
        write_seeds(corpus.as_ref());
        process::exit(0)
    },
    |bytes: &[u8]| (TARGET.run)(bytes)
);
