//! `librccl.so.1` under AMD's Python binding.

#[path = "../../tests/common/mod.rs"]
mod common;

#[test]
fn amds_python_binding_runs_on_it() {
    // The binding opens `librccl.so` by name.
    let library = common::library();
    common::run_client("rocm_job.py", 2, |job| {
        _ = job.env("LD_LIBRARY_PATH", library.parent().unwrap())
    });
}
