//! The library as a C program uses it, on the mock CUDA driver.

mod common;

#[test]
fn calls_on_gpus() {
    common::run_cases_with_plugins("gpu");
}

#[test]
fn lifecycle_on_gpus() {
    common::run_cases_with_plugins("gpu_lifecycle");
}
