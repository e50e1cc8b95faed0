//! The library as a C program uses it, on the mock CUDA driver.

mod common;

#[test]
fn calls_on_gpus() {
    let plugins = std::env::var_os("OXCCL_TEST_PLUGINS").expect("run `cargo xtask test gpu`");
    common::run_cases("gpu", |case| _ = case.env("OXCCL_PLUGIN_PATH", &plugins));
}
