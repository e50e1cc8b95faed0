//! `librccl.so.1` as a C program uses it, on the mock HIP driver.

#[path = "../../tests/common/mod.rs"]
mod common;

#[test]
fn calls_on_amd_gpus() {
    common::run_cases_with_plugins("rccl_gpu");
}
