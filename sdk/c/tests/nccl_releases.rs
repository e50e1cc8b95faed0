//! The library beside NVIDIA's own releases of NCCL, whose directories `OXCCL_TEST_NCCL` lists.

mod common;

use std::{env, fs, path::PathBuf};

use common::{exports, library, run_cases_with_headers, run_client};

fn releases() -> Vec<PathBuf> {
    let directories = env::var_os("OXCCL_TEST_NCCL").expect("run `cargo xtask test nccl`");
    env::split_paths(&directories).collect()
}

/// Under `LD_PRELOAD`, one that it lacked would bind to the real library.
#[test]
fn it_exports_every_function_that_they_do() {
    let ours = exports(&library());
    for release in releases() {
        let theirs = exports(&release.join("lib/libnccl.so.2"));
        assert!(theirs.contains("ncclAllReduce"), "{release:?}");
        assert_eq!(Vec::from_iter(theirs.difference(&ours)), [""; 0], "{release:?}");
    }
}

#[test]
fn programs_that_are_built_with_their_headers_run_on_it() {
    // NCCL's headers take only three types from CUDA's.
    let cuda = tempfile::tempdir().unwrap();
    let types = "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n";
    fs::write(cuda.path().join("cuda_runtime.h"), types).unwrap();
    fs::write(cuda.path().join("cuda.h"), "typedef int CUmemLocationType;\n").unwrap();
    for empty in ["cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"] {
        fs::write(cuda.path().join(empty), "").unwrap();
    }
    for release in releases() {
        let header = fs::read_to_string(release.join("include/nccl.h")).unwrap();
        let recent = ["growing", "configs"].into_iter();
        let recent = recent.filter(|_| header.contains("ncclCollConfig_t"));
        for program in ["calls", "lifecycle"].into_iter().chain(recent) {
            run_cases_with_headers(program, &[release.join("include"), cuda.path().into()], |_| {});
        }
    }
}

/// The binding would find the newest release by itself, if the library were not preloaded.
#[test]
fn nvidias_python_binding_runs_on_it() {
    let newest = releases().pop().unwrap();
    let packages = newest.ancestors().nth(2).unwrap();
    run_client("nccl4py_job.py", 3, |job| _ = job.env("PYTHONPATH", packages));
}
